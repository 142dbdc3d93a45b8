"""One progress bar for a whole run."""

import math
import sys
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from tqdm import tqdm

_SHOWN = ("train/loss", "val/loss", "val/accuracy", "lfp/gap", "lyapunov/top")


class RunProgress(ProgressBar):
    """Counts updates over all epochs. Lightning's bars redraw every epoch, which costs more than a short one."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: object, **kwargs: Any) -> None:
        with tqdm.external_write_mode():
            print(*args, **kwargs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self._bar = tqdm(
            desc="Training",
            total=total if 0 < total < math.inf else None,
            initial=trainer.global_step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10.0,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if self._bar is not None:
            self._bar.update(trainer.global_step - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            metrics = trainer.callback_metrics
            self._bar.set_postfix({key: f"{metrics[key]:.3g}" for key in _SHOWN if key in metrics}, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_end(trainer, pl_module)
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
