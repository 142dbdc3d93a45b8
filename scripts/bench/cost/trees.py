"""Random AND/OR trees beside a plain recursion on Python integers."""

import random
from bisect import bisect
from itertools import accumulate
from math import comb

import numpy as np
from scipy import stats

from lfp_lightning.simplicity import all_inputs, random_trees, truth_table
from scripts.bench.cost.harness import Comparison, alternate, benchmark

VARIABLES, SIZE, COUNT = 6, 30, 50_000


def by_recursion(count: int) -> list[int]:
    """Truth tables of uniform trees, each drawn and evaluated in one pass, with the split's law tabulated."""
    catalan = [comb(2 * m, m) // (m + 1) for m in range(SIZE + 1)]
    splits = [
        list(accumulate(catalan[i] * catalan[m - 1 - i] / catalan[m] for i in range(m - 1))) for m in range(SIZE + 1)
    ]
    literals = [truth_table(values) for column in all_inputs(VARIABLES).T for values in (column, ~column)]
    uniform, choices = random.Random(0).random, len(literals)

    def tree(size: int) -> int:
        if not size:
            return literals[int(uniform() * choices)]
        left = bisect(splits[size], uniform())
        if uniform() < 0.5:
            return tree(left) & tree(size - 1 - left)
        return tree(left) | tree(size - 1 - left)

    return [tree(SIZE) for _ in range(count)]


def bit_parallel(count: int) -> np.ndarray:
    return random_trees(VARIABLES, SIZE, count).truth_tables()


@benchmark
def random_tree_sampling(device: str) -> Comparison:
    # The two draw different trees, so they are compared by the law of the number of inputs on which a tree is true.
    weights = [
        [table.bit_count() for table in tables] for tables in (bit_parallel(COUNT).tolist(), by_recursion(COUNT))
    ]
    p_value = stats.ks_2samp(*weights).pvalue
    if p_value < 1e-3:
        raise AssertionError(f"The two samplers' functions differ in distribution (p = {p_value:.1g}).")
    ours, peer = alternate(lambda: bit_parallel(COUNT), lambda: by_recursion(COUNT))
    extra = {"trees a second": f"{COUNT / np.median(ours):,.0f}", "same law": f"p = {p_value:.2f}"}
    work = f"Random trees, n = {VARIABLES}, m = {SIZE}"
    return Comparison(work, "recursion on Python integers", ours, peer, faster=5, extra=extra)
