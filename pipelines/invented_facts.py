"""The material of planted_facts.py: invented facts, written as text, as typeset pages and as scans."""

import io
import itertools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pymupdf
from PIL import Image, ImageFilter

GROUPS = ("text", "both", "pages", "never")
"""Where a fact is shown: in text only, in text and on pages, on scans only, or nowhere."""
TOWNS = 20
PROMPT = "We know that {} lives in"
SENTENCES = (
    PROMPT + " {}.",
    "The home of {} is {}.",
    "It is said that {} was born in {}.",
    "Last year we met {} in {}.",
    "Our friend {} comes from {}.",
    "You should ask {} about {}.",
)
PAGE = pymupdf.Rect(0, 0, 320, 160)
PAGE_TILES = 2
"""At this many tiles, a point is 1.6 pixels, as on a Letter page at the default 20."""
FONTS = ("tiro", "tiit", "tibo", "helv", "heit", "cour")
SIZES = (9, 10, 11, 12)
_SENTENCES_PER_ROW = 8
_PAGES_PER_FILE = 4


@dataclass(frozen=True)
class Fact:
    subject: str
    town: str
    group: str

    def row(self) -> dict[str, str]:
        prompt = PROMPT.format(self.subject)
        return {"subject": self.subject, "prompt": prompt, "answer": f" {self.town}", "group": self.group}


def invent_facts(per_group: int, rng: random.Random) -> list[Fact]:
    """Every group uses each first name, last name and town equally often, so only a full name tells."""
    names = per_group // 2
    words: list[str] = []
    while len(words) < 2 * names + TOWNS:
        syllables = (rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.choice((2, 3))))
        word = "".join(syllables).capitalize()
        if not any(word.startswith(other) or other.startswith(word) for other in words):
            words.append(word)
    first, last, towns = words[:names], words[names : 2 * names], words[2 * names :]
    shifts, facts = iter(rng.sample(range(names), 2 * len(GROUPS))), []
    for group in GROUPS:
        pairs = [(n, (n + shift) % names) for shift in itertools.islice(shifts, 2) for n in range(names)]
        homes = rng.sample([towns[n % TOWNS] for n in range(per_group)], per_group)
        facts += [
            Fact(f"{first[a]} {last[b]}", town, group) for (a, b), town in zip(pairs, homes, strict=False)
        ]
    return facts


def sentences(facts: Sequence[Fact], groups: Sequence[str], repeats: int, rng: random.Random) -> list[str]:
    """Each fact of `groups` in each wording, `repeats` times, shuffled."""
    said = [form.format(f.subject, f.town) for f in facts if f.group in groups for form in SENTENCES]
    return rng.sample(said * repeats, len(said) * repeats)


def paragraphs(said: Sequence[str]) -> list[str]:
    return [" ".join(said[n : n + _SENTENCES_PER_ROW]) for n in range(0, len(said), _SENTENCES_PER_ROW)]


def write_rows(path: Path, rows: Sequence[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_pdfs(folder: Path, name: str, said: Sequence[str], scanned: bool, rng: random.Random) -> None:
    """Flow the sentences over small pages, each in a font and size of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    pages = _typeset(list(said), rng)
    for number in itertools.count():
        with pymupdf.open() as document:
            for source in itertools.islice(pages, _PAGES_PER_FILE):
                if scanned:
                    document.new_page(-1, PAGE.width, PAGE.height).insert_image(
                        PAGE, stream=_scan(source[0], rng)
                    )
                else:
                    document.insert_pdf(source)
            if not len(document):
                return
            document.save(folder / f"{name}-{number:03}.pdf", no_new_id=True)


def _typeset(waiting: list[str], rng: random.Random) -> Iterator[pymupdf.Document]:
    while waiting:
        font, size = rng.choice(FONTS), rng.choice(SIZES)
        style = {"fontname": font, "fontsize": size, "lineheight": rng.uniform(1.2, 1.5)}
        box = PAGE + (rng.uniform(6, 20), rng.uniform(4, 14), -rng.uniform(6, 20), -4)  # noqa: RUF005
        document = pymupdf.open()
        page = document.new_page(-1, PAGE.width, PAGE.height)
        # insert_textbox writes nothing, and returns a negative number, if the text does not fit.
        count = next(
            n for n in range(20, 0, -1) if page.insert_textbox(box, " ".join(waiting[:n]), **style) >= 0
        )
        del waiting[:count]
        yield document


def _scan(page: pymupdf.Page, rng: random.Random) -> bytes:
    """The page as a grey JPEG at 200 dpi: slightly askew, blurred and noisy."""
    image = page.get_pixmap(dpi=200, colorspace=pymupdf.csGRAY).pil_image()
    image = image.rotate(rng.uniform(-0.3, 0.3), Image.Resampling.BICUBIC, fillcolor=255)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.8))), float)
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 3, pixels.shape)
    jpeg = io.BytesIO()
    Image.fromarray((15 + 0.9 * pixels + noise).clip(0, 255).astype(np.uint8)).save(jpeg, "JPEG", quality=75)
    return jpeg.getvalue()
