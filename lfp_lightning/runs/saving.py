"""Callbacks that keep a run's readings and its last checkpoint on disk while it trains."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.core.files import replacing
from lfp_lightning.record import save_records
from lfp_lightning.runs.directory import LAST_CHECKPOINT, READINGS

STEPS_KEY = "steps"
_WORKER_GRACE_SECONDS = 20


class _Pace:
    """Spaces out a job so that it takes about 1% of the run, however large its file grows."""

    def __init__(self) -> None:
        self._next = float("-inf")

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def job(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        end = time.monotonic()
        self._next = end + max(5.0, 100 * (end - start))


class SaveReadings(Callback):
    """Writes ``readings.pt`` after the first update, every few seconds, at the end and on an exception."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / READINGS
        self._pace = _Pace()
        self._training = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning does not call `on_exception` in spawned or forked workers, and they skip `atexit`.
        if multiprocessing.parent_process() is not None and trainer.strategy.launcher is not None:
            Finalize(None, self._save, (trainer,), exitpriority=0)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._training = True
        if self._pace.due:
            self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._save(trainer)
        # The parent of workers has seen nothing itself, and must let them write before it makes the report.
        for worker in getattr(trainer.strategy.launcher, "procs", ())[:1]:
            if isinstance(worker, BaseProcess):
                worker.join(_WORKER_GRACE_SECONDS)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = True  # also for a resumed run that had no step left
        self._save(trainer)
        # These metrics are all that spawned workers hand back to their parent.
        trainer.callback_metrics[STEPS_KEY] = torch.tensor(trainer.global_step)

    def _save(self, trainer: Trainer) -> None:
        with self._pace.job():
            if self._training and trainer.is_global_zero:
                callbacks = trainer.callbacks  # type: ignore[attr-defined]
                save_records([c.record for c in callbacks if isinstance(c, Diagnostic)], self._path)
                for logger in trainer.loggers:
                    logger.save()


class SaveLastCheckpoint(Checkpoint):
    """Writes ``checkpoints/last.ckpt`` at the end of training, and after epochs unless it did so seconds ago."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / LAST_CHECKPOINT
        self._pace = _Pace()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.broadcast(self._pace.due):
            with self._pace.job():
                self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        # Lightning writes in the temporary folder and then moves, which across file systems is a copy over the target.
        if not trainer.is_global_zero:
            trainer.save_checkpoint(self._path, weights_only=False)  # joins the collectives, and writes nothing
            return
        with replacing(self._path) as partial:
            trainer.save_checkpoint(partial, weights_only=False)
