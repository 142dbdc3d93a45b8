from collections import Counter
from itertools import product

import numpy as np
import pytest

from lfp_lightning.simplicity import all_inputs, complexities, function_distribution, overfitting_bound, truth_table


def counted_trees(n, largest):
    """For each size, the number of trees that compute each function, by going through all of them."""
    counts = [Counter(truth_table(values) for column in all_inputs(n).T for values in (column, ~column))]
    for _ in range(largest):
        count = Counter()
        for left, right in zip(counts, reversed(counts), strict=True):
            for (f, ways), (g, other_ways) in product(left.items(), right.items()):
                count[f & g] += ways * other_ways
                count[f | g] += ways * other_ways
        counts.append(count)
    return counts


@pytest.mark.parametrize(("n", "size"), [(1, 4), (2, 7), (3, 5), (4, 3)])
def test_law_and_complexity_agree_with_counting(n, size):
    counts, functions = counted_trees(n, size), range(2**2**n)
    total = counts[-1].total()
    np.testing.assert_allclose(function_distribution(n, size), [counts[-1][f] / total for f in functions], atol=1e-13)
    smallest = [next((m for m, count in enumerate(counts) if f in count), size + 1) for f in functions]
    assert complexities(n).clip(max=size + 1).tolist() == smallest


def test_the_lower_bound_holds_with_leaves_and_fails_with_internal_nodes():
    law, complexity = function_distribution(3, 100), complexities(3)
    assert (law >= 24.0 ** -(complexity + 1) / 4).all()
    assert (law < 24.0**-complexity / 4)[complexity == 0].all()


def test_the_overfitting_bound():
    assert overfitting_bound(4, 1, 40, 0.25) == pytest.approx(4 * 32**2 * 0.75**40)
    assert overfitting_bound(784, 10**6, 10, 0.1) == 1
    with pytest.raises(ValueError, match="epsilon"):
        overfitting_bound(4, 1, 40, 0.5)


def test_too_many_variables_are_refused():
    with pytest.raises(ValueError, match="random_trees"):
        function_distribution(5, 3)
