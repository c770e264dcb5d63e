"""Page datasets as pools for the planner. Planning reads their index only."""

import functools
import hashlib
import logging
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maple_core.errors import UsageError
from maple_data.dataset import Dataset, Page
from maple_data.vae import TILE
from maple_train.config import Objective
from maple_train.data.holdout import hold_out, name_hashes, validation_order
from maple_train.data.page_layout import llm_tokens, split_page
from maple_train.data.planner import Span

logger = logging.getLogger(__name__)

_PAGES_COUNTED = 20_000


class PagePool:
    # Validation reads pages while the next steps are being loaded on another thread.
    _reading = threading.Lock()

    def __init__(self, dataset: Dataset, pages: NDArray[np.intp], objective: Objective, limit: int) -> None:
        self.dataset, self.pages = dataset, pages
        self._objective, self._limit = objective, limit

    def __len__(self) -> int:
        return len(self.pages)

    def spans(self, position: int) -> list[Span]:
        page = int(self.pages[position])
        return split_page(page, self.dataset.index.tile_counts(page), self._objective, self._limit)

    def read(self, page: int) -> Page:
        with self._reading:
            return self.dataset[page]

    @functools.cached_property
    def tokens(self) -> int:
        """Exact up to 20,000 pages, and scaled up from that many beyond."""
        any_tile_fits = llm_tokens((TILE // self.dataset.cell) ** 2, 1, self._objective) <= self._limit
        # Otherwise every page is tried now, so that one that cannot fit does not end the run later.
        stride = -(-len(self) // _PAGES_COUNTED) if any_tile_fits else 1
        counted = range(0, len(self), max(stride, 1))
        total = sum(span.tokens for position in counted for span in self.spans(position))
        return round(total * len(self) / max(len(counted), 1))


def check_same_vae(datasets: Sequence[Dataset]) -> None:
    for other in datasets[1:]:
        if other.manifest.vae.sha256 != datasets[0].manifest.vae.sha256:
            raise UsageError(
                f"data.pages: {datasets[0].location} and {other.location} were made with different VAEs, so "
                "their latents mean different things. Build both with the same --vae."
            )


def document_hashes(dataset: Dataset) -> NDArray[np.uint64]:
    """[N]: the hash of each page's `doc_id`."""
    return name_hashes(map(str, dataset.index.doc_ids))[dataset.index.doc]


def checksums_digest(checksums: NDArray[np.unsignedinteger]) -> str:
    """One name for the content of all of a dataset's pages, or of their text."""
    return hashlib.sha256(checksums.tobytes()).hexdigest()


def held_out_pages(datasets: Sequence[Dataset], fraction: float) -> tuple[list[NDArray[np.bool_]], bool]:
    """A mask [N] for each dataset, and whether it goes by whole documents.

    They are split together, so that a document in two datasets is on the same side in both.
    """
    documents = np.concatenate([document_hashes(dataset) for dataset in datasets])
    held, by_document = hold_out(
        documents, np.concatenate([data.index.number for data in datasets]), fraction
    )
    return np.split(held, np.cumsum([len(dataset) for dataset in datasets])[:-1]), by_document


def split_pages(dataset: Dataset, held: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The training pages, and the held-out ones in the order in which validation takes them."""
    inked = dataset.index.tokens > 0
    validation = np.flatnonzero(held & inked)
    order = validation_order(document_hashes(dataset)[validation], dataset.index.number[validation])
    return np.flatnonzero(~held & inked), validation[order]


def pooled_statistics(datasets: Sequence[Dataset]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each channel's mean and standard deviation over all cells of all the datasets."""
    cells = [int(dataset.index.tokens.sum()) for dataset in datasets]
    means, deviations = np.array([dataset.latent_stats() for dataset in datasets], np.float64).swapaxes(0, 1)
    mean = np.average(means, axis=0, weights=cells)
    return mean, np.sqrt(np.average(deviations**2 + (means - mean) ** 2, axis=0, weights=cells))
