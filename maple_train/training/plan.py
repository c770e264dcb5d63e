"""Everything that can be known and checked before a weight is loaded. A dry run is this and no more."""

import itertools
import logging
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from maple_core.errors import MapleError, UsageError
from maple_core.terminal import byte_size
from maple_data.vae import Vae
from maple_train.config import Stage, TrainConfig
from maple_train.config_file import check_config
from maple_train.data.inputs import Inputs, open_inputs
from maple_train.data.planner import mean_step_tokens
from maple_train.model.maple import assemble
from maple_train.model.visual import LatentSpace
from maple_train.training import folder as layout
from maple_train.training.checkpoints import Progress, read_progress
from maple_train.training.costs import Sizes, stage_memory
from maple_train.training.folder import INITIAL, Run, Snapshot, is_run, open_run, open_snapshot
from maple_train.training.pretrained import Pretrained
from maple_train.training.resume import check_data, check_settings, with_absolute_paths
from maple_train.training.world import World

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


def describe(plan: Plan, world: World) -> dict[str, Any]:
    """Parameters, tokens, epochs, disk and memory, with warnings for what will not fit."""
    config, sizes, streams = plan.config, plan.sizes, plan.inputs.training
    fill = {
        name: mean_step_tokens(stream, config.seed, config.batch.tokens) for name, stream in streams.items()
    }
    stages: list[dict[str, Any]] = []
    for index, stage in enumerate(config.stages):
        steps = len(plan.stage_steps(index))
        tokens = {name: round(steps * share * fill[name]) for name, share in stage.shares.items()}
        stages.append(
            {
                "kind": stage.kind,
                "steps": steps,
                "tokens": sum(tokens.values()),
                "epochs": {name: count / streams[name].tokens for name, count in tokens.items()},
                "trained_parameters": sizes.trained(stage),
                "memory_bytes": round(
                    stage_memory(sizes, config, index, plan.context, plan.whole_tiles, world)
                ),
            }
        )
    existing = next(path for path in (config.output, *config.output.parents) if path.exists())
    summary: dict[str, Any] = {
        "output": str(config.output),
        "resumes_at": plan.progress.step,
        "device": str(world.device),
        "precision": str(world.dtype).removeprefix("torch."),
        "processes": world.size,
        "parameters": {"llm": sizes.llm, "adapters": sizes.adapters, "visual": sizes.visual},
        "data_tokens": {name: stream.tokens for name, stream in streams.items()},
        "held_out_tokens": {name: stream.tokens for name, stream in plan.inputs.held_out.items()},
        "steps": plan.stage_ends[-1],
        "tokens": sum(stage["tokens"] for stage in stages),
        "stages": stages,
        "memory_bytes": max(stage["memory_bytes"] for stage in stages),
        "device_memory_bytes": _device_memory(world),
        "disk_bytes": _disk(plan),
        "free_disk_bytes": shutil.disk_usage(existing).free,
    }
    return summary | {"warnings": _warnings(plan, summary)}


def _device_memory(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    total, container = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (limit := container.read_text().strip()).isdecimal():
        total = min(total, int(limit))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _disk(plan: Plan) -> int:
    """At most: initial/, model/, every snapshot, and the kept checkpoints with one more being written."""
    config, sizes, every = plan.config, plan.sizes, plan.config.checkpoint.snapshot_every
    snapshots, checkpoints, llm_trained = sizes.visual, [], False
    for index, stage in enumerate(config.stages):
        steps, llm_trained = plan.stage_steps(index), llm_trained or stage.trains_llm
        weights = sizes.visual + llm_trained * sizes.trainable_llm
        before_end, before_start = steps[-1] - 1, steps[0] - 1
        snapshots += weights * (1 + (before_end // every - before_start // every if every else 0))
        saves = 1 + before_end // config.checkpoint.every - before_start // config.checkpoint.every
        checkpoints += [weights + 2 * sizes.trained(stage)] * min(saves, config.checkpoint.keep + 1)
    return 4 * (2 * sizes.llm + snapshots + sum(sorted(checkpoints)[-config.checkpoint.keep - 1 :]))


def _warnings(plan: Plan, summary: dict[str, Any]) -> list[str]:
    warnings = [
        f"stages.{index} ({stage['kind']}) needs about {byte_size(stage['memory_bytes'])} of memory a "
        f"process, and the device has {byte_size(summary['device_memory_bytes'])}, so it will probably not "
        "fit. Use model.lora, runtime.activation_checkpointing, a lower batch.micro_tokens, or "
        "runtime.parallel: fsdp on more devices."
        for index, stage in enumerate(summary["stages"])
        if stage["memory_bytes"] > summary["device_memory_bytes"]
        and plan.stage_ends[index] > plan.progress.step
    ]
    if summary["disk_bytes"] > summary["free_disk_bytes"] and not plan.checkpoint:
        warnings.append(
            f"The run needs up to {byte_size(summary['disk_bytes'])} of disk, and "
            f"{byte_size(summary['free_disk_bytes'])} is free. Lower checkpoint.keep, raise "
            "checkpoint.snapshot_every, or choose another output."
        )
    return warnings
