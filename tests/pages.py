"""Made-up pages, and comparing datasets."""

import dataclasses
import io

import numpy as np
from PIL import Image

from maple_data import open_dataset
from maple_data.dataset import Page


def random_pages(count, seed=0, images=False, grid=(32, 48), channels=64, words=False):
    random = np.random.default_rng(seed)
    pages = []
    for n in range(count):
        mask = random.random(grid) < random.uniform(0, 0.6)
        mask[n % grid[0], 0] = True
        png = io.BytesIO()
        Image.fromarray(random.integers(256, size=(5, 7, 3), dtype=np.uint8)).save(png, "png")
        pages.append(
            Page(
                latents=random.standard_normal((mask.sum(), channels)).astype(np.float16),
                pos_2d=np.argwhere(mask),
                background=random.integers(256, size=(*grid, 3), dtype=np.uint8) * ~mask[..., None],
                size=(700, 500),
                text=["", "x² ≤ 数学\0 <b>", "plain"][n % 3] * (n + 1),
                source=f"folder/doc {n // 4}.pdf",
                number=n % 4,
                doc_id=f"{n // 4:064x}",
                png=png.getvalue() if images else None,
                metadata={"licence": "MIT", "year": 2000 + n // 4},
            )
        )
    return [with_words(page, random) for page in pages] if words else pages


def with_words(page, random):
    """Each character is a word, somewhere on the page."""
    starts = np.arange(len(page.text), dtype=np.int32)
    corners = np.sort(random.integers(page.size, size=(len(starts), 2, 2), dtype=np.int32), axis=1)
    return dataclasses.replace(
        page, word_boxes=corners.reshape(-1, 4), word_spans=starts[:, None] + np.int32([0, 1])
    )


def content(page):
    arrays = (page.latents, page.pos_1d, page.pos_2d, page.background, page.word_boxes, page.word_spans)
    identity = page.doc_id, page.number, page.source, page.metadata
    return (*identity, page.size, page.grid, page.text, page.png, *(array.tobytes() for array in arrays))


def rows(location):
    return [content(page) for page in open_dataset(location)]


def texts(location):
    return sorted((page.source, page.text) for page in open_dataset(location))


def ledger(location):
    return [row for batch in open_dataset(location).ledger() for row in batch.to_pylist()]


def drops(location):
    return {(row["source"], row["number"]): row["reason"] for row in ledger(location) if row["reason"]}
