"""The renderer's own process: answers `sandbox.Sandbox`, one request at a time."""

import contextlib
import ctypes
import mmap
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

import cv2
import pymupdf

from maple_data.pages.document import open_pdf
from maple_data.pages.outcome import PageOptions, PdfError
from maple_data.pages.process import process_page

_PR_SET_PDEATHSIG = 1


class _Renderer:
    def __init__(self, pixels: mmap.mmap, passwords: tuple[str, ...]) -> None:
        self._pixels, self._passwords = pixels, passwords
        self._file: tuple[str, str] | None = None
        self._document: pymupdf.Document = None

    def answer(self, file: tuple[str, str], number: int | None, options: PageOptions) -> Any:
        """The page count if `number` is None, else that page. `file` is its path and doc_id."""
        try:
            if file != self._file:
                self._close()
                self._document, self._file = open_pdf(file[0], self._passwords), file
            if number is None:
                return self._document.page_count
            pixels, content = process_page(self._document, number, options, self._pixels)
        except PdfError as error:
            self._close()
            return error
        return pixels.shape, content

    def _close(self) -> None:
        if self._document is not None:
            self._document.close()
        self._document = self._file = None
        pymupdf.TOOLS.store_shrink(100)


def serve(socket: int, memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    cv2.setNumThreads(1)
    with Connection(socket) as connection, contextlib.suppress(EOFError, ConnectionError):
        passwords, seconds = connection.recv()
        renderer = _Renderer(mmap.mmap(memory, 0), passwords)
        connection.send("ready")
        while True:
            request = connection.recv()
            # Python's handlers wait for MuPDF to return. The default action ends the process regardless.
            signal.setitimer(signal.ITIMER_REAL, seconds)
            reply = renderer.answer(*request)
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(reply)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]))
