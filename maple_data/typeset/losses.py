"""What was left out of a document, and the share of it that was kept."""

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
    """Counts and examples, by kind, of what is left out of both the pages and the text."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, kind: str, example: str) -> None:
        self.counts[kind] += 1
        examples, example = self.examples.setdefault(kind, []), " ".join(example.split())[:120]
        if len(examples) < _EXAMPLES and example not in examples:
            examples.append(example)


def kept_characters(source: str, text: str) -> tuple[int, int]:
    """(kept, total) letters and digits of `source`. A word is kept if `text` has it too.

    Comparing the input with the output also catches what a parser drops silently.
    A digit or a CJK character is a word; the names of TeX commands are not.
    """
    before, after = (
        Counter(_WORD.findall(_COMMAND.sub(" ", unicodedata.normalize("NFC", side))))
        for side in (source, text)
    )
    kept, total = (sum(len(word) * n for word, n in words.items()) for words in (before & after, before))
    return kept, total
