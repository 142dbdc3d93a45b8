"""Eq. 4: the test error of trained networks against n, the target's frequency and its FP-energy, beside the bound."""

import math
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

import torch
from matplotlib.axes import Axes

from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.experiments.lfp_training import at_least, at_most, evaluate, fit, log_slope
from lfp_lightning.experiments.outcome import Outcome
from lfp_lightning.models import TwoLayerNet
from lfp_lightning.report import style
from lfp_lightning.theory.energy import error_bound, fp_energy


class _Plan(NamedTuple):
    """The settings of two sweeps: over ``sizes`` at one ``frequency``, and over ``frequencies`` at one ``size``."""

    sizes: tuple[int, ...]
    frequencies: tuple[int, ...]
    size: int
    frequency: int
    draws: int
    width: int
    steps: int


class _Cell(NamedTuple):
    """The results at one size and frequency, as geometric means over the draws of the training set."""

    network_error: float
    lfp_error: float
    bound: float
    energy: float


_FULL = _Plan((16, 32, 64, 128, 256), (1, 2, 3, 5, 8), size=64, frequency=3, draws=5, width=8192, steps=1500)
_QUICK = _Plan((12, 24, 48), (1, 2, 4), size=24, frequency=2, draws=2, width=2048, steps=400)


def run(quick: bool = False, seed: int = 0) -> Outcome:
    plan = _QUICK if quick else _FULL
    pairs = {(n, plan.frequency) for n in plan.sizes} | {(plan.size, k) for k in plan.frequencies}
    cells = {pair: _measure(*pair, plan, seed) for pair in sorted(pairs)}
    by_size = [cells[n, plan.frequency] for n in plan.sizes]
    by_frequency = [cells[plan.size, k] for k in plan.frequencies]

    figure = style.new_figure(12, 4)
    figure.suptitle("Test error of networks trained on sin ξx at n random points of [−π, π]")
    panels = figure.subplots(1, 3, sharey=True)
    size_slope = _draw(panels[0], plan.sizes, by_size, f"training points n, at ξ = {plan.frequency}")
    frequency_slope = _draw(panels[1], plan.frequencies, by_frequency, f"frequency ξ, at n = {plan.size}")
    energies = [cell.energy for cell in by_frequency]
    energy_slope = _draw(panels[2], energies, by_frequency, f"FP-energy of the target (estimate), at n = {plan.size}")
    panels[0].set_ylabel("mean squared test error")

    margins = [cell.bound / cell.network_error for cell in cells.values()]
    mismatch = max(abs(math.log(cell.network_error / cell.lfp_error)) for cell in cells.values())
    checks = [
        at_most("slope of the test error against n", size_slope, -0.5, expected=-0.5),
        at_least("slope against the target's frequency", frequency_slope, 1.0),
        at_least("slope against the target's FP-energy", energy_slope, 0.5, expected=1.0),
        at_least("smallest ratio of Eq. 4 to the test error", min(margins), 1.0),
        at_most(
            "largest factor between the network's and the LFP model's error", math.exp(mismatch), 2.0, expected=1.0
        ),
    ]
    values = plan._asdict() | {
        "largest_ratio_of_bound_to_error": max(margins),
        "cells": [{"n": n, "frequency": k, **cell._asdict()} for (n, k), cell in cells.items()],
    }
    notes = [
        f"Eq. 4 lies {min(margins):.2g} to {max(margins):.2g} times above the error. The expected slopes are the "
        "bound's own, which the error need not share.",
        "The bound is an estimate: the target's energy comes from 512 samples, and C_γ is taken as 2 max K(x, x).",
    ]
    return Outcome(checks, {"bound": figure}, values, notes)


def _measure(n: int, frequency: int, plan: _Plan, seed: int) -> _Cell:
    x_test = torch.linspace(-math.pi, math.pi, 512)[:, None]
    y_test = torch.sin(frequency * x_test)
    draws = []
    with borrowed_randomness(seed):
        for _ in range(plan.draws):
            net = TwoLayerNet(width=plan.width, momentum=0.98)
            x = (2 * torch.rand(n, 1) - 1) * math.pi
            y = torch.sin(frequency * x)
            fit(net, x, y, plan.steps)
            energy = fp_energy(net.lfp_kernel(), x_test, y_test)
            theory = error_bound(net.lfp_kernel(), x, y, x_test, y_test, energy=energy)
            error = float((evaluate(net, x_test) - y_test).square().mean())
            draws.append((error, theory.test_error, theory.bound, energy))
    return _Cell(*map(geometric_mean, zip(*draws, strict=True)))


def _draw(axes: Axes, x: Sequence[float], cells: list[_Cell], label: str) -> float:
    """Draw one sweep, and return the slope of the network's error."""
    errors, limits, bounds, _ = zip(*cells, strict=True)
    slope = log_slope(x, errors)
    axes.loglog(x, bounds, "--", color=style.REFERENCE, label=f"Eq. 4 (estimate), slope {log_slope(x, bounds):.2f}")
    axes.loglog(x, limits, color=style.PREDICTION, label="LFP limit")
    axes.loglog(x, errors, "o", color=style.NETWORK, label=f"trained network, slope {slope:.2f}")
    axes.set_xlabel(label)
    axes.set_xticks(x, [f"{value:.2g}" if value < 1 else f"{value:.0f}" for value in x])
    axes.set_xticks([], minor=True)
    axes.legend(loc="center left", bbox_to_anchor=(0, 0.58))
    return slope
