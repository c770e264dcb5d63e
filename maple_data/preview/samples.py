"""Sample pages: which to take, and their pictures and overlays."""

import base64
import io
import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maple_data.dataset import Dataset, Page

_INK_RANGE = 32
_MAX_LABELS = 16


@dataclass(frozen=True)
class CellRun:
    """Neighbouring foreground cells in one row. `rank` is the first one's place in the sequence."""

    row: int
    column: int
    length: int
    rank: int


@dataclass(frozen=True)
class SamplePage:
    """A page and its pictures. `original` is a sentence where the rendered page was not found."""

    position: int
    page: Page
    reconstruction: Image.Image
    original: Image.Image | str
    psnr: float | None
    runs: list[CellRun]
    labelled_runs: list[CellRun]


def choose_pages(dataset: Dataset, count: int, seed: int) -> list[int]:
    """Positions of random pages. Documents take turns, so that long ones do not dominate the sample."""
    rng, index = np.random.default_rng(seed), dataset.index
    documents = rng.choice(len(index.doc_ids), min(count, len(index.doc_ids)), replace=False)
    turns: list[tuple[int, int]] = []
    for start, end in zip(*np.searchsorted(index.doc, [documents, documents + 1]), strict=True):
        turns += enumerate((start + rng.choice(end - start, min(count, end - start), replace=False)).tolist())
    return [position for _, position in sorted(turns, key=lambda turn: turn[0])[:count]]


def make_sample(dataset: Dataset, position: int, page: Page, original: Image.Image | str) -> SamplePage:
    """Decode a page, compare it with its original, and choose the runs whose rank is printed."""
    decoded, runs = dataset.decode(page), cell_runs(page.pos_2d)
    psnr = (
        None if isinstance(original, str) else ink_psnr(np.array(original), np.array(decoded), dataset.cell)
    )
    labelled = runs[:1]
    for run in runs:
        if run.row > labelled[-1].row + max(page.grid) // _MAX_LABELS:
            labelled.append(run)
    return SamplePage(position, page, decoded, original, psnr, runs, labelled)


def cell_runs(pos_2d: NDArray[np.int64]) -> list[CellRun]:
    """Group cells [L, 2], given in raster order, into horizontal runs."""
    breaks = np.flatnonzero((np.diff(pos_2d, axis=0) != (0, 1)).any(axis=1)) + 1
    bounds = itertools.pairwise([0, *breaks.tolist(), len(pos_2d)])
    return [
        CellRun(int(pos_2d[start, 0]), int(pos_2d[start, 1]), end - start, start) for start, end in bounds
    ]


def ink_psnr(original: NDArray[np.uint8], decoded: NDArray[np.uint8], cell: int) -> float | None:
    """PSNR over the whole cells whose pixels span more than 32 levels. Blank paper would inflate it."""
    if original.shape != decoded.shape:
        return None
    rows, columns = original.shape[0] // cell, original.shape[1] // cell
    expected, actual = (
        image[: rows * cell, : columns * cell].reshape(rows, cell, columns, cell, 3).swapaxes(1, 2)
        for image in (original, decoded)
    )
    inked = np.ptp(expected, axis=(2, 3)).max(axis=-1) > _INK_RANGE
    if not inked.any():
        return None
    error = float(np.square(expected[inked].astype(np.float32) - actual[inked]).mean())
    return 10 * math.log10(255**2 / error) if error else math.inf


def data_uri(image: Image.Image, format: str = "png") -> str:
    buffer = io.BytesIO()
    image.save(buffer, format)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
