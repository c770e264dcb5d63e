"""From `objective.kind` to a class, and the checks on a config that need that class."""

import re
from typing import Any

import pydantic

from maple_core.errors import UsageError
from maple_core.plugins import load_plugin
from maple_core.settings import describe_mistakes, mistakes_error, nearest
from maple_train.config import BUILT_IN_OBJECTIVES, LossWeights, TrainConfig
from maple_train.objectives.base import Objective

_TEXT_LOSSES = ("text", "ce", "sft")


def objective_class(kind: str) -> type[Objective]:
    found = load_plugin(BUILT_IN_OBJECTIVES.get(kind, kind))
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UsageError(f"objective.kind: {kind} is not a subclass of maple_train.Objective.")
    if not found.loss_weights or found.losses is Objective.losses:
        raise UsageError(f"objective.kind: {kind} must set `loss_weights` and implement `losses`.")
    defaults = LossWeights().model_dump()
    for name, weight in found.loss_weights.items():
        if name in _TEXT_LOSSES or defaults.get(name, weight) != weight:
            raise UsageError(f"{kind} has a loss named '{name}', which a built-in loss uses. Rename it.")
    return found


def weights_name(kind: str) -> str:
    """Equal for objectives that share their weights."""
    found = objective_class(kind)
    return found.weights_name or re.sub(r"\W", "_", f"{found.__module__}.{found.__qualname__}")


def module_name(config: TrainConfig, kind: str) -> str:
    """The prefix of an objective's weights in the checkpoints of the run that `config` describes."""
    name = weights_name(kind)
    return "visual" if name == weights_name(config.objective.kind) else f"visual_{name}"


def with_objective_defaults(config: TrainConfig) -> TrainConfig:
    """`config` with each objective's default options and loss weights written out, or a UsageError."""
    values, mistakes, known = config.model_dump(mode="json"), [], list(LossWeights.model_fields)
    sections: dict[str, dict[str, Any]] = {"": values}
    sections |= {f"stages.{index}.": stage for index, stage in enumerate(values["stages"])}
    for where, section in sections.items():
        if section["objective"] is None:
            continue
        found = objective_class(section["objective"]["kind"])
        known += found.loss_weights
        section["loss"] = {**found.loss_weights, **(section["loss"] or config.loss.model_dump())}
        try:
            section["objective"] = found.Options.model_validate(section["objective"]).model_dump(mode="json")
        except pydantic.ValidationError as error:
            mistakes += [f"{where}objective.{line}" for line in describe_mistakes(found.Options, error)]
    for index in config.page_stages:
        known += objective_class(config.for_stage(index).objective.kind).loss_weights
    mistakes += [
        f"{where}loss.{name}: no objective has this loss. {nearest(name, list(dict.fromkeys(known)))}"
        for where, section in sections.items()
        for name in section["loss"] or ()
        if name not in known
    ]
    if mistakes:
        raise mistakes_error("The config", mistakes)
    return TrainConfig.model_validate(values)
