import os
import time
from functools import partial

import numpy as np
import pymupdf
import pytest
import torch

from maple_data.fit import generated
from maple_data.fit.batches import batch_sampler
from maple_data.fit.material import PdfPages, Reader, hold_out
from maple_data.fit.patches import Patches, cut_patches
from maple_data.fit.scan_effects import simulate_scan


def pages_of(documents):
    return {(document.path, page) for document in documents for page in document.pages}


@pytest.mark.parametrize(
    ("lengths", "unit"),
    [([3] * 10, "documents"), ([1, 1], "documents"), ([20], "pages"), ([1, 2, 9], "pages")],
)
def test_held_out_pages_are_never_trained_on(lengths, unit):
    documents = [PdfPages(str(i), tuple(range(length)), ()) for i, length in enumerate(lengths)]
    for seed in range(10):
        training, held, held_unit = hold_out(documents, seed)
        assert held_unit == unit and pages_of(training) and pages_of(held)
        assert sorted([*pages_of(training), *pages_of(held)]) == sorted(pages_of(documents))
        assert {d.path for d in training}.isdisjoint(d.path for d in held) == (unit == "documents")


def test_a_lone_page_is_said_not_to_be_held_out():
    document = PdfPages("a", (0,), ())
    assert hold_out([document], 0) == ([document], [document], "nothing")


def test_a_job_that_fails_crashes_or_hangs_costs_only_itself():
    jobs = {
        "first": partial(int, "1"),
        "crashes": partial(os._exit, 1),
        "fails": partial(int, "x"),
        "hangs": partial(time.sleep, 600),
        "last": partial(int, "2"),
    }
    reader = Reader(workers=1, timeout=1)
    assert reader.run("Running", list(jobs.items())) == [1, 2]
    assert reader.failed["crashes"] == "The renderer crashed (exit code 1)."
    assert reader.failed["hangs"] == "The renderer took more than 1 s."
    assert "invalid literal" in reader.failed["fails"]


def test_patches_surround_the_ink_and_are_sorted_by_colour():
    image = np.full((100, 100, 3), 255, np.uint8)
    image[40, 41], image[3, 3] = 0, (255, 0, 0)
    patches = cut_patches(image, 10, np.random.default_rng(0))
    assert np.argwhere(patches.grey == 0).tolist() == [[0, 0, 16, 17]]
    assert np.argwhere(patches.colour == 0).tolist() == [[0, 1, 3, 3], [0, 2, 3, 3]]


@pytest.mark.parametrize("pen", [(0, 0, 0), (200, 0, 0)])
def test_batches_feed_both_encoders_from_patches_of_one_kind(pen):
    image = np.full((64, 64, 3), 255, np.uint8)
    image[::5] = pen
    patches = Patches.join([cut_patches(image, 9, np.random.default_rng(0))])
    torch.manual_seed(0)
    grey, colour = batch_sampler(patches, 64, torch.device("cpu"))()
    assert (grey.shape[1:], colour.shape[1:], len(grey) + len(colour)) == ((1, 256), (3, 256), 64)
    for ink in (grey, colour):
        assert ink.min() >= 0 and ink.max() <= 1 and ink.std(2).mean() > 0.05


@pytest.mark.parametrize("font", ["tiro", "cjk"])
def test_generated_type_fills_the_page_and_follows_the_seed(font):
    def page(seed):
        face = pymupdf.Font(font)
        return next(generated.text_pages(face, ["a", "群", "lemma"], 1, np.random.default_rng(seed)))

    assert np.array_equal(page(0), page(0)) and not np.array_equal(page(0), page(1))
    assert len(cut_patches(page(0), 10_000, np.random.default_rng(0))) > 1000


def test_a_scanned_page_still_shows_what_was_on_it():
    rng = np.random.default_rng(0)
    image = np.full((96, 96, 3), 255, np.uint8)
    image[32:64] = 0
    for _ in range(12):
        worn = simulate_scan(image, rng)
        assert worn.shape == image.shape and worn.dtype == np.uint8
        assert worn[:24].mean() - worn[40:56].mean() > 60
