"""Serving a diagnostic's scalars to ModelCheckpoint, EarlyStopping and anything else that monitors one."""

from typing import Any

import pytorch_lightning as pl
import torch


class Monitors:
    """Those that watch a key under ``prefix``. They get the values directly, since ``self.log`` rounds to float32."""

    def __init__(self, trainer: pl.Trainer, prefix: str) -> None:
        self._trainer = trainer
        candidates: list[Any] = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
        self._watching = [one for one in candidates if str(getattr(one, "monitor", "")).startswith(f"{prefix}/")]

    def __bool__(self) -> bool:
        return bool(self._watching)

    @property
    def keys(self) -> set[str]:
        return {watcher.monitor for watcher in self._watching}

    def look_at(self, step: int) -> bool:
        """Whether a checkpoint is about to be ranked in mid-epoch."""
        intervals = (getattr(watcher, "_every_n_train_steps", 0) for watcher in self._watching)
        return any(interval and step % interval == 0 for interval in intervals)

    def update(self, finite: dict[str, float], withheld: set[str]) -> None:
        """A withheld value counts as no improvement. NaN or −∞ would stop the run at once, and so would no value."""
        metrics = self._trainer.callback_metrics
        metrics.update({key: torch.tensor(value, dtype=torch.float64) for key, value in finite.items()})
        for watcher in self._watching:
            if watcher.monitor in withheld:
                limits = torch.finfo(torch.float32)
                mode = getattr(getattr(watcher, "scheduler", watcher), "mode", "min")
                metrics[watcher.monitor] = torch.tensor(limits.max if mode == "min" else limits.min)
