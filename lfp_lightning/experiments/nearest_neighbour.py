"""Deep networks that fit a sample, as probabilistic nearest-neighbour rules (Theorem 3 and what surrounds it).

Bias-free hard-tanh networks fit e₁ → ½ and e₂ → −½, and are asked about c e₁ + √(1 − c²) e₃, whose cosine with e₁ is c.
"""

import math

import numpy as np
import torch
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor

from lfp_lightning.experiments.outcome import Outcome, Values
from lfp_lightning.experiments.statistics import Evidence, Verdicts, means, means_at_most, proportions
from lfp_lightning.report import style
from lfp_lightning.simplicity import NetworkPrior, Networks, fit_by_descent, fit_networks
from lfp_lightning.theory.lyapunov_laws import stability_threshold

LABELS = torch.tensor([0.5, -0.5])
# Too far from opposite for a network that keeps only a sign.
_UNEVEN_LABELS = torch.tensor([0.6, -0.3])
TOLERANCE = 0.1
COSINES = torch.tensor([0.0, 0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99])
_PLAIN, _HIGH_GAIN, _ASSUMED = "Drawn, gain 1", "Drawn, gain 2", "Drawn, with A1 and A2"
# A1: in no layer is one training input's state more than this many times as long as the other's.
_LENGTH_RATIO = 2.0
_NEIGHBOURHOOD = 0.8
# Corollary 1 names no kernel and no accuracy; a tenth of a label counts as agreement.
_KERNEL_ALLOWANCE = 0.05


def run(quick: bool = False, seed: int = 0) -> Outcome:
    generator, verdicts, figure = torch.Generator().manual_seed(seed), Verdicts(), style.new_figure(13.5, 8)
    panels = figure.subplots(2, 3).ravel()
    count, prologues = (250, (1, 4)) if quick else (4000, (1, 5, 15, 40))
    plain = _prior(4, 6 if quick else 10, 1.0)
    by_prologue = {length: _with_assumptions(plain, length, LABELS, count, generator) for length in prologues}
    uneven = {
        length: _with_assumptions(plain, length, _UNEVEN_LABELS, max(count // 2, 500), generator)
        for length in prologues
    }
    x = torch.eye(4)[:2]
    ensembles = {
        _PLAIN: _drawn(plain, LABELS, count, generator),
        _HIGH_GAIN: _drawn(_prior(3, 30 if quick else 60, 2.0), LABELS, count, generator),
        _ASSUMED: by_prologue[prologues[-1]],
        "SGD until it fits": fit_by_descent(
            plain.sample(count, seed=generator),
            x,
            LABELS,
            TOLERANCE,
            lr=0.1,
            batch_size=1,
            seed=generator,
            max_steps=200 if quick else 2000,
        ),
        "Many starts, 10 steps each": fit_by_descent(
            plain.sample(10 * count, seed=generator), x, LABELS, TOLERANCE, lr=0.2, max_steps=10
        ),
    }
    values = {
        "cosines": COSINES,
        "ensembles": _theorem_3(panels[0], panels[1], verdicts, ensembles),
        "prologue": _prologue(panels[2], verdicts, [(LABELS, by_prologue), (_UNEVEN_LABELS, uneven)]),
        "proposition_4": _proposition_4(panels[3], verdicts, ensembles[_PLAIN]),
        "corollary_1": _corollary_1(panels[4], verdicts, ensembles[_ASSUMED]),
    }
    _lemma_1(panels[5], verdicts, ensembles[_HIGH_GAIN])
    figure.suptitle("Hard-tanh networks that fit e₁ → ½ and e₂ → −½, asked about other unit vectors")
    notes = [
        "The chance of a training point's label rises with the cosine, however the networks are found. The output is "
        "nearly always a label only where the network keeps nothing but a sign and the labels are opposite, as at a "
        "high gain or, slowly, after a long prologue.",
        "The ensemble mean is close to a kernel-weighted mean of the labels. A plain sum of kernels overshoots.",
        "Proposition 4 holds for the signed coefficient, not for its magnitude. Lemma 1 holds before the activation.",
    ]
    return Outcome(verdicts.checks(), {"nearest-neighbour": figure}, values, notes)


def _prior(width: int, depth: int, gain: float, prologue: int = 0) -> NetworkPrior:
    # At the threshold gain the prologue neither shrinks nor stretches a typical input.
    gains = [stability_threshold(width)] * prologue + [gain] * depth
    widths = [width] * len(gains) + [1]
    return NetworkPrior(widths, activation="hardtanh", gain=gains, activate_output=True, linear_layers=prologue)


def _drawn(prior: NetworkPrior, labels: Tensor, count: int, generator: torch.Generator) -> Networks:
    x = torch.eye(prior.widths[0])[:2]
    return fit_networks(prior, x, labels, TOLERANCE, count, max_attempts=10**8, seed=generator).candidates


def _with_assumptions(
    plain: NetworkPrior, prologue: int, labels: Tensor, count: int, generator: torch.Generator
) -> Networks:
    networks = _drawn(_prior(plain.widths[0], plain.depth, 1.0, prologue), labels, count, generator)
    lengths = torch.stack([state.norm(dim=2) for state in networks.states(torch.eye(plain.widths[0])[:2])])
    return networks[(lengths.amax(2) <= _LENGTH_RATIO * lengths.amin(2)).all(0)]


def _queries(networks: Networks, first: Tensor, second: Tensor | float = 0.0) -> Tensor:
    """Unit vectors with these cosines to e₁ and e₂."""
    queries = torch.zeros(len(first), networks.prior.widths[0])
    queries[:, 0], queries[:, 1] = first, second
    queries[:, 2] = (1 - queries.square().sum(1)).clamp(min=0).sqrt()
    return queries


def _matches(networks: Networks, labels: Tensor = LABELS) -> Tensor:
    """Whether each output is each label, to the tolerance, of shape (networks, cosines, labels)."""
    return (networks(_queries(networks, COSINES)) - labels).abs() <= TOLERANCE


def _theorem_3(nearest: Axes, either: Axes, verdicts: Verdicts, ensembles: dict[str, Networks]) -> Values:
    values = {}
    for (name, networks), color in zip(ensembles.items(), style.SERIES, strict=False):
        matches = _matches(networks)
        first, any_label = matches[..., 0].double(), matches.any(2).double()
        nearest.plot(COSINES, first.mean(0), "o-", ms=4, color=color, label=name)
        either.plot(COSINES, any_label.mean(0), "o-", ms=4, color=color, label=name)
        verdicts.holds(f"{name}: P(y = y₁) never falls as the cosine rises", means_at_most(-first.diff(dim=1), 0.0))
        verdicts.control("it does not rise either", means_at_most(first[:, -1] - first[:, 0], 0.0))
        values[name] = {"networks": len(networks), "first_label": first.mean(0), "any_label": any_label.mean(0)}
    for axes, title, label in [
        (nearest, "Theorem 3: a near point's label is likelier", "P(output is e₁'s label)"),
        (either, "Theorem 3: is the output a training label?", "P(output is either label)"),
    ]:
        axes.set(title=title, xlabel="Cosine with e₁", ylabel=label, ylim=(0, 1.03))
    nearest.legend(fontsize=8, loc="upper left")
    either.legend(fontsize=7, loc="lower right")
    return values


def _prologue(axes: Axes, verdicts: Verdicts, series: list[tuple[Tensor, dict[int, Networks]]]) -> Values:
    values = {}
    for (labels, by_prologue), color in zip(series, (style.SERIES[2], style.SERIES[5]), strict=False):
        trials = np.array([len(networks) for networks in by_prologue.values()])
        hits = np.array([int(_matches(networks, labels)[:, 0].any(1).sum()) for networks in by_prologue.values()])
        shares, name = hits / trials, "Labels {:g} and {:g}".format(*labels.tolist())
        errors = np.sqrt(shares * (1 - shares) / trials)
        axes.errorbar(list(by_prologue), shares, errors, fmt="o-", ms=4, color=color, label=name)
        values[name] = {"lengths": list(by_prologue), "networks": trials, "any_label": shares}
        if labels is _UNEVEN_LABELS:
            claim = proportions(hits[-1], trials[-1], 0.9, side="at least")
            verdicts.rejected(f"Refuted: with A1, A2 and {name.lower()}, the output is a label (Theorem 3)", claim)
    axes.axhline(1, color=style.PREDICTION, label="The theorem's limit")
    axes.set(title="Theorem 3, with A1 and a longer prologue", xlabel="Linear layers at the start", ylim=(0, 1.03))
    axes.set_ylabel("P(output at e₃ is either label)")
    axes.legend(fontsize=8, loc="lower right")
    return values


def _proposition_4(axes: Axes, verdicts: Verdicts, networks: Networks) -> Values:
    """Draw and test Proposition 4: the chance that an input's first pre-activation lands near that of e₁.

    Given W e₁, the first pre-activation of h e₁ + √(1 − h²) e₃ is Gaussian, so its distance is non-central χ².
    """
    h = torch.linspace(-0.9, 0.9, 13)
    trained = _first_preactivation(networks, torch.eye(networks.prior.widths[0])[:1])
    near = ((_first_preactivation(networks, _queries(networks, h)) - trained).norm(dim=2) < _NEIGHBOURHOOD).double()

    def chance(h: Tensor) -> np.ndarray:
        width = networks.prior.widths[0]
        variance = (1 - h**2) * networks.prior.gains[0] ** 2 / width
        offset = (1 - h) ** 2 * trained.square().sum(2)
        return stats.ncx2.cdf(_NEIGHBOURHOOD**2 / variance, width, offset / variance).mean(0)

    axes.plot(h, chance(h), color=style.PREDICTION, label="Exact, with the signed h")
    axes.plot(h, chance(h.abs()), "--", color=style.REFERENCE, label="If only |h| mattered")
    axes.plot(h, near.mean(0), "o", ms=4, color=style.NETWORK, label=_PLAIN)
    axes.set(title="Proposition 4: the sign of h matters", xlabel="Coefficient h of e₁ in the input")
    axes.set_ylabel(f"P(first layer lands within {_NEIGHBOURHOOD} of e₁'s)")
    axes.legend(fontsize=8)
    verdicts.holds("Proposition 4, with the signed h", proportions(near.sum(0), len(near), chance(h)))
    verdicts.control("with |h|, as printed", proportions(near.sum(0), len(near), chance(h.abs())))
    return {"h": h, "measured": near.mean(0), "exact": chance(h)}


def _corollary_1(axes: Axes, verdicts: Verdicts, networks: Networks) -> Values:
    """Draw and test Corollary 1: the networks' mean output is a normalised kernel machine.

    Each training point's kernel is measured where the other's cosine is zero, and then predicts where neither is.
    For the labels ±½, the weighted mean Σ yⱼ kⱼ / Σ kⱼ is ½ tanh(½ ln k₁ − ½ ln k₂), so the two add up under artanh.
    """
    first, second = torch.cartesian_prod(*[torch.tensor([-0.7, -0.45, -0.2, 0.2, 0.45, 0.7])] * 2).unbind(1)
    zero = torch.zeros_like(first)
    both = networks(_queries(networks, first, second))[..., 0]
    alone = torch.stack([networks(_queries(networks, *pair))[..., 0] for pair in [(first, zero), (zero, second)]], 1)

    def weighted_mean(separate: Tensor) -> Tensor:
        return (2 * separate).atanh().sum(0).tanh() / 2

    # To first order in each network's deviation, so that the prediction's own sampling error counts too.
    centre = alone.mean(0)
    machine, pull_back = torch.func.vjp(weighted_mean, centre)[:2]
    gap = both - machine - ((alone - centre) * pull_back(torch.ones_like(machine))[0]).sum(1)
    axes.axline((0, 0), slope=1, color=style.PREDICTION, label="Equal")
    axes.plot(centre.sum(0), both.mean(0), "x", ms=4, color=style.REFERENCE, label="Σ yⱼ k(x·eⱼ)")
    axes.plot(machine, both.mean(0), "o", ms=4, color=style.NETWORK, label="Σ yⱼ k(x·eⱼ) / Σ k(x·eⱼ)")
    axes.set(title="Corollary 1: a normalised kernel machine", xlabel=f"Kernel machine, at {len(first)} inputs")
    axes.set_ylabel("Mean output of networks with A1 and A2")
    axes.legend(fontsize=8)
    agreement = means(gap, 0.0, allowance=_KERNEL_ALLOWANCE)
    verdicts.holds("Corollary 1: ensemble mean less a normalised kernel machine", agreement)
    nearest_label = LABELS[0] * (first - second).sign()
    verdicts.control("the mean is the nearest point's label", means(both, nearest_label, allowance=_KERNEL_ALLOWANCE))
    return {"largest_gap": gap.mean(0).abs().max(), "unnormalised": (both.mean(0) - centre.sum(0)).abs().max()}


def _lemma_1(axes: Axes, verdicts: Verdicts, networks: Networks) -> None:
    width = networks.prior.widths[0]
    deviation = networks.prior.gains[0] / math.sqrt(width)
    first, second, orthogonal = _first_preactivation(networks, torch.eye(width)[:3]).unbind(1)

    def normal(values: Tensor) -> Evidence:
        result = stats.kstest(values.flatten(), stats.norm(0, deviation).cdf)
        return Evidence(float(result.statistic), 0.0, float(result.pvalue))

    verdicts.holds("Lemma 1: an orthogonal input's pre-activation is normal (KS distance)", normal(orthogonal))
    verdicts.control("so is its activation", normal(orthogonal.clamp(-1, 1)))
    products = torch.cat([orthogonal * first, orthogonal * second], dim=1)
    verdicts.holds("Lemma 1: it is uncorrelated with the training inputs'", means(products, 0.0))
    grid = np.linspace(-4, 4, 200) * deviation
    axes.hist(orthogonal.flatten(), 40, density=True, color=style.NETWORK, alpha=0.6, label=_HIGH_GAIN)
    axes.plot(grid, stats.norm.pdf(grid, 0, deviation), color=style.PREDICTION, label="The prior")
    axes.set(
        title="Lemma 1: fitting leaves other directions alone", xlabel="First pre-activation of e₃", ylabel="Density"
    )
    axes.legend(fontsize=8)


def _first_preactivation(networks: Networks, x: Tensor) -> Tensor:
    return networks.layers(activated=False)[0](x.expand(len(networks), -1, -1))
