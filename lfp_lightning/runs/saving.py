"""Keeping a run's readings and its last checkpoint on disk while it trains."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from pathlib import Path

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.lightning.trainer_loop import logged_step
from lfp_lightning.core.files import replacing
from lfp_lightning.record import save_records
from lfp_lightning.runs.directory import READINGS

STEPS_KEY = "steps"
LOGGED_STEPS_KEY = "logged_steps"
_WORKER_GRACE_SECONDS = 20


class Pace:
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

    writes_report = True  # so the diagnostics leave it to the run to send one to wandb

    def __init__(self, directory: Path) -> None:
        self._path = directory / READINGS
        self._pace = Pace()
        self._training = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning does not call `on_exception` in spawned or forked workers, and they skip `atexit`.
        if multiprocessing.parent_process() is not None and trainer.strategy.launcher is not None:
            Finalize(None, self._save, (trainer,), exitpriority=0)

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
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
        trainer.callback_metrics[LOGGED_STEPS_KEY] = torch.tensor(logged_step(trainer, trainer.global_step))

    def _save(self, trainer: Trainer) -> None:
        with self._pace.job():
            if self._training and trainer.is_global_zero:
                callbacks = trainer.callbacks  # type: ignore[attr-defined]
                save_records([c.record for c in callbacks if isinstance(c, Diagnostic)], self._path)
                for logger in trainer.loggers:
                    logger.save()


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    """Replace the checkpoint at ``path``. Every rank must call this."""
    # Lightning writes in the temporary folder and then moves, which across file systems is a copy over the target.
    if not trainer.is_global_zero:
        trainer.save_checkpoint(path, weights_only=False)  # joins the collectives, and writes nothing
        return
    with replacing(path) as partial:
        trainer.save_checkpoint(partial, weights_only=False)
