"""Step by step: choose the modality, plan the samples, and load this rank's share ahead of time."""

import collections
import math
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from maple_train.config import Stage, TrainConfig
from maple_train.data.inputs import Inputs
from maple_train.data.page_layout import PageBatch, Segment, pack_pages
from maple_train.data.pages import PagePool
from maple_train.data.planner import Draw, Planner, Sample, Stream, deal, generator, one_pass
from maple_train.data.text import TextBatch, pack_text

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class MicroBatch:
    batch: PageBatch | TextBatch
    real: bool
    """False for a stand-in, which counts for nothing: a rank with no share must still join the others."""


@dataclass(frozen=True)
class Step:
    number: int
    stream: str
    tokens: int
    """Over all ranks."""
    micro_batches: list[MicroBatch]
    cursors: dict[str, Any]
    """The planners' states once this step is taken."""


def stream_of_step(stage: Stage, seed: int, step: int) -> str:
    """Algorithm 3, line 9: an image batch with probability ρ."""
    if stage.kind != "joint":
        return next(iter(stage.shares))
    return "image" if generator(seed, Draw.MODALITY, step).random() < stage.image_ratio else "text"


def pixel_tiles_per_step(config: TrainConfig, whole_tiles: bool) -> int | None:
    """None stands for all."""
    if not config.loss.pix:
        return 0
    return config.objective.pixel_tiles or (
        2 * math.ceil(config.batch.tokens / 8192) if whole_tiles else None
    )


@dataclass(frozen=True)
class Feed:
    config: TrainConfig
    inputs: Inputs
    whole_tiles: bool = False
    """Whether the VAE decodes only whole tiles."""
    rank: int = 0
    ranks: int = 1

    def steps(self, stage: Stage, numbers: range, cursors: Mapping[str, Any]) -> Generator[Step, None, None]:
        """The steps `numbers` of `stage`, from where `cursors` left off. Close it to stop the loading."""
        config, states = self.config, dict(cursors)
        planners = {
            name: Planner(self.inputs.training[name], config.seed, states.get(name)) for name in stage.shares
        }

        def prepare(number: int) -> Step:
            name = stream_of_step(stage, config.seed, number)
            samples = planners[name].take(config.batch.tokens)
            states[name] = planners[name].state()
            batches = self._load(self.inputs.training[name], samples, config.seed, number)
            return Step(
                number, name, sum(sample.span.tokens for sample in samples), list(batches), dict(states)
            )

        executor = ThreadPoolExecutor(1, "maple-feed")
        try:
            ahead = collections.deque(executor.submit(prepare, number) for number in numbers[:_STEPS_AHEAD])
            for number in numbers:
                step = ahead.popleft().result()
                if number + _STEPS_AHEAD in numbers:
                    ahead.append(executor.submit(prepare, number + _STEPS_AHEAD))
                yield step
        finally:
            executor.shutdown(cancel_futures=True)

    def validation(self, name: str) -> Generator[MicroBatch, None, None]:
        """The same held-out samples, masks and noise at every call, whatever the seed."""
        stream = self.inputs.held_out[name]
        budget = self.config.validation.tokens or min(2 * self.config.batch.tokens, 2**17)
        # Training steps count from 1, so step 0's masks and noise are validation's own.
        return self._load(stream, one_pass(stream, budget), seed=0, step=0)

    def _load(
        self, stream: Stream, samples: Sequence[Sample], seed: int, step: int
    ) -> Generator[MicroBatch, None, None]:
        pools: Sequence[Any] = stream.pools
        lengths = [sample.span.tokens for sample in samples]
        pixel_tiles = self._pixel_tiles(len(samples), generator(seed, Draw.PIXELS, step))
        for places in deal(lengths, self.ranks, self.config.batch.micro_tokens)[self.rank]:
            chosen = {place: samples[place] for place in places or [lengths.index(min(lengths))]}
            if not isinstance(pools[0], PagePool):
                yield MicroBatch(
                    pack_text([(pools[s].corpus, span) for s, span in chosen.values()]), bool(places)
                )
                continue
            segments = [
                Segment(
                    pools[source].read(span.item),
                    span,
                    generator(seed, Draw.SAMPLE, step, place),
                    pixel_tiles[place],
                )
                for place, (source, span) in chosen.items()
            ]
            cell = pools[0].dataset.cell
            yield MicroBatch(
                pack_pages(segments, self.config.objective, cell, self.whole_tiles), bool(places)
            )

    def _pixel_tiles(self, samples: int, random: np.random.Generator) -> Sequence[int | None]:
        """The step's allowance of tiles for the pixel loss, spread evenly over its samples."""
        total = pixel_tiles_per_step(self.config, self.whole_tiles)
        if total is None:
            return [None] * samples
        return (total // samples + (random.permutation(samples) < total % samples)).tolist()
