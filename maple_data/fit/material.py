"""From PDFs and fonts to training patches and held-out pages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pymupdf
from numpy.typing import NDArray

from maple_core.terminal import progress
from maple_data.fit import generated
from maple_data.fit.patches import Patches, cut_patches
from maple_data.fit.wear import scanned
from maple_data.fit.workers import Failure, run_jobs
from maple_data.pages.document import open_pdf
from maple_data.pages.render import Rendered, fitted_size, render_page
from maple_data.pages.text import extract_text

T = TypeVar("T")

PATCHES_PER_PAGE = 800
_PAGES_PER_JOB = 6
# Each rendering is at another scale, but past this many a page only teaches its own glyphs.
_RENDERS_PER_PAGE = 20


@dataclass(frozen=True)
class Document:
    """Some pages of a PDF that opens."""

    path: str
    pages: tuple[int, ...]
    words: tuple[str, ...]
    """A sample of its text, for generated pages."""


@dataclass
class Reader:
    """Reads in worker processes, and remembers each file that gave trouble."""

    workers: int
    passwords: tuple[str, ...] = ()
    timeout: float = 120
    failed: dict[str, str] = field(default_factory=dict)
    """Source -> reason."""

    def survey(self, paths: Sequence[str]) -> list[Document]:
        """The files that open, each with all its pages."""
        return self._run("Opening", [(path, partial(_survey, path, self.passwords)) for path in paths])

    def pages(self, documents: Sequence[Document], count: int) -> list[Rendered]:
        """About `count` pages as a build renders them, spread evenly over and within documents."""
        jobs = []
        for document in documents[:count]:
            share = min(count // len(documents[:count]), len(document.pages))
            for i in range(share):
                number = document.pages[int((i + 0.5) * len(document.pages) / share)]
                jobs.append((document.path, partial(_render, document.path, self.passwords, number)))
        return self._run("Rendering held-out pages", jobs)

    def patches(self, documents: Sequence[Document], count: int, seed: int) -> Patches:
        """Patches from up to `count` renderings, shared by document so that no manual dominates."""
        rng, jobs = np.random.default_rng(seed), []
        for document in documents:
            share = min(math.ceil(count / len(documents)), _RENDERS_PER_PAGE * len(document.pages))
            numbers = np.resize(rng.permutation(document.pages), share).tolist()
            for start in range(0, share, _PAGES_PER_JOB):
                some = numbers[start : start + _PAGES_PER_JOB]
                job = partial(_from_pdf, document.path, self.passwords, some, rng.spawn(1)[0])
                jobs.append((document.path, job))
        return Patches.join(self._run("Rendering", jobs))

    def generated_patches(
        self, fonts: Sequence[str | Path], documents: Sequence[Document], count: int, seed: int
    ) -> Patches:
        """Patches from about `count` made-up pages: type in each of `fonts` in turn, and pictures."""
        rng, jobs = np.random.default_rng([seed, 1]), []
        order = rng.permutation(len(fonts))
        for i in range(math.ceil(count / _PAGES_PER_JOB)):
            font = fonts[order[i % len(fonts)]]
            words = documents[int(rng.integers(len(documents)))].words
            jobs.append((str(font), partial(_from_font, font, words, rng.spawn(1)[0])))
        return Patches.join(self._run("Generating pages", jobs))

    def _run(self, label: str, jobs: Sequence[tuple[str, Callable[[], T]]]) -> list[T]:
        results: list[T] = []
        outcomes = run_jobs([job for _, job in jobs], self.workers, self.timeout)
        with progress(label, len(jobs), "jobs") as meter:
            for (source, _), outcome in zip(jobs, outcomes, strict=True):
                if isinstance(outcome, Failure):
                    self.failed.setdefault(source, outcome.reason)
                else:
                    results.append(outcome)
                meter.advance()
        return results


def hold_out(documents: Sequence[Document], seed: int) -> tuple[list[Document], list[Document], str]:
    """Training part, held-out part, and the unit held out: "documents", "pages" or "nothing".

    A fifth is held out. Under five documents that would cost a whole kind of page, so pages are
    held out instead. A lone page serves as both parts.
    """
    rng = np.random.default_rng(seed)
    if len(documents) >= 5:
        shuffled = [documents[i] for i in rng.permutation(len(documents))]
        return shuffled[len(shuffled) // 5 :], shuffled[: len(shuffled) // 5], "documents"
    training, held = [], []
    for document in documents:
        pages = tuple(rng.permutation(document.pages).tolist())
        cut = max(len(pages) // 5, 1) if len(pages) > 1 else 0
        training.append(replace(document, pages=pages[cut:]))
        if cut:
            held.append(replace(document, pages=pages[:cut]))
    if held:
        return training, held, "pages"
    if len(documents) > 1:
        return training[1:], training[:1], "documents"
    return training, training, "nothing"


def _survey(path: str, passwords: tuple[str, ...]) -> Document:
    with open_pdf(path, passwords) as pdf:
        words = extract_text(pdf[len(pdf) // 2]).split()
        return Document(path, tuple(range(len(pdf))), tuple(words[:1000]))


def _render(path: str, passwords: tuple[str, ...], number: int) -> Rendered:
    with open_pdf(path, passwords) as pdf:
        return render_page(pdf[number])


def _from_pdf(path: str, passwords: tuple[str, ...], numbers: list[int], rng: np.random.Generator) -> Patches:
    with open_pdf(path, passwords) as pdf:
        return Patches.join([_varied_patches(_at_any_scale(pdf[n], rng), rng) for n in numbers])


def _at_any_scale(page: pymupdf.Page, rng: np.random.Generator) -> NDArray[np.uint8]:
    """A third of the time as a build renders it; otherwise scaled, and moved by part of a pixel."""
    if rng.random() < 1 / 3:
        return render_page(page).unpadded
    box = page.rect
    scale = max(fitted_size(box.width, box.height)) / max(box.width, box.height)
    scale *= np.clip(rng.lognormal(-0.07, 0.16), 0.6, 1.5)
    pixmap = page.get_pixmap(matrix=pymupdf.Matrix(scale, 0, 0, scale, *rng.random(2)))
    return np.frombuffer(pixmap.samples, np.uint8).reshape(pixmap.height, pixmap.width, 3)


def _from_font(font: str | Path, words: Sequence[str], rng: np.random.Generator) -> Patches:
    pages = generated.type_pages(generated.load_font(font), words, _PAGES_PER_JOB, rng)
    parts = [_varied_patches(page, rng) for page in pages]
    parts.append(cut_patches(generated.drawing(rng), PATCHES_PER_PAGE // 3, rng))
    parts.append(cut_patches(generated.photograph(rng), PATCHES_PER_PAGE // 8, rng))
    return Patches.join(parts)


def _varied_patches(image: NDArray[np.uint8], rng: np.random.Generator) -> Patches:
    if rng.random() < 0.03:
        image = np.ascontiguousarray(np.rot90(image, rng.choice((1, 3))))
    if rng.random() < 0.07:
        image = scanned(image, rng)
    return cut_patches(image, PATCHES_PER_PAGE, rng)
