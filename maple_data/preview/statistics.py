"""Histograms and the reasons for drops, from one pass over the tables. No shard is read."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from maple_data.dataset import Dataset
from maple_data.dataset.tables import PRIMARY, WRITTEN
from maple_data.vae import TILE

EXAMPLES = 20
_MOST_BINS = 25


@dataclass(frozen=True)
class Histogram:
    """`counts[n]` values lie in [n * step, (n + 1) * step). With `open_ended` the last bin has no top."""

    title: str
    counted: str
    step: int
    counts: list[int]
    open_ended: bool
    median: int
    largest: int


@dataclass(frozen=True)
class Drop:
    """Pages, or whole files, that went for one reason."""

    reason: str
    status: str
    unit: str
    count: int
    examples: list[dict[str, Any]]
    """Ledger rows: source, number and detail."""


def histogram(title: str, counted: str, frequencies: Counter[int]) -> Histogram:
    """Bins of a round width. They cover 99% of the values, so that one outlier cannot flatten the rest."""
    values = np.array(sorted(frequencies))
    weights = np.array([frequencies[value] for value in values])
    median, bulk = values[np.searchsorted(weights.cumsum(), np.array([0.5, 0.99]) * weights.sum())]
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(step for step in steps if bulk // step < _MOST_BINS)
    bins = np.minimum(values // step, bulk // step + 1)
    counts = np.bincount(bins, weights).astype(int).tolist()
    return Histogram(
        title, counted, step, counts, bool(bins[-1] > bulk // step), int(median), int(values[-1])
    )


def histograms(dataset: Dataset) -> list[Histogram]:
    tokens, shares, characters, pages = (Counter[int]() for _ in range(4))
    cells_in_tile = (TILE // dataset.cell) ** 2
    for batch in dataset.ledger(["status", "tokens", "characters", "tile_counts"]):
        written = batch.filter(pc.equal(batch["status"], WRITTEN))
        kept = written["tokens"].to_numpy().astype(np.int64)
        _tally(tokens, kept)
        _tally(shares, 100 * kept // (written["tile_counts"].value_lengths().to_numpy() * cells_in_tile))
        _tally(characters, written["characters"].to_numpy())
    for batch in dataset.files():
        _tally(pages, batch["pages"].filter(pc.equal(batch["status"], PRIMARY)).to_numpy())
    tallies = [
        ("Tokens in a page", "pages", tokens),
        ("Foreground, % of a page's cells", "pages", shares),
        ("Characters in a page's text layer", "pages", characters),
        ("Pages in a document", "documents", pages),
    ]
    return [histogram(*tally) for tally in tallies if tally[2]]


def drops(dataset: Dataset) -> list[Drop]:
    """Commonest first, with examples from as many different files as there are."""
    counts: Counter[tuple[str, str, bool]] = Counter()
    examples: dict[tuple[str, str, bool], dict[str, dict[str, Any]]] = defaultdict(dict)
    for batch in dataset.ledger(["status", "reason", "source", "number", "detail"]):
        rows = pa.table(batch.filter(pc.not_equal(batch["status"], WRITTEN)))
        rows = rows.append_column("whole", pc.less(rows["number"], 0))
        by_file = rows.group_by(["reason", "status", "whole", "source"], use_threads=False).aggregate(
            [
                ([], "count_all"),
                ("number", "first"),
                ("detail", "first", pc.ScalarAggregateOptions(skip_nulls=False)),
            ]
        )
        totals = by_file.group_by(["reason", "status", "whole"]).aggregate([("count_all", "sum")])
        for total in totals.to_pylist():
            key = total["reason"], total["status"], total["whole"]
            counts[key] += total["count_all_sum"]
            if len(examples[key]) < EXAMPLES:
                alike = (pc.field("reason") == key[0]) & (pc.field("whole") == key[2])
                for row in by_file.filter(alike).slice(0, EXAMPLES).to_pylist():
                    example = {
                        "source": row["source"],
                        "number": row["number_first"],
                        "detail": row["detail_first"],
                    }
                    examples[key].setdefault(row["source"], example)
    return [
        Drop(key[0], key[1], "file" if key[2] else "page", count, list(examples[key].values())[:EXAMPLES])
        for key, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    ]


def _tally(frequencies: Counter[int], values: NDArray[np.integer]) -> None:
    distinct, counts = np.unique(values, return_counts=True)
    frequencies.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
