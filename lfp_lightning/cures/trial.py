"""One trial: a single call of ``fit``, which waits between its steps while the others have their turn."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from lfp_lightning.callbacks.lightning.compatibility import AnyCallback, callbacks_of
from lfp_lightning.callbacks.lightning.trainer_loop import TrainerLoop
from lfp_lightning.callbacks.recommended import recommended
from lfp_lightning.core.effects import contained
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.cures.cure import Cure
from lfp_lightning.cures.experiment import Experiment, own_callback, weights_of
from lfp_lightning.cures.held_out import Measured, Yardstick
from lfp_lightning.cures.isolation import Checkpoint, Containment, HeldCheckpoint, checkpoint_of
from lfp_lightning.record import Record
from lfp_lightning.watching.conditions import guarded

_RANDOMNESS = "lfp_lightning_randomness"
_DIAGNOSTICS_BUDGET = 0.05


@dataclass(frozen=True, eq=False)
class Plan:
    """What to train.

    Attributes:
        stride: The steps between readings of the yardstick.
        start: The end of the run that it continues, or None for a restart.
        is_watched: Whether it has the diagnostics.
    """

    cures: tuple[Cure, ...]
    stride: int
    start: Checkpoint | None = None
    is_watched: bool = False

    @property
    def first_step(self) -> int:
        return self.start["global_step"] if self.start else 0

    @property
    def name(self) -> str:
        return name_of(self.cures)

    @property
    def passes(self) -> int:
        """The passes over a batch in one of its steps."""
        return max((cure.passes for cure in self.cures), default=1)

    def cost(self, step: int) -> int:
        """The passes that it takes to reach ``step``."""
        return (step - self.first_step) * self.passes


def name_of(cures: Sequence[Cure]) -> str:
    return ", ".join(cure.name for cure in cures)


@dataclass
class Outcome:
    """How far a trial has come.

    Attributes:
        curve: The yardstick, by step.
        weights: Those at the ``best`` reading, in the user's units.
        checkpoint: That of a restart which has reached its end.
        failure: What ended it early.
    """

    step: int
    curve: dict[int, float] = field(default_factory=dict)
    best: Measured = field(default_factory=lambda: Measured(0, math.inf, torch.empty(0)))
    last: Measured = field(default_factory=lambda: Measured(0, math.inf, torch.empty(0)))
    weights: dict[str, Tensor] | None = None
    module: pl.LightningModule | None = None
    checkpoint: Checkpoint | None = None
    records: Sequence[Record] = ()
    failure: Exception | None = None
    is_over: bool = False

    def best_by(self, step: float) -> float:
        return min((error for at, error in self.curve.items() if at <= step), default=math.inf)


class Trial(AnyCallback):
    """Trains a plan, a stretch at a time.

    A resumed checkpoint would get other batches, and lose whatever the module keeps outside its state. So ``fit`` runs
    in a greenlet, and is the very run that the user would get by making the change.

    Args:
        on_step: Is told how many passes over a batch have been made.
    """

    def __init__(
        self,
        experiment: Experiment,
        plan: Plan,
        yardstick: Yardstick | None,
        on_step: Callable[[int], object] = int,
    ) -> None:
        self.outcome = Outcome(plan.first_step)
        self._experiment, self._plan, self._yardstick, self._on_step = experiment, plan, yardstick, on_step
        self._cures = [own_callback(cure) for cure in plan.cures]
        self._fitting, self._until = greenlet(self._fit), 0.0
        self._due = plan.first_step + plan.stride
        self._read: Callable[[], Measured] | None = None
        self._generators: list[Any] = []
        self.waiting_with: tuple[TrainerLoop, object] | None = None

    def advance(self, until: float) -> Outcome:
        """Train up to that step, or to the end."""
        if not self.outcome.is_over:
            self._until, self._fitting.parent = until, getcurrent()
            # Each hook's containment then finds the patches in place.
            with borrowed_randomness(), contained(replay=False):
                self._fitting.switch()
        return self.outcome

    def close(self) -> Outcome:
        """End the trial where it stands."""
        if self._fitting:
            self._fitting.parent = getcurrent()
            with borrowed_randomness():
                self._fitting.throw()
        self.waiting_with = self._read = None
        return self.outcome

    def _fit(self) -> None:
        experiment, outcome = self._experiment, self.outcome
        diagnostics = recommended(_DIAGNOSTICS_BUDGET, {}) if self._plan.is_watched else []
        diagnostics = [one for one in diagnostics if one.kind != "lyapunov"]  # The diagnosis does not use them.
        try:
            build = next((cure.build for cure in self._cures if cure.build), None)
            outcome.module = module = experiment.module(build)
            trainer = experiment.trainer(module, [*experiment.callbacks(), *self._cures, *diagnostics, self])
            trainer.strategy.checkpoint_io = HeldCheckpoint(self._plan.start)
            trainer.profiler = Containment(trainer, module, callbacks_of(trainer))  # type: ignore[attr-defined]
            data, self._generators = experiment.data(trainer)
            trainer.fit(module, **data, ckpt_path=self._plan.start and "memory")  # type: ignore[arg-type]
        except Exception as error:
            outcome.failure = error
        except SystemExit as exit:  # Lightning answers Ctrl-C by ending the process.
            raise exit.__context__ if isinstance(exit.__context__, KeyboardInterrupt) else exit from None
        finally:
            outcome.is_over = True
            outcome.records = [one.record for one in diagnostics if one.history or one.failures]
            if outcome.module is not None:
                outcome.module.trainer = None

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Let a continuation draw the numbers that its run would have drawn next."""
        if saved := (self._plan.start or {}).get(_RANDOMNESS):
            torch.set_rng_state(saved["torch"])
            np.random.set_state(saved["numpy"])  # noqa: NPY002
            random.setstate(saved["python"])
            for generator, state in zip(self._torch_generators(), saved["loaders"], strict=False):
                generator.set_state(state)

    def _torch_generators(self) -> list[torch.Generator]:
        return [one for one in self._generators if isinstance(one, torch.Generator)]

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: object, _: int) -> None:
        step = self._count(trainer)
        if step >= min(self._due, self._until):
            self._due += self._plan.stride * (step >= self._due)
            self._measure(trainer)
        while step >= self._until and self.outcome.failure is None:
            self.waiting_with = TrainerLoop(trainer), batch
            with borrowed_randomness(device=pl_module.device):
                self._fitting.parent.switch()  # type: ignore[union-attr]

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._count(trainer)
        self._measure(trainer)
        if self._plan.start is None and self.outcome.failure is None:
            self.outcome.checkpoint = checkpoint_of(trainer)
            self.outcome.checkpoint[_RANDOMNESS] = {
                "torch": torch.get_rng_state(),
                "numpy": np.random.get_state(),  # noqa: NPY002
                "python": random.getstate(),
                "loaders": [one.get_state() for one in self._torch_generators()],
            }

    def _count(self, trainer: pl.Trainer) -> int:
        if (step := trainer.global_step) > self.outcome.step:
            self._on_step((step - self.outcome.step) * self._plan.passes)
            self.outcome.step = step
        return step

    def _measure(self, trainer: pl.Trainer) -> None:
        if self._yardstick is None:
            return
        loop, outcome = TrainerLoop(trainer), self.outcome
        outcome.last = Measured(loop.step, math.inf, torch.empty(0))
        with guarded(loop), loop.precision(), suppress(FloatingPointError):
            if all(weight.isfinite().all() for weight in loop.model.parameters()):
                self._read = self._read or self._yardstick.reader(loop, self._experiment.score)
                outcome.last = self._read()
        outcome.curve[loop.step] = outcome.last.error
        if outcome.last.error < outcome.best.error:
            outcome.best, outcome.weights = outcome.last, weights_of(loop.model)
            for cure in (one for one in callbacks_of(trainer) if isinstance(one, Cure)):
                cure.to_users_units(loop.model, outcome.weights)
        if math.isinf(outcome.last.error):
            outcome.failure, trainer.should_stop = FloatingPointError(), True
