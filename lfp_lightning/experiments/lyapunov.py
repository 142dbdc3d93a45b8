"""Lyapunov exponents against the exact finite-width law (Theorem 2), and the phase diagram of tanh networks."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from torch import Tensor

from lfp_lightning.experiments.outcome import Outcome, Values
from lfp_lightning.experiments.statistics import Verdicts, estimates, mean_and_error, means, means_at_most
from lfp_lightning.measure.jacobians.chain import Dense, Layer
from lfp_lightning.measure.jacobians.lyapunov import lyapunov_exponents
from lfp_lightning.report import style
from lfp_lightning.theory.lyapunov_laws import gaussian_exponents, gaussian_standard_errors, stability_threshold
from lfp_lightning.theory.mean_field import mean_field_exponent

Shape = tuple[int, ...]

# Each with mean 0 and variance 1.
_DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "Uniform": lambda generator, shape: generator.uniform(-math.sqrt(3), math.sqrt(3), shape),
    "Laplace": lambda generator, shape: generator.laplace(0, math.sqrt(0.5), shape),
    "Student-t(5)": lambda generator, shape: generator.standard_t(5, shape) * math.sqrt(0.6),
}
# One long run is cut into stretches that count as independent samples, after the first ones are dropped.
_STRETCHES, _DROPPED = 40, 4
# log χ is skewed, so far out a mean of L terms has heavier tails than a normal: by this many deviations over L.
_SKEW_ALLOWANCE = 6


def run(quick: bool = False, seed: int = 0) -> Outcome:
    generator, verdicts, figure = np.random.default_rng(seed), Verdicts(), style.new_figure(13.5, 4.3)
    panels = figure.subplots(1, 3)
    widths, depth = ((2, 8, 32), 600) if quick else ((2, 4, 8, 16, 32, 64), 10_000)
    values = {
        "widths": widths,
        "depth": depth,
        "spectra": _spectra(panels[0], verdicts, generator, widths, depth),
        "theorem_2": _theorem_2(panels[1], verdicts, generator, widths, depth),
        "phases": _phases(panels[2], verdicts, generator, widths, depth),
    }
    notes = [
        "At gain 1 the top exponent is about −1/(2w), not the paper's −1/w. The origin is stable all the same.",
        "The paper puts the slope σ′(0) under the square root of its threshold, where it belongs outside.",
        "Above the exact threshold the origin repels, but a narrow network stays ordered until a much higher gain.",
    ]
    return Outcome(verdicts.checks(), {"lyapunov": figure}, values, notes)


def _spectra(axes: Axes, verdicts: Verdicts, generator: np.random.Generator, widths: Shape, depth: int) -> Values:
    measured, exact, errors = [], [], []
    for width, color in zip(widths, style.SERIES, strict=False):
        layers = _layers(generator.standard_normal((depth, width, width)))
        measured.append(lyapunov_exponents(layers, torch.zeros(1, width), k=width, method="qr").exponents)
        exact.append(gaussian_exponents(width))
        errors.append(gaussian_standard_errors(width, depth))
        place = np.arange(1, width + 1)
        axes.semilogx(place, exact[-1], lw=1, color=style.PREDICTION, label="Exact law" if len(exact) == 1 else None)
        axes.plot(place, measured[-1], "o", ms=4, color=color, label=f"Width {width}")
    axes.set_xticks(labels := [1, *widths], [str(label) for label in labels])
    axes.minorticks_off()
    axes.set(title=f"Spectra at gain 1, depth {depth:,}", xlabel="Index i", ylabel="Exponent λᵢ")
    axes.legend(fontsize=8)

    error = torch.cat(errors)
    allowance = _SKEW_ALLOWANCE * error / math.sqrt(depth)
    law = estimates(torch.cat(measured), torch.cat(exact), error, allowance=allowance)
    verdicts.holds("Every exponent follows the exact law", law)
    tops, exact_tops, top_errors = ([column[0] for column in columns] for columns in (measured, exact, errors))
    verdicts.control("the top exponent is the paper's −1/w", estimates(tops, -1 / np.array(widths), top_errors))
    return {
        "top": tops,
        "exact_top": exact_tops,
        "largest_z": ((torch.cat(measured) - torch.cat(exact)) / error).abs().max(),
    }


def _theorem_2(axes: Axes, verdicts: Verdicts, generator: np.random.Generator, widths: Shape, depth: int) -> Values:
    growth = {}
    for (name, draw), color in zip(_DISTRIBUTIONS.items(), style.SERIES, strict=False):
        runs = [_stretches(_layers(draw(generator, (depth, w, w))), torch.zeros(1, w)) for w in widths]
        growth[name] = np.concatenate(runs, axis=1)
        axes.errorbar(widths, *mean_and_error(growth[name]), fmt="o", ms=4, color=color, label=f"{name} weights")
    dense = range(widths[0], widths[-1] + 1)
    axes.plot(dense, [gaussian_exponents(w)[0] for w in dense], color=style.PREDICTION, label="Exact, Gaussian weights")
    axes.plot(dense, -1 / np.array(dense), "--", color=style.REFERENCE, label="The paper's −1/w")
    axes.axhline(0, color=style.TARGET, lw=0.8)
    axes.set(title="Theorem 2: stable at variance 1/w", xlabel="Width w", ylabel="Top exponent at the origin")
    axes.set_xscale("log")
    axes.set_xticks(widths, [str(width) for width in widths])
    axes.minorticks_off()
    axes.legend(fontsize=8)

    pooled = np.concatenate(list(growth.values()), axis=1)
    verdicts.holds("Theorem 2: no top exponent is positive with non-Gaussian weights", means_at_most(pooled, 0.0))
    width, slope = 8, 4.0
    gain = 0.9 / math.sqrt(slope)
    steep = _stretches(_layers(slope * gain * generator.standard_normal((depth, width, width))), torch.zeros(1, width))
    exact = gaussian_exponents(width, gain, slope=slope)[0]
    verdicts.holds("tanh(4x) at 0.9 of the paper's threshold has the exact exponent", means(steep, exact))
    verdicts.control("it is stable there, as the paper says", means_at_most(steep, 0.0))
    return {name: samples.mean(0) for name, samples in growth.items()} | {"tanh_4x": steep.mean()}


def _phases(axes: Axes, verdicts: Verdicts, generator: np.random.Generator, widths: Shape, depth: int) -> Values:
    gains = np.arange(5, 31) / 10
    columns = []
    for width in widths:
        # Every gain shares the weights, as one row of the state.
        weights = torch.from_numpy(generator.standard_normal((depth, width, width)) / math.sqrt(width))
        layers = [partial(_tanh_layer, torch.from_numpy(gains)[:, None], weight) for weight in weights]
        columns.append(_stretches(layers, torch.ones(len(gains), width, dtype=torch.float64)))
    growth = np.stack(columns, axis=2)
    top, places = growth.mean(0), np.log2(widths)
    mesh = axes.pcolormesh(places, gains, top, cmap="RdBu_r", norm=TwoSlopeNorm(0, -0.8, 0.3), shading="nearest")
    axes.figure.colorbar(mesh, ax=axes, label="Top exponent along the trajectory")
    dense = range(widths[0], widths[-1] + 1)
    axes.plot(np.log2(dense), [stability_threshold(w) for w in dense], color=style.TARGET, label="Exact: origin repels")
    onsets = [_onset(gains, column) for column in top.T]
    axes.plot(places, onsets, "o-", color=style.NETWORK, label="Measured onset of chaos")
    axes.axhline(1, color=style.TARGET, ls=":", label="Mean field: both")
    axes.set(title="Order and chaos in bias-free tanh networks", xlabel="Width", ylabel="Gain")
    axes.set_xticks(places, [str(width) for width in widths])
    axes.legend(fontsize=8, loc="upper left")

    stable = gains[:, None] < 0.9 * np.array([stability_threshold(width) for width in widths])
    exact = np.log(gains)[:, None] + [gaussian_exponents(width)[0].item() for width in widths]
    verdicts.holds("Below the threshold, trajectories follow the exact law", means(growth[:, stable], exact[stable]))
    verdicts.control("so do those above it", means(growth[:, ~stable], exact[~stable]))
    at_gain, mean_field = growth[:, gains.tolist().index(1.5)], mean_field_exponent(1.5)
    widest = means(at_gain[:, -1], mean_field, allowance=1 / widths[-1])
    verdicts.holds(f"Gain 1.5, width {widths[-1]}: mean-field theory holds to 1/w", widest)
    narrowest = means(growth[:, -1, 0], mean_field_exponent(gains[-1]), allowance=1 / widths[-1])
    verdicts.control(f"at gain {gains[-1]:g} and width {widths[0]} it holds as closely", narrowest)
    return {"gains": gains, "top_by_gain_and_width": top, "onset_of_chaos": onsets}


def _layers(unit_weights: np.ndarray) -> list[Dense]:
    """Bias-free tanh layers in float32, from weights of variance 1."""
    weights = torch.from_numpy(unit_weights / math.sqrt(unit_weights.shape[-1])).float()
    return [Dense(weight, None, torch.tanh) for weight in weights]


def _tanh_layer(gains: Tensor, weight: Tensor, state: Tensor) -> Tensor:
    return torch.tanh(gains * (state @ weight.T))


def _stretches(layers: Sequence[Layer], x: Tensor) -> np.ndarray:
    """The top exponent over each stretch of layers, of shape (stretches, inputs)."""
    growth = lyapunov_exponents(layers, x, method="qr").per_input_growth
    return growth.unflatten(1, (_STRETCHES, -1)).mean(2).T[_DROPPED:].numpy()


def _onset(gains: np.ndarray, top: np.ndarray) -> float:
    """The gain from which the exponent stays positive, or NaN if there is none."""
    last = np.flatnonzero(top <= 0)[-1]
    return float(np.interp(0, top[last : last + 2], gains[last : last + 2])) if last + 1 < len(gains) else math.nan
