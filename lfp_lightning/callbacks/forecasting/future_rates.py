"""The learning rates at which a Trainer is going to train."""

import math

import pytorch_lightning as pl
import torch
from torch import Tensor

from lfp_lightning.callbacks.engine.run_length import steps_an_epoch
from lfp_lightning.core.calling import overrides
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting.schedule import present_rates, scheduled_rates

_MOST_SCHEDULER_STEPS, _MOST_UPDATES = 200_000, 4_000_000
_OPEN_ENDED = 20  # times the step: how far ahead the rates are needed if the run has no planned end


class FutureRates:
    """The learning rates to come. A schedule is run ahead once, and again only if the run departs from it."""

    def __init__(self) -> None:
        self._first_tick, self._rates = 0, torch.empty(0, 0)
        self._last_tick = -1

    def __call__(self, trainer: pl.Trainer, end: int | None) -> Tensor:
        """Each parameter group's rate for the next update and those after it, (T, G). The last row holds from there.

        Raises:
            NotApplicableError: If there is a scheduler, and its future cannot be known.
        """
        step, present = trainer.global_step, present_rates(trainer.optimizers[0])
        if not trainer.lr_scheduler_configs:
            return present[None]
        period = _period(trainer)
        last = min(
            _OPEN_ENDED * step if end is None else end, step + min(_MOST_UPDATES, period * _MOST_SCHEDULER_STEPS)
        )
        ticks = torch.arange(step, last + 1) // period
        first, final = int(ticks[0]), int(ticks[-1])
        if final > self._last_tick or not torch.equal(self._at(ticks[:1])[0], present):
            self._rates = scheduled_rates(trainer.lr_scheduler_configs[0].scheduler, final - first)
            self._first_tick, self._last_tick = first, final
        return self._at(ticks)

    def _at(self, ticks: Tensor) -> Tensor:
        return self._rates[(ticks - self._first_tick).clamp(0, len(self._rates) - 1)]


def _period(trainer: pl.Trainer) -> int:
    """The optimizer steps from one step of the scheduler to the next."""
    module, (config, *others) = trainer.lightning_module, trainer.lr_scheduler_configs
    if others:
        raise NotApplicableError("there are several schedulers")
    if not module.automatic_optimization or overrides(module, "lr_scheduler_step"):
        raise NotApplicableError("the module steps its scheduler itself")
    if config.interval == "step":
        return config.frequency
    if trainer.num_training_batches == math.inf:
        raise NotApplicableError("the scheduler counts epochs, and their length is not known")
    return config.frequency * steps_an_epoch(trainer)
