"""The four problems in which faults are planted: photographs, Poisson's equation, seasonal series and digits.

The photographs are those that scikit-image ships, and the digits are scikit-learn's copy of the UCI optical digits,
collected and labelled by E. Alpaydin and C. Kaynak.
"""

import math
from functools import partial
from importlib.resources import files

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from lfp_lightning import observe
from lfp_lightning.data import ImageData
from scripts.bench.problem import Loss, Points, Problem, cross_entropy, curvature, squared_error
from scripts.bench.problems.faults import HORIZON, LOOKBACK, NETWORKS, Case

# The fresh seeds fall on the last two, which no threshold has seen.
_PHOTOGRAPHS = (
    *("camera.png", "chelsea.png", "rocket.jpg", "coins.png", "astronaut.png", "coffee.png"),
    *("motorcycle_left.png", "moon.png"),
)


def _solution(x: Tensor, seed: int, derivative: int = 0) -> Tensor:
    waves = ((1.0, math.pi), (0.05, (8 + seed % 3) * math.pi))
    line = 0 * x if derivative else 0.5 + x
    return line + sum(a * (-k * k) ** (derivative // 2) * torch.sin(k * x) for a, k in waves)


def _poisson(case: Case, network: nn.Module, x: Tensor, _: Tensor) -> Tensor:
    """u″ = f on [−1, 1], with u given at both ends. The diagnostics never see the exact solution."""
    x, ends = x.detach().requires_grad_(), torch.tensor([[-1.0], [1.0]])
    equation = curvature(network, x) - _solution(x.detach(), case.seed, 2)
    boundary = network(ends) - _solution(ends, case.seed)
    observe(equation, inputs=x, name="equation")
    observe(boundary, inputs=ends, name="boundary")
    return equation.square().mean() + case.boundary_weight * boundary.square().mean()


def _windows(count: int, noise: float, seed: int, generator: torch.Generator) -> Points:
    periods = torch.tensor([(48.0, 12.0, 4.0), (36.0, 9.0, 5.0), (24.0, 14.0, 3.5)][seed % 3])
    phases = 2 * math.pi * torch.rand(count, 1, 3, generator=generator)
    waves = torch.sin(2 * math.pi * torch.arange(LOOKBACK + HORIZON)[:, None] / periods + phases)
    series = waves @ torch.tensor([1.0, 0.6, 0.4]) + noise * torch.randn(waves.shape[:2], generator=generator)
    return series[:, :LOOKBACK], series[:, LOOKBACK:]


def _digits(case: Case, generator: torch.Generator) -> dict[str, Points]:
    x, y = (torch.from_numpy(part) for part in load_digits(return_X_y=True))
    val, test, train = torch.randperm(len(x), generator=generator).tensor_split([350, 750])
    x, train = x.float() / 16, train[: case.examples]
    wrong = torch.rand(len(train), generator=generator) < case.noise
    labels = torch.randint(10, (len(train),), generator=generator).where(wrong, y[train])
    return {"train": (x[train], labels), "val": (x[val], y[val]), "test": (x[test], y[test])}


def _splits(case: Case, generator: torch.Generator) -> dict[str, Points]:
    if case.problem == "image":
        path = files("skimage") / "data" / _PHOTOGRAPHS[case.seed % len(_PHOTOGRAPHS)]
        picture = ImageData(str(path), size=48, test_fraction=0.25, gray=True, seed=case.seed)
        x, y = picture.points("test")
        return {"train": picture.points(), "val": (x[::2], y[::2]), "test": (x[1::2], y[1::2])}
    if case.problem == "pinn":
        val, test = (2 * torch.rand(128, 1, generator=generator) - 1 for _ in range(2))
        train = (torch.arange(128)[:, None] + 0.5) / 64 - 1
        return {"train": (train, 0 * train), "val": (val, 0 * val), "test": (test, _solution(test, case.seed))}
    if case.problem == "series":
        sizes = {"val": 128, "test": 256, "train": case.examples}
        return {name: _windows(size, case.noise, case.seed, generator) for name, size in sizes.items()}
    return _digits(case, generator)


def build(case: Case) -> Problem:
    """The case's untrained network and its data."""
    torch.manual_seed(case.seed)
    splits = _splits(case, torch.Generator().manual_seed(case.seed))
    losses: dict[str, Loss] = {"pinn": partial(_poisson, case), "digits": cross_entropy}
    return Problem(
        case.network,
        NETWORKS[case.problem][case.network](case.scale),
        splits["train"],
        case.lr,
        case.steps,
        batch_size=None if case.problem in ("image", "pinn") else 64,
        loss=losses.get(case.problem, squared_error),
        val=splits["val"],
        test=splits["test"],
        repeats=case.steps,
        order=case.seed,
    )
