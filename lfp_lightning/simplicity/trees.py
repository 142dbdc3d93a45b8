"""Uniformly random AND/OR trees, drawn and evaluated thousands at a time, on 64 inputs per machine word."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from lfp_lightning.core.errors import UsageError
from lfp_lightning.simplicity.bits import all_inputs, as_bits, pack

Seed = int | np.random.Generator

_AND = -1  # OR is the token below it
# Words evaluated together, so that their stacks stay in the processor's cache.
_CHUNK_WORDS = 2**13


@dataclass(frozen=True)
class Trees:
    """Trees with m internal nodes over n variables.

    Attributes:
        n_variables: n.
        postfix: Shape ``(2m + 1, count)``. Entry 2i is variable i, 2i + 1 its negation, −1 is AND and −2 is OR.
    """

    n_variables: int
    postfix: np.ndarray

    def __len__(self) -> int:
        return self.postfix.shape[1]

    def __getitem__(self, index: int | slice | np.ndarray) -> "Trees":
        return Trees(self.n_variables, self.postfix[:, index].reshape(len(self.postfix), -1))

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """Each tree's value on the inputs ``(s, n)``, as booleans of shape ``(count, s)``."""
        inputs = as_bits(x, "x")
        return np.unpackbits(self.words(inputs).view(np.uint8), axis=1, count=len(inputs), bitorder="little").view(bool)

    def truth_tables(self) -> np.ndarray:
        """Each tree's truth table as one unsigned 64-bit integer, for up to six variables."""
        if self.n_variables > 6:
            raise UsageError("A truth table fills one integer for up to 6 variables. Call the trees on inputs instead.")
        return self.words(all_inputs(self.n_variables))[:, 0]

    def formula(self, index: int = 0) -> str:
        """One tree as text, with the variables counted from 1."""
        stack: list[str] = []
        for token in self.postfix[:, index].tolist():
            if token >= 0:
                stack.append(f"{'¬' * (token % 2)}x{token // 2 + 1}")
            else:
                stack[-2:] = [f"({stack[-2]} {'∧' if token == _AND else '∨'} {stack[-1]})"]
        return stack[0]

    def words(self, inputs: np.ndarray) -> np.ndarray:
        """The values on boolean inputs ``(s, n)``, packed into shape ``(count, ⌈s/64⌉)``."""
        if inputs.ndim != 2 or inputs.shape[1] != self.n_variables:
            raise UsageError(f"x must have shape (s, {self.n_variables}), and has {inputs.shape}.")
        variables, ones = pack(inputs.T), pack(np.ones((1, len(inputs)), dtype=bool))
        literals = np.stack([variables, variables ^ ones], axis=1).reshape(-1, ones.size)
        # Indexed by token. A gate's entry is the third vote in a majority: true makes an OR, and false an AND.
        table = np.concatenate([literals, ones, np.zeros_like(ones)])
        words = np.empty((len(self), ones.size), dtype=ones.dtype)
        chunk = max(_CHUNK_WORDS // ones.size, 64)
        for first in range(0, len(self), chunk):
            values = _evaluate(self.postfix[:, first : first + chunk], table if ones.size > 1 else table[:, 0])
            words[first : first + chunk] = values.reshape(-1, ones.size)
        return words


def random_trees(n_variables: int, size: int, count: int = 1, *, seed: Seed = 0) -> Trees:
    """Trees with ``size`` internal nodes: uniform over the Catalan-many shapes, the gates, and the 2n literals.

    Args:
        n_variables: n.
        size: The internal nodes of each tree.
        count: How many trees to return.
        seed: An integer or a generator.

    Example:
        >>> trees = random_trees(784, size=1000, count=50)
        >>> trees(np.zeros((3, 784))).shape
        (50, 3)
    """
    if n_variables < 1 or size < 0 or count < 0:
        raise UsageError(
            f"n_variables must be positive, size and count not negative: got {n_variables}, {size}, {count}."
        )
    generator = np.random.default_rng(seed)
    dtype = np.int16 if 2 * n_variables < 2**15 else np.int32
    postfix = generator.integers(2 * n_variables, size=(2 * size + 1, count), dtype=dtype)
    # After its first leaf a postfix word is a Dyck path, with leaves going up and gates down. Counting the ways to
    # finish it gives each step's exact chance (Arnold and Sleep, 1980).
    height = np.zeros(count, dtype=np.intp)
    for remaining, tokens in zip(range(2 * size, 0, -1), postfix[1:], strict=True):
        heights = np.arange(height.max(initial=0) + 1)
        down = heights * (remaining + heights + 2) / (2 * remaining * (heights + 1))
        is_gate = (generator.random(count) < down.take(height)).view(np.int8)
        tokens += is_gate * (_AND - (tokens & 1) - tokens)
        height += 1 - 2 * is_gate
    return Trees(n_variables, postfix)


def _evaluate(postfix: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The trees' values, by one stack machine for each, all in step.

    Masks stand in for branches, which could not be predicted.
    """
    count = postfix.shape[1]
    moves = 1 - 2 * (postfix < 0).view(np.int8)  # +1 for a leaf, −1 for a gate
    deepest = max(int(height.max()) for height in accumulate(moves, initial=np.zeros(count, dtype=np.int32)))
    stack = np.zeros(((deepest + 1) * count, *table.shape[1:]), dtype=table.dtype)
    below, free = stack, stack[count:]
    place, top = np.arange(count), table.take(postfix[0], axis=0)
    for tokens, move in zip(postfix[1:], moves[1:], strict=True):
        step = move.astype(np.int64)
        is_gate = (step >> 1).view(np.uint64).reshape(count, *[1] * (table.ndim - 1))
        value, second = table.take(tokens, axis=0), below.take(place, axis=0)
        free[place] = top
        # Where both operands differ from the gate's vote they outvote it; a leaf's value stands.
        top = value ^ ((top ^ value) & (second ^ value) & is_gate)
        place += step * count
    return top
