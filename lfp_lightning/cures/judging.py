"""From the trials' outcomes to the table's rows, the winner and its model."""

import math
from collections.abc import Mapping
from dataclasses import replace

import pytorch_lightning as pl

from lfp_lightning.cures.continuations import StopAt, TrainOn
from lfp_lightning.cures.result import Tried
from lfp_lightning.cures.trial import Outcome, Plan, name_of

_LEVEL = 0.01  # Among cures that are this close, the one with the fewest changes wins.


def judge(base: Outcome, outcomes: Mapping[Plan, Outcome]) -> tuple[list[Tried], Tried | None, pl.LightningModule]:
    """The rows, the winner among them, and the module with its weights."""
    assert base.module is not None
    rows = [Tried("as it is", (), base.step, base.last.error, base.curve, _failure(base))]
    tried = {_row(plan, outcome, base, outcomes): outcome for plan, outcome in outcomes.items()}
    # Of a finished run's best step we know the error, and not the points' own.
    bar = min(base.best, replace(base.best, error=base.best_by(math.inf)), key=lambda reading: reading.error)
    winners = {row: one for row, one in tried.items() if one.best.beats(bar, among=len(tried))}
    if base.weights is not None and base.best.error < base.last.error:
        stop = StopAt(base.best.step)
        rows.append(Tried(stop.name, (stop,), stop.end, base.best.error, {stop.end: base.best.error}))
        winners |= {rows[-1]: base} if base.best.beats(base.last, among=len(base.curve)) else {}
    lowest = min((row.error for row in winners), default=0.0)
    level = (row for row in winners if row.error <= lowest + _LEVEL * abs(lowest))
    best = min(level, key=lambda row: (row.name.count(","), row.error), default=None)
    rows[1:] = sorted([*rows[1:], *tried], key=lambda row: row.error)
    if best is None:
        return rows, None, base.module
    module, weights = winners[best].module, winners[best].weights
    assert module is not None and weights is not None
    module.load_state_dict(weights)
    return rows, best, module


def _row(plan: Plan, outcome: Outcome, base: Outcome, outcomes: Mapping[Plan, Outcome]) -> Tried:
    """A trial's row, with the cures that had begun by its best step, and a stop there."""
    step = outcome.best.step
    cures = tuple(cure for cure in plan.cures if not (step and isinstance(cure, TrainOn) and cure.start >= step))
    name = name_of(cures)
    if step and (step < outcome.step or outcome.checkpoint is None) and getattr(cures[-1], "end", None) != step:
        cures += (StopAt(step),)
    parents = (one.curve for one in (base, *outcomes.values()) if plan.start and one.checkpoint is plan.start)
    return Tried(name, cures, outcome.step, outcome.best.error, next(parents, {}) | outcome.curve, _failure(outcome))


def _failure(outcome: Outcome) -> str | None:
    if (error := outcome.failure) is None or isinstance(error, FloatingPointError):
        return error and "diverged"  # type: ignore[return-value]
    return f"raised {type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"
