"""Wrote data-0.1.0.tar.xz, by running release 0.1.0 (commit dcdcf7c). The archive must never be made again.

PYTHONPATH=CHECKOUT_OF_DCDCF7C python make_data_fixtures.py NEW_FOLDER ARCHIVE
"""

import hashlib
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pymupdf
import torch

from maple_data import open_dataset
from maple_data.build import BuildConfig, build
from maple_data.build.cluster import connect
from maple_data.dataset import journal, remove
from maple_data.fit.run import fit_vae
from maple_data.typeset import typeset
from maple_data.vae import load_vae
from maple_data.vae.page import save_network
from maple_data.vae.page_network import PageNetwork, Shape

QUESTION = "How many ways are there to seat seven guests at a round table so that two rivals never meet?"
BOOKS = {
    "first/algebra.pdf": ["Groups act on sets.", None, "Every field is a ring.", "Groups act on sets."],
    "first/notes/análisis.pdf": ["Limits are unique.", QUESTION, "A bounded sequence.", "It converges."],
    "first/topology.pdf": ["Open sets.", "Closed sets.", "Compact sets."],
    "later/geometry.pdf": ["Two points make a line.", "Three make a plane."],
}


def write_inputs():
    for name, pages in BOOKS.items():
        document = pymupdf.open()
        for text in pages:
            page = document.new_page(width=300, height=200)
            if text:
                page.insert_textbox((20, 20, 280, 180), text, fontsize=11, color=(0, 0, len(text) % 2))
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        document.save(name, no_new_id=True)
    shutil.copy("first/topology.pdf", "first/topology copy.pdf")
    Path("first/broken.pdf").write_text("<html>")
    Path("metadata.csv").write_text("source,licence,year\nalgebra.pdf,MIT,1999\ntopology.pdf,CC0,2024\n")
    Path("questions.jsonl").write_text(json.dumps({"question": QUESTION}) + "\n")
    Path("texts").mkdir()
    Path("texts/roots.md").write_text("Both roots of $x^2 = 4$ are even.\n")


def describe(location):
    dataset, pages = open_dataset(location), []
    for page in dataset:
        values = {name: getattr(page, name) for name in ("source", "number", "doc_id", "text", "metadata")}
        for name in ("latents", "pos_1d", "pos_2d", "background", "size", "grid", "image"):
            array = getattr(page, name)
            values[name] = None if array is None else hashlib.sha256(np.array(array).tobytes()).hexdigest()
        pages.append(values)
    return {"summary": dataset.summary() | {"location": None}, "pages": pages}


def build_and_copy_half_way(options):
    """`killed` is the folder as a SIGKILL would leave it: two receipts, and a third shard without one."""
    commit, calls = journal.Journal.commit_pages, []

    def copy_then_commit(*arguments):
        calls.append(1)
        if len(calls) == 3:  # A lease names its machine, so it is left out.
            shutil.copytree("scratch/resumed", "killed", ignore=shutil.ignore_patterns("lease-*"))
        commit(*arguments)

    journal.Journal.commit_pages = copy_then_commit
    build(BuildConfig(out="scratch/resumed", **options | {"shard_pages": 2}))
    journal.Journal.commit_pages = commit


def main(folder, archive):
    folder.mkdir()
    os.chdir(folder)
    write_inputs()
    torch.manual_seed(0)
    save_network(PageNetwork(Shape(8, (4,), (4,), 8, 8, 1, 2)), Path("scratch/untrained"))
    fit_vae("first", "vae", start="scratch/untrained", steps=60, learning_rate=0.003, workers=1)
    pixels = (np.arange(32 * 32 * 3) % 251).astype(np.uint8).reshape(32, 32, 3)
    expected = {"vae": load_vae("vae").encode(pixels, np.ones((2, 2), bool)).tolist()}

    options = {"pdfs": "first", "vae": "vae", "metadata": "metadata.csv", "max_tiles": 2, "workers": 1}
    more = {"zarr": {"decontaminate": "questions.jsonl"}, "hf": {"images": True}}
    with connect(None, "cpu"):
        for format in ("zarr", "hf"):
            build(BuildConfig(out=format, format=format, shard_pages=6, **options, **more[format]))
            expected[format] = describe(format)
            copy = shutil.copytree(format, f"scratch/{format}")
            build(BuildConfig(pdfs="later", out=copy, workers=1))
            expected[format]["appended"] = open_dataset(copy).fingerprint
            remove(copy, ["algebra.pdf"])
            expected[format]["removed"] = open_dataset(copy).fingerprint
        build_and_copy_half_way(options)
    expected["resumed"] = describe("scratch/resumed")
    typeset(["texts"], Path("typeset"), workers=1)

    shutil.rmtree("scratch")
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:xz") as tar:
        for name in sorted(os.listdir()):
            tar.add(name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
