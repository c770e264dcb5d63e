"""Takes the marks of typesetting out of words: ligatures, loose accents and line-end hyphens."""

import bisect
import functools
import gzip
import re
import unicodedata
from importlib import resources

from maple_data.pages.text.kinds import ACCENTS

WORD_END = "\x01"
"""May follow each word of the text. Repairs neither add nor remove one, so words keep their boxes."""

# Latin, Armenian, Hebrew and Arabic ligatures and letter shapes. NFKC on all of the text would
# also flatten superscripts and mathematical alphabets.
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")
# Control codes and lone surrogates come from broken font maps, and UTF-8 cannot hold the latter.
_UNREADABLE = re.compile("[\x00\x02-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

# TeX draws an accent as a glyph of its own, before its letter. The ASCII ` ^ ~ are left alone:
# they are far more often code or quotation marks. So is an acute typed for an apostrophe.
_NON_ASCII_ACCENTS = "".join(accent for accent in ACCENTS if not accent.isascii())
_LOOSE_ACCENT = re.compile(f"([{_NON_ASCII_ACCENTS}])(?!(?<=´)(?:[stdm]|ll|re|ve)\\b)([^\\W\\d_])")
_DOTTED = {"\u0131": "i", "\u0237": "j"}
# It also strikes a relation through before drawing it, as in "not equal".
_LOOSE_NEGATION = re.compile("(?<![=∈∋≡⊂⊃⊆⊇<>≤≥∼≃≅≈∃])\u0338 ?([=∈∋≡⊂⊃⊆⊇<>≤≥∼≃≅≈∃])")

# Starting at the hyphen lets the search skip ahead; starting at the word costs 20 times as much.
_LINE_END_HYPHEN = re.compile(f"[-\u2010\u00ad](?<=[^\\W\\d_].)({WORD_END}?) ?\n(?=([^\\W\\d_]+))")
_LAST_WORD = re.compile(r"[^\W\d_]+$")
_LONGEST_WORD = 40
_SEARCHED_CHARACTERS = 10_000  # On each side of a hyphen, for the same word spelled in full.
_CONJUNCTIONS = frozenset({"and", "or", "und", "oder"})
# The word list has these as words, but technical terms that begin with them take no hyphen.
_PREFIXES = frozenset(
    {"con", "dis", "hyper", "inter", "mis", "over", "per", "pre", "pro", "sub", "super", "under"}
)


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
    return _DOTTED.get(letter, letter) + ACCENTS[accent]


def _rejoined(match: re.Match[str]) -> str:
    """What replaces a hyphen and line break: nothing inside a word, a hyphen inside a compound."""
    text, at, hyphen = match.string, match.start(), match[0][0]
    word_end, tail = match.groups()
    last_word = _LAST_WORD.search(text, max(0, at - _LONGEST_WORD), at)
    head = last_word[0] if last_word else ""
    page = text[max(0, at - _SEARCHED_CHARACTERS) : at + _SEARCHED_CHARACTERS].lower()
    if hyphen == "\u00ad":
        return word_end
    if f"{head}{hyphen}{tail}".lower() in page:
        return hyphen + word_end
    if tail in _CONJUNCTIONS and (head + tail).lower() not in page:  # As in "left- and right-handed".
        return f"{hyphen}{word_end} "
    # Typesetters leave two letters or more on each side, and case does not change inside a word.
    if min(len(head), len(tail)) < 2 or not (tail[0].islower() or (head + tail).isupper()):
        return hyphen + word_end
    head, tail = head.lower(), tail.lower()
    is_compound = head + tail not in page and _is_english_compound(
        head, tail, text[max(0, at - 200) : at + 200]
    )
    return hyphen + word_end if is_compound else word_end


def _is_english_compound(head: str, tail: str, context: str) -> bool:
    """Whether both parts are English words, but not when joined, and the text around them is English."""
    if min(len(head), len(tail)) < 3 or head in _PREFIXES:
        return False
    if not (_is_english(head) and _is_english(tail)):
        return False
    # "non-" may be written either way, so the hyphen on the page stays.
    if _is_english(head + tail) and (head != "non" or tail == "sense"):
        return False
    neighbours = re.findall(r"[^\W\d_]{4,}", context.lower())
    return sum(map(_is_english, neighbours)) >= 0.7 * len(neighbours)


def _is_english(word: str) -> bool:
    """Search the word list in place. Loading it with SpellChecker costs each renderer 0.3 s and 37 MB."""
    listing, wanted = _word_list(), word.encode()

    def word_after(offset: int) -> bytes:
        start = listing.find(b'\n"', offset)
        return listing[start + 2 : listing.find(b'"', start + 2)] if start >= 0 else b"\xff"

    return word_after(bisect.bisect_left(range(len(listing)), wanted, key=word_after)) == wanted


@functools.cache
def _word_list() -> bytes:
    """pyspellchecker's English words: a JSON object with its keys sorted, one on each line."""
    return gzip.decompress((resources.files("spellchecker") / "resources" / "en.json.gz").read_bytes())
