"""The characters that MuPDF finds on a page, as numpy arrays in drawing order."""

import ctypes
import unicodedata

import numpy as np
import pymupdf
from numpy.typing import NDArray
from pymupdf import mupdf

# MuPDF's fz_stext_char. Points are complex numbers, x + iy, so that a rotation is a product.
# `quad` holds the upper left, upper right, lower left and lower right corners.
RECORD = np.dtype(
    [
        ("code", np.int32),
        ("bidi", np.uint16),
        ("flags", np.uint16),
        ("argb", np.uint32),
        ("origin", np.complex64),
        ("quad", np.complex64, 4),
        ("size", np.float32),
        ("font", np.uintp),
        ("next", np.uintp),
    ],
    align=True,
)
_POINTER_SIZE = ctypes.sizeof(ctypes.c_size_t)

# With ACCURATE_BBOXES a quad spans the glyph's advance along the line, and its ink across the line.
# Without USE_CID_FOR_UNKNOWN_UNICODE an unmapped glyph is U+FFFD, not a plausible wrong letter.
# MuPDF's own SEGMENT and COLLECT_STYLES are left off: they cost 35 and 21 ms a page, against 0.7.
_FLAGS = (
    mupdf.FZ_STEXT_PRESERVE_LIGATURES
    | mupdf.FZ_STEXT_PRESERVE_WHITESPACE
    | mupdf.FZ_STEXT_INHIBIT_SPACES
    | mupdf.FZ_STEXT_CLIP
    | mupdf.FZ_STEXT_ACCURATE_BBOXES
)

# Spacing accents, and the combining marks that they stand for when drawn over or under a letter.
ACCENTS = dict(
    zip(
        "¨´ˆ˜¯˘˙˚˝ˇ¸˛`^~",
        "\u0308\u0301\u0302\u0303\u0304\u0306\u0307\u030a\u030b\u030c\u0327\u0328\u0300\u0302\u0303",
        strict=True,
    )
)
_UNSPACED_SCRIPTS = ((0x2E80, 0x312F), (0x3190, 0x9FFF), (0xF900, 0xFAFF), (0xFE10, 0xFE1F), (0xFE30, 0xFE4F))
_UNSPACED_SCRIPTS += ((0xFF01, 0xFF0F), (0xFF1A, 0xFF20), (0xFF5B, 0xFF9D), (0x20000, 0x3FFFF))


class Kind:
    """Bits that describe a character. Plain integers, since numpy is slow to convert an enum."""

    KNOWN = 1
    SPACE = 2
    LETTER = 4
    DIGIT = 8
    MARK = 16
    ACCENT = 32
    CJK = 64
    """Of a script that puts no spaces between words. Korean does, so it is not one."""
    RIGHT_TO_LEFT = 128
    UNREADABLE = 256
    """U+FFFD, or what broken font maps give: control codes, surrogates and private-use characters."""
    LIGATURE = 512


_KINDS = np.zeros(0x110000, np.int16)


def kinds_of(codes: NDArray[np.int32]) -> NDArray[np.int16]:
    """The `Kind` bits of each code point."""
    for code in set(codes[_KINDS[codes] == 0].tolist()):
        character = chr(code)
        category, direction = unicodedata.category(character), unicodedata.bidirectional(character)
        _KINDS[code] = (
            Kind.KNOWN
            + Kind.SPACE * (category[0] == "Z")
            + Kind.LETTER * (category[0] == "L" and character not in ACCENTS)
            + Kind.DIGIT * (category == "Nd")
            + Kind.MARK * (category in ("Mn", "Me"))
            + Kind.ACCENT * (character in ACCENTS)
            + Kind.CJK * any(low <= code <= high for low, high in _UNSPACED_SCRIPTS)
            + Kind.RIGHT_TO_LEFT * (direction in ("R", "AL"))
            + Kind.UNREADABLE * (category in ("Cc", "Cs", "Co") or 0xFFFD <= code <= 0xFFFF)
            + Kind.LIGATURE * (0xFB00 <= code <= 0xFB06)
        )
    return _KINDS[codes]


def read_characters(
    content: pymupdf.DisplayList,
) -> tuple[NDArray[np.void], NDArray[np.complex64], NDArray[np.bool_]]:
    """A `RECORD` for each visible character, the direction of its baseline, and whether it is set vertically.

    PyMuPDF's `rawdict` takes 8 ms a page to make Python objects of the same data, and pdfium 14 ms.
    Copying MuPDF's records takes 0.3 ms. `_check_layout` makes sure that we know their layout.
    """
    page = mupdf.FzStextPage(mupdf.fz_bound_display_list(content.this))
    options = mupdf.FzStextOptions()
    options.flags = _FLAGS
    device = mupdf.fz_new_stext_device(page, options)
    everywhere = mupdf.FzRect(mupdf.FzRect.Fixed_INFINITE)
    try:
        mupdf.fz_run_display_list(content.this, device, mupdf.FzMatrix(), everywhere, mupdf.FzCookie())
        # Closing the device reverses right-to-left text, so the records are read first.
        return _copy_records(page)
    finally:
        mupdf.fz_close_device(device)


def _copy_records(
    page: mupdf.FzStextPage,
) -> tuple[NDArray[np.void], NDArray[np.complex64], NDArray[np.bool_]]:
    next_of = ctypes.cast(RECORD.itemsize - _POINTER_SIZE, ctypes.POINTER(ctypes.c_size_t))
    addresses: list[int] = []
    ends, directions, vertical = [0], [], []
    for block in page:
        line = block.begin().m_internal if block.m_internal.type == mupdf.FZ_STEXT_BLOCK_TEXT else None
        while line:
            first, direction = line.first_char, line.dir
            address = int(first.this) if first else 0
            while address:
                addresses.append(address)
                address = next_of[address // _POINTER_SIZE]
            ends.append(len(addresses))
            directions.append(complex(direction.x, direction.y))
            vertical.append(line.wmode)
            line = line.next
    counts = np.diff(ends)
    return (
        _records_at(np.array(addresses, np.intp)),
        np.array(directions, np.complex64).repeat(counts),
        np.array(vertical, np.bool_).repeat(counts),
    )


def _records_at(addresses: NDArray[np.intp]) -> NDArray[np.void]:
    if not len(addresses):
        return np.empty(0, RECORD)
    first, last = int(addresses.min()), int(addresses.max())
    memory = (ctypes.c_char * (last - first + RECORD.itemsize)).from_address(first)
    # A view with a record starting at every byte. Only the records that are indexed are read.
    records: NDArray[np.void] = np.ndarray(last - first + 1, f"V{RECORD.itemsize}", memory, strides=(1,))
    return records[addresses - first].view(RECORD)


def _check_layout() -> None:
    character = mupdf.fz_stext_char()
    character.c, character.argb, character.origin.y, character.quad.lr.x, character.size = 1, 2, 3, 4, 5
    character.next = character
    record = _records_at(np.array([int(character.this)]))[0]
    found = record["code"], record["argb"], record["origin"].imag, record["quad"][3].real, record["size"]
    if found != (1, 2, 3, 4, 5) or record["next"] != int(character.this):
        raise ImportError(f"PyMuPDF {pymupdf.__version__} is not supported: pip install 'pymupdf==2.2.*'.")


_check_layout()
