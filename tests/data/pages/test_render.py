import csv

import numpy as np
import pymupdf
import pytest
from PIL import Image

from maple_data.pages.render import fitted_size, pad_to_tiles, render_page

RED, WHITE = [255, 0, 0], [255, 255, 255]


def marked_page(width=400, height=600):
    """A page with a red square in its top left corner."""
    page = pymupdf.open().new_page(width=width, height=height)
    page.draw_rect((0, 0, 50, 50), color=None, fill=(1, 0, 0))
    return page


def thumbnail(image):
    return np.asarray(Image.fromarray(image).resize((16, 16))).astype(int)


def corners(rendered):
    """Colours clockwise from the top left."""
    return rendered.unpadded[[2, 2, -3, -3], [2, -3, -3, 2]].tolist()


@pytest.mark.parametrize(
    ("points", "size", "padded"),
    [
        ((595.276, 841.89), (905, 1280), (1280, 1024)),
        ((612, 792), (989, 1280), (1280, 1024)),
        ((960, 540), (1365, 768), (768, 1536)),
        ((3, 3), (1024, 1024), (1024, 1024)),
        ((14400, 1), (5120, 1), (256, 5120)),
    ],
)
def test_a_page_fills_the_grid_that_shows_it_largest(points, size, padded):
    rendered = render_page(marked_page(*points))
    assert (rendered.size, rendered.pixels.shape) == (size, (*padded, 3))


def test_any_page_size_stays_within_the_tile_budget():
    rng = np.random.default_rng(0)
    for width, height in np.exp(rng.uniform(0, 9.5, (60, 2))):
        budget = int(rng.integers(1, 7))
        page = pymupdf.open().new_page(width=width, height=height)
        rendered = render_page(page, budget)
        assert rendered.size == fitted_size(page.rect.width, page.rect.height, budget)
        assert rendered.pixels.size <= budget * 256 * 256 * 3
        assert max(rendered.size) % 256 == 0 or min(rendered.size) % 256 == 0


@pytest.mark.parametrize("arguments", [(0, 10, 20), (10, float("nan"), 20), (10, 10, 0)])
def test_an_impossible_size_is_refused(arguments):
    with pytest.raises(ValueError, match=r"no area|at least 1"):
        fitted_size(*arguments)


@pytest.mark.parametrize("turns", range(4))
def test_a_rotated_page_is_turned_as_a_viewer_turns_it(turns):
    page = marked_page()
    page.set_rotation(90 * turns)
    rendered = render_page(page)
    assert corners(rendered) == [RED if corner == turns else WHITE for corner in range(4)]
    assert np.array_equal(render_page(page.get_displaylist()).pixels, rendered.pixels)


def test_only_the_crop_box_is_shown():
    page = marked_page()
    page.set_cropbox(pymupdf.Rect(25, 25, 125, 75))
    rendered = render_page(page)
    assert rendered.size == (1536, 768)
    assert (rendered.unpadded == RED).all(axis=2).mean() == pytest.approx(1 / 8, abs=0.002)


def test_a_dark_page_is_padded_dark_with_no_bright_seam():
    page = pymupdf.open().new_page(width=595.276, height=841.89)
    page.draw_rect(page.rect, color=None, fill=(0.2, 0.2, 0.4))
    assert np.abs(render_page(page).pixels - np.array([51, 51, 102])).max() == 0


def test_padding_is_the_paper_and_not_a_border():
    image = np.zeros((300, 300, 3), np.uint8)
    image[20:-20, 20:-20] = np.random.default_rng(0).normal((230, 210, 170), 3, (260, 260, 3))
    pixels = pad_to_tiles(image).pixels
    assert np.array_equal(pixels[:300, :300], image)
    assert np.abs(pixels[300:] - np.array([230, 210, 170])).max() <= 2
    assert (pixels[:, 300:] == pixels[-1, -1]).all()


def test_every_format_renders_the_pages_a_viewer_shows(test_data):
    with (test_data / "formats" / "expected.tsv").open() as table:
        expected = list(csv.DictReader(table, delimiter="\t"))
    assert len(expected) == 32
    for row in expected:
        with pymupdf.open(test_data / "formats" / row["file"]) as pdf:
            pdf.authenticate(row["password"])
            assert len(pdf) == int(row["pages"]), row["file"]
            for page in pdf:
                rendered = render_page(page.get_displaylist(), max_tiles=2)
                scale = max(rendered.size) / max(page.rect.width, page.rect.height)
                viewer = np.asarray(page.get_pixmap(matrix=pymupdf.Matrix(scale, scale)).pil_image())
                width, height = rendered.size
                assert np.abs(np.subtract(viewer.shape[:2], (height, width))).max() <= 1, row["file"]
                ours, theirs = (thumbnail(image) for image in (rendered.unpadded, viewer[:height, :width]))
                assert np.abs(ours - theirs).max() < 16, row["file"]


def test_real_crop_boxes_user_units_and_rotations_give_their_sizes(test_data):
    def sizes(name):
        return [render_page(page).size for page in pymupdf.open(test_data / "formats" / name)]

    assert set(sizes("derived-cropped.pdf")) == {(1258, 1024)}
    assert set(sizes("derived-userunit.pdf")) == {(905, 1280)}
    assert sizes("habibi-rotated.pdf") == [(1280, 905), (905, 1280)] * 2
