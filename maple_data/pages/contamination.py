"""Finds benchmark questions in a page's text layer.

A question is LaTeX source and a page is extracted text, so both are first reduced to what they share:
letters, digits, + and =, with no spaces. A page then matches a question if it holds all of it, in nearly
the same order, or a run of `RUN` characters from it that is no stock phrase. A table of hashed seeds,
the rarest of each stretch of each question, finds the few places where that is worth checking.
"""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maple_core.errors import MapleError, UsageError
from maple_data.pages.question_files import read_questions

RUN = 50
"""Characters, which are about twelve words."""
_SEED = 8
_STOCK = 3  # A run that this many questions share says nothing about any one of them.
_SLACK = 24
FORMAT_VERSION = 1

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho final sigma tau "
    "upsilon phi chi psi omega"
)
_FUNCTIONS = (
    "sin cos tan cot sec csc sinh cosh tanh arcsin arccos arctan log ln lg exp lim max min det gcd deg"
)
_PRINTS = {name: chr(ord("α") + i) for i, name in enumerate(_GREEK.split()) if name != "final"}
_PRINTS |= {f"var{name}": letter for name, letter in _PRINTS.items()}
_PRINTS |= {name: name for name in [*_FUNCTIONS.split(), "dim", "ker", "arg", "sup", "inf", "mod", "lcm"]}
_PRINTS |= {"pmod": "mod", "bmod": "mod", "ell": "l"}
_TEX = re.compile(
    r"\\(?:begin\{(?:array|tabular)\}(?:\[\w\])?\s*\{(?:[^{}]|\{[^{}]*\})*\}"
    r"|(?:begin|end|[hv]space\*?|[hv]?phantom|label|color|cline)\{[^{}]*\}|\\(?:\[\d+\w\w\])?|([a-zA-Z]+))"
)
_DRAWING = re.compile(r"\[asy\].*?\[/asy\]", re.DOTALL)  # A page may show its source or its picture.
_KEPT = np.array([chr(code).isalnum() or chr(code) in "+=" for code in range(0x10000)])
_KEPT[0x2B0:0x370] = False  # Accents that count as letters.


def normalise(text: str) -> str:
    """The same string for a formula's source and for its text layer: `\\sin^2\\theta` and `sin² 𝜃`."""
    text = _TEX.sub(lambda match: _PRINTS.get((match[1] or "").lower(), ""), _DRAWING.sub("", text))
    codes = _codes(unicodedata.normalize("NFKD", text.replace("≠", "").replace("\u0338=", "")).casefold())
    return codes[_KEPT[np.minimum(codes, 0xFFFF)]].tobytes().decode("utf-32-le")


def _codes(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "replace"), "<u4")


def _hashes(text: str) -> NDArray[np.uint32]:
    """One for each position at which a whole seed begins."""
    codes = _codes(text)
    count = max(len(codes) - _SEED + 1, 0)
    hashes = np.zeros(count, np.uint32)
    for offset in range(_SEED):
        hashes += codes[offset : offset + count]
        hashes *= np.uint32(0x9E3779B1)
    return hashes


@dataclass(frozen=True, eq=False)
class Questions:
    digest: str
    """A hash of the questions checked, whatever their files are called and in whatever order."""
    too_short: int
    """Questions that are not checked, as they would match pages by chance."""
    _text: str  # The normalised questions, each followed by a line break.
    _starts: NDArray[np.int64]  # [questions + 1], into _text.
    _places: tuple[str, ...]
    _needed: NDArray[np.uint8]  # [questions], the seeds that make a place worth checking.
    _seeds: NDArray[np.uint32]  # Sorted hashes.
    _positions: NDArray[np.uint32]  # Of each seed, in _text.
    _sieve: NDArray[np.uint8]  # One bit for each value of a seed's top 24 bits.

    def __len__(self) -> int:
        """The distinct questions that are checked."""
        return len(self._places)

    def to_bytes(self) -> bytes:
        """Versioned JSON, in which a dataset keeps its questions for later builds."""
        places = dict(zip(self._text.splitlines(), self._places, strict=True))
        return json.dumps(
            {"format_version": FORMAT_VERSION, "too_short": self.too_short, "places": places}
        ).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "Questions":
        try:
            stored = json.loads(data)
            if stored["format_version"] > FORMAT_VERSION:
                raise MapleError(
                    "A newer release stored this dataset's benchmark questions. Upgrade to use it."
                )
            return _index(stored["places"], stored["too_short"])
        except (ValueError, KeyError, TypeError):
            raise MapleError(
                "The stored benchmark questions are damaged. Give --decontaminate again."
            ) from None

    def match(self, page_text: str) -> str | None:
        """`file name:line` of a question that is on the page, or None. A whole one is preferred."""
        page, partial = normalise(page_text), None
        for index, start in self._candidates(page):
            question = self._text[self._starts[index] : self._starts[index + 1] - 1]
            window = page[max(start - _SLACK, 0) : max(start + len(question) + _SLACK, 0)]
            if _holds_all(window, question):
                return self._places[index]
            if partial is None and self._shares_run(window, question):
                partial = self._places[index]
        return partial

    def _candidates(self, page: str) -> Iterator[tuple[int, int]]:
        """Each question that enough seeds put at one place on the page, and where it would begin."""
        hashes = _hashes(page)
        at = np.flatnonzero(self._sieve[hashes >> 11] >> (hashes >> 8 & 7) & 1)
        first, last = (self._seeds.searchsorted(hashes[at], side) for side in ("left", "right"))
        counts = last - first
        seeds = np.repeat(last - counts.cumsum(), counts) + np.arange(counts.sum())
        positions = self._positions[seeds]
        index = self._starts.searchsorted(positions, "right") - 1
        begins = np.repeat(at, counts) - (positions - self._starts[index])
        keys = np.sort((index << 32) + begins + 2**31)
        ahead = np.arange(len(keys)) + self._needed[keys >> 32] - 1
        close = (ahead < len(keys)) & (keys[np.minimum(ahead, len(keys) - 1)] - keys <= _SLACK)
        previous = -_SLACK
        for key in keys[close].tolist():
            if key - previous > _SLACK // 2:
                previous = key
                yield key >> 32, (key & 0xFFFFFFFF) - 2**31

    def _shares_run(self, window: str, question: str) -> bool:
        runs = (question[i : i + RUN] for i in range(len(question) - RUN + 1))
        shared = [run for run in runs if run in window]
        # Counting and sums such as x1+x2+x3 are long, and in every book: ask for the variety of prose.
        varied = [run for run in shared if len(set(filter(str.isalpha, run))) >= 10]
        return any(self._text.count(run) < _STOCK for run in varied[:: -RUN // 5][:20])


def _holds_all(window: str, question: str) -> bool:
    """Typesetters emit scripts, limits and fractions in their own order, so near characters may swap."""
    if question in window:
        return True
    size = len(question)
    triples = [question[i : i + 3] in window for i in range(size - 2)]
    if sum(triples) < 0.6 * len(triples):
        return False
    # Slide a stretch of the question's length, counting what it lacks.
    lacking, absent = Counter(question), size
    for position, character in enumerate(window):
        absent -= lacking[character] > 0
        lacking[character] -= 1
        if position >= size:
            lacking[window[position - size]] += 1
            absent += lacking[window[position - size]] > 0
        if absent <= size // 40:
            return True
    return False


def load_questions(paths: Sequence[str]) -> Questions:
    """Index the questions of JSONL, JSON, CSV or Parquet files, or of .txt files with one on each line.

    A folder or a glob stands for its files. One that cannot be read is a UsageError naming the line.
    """
    places: dict[str, str] = {}
    too_short = 0
    try:
        for place, question in read_questions(paths):
            text = normalise(question)
            if _is_specific(question, text):
                places.setdefault(text, place)
            else:
                too_short += 1
    except MapleError as error:
        raise UsageError(f"--decontaminate: {error}") from None
    if not places:
        raise UsageError(
            f"--decontaminate: no question in {', '.join(map(str, paths))} is long enough to check."
        )
    return _index(dict(sorted(places.items())), too_short)


def _is_specific(question: str, normalised: str) -> bool:
    """Many a page asks which of the following is true. A number, or CJK, makes a shorter question rare."""
    has_number, has_formula = re.search(r"\d|[\u2e80-\ud7af]", normalised), re.search(r"[$\\]", question)
    return len(normalised) >= (10 if has_number else 20 if has_formula else 32)


def _index(places: dict[str, str], too_short: int) -> Questions:
    text = "".join(f"{question}\n" for question in places)
    starts = np.cumsum([0, *(len(question) + 1 for question in places)])
    hashes = _hashes(text)
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    frequency = counts[inverse]
    chosen, needed = [], []
    for start, question in zip(starts.tolist(), places, strict=False):
        # Any RUN characters of a long question hold four whole stretches, and so four seeds.
        stretch, count = (
            8 if len(question) >= 2 * RUN else 4 if len(question) >= 32 else 1,
            len(question) - _SEED + 1,
        )
        padded = np.full(-(-count // stretch) * stretch, len(text))
        padded[:count] = frequency[start : start + count]
        rarest = padded.reshape(-1, stretch).argmin(1)
        chosen.append(start + np.arange(0, len(padded), stretch) + rarest)
        needed.append(min(4, 1 + len(rarest) // 6))
    positions = np.concatenate(chosen)
    positions = positions[np.argsort(hashes[positions], kind="stable")].astype(np.uint32)
    sieve = np.zeros(2**24, bool)
    sieve[hashes[positions] >> 8] = True
    return Questions(
        hashlib.sha256(text.encode()).hexdigest(),
        too_short,
        text,
        starts,
        tuple(places.values()),
        np.array(needed, np.uint8),
        hashes[positions],
        positions,
        np.packbits(sieve, bitorder="little"),
    )
