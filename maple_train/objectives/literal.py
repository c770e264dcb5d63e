"""`literal`: Algorithms 1-3 exactly as printed. Each target is also an input, so this is only a control."""

from maple_train.objectives.diffusion import DiffusionObjective


class Literal(DiffusionObjective):
    weights_name = "causal"
    warning = (
        "objective.kind is literal, a control: each target is also an input, so the loss can fall by "
        "copying, with nothing learned by the LLM."
    )
