"""The steps of one stage, with validation, snapshots and checkpoints between them."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from maple_core.terminal import Meter
from maple_train.data.feed import Step
from maple_train.training.checkpoints import Progress, save_checkpoint, save_snapshot
from maple_train.training.costs import matmul_rate
from maple_train.training.folder import Run, open_run
from maple_train.training.metrics import MetricsLog, peak_memory
from maple_train.training.stage import ActiveStage
from maple_train.training.step import divergence, train_step
from maple_train.training.validation import save_samples, validate
from maple_train.training.world import World

logger = logging.getLogger(__name__)


@dataclass
class StopRequest:
    signal: int = 0

    def agreed(self, world: World) -> bool:
        """Whether any rank has been asked to stop. Every rank must call this."""
        totals = world.sum({number.name: self.signal == number for number in (signal.SIGINT, signal.SIGTERM)})
        for name, ranks in totals.items():
            if ranks:
                self.signal = signal.Signals[name]
        return any(totals.values())


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Turn Ctrl-C and SIGTERM into a request that the loop honours between steps."""
    request, first = StopRequest(), 0.0

    def handle(number: int, _: Any) -> None:
        nonlocal first
        if not first:
            request.signal, first = number, time.monotonic()
            # Not through the logger: the signal may have come in the middle of one of its writes.
            if logger.isEnabledFor(logging.INFO):
                os.write(2, b"\nSaving after this step, then stopping. Ctrl-C again stops without saving.\n")
        # Launchers pass on a Ctrl-C that the terminal has already delivered; that echo is not a second one.
        elif number == signal.SIGINT and time.monotonic() - first > 0.5:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@dataclass(frozen=True)
class Watchers:
    metrics: MetricsLog
    meter: Meter | None
    stop: StopRequest


def run_stage(stage: ActiveStage, run: Run, progress: Progress, watchers: Watchers) -> None:
    """Train to the stage's end or to a stop request. Either way, a checkpoint of the last step is saved."""
    plan, world, kind = stage.plan, stage.world, stage.settings.kind
    config, end = plan.config, plan.stage_ends[stage.index]
    peak = 1e12 * config.runtime.peak_tflops if config.runtime.peak_tflops else matmul_rate(world)
    progress.stage_ends = plan.stage_ends[: stage.index + 1]
    if progress.step == 0:
        _validate(stage, progress, watchers.metrics)
        save_snapshot(run, stage.model, progress, kind, world)

    numbers = range(progress.step + 1, end + 1)
    with contextlib.closing(stage.feed.steps(stage.settings, numbers, progress.cursors)) as steps:
        for number in numbers:
            line = _timed_step(stage, steps, progress, peak)
            watchers.metrics.write(line, show=number in (numbers.start, end))
            if watchers.meter:
                watchers.meter.advance(note=f"{kind}, loss {line['loss']:.3f}")

            every = config.checkpoint.snapshot_every
            snapshot = number == end or (every is not None and number % every == 0)
            if snapshot or number % config.validation.every == 0:
                _validate(stage, progress, watchers.metrics)
            stop = watchers.stop.agreed(world)
            # Weights whose last loss was not finite may be ruined, and must not displace a sound checkpoint.
            suspect = progress.failures_in_a_row > 0
            if suspect and number == end and not plan.inputs.held_out:
                raise divergence("The stage's last loss or gradient is not finite")
            if snapshot and (not suspect or plan.inputs.held_out):
                save_snapshot(run, stage.model, progress, kind, world)
            if number == end or (not suspect and (stop or number % config.checkpoint.every == 0)):
                watchers.metrics.sync()
                save_checkpoint(run, stage.model, stage.optimizer, progress, kind, world)
                if world.leads:
                    open_run(run.folder).updated(has_checkpointed=True)
            if stop:
                return


def _timed_step(stage: ActiveStage, steps: Iterator[Step], progress: Progress, peak: float) -> dict[str, Any]:
    plan, world, settings = stage.plan, stage.world, stage.settings
    start = time.perf_counter()
    step = next(steps)
    waited = time.perf_counter() - start
    figures = train_step(stage, step, progress)
    use_llm = plan.config.objective.use_llm
    own = sum(plan.sizes.flops(micro.batch, settings, use_llm) for micro in step.micro_batches if micro.real)
    flops = world.sum({"flops": own})["flops"]
    seconds = time.perf_counter() - start

    progress.step, progress.cursors = step.number, step.cursors
    progress.tokens[step.stream] = progress.tokens.get(step.stream, 0) + step.tokens
    progress.flops, progress.seconds = progress.flops + flops, progress.seconds + seconds
    if settings.trains_llm and (use_llm or step.stream != "image") and not figures.get("skipped"):
        progress.llm_step, progress.chat = step.number, progress.chat or step.stream == "sft"
    return {
        "event": "train",
        "step": step.number,
        "stage": settings.kind,
        "modality": "image" if step.stream == "image" else "text",
        **figures,
        "step_tokens": step.tokens,
        "tokens_per_s": step.tokens / seconds,
        "mfu": flops / seconds / (peak * world.size),
        "memory_gb": peak_memory(world.device) / 1e9,
        "data_wait_s": waited,
        **_totals(stage, progress),
    }


def _validate(stage: ActiveStage, progress: Progress, metrics: MetricsLog) -> None:
    losses, pictures = validate(stage, progress), save_samples(stage, progress.step)
    if losses:
        heading = {"event": "validation", "step": progress.step, "stage": stage.settings.kind}
        metrics.write(heading | losses | _totals(stage, progress), pictures, show=True)


def _totals(stage: ActiveStage, progress: Progress) -> dict[str, float]:
    totals: dict[str, float] = {"tokens": sum(progress.tokens.values())}
    for name in ("image", "text", "sft"):
        tokens = totals[f"{name}_tokens"] = progress.tokens.get(name, 0)
        totals[f"{name}_epochs"] = tokens and tokens / stage.plan.inputs.training[name].tokens
    return totals | {"flops": progress.flops, "seconds": progress.seconds}
