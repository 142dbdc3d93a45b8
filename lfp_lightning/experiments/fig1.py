"""Fig. 1: a tanh network fitted to sin x + sin 5x learns sin x first."""

import math
from itertools import repeat

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.data import SyntheticData
from lfp_lightning.experiments.lfp_training import at_most, updates
from lfp_lightning.experiments.outcome import Check, Outcome
from lfp_lightning.measure.spectra.learning_times import learning_times
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.models import MLP
from lfp_lightning.report import style

_THRESHOLD = 0.1


def run(quick: bool = False, seed: int = 0) -> Outcome:
    steps, lr = (1500, 3e-3) if quick else (17_000, 1e-3)
    data = SyntheticData(n_train=64)
    x, y = data.points()
    with borrowed_randomness(seed):
        model = MLP(1, hidden=(64, 64), activation="tanh", lr=lr)
    outputs = list(updates(model, repeat((x, y), steps + 1)))
    spectrum = TargetSpectrum(x, y, frequencies=data.frequencies)
    errors = torch.stack([spectrum.error(output) for output in outputs])
    low, high = (math.inf if step is None else step for _, step in learning_times(range(steps + 1), errors, _THRESHOLD))
    between = round(math.sqrt(min(low, steps) * min(high, steps)))
    checks = [
        Check("steps to learn sin 5x over steps to learn sin x", high / low, None, "above 1", high > low),
        at_most("final relative error at frequency 5", float(errors[-1, 1]), _THRESHOLD, expected=0.0),
    ]
    values = {
        "network": "1-64-64-1, tanh, Adam",
        "lr": lr,
        "steps": steps,
        "steps_to_10_percent": {"1": low, "5": high},
        "snapshot_errors": {step: errors[step].tolist() for step in (0, between, steps)},
    }
    snapshots = {step: outputs[step] for step in (0, between, steps)}
    notes = ["The paper gives neither its network nor its optimizer, so the order is compared and not the steps."]
    return Outcome(checks, {"fig1": _draw(x, y, snapshots, errors)}, values, notes)


def _draw(x: Tensor, y: Tensor, snapshots: dict[int, Tensor], errors: Tensor) -> Figure:
    figure = style.new_figure(11, 4)
    fit_axes, error_axes = figure.subplots(1, 2)
    fit_axes.plot(x, y, ".", color=style.TARGET, label="sin x + sin 5x", zorder=3)
    fit_axes.plot(x, x.sin(), color=style.REFERENCE, linewidth=1, label="sin x alone")
    for (step, output), dashes, opacity in zip(snapshots.items(), (":", "--", "-"), (0.6, 0.8, 1.0), strict=False):
        fit_axes.plot(x, output, dashes, color=style.NETWORK, alpha=opacity, label=f"network at step {step:,}")
    fit_axes.set(title="The network fits sin x first", xlabel="x", ylabel="output")
    fit_axes.legend(loc="upper left")
    for name, column, colour in zip(("sin x", "sin 5x"), errors.T, style.SERIES, strict=False):
        error_axes.loglog(range(1, len(column)), column[1:], color=colour, linewidth=1, label=name)
    error_axes.axhline(_THRESHOLD, color=style.REFERENCE, linestyle=":", label="10% error")
    error_axes.set(title="Error at each frequency", xlabel="step", ylabel="relative error", ylim=(1e-3, 2))
    if len(errors) > 10_000:
        error_axes.text(0.98, 0.52, "Adam's\njitter", ha="right", transform=error_axes.transAxes)
    error_axes.legend(loc="lower left")
    return figure
