"""The picture of a forecast."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.forecast.inputs import SHOWN_POINTS
from lfp_lightning.report import style

if TYPE_CHECKING:
    from lfp_lightning.forecast.result import Forecast


def draw_forecast(forecast: "Forecast", axis_label: str, steps: int | None) -> Figure:
    figure = style.new_figure(11, 4)
    error_axes, function_axes = figure.subplots(1, 2)
    _draw_errors(error_axes, forecast, axis_label)
    _draw_function(function_axes, forecast, steps)
    return figure


def shown_inputs(forecast: "Forecast") -> torch.Tensor:
    """Where the function is shown: an even grid on a line, and otherwise held-out or, failing that, training inputs."""
    x = forecast.x
    if _on_a_line(x):
        return torch.linspace(float(x.min()), float(x.max()), SHOWN_POINTS, dtype=x.dtype)
    return _compared_points(forecast)[0]


def _compared_points(forecast: "Forecast") -> tuple[torch.Tensor, torch.Tensor]:
    rows = seeded_rows(len(forecast.x), SHOWN_POINTS)
    return forecast.held_out or (forecast.x[rows], forecast.y[rows])


def _on_a_line(x: torch.Tensor) -> bool:
    return x[0].numel() == 1 and x.is_floating_point()


def _draw_errors(axes: Axes, forecast: "Forecast", axis_label: str) -> None:
    axes.set(title="When each frequency is learned", xlabel="step", ylabel="forecast relative error")
    if not forecast.labels:
        axes.text(0.5, 0.5, "No frequency of the target\nstands above the noise", ha="center", va="center")
        return
    last = max(forecast.max_steps if step is None else 4 * step for step in forecast.steps)
    grid = np.unique(np.geomspace(1, min(max(last, 10), forecast.max_steps), 200).round().astype(int)).tolist()
    names = forecast.periods or forecast.labels
    styles = itertools.product(("-", "--", "-."), style.SERIES)
    for label, errors, (dashes, colour) in zip(names, forecast.errors(grid).T, itertools.cycle(styles)):
        axes.loglog(grid, errors, dashes, color=colour, label=label)
    axes.axhline(forecast.threshold, color=style.REFERENCE, linestyle=":", label="threshold")
    axes.set_ylim(bottom=forecast.threshold / 100)
    axes.legend(title="period" if forecast.periods else axis_label, loc="lower left")


def _draw_function(axes: Axes, forecast: "Forecast", steps: int | None) -> None:
    classifier = forecast.loss == "cross_entropy"
    steps = forecast.max_steps if classifier and steps is None else steps
    quantity = "probability" if classifier else "output"
    x = shown_inputs(forecast)
    output = forecast.predict(x, steps)
    y, label = _compared_points(forecast)[1], "training points" if forecast.held_out is None else "held-out points"
    if _on_a_line(forecast.x):
        axes.plot(forecast.x.flatten(), forecast.y[:, 0], ".", color=style.TARGET, markersize=4, label="training data")
        axes.plot(x, output[:, 0], color=style.PREDICTION, label="forecast")
        axes.set(xlabel="input", ylabel=quantity if output.shape[1] == 1 else f"first {quantity}")
    elif classifier:
        true_class = (output * y).sum(1) if y.shape[1] > 1 else 1 - (output - y).abs()[:, 0]
        axes.hist(true_class.numpy(), bins=20, range=(0, 1), color=style.PREDICTION, label=label)
        axes.set(xlabel="forecast probability of the true class", ylabel="points")
    else:
        axes.plot(y.flatten(), output.flatten(), ".", color=style.PREDICTION, label=label)
        axes.axline((0, 0), slope=1, color=style.TARGET, linewidth=0.8, label="no error")
        axes.set(xlabel="target", ylabel="forecast output")
    axes.set_title("The function it ends at" if steps is None else f"The function after {steps:,} steps")
    axes.legend()
