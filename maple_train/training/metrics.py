"""Where a run's figures go: metrics.jsonl, the console, and TensorBoard or W&B when asked."""

import contextlib
import importlib.util
import json
import logging
import math
import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image

from maple_core.errors import MapleError, UsageError
from maple_train.config import LoggingConfig
from maple_train.training.folder import METRICS, Run

logger = logging.getLogger(__name__)

_CONSOLE_SECONDS = 10
_FORMATS = {
    "lr": "lr {:.2g}",
    "visual_lr": "visual_lr {:.2g}",
    "grad_norm": "grad_norm {:.3g}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "memory_gb": "memory {:.1f} GB",
}


def _shown(key: str, value: Any) -> str:
    """A metric as the console shows it, or nothing."""
    if value is None or key == "loss_scale":
        return ""
    if key.startswith("base_loss"):
        return f"(base model {value:.4f})"
    if key == "val_page_gap":
        return f"({value:+.1%})"
    if key.startswith(("loss", "val_")):
        return f"{key.removeprefix('val_')} {value:.4f}"
    return _FORMATS.get(key, "").format(value)


def peak_memory(device: torch.device) -> float:
    """The most bytes that this process has held on `device`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def check_trackers(settings: LoggingConfig) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(settings, package) and importlib.util.find_spec(package) is None:
            raise UsageError(
                f"logging.{package}: is set, but the package is missing. Run: pip install {package}"
            )


class MetricsLog:
    def __init__(self, file: IO[str] | None = None, board: Any = None, wandb: Any = None) -> None:
        """With no file, as on every rank but the first, nothing is written."""
        self._file, self._board, self._wandb = file, board, wandb
        self._shown_at = -math.inf

    def write(self, line: Mapping[str, Any], pictures: Sequence[Path] = (), show: bool = False) -> None:
        """The console gets a line when `show` is set, and otherwise one every ten seconds."""
        if self._file is None:
            return
        # JSON has no NaN.
        line = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}
        self._file.write(json.dumps(line) + "\n")
        self._file.flush()
        step, kind = line["step"], line.get("modality", "held out")
        if line.get("skipped"):
            why = (
                "fp16 overflowed at this loss scale"
                if line.get("loss_scale", 1) > 1 and line["loss"] is not None
                else None
            )
            logger.warning("Step %d made no update: %s.", step, why or "its loss or gradient is not finite")
        elif show or time.monotonic() - self._shown_at >= _CONSOLE_SECONDS:
            self._shown_at = time.monotonic() if "modality" in line else -math.inf
            figures = "  ".join(filter(None, (_shown(key, value) for key, value in line.items())))
            logger.info("step %d  %s  %s  %s", step, line["stage"], kind, figures)
        numbers = {
            f"{line['event']}/{key}": v
            for key, v in line.items()
            if key != "step" and isinstance(v, int | float)
        }
        if self._board:
            for key, value in numbers.items():
                self._board.add_scalar(key, value, step)
            for number, path in enumerate(pictures):
                self._board.add_image(f"sample/{number}", np.array(Image.open(path)), step, dataformats="HWC")
        if self._wandb:
            import wandb

            images = {f"sample/{number}": wandb.Image(str(path)) for number, path in enumerate(pictures)}
            self._wandb.log({"step": step, **numbers, **images})

    def sync(self) -> None:
        """Call before a checkpoint, which must never be ahead of the lines on disk."""
        if self._file is not None:
            os.fsync(self._file.fileno())
        if self._board:
            self._board.flush()


@contextlib.contextmanager
def open_metrics(run: Run, first_step: int) -> Iterator[MetricsLog]:
    """Lines from `first_step` on are dropped, since those steps are about to run again."""
    path, settings = run.folder / METRICS, run.config.logging
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(path, "a", encoding="utf-8"))
        file.truncate(_length_before(path, first_step))
        board = tracker = None
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(str(run.folder / "tensorboard"), purge_step=first_step))
        if settings.wandb:
            tracker = stack.enter_context(_start_wandb(run, settings.wandb))
        yield MetricsLog(file, board, tracker)


def _length_before(path: Path, step: int) -> int:
    length = 0
    with open(path, "rb") as lines:
        for line in lines:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                    break
            except ValueError:  # After a power cut, what followed the last sync can be anything.
                break
            length += len(line)
    return length


def _start_wandb(run: Run, project: str) -> Any:
    import wandb

    settings = run.config.model_dump(mode="json")
    try:
        tracker = wandb.init(
            project=project, name=run.folder.name, id=run.id, resume="allow", dir=run.folder, config=settings
        )
    except wandb.Error as error:
        raise MapleError(
            f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    # W&B's own counter cannot go back, as a resumed run's steps do.
    tracker.define_metric("*", step_metric="step")
    return tracker
