"""The learning rates of the steps to come, and the clock that they drive."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

_SAME = 0.02
_DRIFTS = (-0.75, 1.5)
_MARGIN = 1.25  # A rate that goes on as it has is no edge case.


@dataclass(frozen=True)
class Rates:
    """The learning rates from ``step`` on.

    ``values[k]`` is the rate of the update that follows step ``step + k``. The last one holds from there on.

    Attributes:
        boost: A factor by which the steps may yet grow, as when clipping ceases.
        drift: The power of the step with which the rate has been leaving its plan, and may go on doing so.
        is_stretched: Whether the last rate stands for a longer schedule than the run's own.

    >>> Rates(10, torch.tensor([0.5])).clock(torch.tensor([10, 30])).tolist()
    [0.0, 10.0]
    """

    step: int
    values: Tensor
    boost: float = 1.0
    drift: float = 0.0
    is_stretched: bool = False

    @property
    def is_sure(self) -> bool:
        return self.boost == 1 and self.drift == 0

    def after(self, earlier: "Rates") -> "Rates":
        """These rates, with the drift that shows beside those that were expected at an ``earlier`` step."""
        expected = earlier.values[min(self.step - earlier.step, len(earlier.values) - 1)]
        change = float((self.values[0] / expected).log().nan_to_num(0.0))
        if abs(change) < _SAME:
            return self
        return replace(self, drift=min(max(change / math.log(self.step / earlier.step), _DRIFTS[0]), _DRIFTS[1]))

    def as_far(self, steps: Tensor) -> Tensor:
        """The steps at which these rates have gone as far as they would by ``steps`` with their boost and drift."""
        planned, other = self.clock(steps), self.boost * self.clock(steps, _MARGIN * self.drift)
        beyond = ((other - planned[-1]).clamp_min(0) / self.values[-1]).nan_to_num(0.0, posinf=0.0)
        return (torch.from_numpy(np.interp(other, planned, steps)) + beyond).round().long()

    def clock(self, steps: Tensor, growth: float = 0.0) -> Tensor:
        """τ(s) = Σ rate_u · (u / step)^growth over u = step … s − 1, for each s of ``steps``, in float64.

        ``growth`` is the power of the step with which the kernel is taken to grow.
        """
        now, known = max(self.step, 1), len(self.values)
        updates = torch.arange(known, dtype=torch.float64) + now
        sums = torch.cat([updates.new_zeros(1), (self.values.double() * (updates / now) ** growth).cumsum(0)])
        ahead = steps - self.step
        # The midpoint rule, which is exact for the powers 0 and 1.
        first, last = now + known - 0.5, now + ahead.clamp_min(known).double() - 0.5
        beyond = (last ** (growth + 1) - first ** (growth + 1)) / ((growth + 1) * now**growth)
        return sums[ahead.clamp(0, known)] + float(self.values[-1]) * beyond

    def pieces(self, start: int, stop: int, most: int) -> list[tuple[int, float]]:
        """The updates from step ``start`` to ``stop`` as at most ``most`` runs, each a count and its mean rate."""
        within = self.values[start - self.step : stop - self.step]
        steady = not len(within) or bool((within == within[0]).all())
        cuts = torch.linspace(start, stop, 2 if steady else most + 1, dtype=torch.float64).round().long().unique()
        times = pairwise(self.clock(cuts).tolist())
        return [
            (b - a, (end - begin) / (b - a))
            for (a, b), (begin, end) in zip(pairwise(cuts.tolist()), times, strict=True)
        ]


def shared_rates(step: int, by_group: Tensor) -> tuple[Rates, list[float]]:
    """One sequence of rates for all parameter groups, (T, G), and each group's mean multiple of it."""
    totals = by_group.sum(0)
    scales = totals / totals.max() if totals.any() else torch.ones_like(totals)
    return Rates(step, by_group[:, totals.argmax()]), scales.tolist()
