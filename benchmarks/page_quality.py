"""What the tokens keep of a page: legibility, PSNR, latent scale, foreground and encoding cost.

    MAPLE_TEST_DATA=data python -m benchmarks.page_quality [quality] [foreground] [cost]

Quality is measured on the documents and fonts that pipelines/page_vae.py holds out, and needs
Tesseract with chi_sim. Everything runs on one core.
"""

import io
import os
import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import pymupdf
import torch
import typer
from numpy.typing import NDArray
from PIL import Image
from rapidfuzz.distance import LCSseq

from benchmarks.measuring import machine, print_table
from maple_data.fit.score import cell_psnr, inked_cells
from maple_data.pages.foreground import INK, detect_foreground
from maple_data.pages.render import Rendered, render_page
from maple_data.pages.text import extract_text
from maple_data.vae import decode_page
from maple_data.vae.page import BUILT_IN, PageVae, cpu_has_bf16
from pipelines.page_vae import HELD_OUT_DOCUMENTS, HELD_OUT_FONTS

WORD, HANZI = re.compile(r"[A-Za-z]{2,}"), re.compile("[\u4e00-\u9fff]")
PROSE = 200
"""A page with this many words, or Chinese characters, is prose."""
NOISES = (0.0, 0.1, 0.2, 0.3)
PAGE_KINDS = {"slides-dark-nord": 0.15, "scan-handwritten-notes": 0.65, "scan-yellowed-lexicon-1882": 0.65}


class Section(StrEnum):
    QUALITY = "quality"
    FOREGROUND = "foreground"
    COST = "cost"


@dataclass(frozen=True)
class HeldOutPage:
    source: str
    group: str
    page: Rendered
    language: str | None
    """Tesseract's name for it, on a prose page."""


def spread(items: Sequence[int], count: int) -> list[int]:
    count = min(count, len(items))
    return [items[int((i + 0.5) * len(items) / count)] for i in range(count)]


def language_of(text: str) -> str | None:
    if len(HANZI.findall(text)) >= PROSE:
        return "chi_sim"
    return "eng" if len(WORD.findall(text)) >= PROSE else None


def held_out_samples(corpus: Path, fonts: Path, count: int) -> Iterator[HeldOutPage]:
    """Pages of each held-out document, prose where it has some; then that prose in each held-out font."""
    texts = {"eng": "", "chi_sim": ""}
    for name in sorted(HELD_OUT_DOCUMENTS):
        with pymupdf.open(corpus / name) as pdf:
            prose = [page.number for page in pdf if language_of(extract_text(page))]
            for number in spread(prose or range(len(pdf)), count):
                text = extract_text(pdf[number])
                if language := language_of(text):
                    texts[language] += text
                yield HeldOutPage(Path(name).stem, "documents", render_page(pdf[number]), language)
    for name in HELD_OUT_FONTS:
        font = pymupdf.Font(fontfile=str(next(fonts.rglob(name))))
        if font.has_glyph(ord("数")):
            characters = "".join(re.findall("[\u4e00-\u9fff，。]", texts["chi_sim"]))[:1200]
            language, text = "chi_sim", "\n".join(re.findall(".{1,40}", characters))
        else:
            language, text = "eng", " ".join(WORD.findall(texts["eng"])[-500:])
        with pymupdf.open() as pdf:
            page = pdf.new_page()
            writer = pymupdf.TextWriter(page.rect)
            writer.fill_textbox((72, 72, 523, 770), text, font=font, fontsize=10.5, lineheight=1.4)
            writer.write_text(page)
            yield HeldOutPage(Path(name).stem, "fonts", render_page(page), language)


def read(image: NDArray[np.uint8], language: str) -> list[str]:
    """Tesseract's words, or its Chinese characters."""
    png = io.BytesIO()
    Image.fromarray(image).save(png, "PNG", compress_level=1)
    command = ["tesseract", "stdin", "stdout", "-l", language]
    environment = {**os.environ, "OMP_THREAD_LIMIT": "1"}
    done = subprocess.run(command, input=png.getvalue(), capture_output=True, check=True, env=environment)
    return (HANZI if language == "chi_sim" else WORD).findall(done.stdout.decode())


def agreement(first: list[str], second: list[str]) -> float:
    """The share of the two readings' items that are in both, counting repeats."""
    return 2 * (Counter(first) & Counter(second)).total() / max(len(first) + len(second), 1)


def ordered_agreement(first: list[str], second: list[str]) -> float:
    """The share of items in the longest common subsequence, so that order counts too."""
    return 2 * int(LCSseq.similarity(first, second)) / max(len(first) + len(second), 1)


def round_trip(
    vae: PageVae, page: Rendered, noise: float = 0
) -> tuple[NDArray[np.uint8], NDArray[np.float16]]:
    """The decoded page, with Gaussian noise of this deviation on its latents, and the clean latents."""
    found = detect_foreground(page, vae.cell)
    latents = vae.encode(page.pixels, found.mask)
    noisy = latents + noise * np.random.default_rng(0).standard_normal(latents.shape)
    return np.asarray(decode_page(vae, noisy, np.argwhere(found.mask), found.background, page.size)), latents


def quality(vae: PageVae, corpus: Path, fonts: Path, count: int) -> None:
    samples = list(held_out_samples(corpus, fonts, count))
    scores, latents = [], []
    for sample in samples:
        decoded, clean = round_trip(vae, sample.page)
        latents.append(clean.astype(np.float32))
        score = [cell_psnr(vae, inked_cells(sample.page)), np.nan, np.nan, np.nan, np.nan]
        if sample.language:
            original = sample.page.unpadded
            # The control: how far Tesseract agrees with itself when each pixel moves by a level or two.
            jitter = np.random.default_rng(0).integers(-2, 3, (*original.shape[:2], 1)) * (original < 255)
            jittered = np.clip(original + jitter, 0, 255).astype(np.uint8)
            truth = read(original, sample.language)
            images = (decoded, round_trip(vae, sample.page, 0.1)[0], jittered)
            readings = [read(image, sample.language) for image in images]
            score[1:] = [
                *(agreement(truth, text) for text in readings),
                ordered_agreement(truth, readings[0]),
            ]
        scores.append(score)

    def row(label: str, chosen: list[bool]) -> list[object]:
        psnr, *agreements = np.array(scores)[chosen].T
        return [
            label,
            sum(chosen),
            f"{psnr.mean():.1f}",
            *("" if np.isnan(a).any() else f"{a.mean():.3f}" for a in agreements),
        ]

    rows = [
        row(source, [s.source == source for s in samples])
        for source in dict.fromkeys(s.source for s in samples)
    ]
    for group in ("documents", "fonts"):
        rows.append(row(f"**All {group}**", [s.group == group for s in samples]))
        for label, language in (("English", "eng"), ("Chinese", "chi_sim")):
            rows.append(
                row(f"**{label} {group}**", [(s.group, s.language) == (group, language) for s in samples])
            )
    print_table(
        ["Held out", "Pages", "PSNR, dB", "OCR agreement", "With latent noise 0.1", "Control", "In order"],
        rows,
    )

    values = np.concatenate(latents)
    mean, deviation = values.mean(0), values.std(0)
    cells = [inked_cells(sample.page) for sample in samples if sample.group == "documents"]
    noisy = [f"{np.mean([cell_psnr(vae, page, noise) for page in cells]):.1f}" for noise in NOISES]
    print_table(["Latents", "Measured"], [
        ["Channel means", f"{mean.min():.2f} to {mean.max():.2f}"],
        ["Channel deviations", f"{deviation.min():.2f} to {deviation.max():.2f}"],
        ["Largest magnitude", f"{np.abs(values).max():.1f}"],
        [f"PSNR of the documents under noise of {', '.join(map(str, NOISES))}", f"{', '.join(noisy)} dB"],
    ])  # fmt: skip


def corpus_pages(corpus: Path, every: int) -> Iterator[tuple[str, pymupdf.Page, float]]:
    """Every nth page and three of a file at least, each with the number of pages it stands for."""
    for path in sorted(corpus.glob("*.pdf")):
        with pymupdf.open(path) as pdf:
            numbers = spread(
                range(len(pdf)), len(pdf) if path.stem in PAGE_KINDS else max(len(pdf) // every, 3)
            )
            for number in numbers:
                yield path.stem, pdf[number], len(pdf) / len(numbers)


def foreground(cell: int, corpus: Path, every: int) -> None:
    names, counts = [], []
    for name, page, weight in corpus_pages(corpus, every):
        rendered = render_page(page)
        found, (width, height) = detect_foreground(rendered, cell), rendered.size
        # A dropped cell decodes to its background colour, whatever the VAE.
        kept, painted = (
            grid.repeat(cell, 0).repeat(cell, 1)[:height, :width] for grid in (found.mask, found.background)
        )
        lost = (cv2.absdiff(rendered.unpadded, painted)[~kept] > INK).any(axis=1).sum()
        paper = np.median(rendered.unpadded[::8, ::8], axis=(0, 1))
        ink = (np.abs(rendered.unpadded[kept] - paper) > INK).any(axis=1).sum() + lost
        names.append(name)
        counts.append(
            weight * np.array([found.mask.sum(), found.mask.size, kept.mean() * found.mask.size, lost, ink])
        )
    rows = []
    for label, limit in {"corpus": 0.35, **PAGE_KINDS}.items():
        chosen = [label in (name, "corpus") for name in names]
        cells, grid, on_page, lost, ink = np.array(counts)[chosen].sum(0)
        rows.append(
            [
                label,
                sum(chosen),
                f"{cells / grid:.1%}",
                f"{on_page / grid:.1%}",
                f"{limit:.0%}",
                f"{lost / ink:.4%}",
            ]
        )
    print_table(["Pages of", "Sampled", "Cells kept", "Of the unpadded page", "Target", "Ink lost"], rows)


def cost(vae: PageVae, corpus: Path, every: int) -> None:
    totals = np.zeros(5)
    for _, page, weight in corpus_pages(corpus, every):
        # Fonts load on a document's first pages. A build pays that once, so it is left out.
        scale = max(render_page(page).size) / max(page.rect.width, page.rect.height)
        clock = [time.process_time()]
        page.get_pixmap(matrix=pymupdf.Matrix(scale, scale))
        page.get_text()
        clock.append(time.process_time())
        content = page.get_displaylist()
        rendered = render_page(content)
        extract_text(content)
        clock.append(time.process_time())
        mask = detect_foreground(rendered, vae.cell).mask
        clock.append(time.process_time())
        vae.encode(rendered.pixels, mask)
        clock.append(time.process_time())
        totals += weight * np.array([*np.diff(clock), 1])
    stages = ("Bare PyMuPDF: render and text", "Render, pad, text and repair", "Foreground", "Encode")
    rows = [
        [stage, f"{1000 * t / totals[-1]:.1f}", f"{t / totals[0]:.2f}"]
        for stage, t in zip(stages, totals, strict=False)
    ]
    print_table(["Stage", "CPU ms a page", "Ratio to bare"], rows)


def main(
    data: Annotated[Path, typer.Option(envvar="MAPLE_TEST_DATA", help="The folder that holds corpus/.")],
    parts: Annotated[list[Section] | None, typer.Argument(help="By default, all.")] = None,
    vae: Annotated[Path, typer.Option(help="A page VAE's folder.", show_default=False)] = BUILT_IN,
    fonts: Annotated[Path, typer.Option(help="Searched for the held-out fonts.")] = Path("/usr/share/fonts"),
    pages: Annotated[int, typer.Option(help="Pages of each held-out document.")] = 3,
    every: Annotated[int, typer.Option(help="Foreground and cost take every nth page.")] = 20,
) -> None:
    """Print the figures of docs/figures/pages.md."""
    parts = parts or list(Section)
    if Section.QUALITY in parts:
        missing = [name for name in HELD_OUT_FONTS if not any(fonts.rglob(name))]
        if missing := missing + ["tesseract"] * (not shutil.which("tesseract")):
            raise typer.BadParameter(f"Not installed: {', '.join(missing)}. docs/vae.md lists the packages.")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    pymupdf.TOOLS.mupdf_display_errors(False)
    model = PageVae.load(vae)
    print(f"{machine()} (one used), {'bf16' if cpu_has_bf16() else 'fp32'}.\n")
    if Section.QUALITY in parts:
        quality(model, data / "corpus", fonts, pages)
    if Section.FOREGROUND in parts:
        foreground(model.cell, data / "corpus", every)
    if Section.COST in parts:
        cost(model, data / "corpus", every)


if __name__ == "__main__":
    typer.run(main)
