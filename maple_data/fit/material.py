"""Renders PDFs and generated pages into training patches and held-out pages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np
import pymupdf
from numpy.typing import NDArray

from maple_core.children import ChildError, Limits, PythonChild, child_pool
from maple_core.terminal import progress
from maple_data.fit import generated
from maple_data.fit.patches import Patches, cut_patches
from maple_data.fit.scan_effects import simulate_scan
from maple_data.pages.document import open_pdf
from maple_data.pages.outcome import storable
from maple_data.pages.render import Rendered, fitted_size, render_page
from maple_data.pages.text import extract_text

T = TypeVar("T")

PATCHES_PER_PAGE = 800
_PAGES_PER_JOB = 6
# A page is rendered at several scales. More renderings than this would overfit to its glyphs.
_RENDERS_PER_PAGE = 20


@dataclass(frozen=True)
class PdfPages:
    """A readable PDF, and the numbers of the pages to use."""

    path: str
    pages: tuple[int, ...]
    words: tuple[str, ...]
    """A sample of its text, for generated pages."""


@dataclass
class Reader:
    """Renders training data in child processes, and records the files that fail."""

    workers: int
    passwords: tuple[str, ...] = ()
    timeout: float = 120
    failed: dict[str, str] = field(default_factory=dict)
    """The reason for each failure, by path."""

    def survey(self, paths: Sequence[str]) -> list[PdfPages]:
        """Open each PDF and list all its pages. A file that does not open goes to `failed`."""
        return self.run("Opening", [(path, partial(_list_pages, path, self.passwords)) for path in paths])

    def pages(self, documents: Sequence[PdfPages], count: int) -> list[Rendered]:
        """About `count` pages as a build renders them, spread evenly over and within documents."""
        jobs = []
        for document in documents[:count]:
            share = min(count // len(documents[:count]), len(document.pages))
            for i in range(share):
                number = document.pages[int((i + 0.5) * len(document.pages) / share)]
                jobs.append((document.path, partial(_render, document.path, self.passwords, number)))
        return self.run("Rendering held-out pages", jobs)

    def patches(self, documents: Sequence[PdfPages], count: int, seed: int) -> Patches:
        """Patches from up to `count` renderings, shared evenly so that no long document dominates."""
        rng, jobs = np.random.default_rng(seed), []
        for document in documents:
            share = min(math.ceil(count / len(documents)), _RENDERS_PER_PAGE * len(document.pages))
            numbers = np.resize(rng.permutation(document.pages), share).tolist()
            for start in range(0, share, _PAGES_PER_JOB):
                some = numbers[start : start + _PAGES_PER_JOB]
                job = partial(_pdf_patches, document.path, self.passwords, some, rng.spawn(1)[0])
                jobs.append((document.path, job))
        return Patches.join(self.run("Rendering", jobs))

    def generated_patches(
        self, fonts: Sequence[str | Path], documents: Sequence[PdfPages], count: int, seed: int
    ) -> Patches:
        """Patches from about `count` generated pages: text in each of `fonts` in turn, and pictures."""
        rng, jobs = np.random.default_rng([seed, 1]), []
        order = rng.permutation(len(fonts))
        for i in range(math.ceil(count / _PAGES_PER_JOB)):
            font = fonts[order[i % len(fonts)]]
            words = documents[int(rng.integers(len(documents)))].words
            jobs.append((str(font), partial(_font_patches, font, words, rng.spawn(1)[0])))
        return Patches.join(self.run("Generating pages", jobs))

    def run(self, label: str, jobs: Sequence[tuple[str, Callable[[], T]]]) -> list[T]:
        """The results of (path, picklable job) pairs, in order. One that fails or hangs goes to `failed`."""
        results, limits = [], Limits(self.timeout)
        children = [PythonChild(f"{__name__}:_start_child", limits=limits) for _ in range(self.workers)]
        with child_pool(children) as submit, progress(label, len(jobs), "jobs") as meter:
            for path, future in [(path, submit(job)) for path, job in jobs]:
                try:
                    result, failure = future.result()
                except ChildError as error:
                    failure = f"The renderer {error}."
                if failure:
                    self.failed.setdefault(path, failure)
                else:
                    results.append(result)
                meter.advance()
        return results


def hold_out(documents: Sequence[PdfPages], seed: int) -> tuple[list[PdfPages], list[PdfPages], str]:
    """Training part, held-out part, and the unit held out: "documents", "pages" or "nothing".

    A fifth is held out. With fewer than five documents, pages are held out instead, so that every
    document is still trained on. A single page is used for both parts.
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


def _start_child() -> Callable[..., Any]:
    cv2.setNumThreads(1)
    return _run_job


def _run_job(job: Callable[[], T]) -> tuple[T | None, str]:
    """The job's result, or why it failed."""
    try:
        return job(), ""
    except Exception as error:  # MuPDF's errors share no narrower base class.
        return None, storable(str(error) or type(error).__name__)
    finally:
        pymupdf.TOOLS.store_shrink(100)


def _list_pages(path: str, passwords: tuple[str, ...]) -> PdfPages:
    with open_pdf(path, passwords) as pdf:
        words = extract_text(pdf[len(pdf) // 2]).split()
        return PdfPages(path, tuple(range(len(pdf))), tuple(words[:1000]))


def _render(path: str, passwords: tuple[str, ...], number: int) -> Rendered:
    with open_pdf(path, passwords) as pdf:
        return render_page(pdf[number])


def _pdf_patches(
    path: str, passwords: tuple[str, ...], numbers: list[int], rng: np.random.Generator
) -> Patches:
    with open_pdf(path, passwords) as pdf:
        return Patches.join([_augmented_patches(_render_at_random_scale(pdf[n], rng), rng) for n in numbers])


def _render_at_random_scale(page: pymupdf.Page, rng: np.random.Generator) -> NDArray[np.uint8]:
    """A third of the time as a build renders it; otherwise scaled, and moved by part of a pixel."""
    if rng.random() < 1 / 3:
        return render_page(page).unpadded
    box = page.rect
    scale = max(fitted_size(box.width, box.height)) / max(box.width, box.height)
    scale *= np.clip(rng.lognormal(-0.07, 0.16), 0.6, 1.5)
    return generated.rasterise(page, pymupdf.Matrix(scale, 0, 0, scale, *rng.random(2)))


def _font_patches(font: str | Path, words: Sequence[str], rng: np.random.Generator) -> Patches:
    face = pymupdf.Font(font) if font in generated.BUILT_IN_FONTS else pymupdf.Font(fontfile=str(font))
    pages = generated.text_pages(face, words, _PAGES_PER_JOB, rng)
    parts = [_augmented_patches(page, rng) for page in pages]
    parts.append(cut_patches(generated.drawing(rng), PATCHES_PER_PAGE // 3, rng))
    parts.append(cut_patches(generated.photograph(rng), PATCHES_PER_PAGE // 8, rng))
    return Patches.join(parts)


def _augmented_patches(image: NDArray[np.uint8], rng: np.random.Generator) -> Patches:
    if rng.random() < 0.03:
        image = np.ascontiguousarray(np.rot90(image, rng.choice((1, 3))))
    if rng.random() < 0.07:
        image = simulate_scan(image, rng)
    return cut_patches(image, PATCHES_PER_PAGE, rng)
