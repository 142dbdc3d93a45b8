import numpy as np
import pytest

from lfp_lightning.simplicity import (
    SearchExhausted,
    all_inputs,
    fit_trees,
    function_distribution,
    random_consistent_function,
    search,
)


def test_the_acceptance_rate_is_the_targets_exact_probability():
    x = all_inputs(2)
    fits = fit_trees(x, x[:, 0] & x[:, 1], size=10, count=2000)
    assert (fits.candidates.truth_tables() == 0b1000).all() and len(fits.candidates) == 2000
    assert fits.acceptance_rate == pytest.approx(function_distribution(2, 10)[0b1000], rel=4 / 2000**0.5)
    assert fits.attempts.min() == 1 and fits.attempts.sum() == fits.total_attempts


def test_one_pixel_of_784_is_learned_and_a_random_function_learns_nothing():
    x = np.random.default_rng(0).random((1200, 784)) < 0.5
    trees = fit_trees(x[:200], x[:200, 400], size=20, count=3).candidates
    assert (trees(x[:200]) == x[:200, 400]).all() and (trees(x[200:]) == x[200:, 400]).mean() > 0.95
    function = random_consistent_function(x[:200], x[:200, 400])
    assert np.array_equal(function(x[:200]), x[:200, 400]) and np.array_equal(function(x[::-1])[::-1], function(x))
    assert (function(x[200:]) == x[200:, 400]).mean() == pytest.approx(0.5, abs=4 * 0.5 / 1000**0.5)


def test_giving_up_reports_the_rate_and_keeps_what_was_found():
    x = all_inputs(2)
    with pytest.raises(SearchExhausted, match=r"after 3,000 attempts .* acceptance rate of 0\.0") as raised:
        fit_trees(x, x[:, 0], size=10, count=3000, max_attempts=3000)
    found = raised.value.found
    assert found.total_attempts == 3000 and found.acceptance_rate == len(found.candidates) / 3000 > 0


def test_a_hopeless_search_shows_progress_and_bounds_its_rate(monkeypatch, capsys):
    monkeypatch.setattr(search, "_QUIET_SECONDS", 0)
    x = all_inputs(6)
    with pytest.raises(SearchExhausted, match=r"below 0\.003"):
        fit_trees(x, x.sum(1) % 2, size=10, max_attempts=1000)
    assert "fits" in capsys.readouterr().err


def test_contradictory_labels_are_refused_at_once():
    with pytest.raises(ValueError, match="Rows 0 and 2"):
        fit_trees([[0, 1], [1, 1], [0, 1]], [0, 0, 1], size=3)
