"""Sample pages: which to take, and their pictures and overlays."""

import base64
import io
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maple_data.dataset import Dataset, Page

_INK_RANGE = 32
_LABELS = 16


@dataclass(frozen=True)
class Run:
    """Neighbouring foreground cells in one row. `rank` is the first one's place in the sequence."""

    row: int
    column: int
    length: int
    rank: int


@dataclass(frozen=True)
class Sample:
    """Pictures are data URIs. `backdrop` is a small one to draw the overlays on."""

    position: int
    page: Page
    reconstruction: str
    backdrop: str
    original: str | None
    no_original: str
    psnr: float | None
    runs: list[Run]
    labelled: list[Run]
    """The runs whose rank is printed."""


def choose(dataset: Dataset, count: int, seed: int) -> list[int]:
    """Random pages, of different documents while there are any: a few long ones must not fill the page."""
    rng, index = np.random.default_rng(seed), dataset.index
    documents = rng.choice(len(index.doc_ids), min(count, len(index.doc_ids)), replace=False)
    turns: list[tuple[int, int]] = []
    for start, end in zip(*np.searchsorted(index.doc, [documents, documents + 1]), strict=True):
        turns += enumerate((start + rng.choice(end - start, min(count, end - start), replace=False)).tolist())
    return [position for _, position in sorted(turns, key=lambda turn: turn[0])[:count]]


def make_sample(dataset: Dataset, position: int, page: Page, original: Image.Image | str) -> Sample:
    decoded, runs = dataset.decode(page), runs_of(page.pos_2d)
    found = None if isinstance(original, str) else original
    return Sample(
        position=position,
        page=page,
        reconstruction=_data_uri(decoded, "png"),
        backdrop=_data_uri((found or decoded).convert("L").reduce(2), "jpeg"),
        original=_data_uri(found, "png") if found else None,
        no_original=original if isinstance(original, str) else "",
        psnr=ink_psnr(np.asarray(found), np.asarray(decoded), dataset.cell) if found else None,
        runs=runs,
        labelled=_spaced(runs, max(page.grid) // _LABELS + 1),
    )


def runs_of(pos_2d: NDArray[np.int64]) -> list[Run]:
    breaks = np.flatnonzero((np.diff(pos_2d, axis=0) != (0, 1)).any(axis=1)) + 1
    starts, ends = [0, *breaks.tolist()], [*breaks.tolist(), len(pos_2d)]
    return [
        Run(int(pos_2d[start, 0]), int(pos_2d[start, 1]), end - start, start)
        for start, end in zip(starts, ends, strict=True)
    ]


def ink_psnr(original: NDArray[np.uint8], decoded: NDArray[np.uint8], cell: int) -> float | None:
    """PSNR over the whole cells whose pixels span more than 32 levels. Blank paper would flatter it."""
    if original.shape != decoded.shape:
        return None
    rows, columns = original.shape[0] // cell, original.shape[1] // cell
    true, guess = (
        image[: rows * cell, : columns * cell].reshape(rows, cell, columns, cell, 3).swapaxes(1, 2)
        for image in (original, decoded)
    )
    inked = np.ptp(true, axis=(2, 3)).max(axis=-1) > _INK_RANGE
    if not inked.any():
        return None
    error = float(np.square(true[inked].astype(np.float32) - guess[inked]).mean())
    return 10 * math.log10(255**2 / error) if error else math.inf


def _spaced(runs: list[Run], gap: int) -> list[Run]:
    """The first run of rows that are at least `gap` apart."""
    chosen = runs[:1]
    for run in runs:
        if run.row >= chosen[-1].row + gap:
            chosen.append(run)
    return chosen


def _data_uri(image: Image.Image, format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, format)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
