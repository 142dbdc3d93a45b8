"""Serving the diagnostics' scalars to ModelCheckpoint, EarlyStopping and anything else that monitors one."""

from collections.abc import Mapping

import pytorch_lightning as pl
import torch

from lfp_lightning.callbacks.lightning.compatibility import callbacks_of
from lfp_lightning.core import internals


class Monitors:
    """A Trainer's callbacks and schedulers that watch a key. They get values directly: ``self.log`` rounds them."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, candidates = trainer, [*callbacks_of(trainer), *trainer.lr_scheduler_configs]
        self._watching = [(key, one) for one in candidates if isinstance(key := getattr(one, "monitor", None), str)]

    def keys(self, name: str, step: int | None = None) -> set[str]:
        """The monitored keys of that diagnostic; with ``step``, only those by which a checkpoint is ranked there."""

        def looks(watcher: object) -> bool:
            return step is None or bool((interval := internals.SAVE_INTERVAL.find(watcher)) and step % interval == 0)

        return {key for key, watcher in self._watching if key.startswith(f"{name}/") and looks(watcher)}

    def update(self, finite: Mapping[str, float], withheld: set[str]) -> None:
        """A withheld value counts as no improvement. NaN or −∞ would stop the run at once, and so would no value."""
        metrics = self._trainer.callback_metrics
        metrics.update({key: torch.tensor(value, dtype=torch.float64) for key, value in finite.items()})
        for key, watcher in self._watching:
            if key in withheld:
                limits = torch.finfo(torch.float32)
                mode = getattr(getattr(watcher, "scheduler", watcher), "mode", "min")
                metrics[key] = torch.tensor(limits.max if mode == "min" else limits.min)
