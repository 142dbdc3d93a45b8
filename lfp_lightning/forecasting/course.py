"""The course that the present kernel sets for the weights, and the predictions along it on any points."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting import corrections
from lfp_lightning.forecasting.dynamics import Dynamics
from lfp_lightning.forecasting.jacobian import Jacobian, in_groups
from lfp_lightning.forecasting.linearised import LinearisedTraining
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.term import Term, join

REACH = 20  # times the step, over which a band's reach is taken
_CONVERGED_AT = 10  # times the step. Further on, too small a space shows as a curve that levels off.
_TOLERANCE, _EXACT = 0.03, 1e-6  # for a kernel that moves, and for one whose forecast can be exact
_DROPPED = 1e-3  # of the course, in the directions that are not followed
_SETTLED = 1e-3
GROUP_VALUES = 1 << 26  # in the graphs that are alive at once
_AT_ONCE = 16  # predictions


@dataclass(frozen=True)
class Predictions:
    """A term's values, as ``Term.values`` gives them, once each row of ``amounts`` of the ``changes`` is added."""

    present: Term
    amounts: Tensor
    changes: Tensor

    def __getitem__(self, row: int) -> Tensor:
        moved = self.present.prediction.detach().cpu().double() + torch.tensordot(self.amounts[row], self.changes, 1)
        return replace(self.present, prediction=moved).values()[0]

    def stacks(self) -> Iterator[Tensor]:
        """The values for all rows of ``amounts``, stacked a few at a time."""
        for rows in torch.arange(len(self.amounts)).split(_AT_ONCE):
            yield torch.stack([self[row] for row in rows.tolist()])


@dataclass(frozen=True)
class Course:
    """The changes of the weights at ``steps`` (S,), and two more: when the batches' noise has died, and far ahead.

    Attributes:
        amounts: (S + 2, r), of each of the flat ``directions`` (r, W).
        loss: The share of the loss above its floor that is left, (S + 2,).
        doubt: (S, 1), from 1 down to 0 where the course is exact.
        is_noisy: Whether the real updates stray from it, as on mini-batches.
    """

    steps: Tensor
    weights: Sequence[Tensor]
    amounts: Tensor
    directions: Tensor
    loss: Tensor
    doubt: Tensor
    motion: corrections.Motion
    is_noisy: bool

    @classmethod
    def of(
        cls,
        training: LinearisedTraining,
        steps: Tensor,
        rates: Rates,
        motion: corrections.Motion,
        *,
        floor: float,
        is_noisy: bool,
        most_products: int,
    ) -> "Course":
        """Solve ``training`` from the first of ``steps`` on, for a loss that cannot fall below ``floor``."""
        momentum, step = training.rule.momentum, int(steps[0])
        growth = motion.kernel * (corrections.GROWTH_UNDER_ADAM if momentum is None else corrections.GROWTH_UNDER_SGD)
        times, steady = rates.clock(steps, growth), Rates(step, rates.values.max()[None])
        others = torch.cat(
            [corrections.NOISE_STEPS * rates.values[:1], steady.clock(torch.tensor([REACH * step]), growth)]
        )
        may_be_exact = momentum is not None and motion.still and not is_noisy
        horizon = times[-1] if may_be_exact else steady.clock(torch.tensor(_CONVERGED_AT * step), growth)
        dynamics = Dynamics(training, float(horizon), _EXACT if may_be_exact else _TOLERANCE, most_products)
        path = dynamics.flow(torch.cat([times, others]))
        if momentum is not None and motion.still and dynamics.is_linear:
            path[: len(steps)] = dynamics.descend(momentum, rates, steps.tolist())
        excess = torch.tensor([dynamics.excess(z) for z in path], dtype=torch.float64)
        # The loss is taken as homogeneous in the residual: of degree 2 for a squared error, and 1 for an absolute one.
        degree = (2 * excess[0] / abs(training.loss - floor)).nan_to_num(2.0).clamp(0.5, 2)
        loss = (excess / excess[0]) ** (degree / 2)
        doubt = torch.where((dynamics.unsettled(times) < _SETTLED) & may_be_exact, motion.overall, 1.0)[:, None]
        amounts, directions = dynamics.directions(path, training.precision if may_be_exact else _DROPPED)
        return cls(steps, training.rule.weights, amounts, directions, loss, doubt, motion, is_noisy)

    def predictions(self, replays: Iterable[Step], present: Term) -> Predictions:
        """A term's values after each change of the weights.

        Args:
            replays: The step on each of some batches.
            present: The term on those, as it is now.
        """
        moved: list[list[Term]] = [[] for _ in self.directions]
        for steps, _ in in_groups(replays, GROUP_VALUES):
            terms = [term for step in steps for term in step.terms if term.name == present.name]
            jacobian = Jacobian([term.prediction for term in terms], self.weights)
            on_cpu = [replace(term, inputs=None, link="identity").map(lambda t: t.detach().cpu()) for term in terms]
            for parts, direction in zip(moved, self.directions, strict=True):
                pairs = zip(on_cpu, jacobian.times(direction), strict=True)
                parts += [replace(term, prediction=change.cpu()) for term, change in pairs]
        changes = torch.stack([join(parts).prediction for parts in moved])
        changes = changes[:, seeded_rows(changes.shape[1], len(present.prediction))].double()
        if changes.shape[1:] != present.prediction.shape:
            raise NotApplicableError("the step's predictions change their shape from one replay to the next")
        return Predictions(present, self.amounts, changes)
