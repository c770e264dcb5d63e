import numpy as np
import pytest
from scipy import stats

from maple_train.evaluation.intervals import bootstrap, holm, sign_flip_p, wilson


@pytest.mark.parametrize(("correct", "total"), [(0, 20), (1, 29), (81, 263), (26, 26), (1, 1)])
def test_wilson_bounds_are_1_96_of_their_own_standard_errors_away(correct, total):
    estimate = wilson(correct, total)
    assert estimate.low <= estimate.value == correct / total <= estimate.high != estimate.low
    for bound in (estimate.low, estimate.high):
        error = np.sqrt(bound * (1 - bound) / total)
        assert abs(bound - estimate.value) == pytest.approx(1.96 * error, rel=1e-4)


def test_the_bootstrap_of_a_mean_matches_the_normal_interval():
    values = np.random.default_rng(1).normal(3, 2, 500)
    margin = 1.96 * values.std() / np.sqrt(500)
    estimate = bootstrap(values, np.ones(500))
    assert (estimate.low, estimate.high) == pytest.approx(
        values.mean() + np.array([-margin, margin]), abs=0.01
    )


def test_bits_per_byte_is_a_ratio_of_sums_not_a_mean_of_ratios():
    assert bootstrap([10, 10], [1, 9]).value == 2


def test_bits_and_bytes_are_resampled_together():
    sizes = np.arange(1, 40)
    estimate = bootstrap(1.5 * sizes, sizes)
    assert (estimate.low, estimate.high) == pytest.approx((1.5, 1.5))


def test_one_item_has_no_interval():
    assert bootstrap([3], [2]).low is None


def test_intervals_cover_the_truth_about_95_times_in_100():
    rng = np.random.default_rng(2)
    estimates = [bootstrap(rng.normal(0.3, 1, 50), np.ones(50)) for _ in range(200)]
    assert 0.89 <= np.mean([each.low <= 0.3 <= each.high for each in estimates]) <= 0.98


@pytest.mark.parametrize(("wins", "losses", "tolerance"), [(4, 0, 0), (10, 2, 0), (3, 3, 0), (40, 25, 0.01)])
def test_the_permutation_test_is_mcnemars_on_marks(wins, losses, tolerance):
    p = sign_flip_p([1] * wins + [-1] * losses + [0] * 100)
    assert p == pytest.approx(stats.binomtest(wins, wins + losses).pvalue, abs=tolerance + 1e-12)


def test_an_overwhelming_difference_is_not_held_at_the_sampling_floor():
    assert 2 * 0.5**60 <= sign_flip_p(np.ones(60)) < 1e-9


def test_equal_models_have_p_of_one():
    assert sign_flip_p(np.zeros(30)) == 1


def test_holm_on_a_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.9, 0.6]) == [1, 1]
