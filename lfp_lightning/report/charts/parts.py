"""Pieces that the charts of several kinds of record share."""

from typing import Any

import numpy as np

from lfp_lightning.record import Reading, Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Frames, Heatmap, Series
from lfp_lightning.report.readings import column, peak_labels, steps_of
from lfp_lightning.report.wording import capitalised, in_words

_HEATMAP_COLUMNS = 120
_HEATMAP_ROWS = 96


def percent_axis(quantity: str) -> Axis:
    """For errors and gaps, which fall over several decades."""
    return Axis(f"{quantity} (%, log scale)", log=True, lowest=1e-4)


def step_axis(record: Record) -> StepAxis:
    """With epochs too, where the readings come at the ends of epochs of one length."""
    counted = [(reading["step"], reading["epoch"]) for reading in record.history if reading["step"]]
    lengths = {step / epoch if epoch else 0 for step, epoch in counted}
    length = lengths.pop() if len(lengths) == 1 < len(counted) else 0
    return StepAxis.over(steps_of(record.history), int(length) if length > 1 and length % 1 == 0 else None)


def percent_curve(record: Record, key: str, label: str, color: str, compared: str | None = None) -> Series:
    """A fraction over training, in percent."""
    steps, values = column(record, key)
    return Series(label, steps, 100 * values, color, compared=compared or label)


def peak_curves(record: Record, key: str, quantity: str) -> list[Series]:
    """A relative quantity at the target's peaks over training, in percent: as many peaks as there are colours."""
    steps, values = column(record, key)
    if not len(steps):
        return []
    names = [in_words(label) for label in peak_labels(record, values.shape[1])]
    return [
        Series(capitalised(names[peak]), steps, 100 * values[:, peak], color, compared=f"{quantity} at {names[peak]}")
        for peak, color in zip(evenly(len(names), len(style.SERIES)), style.SERIES, strict=False)
    ]


def evenly(count: int, limit: int) -> np.ndarray:
    """At most ``limit`` of the indices below ``count``, with both ends."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)


def frames(readings: list[Reading], key: str) -> Frames:
    return Frames(reading[key] for reading in readings)


def thinned(readings: list[Reading], axis: StepAxis) -> list[Reading]:
    """As many readings as a heatmap has columns."""
    return [readings[index] for index in axis.spread(steps_of(readings), _HEATMAP_COLUMNS)]


def heatmap(
    label: str, columns: np.ndarray, rows: np.ndarray, values: np.ndarray, limits: tuple[float, float] | None = None
) -> Heatmap:
    """A heatmap of ``values``, shaped (columns, rows), with no more cells than a picture resolves."""
    across, up = evenly(len(columns), _HEATMAP_COLUMNS), evenly(len(rows), _HEATMAP_ROWS)
    return Heatmap(label, columns[across], rows[up], values[np.ix_(across, up)].T, limits)


def frequency_axis(record: Record, **options: Any) -> Axis:
    label = capitalised(record.context.get("axis_label", "frequency"))
    return Axis(label, whole=record.context.get("basis") == "walsh", **options)
