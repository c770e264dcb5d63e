import numpy as np
import pymupdf
import pytest

from maple_data.pages.foreground import detect_foreground
from maple_data.pages.render import pad_to_tiles, render_page

HEIGHT, WIDTH = 500, 405


def paper(kind):
    rng = np.random.default_rng(0)
    grain, flat = rng.normal(size=(HEIGHT, WIDTH, 1)), np.ones((HEIGHT, WIDTH, 3))
    slope = np.linspace(0, 1, HEIGHT)[:, None, None] + np.linspace(0, 0.5, WIDTH)[:, None]
    inset = 255 * flat
    inset[160:400, 96:320] = (200 + 3 * grain)[160:400, 96:320]
    return {
        "white": 255 * flat,
        "dark": flat * (46, 52, 64),
        "gradient": (20, 40, 230) + slope * (140, 100, -120),
        "yellowed": (225, 205, 160) - 30 * slope + 3 * grain,
        "grainy": 170 * flat + 6 * grain,
        "inset scan": inset,
    }[kind].astype(np.uint8)


def detect(image, cell=16):
    return detect_foreground(pad_to_tiles(image), cell)


def worst_dropped_error(rendered, found, cell=16):
    width, height = rendered.size
    kept, painted = (
        a.repeat(cell, 0).repeat(cell, 1)[:height, :width] for a in (found.mask, found.background)
    )
    return np.abs(rendered.unpadded.astype(np.int16) - painted)[~kept].max(initial=0)


PAPERS = ["white", "dark", "gradient", "yellowed", "grainy"]


@pytest.mark.parametrize("kind", PAPERS)
@pytest.mark.parametrize("cell", [16, 32])
def test_bare_paper_has_no_foreground(kind, cell):
    found = detect(paper(kind), cell)
    assert found.mask.shape == (512 // cell, 512 // cell)
    assert not found.mask.any()


@pytest.mark.parametrize("kind", PAPERS)
def test_one_pixel_dots_and_hairlines_are_kept_and_nothing_else(kind):
    image = paper(kind)
    marks = np.zeros((512, 512), bool)
    marks[40, 40] = marks[95, 95] = marks[HEIGHT - 1, WIDTH - 1] = marks[200, :WIDTH] = marks[
        :HEIGHT, 300
    ] = True
    marked = marks[:HEIGHT, :WIDTH]
    image[marked] = np.where(image[marked] > 127, image[marked] - 60, image[marked] + 60)
    assert np.array_equal(detect(image).mask, marks.reshape(32, 16, 32, 16).any(axis=(1, 3)))


def test_a_scan_inside_white_margins_keeps_only_its_outline():
    mask = detect(paper("inset scan")).mask
    assert not mask[10:24, 6:19].any()
    assert mask[9, 6:19].all()


def test_faint_print_over_a_whole_page_is_not_taken_for_noise():
    def cells(grey):
        page = pymupdf.open().new_page(width=300, height=300)
        page.insert_text(
            (5, 10), ["the quick brown fox jumps over a lazy dog " * 3] * 50, fontsize=5, color=grey
        )
        return detect_foreground(render_page(page), 16).mask.sum()

    assert cells([0.9]) > 0.85 * cells([0]) > 2000


def test_ink_as_bright_as_its_paper_is_kept():
    image = np.full((64, 64, 3), (200, 100, 100), np.uint8)
    image[20, 20] = (100, 151, 100)
    assert np.argwhere(detect(image).mask).tolist() == [[1, 1]]


def test_a_box_that_falls_exactly_on_cells_is_seen():
    image = paper("white")
    image[32:48, 32:48] = 0
    assert detect(image).mask[2, 2]


def test_a_dropped_cell_holds_the_mean_of_its_part_of_the_page():
    image = paper("gradient")
    image[100, 100] = 255
    found = detect(image)
    assert found.background[6, 6].tolist() == [0, 0, 0]
    for row, column in [(0, 0), (13, 7), (31, 3), (4, 25), (31, 25)]:
        mean = image[16 * row : 16 * row + 16, 16 * column : 16 * column + 16].mean(axis=(0, 1))
        assert np.abs(found.background[row, column] - mean).max() <= 0.5


def test_no_ink_is_lost_at_any_size_or_noise():
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = (*np.exp(rng.uniform(0, 5.8, 2)).astype(int), 3)
        image = rng.uniform(0, 255, 3) + rng.normal(0, rng.uniform(0, 12), shape)
        image += (rng.random(shape) < 0.001) * rng.normal(0, 40, shape)
        rendered, cell = pad_to_tiles(image.clip(0, 255).astype(np.uint8)), int(rng.choice([16, 32]))
        assert worst_dropped_error(rendered, detect_foreground(rendered, cell), cell) <= 32


@pytest.mark.parametrize(
    ("name", "most"),
    [("slides-dark-nord", 0.15), ("scan-handwritten-notes", 0.65), ("scan-yellowed-lexicon-1882", 0.65)],
)
def test_real_dark_slides_and_scans_are_sparse_and_whole(test_data, name, most):
    shares = []
    for page in pymupdf.open(test_data / "corpus" / f"{name}.pdf"):
        rendered = render_page(page)
        found = detect_foreground(rendered, 16)
        assert worst_dropped_error(rendered, found) <= 32
        shares.append(found.mask.mean())
    assert 0.02 < np.mean(shares) <= most
