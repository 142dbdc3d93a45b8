"""Boolean inputs and truth tables.

Input number r of n variables has variable i equal to bit i of r. A truth table is the integer whose bit r is the
function's value on input r, so with two variables x₁ is 0b1010, x₁∧x₂ is 0b1000 and x₁⊕x₂ is 0b0110.
"""

import numpy as np
from numpy.typing import ArrayLike

from lfp_lightning.core.errors import UsageError

_LARGEST_CUBE = 24


def all_inputs(n_variables: int) -> np.ndarray:
    """Every input, as booleans of shape ``(2ⁿ, n)``."""
    if not 1 <= n_variables <= _LARGEST_CUBE:
        raise UsageError(f"All inputs can be listed for 1 to {_LARGEST_CUBE} variables, not {n_variables}.")
    numbers = np.arange(2**n_variables)
    return np.stack([numbers >> variable & 1 == 1 for variable in range(n_variables)], axis=1)


def truth_table(values: ArrayLike) -> int:
    """The truth table of a function, from its values on :func:`all_inputs`.

    Example:
        >>> x = all_inputs(2)
        >>> bin(truth_table(x[:, 0] ^ x[:, 1]))
        '0b110'
    """
    return int.from_bytes(np.packbits(as_bits(values, "values"), bitorder="little").tobytes(), "little")


def as_bits(values: ArrayLike, name: str) -> np.ndarray:
    """Booleans from booleans, from 0 and 1, or from −1 and 1."""
    array = np.asarray(values)
    if array.dtype != bool and not any(((array == 1) | (array == false)).all() for false in (0, -1)):
        raise UsageError(f"{name} must hold booleans, or 0 and 1, or −1 and 1. Threshold other values first.")
    return array > 0


def as_sample(x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Inputs ``(s, n)`` and labels ``(s,)`` that some function fits."""
    inputs, labels = as_bits(x, "x"), as_bits(y, "y").ravel()
    if inputs.ndim != 2 or len(inputs) != len(labels):
        raise UsageError(f"x must have shape (s, n) and y shape (s,), and they have {inputs.shape} and {np.shape(y)}.")
    first_rows: dict[bytes, int] = {}
    for row, bits in enumerate(np.packbits(inputs, axis=1)):
        first = first_rows.setdefault(bits.tobytes(), row)
        if labels[first] != labels[row]:
            raise UsageError(f"Rows {first} and {row} of x are equal and their labels differ, so nothing fits both.")
    return inputs, labels


def pack(bits: np.ndarray) -> np.ndarray:
    """Booleans ``(..., s)`` as 64-bit words ``(..., ⌈s/64⌉)``, padded with zeros."""
    padded = np.zeros((*bits.shape[:-1], max(1, -(-bits.shape[-1] // 64)) * 64), dtype=bool)
    padded[..., : bits.shape[-1]] = bits
    return np.packbits(padded, axis=-1, bitorder="little").view("<u8")
