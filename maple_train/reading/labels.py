"""Which token and which character lie under each frame, from a page's word boxes.

Only words have boxes. Within a word, a token's place is estimated from the usual widths of its letters,
and the reader refines that as it learns.
"""

import functools
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maple_data.dataset import Page
from maple_train.reading.frames import Frames

CHARACTER_CLASSES = 256
SHIFTS = (-2, -1, 0, 1, 2)
"""By how many frames a token's estimated start may be wrong."""
SPACE_MARKS = "Ġ▁ "
"""How tokenizers write the space that starts a word."""
_WIDTHS = (
    dict.fromkeys("ABCDEFGHKLNOPQRSTUVXYZ", 1.35)
    | dict.fromkeys("ijl.,;:'’|!", 0.55)
    | dict.fromkeys("ftrI()[]-/", 0.7)
    | dict.fromkeys("mwMW", 1.6)
)
_SPACE_PIXELS = 4
_FURTHEST_WORD = 3
"""A word whose centre is more pixels than this from every line has been missed by the line finder."""


@dataclass(frozen=True)
class Pieces:
    """Tokens or characters, in the text's order."""

    ids: NDArray[np.int64]
    word: NDArray[np.int64]
    """Into the page's word boxes."""
    x: NDArray[np.float64]
    """[N, 2]: the left and right edge on the page."""

    def frame_ranges(self, page: Page, frames: Frames) -> NDArray[np.intp]:
        """[N, 2]: each piece's first frame and the one after its last. Both are 0 if it is on no line."""
        line, distance = frames.nearest_line(page.word_boxes.reshape(-1, 2, 2).mean(axis=1))
        ranges = frames.index(line[self.word, None], self.x)
        ranges[:, 1] = np.maximum(ranges[:, 1], ranges[:, 0] + 1)
        # A watermark's box is far taller than the line that it crosses.
        word_height, line_height = (box[:, 3] - box[:, 1] for box in (page.word_boxes, frames.lines[line]))
        on_line = (distance <= _FURTHEST_WORD) & (word_height <= 4 * line_height)
        return ranges * (frames.real[ranges[:, 0]] & on_line[self.word])[:, None]


class Labeller:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._tokenise = functools.lru_cache(2**16)(self._tokenise_word)

    def tokens(self, page: Page) -> Pieces:
        """The text layer's tokens. Each word is tokenised as it would be after a space."""
        ids, offsets = [np.zeros(0, np.int64)], [np.zeros((0, 2))]
        for word in re.finditer(r"\S+", page.text):
            word_ids, edges = self._tokenise(word[0])
            ids.append(word_ids)
            offsets.append(word.start() + edges)
        return _place(page, np.concatenate(ids), np.concatenate(offsets))

    def characters(self, page: Page) -> Pieces:
        """The text layer's characters, as classes from 1 up. Those past Latin-1 share classes."""
        codes = np.fromiter(map(ord, page.text), np.int64, len(page.text))
        offsets = np.arange(len(codes))[:, None] + np.array([0.0, 1.0])
        return _place(page, np.where(codes < 128, codes, 128 + codes % 128), offsets)

    def _tokenise_word(self, word: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The tokens [N], and where each starts and stops in the word [N, 2], in characters."""
        ids = self._tokenizer(f" {word}", add_special_tokens=False, split_special_tokens=True)["input_ids"]
        # Offsets would be exact, but not every tokenizer gives them, and a character can be several tokens.
        sizes = [len(token.lstrip(SPACE_MARKS)) for token in self._tokenizer.convert_ids_to_tokens(ids)]
        edges = np.cumsum([0, *sizes]) * len(word) / max(sum(sizes), 1)
        return np.array(ids, np.int64), np.stack([edges[:-1], edges[1:]], axis=1)


def _place(page: Page, ids: NDArray[np.int64], offsets: NDArray[np.float64]) -> Pieces:
    """Put pieces of the text on the page. One that spans two boxes goes in the box where it starts."""
    spans, text = page.word_spans, page.text
    word = np.searchsorted(spans[:, 0], offsets[:, 0], side="right") - 1
    boxed = (word >= 0) & (offsets[:, 0] < spans[word, 1]) if len(spans) else np.zeros(len(ids), bool)
    ids, word, offsets = ids[boxed], word[boxed], offsets[boxed]
    advance = np.cumsum([0, *(_WIDTHS.get(character, 1) for character in text)])
    start, stop = advance[spans[word]].T[..., None]
    share = np.clip((np.interp(offsets, np.arange(len(advance)), advance) - start) / (stop - start), 0, 1)
    right_to_left = np.array([unicodedata.bidirectional(text[i]) in ("R", "AL") for i in spans[:, 0]], bool)
    share = np.where(right_to_left[word, None], 1 - share[:, ::-1], share)
    left, right = page.word_boxes[word][:, [0, 2]].T[..., None]
    x = left + share * (right - left)
    x[offsets[:, 0] == offsets[:, 1], 0] -= (
        _SPACE_PIXELS  # A token that is only a space lies before its word.
    )
    return Pieces(ids, word, x)


def owners(ranges: NDArray[np.intp], frames: int) -> NDArray[np.int64]:
    """[F]: the piece that each frame belongs to, or -1."""
    owner = np.full(frames, -1)
    for piece, (start, stop) in enumerate(ranges.tolist()):
        owner[start:stop] = piece
    return owner


def movable_starts(unit: NDArray[np.int64]) -> NDArray[np.int64]:
    """[B, len(SHIFTS)]: for each unit that directly follows another, the frames where it may really start.

    A start cannot pass the middle of either unit. Such frames are -1.
    """
    edges = np.append(np.flatnonzero(np.diff(unit, prepend=-2)), len(unit))
    middles, is_unit = (edges[:-1] + edges[1:] - 1) // 2, unit[edges[:-1]] >= 0
    frames = edges[1:-1, None] + np.array(SHIFTS)
    possible = (frames > middles[:-1, None]) & (frames <= middles[1:, None])
    return np.where(possible, frames, -1)[is_unit[:-1] & is_unit[1:]]
