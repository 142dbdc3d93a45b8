"""The planted faults. Each is a healthy recipe with one thing changed, by an amount that the seed draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from lfp_lightning.models import CoordinateNet
from scripts.bench.networks import Apply, FilterNet, NBeats, at_resolution, convolutional, mlp, scaled_mlp

LOOKBACK, HORIZON = 72, 48
FAULTS = (
    *("healthy", "still_learning", "not_learning", "unstable"),
    *("too_smooth", "too_rough", "overfitting", "term_imbalance"),
)

# Each takes a scale. Those of the image networks are matched, so that one number means about the same bandwidth.
# The last of each problem was not used to set the diagnosis's thresholds.
NETWORKS: dict[str, dict[str, Callable[[float], nn.Module]]] = {
    "image": {
        "siren": lambda scale: CoordinateNet(scale=scale, hidden=[64, 64]).layers,
        "fourier": lambda scale: CoordinateNet(kind="fourier", scale=scale / 12, hidden=[64, 64]).layers,
        "filter": FilterNet,
    },
    "pinn": {
        "tanh": lambda scale: scaled_mlp(scale, nn.Tanh),
        "sine": lambda scale: scaled_mlp(scale, lambda: Apply(torch.sin)),
    },
    "series": {
        "mlp": lambda scale: at_resolution(mlp([LOOKBACK, 128, 128, HORIZON], nn.ReLU), HORIZON, scale),
        "backcast": lambda scale: at_resolution(NBeats(LOOKBACK, HORIZON, [96, 96], 2), HORIZON, scale),
    },
    "digits": {
        "mlp": lambda scale: mlp([64, 128, 128, 10], nn.ReLU),
        "conv": lambda scale: convolutional(),
    },
}


@dataclass(frozen=True)
class Case:
    """One training. ``fault`` is the diagnosis that it should get."""

    problem: str
    network: str
    seed: int
    fault: str
    lr: float
    steps: int
    scale: float = 1.0
    boundary_weight: float = 1.0
    examples: int = 0
    noise: float = 0.0


def _recipes(problem: str, network: str, seed: int) -> Iterator[Case]:
    generator = np.random.default_rng([seed, sum(map(ord, problem + network))])

    def between(low: float, high: float) -> float:
        return float(f"{np.exp(generator.uniform(np.log(low), np.log(high))):.2g}")

    if problem == "image":
        lr = {"siren": 1e-3, "fourier": 5e-3, "filter": 1e-2}[network]
        healthy = Case(problem, network, seed, "healthy", lr, 500, scale=between(18, 26))
        yield replace(healthy, fault="too_smooth", scale=between(0.7, 1.5))
        yield replace(healthy, fault="too_rough", scale=between(120, 250))
    elif problem == "pinn":
        healthy = Case(problem, network, seed, "healthy", 2e-3, 800, scale=between(7, 10), boundary_weight=100.0)
        yield replace(healthy, fault="term_imbalance", boundary_weight=between(1e-4, 1e-2))
        yield replace(healthy, fault="too_smooth", scale=between(0.05, 0.15), steps=400)
    elif problem == "series":
        healthy = Case(problem, network, seed, "healthy", 2e-3, 400, examples=1024, noise=0.05)
        yield replace(healthy, fault="overfitting", examples=int(between(64, 96)), noise=between(0.6, 0.9))
        yield replace(healthy, fault="too_smooth", scale=between(0.2, 0.3))
    else:
        healthy = Case(problem, network, seed, "healthy", 2e-3, 500, examples=1000)
        yield replace(healthy, fault="overfitting", examples=300, noise=between(0.3, 0.5))
    yield healthy
    yield replace(healthy, fault="still_learning", lr=healthy.lr / 5, steps=int(healthy.steps * between(0.08, 0.16)))
    yield replace(healthy, fault="not_learning", lr=0.0 if seed % 2 else between(1e-9, 1e-8), steps=200)
    yield replace(healthy, fault="unstable", lr=healthy.lr * between(100, 300), steps=300)


def cases(seeds: range, unused_networks: bool) -> list[Case]:
    """Every fault of every problem, for each seed."""
    return [
        case
        for seed in seeds
        for problem, networks in NETWORKS.items()
        for network in list(networks)[: None if unused_networks else -1]
        for case in _recipes(problem, network, seed)
    ]


SETS = {"tuning": cases(range(3), unused_networks=False), "fresh": cases(range(102, 104), unused_networks=True)}
