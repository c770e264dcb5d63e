"""What the tokens keep of a page: legibility, PSNR, latent scale, foreground and encoding cost.

    MAPLE_TEST_DATA=data python -m benchmarks.page_quality [quality] [compression] [foreground] [cost]

Quality is measured on the documents and fonts that pipelines/page_vae.py holds out. Compression compares
a default build's latents (int8, then rounded) with a lossless build's, page by page, on the whole corpus.
Both need Tesseract with chi_sim. Everything runs on one core.
"""

import io
import os
import re
import shutil
import subprocess
import time
from collections import Counter, defaultdict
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
from scipy import stats

from benchmarks.measuring import machine, print_table
from maple_data.dataset.format.rounding import round_latents
from maple_data.fit.score import cell_psnr, decoded_psnr, inked_cells
from maple_data.pages.foreground import INK, detect_foreground
from maple_data.pages.render import Rendered, render_page
from maple_data.pages.text import extract_text
from maple_data.vae import Encoder, decode_page, load_encoder
from maple_data.vae.locate import BUILT_IN
from maple_data.vae.page import PageVae, cpu_has_bf16
from pipelines.page_vae import HELD_OUT_DOCUMENTS, HELD_OUT_FONTS

WORD, HANZI = re.compile(r"[A-Za-z]{2,}"), re.compile("[\u4e00-\u9fff]")
PROSE = 200
"""A page with this many words, or Chinese characters, is prose."""
LANGUAGES = {"eng": "English", "chi_sim": "Chinese"}
IN_ORDER, ANY_ORDER, CONTROL, PSNR = "OCR agreement", "Ignoring order", "Control", "PSNR, dB"
NOISES = (0.0, 0.1, 0.2, 0.3)
PAGE_KINDS = {"slides-dark-nord": 0.15, "scan-handwritten-notes": 0.65, "scan-yellowed-lexicon-1882": 0.65}

Latents = NDArray[np.float16]
Scores = dict[str, tuple[float, float]]


class Section(StrEnum):
    QUALITY = "quality"
    COMPRESSION = "compression"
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


def default_latents(encoder: Encoder, pixels: NDArray[np.uint8], mask: NDArray[np.bool_]) -> Latents:
    """The latents that a build stores unless it is lossless."""
    return round_latents(encoder.encode(pixels, mask))


def round_trip(vae: PageVae, page: Rendered, encoder: Encoder | None = None) -> NDArray[np.uint8]:
    """The page decoded from the default latents of `encoder`, or from lossless ones if there is none."""
    found = detect_foreground(page, vae.cell)
    latents = (
        default_latents(encoder, page.pixels, found.mask) if encoder else vae.encode(page.pixels, found.mask)
    )
    return np.asarray(decode_page(vae, latents, np.argwhere(found.mask), found.background, page.size))


def psnr_scores(vae: PageVae, encoder: Encoder, cells: NDArray[np.uint8]) -> Scores:
    """Each score is a pair: with the default latents, and with lossless ones."""
    column = cells.reshape(-1, vae.cell, 3), np.ones((len(cells), 1), np.bool_)
    return {PSNR: (decoded_psnr(vae, default_latents(encoder, *column), cells), cell_psnr(vae, cells))}


def ocr_scores(vae: PageVae, encoder: Encoder, page: Rendered, language: str, control: bool) -> Scores:
    original = page.unpadded
    truth = read(original, language)
    default, lossless = read(round_trip(vae, page, encoder), language), read(round_trip(vae, page), language)
    scores: Scores = {
        IN_ORDER: (ordered_agreement(truth, default), ordered_agreement(truth, lossless)),
        ANY_ORDER: (agreement(truth, default), agreement(truth, lossless)),
    }
    if control:
        # How far Tesseract agrees with itself when each pixel moves by a level or two.
        jitter = np.random.default_rng(0).integers(-2, 3, (*original.shape[:2], 1)) * (original < 255)
        jittered = read(np.clip(original + jitter, 0, 255).astype(np.uint8), language)
        scores[CONTROL] = ordered_agreement(truth, jittered), agreement(truth, jittered)
    return scores


def print_differences(groups: dict[str, list[Scores]]) -> None:
    """The mean of each page's default score less its lossless score, with Student's 95% interval."""
    rows = []
    for measure in (IN_ORDER, ANY_ORDER, PSNR):
        for label, pages in groups.items():
            if pages and all(measure in scores for scores in pages):
                default, lossless = np.array([scores[measure] for scores in pages]).T
                low, high = stats.ttest_rel(default, lossless).confidence_interval()
                means = [
                    f"{default.mean():.3f}",
                    f"{lossless.mean():.3f}",
                    f"{(default - lossless).mean():+.3f}",
                ]
                rows.append([measure, label, len(pages), *means, f"{low:+.3f} to {high:+.3f}"])
    print_table(["Measure", "Of", "Samples", "Default", "Lossless", "Difference", "95% interval"], rows)


def quality(vae: PageVae, encoder: Encoder, corpus: Path, fonts: Path, count: int) -> None:
    samples = list(held_out_samples(corpus, fonts, count))
    sources: dict[str, list[Scores]] = defaultdict(list)
    totals: dict[str, list[Scores]] = defaultdict(list)
    latents = []
    for sample in samples:
        mask = detect_foreground(sample.page, vae.cell).mask
        latents.append(default_latents(encoder, sample.page.pixels, mask).astype(np.float32))
        scores = psnr_scores(vae, encoder, inked_cells(sample.page))
        sources[sample.source].append(scores)
        totals[f"All {sample.group}"].append(scores)
        if sample.language:
            scores |= ocr_scores(vae, encoder, sample.page, sample.language, control=True)
            totals[f"{LANGUAGES[sample.language]} {sample.group}"].append(scores)

    def mean(pages: list[Scores], measure: str, side: int = 0, digits: int = 3) -> str:
        measured = all(measure in scores for scores in pages)
        return f"{np.mean([scores[measure][side] for scores in pages]):.{digits}f}" if measured else ""

    rows = []
    for label, pages in (sources | {f"**{label}**": pages for label, pages in totals.items()}).items():
        in_order, any_order = (
            (mean(pages, IN_ORDER), mean(pages, CONTROL)),
            (mean(pages, ANY_ORDER), mean(pages, CONTROL, 1)),
        )
        rows.append([label, len(pages), *in_order, *any_order, mean(pages, PSNR, digits=1)])
    print_table(["Held out", "Pages", IN_ORDER, CONTROL, ANY_ORDER, CONTROL, PSNR], rows)
    print_differences(totals)

    values = np.concatenate(latents)
    means, deviation = values.mean(0), values.std(0)
    cells = [inked_cells(sample.page) for sample in samples if sample.group == "documents"]
    noisy = [f"{np.mean([cell_psnr(vae, page, noise) for page in cells]):.1f}" for noise in NOISES]
    print_table(["Latents", "Measured"], [
        ["Channel means", f"{means.min():.2f} to {means.max():.2f}"],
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


def compression(vae: PageVae, encoder: Encoder, corpus: Path, every: int, ocr_pages: int) -> None:
    documents: dict[str, list[tuple[float, float]]] = defaultdict(list)
    prose: dict[str | None, list[tuple[str, int]]] = defaultdict(list)
    lengths = {}
    for name, page, _ in corpus_pages(corpus, every):
        if len(cells := inked_cells(render_page(page))):
            documents[name].append(psnr_scores(vae, encoder, cells)[PSNR])
            lengths[name] = len(page.parent)
    means = np.array([np.mean(pairs, axis=0) for pairs in documents.values()])
    lost = means[:, 1] - means[:, 0]
    print_table(["PSNR lost by default", "dB"], [
        [f"Mean of {len(lost)} documents, {sum(map(len, documents.values()))} pages", f"{lost.mean():.3f}"],
        ["Documents weighted by their pages", f"{np.average(lost, weights=list(lengths.values())):.3f}"],
        [f"The worst document, {list(documents)[lost.argmax()]}", f"{lost.max():.3f}"],
    ])  # fmt: skip

    groups: dict[str, list[Scores]] = {"Documents": [{PSNR: pair} for pair in map(tuple, means)]}
    for path in sorted(corpus.glob("*.pdf")):
        with pymupdf.open(path) as pdf:
            for number in spread(range(len(pdf)), ocr_pages):
                prose[language_of(extract_text(pdf[number]))].append((path.name, number))
    for language, label in LANGUAGES.items():
        groups[f"{label} pages"] = []
        for index in spread(range(len(prose[language])), ocr_pages):
            name, number = prose[language][index]
            with pymupdf.open(corpus / name) as pdf:
                rendered = render_page(pdf[number])
            groups[f"{label} pages"].append(ocr_scores(vae, encoder, rendered, language, control=False))
    print_differences(groups)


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


def cost(vae: PageVae, encoder: Encoder, corpus: Path, every: int) -> None:
    totals = np.zeros(6)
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
        encoder.encode(rendered.pixels, mask)
        clock.append(time.process_time())
        vae.encode(rendered.pixels, mask)
        clock.append(time.process_time())
        totals += weight * np.array([*np.diff(clock), 1])
    stages = (
        "Bare PyMuPDF: render and text",
        "Render, pad, text and repair",
        "Foreground",
        "Encode in int8",
        "Encode in float, for --lossless",
    )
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
    every: Annotated[int, typer.Option(help="The other parts take every nth page.")] = 20,
    ocr_pages: Annotated[int, typer.Option(help="Compression's OCR pages in each language.")] = 24,
) -> None:
    """Print the figures of docs/figures/pages.md."""
    parts = parts or list(Section)
    if {Section.QUALITY, Section.COMPRESSION} & set(parts):
        missing = [name for name in HELD_OUT_FONTS if Section.QUALITY in parts and not any(fonts.rglob(name))]
        if missing := missing + ["tesseract"] * (not shutil.which("tesseract")):
            raise typer.BadParameter(f"Not installed: {', '.join(missing)}. docs/vae.md lists the packages.")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    pymupdf.TOOLS.mupdf_display_errors(False)
    model, encoder = PageVae.load(vae), load_encoder(vae)
    print(f"{machine()} (one used), {'bf16' if cpu_has_bf16() else 'fp32'}.\n")
    if Section.QUALITY in parts:
        quality(model, encoder, data / "corpus", fonts, pages)
    if Section.COMPRESSION in parts:
        compression(model, encoder, data / "corpus", every, ocr_pages)
    if Section.FOREGROUND in parts:
        foreground(model.cell, data / "corpus", every)
    if Section.COST in parts:
        cost(model, encoder, data / "corpus", every)


if __name__ == "__main__":
    typer.run(main)
