"""What runs in the child process of `sandbox.Sandbox`."""

import mmap
from typing import Any

import cv2
import pymupdf

from maple_data.pages.document import open_pdf
from maple_data.pages.outcome import PageOptions, PdfError
from maple_data.pages.process import process_page


class Renderer:
    """Renders into the shared memory whose descriptor is `memory`, and keeps the last file open."""

    def __init__(self, memory: int, passwords: tuple[str, ...]) -> None:
        cv2.setNumThreads(1)
        self._pixels, self._passwords = mmap.mmap(memory, 0), passwords
        self._file: tuple[str, str] | None = None
        self._document: pymupdf.Document = None

    def __call__(self, file: tuple[str, str], number: int | None, options: PageOptions) -> Any:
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
