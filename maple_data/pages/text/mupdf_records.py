"""The characters that MuPDF finds on a page, copied from its memory into numpy arrays.

PyMuPDF's `rawdict` takes 8 ms a page to make Python objects of the same data, and pdfium 14 ms. Copying
takes 0.5 ms. The structs are those of MuPDF's public header, and their layout is checked on import.
"""

import ctypes
from array import array

import numpy as np
import pymupdf
from numpy.typing import NDArray
from pymupdf import mupdf

# fz_stext_char, fz_stext_line and fz_stext_block. Points are complex, x + iy, so that a rotation is a
# product. A quad holds the upper left, upper right, lower left and lower right corners.
CHARACTER = np.dtype(
    {
        "names": ["code", "origin", "quad", "size", "font", "next"],
        "formats": ["i4", "c8", "4c8", "f4", "u8", "u8"],
        "offsets": [0, 12, 20, 52, 56, 64],
    }
)
LINE = np.dtype(
    {
        "names": ["vertical", "direction", "first", "next"],
        "formats": ["?", "c8", "u8", "u8"],
        "offsets": [0, 4, 32, 56],
    }
)
_BLOCK = np.dtype({"names": ["type", "first", "next"], "formats": ["i4", "u8", "u8"], "offsets": [0, 24, 64]})

# With ACCURATE_BBOXES a quad spans the glyph's advance along the line, and its ink across the line.
# Without USE_CID_FOR_UNKNOWN_UNICODE an unmapped glyph is U+FFFD, not a plausible wrong letter.
# MuPDF's own SEGMENT and COLLECT_STYLES are left off: they cost 35 and 21 ms a page.
_FLAGS = (
    mupdf.FZ_STEXT_PRESERVE_LIGATURES
    | mupdf.FZ_STEXT_PRESERVE_WHITESPACE
    | mupdf.FZ_STEXT_INHIBIT_SPACES
    | mupdf.FZ_STEXT_CLIP
    | mupdf.FZ_STEXT_ACCURATE_BBOXES
)

_MAX_WORDS = 2**54  # 64-bit processors have at most 57 bits of address.

Records = NDArray[np.void]


def read_records(content: pymupdf.DisplayList) -> tuple[Records, Records, NDArray[np.intp]]:
    """A `CHARACTER` for each visible character in drawing order, MuPDF's `LINE`s, and their lengths."""
    page = mupdf.FzStextPage(mupdf.fz_bound_display_list(content.this))
    device = mupdf.fz_new_stext_device(page, mupdf.FzStextOptions(_FLAGS))
    try:
        mupdf.fz_run_display_list(
            content.this, device, mupdf.FzMatrix(), mupdf.FzRect(mupdf.fz_infinite_rect), mupdf.FzCookie()
        )
        # Closing the device reverses right-to-left text, so the records are read first.
        first = page.m_internal.first_block
        blocks, _ = _read_lists([int(first.this)] if first else [], _BLOCK)
        lines, _ = _read_lists(blocks["first"][blocks["type"] == mupdf.FZ_STEXT_BLOCK_TEXT].tolist(), LINE)
        characters, ends = _read_lists(lines["first"].tolist(), CHARACTER)
        return characters, lines, np.subtract(ends[1:], ends[:-1], dtype=np.intp, casting="unsafe")
    finally:
        mupdf.fz_close_device(device)


def _read_lists(heads: list[int], struct: np.dtype) -> tuple[Records, list[int]]:
    """Copy linked lists of structs. Also returns 0 and the end of each list in the copy."""
    next_of = _WORDS[struct.fields["next"][1] // 8 - 1 :]  # type: ignore[index]
    addresses: list[int] = []
    ends = [0]
    for address in heads:
        while address:
            addresses.append(address)
            address = next_of[address >> 3]
        ends.append(len(addresses))
    return _copy(addresses, struct), ends


def _copy(addresses: list[int], struct: np.dtype) -> Records:
    # A view with a struct starting at every word. It gets no name, so that no traceback prints it.
    words = (np.frombuffer(array("Q", addresses), np.intp) >> 3) - 1
    copied: Records = np.ndarray(_MAX_WORDS, f"V{struct.itemsize}", _WORDS, strides=(8,))[words]
    return copied.view(struct)


def _has_known_layout() -> bool:
    """Fill structs through MuPDF's bindings, and read them back as `read_records` does."""
    character, line, block = mupdf.fz_stext_char(), mupdf.fz_stext_line(), mupdf.fz_stext_block()
    character.c, character.origin.y, character.quad.lr.x, character.size, character.next = (
        1,
        2,
        3,
        4,
        character,
    )
    line.wmode, line.dir.y, line.first_char, line.next = 1, 5, character, line
    block.type, block.next = mupdf.FZ_STEXT_BLOCK_TEXT, block
    at = [int(struct.this) for struct in (character, line, block)]
    _WORDS[(at[2] + _BLOCK.fields["first"][1]) // 8 - 1] = at[1]  # type: ignore[index]
    code, origin, quad, size, _, following = _copy(at[:1], CHARACTER)[0].item()
    return (
        (code, origin, quad[3], size, following) == (1, 2j, 3, 4, at[0])
        and _copy(at[1:2], LINE)[0].item() == (True, 5j, at[0], at[1])
        and _copy(at[2:], _BLOCK)[0].item() == (mupdf.FZ_STEXT_BLOCK_TEXT, at[1], at[2])
        and int(mupdf.FzStextBlock(block).begin().m_internal.this) == at[1]
    )


# All of memory as 64-bit words, from address 8 on: a buffer cannot begin at 0.
_WORDS = memoryview((ctypes.c_char * (16 * _MAX_WORDS)).from_address(8)).cast("B").cast("Q")
if not _has_known_layout():
    raise ImportError(
        f"PyMuPDF {pymupdf.__version__} is not supported. Install pymupdf 2.2, on a 64-bit Python."
    )
