from collections import Counter

import numpy as np
import pytest
from scipy import stats

from lfp_lightning.simplicity import all_inputs, function_distribution, random_trees, truth_table


def by_python(formula, row):
    code = formula.replace("∧", "and").replace("∨", "or").replace("¬", "not ")
    return eval(code, {f"x{index + 1}": value for index, value in enumerate(row.tolist())})


@pytest.mark.parametrize(("n", "size", "rows"), [(1, 0, 2), (3, 1, 5), (6, 30, 64), (784, 60, 130), (20_000, 3, 3)])
def test_values_agree_with_pythons_own_logic(n, size, rows):
    trees, x = random_trees(n, size, 4), np.random.default_rng(1).random((rows, n)) < 0.5
    assert trees(x).tolist() == [[by_python(trees.formula(index), row) for row in x] for index in range(4)]
    assert np.array_equal(trees(np.where(x, 1.0, -1.0)), trees(x))


def test_shapes_are_uniform_among_the_catalan_many():
    counts = Counter(map(bytes, (random_trees(2, 5, 42_000).postfix < 0).T))
    assert len(counts) == 42
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_functions_follow_the_exact_law():
    counts = np.bincount(random_trees(2, 10, 100_000).truth_tables().astype(int), minlength=16)
    assert stats.chisquare(counts, 100_000 * function_distribution(2, 10)).pvalue > 1e-3


def test_truth_tables_are_the_values_on_all_inputs():
    trees = random_trees(6, 20, 9000)[-20:]
    assert trees.truth_tables().tolist() == [truth_table(values) for values in trees(all_inputs(6))]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random_trees(7, 3).truth_tables(), "up to 6"),
        (lambda: random_trees(3, 3)(np.zeros((2, 4))), r"shape \(s, 3\)"),
        (lambda: random_trees(3, 3)(np.full((2, 3), 0.5)), "Threshold"),
        (lambda: random_trees(0, 3), "positive"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
