"""A page's text layer, with the marks of typesetting taken out of its words."""

import re
import unicodedata

import pymupdf

# Without TEXT_CID_FOR_UNKNOWN_UNICODE an unmapped glyph is U+FFFD, not a plausible wrong letter.
_FLAGS = pymupdf.TEXT_PRESERVE_WHITESPACE | pymupdf.TEXT_MEDIABOX_CLIP

# Latin, Armenian, Hebrew and Arabic ligatures and letter shapes. NFKC on all of the text would
# also flatten superscripts and mathematical alphabets.
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")
# Control codes and lone surrogates come from broken font maps, and UTF-8 cannot hold the latter.
_UNREADABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

# TeX draws an accent as a glyph of its own, before its letter. The ASCII ` ^ ~ are left alone:
# they are far more often code or quotation marks. So is an acute typed for an apostrophe.
_ACCENTS = dict(
    zip(
        "¨´ˆ˜¯˘˙˚˝ˇ¸˛",
        "\u0308\u0301\u0302\u0303\u0304\u0306\u0307\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
_LOOSE_ACCENT = re.compile(f"([{''.join(_ACCENTS)}])(?!(?<=´)(?:[stdm]|ll|re|ve)\\b)([^\\W\\d_])")
_DOTTED = {"\u0131": "i", "\u0237": "j"}
# It also strikes a relation through before drawing it, as in "not equal".
_LOOSE_NEGATION = re.compile("(?<![=∈∋≡⊂⊃⊆⊇<>≤≥∼≃≅≈∃])\u0338 ?([=∈∋≡⊂⊃⊆⊇<>≤≥∼≃≅≈∃])")

# Starting at the hyphen lets the search skip ahead; starting at the word costs 20 times as much.
_LINE_END_HYPHEN = re.compile("[-\u2010\u00ad](?<=[^\\W\\d_].) ?\n(?=([^\\W\\d_]+))")
_LAST_WORD = re.compile(r"[^\W\d_]+$")
_LONGEST_WORD = 40
_CONJUNCTIONS = frozenset({"and", "or", "und", "oder"})


def extract_text(page: pymupdf.Page | pymupdf.DisplayList) -> str:
    """The repaired text of the visible page, in the order it is drawn; empty for a bare scan."""
    layer = page.get_textpage(flags=_FLAGS)
    if not isinstance(layer, pymupdf.TextPage):  # A display list returns MuPDF's own object.
        layer = pymupdf.TextPage(layer)
    return repair_text(layer.extractText())


def repair_text(text: str) -> str:
    """Expand ligatures, put accents on their letters (NFC) and rejoin hyphenated words."""
    text = _UNREADABLE.sub("\ufffd", text.replace("\r\n", "\n"))
    if not text.isascii():
        text = _PRESENTATION_FORMS.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
        text = _LOOSE_ACCENT.sub(_accented, text)
        if "\u0338" in text:
            text = _LOOSE_NEGATION.sub("\\1\u0338", text)
        text = unicodedata.normalize("NFC", text)
    return _LINE_END_HYPHEN.sub(_rejoined, text).replace("\u00ad", "").strip()


def _accented(match: re.Match[str]) -> str:
    accent, letter = match.groups()
    return _DOTTED.get(letter, letter) + _ACCENTS[accent]


def _rejoined(match: re.Match[str]) -> str:
    """What replaces a hyphen and line break: nothing inside a word, a hyphen inside a compound."""
    text, tail = match.string, match[1]
    last_word = _LAST_WORD.search(text, max(0, match.start() - _LONGEST_WORD), match.start())
    head, hyphen = last_word[0] if last_word else "", match[0][0]
    if hyphen == "\u00ad":
        return ""
    if f"{head}{hyphen}{tail}" in text:
        return hyphen
    if tail in _CONJUNCTIONS and head + tail not in text:  # As in "left- and right-handed".
        return f"{hyphen} "
    # Typesetters leave two letters or more on each side, and case does not change inside a word.
    one_word = min(len(head), len(tail)) > 1 and (tail.islower() or (head + tail).isupper())
    return "" if one_word else hyphen
