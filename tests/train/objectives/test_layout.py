import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maple_core.errors import UsageError
from maple_train.data.pages import cut_segment, split_page, tile_of_cells
from tests.train import tiny


def packed(page, limit=10_000, cell=16, **options):
    objective = tiny.make_objective(page.latents.shape[1], cell, **options)
    spans = split_page(0, np.bincount(tile_of_cells(page, cell)), objective.count_tokens, limit)
    return spans, objective.lay_out(
        [cut_segment(page, cell, s, np.random.default_rng(s.start)) for s in spans]
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(1, 380),
    st.sampled_from(["masked", "next", "literal"]),
    st.floats(0.01, 0.99),
    st.integers(110, 500),
    st.sampled_from([16, 32]),
)
def test_a_long_page_is_split_into_whole_tiles_that_keep_their_places(cells, kind, ratio, limit, cell):
    page = tiny.make_page(cells, 2, cells, (2, 3), cell)
    spans, batch = packed(page, limit, cell, kind=kind, mask_ratio=ratio)

    assert batch.sequences.lengths == [span.tokens for span in spans]
    assert max(batch.sequences.lengths) <= limit
    fed = batch.tokens.rank[batch.tokens.rank >= 0].tolist()
    predicted = batch.targets.rank.tolist()
    assert sorted(fed + predicted if kind == "masked" else predicted) == list(range(cells))
    np.testing.assert_array_equal(batch.latents[batch.predicted], page.latents[predicted])
    np.testing.assert_array_equal(batch.latents[batch.fed[batch.tokens.rank >= 0]], page.latents[fed])
    centres = (page.pos_2d[predicted][:, ::-1] + 0.5) * cell / page.size
    np.testing.assert_allclose(batch.targets.xy, centres, rtol=1e-6)


@pytest.mark.parametrize(
    ("cells", "ratio", "hidden"), [(100, 0.7, 70), (2, 0.99, 1), (2, 0.01, 1), (1, 0.7, 1)]
)
def test_masking_leaves_a_cell_of_each_kind_where_it_can(cells, ratio, hidden):
    assert len(packed(tiny.make_page(0, cells=cells), mask_ratio=ratio)[1].predicted) == hidden


def test_the_llm_reads_visible_cells_in_raster_order_and_then_four_buffers_a_tile():
    page = tiny.make_page(0, cells=100)
    tokens = packed(page)[1].tokens
    assert (tokens.rank[:30].diff() > 0).all()
    assert tokens.rank[30:].tolist() == [-1] * 16
    assert tokens.slot[30:].tolist() == [256, 257, 258, 259] * 4
    centres = np.array([(128, 128), (384, 128), (128, 384), (384, 384)]) / page.size
    np.testing.assert_allclose(tokens.xy[30::4], centres, rtol=1e-6)


def test_a_tile_that_cannot_fit_is_an_error_and_is_never_cut():
    with pytest.raises(UsageError, match=r"256 tokens.*batch\.tokens"):
        split_page(0, np.array([[3, 256]]), tiny.make_objective(kind="next").count_tokens, 200)


def test_a_vae_that_decodes_tiles_is_given_all_the_cells_of_the_few_that_are_scored():
    page = tiny.make_page(0, cells=100)
    _, batch = packed(page, pixel_tiles=1, vae=types.SimpleNamespace(per_cell=False))
    (targets,), tile = batch.pixel_targets, tile_of_cells(page, 16)
    assert targets.cells.tolist() == np.flatnonzero(tile == tile[targets.cells[0]]).tolist()
    assert set(targets.cells[targets.scored].tolist()) == set(targets.cells.tolist()) & set(
        batch.predicted.tolist()
    )
