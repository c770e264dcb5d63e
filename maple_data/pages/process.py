"""One page of an open PDF into pixels, foreground and text, telling a damaged page from a blank one."""

import mmap
import re

import cv2
import numpy as np
import pymupdf
import xxhash
from numpy.typing import NDArray
from pymupdf import mupdf

from maple_data.pages.foreground import detect_foreground
from maple_data.pages.outcome import PageContent, PageOptions, PdfError, storable
from maple_data.pages.render import render_page
from maple_data.pages.text import extract_text

# MuPDF draws what it can and only warns. Sound files warn too, so these are the warnings of lost content.
_LOST_CONTENT = re.compile(
    r"^.*(syntax errors|read error|premature end|cannot find XObject|library error: zlib|truncated image).*$",
    re.MULTILINE,
)
_FEW_OBJECTS = 32
_NO_MEMORY = re.compile(r"(malloc|calloc|realloc).* failed|out of memory", re.IGNORECASE)


def process_page(
    document: pymupdf.Document, number: int, options: PageOptions, buffer: mmap.mmap
) -> tuple[NDArray[np.uint8], PageContent]:
    """The padded pixels [H, W, 3], which lie in `buffer`, and all else of a page, or PdfError.

    After an error, reopen the document: MuPDF caches a broken object and warns of it only once.
    """
    pymupdf.TOOLS.mupdf_warnings()
    try:
        page = document[number]
        content = page.get_displaylist()
        reading = pymupdf.TOOLS.mupdf_warnings()
        if lost := _LOST_CONTENT.search(reading):
            raise PdfError("damaged", f"The page's content is broken: {lost[0]}")
        images = _image_sizes(page, content)
        _check_images(images, options.max_image_pixels)
        rendered = render_page(content, options.max_tiles, buffer)
        text = extract_text(content)
        drawing = pymupdf.TOOLS.mupdf_warnings()
        if _NO_MEMORY.search(reading + drawing):
            raise MemoryError
        foreground = detect_foreground(rendered, options.cell)
        if not foreground.mask.any():
            _check_blank(page, f"{reading}\n{drawing}")
    except PdfError:
        raise
    except Exception as error:  # MuPDF's errors share no narrower base class.
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise PdfError("memory", "Rendering ran out of memory.") from None
        raise PdfError("damaged", f"The page cannot be rendered: {error}") from None
    if images:
        # Decoded images would pile up in MuPDF's cache, and one cached at another scale changes the pixels.
        pymupdf.TOOLS.store_shrink(100)

    digest = xxhash.xxh3_128(repr(rendered.size).encode())
    digest.update(rendered.pixels.data)
    flaw = _LOST_CONTENT.search(drawing)
    return rendered.pixels, PageContent(
        size=rendered.size,
        mask=foreground.mask,
        background=foreground.background,
        text=text,
        pixel_hash=digest.digest(),
        png=_png(rendered.unpadded) if options.images else None,
        note=storable(flaw[0]) if flaw else None,
    )


def _image_sizes(page: pymupdf.Page, content: pymupdf.DisplayList) -> list[tuple[int, int]]:
    """The width and height of each image of the page, without decoding it."""
    resources = mupdf.pdf_page_resources(mupdf.pdf_page_from_fz_page(page.this))
    if mupdf.pdf_dict_len(mupdf.pdf_dict_gets(resources, "XObject")) <= _FEW_OBJECTS:
        return [(width, height) for _, _, width, height, *_ in page.get_images()]
    # Some writers give every page the whole file's resources. Then it is quicker to see what is drawn.
    layout = pymupdf.TextPage(content.get_textpage(flags=pymupdf.TEXT_PRESERVE_IMAGES))
    return [(image["width"], image["height"]) for image in layout.extractIMGINFO()]


def _check_images(images: list[tuple[int, int]], max_pixels: float) -> None:
    for width, height in images:
        if width * height > max_pixels:
            raise PdfError(
                "too_many_pixels", f"The page holds a {width} x {height} image, above max_image_megapixels."
            )


def _check_blank(page: pymupdf.Page, warnings: str) -> None:
    """A page is blank only if nothing suggests that it was meant to show something."""
    complaints = [line for line in warnings.splitlines() if line and "ICC profile" not in line]
    if page.parent.is_repaired:
        complaints.append("the file had to be repaired")
    if not all(
        0 < xref < page.parent.xref_length() and page.parent.xref_is_stream(xref)
        for xref in page.get_contents()
    ):
        complaints.append("its content stream is missing")
    if complaints:
        raise PdfError("damaged", f"The page shows nothing, and: {complaints[0]}")


def _png(image: NDArray[np.uint8]) -> bytes:
    _, data = cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    return bytes(data)
