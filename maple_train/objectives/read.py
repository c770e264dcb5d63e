"""The `read` stage: teach the reader to name the tokens on a page, from word boxes. The LLM is not run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from maple_core.errors import UsageError
from maple_data.dataset import Dataset
from maple_train.config import Count
from maple_train.data.pages import Segment
from maple_train.model.maple import MapleModel
from maple_train.objectives.base import Objective, Setup
from maple_train.reading.frames import Frames, cut_frames, page_lines
from maple_train.reading.ink import GreyDecoder, decoded_cells, draw_ink
from maple_train.reading.labels import SHIFTS, Labeller, movable_starts, owners
from maple_train.reading.network import BLANK, INSIDE, START, LineReader

_IGNORED = -100
_RANDOM_CANDIDATES = 1024
_SHIFT_COST = 0.25
_LEAST_BOXED = 0.15
"""With word boxes on less than this share of its lines' length, a page is a scan, perhaps with a stamp."""
_NOT_TEXT_FRAMES = 16
"""Ink that is not text is cut into units of up to this many frames."""


class ReaderOptions(Objective.Options):
    """The options of `contrastive`, and of the `read` stage before it."""

    width: Count = 128
    """Width of the reader's layers."""
    layers: Count = 6
    """Convolutions along each line."""
    lines: Count = 8
    """Lines that a read stage takes from each page. Few lines from many pages teach more than whole pages."""
    min_confidence: float = Field(0.5, ge=0, lt=1)
    """Units that the reader is less sure of are read by the LLM, but are not targets."""


class ReaderObjective(Objective):
    """The modules that the `read` stage and `contrastive` share."""

    Options = ReaderOptions  # type: ignore[assignment]
    weights_name = "reader"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.reader = LineReader(setup.vocabulary, self.options.width, self.options.layers)
        self.embed_figure = nn.Linear(setup.channels, setup.embedding_width)
        self.decoder = GreyDecoder(setup.channels, setup.cell)

    def prepare(self, llm: Any, datasets: Sequence[Dataset]) -> None:
        super().prepare(llm, datasets)
        latents, brightness = decoded_cells(datasets)
        self.decoder.fit(self.standardise(latents), brightness)
        self.reader.learn_vocabulary(llm.get_input_embeddings().weight, self.setup.tokenizer)

    def count_tokens(self, cells: int, tiles: int) -> int:
        """An estimate: how many units a page has is known only once it is read."""
        return math.ceil(cells / 2)

    def cells(self, segment: Segment) -> Tensor:
        """The segment's standardised latents [n, D], on the device."""
        return self.standardise(torch.from_numpy(segment.page.latents[segment.cells]).to(self.latent_mean))

    def ink(self, segment: Segment) -> NDArray[np.float32]:
        with torch.autocast(self.latent_mean.device.type, enabled=False):
            return draw_ink(segment, self.decoder(self.cells(segment)).cpu().numpy(), self.setup.cell)


@dataclass(frozen=True)
class LabelledLines:
    """F frames of one page, which make U units."""

    pixels: Tensor
    real: Tensor
    character: Tensor
    """[F]: a class, 0 for none, or `_IGNORED` in the gaps and on a scan."""
    unit: Tensor
    """[F]: the frame's unit, or -1."""
    starts: Tensor
    """[B, shifts]: see `movable_starts`."""
    candidates: Tensor
    """[C]: the tokens of these lines, and then a random sample of the others."""
    log_weights: Tensor
    """[C]: how many tokens of the vocabulary each candidate stands for."""
    answer: Tensor
    """[U], into `candidates`."""
    tokens: Tensor
    """[T]: the text layer's tokens."""
    token_words: Tensor
    """[T]: the word box of each."""
    token_frames: Tensor
    """[T]: the middle frame of each, or -1 if it lies on no line that was found."""


def _align(page: LabelledLines, start_scores: Tensor) -> Tensor:
    """`page.unit`, with each start inside a word moved to the reader's likeliest frame nearby."""
    shifts, possible = torch.tensor(SHIFTS, device=page.unit.device), page.starts >= 0
    scores = (start_scores[page.starts] - _SHIFT_COST * shifts.square()).masked_fill(~possible, -math.inf)
    estimated = page.starts[:, SHIFTS.index(0), None]
    later = shifts >= shifts[scores.argmax(dim=1, keepdim=True)]
    owner = torch.where(later, page.unit[estimated], page.unit[estimated - 1])
    return page.unit.index_put((page.starts[possible],), owner[possible])


class Reading(ReaderObjective):
    loss_weights: ClassVar[Mapping[str, float]] = {"token": 1.0, "character": 1.0, "boundary": 4.0}
    uses_llm = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.embed_figure.requires_grad_(False)
        self.labeller = Labeller(setup.tokenizer)

    def check_pages(self, datasets: Sequence[Dataset]) -> None:
        samples = ((data, i) for data in datasets for i in range(0, len(data), math.ceil(len(data) / 200)))
        if not any(len(dataset[index].word_boxes) for dataset, index in samples):
            raise UsageError(
                f"A read stage needs word boxes, and none were found in {datasets[0].location}. Scans and "
                "datasets of format version 1 have none. Build one from PDFs that have a text layer, and "
                "name it as the stage's `data.pages`."
            )

    def lay_out(self, segments: Sequence[Segment]) -> list[LabelledLines]:
        return [self._label(segment) for segment in segments]

    def _label(self, segment: Segment) -> LabelledLines:
        page, random, ink = segment.page, segment.random, self.ink(segment)
        lines = page_lines(ink)
        boxed, inked = ((boxes[:, 2] - boxes[:, 0]).sum() for boxes in (page.word_boxes, lines))
        has_text = boxed >= _LEAST_BOXED * inked
        if not (segment.held_out and boxed):  # A scan teaches nothing, so one line stands in for it.
            lines = lines[np.sort(random.permutation(len(lines))[: self.options.lines if has_text else 1])]
        frames = cut_frames(ink, lines, None if segment.held_out else random)
        tokens, characters = self.labeller.tokens(page), self.labeller.characters(page)
        ranges, scored = tokens.frame_ranges(page, frames), frames.real & has_text
        owner = self._with_figures(owners(ranges, len(scored)), frames, len(ranges))
        present, unit = np.unique(np.append(np.where(scored, owner, -1), -1), return_inverse=True)
        unit, labels = (
            unit[:-1] - 1,
            np.append(tokens.ids, self.reader.not_text)[np.minimum(present[1:], len(ranges))],
        )
        character = np.append(characters.ids, 0)[owners(characters.frame_ranges(page, frames), len(scored))]
        own, answer = np.unique(labels, return_inverse=True)
        others = np.setdiff1d(np.arange(self.reader.not_text + 1), own, assume_unique=True)
        sample = random.choice(others, min(len(others), _RANDOM_CANDIDATES), replace=False)
        weights = np.repeat([1, max(len(others), 1) / max(len(sample), 1)], [len(own), len(sample)])
        here = segment.covers(page.word_boxes[tokens.word].reshape(-1, 2, 2).mean(axis=1), self.setup.cell)
        arrays = {
            "pixels": frames.pixels,
            "real": frames.real,
            "character": np.where(scored, character, _IGNORED),
            "unit": unit,
            "starts": movable_starts(unit),
            "candidates": np.concatenate([own, sample]),
            "log_weights": np.log(weights, dtype=np.float32),
            "answer": answer,
            "tokens": tokens.ids[here],
            "token_words": tokens.word[here],
            "token_frames": ((ranges.sum(axis=1) - 1) // 2)[here],
        }
        return LabelledLines(**{name: torch.from_numpy(array) for name, array in arrays.items()})

    @staticmethod
    def _with_figures(owner: NDArray[np.int64], frames: Frames, tokens: int) -> NDArray[np.int64]:
        """Number the runs of ink that belong to no word, from `tokens` up."""
        near_word = np.convolve(owner >= 0, np.ones(3), "same") > 0
        figure = (frames.pixels.max(axis=1) > 0.5) & ~near_word
        index = np.arange(len(owner))
        along = index - np.maximum.accumulate(np.where(figure, -1, index)) - 1
        return np.where(figure, tokens + np.cumsum(figure & (along % _NOT_TEXT_FRAMES == 0)), owner)

    def count_targets(self, batch: Sequence[LabelledLines]) -> dict[str, int]:
        frames = sum(int((page.character != _IGNORED).sum()) for page in batch)
        return {"token": sum(len(page.answer) for page in batch), "character": frames, "boundary": frames}

    def losses(self, model: MapleModel, batch: Sequence[LabelledLines]) -> dict[str, Tensor]:
        reader, token, boundary = self.reader, [], []
        features = reader(torch.cat([p.pixels for p in batch]), torch.cat([p.real for p in batch]))
        for page, own in zip(batch, features.split([len(page.real) for page in batch]), strict=True):
            states = reader.state(own).float().log_softmax(dim=1)
            unit = _align(page, states[:, START].detach())
            state = torch.where(unit.diff(prepend=unit.new_full((1,), -1)) != 0, START, INSIDE)
            state = state.masked_fill(unit < 0, BLANK).masked_fill(page.character == _IGNORED, _IGNORED)
            boundary.append(-states.gather(1, state.clamp(min=0)[:, None])[state != _IGNORED, 0])
            logits = reader.queries(own, unit, len(page.answer)) @ reader.keys(page.candidates).T
            token.append(F.cross_entropy(logits + page.log_weights, page.answer, reduction="none"))
        characters = torch.cat([page.character for page in batch])
        return {
            "token": torch.cat(token),
            "character": F.cross_entropy(reader.character(features), characters, reduction="sum"),
            "boundary": torch.cat(boundary),
        }

    def read_correctly(self, page: LabelledLines) -> Tensor:
        """bool [T]: whether the reader, given only pixels, names each token out of the whole vocabulary."""
        features = self.reader(page.pixels, page.real)
        unit = self.reader.find_units(features, page.real)
        named = (self.reader.queries(features, unit, int(unit.max()) + 1) @ self.reader.keys().T).argmax(
            dim=1
        )
        under = torch.where(page.token_frames >= 0, unit[page.token_frames], -1)
        return (under >= 0) & (named[under] == page.tokens)

    def measure(self, model: MapleModel, batch: Sequence[LabelledLines]) -> dict[str, tuple[float, int]]:
        correct = torch.cat([self.read_correctly(page) for page in batch])
        return {"reading_accuracy": (float(correct.sum()), len(correct))}

    def flops(self, batch: Sequence[LabelledLines], tokens: int) -> float:
        weights = sum(parameter.numel() for parameter in self.reader.blocks.parameters())
        return 6 * weights * sum(len(page.real) for page in batch)
