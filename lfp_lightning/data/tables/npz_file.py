"""Reading a user's NPZ file, with errors that name the array and the row."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.tables.source import Table, require_fits


def read_npz(
    path: Path,
    *,
    target: Sequence[str | int] | None,
    features: Sequence[str | int] | None,
    labels: bool,
    max_gb: float,
) -> Table:
    """The named arrays; by default ``x`` and ``y`` (or ``x_train``, ``y_train``), and any ``x_test`` and ``y_test``."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            inputs, targets = _choose(path, names, features, "x"), _choose(path, names, target, "y")
            held_out = [] if features or target else [n for role in "xy" for n in names if n.lower() == f"{role}_test"]
            wanted = [*inputs, *targets, *held_out]
            require_fits(path, sum(_size(path, archive, name) for name in wanted), max_gb)
            arrays = {name: npy.read_array(archive.open(f"{name}.npy")) for name in wanted}
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise UsageError(f"{path} is damaged or no NPZ file ({error}). Write it with numpy.savez.") from error

    x, y = _pair(path, arrays, inputs, targets, labels)
    if not held_out:
        return Table(x, y, _column_names(inputs, x), _column_names(targets, y))
    if len(held_out) != 2:
        raise UsageError(f"{path} has {held_out[0]} without its partner. Save both x_test and y_test, or neither.")
    x_test, y_test = _pair(path, arrays, held_out[:1], held_out[1:], labels)
    if (x.shape[1:], y.shape[1:]) != (x_test.shape[1:], y_test.shape[1:]):
        raise UsageError(
            f"{path} has training arrays of shapes {x.shape} and {y.shape}, and test arrays of shapes {x_test.shape} "
            f"and {y_test.shape}. They may differ only in their number of rows."
        )
    x, y = np.concatenate([x, x_test]), np.concatenate([y, y_test])
    return Table(x, y, _column_names(inputs, x), _column_names(targets, y), test_rows=len(x_test))


def _choose(path: Path, names: list[str], wanted: Sequence[str | int] | None, role: str) -> list[str]:
    chosen = (
        [str(name) for name in wanted] if wanted else [n for n in names if n.lower() in (role, f"{role}_train")][:1]
    )
    if not chosen or not set(chosen) <= set(names):
        raise UsageError(
            f"{path} has no array {next((name for name in chosen if name not in names), role)!r}. It holds "
            f"{', '.join(map(repr, names)) or 'none'}. Name the inputs in features and the targets in target."
        )
    return chosen


def _size(path: Path, archive: zipfile.ZipFile, name: str) -> int:
    """The number of values in an array, from its header alone."""
    with archive.open(f"{name}.npy") as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject or not shape or not math.prod(shape):
        raise UsageError(
            f"{path}: the array {name!r} has shape {shape} and type {dtype}. Save one row of numbers a point."
        )
    return math.prod(shape)


def _pair(
    path: Path, arrays: dict[str, np.ndarray], inputs: list[str], targets: list[str], labels: bool
) -> tuple[np.ndarray, np.ndarray]:
    rows = {name: len(arrays[name]) for name in (*inputs, *targets)}
    if len(set(rows.values())) > 1:
        raise UsageError(f"{path}: the arrays must have one row per point, and their numbers of rows are {rows}.")
    xs = [_numbers(path, name, arrays[name]) for name in inputs]
    ys = [arrays[n] if labels and arrays[n].dtype.kind == "U" else _numbers(path, n, arrays[n]) for n in targets]
    # A single array of inputs keeps its shape, so that images stay images.
    return xs[0] if len(xs) == 1 and xs[0].ndim > 1 else _side_by_side(xs), _side_by_side(ys)


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def _numbers(path: Path, name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"{path}: the array {name!r} holds {array.dtype}, not real numbers. For targets that are class labels, "
            "pass task='classification'."
        )
    wrong = ~np.isfinite(array).reshape(len(array), -1).all(1)
    if wrong.any():
        raise UsageError(
            f"{path}: the array {name!r} has a missing or infinite value at row {wrong.argmax()}, counting from 0 "
            f"({wrong.sum()} of its {len(array)} rows have one). Fill in or delete those rows."
        )
    return array.astype(float)


def _column_names(arrays: list[str], values: np.ndarray) -> list[str]:
    columns = math.prod(values.shape[1:])
    return arrays if columns == len(arrays) else [f"{'+'.join(arrays)}[{index}]" for index in range(columns)]
