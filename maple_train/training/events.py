"""How a run is followed and stopped from outside: callbacks, Ctrl-C and SIGTERM."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from maple_train.model.maple import MapleModel
from maple_train.training.world import World

logger = logging.getLogger(__name__)

EventKind = Literal["stage", "train", "validation", "checkpoint"]


@dataclass(frozen=True)
class Event:
    """What a callback of `train` is given. Every process calls its callbacks, with the same events."""

    kind: EventKind
    """`stage` when a stage starts or resumes, `train` after each step, `validation` and `checkpoint`."""
    step: int
    """The last step taken, counted over the whole run."""
    stage: int
    """The index of the stage in `stages`."""
    model: MapleModel
    """`model.llm` is the Hugging Face model, and `model.objective` the stage's objective."""
    metrics: dict[str, Any]
    """For `train` and `validation`, the line about to go into metrics.jsonl. Keys that you add go with it."""
    checkpoint: Path | None
    """For `checkpoint`, the folder just saved."""
    rank: int
    """This process's rank: 0 unless torchrun started several."""
    stop: Callable[[], None]
    """Call it to save a checkpoint and return from `train`. The run can be resumed."""


Callback = Callable[[Event], object]


@dataclass
class StopRequest:
    signal: int = 0
    requested: bool = False

    def request(self) -> None:
        self.requested = True

    def agreed(self, world: World) -> bool:
        """Whether any rank has been asked to stop. Every rank must call this."""
        signals = (signal.SIGINT, signal.SIGTERM)
        totals = world.sum(
            {"callback": self.requested} | {each.name: self.signal == each for each in signals}
        )
        self.signal = next((each for each in signals if totals[each.name]), self.signal)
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
        # A launcher forwards the Ctrl-C that the terminal has just sent, so a quick repeat is ignored.
        elif number == signal.SIGINT and time.monotonic() - first > 0.5:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
