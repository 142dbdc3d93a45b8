"""A small training run with the features through which a careless callback changes the result."""

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset


class Subject(pl.LightningModule):
    """Regression on two inputs, with BatchNorm, dropout and Adam."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Linear(2, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2)),
            *(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        return nn.functional.mse_loss(self(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def subject_data(size: int = 47, seed: int = 0) -> Dataset:
    """Points of a regression on two inputs. The default size is odd, so two ranks get unequal shares of a probe."""
    x = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed)) * torch.tensor([2.0, 0.5])
    return TensorDataset(x, x[:, :1].sin() + 0.3 * x[:, 1:])


class SeedEachStep(pl.Callback):
    """A callback that seeds torch by the step, before each batch.

    Lightning does not checkpoint the generators, so only this lets a resumed run repeat an uninterrupted one.
    """

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        torch.default_generator.manual_seed(trainer.global_step)
