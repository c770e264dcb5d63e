"""95% intervals for scores, and tests for differences between them.

A score is sum(values) / sum(weights) over items: right answers over questions, or bits over bytes.
All randomness is seeded, so the same items give the same interval.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05
_RESAMPLES = 10_000
_CHUNK_ELEMENTS = 2_000_000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None
    """The bounds are None where a single item gives no idea of the spread."""


def wilson(correct: int, total: int) -> Estimate:
    """A proportion. Unlike the bootstrap, this does not shrink to a point at 0 out of n."""
    z, p = NormalDist().inv_cdf(1 - ALPHA / 2), correct / total
    centre = p + z * z / (2 * total)
    margin = z * math.sqrt(p * (1 - p) / total + z * z / (4 * total * total))
    low, high = ((centre + sign * margin) / (1 + z * z / total) for sign in (-1, 1))
    return Estimate(p, low if correct else 0.0, high if correct < total else 1.0)


def bootstrap(values: ArrayLike, weights: ArrayLike) -> Estimate:
    """The percentile bootstrap over items. Given per-item differences, it is the paired bootstrap."""
    values, weights = np.asarray(values, float), np.asarray(weights, float)
    value = float(values.sum() / weights.sum())
    if len(values) < 2:
        return Estimate(value, None, None)
    ratios = [values[rows].sum(1) / weights[rows].sum(1) for rows in _draws(len(values), below=len(values))]
    low, high = np.quantile(np.concatenate(ratios), [ALPHA / 2, 1 - ALPHA / 2])
    return Estimate(value, float(low), float(high))


def sign_flip_p(differences: ArrayLike) -> float:
    """The two-sided chance of so large a total difference if the two models were interchangeable.

    This stays valid on few items, where the bootstrap is too sure of itself. On right-or-wrong
    marks it is McNemar's exact test. It is exact up to 16 differing items, and sampled beyond.
    """
    differences = np.asarray(differences, float)
    differences = differences[differences != 0]
    count, observed = len(differences), abs(differences.sum()) * (1 - 1e-12)
    if count <= 16:
        flips = np.arange(2**count)[:, None] >> np.arange(count) & 1
        return float(np.mean(abs((2 * flips - 1) @ differences) >= observed))
    extreme = sum(np.sum(abs((2 * flips - 1) @ differences) >= observed) for flips in _draws(count, below=2))
    # Sampling cannot go below 1 / _RESAMPLES, which a large report's correction would swamp. Hoeffding can.
    bound = 2 * math.exp(-(observed**2) / (2 * np.square(differences).sum()))
    return float(min((extreme + 1) / (_RESAMPLES + 1), bound))


def holm(p_values: Sequence[float]) -> list[float]:
    """p-values adjusted so that the chance of any false finding among them all stays below the level."""
    adjusted, floor = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        adjusted[index] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted


def _draws(count: int, below: int) -> Iterator[np.ndarray]:
    """_RESAMPLES rows of `count` integers, in pieces of bounded size."""
    rng, rows = np.random.default_rng(0), max(1, _CHUNK_ELEMENTS // count)
    for done in range(0, _RESAMPLES, rows):
        yield rng.integers(below, size=(min(rows, _RESAMPLES - done), count))
