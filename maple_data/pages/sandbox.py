"""PDFs are opened in a child process, so that a hang, a crash or a memory bomb costs one page.

The child imports no torch and restarts in a fraction of a second. Pixels come back in shared memory.
"""

import math
import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maple_core.children import ChildError, ChildStartError, Limits, PythonChild
from maple_core.errors import MapleError
from maple_data.pages.outcome import PageContent, PageOptions, PdfError
from maple_data.vae.interface import TILE

_ATTEMPTS = 3
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Or glibc hands each page's buffers back to the kernel, and faults them in again for the next.
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}


class Sandbox:
    """Renders pages of up to `max_tiles` tiles, each within `seconds` and `memory_mb`."""

    def __init__(
        self, max_tiles: int, seconds: float, memory_mb: float, passwords: Sequence[str] = ()
    ) -> None:
        if sys.platform == "linux":
            self._memory = os.memfd_create("maple-pixels")
        else:
            with tempfile.TemporaryFile() as file:
                self._memory = os.dup(file.fileno())
        try:
            os.ftruncate(self._memory, max_tiles * TILE * TILE * 3)
        except OSError as error:
            os.close(self._memory)
            message = f"Cannot make the file that holds a page's pixels: {error.strerror}. Check `ulimit -f`."
            raise MapleError(message) from None
        self._pixels = np.frombuffer(mmap.mmap(self._memory, 0), np.uint8)
        self._limits = Limits(seconds=seconds, memory_mb=memory_mb)
        self._child = PythonChild(
            "maple_data.pages.serve:Renderer",
            self._memory,
            tuple(passwords),
            limits=self._limits,
            env=_ENVIRONMENT,
            pass_fds=[self._memory],
        )
        self._child.start()

    def count_pages(self, path: str, doc_id: str) -> int:
        """The number of pages in a file. Raises PdfError."""
        return int(self._call((path, doc_id), None, None))

    def render(
        self, path: str, doc_id: str, number: int, options: PageOptions
    ) -> tuple[NDArray[np.uint8], PageContent]:
        """The padded pixels, valid until the next call, and the rest of the page. Raises PdfError."""
        shape, content = self._call((path, doc_id), number, options)
        return self._pixels[: math.prod(shape)].reshape(shape), content

    def close(self) -> None:
        self._child.close()
        os.close(self._memory)

    def _call(self, *request: Any, attempt: int = 1) -> Any:
        try:
            reply = self._child.call(*request)
        except ChildStartError:
            if attempt == _ATTEMPTS:
                raise
        except ChildError as error:
            if error.reason == "timeout":
                detail = f"It took more than --page-timeout, {self._limits.seconds:g} s."
                raise PdfError("timeout", detail) from None
            if error.reason == "memory":
                detail = f"It needs more than page_memory_mb, {self._limits.memory_mb:g} MB."
                raise PdfError("memory", detail) from None
            if attempt == _ATTEMPTS:
                raise PdfError("crash", f"The renderer {error} on it {_ATTEMPTS} times.") from None
        else:
            if isinstance(reply, PdfError):
                raise reply
            return reply
        # A crash may be no fault of the page's: someone's `kill`, or the kernel short of memory.
        return self._call(*request, attempt=attempt + 1)
