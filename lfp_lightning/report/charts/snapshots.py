"""The network at one reading, beside its target and its prediction: as a function and as a spectrum."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lfp_lightning.record import Reading, Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Level, Series
from lfp_lightning.report.charts.parts import frames, frequency_axis
from lfp_lightning.report.readings import as_array, having, stack, steps_of
from lfp_lightning.report.wording import capitalised, probe_in_words

_FEWEST_BANDS = 12
_FEWEST_NOISY_BANDS = 40  # enough to see the target meet the floor
_WIDE_RANGE = 30  # the ratio of amplitudes beyond which a linear axis hides the small ones
_CLEAR_OF_NOISE = 3.5  # times the noise floor


def spectra(record: Record, title: str, caption: str) -> Iterator[Chart]:
    """The amplitudes of the target, the network and any prediction."""
    keys = _keys(record, "grid_output", "grid_prediction")
    readings = having(record, *keys)
    grid, target, floor = (record.context.get(key) for key in ("grid", "grid_target", "noise_floor"))
    if not readings or grid is None or target is None:
        return
    series, levels = _curves(record, readings, keys, grid, target), []
    if floor is not None:
        caption += " Near the noise floor, a wave cannot be told from the chance of the sample."
        floor = as_array(floor)
        if floor.ndim:
            series.append(Series("Noise floor", grid, floor, style.REFERENCE, "dashed"))
        else:
            levels.append(Level("Noise floor", float(floor), style.REFERENCE))
    y = _amplitude_axis(as_array(target), floor)
    amplitudes = np.fmax(as_array(readings[-1]["grid_output"]), as_array(target))
    whole = y.log or record.context.get("basis") == "walsh"
    x = frequency_axis(record, limits=None if whole else _signal_range(record, amplitudes, floor))
    yield _moving(Chart("spectra", title, caption, x, y, series, levels), record, readings)


def along_input(record: Record, key: str, title: str, caption: str) -> Iterator[Chart]:
    """The target, the network and any prediction as curves, for inputs on a line."""
    keys, context = _keys(record, "fit", "fit_prediction"), record.context
    if (readings := having(record, *keys)) and "fit_x" in context:
        x, y = Axis(capitalised(context.get("fit_x_label", "input"))), Axis(capitalised(_output(record)))
        series = _curves(record, readings, keys, context["fit_x"], context.get("fit_target"))
        yield _moving(Chart(key, title, caption, x, y, series), record, readings)


def by_target(record: Record, key: str, title: str, caption: str) -> Iterator[Chart]:
    """The network's output at each point, in the order of the targets: many inputs have no order of their own."""
    if (readings := having(record, "fit")) and "fit_target" in record.context:
        target = as_array(record.context["fit_target"])
        ranks = 1 + target.argsort(kind="stable").argsort()
        series = [
            Series("Network", ranks, frames(readings, "fit"), style.NETWORK, "dots"),
            Series("Target", np.sort(ranks), np.sort(target), style.TARGET, "thin"),
        ]
        x = Axis("Point, in order of its target" if np.ptp(target) else "Point", whole=True)
        yield _moving(Chart(key, title, caption, x, Axis(capitalised(_output(record))), series), record, readings)


def against_prediction(record: Record, key: str, title: str, caption: str) -> Iterator[Chart]:
    """The network's output at each point against the predicted one."""
    if not (readings := having(record, "fit", "fit_prediction")):
        return
    ends = np.concatenate([stack([readings[0], readings[-1]], name) for name in ("fit", "fit_prediction")])
    ends = ends[np.isfinite(ends)]
    diagonal = np.linspace(ends.min(), ends.max(), 64) if ends.size else ends
    series = [
        Series("Exact agreement", diagonal, diagonal, style.PREDICTION, "dashed"),
        Series("Points", frames(readings, "fit_prediction"), frames(readings, "fit"), style.NETWORK, "dots"),
    ]
    x, y = Axis(f"{_prediction(record)}: {_output(record)}"), Axis(f"Network: {_output(record)}")
    yield _moving(Chart(key, title, caption, x, y, series), record, readings)


def _moving(chart: Chart, record: Record, readings: list[Reading]) -> Chart:
    probe = probe_in_words(record)
    drawn = len(chart.series[-1].at(-1)[0])
    sample = f"{drawn:,} of " if chart.key != "spectra" and drawn < record.context.get("probe_size", 0) else ""
    caption = f"{chart.caption} Read on {sample}{probe}." if probe else chart.caption
    return replace(chart, caption=caption, frame_steps=steps_of(readings).tolist())


def _keys(record: Record, network: str, prediction: str) -> list[str]:
    return [network, prediction] if record.kind == "lfp" else [network]


def _output(record: Record) -> str:
    return record.context.get("fit_y_label", "output")


def _prediction(record: Record) -> str:
    return "LFP prediction" if record.context.get("method") == "lfp" else "Linearised twin"


def _curves(record: Record, readings: list[Reading], keys: list[str], x: Any, target: Any) -> list[Series]:
    """A thin target over a wide network, under a dashed prediction: all three stay visible where they coincide."""
    network, *prediction = (frames(readings, key) for key in keys)
    return [
        Series("Network", x, network, style.NETWORK, "wide"),
        *([] if target is None else [Series("Target", x, target, style.TARGET, "thin")]),
        *(Series(_prediction(record), x, values, style.PREDICTION, "dashed") for values in prediction),
    ]


def _signal_range(record: Record, amplitudes: np.ndarray, floor: np.ndarray | None) -> tuple[float, float] | None:
    """Up to well past the last wave of any size or followed by name, since beyond it lies only noise."""
    grid = as_array(record.context["grid"])
    noise = 0 if floor is None else _CLEAR_OF_NOISE * floor
    strong = grid[amplitudes > np.maximum(noise, amplitudes.max() / _WIDE_RANGE)]
    followed = stack(having(record, "frequencies")[-1:], "frequencies")
    fewest = grid[: _FEWEST_BANDS if floor is None else _FEWEST_NOISY_BANDS]
    end = max(2.5 * strong.max(initial=0), 1.2 * np.abs(followed).max(initial=0), fewest.max())
    return (0, float(end)) if strong.size and end < grid.max() else None


def _amplitude_axis(target: np.ndarray, floor: np.ndarray | None) -> Axis:
    """Linear for a few peaks of like height, logarithmic for a spectrum that decays over decades."""
    real = target[target > np.maximum(0 if floor is None else floor, 1e-4 * target.max())]
    if not real.size or real.max() < _WIDE_RANGE * real.min():
        return Axis("Amplitude (output units)", from_zero=True)
    return Axis("Amplitude (output units, log scale)", log=True, limits=(real.min() / 10, 3 * real.max()))
