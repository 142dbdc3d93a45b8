"""The one number by which trials are compared, and whether a lead in it is more than luck."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from statistics import NormalDist
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.lightning.trainer_loop import TrainerLoop
from lfp_lightning.core.batches import count_rows, is_stream, sample_batches
from lfp_lightning.core.calling import overrides
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.structures import fresh
from lfp_lightning.cures.plain import users_module
from lfp_lightning.observing.held_out import observe_held_out
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.script import Script

Score = Callable[[Any], object]
MARGIN = 0.05
_RISK = 0.2  # that a search among cures which are all worthless shows one
_PIECES = 8  # the fewest values from which a spread is taken
_FEWEST_ROWS, _MOST_ROWS, _WHOLE_BATCHES = 512, 4096, 16
_ROWS_TRAINED_PER_ROW = 400  # keeps all the readings of a search at a few percent of its steps
_NEEDS_SCORE = "Pass score=lambda module: ..., which gives an error on held-out points."


@dataclass(frozen=True)
class Measured:
    """One reading of a yardstick. The mean of ``parts``, one for each point or batch, decides ``error``."""

    step: int
    error: float
    parts: Tensor

    def beats(self, other: "Measured", *, among: int) -> bool:
        """Whether it is lower by 5%, and by more than the luckiest of ``among`` equals would be on these points."""
        if math.isinf(other.error):
            return math.isfinite(self.error)
        if not self.error < other.error - MARGIN * abs(other.error):
            return False
        if len(self.parts) != len(other.parts) or len(self.parts) < _PIECES:
            return True
        leads = other.parts - self.parts
        return bool(leads.mean() >= NormalDist().inv_cdf(1 - _RISK / among) * leads.std() / math.sqrt(len(leads)))


@dataclass(frozen=True)
class Yardstick:
    """What is measured, on which ``batches`` and by which of the module's steps. Lower is better."""

    kind: Literal["score", "held-out error", "held-out loss", "training loss"]
    batches: list[object]
    script: Script | None = None

    def reader(self, loop: TrainerLoop, score: Score | None) -> Callable[[], Measured]:
        """A function that measures the loop's module as it then is. Call both in ``guarded``."""
        model = loop.model
        if score is not None:
            return lambda: _measured(loop.step, _scored(score, users_module(model)))
        observation = Observation(model, loop.transfer(fresh(self.batches)), self.script)
        if self.kind == "held-out error":
            return lambda: _measured(loop.step, _squared_errors(observation, model), math.sqrt)
        return lambda: _measured(loop.step, _losses(observation, model))


def _measured(step: int, parts: Tensor, scale: Callable[[float], float] = float) -> Measured:
    return Measured(step, scale(mean) if math.isfinite(mean := float(parts.mean())) else math.inf, parts)


def _scored(score: Score, module: nn.Module) -> Tensor:
    found: Any = score(module)
    try:
        return torch.as_tensor(found).detach().cpu().double().flatten()
    except (TypeError, RuntimeError, ValueError) as error:
        raise UsageError(f"score must return a number or each point's error, not a {type(found).__name__}.") from error


def _squared_errors(observation: Observation, model: nn.Module) -> Tensor:
    """Each point's squared error over the targets' variance. A classifier's is that of its probabilities."""
    values, target = observation.look(model).terms[0].values()
    spread = (target - target.mean(0 if len(target) >= _PIECES else None)).square().mean()
    return (values - target).square().reshape(len(target), -1).mean(1) / (spread or 1)


def _losses(observation: Observation, model: nn.Module) -> Tensor:
    """Each batch's loss, weighted by its rows."""
    steps = (step for step in observation.steps(model) if step.loss is not None)
    found = [(float(one.loss.detach().mean()), len(one.terms[0].target) if one.terms else 1) for one in steps]  # type: ignore[union-attr]
    losses, rows = torch.tensor(found, dtype=torch.float64).T
    return losses * rows / rows.mean()


def yardstick_for(loop: TrainerLoop, val: object, training: Observation | None, rows_trained: int) -> Yardstick:
    """The error where the loss compares one prediction with one target, and otherwise the loss. Call it in ``guarded``.

    Raises:
        UsageError: If there is nothing to compare trials by.
    """
    loader = _held_out_loader(loop, val)
    if loader is None and training is not None and training.differentiates:
        return Yardstick("training loss", [_on_host(loop, batch) for batch in training.batches], training.script)
    if loader is None:
        raise UsageError(f"Cures are judged on held-out data, and this run has none. Pass val=. Or: {_NEEDS_SCORE}")
    rows = min(max(_FEWEST_ROWS, rows_trained // _ROWS_TRAINED_PER_ROW), _MOST_ROWS)
    batches = _sample(loader, rows)
    try:
        seen = observe_held_out(loop.model, loop.transfer(fresh(batches[:1])), training)
    except NotApplicableError as error:
        raise UsageError(f"The held-out loss cannot be read: {str(error).split('. ')[0]}. {_NEEDS_SCORE}") from error
    if len(seen.shares) == 1 and seen.main is not None and not (seen.main.is_residual or seen.differentiates):
        return Yardstick("held-out error", batches, seen.script)
    if len(batches) < _PIECES and (count := min(count_rows(loader) or 0, rows)) >= _PIECES**2:
        batches = sample_batches(loader, rows, most=count // _PIECES)
    return Yardstick("held-out loss", batches, seen.script)


def _on_host(loop: TrainerLoop, batch: object) -> object:
    return loop.trainer.strategy.batch_to_device(batch, torch.device("cpu"))


def _held_out_loader(loop: TrainerLoop, val: object) -> object:
    owner = loop.model if loop.datamodule is None else loop.datamodule
    if val is None and overrides(owner, "val_dataloader"):
        val = owner.val_dataloader()
    if isinstance(val, Mapping | list | tuple):  # As in the diagnosis, the first of several counts.
        val = next(iter(val.values() if isinstance(val, Mapping) else val), None)
    return val


def _sample(loader: Any, rows: int) -> list[object]:
    if is_stream(loader):
        batches = list(islice(loader, _WHOLE_BATCHES))
    else:
        batches = sample_batches(loader, _WHOLE_BATCHES if count_rows(loader) is None else rows)
    if not batches:
        raise UsageError(f"The held-out data is empty. Pass val= with points in it. Or: {_NEEDS_SCORE}")
    return batches
