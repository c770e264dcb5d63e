"""95% intervals for scores, and tests for differences between them.

A score is sum(values) / sum(weights) over items: right answers over questions, or bits over bytes.
All randomness is seeded, so the same items give the same interval.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

ALPHA = 0.05
_RESAMPLES = 10_000
_BATCH = 200


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    """The bounds are None if there is only one item."""


def wilson(correct: int, total: int) -> Estimate:
    """A proportion. Unlike the bootstrap, this does not shrink to a point at 0 out of n."""
    interval = stats.binomtest(correct, total).proportion_ci(1 - ALPHA, method="wilson")
    return Estimate(correct / total, float(interval.low), float(interval.high))


def bootstrap(values: ArrayLike, weights: ArrayLike) -> Estimate:
    """The percentile bootstrap over items. Given per-item differences, it is the paired bootstrap."""
    values, weights = np.asarray(values, float), np.asarray(weights, float)
    value = float(values.sum() / weights.sum())
    if len(values) < 2:
        return Estimate(value, None, None)
    low, high = stats.bootstrap(
        (values, weights),
        lambda values, weights, axis: values.sum(axis) / weights.sum(axis),
        n_resamples=_RESAMPLES,
        batch=_BATCH,
        paired=True,
        confidence_level=1 - ALPHA,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, float(low), float(high))


def sign_flip_p(differences: ArrayLike) -> float:
    """The two-sided chance of so large a total difference if the two models were equally good.

    This stays valid on few items, where the bootstrap's intervals are too narrow. On right-or-wrong
    marks it is McNemar's exact test. It is exact up to 16 differing items, and sampled beyond.
    """
    differences = np.asarray(differences, float)
    differences = differences[differences != 0]
    count, observed = len(differences), abs(differences.sum()) * (1 - 1e-12)
    if count <= 16:
        flips = np.arange(2**count)[:, None] >> np.arange(count) & 1
        return float(np.mean(abs((2 * flips - 1) @ differences) >= observed))
    # scipy's permutation_test takes 8 times as long on 1,319 items, and a report runs many tests.
    rng = np.random.default_rng(0)
    batches = (rng.integers(2, size=(_BATCH, count)) for _ in range(_RESAMPLES // _BATCH))
    extreme = sum(np.sum(abs((2 * flips - 1) @ differences) >= observed) for flips in batches)
    # Sampling cannot go below 1 / _RESAMPLES, too coarse for Holm's correction. Hoeffding's bound can.
    bound = 2 * math.exp(-(observed**2) / (2 * np.square(differences).sum()))
    return float(min((extreme + 1) / (_RESAMPLES + 1), bound))


def holm(p_values: Sequence[float]) -> list[float]:
    """p-values adjusted so that the chance of any false finding among them all stays below the level."""
    adjusted, floor = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        adjusted[index] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted
