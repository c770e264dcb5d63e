"""A tokenised corpus as pools for the planner, and its spans as batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maple_train.data.planner import Span
from maple_train.data.sequences import Sequences
from maple_train.data.token_cache import Corpus


@dataclass(frozen=True)
class TextPool:
    """Runs of tokens, each inside one document. The model reads `start:stop` and predicts one further."""

    corpus: Corpus
    document: NDArray[np.int64]
    part: NDArray[np.int64]
    """A run's place in its document."""
    start: NDArray[np.int64]
    stop: NDArray[np.int64]

    @classmethod
    def of(cls, corpus: Corpus, limit: int) -> Self:
        """Every document in runs of at most `limit`, so that each token but its first is a target once."""
        ends = np.asarray(corpus.ends)
        starts = ends - np.diff(ends, prepend=0)
        runs = -(-np.maximum(ends - starts - 1, 0) // limit)
        document = np.repeat(np.arange(len(ends)), runs)
        part = np.arange(len(document)) - (np.cumsum(runs) - runs)[document]
        start = starts[document] + part * limit
        return cls(corpus, document, part, start, np.minimum(start + limit, ends[document] - 1))

    def take(self, runs: NDArray[np.intp] | NDArray[np.bool_]) -> Self:
        return type(self)(
            self.corpus, self.document[runs], self.part[runs], self.start[runs], self.stop[runs]
        )

    @property
    def tokens(self) -> int:
        return int(self.stop.sum() - self.start.sum())

    def __len__(self) -> int:
        return len(self.start)

    def spans(self, position: int) -> list[Span]:
        start, stop = int(self.start[position]), int(self.stop[position])
        return [Span(int(self.document[position]), start, stop, stop - start)]


@dataclass(frozen=True)
class TextBatch:
    ids: Tensor
    """[T]."""
    sequences: Sequences
    scored: Tensor
    """[S], into `ids`: the tokens whose successor is a target."""
    labels: Tensor
    """[S]: those successors."""

    @property
    def counts(self) -> dict[str, int]:
        return {"ce": len(self.labels)}


def pack_text(spans: Sequence[tuple[Corpus, Span]]) -> TextBatch:
    runs = [corpus.tokens[span.start : span.stop + 1].astype(np.int64) for corpus, span in spans]
    is_target = [
        corpus.scored[span.start + 1 : span.stop + 1] if len(corpus.scored) else np.ones(span.tokens, bool)
        for corpus, span in spans
    ]
    scored = np.flatnonzero(np.concatenate(is_target))
    return TextBatch(
        ids=torch.from_numpy(np.concatenate([run[:-1] for run in runs])),
        sequences=Sequences.of(span.tokens for _, span in spans),
        scored=torch.from_numpy(scored),
        labels=torch.from_numpy(np.concatenate([run[1:] for run in runs])[scored]),
    )
