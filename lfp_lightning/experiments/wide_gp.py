"""Wide networks that fit by chance, or by training, are Gaussian processes, but not the same one (Propositions 1-3)."""

import math

import numpy as np
import torch
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor

from lfp_lightning.experiments.outcome import Outcome
from lfp_lightning.experiments.statistics import Evidence, Verdicts, means, proportions
from lfp_lightning.report import style
from lfp_lightning.simplicity import Fits, NetworkPrior, Networks, fit_by_descent, fit_networks
from lfp_lightning.theory.gaussian_process import Gaussian, nngp_posterior, ntk_ensemble

X, Y = torch.tensor([[-1.0], [1.0]]), torch.tensor([1.0, -0.5])
QUERIES = torch.tensor([[-2.0], [0.0], [3.0]])
_GRID = torch.linspace(-3, 3, 61)[:, None]
_TRAINED_TO = 1e-3
# Finite width moves each moment by O(1/width) of its scale. This many times that is allowed.
_WIDTH_ALLOWANCE = 4


def run(quick: bool = False, seed: int = 0) -> Outcome:
    width, count, tolerance = (128, 6000, 0.3) if quick else (256, 10_000, 0.1)
    prior = NetworkPrior([1, width, 1], gain=[1, math.sqrt(2)], bias_std=[1, 0])
    generator = torch.Generator().manual_seed(seed)
    fits = fit_networks(prior, X, Y, tolerance, count, seed=generator)
    ensembles = {"Rejection sampling": fits.candidates} | {
        name: fit_by_descent(prior.sample(count, seed=generator), X, Y, _TRAINED_TO, lr=lr, last_layer_only=last)
        for name, last, lr in [("Last layer trained", True, 0.8), ("All layers trained", False, 0.4)]
    }

    def theories(queries: Tensor) -> list[Gaussian]:
        kernels = prior.kernels(torch.cat([X, queries]))
        within_tolerance = nngp_posterior(kernels, Y, noise_variance=tolerance**2 / 3)
        return [within_tolerance, nngp_posterior(kernels, Y), ntk_ensemble(kernels, Y)]

    verdicts, figure = Verdicts(), style.new_figure(11, 7)
    panels = figure.subplots(2, 2).ravel()
    values: dict[str, object] = {"width": width, "networks": count, "tolerance": tolerance, "queries": QUERIES[:, 0]}
    at_queries, on_grid = theories(QUERIES), theories(_GRID)
    for index, (name, networks) in enumerate(ensembles.items()):
        law, rival = ("NTK ensemble", "NNGP posterior") if index == 2 else ("NNGP posterior", "NTK ensemble")
        own, other = at_queries[index], at_queries[1 if index == 2 else 2]
        outputs = networks(QUERIES)[..., 0].double()
        verdicts.holds(f"{name}: means of the {law}", _means(outputs, own, width))
        verdicts.holds(f"{name}: covariances of the {law}", _covariances(outputs, own, width))
        verdicts.control(f"{name.lower()} has the {rival}'s means", _means(outputs, other, width))
        _draw_ensemble(panels[index], networks, (law, on_grid[index]), (rival, on_grid[1 if index == 2 else 2]))
        panels[index].set_title(name)
        values[name] = {
            "networks": len(networks),
            "mean": outputs.mean(0),
            "variance": outputs.var(0),
            "theory_mean": own.mean,
            "theory_variance": own.covariance.diagonal(),
        }
    values["attempts"] = _attempts(panels[3], verdicts, fits, prior, tolerance)
    figure.suptitle(f"{count:,} two-layer ReLU networks of width {width}, made to fit two points")
    note = (
        "Propositions 1 and 2 give trained and sampled networks one distribution. They differ: sampling, like training "
        "the last layer, gives the NNGP posterior, and training all layers gives the NTK ensemble."
    )
    return Outcome(verdicts.checks(), {"wide-gp": figure}, values, [note])


def _means(outputs: Tensor, theory: Gaussian, width: int) -> Evidence:
    return means(outputs, theory.mean, allowance=_WIDTH_ALLOWANCE / width * theory.covariance.diagonal().sqrt())


def _covariances(outputs: Tensor, theory: Gaussian, width: int) -> Evidence:
    rows, columns = torch.triu_indices(*theory.covariance.shape)
    centred, deviation = outputs - outputs.mean(0), theory.covariance.diagonal().sqrt()
    allowance = _WIDTH_ALLOWANCE / width * deviation[rows] * deviation[columns]
    return means(centred[:, rows] * centred[:, columns], theory.covariance[rows, columns], allowance=allowance)


def _attempts(axes: Axes, verdicts: Verdicts, fits: Fits, prior: NetworkPrior, tolerance: float) -> dict[str, float]:
    nodes, weights = np.polynomial.legendre.leggauss(8)
    box = Y.numpy() + tolerance * np.stack(np.meshgrid(nodes, nodes), axis=-1)
    chance = tolerance**2 * weights @ stats.multivariate_normal(cov=prior.kernels(X).nngp.numpy()).pdf(box) @ weights
    edges = np.unique(np.round(np.linspace(0.1, 5, 15) / fits.acceptance_rate))
    longer, count = (fits.attempts[:, None] > edges).sum(0), len(fits.attempts)
    allowance = _WIDTH_ALLOWANCE / prior.widths[1] / chance
    verdicts.holds(
        "The mean number of attempts is the Gaussian one", means(fits.attempts, 1 / chance, allowance=allowance)
    )
    geometric, evenly_spread = (1 - fits.acceptance_rate) ** edges, (1 - edges * fits.acceptance_rate / 2).clip(min=0)
    verdicts.holds("Proposition 3: the number of attempts is geometric", proportions(longer, count, geometric))
    verdicts.control("it is uniform, with the same mean", proportions(longer, count, evenly_spread))
    axes.semilogy(edges, (1 - chance) ** edges, color=style.PREDICTION, label=f"Geometric, at theory's {chance:.3%}")
    axes.semilogy(
        edges, longer / count, "o", ms=4, color=style.NETWORK, label=f"Measured: {fits.acceptance_rate:.3%} fit"
    )
    axes.set(title="Attempts until a network fits", xlabel="Attempts", ylabel="Share of searches that take longer")
    axes.legend(fontsize=8)
    return {"acceptance_rate": fits.acceptance_rate, "theory_rate": chance}


def _draw_ensemble(axes: Axes, networks: Networks, own: tuple[str, Gaussian], rival: tuple[str, Gaussian]) -> None:
    grid, (law, theory) = _GRID[:, 0], own
    spread = theory.covariance.diagonal().clamp(min=0).sqrt()
    axes.fill_between(grid, theory.mean - spread, theory.mean + spread, color=style.PREDICTION, alpha=0.15, lw=0)
    axes.plot(grid, theory.mean, color=style.PREDICTION, label=f"{law}: mean ± deviation")
    axes.plot(grid, rival[1].mean, "--", color=style.REFERENCE, label=f"{rival[0]}: mean")
    outputs = networks(_GRID[::5])[..., 0]
    label = "Networks: mean ± deviation"
    axes.errorbar(grid[::5], outputs.mean(0), outputs.std(0), fmt="o", ms=3, lw=1, color=style.NETWORK, label=label)
    axes.plot(X[:, 0], Y, "x", ms=9, color=style.TARGET, label="Training points", zorder=5)
    axes.set(xlabel="Input x", ylabel="Output")
    axes.legend(fontsize=8)
