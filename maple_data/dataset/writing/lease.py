"""One writer at a time, with no need for rename or for locks that the file system may lack.

A writer creates the next numbered lease file exclusively, then looks again, and backs off if any other
live lease is there. A lease on this host lives as long as its process; one on another, until it expires.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from typing import Any

import psutil

from maple_data.dataset.errors import DatasetError
from maple_data.dataset.layout import WORK
from maple_data.dataset.storage import Store

LEASE_SECONDS = 120
_RENEW_SECONDS = 20
_PREFIX = "lease-"


def _host() -> str:
    """Containers can share a host name and not their process ids."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _is_live(holder: dict[str, Any]) -> bool:
    if holder["host"] != _host():
        return bool(holder["expires"] > time.time())
    try:
        process = psutil.Process(holder["pid"])
        # The start time tells a reused id apart. It moves a little when the clock is set.
        same = abs(process.create_time() - holder["started"]) < 5
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Lease:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._token = secrets.token_hex(8)
        self.name = ""
        self._done = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        stale = self._stale_leases()
        number = max((int(name.rpartition("-")[2]) for name in stale), default=0) + 1
        self.name = f"{WORK}/{_PREFIX}{number}"
        try:
            self._store.create(self.name, self._content())
        except FileExistsError:
            raise self._busy("another process") from None
        try:
            self._store.delete(self._stale_leases())
        except BaseException:
            self._store.delete([self.name])
            raise
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewer.join()
        with contextlib.suppress(DatasetError):  # Lost or out of reach: it frees itself.
            self.check()
            self._store.delete([self.name])

    def check(self) -> None:
        """Raise unless this is still the holder. Call it before anything is published or deleted."""
        holder = self._holder(self.name)
        if holder is None or holder["token"] != self._token:
            raise DatasetError(
                f"Another writer took over {self._store.location} while this one was stalled. "
                "Nothing is lost: let it finish, then run this command again."
            )

    def _content(self) -> bytes:
        holder = {
            "token": self._token,
            "host": _host(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "expires": time.time() + LEASE_SECONDS,
        }
        return json.dumps(holder).encode()

    def _holder(self, name: str) -> dict[str, Any] | None:
        for _ in range(10):
            try:
                return dict(json.loads(self._store.read(name)))
            except FileNotFoundError:
                break
            except ValueError:  # Created this instant, or by a process that died before writing.
                time.sleep(0.1)
        return None

    def _stale_leases(self) -> list[str]:
        """The other lease files, all of them dead, or an error that names the live holder."""
        names = [f"{WORK}/{name}" for name in self._store.entries(WORK) if name.startswith(_PREFIX)]
        others = [name for name in names if name != self.name]
        for name in others:
            holder = self._holder(name)
            if holder is not None and _is_live(holder):
                raise self._busy(f"process {holder['pid']} on {holder['host'].split()[0]}")
        return others

    def _busy(self, who: str) -> DatasetError:
        return DatasetError(
            f"Another build is writing to {self._store.location} ({who}). Wait for it to end. "
            f"If it died on another machine, its lease expires within {LEASE_SECONDS} seconds."
        )

    def _renew(self) -> None:
        while not self._done.wait(_RENEW_SECONDS):
            with contextlib.suppress(DatasetError):  # The next turn tries again; `check` reports a loss.
                self.check()
                self._store.write(self.name, self._content())
