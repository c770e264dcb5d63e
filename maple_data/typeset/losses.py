"""What a document lost on its way to the page, and the share of it that was kept."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field

_EXAMPLES = 5
_CJK = "\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_CJK}]|\d|[^\W\d_{_CJK}]+")
_COMMAND = re.compile(r"\\(?:begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+|\\.")


@dataclass
class Losses:
    """Counts by kind. Each loss is a loss on both sides: the page and the text."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, kind: str, example: str) -> None:
        self.counts[kind] += 1
        examples, example = self.examples.setdefault(kind, []), " ".join(example.split())[:120]
        if len(examples) < _EXAMPLES and example not in examples:
            examples.append(example)


def kept_characters(source: str, text: str) -> tuple[int, int]:
    """The letters and digits in those words of `source` that `text` also has, and in all its words.

    This compares the two ends and trusts nothing between them, so it also sees what a parser drops in
    silence. A digit or a CJK character is a word; the names of TeX commands are not.
    """
    before, after = (
        Counter(_WORD.findall(_COMMAND.sub(" ", unicodedata.normalize("NFC", side))))
        for side in (source, text)
    )
    kept, total = (sum(len(word) * n for word, n in words.items()) for words in (before & after, before))
    return kept, total
