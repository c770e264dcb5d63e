"""Paired differences between models, and the sentences that sum them up."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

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
    unlike: list[str]
    """The evaluation settings in which the two scores differ."""
    p_adjusted: float = 1.0
    """Holm's adjustment, over every difference in the report."""
    distinguishable: bool = False

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    @property
    def better(self) -> bool:
        return (self.value > 0) == (self.metric == "accuracy")


def compare(arms: list[Arm]) -> list[Difference]:
    found = []
    for model, baseline in pairs(arms):
        for key, score in model.scores.items():
            other = baseline.scores.get(key)
            if other and score.items.keys() & other.items.keys():
                found.append(difference(model.label, score, baseline.label, other))
    adjusted = holm([each.p for each in found])
    return [replace(d, p_adjusted=p, distinguishable=p < ALPHA) for d, p in zip(found, adjusted, strict=True)]


def difference(model: str, ours: Score, baseline: str, theirs: Score) -> Difference:
    shared = sorted(ours.items.keys() & theirs.items.keys())
    values = [ours.items[key][0] - theirs.items[key][0] for key in shared]
    estimate, p = bootstrap(values, [ours.items[key][1] for key in shared]), sign_flip_p(values)
    unlike = [key for key, value in ours.settings.items() if theirs.settings.get(key) != value]
    return Difference(model, baseline, ours.task, ours.metric, len(shared), *estimate, p, unlike)


def findings(differences: list[Difference]) -> list[str]:
    """A few plain words on each pair of models."""
    groups: dict[tuple[str, str], list[Difference]] = {}
    for each in differences:
        groups.setdefault((each.model, each.baseline), []).append(each)
    return [" ".join([_verdict(group), *_cautions(group, groups)]) for group in groups.values()]


def _verdict(group: list[Difference]) -> str:
    model, baseline = group[0].model, group[0].baseline
    claims = [
        f"{word} than {baseline} by {', '.join(map(_size, chosen))}"
        for word, better in (("better", True), ("worse", False))
        if (chosen := [each for each in group if each.distinguishable and each.better == better])
    ]
    if not claims:
        return f"No difference between {model} and {baseline} is distinguishable from noise."
    rest = [each for each in group if not each.distinguishable]
    others = f" They are not distinguishable in {_listed(rest)}." if rest else ""
    return f"{model} is {', and '.join(claims)}, which is more than noise.{others}"


def _cautions(group: list[Difference], groups: dict[tuple[str, str], list[Difference]]) -> Iterator[str]:
    model, baseline = group[0].model, group[0].baseline
    wins = {(each.task, each.metric) for each in group if each.distinguishable and each.better}
    # Text pretraining often falls below the base model, and beating it is then no gain.
    for shared in (other for first, other in groups if first == model and (baseline, other) in groups):
        against = [each for each in groups[model, shared] if (each.task, each.metric) in wins]
        if no_gain := [each for each in against if not (each.distinguishable and each.better)]:
            yield f"But {model} shows no gain over {shared} in {_listed(no_gain)}."
    if doubtful := [each for each in group if each.excludes_zero and not each.distinguishable]:
        yield (
            f"The interval excludes zero for {_listed(doubtful)}, but with this few items and this many "
            "comparisons that may be chance."
        )


def _size(each: Difference) -> str:
    size = abs(each.value)
    amount = f"{100 * size:.1f} points" if each.metric == "accuracy" else f"{size:.4f} bits per byte"
    return f"{amount} on {SOURCES[each.task].title}"


def _listed(differences: list[Difference]) -> str:
    """Such as `accuracy (GSM8K) and bits per byte (MATH-500, GSM8K)`."""
    tasks = {metric: [SOURCES[d.task].title for d in differences if d.metric == metric] for metric in METRICS}
    return " and ".join(f"{METRICS[metric]} ({', '.join(names)})" for metric, names in tasks.items() if names)
