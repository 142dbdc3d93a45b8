"""A small regression whose every setting can be changed by hand, as a user would change it."""

from types import SimpleNamespace

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.harness import QUIET, seed
from tests.wandb_files import as_dict, records

OPTIONS = {"accelerator": "cpu", "enable_progress_bar": False, "limit_val_batches": 0}


class Net(pl.LightningModule):
    def __init__(self, lr=1e-3, decay=0.0, schedule=None, dropout=0.0, weight=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        self.log("fit", loss := F.mse_loss(self(batch[0]), batch[1]))
        if self.hparams.weight is None:
            return loss
        self.log("edge", edge := F.mse_loss(self(torch.ones(4, 2)), torch.full((4, 1), 3.0)))
        return loss + self.hparams.weight * edge

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        lr, schedulers = self.hparams.lr, torch.optim.lr_scheduler
        optimizer = torch.optim.AdamW(self.parameters(), lr, weight_decay=self.hparams.decay)
        if self.hparams.schedule is None:
            return optimizer
        scheduler = {
            "cycle": lambda: schedulers.OneCycleLR(optimizer, lr, total_steps=self.trainer.estimated_stepping_batches),
            "warm": lambda: schedulers.SequentialLR(
                optimizer, [schedulers.LinearLR(optimizer), schedulers.CosineAnnealingLR(optimizer, 9, lr / 9)], [4]
            ),
        }[self.hparams.schedule]()
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def points(count, seed, scale=1.0, shift=0.0):
    x = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return scale * x + shift, scale * (x[:, :1] - x[:, 1:].tanh()) + shift


def loaders(**units):
    """Five shuffled batches to an epoch."""
    train, val = (TensorDataset(*points(count, seed, **units)) for seed, count in enumerate((80, 64)))
    return DataLoader(train, 16, shuffle=True), DataLoader(val, 32)


def by_hand(build, train, callbacks=(), steps=12):
    """The user's own run."""
    seed(0)
    module = build()
    trainer = pl.Trainer(max_steps=steps, callbacks=list(callbacks), **OPTIONS | QUIET)
    trainer.fit(module, train)
    return module.eval()


@torch.no_grad()
def error_of(module, x, y):
    return float((module(x) - y).square().mean().sqrt() / y.std(correction=0))


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance)


def read_runs(folder):
    """Every offline wandb run beneath the folder."""
    for path in sorted(folder.rglob("offline-run-*/run-*.wandb")):
        stored = list(records(path))
        run = next(one.run for one in stored if one.HasField("run"))
        yield SimpleNamespace(
            name=run.display_name,
            project=run.project,
            group=run.run_group,
            config=as_dict(run.config.update),
            rows=[as_dict(one.history.item) for one in stored if one.HasField("history")],
            summary=as_dict([item for one in stored for item in one.summary.update]),
        )
