"""Everything that can be known and checked before a weight is loaded."""

import itertools
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from maple_core.errors import MapleError, UsageError
from maple_data.vae import Vae
from maple_train.config import Stage, TrainConfig
from maple_train.config_file import check_config
from maple_train.data.inputs import Inputs, open_inputs
from maple_train.data.planner import mean_step_tokens
from maple_train.model.maple import assemble
from maple_train.model.visual import LatentSpace
from maple_train.training import folder as layout
from maple_train.training.checkpoints import Progress, read_progress
from maple_train.training.costs import Sizes
from maple_train.training.folder import INITIAL, Run, Snapshot, is_run, open_run, open_snapshot
from maple_train.training.pretrained import Pretrained
from maple_train.training.resume import check_data, check_settings, with_absolute_paths

logger = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 4096
_OWN_NAMES = (layout.METRICS, layout.CHECKPOINTS, layout.SNAPSHOTS, layout.SAMPLES, INITIAL, layout.MODEL)


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    """With local paths made absolute."""
    given: dict[str, str | None]
    checkpoint: Snapshot | None
    """The one to resume from."""
    progress: Progress
    start: Snapshot | None
    """What model.start_from names, while it is still needed."""
    source: Pretrained
    inputs: Inputs
    vae: Vae | None
    space: LatentSpace | None
    context: int
    sizes: Sizes
    stage_ends: list[int]

    @property
    def whole_tiles(self) -> bool:
        return self.vae is not None and not self.vae.per_cell

    def stage_steps(self, index: int) -> range:
        return range(([0, *self.stage_ends])[index] + 1, self.stage_ends[index] + 1)


def make_plan(config: TrainConfig, pins: dict[str, str] | None = None) -> Plan:
    """`pins` are hub revisions that another rank has already settled on. Nothing is written to the output."""
    check_config(config)
    given = {"llm": config.model.llm, "start_from": config.model.start_from}
    config = with_absolute_paths(config)
    model, checkpoint = config.model, _find_checkpoint(config.output)
    progress, start = Progress(), None
    if checkpoint:
        progress, pins = read_progress(checkpoint), pins or checkpoint.run.pins
        check_settings(checkpoint.run, config, given, progress)
        source = Pretrained(str(config.output / INITIAL), model.trust_remote_code)
    elif model.start_from:
        start = open_snapshot(model.start_from)
        progress.chat = start.chat
        source = Pretrained(str((start.run.folder / INITIAL).absolute()), model.trust_remote_code)
    else:
        source = Pretrained(str(model.llm), model.trust_remote_code, model.revision)

    llm = source.outline()
    context = _context(config, llm.config.get_text_config())
    inputs = open_inputs(
        config, source.tokenizer(), llm.get_input_embeddings().num_embeddings, context, pins or {}
    )
    vae = space = None
    if config.uses("image"):
        dataset = inputs.datasets[0]
        vae, space = dataset.vae, LatentSpace(dataset.manifest.vae.sha256, dataset.cell, dataset.channels)
    ends = list(itertools.accumulate(_steps(stage, config, inputs) for stage in config.stages))
    if checkpoint:
        check_data(checkpoint.run, inputs.fingerprints, ends, progress)
    if start:
        _check_start(start, config, given["llm"], space)
    with torch.device("meta"):
        sizes = Sizes.of(assemble(llm, config, space, context))
    if space and config.objective.kind == "literal":
        logger.warning(
            "objective.kind is literal, a control: each target is also an input, so the loss can fall by "
            "copying, with nothing learned by the LLM."
        )
    return Plan(config, given, checkpoint, progress, start, source, inputs, vae, space, context, sizes, ends)


def _find_checkpoint(output: Path) -> Snapshot | None:
    if not is_run(output):
        if output.exists() and not output.is_dir():
            raise UsageError(f"output: {output} is a file. Name a folder.")
        if taken := [name for name in ("config.yaml", *_OWN_NAMES) if (output / name).exists()]:
            raise UsageError(
                f"output: {output} is not a run, and its {taken[0]} would be replaced. Name another."
            )
        return None
    run = open_run(output)
    checkpoint = run.latest_checkpoint()
    if checkpoint is None and run.has_checkpointed:
        raise MapleError(
            f"{output} has no whole checkpoint left, so it cannot be resumed. Choose another `output`; "
            "model.start_from can begin that run at one of this run's snapshots."
        )
    return checkpoint


def _context(config: TrainConfig, llm_config: Any) -> int:
    own = getattr(llm_config, "max_position_embeddings", None) or getattr(llm_config, "max_seq_len", None)
    if own and (config.model.context or 0) > own:
        raise UsageError(f"model.context: is {config.model.context}, but the model has only {own} positions.")
    return min(config.model.context or min(own or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT), config.batch.tokens)


def _steps(stage: Stage, config: TrainConfig, inputs: Inputs) -> int:
    if stage.epochs is None:
        return stage.steps or 0
    name, share = next(iter(stage.shares.items()))
    stream = inputs.training[name]
    return math.ceil(
        stage.epochs * stream.tokens / mean_step_tokens(stream, config.seed, config.batch.tokens) / share
    )


def _check_start(
    start: Snapshot, config: TrainConfig, llm_as_given: str | None, space: LatentSpace | None
) -> None:
    earlier: Run = start.run
    was, model, problems = earlier.config.model, config.model, []
    if earlier.folder.resolve() == config.output.resolve():
        problems.append("output: is the run that model.start_from names. Choose another.")
    if model.llm and was.llm and model.llm != was.llm and llm_as_given != earlier.given["llm"]:
        problems.append(f"model.llm: is {model.llm}, but model.start_from trained {was.llm}. Leave it out.")
    if space and start.has_visual:
        if model.mar != was.mar:
            problems.append(f"model.mar: must be that of model.start_from, {was.mar.model_dump()}.")
        if (config.objective.kind == "masked") != (earlier.config.objective.kind == "masked"):
            problems.append(
                f"objective.kind: the modules of model.start_from are for {earlier.config.objective.kind}."
            )
        if vars(space) != earlier.latent_space:
            problems.append("data.pages: was made with a different VAE from the pages of model.start_from.")
    if problems:
        raise UsageError("\n".join(problems))
