"""Lyapunov exponents beside lyapynov, and beside themselves at ten times the depth and the probe."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lfp_lightning.measure.jacobians.lyapunov import Method, lyapunov_exponents, random_block
from lfp_lightning.models import DeepNarrowNet
from scripts.bench.cost.harness import Comparison, alternate, benchmark

WIDTH, DEPTH, INPUTS = 64, 100, 256
# Ten times the work may take ten times as long, and a fifth more for the caches that it outgrows.
_LINEAR_GROWTH = 12


def problem(depth: int, inputs: int, device: str) -> tuple[list[nn.Module], Tensor]:
    torch.manual_seed(0)
    return list(DeepNarrowNet(WIDTH, WIDTH, depth).hidden.to(device)), torch.randn(inputs, WIDTH).to(device)


def by_lyapynov(weights: list[np.ndarray], x: np.ndarray, first_weights: np.ndarray, k: int) -> np.ndarray:
    """With analytic Jacobians, and with its own routine for the top exponent alone."""
    import lyapynov

    def step(state: np.ndarray, layer: int) -> np.ndarray:
        return np.tanh(weights[layer] @ state)

    def jacobian(first: np.ndarray, state: np.ndarray, layer: int) -> np.ndarray:
        return (1 - step(state, layer) ** 2)[:, None] * (weights[layer] if layer else first)

    systems = (
        lyapynov.DiscreteDS(row, 0, step, partial(jacobian, first)) for row, first in zip(x, first_weights, strict=True)
    )
    if k == 1:
        return np.array([[lyapynov.mLCE(system, 0, len(weights), False)] for system in systems])
    return np.array([lyapynov.LCE(system, k, 0, len(weights), False) for system in systems])


@benchmark
def lyapunov_beside_lyapynov(device: str) -> list[Comparison]:
    layers, x = problem(DEPTH, INPUTS, device)
    weights = [next(layer.parameters()).detach().double().cpu().numpy() for layer in layers]
    rows = x.double().cpu().numpy()
    # lyapynov starts from the coordinate axes. Turning them onto our first directions makes the answers comparable.
    turns = torch.linalg.qr(random_block(range(INPUTS), 0, torch.device("cpu"), WIDTH, WIDTH).mT).Q.numpy()
    first_weights = weights[0] @ turns
    reference = by_lyapynov(weights, rows, first_weights, WIDTH)
    comparisons = []
    for k, faster in [(1, 25.0), (8, 6.0), (WIDTH, 1.5)]:
        ours = partial(lyapunov_exponents, layers, x, k=k, method="qr")
        difference = np.abs(ours().per_input.cpu().numpy() - reference[:, :k]).max()
        if not difference < 1e-4:
            raise AssertionError(f"The top {k} exponents differ from lyapynov's by {difference:.1e}.")
        times = alternate(ours, partial(by_lyapynov, weights, rows, first_weights, k), rounds=5, device=device)
        work = f"Lyapunov, width {WIDTH}, depth {DEPTH}, {INPUTS} inputs, k = {k}"
        extra = {"largest difference": f"{difference:.0e}"}
        comparisons.append(Comparison(work, "lyapynov", *times, faster=faster, extra=extra))
    return comparisons


@benchmark
def lyapunov_at_ten_times_the_size(device: str) -> list[Comparison]:
    methods: list[Method] = ["qr", "finite_depth"]
    comparisons = []
    for method in methods:
        usual = partial(lyapunov_exponents, *problem(DEPTH, 32, device), method=method)
        for what, depth, inputs in [(f"depth {10 * DEPTH:,}", 10 * DEPTH, 32), ("320 inputs", DEPTH, 320)]:
            larger = partial(lyapunov_exponents, *problem(depth, inputs, device), method=method)
            times = alternate(larger, usual, rounds=5, device=device)
            beside = f"itself at depth {DEPTH} and 32 inputs"
            comparisons.append(Comparison(f"Top exponent by {method}, {what}", beside, *times, at_most=_LINEAR_GROWTH))
    return comparisons
