"""The three things that a plugin must do: leave training alone, resume, and agree across ranks."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from lfp_lightning.callbacks import Diagnostic
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.record import Reading
from lfp_lightning.testing.processes import cpu_ddp
from lfp_lightning.testing.subject import SeedEachStep, Subject, subject_data

_EPOCHS = 3
_BATCHES = 3
_BATCH_SIZE = 8
_QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def check_plugin(
    plugin: Callable[[], Diagnostic], module: Callable[[], pl.LightningModule] = Subject, data: Dataset | None = None
) -> None:
    """Train briefly on the CPU, and raise AssertionError with the cause if the plugin is not safe in a real run.

    In a script on macOS, on Windows or with a GPU, call this under ``if __name__ == "__main__"``.

    Args:
        plugin: Makes a new instance: the class itself, or a function that passes its arguments.
        module: Makes the module to train. By default a small regressor with BatchNorm and dropout.
        data: Its training set.
    """
    runs = _Runs(module, subject_data() if data is None else data)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's thread pool does not survive a fork
    try:
        with tempfile.TemporaryDirectory() as folder:
            _check_training_is_unchanged(plugin, runs)
            _check_resume(plugin, runs, Path(folder, "halfway.ckpt"))
            _check_two_ranks(plugin, runs)
    finally:
        torch.set_num_threads(threads)


class _Runs:
    def __init__(self, module: Callable[[], pl.LightningModule], data: Dataset) -> None:
        self._module, self._data = module, data

    def fit(self, *callbacks: pl.Callback, checkpoint: Path | None = None, **settings: Any) -> tuple[pl.Trainer, list]:
        """Train a new module, and return its Trainer and the next number from each global generator."""
        settings = {"max_epochs": _EPOCHS, "limit_train_batches": _BATCHES, "limit_val_batches": 0} | settings
        settings |= dict.fromkeys(_QUIET, False)
        with borrowed_randomness(0):
            trainer = pl.Trainer(accelerator="cpu", callbacks=list(callbacks), **settings)
            repeatable = any(isinstance(callback, SeedEachStep) for callback in callbacks)
            trainer.fit(self._module(), DataLoader(self._data, _BATCH_SIZE, not repeatable), ckpt_path=checkpoint)
            following = [torch.rand(()).item(), np.random.random(), random.random()]  # noqa: NPY002
        for callback in callbacks:
            if isinstance(callback, Diagnostic) and callback.failures:
                raise AssertionError(f"A reading failed: {callback.failures[0]}")
        return trainer, following


def _check_training_is_unchanged(plugin: Callable[[], Diagnostic], runs: _Runs) -> None:
    (plain, plain_numbers), (watched, watched_numbers) = runs.fit(), runs.fit(plugin())
    weights = watched.lightning_module.state_dict()
    changed = [name for name, one in plain.lightning_module.state_dict().items() if not torch.equal(one, weights[name])]
    if changed or plain_numbers != watched_numbers:
        raise AssertionError(
            f"The plugin changes training: {', '.join(changed) or 'the random numbers'} differ from an unwatched run. "
            "Work on copies of the weights, and keep your code in Diagnostic's methods rather than Lightning's hooks."
        )


def _check_resume(plugin: Callable[[], Diagnostic], runs: _Runs, checkpoint: Path) -> None:
    whole, resumed = plugin(), plugin()
    runs.fit(SeedEachStep(), whole)
    runs.fit(SeedEachStep(), plugin(), max_epochs=1)[0].save_checkpoint(checkpoint)
    runs.fit(SeedEachStep(), resumed, checkpoint=checkpoint)
    if difference := first_difference(resumed.history, whole.history):
        raise AssertionError(
            f"A resumed history differs from an uninterrupted one, {difference}. "
            "Return whatever the plugin remembers from get_state(), and take it back in set_state()."
        )


def _check_two_ranks(plugin: Callable[[], Diagnostic], runs: _Runs) -> None:
    alone, shared = plugin(), plugin()
    runs.fit(alone, max_epochs=1)
    runs.fit(shared, max_epochs=1, devices=2, strategy=cpu_ddp())
    # Later readings are of different weights, since two ranks see other batches than one.
    if difference := first_difference(shared.history[:1], alone.history[:1]):
        raise AssertionError(
            f"The same weights read differently on two ranks than on one, {difference}. "
            "Use the whole probe, or split it with self.map_rows, and draw no random numbers that depend on the split."
        )


def first_difference(found: list[Reading], expected: list[Reading], tolerance: float = 1e-4) -> str | None:
    """Where two histories first differ by more than rounding, in words."""
    steps = [[reading["step"] for reading in history] for history in (found, expected)]
    if steps[0] != steps[1]:
        return f"with readings at steps {steps[0]} rather than {steps[1]}"
    for one, other in zip(found, expected, strict=True):
        for key in sorted(one.keys() | other.keys()):
            if not _close(one.get(key), other.get(key), tolerance):
                return f"first in {key!r} at step {one['step']}: {one.get(key)} against {other.get(key)}"
    return None


def _close(one: object, other: object, tolerance: float) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_close(one[key], other[key], tolerance) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(_close(a, b, tolerance) for a, b in zip(one, other, strict=True))
    if not (isinstance(one, float | torch.Tensor) and isinstance(other, float | torch.Tensor)):
        return type(one) is type(other) and one == other
    a, b = (torch.as_tensor(value, dtype=torch.complex128) for value in (one, other))
    # Small entries of an array carry the rounding of its large ones.
    scale = max([1e-2, *b[b.isfinite()].abs().tolist()])
    return a.shape == b.shape and bool(
        ((a == b) | (a.isnan() & b.isnan()) | ((a - b).abs() <= tolerance * scale)).all()
    )
