"""Successive halving among restarts, and then the best run's continuation."""

import math
from collections.abc import Sequence

from lfp_lightning.cures.candidates import Cures, offspring
from lfp_lightning.cures.continuations import DecayRate, FinishWithLBFGS, TrainOn
from lfp_lightning.cures.engines import Serial
from lfp_lightning.cures.held_out import MARGIN
from lfp_lightning.cures.survey import Survey
from lfp_lightning.cures.trial import Outcome, Plan

# At a budget of 2: each rung as a share of the run, and the restarts that are kept after it.
_RUNGS = ((1 / 24, 2), (1 / 10, 2), (1 / 4, 1), (1 / 2, 1))
_RESTARTS, _EARLY, _USUAL_LENGTH = 7, 2, 400
_HELD = 0.5  # the share of a continuation before its rate decays
_RACE = 0.15  # the share of a continuation for which each kind runs, before one is chosen
READINGS = 12  # in a run


def rungs(length: int, budget: float) -> list[int]:
    """The steps at which restarts are compared. A short run's come later, since its first few steps show little."""
    shares = (
        max(share, min(share * _USUAL_LENGTH / length, (index + 1) / 10)) for index, (share, _) in enumerate(_RUNGS)
    )
    return [max(1, round(length * min(1, share * budget / 2))) for share in shares]


class Search:
    """Spends a budget of steps on trials.

    Args:
        base: The run as it is, which has ended.
        length: Its steps.
    """

    def __init__(self, engine: Serial, base: Outcome, length: int, budget: float, survey: Survey) -> None:
        self._engine, self._base, self._length, self._budget = engine, base, length, budget
        self._survey, self._stride = survey, math.ceil(length / READINGS)
        self.plans: list[Plan] = []

    @property
    def left(self) -> int:
        outcomes = self._engine.outcomes
        spent = sum(plan.cost(outcomes[plan].step) for plan in self.plans if plan in outcomes)
        return int(self._budget * self._length) - spent

    def run(self, own: Sequence[Cures], advised: Sequence[Cures], general: Sequence[Cures]) -> None:
        """Try all the user's ``own`` cures, and the others as far as there is room."""
        winner = self._halve([*own, *[*advised, *general][: max(2, _RESTARTS - len(own))]], next(iter(advised), None))
        cures: Cures = ()
        outcome = self._base
        if winner is not None:
            self._advance([winner], math.inf)
            if self._outcome(winner).checkpoint and self._outcome(winner).last.error < outcome.last.error:
                cures, outcome = winner.cures, self._outcome(winner)
            self._engine.end(winner)
        if outcome.checkpoint is not None:
            self._continue(cures, outcome)

    def _halve(self, candidates: Sequence[Cures], seeded: Cures | None) -> Plan | None:
        """The restart that deserves the whole run, if any does. The ``seeded`` one outlasts the early rungs."""
        steps, alive = rungs(self._length, self._budget), [Plan(cures, self._stride) for cures in candidates]
        steps[0] = max(1, steps[0] * _RESTARTS // max(_RESTARTS, len(alive)))
        for rung, (step, (_, kept)) in enumerate(zip(steps, _RUNGS, strict=True)):
            ranked = self._advance(alive, step)
            ahead = [plan for plan in ranked if self._is_ahead(plan, self._base.best_by(step))]
            alive = (ahead if rung else ranked)[:kept]
            alive += [plan for plan in ranked if plan.cures is seeded and rung < _EARLY and plan not in alive]
            self._end(ranked, but=alive)
            if not rung:
                tried = {plan.name for plan in self.plans}
                further = (Plan(cures, self._stride) for cures in offspring([plan.cures for plan in ahead]))
                alive += [plan for plan in further if plan.name not in tried]
        return next(iter(alive), None)

    def _continue(self, cures: Cures, outcome: Outcome) -> None:
        start, left = outcome.step, self.left
        race = int(_RACE * left) // FinishWithLBFGS.passes * FinishWithLBFGS.passes if self._survey.takes_lbfgs else 0
        if (steps := left - race) < 2:
            return
        middle, stride = start + int(_HELD * steps), min(self._stride, math.ceil(steps / 4))
        plan = Plan((*cures, TrainOn(middle, start), DecayRate(start + steps, middle)), stride, outcome.checkpoint)
        if race:
            lbfgs = FinishWithLBFGS(start + steps // FinishWithLBFGS.passes, start)
            rival = Plan((*cures, lbfgs), math.ceil(stride / lbfgs.passes), outcome.checkpoint)
            self._advance([plan], start + race)
            self._advance([rival], start + race // lbfgs.passes)
            if self._is_ahead(rival, min(self._outcome(plan).best.error, outcome.best.error)):
                plan = rival
        self._advance([plan], math.inf)

    def _advance(self, plans: Sequence[Plan], step: float) -> list[Plan]:
        """Train as many as the budget allows up to ``step``, and rank those that can go on."""
        until, left = {}, self.left
        for plan in plans:
            now = self._outcome(plan).step if plan in self.plans else plan.first_step
            if (more := min(step - now, left // plan.passes)) > 0:
                until[plan], left = now + more, left - int(more) * plan.passes
        self.plans += [plan for plan in until if plan not in self.plans]
        self._engine.advance(until)
        going = [plan for plan in plans if plan in self.plans and self._outcome(plan).failure is None]
        return sorted(going, key=lambda plan: self._outcome(plan).best.error)

    def _is_ahead(self, plan: Plan, bar: float) -> bool:
        """Whether a plan leads ``bar``. On a first plateau, a lead counts by how far the run has come."""
        lead = min(MARGIN * abs(bar), abs(self._survey.first_error - bar) / 2) if math.isfinite(bar) else 0
        return self._outcome(plan).best.error < bar - lead

    def _end(self, plans: Sequence[Plan], *, but: Sequence[Plan]) -> None:
        for plan in plans:
            if plan not in but:
                self._engine.end(plan)

    def _outcome(self, plan: Plan) -> Outcome:
        return self._engine.outcomes[plan]
