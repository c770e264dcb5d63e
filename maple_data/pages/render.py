"""Renders a PDF page as large as a given number of tiles allows."""

import math
import mmap
from dataclasses import dataclass

import numpy as np
import pymupdf
from numpy.typing import NDArray
from pymupdf import mupdf

from maple_data.vae.interface import TILE

MAX_TILES = 20


@dataclass(frozen=True)
class Rendered:
    """A page at the top left of whole tiles, padded with its own background colour."""

    pixels: NDArray[np.uint8]
    """RGB, [H, W, 3], with H and W multiples of the tile size."""
    size: tuple[int, int]
    """Width and height of the page itself."""

    @property
    def unpadded(self) -> NDArray[np.uint8]:
        """A view of the page without its padding, [height, width, 3]."""
        width, height = self.size
        return self.pixels[:height, :width]


def fitted_size(width: float, height: float, max_tiles: int = MAX_TILES) -> tuple[int, int]:
    """The largest size in pixels, at this aspect ratio, that a grid of at most `max_tiles` holds."""
    if max_tiles < 1:
        raise ValueError(f"max_tiles must be at least 1, not {max_tiles}.")
    if not (0 < width < math.inf and 0 < height < math.inf):
        raise ValueError(f"The page has no area: it measures {width:g} x {height:g} points.")
    scale = TILE * max(
        min(columns / width, (max_tiles // columns) / height) for columns in range(1, max_tiles + 1)
    )
    return max(1, round(width * scale)), max(1, round(height * scale))


def render_page(
    page: pymupdf.Page | pymupdf.DisplayList, max_tiles: int = MAX_TILES, buffer: mmap.mmap | None = None
) -> Rendered:
    """Render as a viewer does: upright, cropped, with annotations and form fields.

    Pass `page.get_displaylist()` here and to `read_text` to interpret the page only once.
    """
    content = page.get_displaylist() if isinstance(page, pymupdf.Page) else page
    box = content.rect
    width, height = fitted_size(box.width, box.height, max_tiles)
    rendered = _white_tiles(width, height, buffer)
    # Each axis has its own scale, slightly too large, so that the page covers its last row and column
    # of pixels. A partly covered one would be a bright line on a dark page.
    scale = mupdf.fz_scale((width + 4e-4) / box.width, (height + 4e-4) / box.height)
    # Drawing straight into the tiles gives the same pixels as `get_pixmap`, and saves a copy.
    samples, stride = mupdf.python_mutable_buffer_data(rendered.pixels), rendered.pixels.strides[0]
    rgb, spot_colours, alpha = mupdf.fz_device_rgb(), mupdf.FzSeparations(), 0
    pixmap = mupdf.fz_new_pixmap_with_data(rgb, width, height, spot_colours, alpha, stride, samples)
    device = mupdf.fz_new_draw_device(scale, pixmap)
    everywhere = mupdf.FzRect(mupdf.fz_infinite_rect)
    mupdf.fz_run_display_list(content.this, device, mupdf.FzMatrix(), everywhere, mupdf.FzCookie())
    mupdf.fz_close_device(device)
    return _padded_with_paper(rendered)


def pad_to_tiles(image: NDArray[np.uint8], buffer: mmap.mmap | None = None) -> Rendered:
    """Copy an RGB image [height, width, 3] to the top left of whole tiles, in `buffer` if given."""
    rendered = _white_tiles(image.shape[1], image.shape[0], buffer)
    rendered.unpadded[:] = image
    return _padded_with_paper(rendered)


def _white_tiles(width: int, height: int, buffer: mmap.mmap | None) -> Rendered:
    shape = height + -height % TILE, width + -width % TILE, 3
    pixels: NDArray[np.uint8] = np.ndarray(shape, np.uint8, buffer)
    pixels.fill(255)
    return Rendered(pixels, (width, height))


def _padded_with_paper(rendered: Rendered) -> Rendered:
    """Repaint the white padding in the page's background colour."""
    pixels, (width, height) = rendered.pixels, rendered.size
    if (colour := _paper_colour(rendered.unpadded)).min() < 255:
        # Broadcasting a whole row is many times faster than broadcasting three bytes.
        paper = np.tile(colour, (pixels.shape[1], 1))
        pixels[:height, width:], pixels[height:] = paper[width:], paper
    return rendered


def _paper_colour(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The median pixel of the commonest colour, counted in coarse bins to allow for a scan's noise."""
    height, width, _ = image.shape
    sample = image[:: height // 32 + 1, :: width // 32 + 1].reshape(-1, 3)
    coarse = (sample >> 5) @ np.array([64, 8, 1])
    commonest = sample[coarse == np.bincount(coarse).argmax()]
    middle: NDArray[np.uint8] = np.sort(commonest, axis=0, kind="stable")[len(commonest) // 2]
    return middle
