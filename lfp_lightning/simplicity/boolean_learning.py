"""Two ways to fit a Boolean sample at random: construct a tree, or choose a function."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from lfp_lightning.core.errors import UsageError
from lfp_lightning.simplicity.bits import as_bits, as_sample, pack
from lfp_lightning.simplicity.search import Fits, search
from lfp_lightning.simplicity.trees import Seed, Trees, random_trees

_BATCH_NODES = 2**24
_BATCH_TREES = 2**14


def fit_trees(
    x: ArrayLike,
    y: ArrayLike,
    size: int,
    count: int = 1,
    *,
    max_attempts: int = 10**6,
    seed: Seed = 0,
    progress: bool = True,
) -> Fits[Trees]:
    """The naive algorithm: draw random trees of ``size`` internal nodes until ``count`` agree with the whole sample.

    Args:
        x: Inputs of shape ``(s, n)``, for any n: booleans, or 0 and 1, or −1 and 1.
        y: Labels of shape ``(s,)``, likewise.
        size: The internal nodes of each tree.
        count: How many fitting trees to find.
        max_attempts: The cap on trees drawn, at which :class:`SearchExhausted` is raised.
        seed: An integer or a NumPy generator.
        progress: Show a bar once the search has taken a second.

    Returns:
        The trees that fit, and the draws that each took.

    Example:
        >>> x = np.random.default_rng(0).random((200, 20)) < 0.5
        >>> tree = fit_trees(x[:100], x[:100, 3], size=30).candidates
        >>> bool((tree(x[100:]) == x[100:, 3]).mean() > 0.9)
        True
    """
    inputs, labels = as_sample(x, y)
    generator = np.random.default_rng(seed)

    def draw(batch: int) -> tuple[Trees, np.ndarray]:
        trees, indices = random_trees(inputs.shape[1], size, batch, seed=generator), np.arange(batch)
        # One word of the sample already rules out nearly every tree.
        for rows in (slice(64), slice(64, None))[: 1 + (len(inputs) > 64)]:
            fitting = np.flatnonzero((trees.words(inputs[rows]) == pack(labels[rows])).all(1))
            trees, indices = trees[fitting], indices[fitting]
        return trees, indices

    def join(parts: Sequence[Trees], first: int) -> Trees:
        return Trees(inputs.shape[1], np.concatenate([part.postfix for part in parts], axis=1)[:, :first])

    return search(
        draw,
        join,
        count=count,
        max_attempts=max_attempts,
        largest_batch=max(1, min(_BATCH_TREES, _BATCH_NODES // (2 * size + 1))),
        progress=progress,
        remedy="Raise max_attempts, or use fewer samples: a complex target, such as parity, may be out of reach.",
    )


def random_consistent_function(x: ArrayLike, y: ArrayLike, *, seed: Seed = 0) -> Callable[[ArrayLike], np.ndarray]:
    """A function drawn uniformly from all those that fit the sample (Claim 1): a fair coin on every other input.

    Each coin is a keyed hash of its input, so the function needs no table and any number of variables will do.

    Args:
        x: Inputs of shape ``(s, n)``, as in :func:`fit_trees`.
        y: Their labels.
        seed: An integer or a generator.

    Returns:
        A function from inputs of shape ``(m, n)`` to m booleans.

    Example:
        >>> function = random_consistent_function([[0, 1], [1, 1]], [1, 0])
        >>> function([[1, 1], [0, 1]]).tolist()
        [False, True]
    """
    inputs, labels = as_sample(x, y)
    known = {row.tobytes(): label for row, label in zip(inputs, labels, strict=True)}
    key = np.random.default_rng(seed).bytes(16)

    def value(row: bytes) -> bool:
        return known[row] if row in known else hashlib.blake2b(row, key=key, digest_size=1).digest()[0] % 2 == 1

    def function(queries: ArrayLike) -> np.ndarray:
        rows = as_bits(queries, "x")
        if rows.shape[1:] != inputs.shape[1:]:
            raise UsageError(f"x must have shape (s, {inputs.shape[1]}), and has {rows.shape}.")
        return np.array([value(row.tobytes()) for row in rows], dtype=bool)

    return function
