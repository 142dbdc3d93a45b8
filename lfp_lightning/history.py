"""Columns of numbers from a history in which any key may be missing from any reading."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lfp_lightning.record import R, Record

Getter = Callable[[R], Any]  # such as `lambda r: r["gap"]`: mypy checks that key, and could not check a bare string


@dataclass(frozen=True)
class Column:
    """One quantity at each step where it was read. Only the entries that get used are converted to arrays."""

    steps: np.ndarray
    entries: list[Any]

    def __len__(self) -> int:
        return len(self.steps)

    @cached_property
    def values(self) -> np.ndarray:
        """All entries, one row each."""
        return as_array(torch.stack(self.entries) if self and all(map(torch.is_tensor, self.entries)) else self.entries)

    def at(self, step: float = math.inf) -> np.ndarray:
        """The latest entry up to ``step``, or an empty array."""
        count = int(np.searchsorted(self.steps, step, side="right"))
        return as_array(self.entries[count - 1] if count else [])


def column(record: Record[R], get: Getter[R]) -> Column:
    """The numbers that ``get`` finds in the readings, where they have the shape that they have in the last."""
    found = []
    for reading in record.history:
        with suppress(LookupError):
            if (shape := shape_of(entry := get(reading))) is not None:
                found.append((reading["step"], entry, shape))
    found = [(step, entry, shape) for step, entry, shape in found if shape == found[-1][2] and 0 not in shape]
    return Column(np.array([step for step, _, _ in found], dtype=np.int64), [entry for _, entry, _ in found])


def as_array(values: Any) -> np.ndarray:
    """The values as a float64 array, with the magnitudes of complex ones."""
    tensor = torch.as_tensor(values if torch.is_tensor(values) else np.array(values)).detach().cpu()
    return (tensor.abs() if tensor.is_complex() else tensor).double().numpy()


def shape_of(value: Any) -> tuple[int, ...] | None:
    """The shape of a number, a tensor or a list of like ones, and None for anything else."""
    if torch.is_tensor(value):
        return tuple(value.shape)
    if isinstance(value, int | float):
        return ()
    if isinstance(value, list | tuple) and len(inner := {shape_of(item) for item in value}) == 1:
        shape = inner.pop()
        return None if shape is None else (len(value), *shape)
    return None


def peak_labels(record: Record, count: int) -> list[str]:
    """The names of the target's peaks."""
    labels = record.context.get("labels") or ()
    return list(labels) if len(labels) == count else [f"no. {index + 1}" for index in range(count)]


def peak_key(quantity: str, label: str) -> str:
    """The key of a quantity at one peak, in characters that every logger accepts.

    >>> peak_key("error", "degree 3"), peak_key("error", "(0.5, -2)")
    ('error_degree_3', 'error_0.5_-2')
    """
    return "_".join([quantity, *re.findall(r"[\w.-]+", label)])


def wants_log_scale(values: np.ndarray) -> bool:
    """Whether the values are all positive and span more than two decades."""
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() > 100 * finite.min())
