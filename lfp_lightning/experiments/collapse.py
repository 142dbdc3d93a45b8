"""Deep narrow networks forget their input: ReLU by dying (Example 2), and tanh by contracting (Theorem 2)."""

import math

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from lfp_lightning.experiments.outcome import Outcome, Values
from lfp_lightning.experiments.statistics import Verdicts, means, means_at_most, proportions
from lfp_lightning.measure.jacobians.lyapunov import lyapunov_exponents
from lfp_lightning.report import style
from lfp_lightning.simplicity import NetworkPrior, Networks
from lfp_lightning.theory.lyapunov_laws import collapse_probability, gaussian_exponents

DEPTH = 100
# Late enough that the two states are close, and early enough that float64 still tells them apart.
_FROM, _TO = 30, 70
# At the first of those layers, a few pairs are not yet close enough for the linear law.
_TRANSIENT = 0.003
# width, gain, bias_std
_ORDERED, _BIASED, _SIGNED, _CHAOTIC = (8, 0.8, 0.0), (8, 1.0, 0.3), (4, 2.0, 0.0), (32, 2.5, 0.3)


def run(quick: bool = False, seed: int = 0) -> Outcome:
    generator, verdicts, figure = torch.Generator().manual_seed(seed), Verdicts(), style.new_figure(13, 4.2)
    panels = figure.subplots(1, 3)
    count = 400 if quick else 5000
    values = {
        "networks": count,
        "collapse": _collapse(panels[0], verdicts, generator, count),
        "forgetting": _forgetting(panels[1], panels[2], verdicts, generator, count),
    }
    note = (
        "The paper expects any deep network to forget its input. That needs a negative exponent, and without biases "
        "an odd activation remembers one sign: half of all orthogonal pairs end as opposites."
    )
    return Outcome(verdicts.checks(), {"collapse": figure}, values, [note])


def _collapse(axes: Axes, verdicts: Verdicts, generator: torch.Generator, count: int) -> Values:
    widths, depths = (2, 4, 6), range(1, DEPTH + 1)
    dead, exact = [], []
    for width, color in zip(widths, style.SERIES, strict=False):
        prior = NetworkPrior([width] * (DEPTH + 1), gain=math.sqrt(width), activate_output=True)
        states = prior.sample(count, seed=generator, dtype=torch.float64).states(torch.ones(1, width))
        dead.append([int((state == 0).all(2).sum()) for state in states])
        exact.append([collapse_probability(width, depth) for depth in depths])
        axes.semilogx(depths, np.array(dead[-1]) / count, "o", ms=3, color=color, label=f"Width {width}")
    for curve in exact:
        (line,) = axes.semilogx(depths, curve, lw=1, color=style.PREDICTION)
    line.set_label("Exact: 1 − (1 − 2$^{-w}$)$^l$")
    axes.set(title="ReLU networks die (Example 2)", xlabel="Layer l", ylabel="Share of networks with a zero state")
    axes.legend(fontsize=8)
    verdicts.holds("Example 2: the chance of a zero state is exact at every depth", proportions(dead, count, exact))
    all_negative = [[collapse_probability(width**2, depth) for depth in depths] for width in widths]
    verdicts.control("a layer dies only if all its weights are negative", proportions(dead, count, all_negative))
    return {"widths": widths, "dead_at_layer_10": np.array(dead)[:, 9] / count, "exact": np.array(exact)[:, 9]}


def _forgetting(distances: Axes, cosines: Axes, verdicts: Verdicts, generator: torch.Generator, count: int) -> Values:
    rates, opposed, values = {}, {}, {}
    for setting, color in zip((_ORDERED, _BIASED, _SIGNED, _CHAOTIC), style.SERIES, strict=False):
        width, gain, bias_std = setting
        prior = NetworkPrior(
            [width] * (DEPTH + 1), activation="tanh", gain=gain, bias_std=bias_std, activate_output=True
        )
        networks = prior.sample(count // 10 if setting == _CHAOTIC else count, seed=generator, dtype=torch.float64)
        pairs = torch.stack(list(networks.states(math.sqrt(width) * torch.eye(width)[:2])))
        first, second = pairs.unbind(2)
        distance = (first - second).norm(dim=2).clamp(min=1e-300)
        cosine = torch.cosine_similarity(first[-1], second[-1], dim=1, eps=1e-300)
        rates[setting] = (distance[_TO] / distance[_FROM]).log() / (_TO - _FROM)
        opposed[setting] = int((cosine < 0).sum())
        label = f"Width {width}, gain {gain:g}, " + (f"bias std {bias_std:g}" if bias_std else "no biases")
        if setting == _BIASED:
            tangent_rates = _tangent_rates(networks, first[0])
        if setting != _SIGNED:
            distances.semilogy(range(1, DEPTH + 1), distance.log().mean(1).exp(), color=color, label=label)
        if setting != _ORDERED:
            shares = np.full(len(cosine), 1 / len(cosine))
            cosines.hist(
                cosine.clamp(-1, 1), 21, range=(-1, 1), weights=shares, histtype="step", lw=2, color=color, label=label
            )
        values[label] = {
            "growth_per_layer": rates[setting].mean() if setting != _SIGNED else None,
            "share_opposite": (cosine < -0.99).double().mean(),
            "share_aligned": (cosine > 0.99).double().mean(),
        }
    exact = gaussian_exponents(*_ORDERED[:2])[0].item()
    guide = np.array([_FROM, _TO])
    distances.semilogy(guide, 20 * np.exp(exact * guide), "--", color=style.PREDICTION, label="Exact slope, no biases")
    distances.set(title="Tanh networks forget only if ordered", xlabel="Layer")
    distances.set_ylabel("Distance of two states (geometric mean)")
    cosines.set(title="Without biases a sign survives", ylabel="Share of networks", ylim=(0, 1.05))
    cosines.set_xlabel(f"Cosine at layer {DEPTH}, of two orthogonal inputs")
    distances.legend(fontsize=8, loc="lower left")
    cosines.legend(fontsize=8, loc="upper left")

    verdicts.holds("No biases: inputs merge at the exact rate", means(rates[_ORDERED], exact, allowance=_TRANSIENT))
    with_biases = means(rates[_BIASED] - tangent_rates, 0.0, allowance=_TRANSIENT)
    verdicts.holds("With biases: their rate of merging, less the Lyapunov exponent", with_biases)
    verdicts.control("a chaotic network forgets too, if only at −0.02", means_at_most(rates[_CHAOTIC], -0.02))
    verdicts.holds("No biases: half of the pairs end opposed", proportions(opposed[_SIGNED], count, 0.5))
    verdicts.control("so do half with biases", proportions(opposed[_BIASED], count, 0.5))
    return values | {"exact_growth_without_biases": exact, "exponent_with_biases": tangent_rates.mean()}


def _tangent_rates(networks: Networks, first_state: Tensor) -> Tensor:
    """Each network's top exponent over the same layers, from its first layer's output."""
    spectrum = lyapunov_exponents(networks.layers()[1 : _TO + 1], first_state[:, None], method="qr")
    return spectrum.per_input_growth[:, _FROM:].mean(1)
