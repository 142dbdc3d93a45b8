"""Fig. 4: the LFP model predicts what a wide network makes of XOR, given the rotation term that Eq. 8 drops."""

import sys
from typing import NamedTuple

import torch
from matplotlib.figure import SubFigure
from torch import Tensor

from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.data import SyntheticData
from lfp_lightning.experiments.lfp_training import at_least, at_most, evaluate, fit, relative_distance
from lfp_lightning.experiments.outcome import Outcome
from lfp_lightning.models import TwoLayerNet
from lfp_lightning.report import style
from lfp_lightning.theory.flow import LFPFlow

_MEMORY_LIMIT_GB = 2.0


class _Recipe(NamedTuple):
    a_scale: float
    w_scale: float
    momentum: float
    steps: int
    limit: float


_RECIPES = {"lazy": _Recipe(0.05, 10.0, 0.9, 400, 0.002), "a = r = 1": _Recipe(1.0, 1.0, 0.8, 200, 0.02)}


def run(quick: bool = False, seed: int = 0) -> Outcome:
    width, side, slack = (16_000, 41, 5) if quick else (160_000, 101, 1)
    earlier_peak = _peak_memory_gb()
    x, y = SyntheticData("xor").points()
    axis = torch.linspace(-1, 1, side)
    grid = torch.cartesian_prod(axis, axis)
    figure = style.new_figure(9.5, 8)
    checks, values = [], {}
    rows = figure.add_gridspec(len(_RECIPES), 1)
    for index, (name, recipe) in enumerate(_RECIPES.items()):
        with borrowed_randomness(seed):
            net = TwoLayerNet(2, width, recipe.a_scale, recipe.w_scale, 2.0, momentum=recipe.momentum)
        fit(net, x, y, recipe.steps)
        output = evaluate(net, grid)
        full, eq8 = (LFPFlow(net.lfp_kernel(rotation), x, y).limit(grid) for rotation in (True, False))
        error, eq8_error = relative_distance(output, full), relative_distance(output, eq8)
        checks.append(at_most(f"{name}: network against LFP, relative L2", error, slack * recipe.limit, expected=0.0))
        if name != "lazy":
            checks.append(at_least(f"{name}: the same without the rotation term", eq8_error, 2 * error))
        values[name] = {"width": width, "steps": recipe.steps, "error": error, "error_without_rotation": eq8_error}
        row = figure.add_subfigure(rows[index])
        row.suptitle(f"XOR with {width:,} neurons, a = {recipe.a_scale:g}, r = {recipe.w_scale:g}")
        _draw(row, x, axis, output, full, eq8)

    notes = ["The paper shows the points on the diagonal and gives no distance, so the expected value is 0."]
    peak = _peak_memory_gb()
    if peak is None or (peak == earlier_peak and peak > _MEMORY_LIMIT_GB):
        notes.append("Memory was not checked: it needs Unix, and a process that has not already used more.")
    else:
        checks.append(at_most("peak memory of the whole process, GB", peak, _MEMORY_LIMIT_GB))
    return Outcome(checks, {"fig4": figure}, values, notes)


def _peak_memory_gb() -> float | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _draw(row: SubFigure, x: Tensor, axis: Tensor, output: Tensor, full: Tensor, eq8: Tensor) -> None:
    map_axes, scatter_axes = row.subplots(1, 2)
    ticks, image = axis.numpy(), output.view(len(axis), -1).T.numpy()
    mesh = map_axes.pcolormesh(ticks, ticks, image, cmap=style.COLORMAP, rasterized=True)
    map_axes.plot(*x.T, "*", color=style.TARGET, markeredgecolor="white", markersize=13)
    map_axes.set(title="Trained network, and its four points", xlabel="x₁", ylabel="x₂", aspect="equal")
    row.colorbar(mesh, ax=map_axes, label="output")
    for prediction, colour, name in ((eq8, style.REFERENCE, "Eq. 8 alone"), (full, style.PREDICTION, "with rotation")):
        label = f"{name}: {relative_distance(output, prediction):.2%} off"
        scatter_axes.plot(output, prediction, ".", color=colour, markersize=3, label=label, rasterized=True)
    scatter_axes.axline((0, 0), slope=1, color=style.TARGET, linewidth=0.6, label="identity")
    scatter_axes.set(title=f"On a {len(axis)} × {len(axis)} grid", xlabel="network output", ylabel="LFP prediction")
    scatter_axes.legend(markerscale=3)
