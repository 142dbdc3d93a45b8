"""The four problems: photographs, Poisson's equation, seasonal series and handwritten digits.

The photographs are those that scikit-image ships, and the digits are scikit-learn's copy of the UCI optical digits,
collected and labelled by E. Alpaydin and C. Kaynak.
"""

import math
from importlib.resources import files

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from sklearn.datasets import load_digits
from torch import Tensor

from lfp_lightning import observe
from lfp_lightning.data import ImageData, SupervisedData
from lfp_lightning.data.loader import Batch
from scripts.diagnosis_benchmark.cases import Case
from scripts.diagnosis_benchmark.networks import HORIZON, LOOKBACK, NETWORKS

# The fresh seeds fall on the last two, which no threshold has seen.
_PHOTOGRAPHS = (
    *("camera.png", "chelsea.png", "rocket.jpg", "coins.png", "astronaut.png", "coffee.png"),
    *("motorcycle_left.png", "moon.png"),
)


class Splits(SupervisedData):
    def __init__(self, splits: dict[str, Batch], batch_size: int | None, case: Case) -> None:
        super().__init__(batch_size=batch_size, repeats=case.steps, seed=case.seed)
        self._given = splits

    def load(self) -> dict[str, Batch]:
        return self._given


class Regression(LightningModule):
    """A network under Adam and the mean squared error."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, self.network = case, NETWORKS[case.problem][case.network](case.scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return F.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Lightning serves held-out data only to a module that has this method."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.case.lr)

    def test_error(self, x: Tensor, y: Tensor) -> float:
        """What following the advice should lower."""
        return float(F.mse_loss(self(x), y).sqrt())


class Classifier(Regression):
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_error(self, x: Tensor, y: Tensor) -> float:
        return float((self(x).argmax(1) != y).double().mean())


class Poisson(Regression):
    """u″ = f on [−1, 1], with u given at both ends. The diagnostics never see the exact solution."""

    def solution(self, x: Tensor, derivative: int = 0) -> Tensor:
        waves = ((1.0, math.pi), (0.05, (8 + self.case.seed % 3) * math.pi))
        line = 0 * x if derivative else 0.5 + x
        return line + sum(a * (-k * k) ** (derivative // 2) * torch.sin(k * x) for a, k in waves)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        x, ends = batch[0].detach().requires_grad_(), torch.tensor([[-1.0], [1.0]])
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        equation, boundary = curvature - self.solution(x.detach(), 2), self(ends) - self.solution(ends)
        observe(equation, inputs=x, name="equation")
        observe(boundary, inputs=ends, name="boundary")
        return equation.square().mean() + self.case.boundary_weight * boundary.square().mean()

    def test_error(self, x: Tensor, y: Tensor) -> float:
        return super().test_error(x, self.solution(x))


def _windows(count: int, noise: float, seed: int, generator: torch.Generator) -> Batch:
    periods = torch.tensor([(48.0, 12.0, 4.0), (36.0, 9.0, 5.0), (24.0, 14.0, 3.5)][seed % 3])
    phases = 2 * math.pi * torch.rand(count, 1, 3, generator=generator)
    waves = torch.sin(2 * math.pi * torch.arange(LOOKBACK + HORIZON)[:, None] / periods + phases)
    series = waves @ torch.tensor([1.0, 0.6, 0.4]) + noise * torch.randn(waves.shape[:2], generator=generator)
    return series[:, :LOOKBACK], series[:, LOOKBACK:]


def _digits(case: Case, generator: torch.Generator) -> dict[str, Batch]:
    x, y = (torch.from_numpy(part) for part in load_digits(return_X_y=True))
    val, test, train = torch.randperm(len(x), generator=generator).tensor_split([350, 750])
    x, train = x.float() / 16, train[: case.examples]
    wrong = torch.rand(len(train), generator=generator) < case.noise
    labels = torch.randint(10, (len(train),), generator=generator).where(wrong, y[train])
    return {"train": (x[train], labels), "val": (x[val], y[val]), "test": (x[test], y[test])}


def build(case: Case) -> tuple[Regression, SupervisedData]:
    """The untrained model and its data. The diagnosis reads "train" and "val", and advice is scored on "test"."""
    torch.manual_seed(case.seed)
    generator = torch.Generator().manual_seed(case.seed)
    if case.problem == "image":
        path = files("skimage") / "data" / _PHOTOGRAPHS[case.seed % len(_PHOTOGRAPHS)]
        picture = ImageData(str(path), size=48, test_fraction=0.25, gray=True, seed=case.seed)
        x, y = picture.points("test")
        splits = {"train": picture.points(), "val": (x[::2], y[::2]), "test": (x[1::2], y[1::2])}
        return Regression(case), Splits(splits, None, case)
    if case.problem == "pinn":
        points = [2 * torch.rand(128, 1, generator=generator) - 1 for _ in range(2)]
        points.insert(0, (torch.arange(128)[:, None] + 0.5) / 64 - 1)
        splits = {name: (x, 0 * x) for name, x in zip(("train", "val", "test"), points, strict=True)}
        return Poisson(case), Splits(splits, None, case)
    if case.problem == "series":
        sizes = {"val": 128, "test": 256, "train": case.examples}
        splits = {name: _windows(size, case.noise, case.seed, generator) for name, size in sizes.items()}
        return Regression(case), Splits(splits, 64, case)
    return Classifier(case), Splits(_digits(case, generator), 64, case)
