"""Small Trainers and diagnostics for the tests of models, data and runs."""

import json
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback, Trainer

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.data import SyntheticData
from lfp_lightning.models import MLP
from lfp_lightning.runs import train

FILES = {"checkpoints", "config.yaml", "metrics.csv", "readings.pt", "report.html", "summary.json"}


def quiet_trainer(*, devices=1, **options):
    defaults = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = "auto" if devices == 1 else "ddp_fork"
    return Trainer(
        accelerator="cpu", devices=devices, strategy=strategy, enable_model_summary=False, **{**defaults, **options}
    )


class OutputSize(Diagnostic):
    """The root mean square of the output."""

    default_name = "size"

    def measure(self, model, probe):
        return {"rms": float(model(probe.x).square().mean().sqrt())}


def run(*callbacks, model=None, data=None, **options):
    """Three epochs of four steps."""
    torch.manual_seed(0)
    options = {"run_dir": "out/run", "wandb": "disabled", "max_epochs": 3, "accelerator": "cpu", **options}
    data = data or SyntheticData(batch_size=12)
    return train(model or MLP(1, hidden=[4]), data, callbacks=[OutputSize(), *callbacks], **options)


def summary(directory="out/run"):
    return json.loads(Path(directory, "summary.json").read_text(), parse_constant=pytest.fail)


def files(directory):
    return {path.name for path in Path(directory).iterdir()}


class AtStep(Callback):
    def __init__(self, step, action, rank=None):
        self.step, self.action, self.rank = step, action, rank

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step and self.rank in (None, trainer.global_rank):
            self.action()
