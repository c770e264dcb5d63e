"""A page's text layer in reading order, and where each word is.

The data passes through `mupdf_records`, `glyphs`, `lines` (with `reading_order`), `bidi` and `repair`.
"""

from maple_data.pages.text.extract import PageText as PageText
from maple_data.pages.text.extract import extract_text as extract_text
from maple_data.pages.text.extract import read_text as read_text
from maple_data.pages.text.repair import repair_text as repair_text
