"""The training runs that the files in stored/ were made on. The pickles name these classes, so they stay here."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.models import MLP, TwoLayerNet
from lfp_lightning.testing.subject import Subject, subject_data

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Pinn(pl.LightningModule):
    """u″ = −sin x, with u(0) = 0."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x = batch[0].detach().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + x.sin()).square().mean() + self(torch.zeros(1, 1)).square().sum()

    configure_optimizers = Subject.configure_optimizers


def sines(count, shift=0.0):
    x = (torch.arange(count)[:, None] + shift) * (2 * torch.pi / count) - torch.pi
    return TensorDataset(x, x.sin() + 0.5 * (3 * x).sin())


def picture():
    x = torch.cartesian_prod(*[torch.linspace(-1, 1, 12)] * 2)
    return TensorDataset(x, (3 * x[:, :1]).sin() * (2 * x[:, 1:]).cos())


# The model, its training data, its validation data and the batch size.
PROBLEMS = {
    "sines": lambda: (MLP(1, hidden=[16], activation="tanh", lr=0.01), sines(32), sines(32, 0.5), 32),
    "subject": lambda: (Subject(), subject_data(), None, 16),
    "two-layer": lambda: (TwoLayerNet(width=32), sines(24), sines(24, 0.5), 24),
    "pinn": lambda: (Pinn(), sines(32), None, 32),
    "picture": lambda: (MLP(2, hidden=[8], activation="tanh", lr=0.01), picture(), None, 144),
}


def train(problem, callbacks, steps, ckpt_path=None):
    """Seeds, then builds and trains; returns the module, whose `.trainer` is the Trainer."""
    torch.manual_seed(0)
    model, training, validation, batch_size = PROBLEMS[problem]()
    trainer = pl.Trainer(callbacks=list(callbacks), max_steps=steps, max_epochs=-1, accelerator="cpu", **QUIET)
    loaders = [data and DataLoader(data, batch_size) for data in (training, validation)]
    trainer.fit(model, *loaders, ckpt_path=ckpt_path)
    return model
