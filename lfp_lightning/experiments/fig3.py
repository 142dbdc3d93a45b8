"""Fig. 3: on a line, a wide network ends at the LFP model's limit, which the initialisation makes either spline."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.experiments.lfp_training import at_most, evaluate, fit, relative_distance
from lfp_lightning.experiments.outcome import Outcome
from lfp_lightning.models import TwoLayerNet
from lfp_lightning.report import style
from lfp_lightning.theory.flow import LFPFlow
from lfp_lightning.theory.splines import cubic_spline, linear_spline


class Regime(NamedTuple):
    condition: str
    a_scale: float
    w_scale: float
    momentum: float
    steps: int
    spline: Callable[[Tensor, Tensor, Tensor], Tensor]


REGIMES = {
    "cubic": Regime("⟨a² + r²⟩ ≫ ⟨a²r²⟩", 0.01, 30.0, 0.98, 2000, cubic_spline),
    "linear": Regime("⟨a² + r²⟩ ≪ ⟨a²r²⟩", 10.0, 10.0, 0.8, 500, linear_spline),
}
BIAS_RANGE = 2.0


def six_points() -> tuple[Tensor, Tensor, Tensor]:
    """The training inputs, their targets, and the grid on which functions are compared."""
    y = torch.tensor([0.2, -0.6, 0.5, 0.9, -0.4, 0.3])
    return torch.linspace(-1, 1, 6)[:, None], y[:, None], torch.linspace(-1, 1, 401)[:, None]


def run(quick: bool = False, seed: int = 0) -> Outcome:
    width, lfp_limit, spline_limit = (8192, 0.01, 0.025) if quick else (40_000, 0.002, 0.015)
    x, y, grid = six_points()
    figure = style.new_figure(11, 4.2)
    figure.suptitle(f"A network of {width:,} neurons, the LFP model's limit, and a spline")
    checks, values = [], {}
    for axes, (name, regime) in zip(figure.subplots(1, 2, sharey=True), REGIMES.items(), strict=True):
        with borrowed_randomness(seed):
            net = TwoLayerNet(1, width, regime.a_scale, regime.w_scale, BIAS_RANGE, momentum=regime.momentum)
        limit, spline = LFPFlow(net.lfp_kernel(), x, y).limit(grid), regime.spline(x, y, grid)
        fit(net, x, y, regime.steps)
        output = evaluate(net, grid)
        to_limit, to_spline = relative_distance(output, limit), relative_distance(output, spline)
        checks += [
            at_most(f"{name} regime: network against LFP, relative L2", to_limit, lfp_limit, expected=0.0),
            at_most(f"{name} regime: network against the {name} spline", to_spline, spline_limit, expected=0.0),
        ]
        values[name] = dict(net.hparams) | {"lr": net.lr, "steps": regime.steps}
        axes.plot(grid, output, color=style.NETWORK, linewidth=6, alpha=0.5, label="trained network")
        axes.plot(grid, limit, "-.", color=style.PREDICTION, label=f"LFP model, {to_limit:.2%} away")
        axes.plot(grid, spline, ":", color=style.SERIES[4], label=f"{name} spline, {to_spline:.2%} away")
        axes.plot(x, y, "*", color=style.TARGET, markersize=11, label="training data")
        axes.set(
            title=f"{regime.condition}: a = {regime.a_scale:g}, r = {regime.w_scale:g}", xlabel="x", ylabel="output"
        )
        axes.set_ylim(top=1.7)
        axes.legend(loc="upper center", ncols=2)
    notes = ["The paper shows the curves overlapping and gives no distance, so the expected value is 0."]
    return Outcome(checks, {"fig3": figure}, values, notes)
