"""The two panels of a forecast's picture."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.forecast.inputs import SHOWN_POINTS
from lfp_lightning.report import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Points = tuple[Tensor, Tensor]


def shown_inputs(training: Points, held_out: Points | None) -> Tensor:
    """Where the function is shown: an even grid on a line, and otherwise held-out or, failing that, training inputs."""
    if _on_a_line(x := training[0]):
        return torch.linspace(float(x.min()), float(x.max()), SHOWN_POINTS, dtype=x.dtype)
    return (held_out or _sample(*training))[0]


def _sample(x: Tensor, y: Tensor) -> Points:
    rows = seeded_rows(len(x), SHOWN_POINTS)
    return x[rows], y[rows]


def _on_a_line(x: Tensor) -> bool:
    return x[0].numel() == 1 and x.is_floating_point()


def draw_errors(
    axes: "Axes", steps: list[int], curves: Sequence[tuple[str, Tensor]], threshold: float, of: str
) -> None:
    """Each frequency's error at ``steps``, under its name. ``of`` says what the names are."""
    axes.set(title="When each frequency is learned", xlabel="step", ylabel="forecast relative error")
    if not curves:
        axes.text(0.5, 0.5, "No frequency of the target\nstands above the noise", ha="center", va="center")
        return
    styles = itertools.product(("-", "--", "-."), style.SERIES)
    for (label, errors), (dashes, colour) in zip(curves, itertools.cycle(styles)):
        axes.loglog(steps, errors, dashes, color=colour, label=label)
    axes.axhline(threshold, color=style.REFERENCE, linestyle=":", label="threshold")
    axes.set_ylim(bottom=threshold / 100)
    axes.legend(title=of, loc="lower left")


def draw_function(
    axes: "Axes", predict: Callable[[Tensor], Tensor], training: Points, held_out: Points | None, *, classifier: bool
) -> None:
    """The forecast function beside its targets."""
    quantity = "probability" if classifier else "output"
    x = shown_inputs(training, held_out)
    output = predict(x)
    y, label = (held_out or _sample(*training))[1], "training points" if held_out is None else "held-out points"
    if _on_a_line(training[0]):
        axes.plot(
            training[0].flatten(), training[1][:, 0], ".", color=style.TARGET, markersize=4, label="training data"
        )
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
    axes.legend()
