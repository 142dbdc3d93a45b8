"""The network at one reading, beside its target and its prediction: as a function and as a spectrum."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from torch import Tensor

from lfp_lightning.history import Column, as_array, column
from lfp_lightning.record import FitReading, Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Level, Series
from lfp_lightning.report.views.parts import frequency_axis
from lfp_lightning.wording import capitalised, on_probe, read_on

_FEWEST_BANDS = 12
_FEWEST_NOISY_BANDS = 40  # enough to see the target meet the floor
_WIDE_RANGE = 30  # the ratio of amplitudes beyond which a linear axis hides the small ones
_CLEAR_OF_NOISE = 3.5  # times the noise floor

F = TypeVar("F", bound=FitReading)


def spectra(record: Record[F], title: str, caption: str, *others: Series) -> Iterator[Chart]:
    """The amplitudes of the target and the network, under any ``others``."""
    network = column(record, lambda r: r["grid_output"])
    grid, target = record.context.get("grid"), record.context.get("grid_target")
    floor = None if (stored := record.context.get("noise_floor")) is None else as_array(stored)
    if not network or grid is None or target is None:
        return
    series, levels = [*_curves(record, grid, network, target), *others], []
    if floor is not None:
        caption += " Near the noise floor, a wave cannot be told from the chance of the sample."
        if floor.ndim:
            series.append(Series("Noise floor", grid, floor, style.REFERENCE, "dashed"))
        else:
            levels.append(Level("Noise floor", float(floor), style.REFERENCE))
    y = _amplitude_axis(as_array(target), floor)
    amplitudes = np.fmax(network.at(), as_array(target))
    whole = y.log or record.context.get("basis") == "walsh"
    x = frequency_axis(record, limits=None if whole else _signal_range(record, amplitudes, floor))
    yield Chart("spectra", title, caption + read_on(record), x, y, series, levels)


def fit(record: Record[F], key: str, title: str, caption: str, *others: Series) -> Iterator[Chart]:
    """The network beside its target: as curves for inputs on a line, and otherwise in the order of the targets."""
    network, context = column(record, lambda r: r["fit"]), record.context
    if context.get("fit_is_curve") and "fit_x" in context:
        x = Axis(capitalised(context.get("fit_x_label", "input")))
        series = [*_curves(record, context["fit_x"], network, context.get("fit_target")), *others]
    elif "fit_target" in context:
        target = as_array(context["fit_target"])
        ranks = 1 + target.argsort(kind="stable").argsort()
        x = Axis("Point, in order of its target" if np.ptp(target) else "Point", whole=True)
        series = [
            *_dots(record, ranks, network),
            Series(f"Target{on_probe(record)}", np.sort(ranks), np.sort(target), style.TARGET, "thin"),
        ]
    else:
        return
    y = Axis(capitalised(context.get("fit_y_label", "output")))
    yield Chart(key, title, caption + read_on(record, len(network.at())), x, y, series)


def _dots(record: Record, ranks: np.ndarray, network: Column) -> list[Series]:
    """The network at each point, with the held-out ones told apart where the probe has both kinds."""
    if not (count := record.context.get("training_points")) or "fit_rows" not in record.context:
        return [Series("Network", ranks, network, style.NETWORK, "dots")]
    trained = as_array(record.context["fit_rows"]) < count
    kinds = ("training", trained, style.SERIES[0]), ("held-out", ~trained, style.NETWORK)
    return [
        Series(f"Network, {kind} points", ranks[rows], Column(network.steps, [*network.values[:, rows]]), color, "dots")
        for kind, rows, color in kinds
    ]


def _curves(record: Record, x: Tensor, network: Column, target: Tensor | None) -> list[Series]:
    """A thin target over a wide network: both stay visible where they coincide."""
    wide = Series("Network", x, network, style.NETWORK, "wide")
    return [wide] if target is None else [wide, Series(f"Target{on_probe(record)}", x, target, style.TARGET, "thin")]


def _signal_range(record: Record[F], amplitudes: np.ndarray, floor: np.ndarray | None) -> tuple[float, float] | None:
    """Up to well past the last wave of any size or followed by name, since beyond it lies only noise."""
    grid = as_array(record.context["grid"])
    noise = 0 if floor is None else _CLEAR_OF_NOISE * floor
    strong = grid[amplitudes > np.maximum(noise, amplitudes.max() / _WIDE_RANGE)]
    followed = column(record, lambda r: r["frequencies"]).at()
    fewest = grid[: _FEWEST_BANDS if floor is None else _FEWEST_NOISY_BANDS]
    end = max(2.5 * strong.max(initial=0), 1.2 * np.abs(followed).max(initial=0), fewest.max())
    return (0, float(end)) if strong.size and end < grid.max() else None


def _amplitude_axis(target: np.ndarray, floor: np.ndarray | None) -> Axis:
    """Linear for a few peaks of like height, logarithmic for a spectrum that decays over decades."""
    real = target[target > np.maximum(0 if floor is None else floor, 1e-4 * target.max())]
    if not real.size or real.max() < _WIDE_RANGE * real.min():
        return Axis("Amplitude (output units)", from_zero=True)
    return Axis("Amplitude (output units, log scale)", log=True, limits=(real.min() / 10, 3 * real.max()))
