"""The learning rates of the steps to come, and the clock that they drive."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rates:
    """``values[k]`` is the rate of the update that follows step ``step + k``. The last one holds from there on.

    >>> Rates(10, torch.tensor([0.5])).clock(torch.tensor([10, 30])).tolist()
    [0.0, 10.0]
    """

    step: int
    values: Tensor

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
