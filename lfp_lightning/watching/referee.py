"""The run as referee: now and then, a replay must give the loss that the real step gave."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.structures import fresh
from lfp_lightning.observing.modes import Mode
from lfp_lightning.observing.replaying import stepping
from lfp_lightning.observing.script import Script
from lfp_lightning.watching.conditions import guarded
from lfp_lightning.watching.loop import Loop

_SPACING = 4  # the step of one check over that of the last
_SEEDS, _DEVIATIONS = 8, 8.0  # replays that show the step's own noise, and how far outside that a loss is another one
_ROUNDING = 0.02  # A compiled step, or one that multiplies in TF32, differs by less.
_OTHER_BATCHES = 0.5  # of the loss: what a batch that we have not seen may differ by, besides the others' spread


@dataclass
class _Case:
    """A real step, and what a replay makes of it.

    Attributes:
        batch: A copy of its batch. In a loop that does not show its batches, ``expected`` is of several like it.
        expected: The replay's loss.
        real: The step's own, once it is known.
    """

    step: int
    script: Script
    batch: object
    batch_idx: int
    expected: Sequence[float] = ()
    real: Tensor | None = None


@dataclass(frozen=True)
class Ruling:
    """Whether the real loss at ``step`` was reproduced. ``objection`` is None if it was, and otherwise says how not."""

    step: int
    objection: str | None


class Referee:
    """Sets replays against the run's own steps. It judges only where the host waits anyway, and on one rank."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._next = {"train": 0, "val": 0}
        self._cases: dict[str, _Case] = {}
        self._has_doubted = False
        self._validated_weights: Tensor | None = None

    def is_due(self, split: str) -> bool:
        return self._loop.step >= self._next[split] and split not in self._cases

    @property
    def is_listening(self) -> bool:
        """Whether it waits for the loss of the training step that is under way."""
        return "train" in self._cases and self._cases["train"].real is None

    def before_step(self, batch: object, batch_idx: int) -> None:
        """Replay the batch that is about to be trained on, in the run's own mode and with its own random numbers."""
        script = Script(Mode.of(self._loop.model))
        case = self._cases["train"] = _Case(self._loop.step, script, fresh(batch), batch_idx)
        with guarded(self._loop, seed=None):
            case.expected = [self._replayed(case, None)]

    def before_unseen_step(self, batches: Sequence[object]) -> None:
        """Likewise in a loop that shows only its loss, which must then be like those of these batches."""
        case = _Case(self._loop.step, Script(Mode.of(self._loop.model)), None, 0)
        with guarded(self._loop):
            alike = [_Case(case.step, case.script, batches[seed % len(batches)], 0) for seed in range(_SEEDS)]
            case.expected = [self._replayed(one, seed) for seed, one in enumerate(alike)]
        self._cases["train"] = case

    def hear(self, loss: Tensor | float) -> None:
        """Take the loss of the training step that is under way."""
        if self.is_listening:
            self._cases["train"].real = torch.as_tensor(loss).detach().clone()

    def after_step(self) -> None:
        """A step that gave no loss is no case."""
        if self.is_listening:
            self._cases["train"].real = torch.tensor(math.nan)

    def before_validation_step(self, script: Script, batch: object, batch_idx: int) -> None:
        """Keep the batch. It is replayed when validation is over."""
        self._cases["val"] = _Case(self._loop.step, script, fresh(batch), batch_idx)
        self._validated_weights = _weight_sum(self._loop.model)

    def hear_validation(self, returned: object, logged: Mapping[str, object]) -> None:
        case = self._cases["val"]
        case.real = None if (loss := case.script.loss_of(returned, logged)) is None else loss.detach().clone()

    def rule(self, split: str) -> Ruling | None:
        """Judge the case that is open, if it can be judged. Call it inside ``guarded``."""
        loop, case = self._loop, self._cases.pop(split, None)
        self._next[split] = _SPACING * max(loop.step, 1)
        # Weight averaging may have lent validation other weights.
        if case is not None and split == "val" and self._validated_weights == _weight_sum(loop.model):
            case.expected = [self._replayed(case, 0)]
        if case is None or case.real is None or not case.expected:
            return None
        real, expected = float(case.real.sum()), case.expected
        if not all(map(math.isfinite, [real, *expected])):
            return None
        centre, is_unseen = statistics.fmean(expected), len(expected) > 1
        leeway = (_OTHER_BATCHES if is_unseen else _ROUNDING) * max(abs(centre), abs(real))
        if abs(real - centre) > leeway:
            others = expected if is_unseen else [self._replayed(case, seed) for seed in range(_SEEDS)]
            leeway += _DEVIATIONS * float(torch.tensor(others).std().nan_to_num())
        if abs(real - centre) <= leeway:
            self._has_doubted = False
            return Ruling(case.step, None)
        if is_unseen and not self._has_doubted:  # One batch in many is unlike the others. Two running are not.
            self._has_doubted, self._next[split] = True, loop.step
            return None
        what = "validation_step gave" if split == "val" else "the real step gave a loss of"
        return Ruling(case.step, f"At step {case.step:,} {what} {real:.3g}, but its replay gave {centre:.3g}")

    def has_case(self, split: str) -> bool:
        return split in self._cases and (split == "val" or not self.is_listening)

    def _replayed(self, case: _Case, seed: int | None) -> float:
        model, run = self._loop.model, partial(case.script.bare_loss, batch=case.batch, batch_idx=case.batch_idx)
        try:
            with case.script.setting(model), self._loop.precision(), stepping(model, None, seed), self._loop.autocast():
                loss = run(model)
        except NotApplicableError:  # The readings say so themselves.
            return math.nan
        return math.nan if loss is None else float(loss.detach().sum())


@torch.no_grad()
def _weight_sum(model: nn.Module) -> Tensor:
    """Of this rank's own shards, since the others may not be here to add theirs."""
    own = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters()]
    return torch.stack([weight.sum().real.float() for weight in own]).sum()
