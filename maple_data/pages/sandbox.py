"""PDFs are opened in a child process, so that a hang, a crash or a memory bomb costs one page.

The child imports no torch and restarts in a fraction of a second. Pixels come back in shared memory.
"""

import contextlib
import math
import mmap
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing import Pipe
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from maple_core.errors import MapleError
from maple_data.pages.outcome import PageContent, PageOptions, PdfError
from maple_data.vae.interface import TILE

_WATCH_SECONDS = 0.02
_ATTEMPTS = 3
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Or glibc hands each page's buffers back to the kernel, and faults them in again for the next.
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}


class Sandbox:
    def __init__(
        self, max_tiles: int, seconds: float, memory_mb: float, passwords: Sequence[str] = ()
    ) -> None:
        self._seconds, self._memory_mb, self._passwords = seconds, memory_mb, tuple(passwords)
        if sys.platform == "linux":
            self._memory = os.memfd_create("maple-pixels")
        else:
            with tempfile.TemporaryFile() as file:
                self._memory = os.dup(file.fileno())
        os.ftruncate(self._memory, max_tiles * TILE * TILE * 3)
        self._pixels = np.frombuffer(mmap.mmap(self._memory, 0), np.uint8)
        self._start()

    def count_pages(self, path: str, doc_id: str) -> int:
        """Raises PdfError."""
        return int(self._ask((path, doc_id), None, None))

    def render(
        self, path: str, doc_id: str, number: int, options: PageOptions
    ) -> tuple[NDArray[np.uint8], PageContent]:
        """The padded pixels, which hold until the next call, and the rest of the page. Raises PdfError."""
        shape, content = self._ask((path, doc_id), number, options)
        return self._pixels[: math.prod(shape)].reshape(shape), content

    def close(self) -> None:
        self._stop()
        os.close(self._memory)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            descriptors = (theirs.fileno(), self._memory)
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "maple_data.pages.serve", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._ready = self._used = False

    def _stop(self) -> int:
        self._child.kill()
        self._connection.close()
        return self._child.wait()

    def _restart(self) -> int:
        code = self._stop()
        self._start()
        return code

    def _ask(self, *request: Any) -> Any:
        # A death may be no fault of the page's: someone's `kill`, or the kernel short of memory.
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(EOFError, OSError):
                reply = self._exchange(request)
                if isinstance(reply, PdfError):
                    raise reply
                return reply
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(5)  # For its own exit code.
            started, code = self._ready, self._restart()
            if code == -signal.SIGALRM:
                raise PdfError("timeout", f"It took more than --page-timeout, {self._seconds:g} s.")
        cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        if not started:
            raise MapleError(
                f"The renderer does not start ({cause}). Check that `python -m maple_data.pages.serve` "
                "can import PyMuPDF and OpenCV on every machine: pip install '.[data]'."
            )
        raise PdfError("crash", f"The renderer died {_ATTEMPTS} times on it ({cause}).")

    def _exchange(self, request: Any) -> Any:
        if not self._ready:
            self._connection.send((self._passwords, self._seconds))
            self._ready = self._connection.recv() == "ready"
        used, self._used = self._used, True
        self._connection.send(request)
        while not self._connection.poll(_WATCH_SECONDS):
            if psutil.Process(self._child.pid).memory_info().rss > self._memory_mb * 1e6:
                self._restart()
                if used:  # Earlier pages may have left the memory behind.
                    return self._exchange(request)
                return PdfError("memory", f"It needs more than page_memory_mb, {self._memory_mb:g} MB.")
        return self._connection.recv()
