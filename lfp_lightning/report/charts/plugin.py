"""Charts for whatever a plugin returns, chosen by the shape of each value."""

from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Frames, Series
from lfp_lightning.report.charts import parts
from lfp_lightning.report.readings import column, having, shapes, stack, steps_of, wants_log_scale


def charts(record: Record) -> Iterator[Chart]:
    for key, shape in shapes(record).items():
        size = int(np.prod(shape))
        if size == 1:
            yield _scalar(record, key)
            continue
        if len(shape) == 2 and min(shape) > 1:
            yield _rows(record, key, shape)
        else:
            yield _profile(record, key, size)
            yield _heatmap(record, key, size)


def _value_axis(key: str, values: np.ndarray) -> Axis:
    return Axis(f"{key} (log scale)", log=True) if wants_log_scale(values) else Axis(key)


def _scalar(record: Record, key: str) -> Chart:
    steps, values = column(record, key)
    series = Series(key, steps, values.ravel(), style.NETWORK, compared=key)
    return Chart(
        f"{key}_over_training", f"{key} over training", "", parts.step_axis(record), _value_axis(key, values), [series]
    )


def _profile(record: Record, key: str, size: int) -> Chart:
    readings = having(record, key)
    return Chart(
        f"{key}_by_index",
        key,
        "",
        Axis("Index", whole=True),
        _value_axis(key, stack(readings[-1:], key)),
        [Series(key, np.arange(size), parts.frames(readings, key), style.NETWORK)],
        frame_steps=steps_of(readings).tolist(),
    )


def _rows(record: Record, key: str, shape: tuple[int, ...]) -> Chart:
    readings = having(record, key)
    shown = parts.evenly(shape[0], len(style.SERIES))
    return Chart(
        f"{key}_by_index",
        key,
        f"{len(shown)} of the {shape[0]} rows are drawn." if len(shown) < shape[0] else "",
        Axis("Column", whole=True),
        _value_axis(key, stack(readings[-1:], key)),
        [
            Series(f"Row {row}", np.arange(shape[1]), Frames(reading[key][row] for reading in readings), color)
            for row, color in zip(shown.tolist(), style.SERIES, strict=False)
        ],
        frame_steps=steps_of(readings).tolist(),
    )


def _heatmap(record: Record, key: str, size: int) -> Chart:
    axis = parts.step_axis(record)
    readings = parts.thinned(having(record, key), axis)
    values = stack(readings, key).reshape(len(readings), size)
    label, values = (f"log₁₀ of {key}", np.log10(values)) if wants_log_scale(values) else (key, values)
    return Chart(
        f"{key}_over_training",
        f"{key} over training",
        "",
        axis,
        Axis("Index", whole=True),
        heatmap=parts.heatmap(label, steps_of(readings), np.arange(size), values),
    )
