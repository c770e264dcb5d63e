"""A page's text layer in reading order, and where each word is.

The data passes through `mupdf_records`, `glyphs`, `lines` (with `reading_order`), `bidi` and `repair`.
"""

from maple_data.pages.text.extract import PageText, extract_text, read_text
from maple_data.pages.text.repair import repair_text

__all__ = ["PageText", "extract_text", "read_text", "repair_text"]
