"""Opening a PDF, with a reason of its own for each way that fails."""

import os
import re
from collections.abc import Sequence

import pymupdf

from maple_data.pages.outcome import PdfError

_EDGE_BYTES = 2**20


def open_pdf(path: str | os.PathLike[str], passwords: Sequence[str] = ()) -> pymupdf.Document:
    """An open, unlocked document with at least one page, or PdfError."""
    pymupdf.TOOLS.mupdf_display_errors(False)
    try:
        with open(path, "rb") as file:
            head = file.read(_EDGE_BYTES)
            file.seek(max(os.fstat(file.fileno()).st_size - _EDGE_BYTES, 0))
            tail = file.read()
            if not head:
                raise PdfError("empty", "The file has no bytes.")
            if b"%PDF-" not in head:
                raise PdfError("not_pdf", f"The file has no PDF header. It begins {head[:24]!r}.")
            file.seek(0)
            # MuPDF cannot take a name that is not UTF-8.
            name = os.fspath(path) if os.fspath(path).isprintable() else f"/dev/fd/{file.fileno()}"
            _, marker, rest = tail.rpartition(b"%%EOF")
            return _open(name, passwords, ends_early=not marker or bool(re.search(rb"\d \d+ obj", rest)))
    except OSError as error:
        raise PdfError("unreadable", f"{error.strerror}.") from None
    finally:
        pymupdf.TOOLS.mupdf_warnings()  # Clears them, so that none is blamed on a page.


def _open(name: str, passwords: Sequence[str], ends_early: bool) -> pymupdf.Document:
    # Whatever MuPDF salvages of such a file may lack fonts and images without a word.
    truncated = PdfError("truncated", "The file ends before the PDF does. Download it again.")
    try:
        document = pymupdf.open(name, filetype="pdf")
        if not document.is_pdf:
            raise PdfError("not_pdf", f"The file is {document.metadata['format']}, not a PDF.")
        if document.needs_pass and not any(map(document.authenticate, passwords)):
            hint = "None of the passwords opens it." if passwords else "It needs a password."
            raise PdfError("password", f"{hint} Run again with --password and --retry-failed.")
        pages = document.page_count
    except PdfError:
        raise
    except Exception as error:  # MuPDF's errors share no narrower base class.
        cause = error.__cause__ or "no structure found"
        raise (
            truncated if ends_early else PdfError("damaged", f"The PDF cannot be parsed: {cause}")
        ) from None
    if ends_early and document.is_repaired:
        raise truncated
    if pages == 0:
        raise PdfError("damaged" if document.is_repaired else "no_pages", "The PDF has no pages.")
    return document
