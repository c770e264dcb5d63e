"""Paired differences between models, and what may be said of them."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from maple_train.analysis.arms import Arm, pairs
from maple_train.evaluation.benchmarks import SOURCES
from maple_train.evaluation.intervals import ALPHA, bootstrap, holm, sign_flip_p
from maple_train.evaluation.results import METRICS, Score


@dataclass(frozen=True)
class Difference:
    """`model` minus `baseline`, on the items that both were scored on."""

    model: str
    baseline: str
    task: str
    metric: str
    items: int
    value: float
    low: float | None
    high: float | None
    p: float
    p_adjusted: float
    """Holm's adjustment, over every difference in the report."""
    unlike: list[str]
    """The evaluation settings in which the two scores differ."""

    @property
    def distinguishable(self) -> bool:
        return self.p_adjusted < ALPHA

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    @property
    def better(self) -> bool:
        return (self.value > 0) == (self.metric == "accuracy")


def compare(arms: list[Arm]) -> list[Difference]:
    found = []
    for model, baseline in pairs(arms):
        for score in model.result.scores if model.result else []:
            other = baseline.result and baseline.result.score(score.task, score.metric)
            if other and score.items.keys() & other.items.keys():
                found.append(difference(model.label, score, baseline.label, other))
    adjusted = holm([each.p for each in found])
    return [dataclasses.replace(each, p_adjusted=p) for each, p in zip(found, adjusted, strict=True)]


def difference(model: str, ours: Score, baseline: str, theirs: Score) -> Difference:
    shared = sorted(ours.items.keys() & theirs.items.keys())
    (a, weights), (b, _) = (
        np.array([score.items[key] for key in shared], float).T for score in (ours, theirs)
    )
    found, p = bootstrap(a - b, weights), sign_flip_p(a - b)
    unlike = [key for key, value in ours.settings.items() if theirs.settings.get(key) != value]
    return Difference(
        model, baseline, ours.task, ours.metric, len(shared), found.value, found.low, found.high, p, p, unlike
    )


def findings(differences: list[Difference]) -> list[str]:
    """One plain sentence for each pair of models."""
    sentences = []
    for model, baseline in dict.fromkeys((each.model, each.baseline) for each in differences):
        group = [each for each in differences if (each.model, each.baseline) == (model, baseline)]
        clear = [each for each in group if each.distinguishable]
        claims = [
            f"{word} than {baseline} on {_listed(chosen)}"
            for word, better in (("better", True), ("worse", False))
            if (chosen := [each for each in clear if each.better == better])
        ]
        if claims:
            rest = [each for each in group if not each.distinguishable]
            sentence = f"{model} is {', and '.join(claims)}, by more than noise"
            sentence += f"; the two are not distinguishable on {_listed(rest)}." if rest else "."
        else:
            sentence = f"No difference between {model} and {baseline} is distinguishable from noise."
        if hints := [each for each in group if each.excludes_zero and not each.distinguishable]:
            sentence += (
                f" The interval excludes zero on {_listed(hints)}, but with this few items and this many"
                " comparisons that may be chance."
            )
        sentences.append(sentence)
    return sentences


def _listed(differences: list[Difference]) -> str:
    """Such as `accuracy (GSM8K) and bits per byte (MATH-500, GSM8K)`."""
    tasks = {metric: [SOURCES[d.task].title for d in differences if d.metric == metric] for metric in METRICS}
    return " and ".join(f"{METRICS[metric]} ({', '.join(names)})" for metric, names in tasks.items() if names)
