"""What our training costs beside a raw loop and beside Lightning's defaults.

CIFAR-10 is taken from the folder in the variable LFP_CIFAR10_DIR, by default ./data. wandb logs offline.
"""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import FrequencySpectrum, LyapunovExponents
from lfp_lightning.cli import main as lfp
from lfp_lightning.data import CIFAR10Data, SyntheticData
from lfp_lightning.models import ConvNet, TwoLayerNet
from lfp_lightning.runs.tracking import finish_wandb, start_wandb
from scripts.bench.cost.harness import Comparison, alternate, benchmark, seconds

CIFAR_ROUNDS = 3
UPDATES = 17_000
SMALL_WIDTH = 256


class _Clock(Callback):
    """Notes when each hook reaches it. One before and one after the diagnostics bracket the time that they take."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.times: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.times.append(time.perf_counter())

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.perf_counter())

    def on_train_epoch_end(self, *_: Any) -> None:
        if self.device != "cpu":
            torch.accelerator.synchronize(self.device)
        self.times.append(time.perf_counter())


def _conv_net() -> ConvNet:
    torch.manual_seed(0)
    return ConvNet(out_features=10, task="classification")


def _raw_epoch(model: ConvNet, data: CIFAR10Data, device: str) -> None:
    x, y = data.points()
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=1e-3)
    for rows in data.train_dataloader().sampler:  # only for the same order of batches
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows].to(device)), y[rows].to(device)).backward()
        optimizer.step()


def _lightning_epoch(model: ConvNet, data: CIFAR10Data, device: str, **options: Any) -> None:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator=device, devices=1, max_epochs=1, limit_val_batches=0, **{**quiet, **options})
    trainer.fit(model, data)


def _watched_epoch(model: ConvNet, data: CIFAR10Data, device: str) -> tuple[float, float, float]:
    """Seconds for the epoch with its reading, for the diagnostics within it, and for everything around it."""
    before, after = _Clock(device), _Clock(device)

    def run(folder: str) -> None:
        logger = start_wandb("offline", Path(folder), {})
        callbacks = [before, FrequencySpectrum(), LyapunovExponents(), after]
        _lightning_epoch(model, data, device, logger=logger, callbacks=callbacks)
        finish_wandb(logger, {}, failed=False)

    with tempfile.TemporaryDirectory() as folder:
        total = seconds(partial(run, folder), device)
    # The first batch holds the set-up and the reading at step 0.
    epoch = after.times[-1] - before.times[1]
    return epoch, sum(after.times[1:]) - sum(before.times[1:]), total - epoch


def _require_same_weights(one: LightningModule, other: LightningModule, tolerance: float) -> None:
    torch.testing.assert_close(one.cpu().state_dict(), other.cpu().state_dict(), rtol=tolerance, atol=tolerance)


@benchmark
def cifar10_epoch(device: str) -> list[Comparison]:
    torch.backends.cudnn.deterministic = True  # so that the three runs can be required to agree
    data = CIFAR10Data(os.environ.get("LFP_CIFAR10_DIR", "data"))
    data.setup()
    _lightning_epoch(_conv_net(), data, device, limit_train_batches=30)
    raw, whole_fit, watched = [], [], []
    for _ in range(CIFAR_ROUNDS):
        models = [_conv_net() for _ in range(3)]
        raw.append(seconds(partial(_raw_epoch, models[0], data, device), device))
        whole_fit.append(seconds(partial(_lightning_epoch, models[1], data, device), device))
        watched.append(_watched_epoch(models[2], data, device))
        for model in models[1:]:
            _require_same_weights(models[0], model, tolerance=0)
    epochs, inside, around = map(list, zip(*watched, strict=True))
    return [
        Comparison("CIFAR-10 epoch, no callbacks", "a raw torch loop on in-memory tensors", whole_fit, raw, 1.10),
        Comparison(
            "CIFAR-10 epoch with FrequencySpectrum and LyapunovExponents, logging to wandb",
            "the same epoch's time outside the callbacks",  # Two epochs differ by more than they take.
            epochs,
            [epoch - part for epoch, part in zip(epochs, inside, strict=True)],
            at_most=1.05,
            extra={
                "inside the callbacks": f"{statistics.median(inside):.2f} s an epoch",
                "set-up and closing figures": f"{statistics.median(around):.1f} s",
            },
        ),
    ]


def _lfp_fit(run_dir: Path, device: str, *arguments: str) -> None:
    where = [f"--run_dir={run_dir}", "--wandb=offline", f"--trainer.accelerator={device}", "--trainer.devices=1"]
    three_callbacks = ["--preset=synthetic", "--held_out=false", "--forecast=null"]
    if lfp(["fit", *three_callbacks, f"--model.width={SMALL_WIDTH}", *where, *arguments]):
        raise RuntimeError("lfp fit failed.")


def _megabytes(directory: Path) -> float:
    return sum(file.lstat().st_size for file in directory.rglob("*")) / 1e6


@benchmark
def full_batch_updates(device: str) -> Comparison:
    def defaults(folder: str, updates: int) -> TwoLayerNet:
        torch.manual_seed(0)
        model, points = TwoLayerNet(width=SMALL_WIDTH), TensorDataset(*SyntheticData().points())
        trainer = Trainer(max_epochs=updates, accelerator=device, devices=1, default_root_dir=folder)
        trainer.fit(model, DataLoader(points, batch_size=len(points)))
        return model

    with tempfile.TemporaryDirectory() as folder:
        run, trained = Path(folder, "run"), []
        _lfp_fit(Path(folder, "warm-up"), device, "--trainer.max_steps=100")
        defaults(folder, 100)
        ours, peer = alternate(
            lambda: _lfp_fit(run, device, f"--trainer.max_steps={UPDATES}"),
            lambda: trained.append(defaults(folder, UPDATES)),
            rounds=2,
            device=device,
            warm_up=0,
        )
        _require_same_weights(trained[0], TwoLayerNet.load_from_checkpoint(run / "checkpoints/last.ckpt"), 1e-5)
        size = _megabytes(run)
    return Comparison(
        f"{UPDATES:,} full-batch updates at width {SMALL_WIDTH}, by `lfp fit` with three callbacks and wandb",
        "Lightning's defaults at one batch an epoch, no callbacks",
        ours,
        peer,
        faster=2.5,
        extra={"on disk": f"{size:.1f} MB (target < 50 MB)"},
        holds=size < 50,
    )


@benchmark
def ten_times_the_epochs(device: str) -> Comparison:
    every_epoch = ("--data.repeats=10", *(f"--{name}.schedule=null" for name in ("spectrum", "lfp", "lyapunov")))
    with tempfile.TemporaryDirectory() as folder:
        long, short = Path(folder, "long"), Path(folder, "short")
        _lfp_fit(Path(folder, "warm-up"), device, *every_epoch, "--trainer.max_epochs=2")
        ours, peer = alternate(
            lambda: _lfp_fit(long, device, *every_epoch, "--trainer.max_epochs=1000"),
            lambda: _lfp_fit(short, device, *every_epoch, "--trainer.max_epochs=100"),
            rounds=2,
            device=device,
            warm_up=0,
        )
        sizes = f"{_megabytes(long):.1f} MB, against {_megabytes(short):.1f} MB"
    work = "`lfp fit` for 1,000 epochs, with three readings in each"
    return Comparison(work, "100 epochs", ours, peer, at_most=12, extra={"on disk": sizes})
