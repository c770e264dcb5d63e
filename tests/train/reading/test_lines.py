import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maple_train.reading.frames import GAP, cut_frames, page_lines
from maple_train.reading.lines import find_lines


def page(*boxes):
    ink = np.zeros((600, 800), bool)
    for x0, y0, x1, y1 in boxes:
        ink[y0:y1, x0:x1] = True
    return ink


def column(x0, x1, top, lines):
    return [(x0, top + 20 * n, x1, top + 20 * n + 12) for n in range(lines)]


def test_columns_are_read_before_rows_between_a_title_and_a_footer():
    in_order = [(100, 10, 700, 30), *column(40, 380, 60, 9), *column(400, 760, 60, 6), (300, 500, 500, 512)]
    assert find_lines(page(*in_order)).tolist() == [list(box) for box in in_order]


@pytest.mark.parametrize("rule", [(10, 0, 12, 600), (389, 50, 390, 250)], ids=["edge", "gutter"])
def test_an_upright_rule_does_not_join_the_columns(rule):
    in_order = [(100, 10, 700, 30), *column(40, 380, 60, 9), *column(400, 760, 60, 6)]
    assert page_lines(page(rule, *in_order).astype(np.float32)).tolist() == [list(box) for box in in_order]


def test_a_table_of_narrow_columns_is_read_row_by_row():
    cells = column(40, 100, 60, 5) + column(140, 200, 60, 5)
    assert find_lines(page(*cells)).tolist() == [list(box) for box in column(40, 200, 60, 5)]


def test_lines_that_touch_are_separated_and_a_dot_stays_with_its_line():
    joined = page(*column(40, 400, 60, 2), (100, 72, 102, 80), (200, 56, 202, 58))
    (_, first_top, _, cut), (_, _, _, bottom) = find_lines(joined).tolist()
    assert (first_top, bottom) == (56, 92)
    assert 72 <= cut <= 80


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 60))
def test_every_inked_pixel_lies_in_exactly_one_line(seed, count):
    random = np.random.default_rng(seed)
    corners, sizes = random.integers(0, 590, (count, 2)), random.integers(1, (300, 110), (count, 2))
    ink = page(*np.hstack([corners, corners + sizes // random.integers(1, 9) + 1]))
    covered = sum(page(box).astype(int) for box in find_lines(ink))
    assert (covered[ink] == 1).all()


@pytest.mark.parametrize("level", [0.0, 0.05, 1.0])
def test_a_page_of_any_darkness_gives_ordered_frames(level):
    ink = page((0, 0, 5, 1), (790, 599, 800, 600), (40, 60, 400, 72)).astype(np.float32) * level
    frames = cut_frames(ink, page_lines(ink))
    assert frames.real.any()
    assert not frames.real[-GAP:].any()
    assert (np.diff(frames.keys) >= 0).all()
    assert np.isfinite(frames.pixels).all()
