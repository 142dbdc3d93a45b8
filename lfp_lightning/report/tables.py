"""A history as a table."""

from typing import TYPE_CHECKING, Any

from lfp_lightning.record import Reading, Record
from lfp_lightning.report.readings import as_array, peak_key, peak_labels, shape_of

if TYPE_CHECKING:
    from pandas import DataFrame

_SPREAD_UP_TO = 32  # entries of a vector that each get a column
_PER_PEAK = {("spectrum", "error"): "error", ("lfp", "frequency_gap"): "gap"}  # named like the logged scalars
# Curves for the charts, and what is the same in every reading.
_NOT_TABULATED = {
    "spectrum": {"frequencies", "target", "output", "grid_output", "grid_error", "fit"},
    "lfp": {"frequencies", "grid_output", "grid_prediction", "fit", "fit_prediction"},
}


def table(record: Record) -> "DataFrame":
    """One row per reading. A vector of up to 32 entries gets a column for each; larger arrays stay in the history.

    >>> table(Record("mine", history=[{"step": 0, "epoch": 0, "norm": 1.5, "sizes": [3.0, 4.0]}]))
       step  epoch  norm  sizes_0  sizes_1
    0     0      0   1.5      3.0      4.0
    """
    import pandas as pd

    rows = [_row(record, reading) for reading in record.history]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["step", "epoch"])


def _row(record: Record, reading: Reading) -> dict[str, Any]:
    row = {"step": reading["step"], "epoch": reading.get("epoch")}
    for key, value in reading.items():
        if key in _NOT_TABULATED.get(record.kind, ()):
            continue
        shape = shape_of(value)
        if isinstance(value, str | int | float):
            row[key] = value
        elif shape == ():
            row[key] = value.item()
        elif shape is not None and len(shape) == 1 and shape[0] <= _SPREAD_UP_TO:
            row |= zip(_columns(record, key, shape[0]), as_array(value).tolist(), strict=True)
    return row


def _columns(record: Record, key: str, count: int) -> list[str]:
    if quantity := _PER_PEAK.get((record.kind, key)):
        return [peak_key(quantity, label) for label in peak_labels(record, count)]
    first = 1 if record.kind == "lyapunov" else 0  # Exponents and layers are counted from one.
    return [f"{key}_{first + index}" for index in range(count)]
