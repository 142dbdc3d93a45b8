"""Pieces that the charts of several kinds of record share."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lfp_lightning.record import Reading, Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Chart, Frames, Heatmap, Level, Series, Stroke
from lfp_lightning.report.readings import as_array, column, having, in_words, peak_labels, stack, steps_of

_HEATMAP_COLUMNS = 120
_HEATMAP_ROWS = 96
_FEWEST_BANDS = 12
_WIDE_RANGE = 30  # the ratio of amplitudes beyond which a linear axis hides the small ones
_NETWORK: tuple[str, str, Stroke] = ("Network", style.NETWORK, "wide")


def percent_axis(quantity: str) -> Axis:
    """For errors and gaps, which fall over several decades."""
    return Axis(f"{quantity} (%, log scale)", log=True, lowest=1e-4)


def step_axis(record: Record) -> StepAxis:
    """With epochs too, where the readings come at the ends of epochs of one length."""
    counted = [(reading["step"], reading["epoch"]) for reading in record.history if reading["step"]]
    lengths = {step / epoch if epoch else 0 for step, epoch in counted}
    length = lengths.pop() if len(lengths) == 1 < len(counted) else 0
    return StepAxis.over(steps_of(record.history), int(length) if length > 1 and length % 1 == 0 else None)


def curve(record: Record, key: str, label: str, color: str, scale: float = 1.0) -> Series:
    """A scalar over training."""
    steps, values = column(record, key)
    return Series(label, steps, scale * values, color, compared=True)


def peak_curves(record: Record, key: str) -> list[Series]:
    """A relative quantity at the target's peaks over training, in percent: as many peaks as there are colours."""
    steps, values = column(record, key)
    if not len(steps):
        return []
    labels = peak_labels(record, values.shape[1])
    return [
        Series(capitalised(in_words(labels[peak])), steps, 100 * values[:, peak], color, compared=True)
        for peak, color in zip(evenly(len(labels), len(style.SERIES)), style.SERIES, strict=False)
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
    label: str, steps: np.ndarray, rows: np.ndarray, values: np.ndarray, limits: tuple[float, float] | None = None
) -> Heatmap:
    """A heatmap of ``values``, shaped (steps, rows), with no more rows than a picture resolves."""
    kept = evenly(len(rows), _HEATMAP_ROWS)
    return Heatmap(label, steps, rows[kept], values[:, kept].T, limits)


def frequency_axis(record: Record, **options: Any) -> Axis:
    label = capitalised(record.context.get("axis_label", "frequency"))
    return Axis(label, whole=record.context.get("basis") == "walsh", **options)


def spectra_chart(record: Record, title: str, caption: str, prediction: str | None = None) -> Iterator[Chart]:
    """The amplitudes of the target, the network and, under the label ``prediction``, its prediction."""
    moving = _moving_keys("grid_output", "grid_prediction", prediction)
    readings = having(record, *moving)
    if not readings or record.context.get("grid") is None:
        return
    grid, target, floor = (record.context.get(key) for key in ("grid", "grid_target", "noise_floor"))
    series = _against_target(readings, grid, target, moving, dots=False)
    levels = []
    if floor is not None:
        caption += " Near the noise floor, a wave cannot be told from the chance of the sample."
        floor = as_array(floor)
        if floor.ndim:
            series.append(Series("Noise floor", grid, floor, style.REFERENCE, "dashed"))
        else:
            levels.append(Level("Noise floor", float(floor), style.REFERENCE))
    output = as_array(readings[-1]["grid_output"])
    reference = output if target is None else as_array(target)
    y = _amplitude_axis(reference, floor)
    whole = y.log or record.context.get("basis") == "walsh"
    x = frequency_axis(record, limits=None if whole else _signal_range(record, np.fmax(output, reference), floor))
    yield Chart("spectra", title, caption, x, y, series, levels, frame_steps=steps_of(readings).tolist())


def fit_chart(record: Record, key: str, title: str, caption: str, prediction: str | None = None) -> Iterator[Chart]:
    """The target, the network and, under the label ``prediction``, its prediction, at the probe's points."""
    moving = _moving_keys("fit", "fit_prediction", prediction)
    readings, context = having(record, *moving), record.context
    if readings and context.get("fit_x") is not None:
        yield Chart(
            key,
            title,
            caption,
            Axis(capitalised(context.get("fit_x_label", "input"))),
            Axis(capitalised(context.get("fit_y_label", "output"))),
            _against_target(readings, context["fit_x"], context.get("fit_target"), moving, not is_curve(record)),
            frame_steps=steps_of(readings).tolist(),
        )


def is_curve(record: Record) -> bool:
    """Whether the inputs lie on a line, so that joining the points means something."""
    return bool(record.context.get("fit_is_curve"))


def capitalised(label: str) -> str:
    return label if len(label) == 1 else label[:1].upper() + label[1:]  # A lone letter is a symbol.


def _moving_keys(network_key: str, prediction_key: str, prediction: str | None) -> dict[str, tuple[str, str, Stroke]]:
    if prediction is None:
        return {network_key: _NETWORK}
    return {network_key: _NETWORK, prediction_key: (prediction, style.PREDICTION, "dashed")}


def _against_target(
    readings: list[Reading], x: Any, target: Any, moving: dict[str, tuple[str, str, Stroke]], dots: bool
) -> list[Series]:
    series = [
        Series(label, x, frames(readings, key), color, "dots" if dots else stroke)
        for key, (label, color, stroke) in moving.items()
    ]
    if target is not None:
        # A thin target over a wide network, under a dashed prediction: all three stay visible where they coincide.
        series.insert(0 if dots else 1, Series("Target", x, target, style.TARGET, "dots" if dots else "thin"))
    return series


def _signal_range(record: Record, amplitudes: np.ndarray, floor: np.ndarray | None) -> tuple[float, float] | None:
    """Up to well past the last wave of any size or followed by name, since beyond it lies only noise."""
    grid = as_array(record.context["grid"])
    strong = grid[amplitudes > np.maximum(0 if floor is None else 3.5 * floor, amplitudes.max() / _WIDE_RANGE)]
    followed = stack(having(record, "frequencies")[-1:], "frequencies")
    end = max(2.5 * strong.max(initial=0), 1.2 * np.abs(followed).max(initial=0), grid[:_FEWEST_BANDS].max())
    return (0, float(end)) if strong.size and end < grid.max() else None


def _amplitude_axis(amplitudes: np.ndarray, floor: np.ndarray | None) -> Axis:
    """Linear for a few peaks of like height, logarithmic for a spectrum that decays over decades."""
    top = amplitudes[np.isfinite(amplitudes)].max(initial=0)
    real = amplitudes[(amplitudes > np.maximum(0 if floor is None else floor, 1e-4 * top)) & (amplitudes <= top)]
    if not real.size or top < _WIDE_RANGE * real.min():
        return Axis("Amplitude (output units)", from_zero=True)
    return Axis("Amplitude (output units, log scale)", log=True, limits=(real.min() / 10, 3 * top))
