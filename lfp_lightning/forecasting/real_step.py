"""The model of the optimizer beside one real step, which shows whatever else the loop does to it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfp_lightning.forecasting.jacobian import flat
from lfp_lightning.forecasting.schedule import present_rates
from lfp_lightning.forecasting.update_rule import UpdateRule, update_rule

_SAME = 0.02  # a relative difference that rounding or mixed precision may make
_BATCHES_DIFFER = 3.0  # the factor by which one batch's gradient may lie outside the sizes of a few others


class Fidelity(NamedTuple):
    """How a real step stood to the model's.

    Attributes:
        gradient: The size of the gradient that the optimizer was given, over ours. Clipping brings it below 1.
        pace: The length of its step, over the one that its state implies.
        astray: The share of that step which went another way.
        is_noisy: Whether the gradient was another than ours, as with mini-batches or dropout.
        seemed_cut: Whether such a gradient was far smaller than ours.
    """

    gradient: float = 1.0
    pace: float = 1.0
    astray: float = 0.0
    is_noisy: bool = False
    seemed_cut: bool = False

    def after(self, earlier: "Fidelity | None") -> "Fidelity":
        """This fidelity, with a noisy gradient counted as cut only if the ``earlier`` one seemed so too.

        One batch's gradient may be small by chance.
        """
        is_first_sign = self.seemed_cut and not (earlier is not None and earlier.seemed_cut)
        return self._replace(gradient=1.0) if is_first_sign else self

    @property
    def strays(self) -> bool:
        """Whether the real updates leave the modelled ones in a way that cannot be followed."""
        return self.is_noisy or self.astray > 0


class PendingStep:
    """The weights and the optimizer's state just before a step.

    Args:
        optimizer: It is about to step.
        gradients: Those of the loss on some batches, for the weights of ``rule``.
        rule: Its present one.
        together: How many such batches an update takes in. None if these are they, and each is given its share.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, rule: UpdateRule, gradients: Sequence[Tensor], together: float | None
    ) -> None:
        self._optimizer, self._rates = optimizer, present_rates(optimizer)
        self._weights, self._mean = flat(rule.weights).detach().cpu(), rule.each(lambda one: one.mean)
        self._ours, sizes = torch.stack(list(gradients)).sum(0), torch.stack([one.norm() for one in gradients])
        self._is_whole = together is None
        self._sizes = self._ours.norm()[None] if together is None else sizes / math.sqrt(max(together, 1))

    def fidelity(self) -> Fidelity | None:
        """How the step, once taken, stood to the model's. None if it was skipped, or too small to measure."""
        # A loop may set its rate before the step or after it.
        found = filter(None, (self._at(rates.tolist()) for rates in (self._rates, present_rates(self._optimizer))))
        return min(found, key=lambda one: abs(math.log(one.gradient * one.pace)), default=None)

    def _at(self, rates: list[float]) -> Fidelity | None:
        if not any(rates):
            return None
        rule, before = update_rule(self._optimizer, rates), self._weights
        after = flat(rule.weights).detach().cpu()
        precision = max(torch.finfo(weight.dtype).eps for weight in rule.weights)
        if after.shape != before.shape or not _SAME * (before - after).norm() > 4 * precision * before.norm():
            return None
        scale, coupled, memory = (rule.each(lambda one, name=name: getattr(one, name)) for name in _NAMES)  # type: ignore[misc]
        move = before - after - (rule.each(lambda one: one.decay) - scale * coupled) * before
        pace, astray = 1.0, 0.0
        if any(one.mean is not None for one in rule.parameters):
            mean = rule.each(lambda one: one.mean)
            given = (mean - memory * self._mean) / (1 - memory)
            if rule.momentum and rule.momentum.nesterov:
                mean = memory * mean + given / rule.momentum.gain
            pace, astray = _along(move, scale * mean * rule.each(lambda one: one.boost))
        else:
            given = (move / scale).where(scale > 0, 0.0)
        given = given - coupled * before
        gradient, apart = _along(given, self._ours)
        if is_noisy := not (self._is_whole and apart < _SAME):
            size, typical = float(given.norm()), float(self._sizes.median())
            gradient = size / typical if _BATCHES_DIFFER * size < self._sizes.min() else 1.0
        if not (gradient > 0 and pace > 0):
            return Fidelity(astray=1.0, is_noisy=True)
        return Fidelity(
            _snapped(gradient), _snapped(pace), astray * (astray > _SAME), is_noisy, is_noisy and gradient < 1
        )


_NAMES = ("scale", "coupled", "memory")


def _along(real: Tensor, expected: Tensor) -> tuple[float, float]:
    """The multiple of ``expected`` that is nearest to ``real``, and the share of that which is left."""
    real, expected = real.double(), expected.double()
    multiple = real @ expected / (expected @ expected)
    return float(multiple), float((real - multiple * expected).norm() / real.norm())


def _snapped(factor: float) -> float:
    return 1.0 if abs(factor - 1) < _SAME else factor
