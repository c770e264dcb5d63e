"""The options, results and errors that pass between a worker and its renderer. Imports no PyMuPDF."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maple_core.errors import MapleError


def storable(text: str) -> str:
    """Escape what UTF-8 cannot encode, such as the raw bytes that MuPDF quotes in its messages."""
    return text.encode("utf-8", "backslashreplace").decode()


class PdfError(MapleError):
    """A file or a page cannot be read. `reason` is one word for the ledger, and `detail` a sentence."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, storable(detail)

    def __str__(self) -> str:
        return self.detail


@dataclass(frozen=True)
class PageOptions:
    max_tiles: int
    cell: int
    images: bool
    max_image_pixels: float


@dataclass(frozen=True)
class PageContent:
    """Everything about a rendered page except its pixels, which are passed in shared memory."""

    size: tuple[int, int]
    mask: NDArray[np.bool_]
    background: NDArray[np.uint8]
    text: str
    word_boxes: NDArray[np.int32]
    word_spans: NDArray[np.int32]
    unreadable_text: bool
    """Whether text was left out because it has no Unicode mapping. See `text.PageText` for these four."""
    pixel_hash: bytes
    png: bytes | None
    note: str | None
    """The renderer's complaint about an image that it drew only in part."""
