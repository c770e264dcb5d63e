"""What layout needs to know of a character, looked up for a whole page at once."""

import re
import unicodedata

import numpy as np
from numpy.typing import NDArray

# Spacing accents, and the combining marks that they stand for when drawn over or under a letter.
ACCENTS = dict(
    zip(
        "¨´ˆ˜¯˘˙˚˝ˇ¸˛`^~",
        "\u0308\u0301\u0302\u0303\u0304\u0306\u0307\u030a\u030b\u030c\u0327\u0328\u0300\u0302\u0303",
        strict=True,
    )
)
# Chinese characters, kana, and their punctuation.
_UNSPACED = re.compile(
    "[\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\ufe10-\ufe1f\ufe30-\ufe4f"
    "\uff01-\uff0f\uff1a-\uff20\uff5b-\uff9d\U00020000-\U0003ffff]"
)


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
    if (kinds := _KINDS.take(codes)).all():
        return kinds
    for code in set(codes[kinds == 0].tolist()):
        character = chr(code)
        category, direction = unicodedata.category(character), unicodedata.bidirectional(character)
        _KINDS[code] = (
            Kind.KNOWN
            + Kind.SPACE * (category[0] == "Z")
            + Kind.LETTER * (category[0] == "L" and character not in ACCENTS)
            + Kind.DIGIT * (category == "Nd")
            + Kind.MARK * (category in ("Mn", "Me"))
            + Kind.ACCENT * (character in ACCENTS)
            + Kind.CJK * bool(_UNSPACED.match(character))
            + Kind.RIGHT_TO_LEFT * (direction in ("R", "AL"))
            + Kind.UNREADABLE * (category in ("Cc", "Cs", "Co") or 0xFFFD <= code <= 0xFFFF)
            + Kind.LIGATURE * (0xFB00 <= code <= 0xFB06)
        )
    return _KINDS[codes]
