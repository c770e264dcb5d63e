"""Starting Ray on this machine, on loopback only, or joining the user's cluster."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from unittest import mock

from maple_core.errors import MapleError

# Ray caches its token for the life of the process.
_TOKEN = secrets.token_hex(32)
# Only receipts pass through the object store. This is a little above Ray's minimum.
OBJECT_STORE_BYTES = 100 * 2**20
_LONGEST_TEMP_ROOT = 20


@contextlib.contextmanager
def loopback_only() -> Iterator[str]:
    """While this is held, Ray nodes started here use loopback alone. Yields a folder for Ray's files.

    A plain `ray.init()` listens on all interfaces, looks up a route to a public resolver and probes cloud
    metadata addresses. The probes come from the API server's process, and no setting stops them, so the
    private method that starts it is replaced. That is why pyproject.toml bounds Ray's version.
    """
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this is what binds Ray to loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_TOKEN": _TOKEN,
    }
    # Ray's socket paths must stay under 107 bytes, and a scheduler's TMPDIR is often too long for that.
    root = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_ROOT else "/tmp"
    with (
        mock.patch.dict(os.environ, environment),
        # The variable above is read at import, and the caller may have imported Ray already.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
        # The autoscaler and the log forwarder have nothing to do here, and would slow the start.
        mock.patch("ray._private.node.Node.start_monitor"),
        mock.patch("ray._private.node.Node.start_log_monitor"),
        tempfile.TemporaryDirectory(prefix="maple-", dir=root, ignore_cleanup_errors=True) as folder,
    ):
        yield folder


@contextlib.contextmanager
def connect(address: str | None, device: str, object_store_bytes: int = OBJECT_STORE_BYTES) -> Iterator[None]:
    """Use the Ray that the caller has started, or the cluster at `address`, or a private local one."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # ray.init replaces this handler.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        if address is None:
            options = {
                "address": "local",
                "include_dashboard": False,
                "resources": {"TPU": 0},  # Counting TPUs asks a cloud metadata server.
                "object_store_memory": object_store_bytes,
                "_temp_dir": stack.enter_context(loopback_only()),
            }
            stack.enter_context(mock.patch.dict(os.environ, _one_gpu(device)))
        else:
            options = {"address": address}
        import ray

        stack.callback(ray.shutdown)
        try:
            ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            goal = f"join the Ray cluster at {address}" if address else "start Ray"
            raise MapleError(f"Cannot {goal}: {error}") from error
        yield


def _one_gpu(device: str) -> dict[str, str]:
    """The environment in which Ray sees only the GPU that `cuda:N` names."""
    number = device.partition(":")[2]
    if not number:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = number if visible is None else "".join(visible.split(",")[int(number) : int(number) + 1])
    return {"CUDA_VISIBLE_DEVICES": chosen}
