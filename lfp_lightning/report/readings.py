"""Columns of numbers from a history in which any key may be missing from any reading."""

import re
from typing import Any

import numpy as np
import torch

from lfp_lightning.record import Reading, Record

GAP_LIMIT = 0.05  # beyond this gap a network counts as having left its prediction
_POSITION_KEYS = ("step", "epoch")


def as_array(values: Any) -> np.ndarray:
    """Float64 values; complex ones give their magnitude."""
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


def shapes(record: Record) -> dict[str, tuple[int, ...]]:
    """The latest shape of each numeric key."""
    latest = {key: value for reading in record.history for key, value in reading.items() if value is not None}
    found = {key: shape_of(value) for key, value in latest.items() if key not in _POSITION_KEYS}
    return {key: shape for key, shape in found.items() if shape is not None and 0 not in shape}


def having(record: Record, *keys: str) -> list[Reading]:
    """The readings that hold numbers under all the keys, in the shapes that the last of them has."""
    readings = record.history
    for key in keys:
        shaped = [(reading, shape) for reading in readings if (shape := shape_of(reading.get(key))) is not None]
        readings = [reading for reading, shape in shaped if shape == shaped[-1][1] and 0 not in shape]
    return readings


def steps_of(readings: list[Reading]) -> np.ndarray:
    return np.array([reading["step"] for reading in readings], dtype=np.int64)


def stack(readings: list[Reading], key: str) -> np.ndarray:
    """One row per reading."""
    values = [reading[key] for reading in readings]
    return as_array(torch.stack(values) if values and all(map(torch.is_tensor, values)) else values)


def column(record: Record, key: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which a key was read, and its values there."""
    readings = having(record, key)
    return steps_of(readings), stack(readings, key)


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


def learned_threshold(record: Record) -> float:
    """The relative error at which a frequency counts as learned."""
    return record.context.get("threshold", 0.1)


def wants_log_scale(values: np.ndarray) -> bool:
    """Whether the values are all positive and span more than two decades."""
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() > 100 * finite.min())


def starts_constant(record: Record) -> bool:
    """Whether only the last layer is dead at step 0, and none afterwards: an output that starts at zero by design."""
    readings = having(record, "layer_growth", "dead_fraction")[:2]
    if not readings or readings[0]["step"] > 0 or readings[0]["dead_fraction"] < 1:
        return False
    revived = len(readings) == 1 or readings[1]["dead_fraction"] < 1
    return revived and bool(np.isfinite(as_array(readings[0]["layer_growth"])[:-1]).all())
