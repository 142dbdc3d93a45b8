"""What a Trainer is going to do: how long it will train, and at which learning rates."""

import math

import pytorch_lightning as pl
import torch
from torch import Tensor

from lfp_lightning.core.calling import overrides
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.measure.forecasting.schedule import present_rates, scheduled_rates

_MOST_SCHEDULER_STEPS, _MOST_UPDATES = 200_000, 4_000_000
_OPEN_ENDED = 20  # times the step: how far ahead the rates are needed if the run has no planned end


def planned_steps(trainer: pl.Trainer) -> int | None:
    """The step at which training is to end, or None if nothing says."""
    batches, ends = trainer.num_training_batches, [trainer.max_steps] * (trainer.max_steps >= 0)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0 and batches < math.inf:
        served = trainer.fit_loop.epoch_loop.batch_progress.total.ready
        # Under manual optimisation a batch takes as many steps as the module makes, and each of them counts.
        manual = not trainer.lightning_module.automatic_optimization and served
        an_epoch = batches * trainer.global_step / served if manual else _steps_an_epoch(trainer)
        ends.append(round(trainer.max_epochs * an_epoch))
    return max(min(ends), trainer.global_step) if ends else None


def _steps_an_epoch(trainer: pl.Trainer) -> int:
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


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
    return config.frequency * _steps_an_epoch(trainer)
