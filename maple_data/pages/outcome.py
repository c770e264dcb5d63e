"""What comes of a page or a file. Importing this imports no renderer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maple_core.errors import MapleError


def storable(text: str) -> str:
    """MuPDF quotes a file's raw bytes in its messages, and the ledger holds only UTF-8."""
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
    """A rendered page, ready for the VAE but for its pixels, which travel apart."""

    size: tuple[int, int]
    mask: NDArray[np.bool_]
    background: NDArray[np.uint8]
    text: str
    pixel_hash: bytes
    png: bytes | None
    note: str | None
    """The renderer's complaint about an image that it drew only in part."""
