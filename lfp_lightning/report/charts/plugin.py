"""Charts for whatever a plugin returns, chosen by the shape of each value."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from lfp_lightning.record import Reading, Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Frames, Heatmap, Series
from lfp_lightning.report.charts import parts
from lfp_lightning.report.readings import as_array, having, shapes, stack, steps_of, wants_log_scale


def charts(record: Record) -> Iterator[Chart]:
    for key, shape in shapes(record).items():
        readings = having(record, key)
        last = readings[-1][key]
        label = f"|{key}|" if torch.is_tensor(last) and last.is_complex() else key
        if math.prod(shape) == 1:
            yield _scalar(record, readings, key, label)
        elif len(shape) != 2 or min(shape) == 1:
            yield _by_index(readings, key, label, {label: parts.frames(readings, key)}, [style.NETWORK])
            yield _over_training(record, readings, key, label)
        elif shape[0] <= len(style.SERIES):
            rows = {f"Row {row}": Frames(reading[key][row] for reading in readings) for row in range(shape[0])}
            yield _by_index(readings, key, label, rows, style.SERIES)
        else:
            yield _matrix(readings[-1], key, label)


def _value_axis(label: str, values: np.ndarray) -> Axis:
    return Axis(f"{label} (log scale)", log=True) if wants_log_scale(values) else Axis(label)


def _heatmap(label: str, columns: np.ndarray, values: np.ndarray) -> Heatmap:
    label, values = (f"log₁₀ of {label}", np.log10(values)) if wants_log_scale(values) else (label, values)
    return parts.heatmap(label, columns, np.arange(values.shape[1]), values)


def _scalar(record: Record, readings: list[Reading], key: str, label: str) -> Chart:
    values = stack(readings, key).ravel()
    series = [Series(label, steps_of(readings), values, style.NETWORK, compared=label)]
    x, y = parts.step_axis(record), _value_axis(label, values)
    return Chart(f"{key}_over_training", f"{label} over training", "", x, y, series)


def _by_index(readings: list[Reading], key: str, label: str, curves: dict[str, Frames], colors: Sequence[str]) -> Chart:
    last = as_array(readings[-1][key])
    index = np.arange(last.size // len(curves))
    series = [Series(name, index, values, color) for (name, values), color in zip(curves.items(), colors, strict=False)]
    x, y = Axis("Index", whole=True), _value_axis(label, last)
    return Chart(f"{key}_by_index", label, "", x, y, series, frame_steps=steps_of(readings).tolist())


def _over_training(record: Record, readings: list[Reading], key: str, label: str) -> Chart:
    x = parts.step_axis(record)
    readings = parts.thinned(readings, x)
    heatmap = _heatmap(label, steps_of(readings), stack(readings, key).reshape(len(readings), -1))
    return Chart(f"{key}_over_training", f"{label} over training", "", x, Axis("Index", whole=True), heatmap=heatmap)


def _matrix(reading: Reading, key: str, label: str) -> Chart:
    values = as_array(reading[key]).T
    x, y = Axis("Column", whole=True), Axis("Row", whole=True)
    heatmap = _heatmap(label, np.arange(len(values)), values)
    return Chart(f"{key}_by_index", f"{label} at the last reading, step {reading['step']:,}", "", x, y, heatmap=heatmap)
