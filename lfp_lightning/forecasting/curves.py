"""Errors against the step, measured or forecast. Each column is a band, or the root of the loss."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

LEAST_ERROR = 1e-15  # An error can be exactly 0, and its logarithm is needed.
_STEPS_AN_OCTAVE = 6
_HORIZON = 20  # times the step: enough for the next forecast, which looks ten times ahead, to be compared with this one


def log_of(errors: Tensor) -> Tensor:
    """The natural logarithm in float64, finite unless an error is NaN or infinite."""
    return errors.double().clamp_min(LEAST_ERROR).log()


def future_steps(step: int, end: int | None) -> Tensor:
    """Rising steps after ``step`` > 0, among them 2, 4 and 10 times it and ``end``, to 20 times it or twice ``end``.

    >>> steps = future_steps(25, 4400).tolist()
    >>> steps[:7], steps[-1]
    ([28, 31, 35, 40, 45, 50, 56], 8800)
    """
    last = max(_HORIZON * step, 2 * (end or 0))
    count = math.ceil(_STEPS_AN_OCTAVE * math.log2(last / step))
    steps = {round(step * 2 ** (k / _STEPS_AN_OCTAVE)) for k in range(count)} | {
        10 * step,
        end or 0,
        2 * (end or 0),
        last,
    }
    return torch.tensor(sorted(s for s in steps if step < s <= last))


@dataclass(frozen=True)
class Curves:
    """ln error, ``log`` (S, C), at rising ``steps`` (S,). A forecast's first row is the step at which it was made."""

    steps: Tensor
    log: Tensor
    _levels: dict[tuple[float, float], Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def empty(cls) -> "Curves":
        return cls(torch.empty(0, dtype=torch.long), torch.empty(0, dtype=torch.float64))

    def with_row(self, step: int, errors: Tensor) -> "Curves":
        """These curves with the ``errors`` (C,) of one more step, in place of any from that step on."""
        before = self.up_to(step - 1)
        return Curves(torch.cat([before.steps, torch.tensor([step])]), torch.cat([before.log, log_of(errors)[None]]))

    @property
    def errors(self) -> Tensor:
        """The errors themselves, (S, C), capped so that they are finite where a descent diverges."""
        return self.log.exp().clamp_max(1e30)

    @property
    def first(self) -> int:
        return int(self.steps[0])

    @property
    def last(self) -> int:
        return int(self.steps[-1])

    def at(self, steps: Tensor | int) -> Tensor:
        """The values (..., C) at ``steps`` (...), on straight lines between the points, and level beyond the ends."""
        wanted = torch.as_tensor(steps).clamp(self.first, self.last)
        right = torch.searchsorted(self.steps, wanted)
        left = (right - 1).clamp_min(0)
        share = (wanted - self.steps[left]).double() / (self.steps[right] - self.steps[left]).clamp_min(1)
        return self.log[left].lerp(self.log[right], share[..., None])

    def level(self, low: float, high: float) -> Tensor:
        """The median (C,) over the steps from ``low`` to ``high``, which a spike does not move."""
        if (low, high) not in self._levels:  # A score asks for the same few windows many times.
            inside = self.log[(self.steps >= low) & (self.steps <= high)]
            self._levels[low, high] = inside.quantile(0.5, dim=0) if len(inside) else self.at(round((low + high) / 2))
        return self._levels[low, high]

    def recent(self, step: int) -> Tensor:
        """The level (C,) over the last tenth of the steps up to ``step``."""
        return self.level(0.9 * step, step)

    def slope(self, since: float) -> Tensor:
        """The least-squares change per step (C,) from step ``since`` on, or between the last two points."""
        count = max(2, int((self.steps >= since).sum()))
        steps = self.steps[-count:].double()
        centred = steps - steps.mean()
        return centred @ self.log[-count:] / centred.square().sum().clamp_min(1e-300)

    def up_to(self, step: int) -> "Curves":
        kept = self.steps <= step
        return Curves(self.steps[kept], self.log[kept])

    def since(self, step: int) -> "Curves":
        kept = self.steps >= step
        return Curves(self.steps[kept], self.log[kept])

    def crossings(self, threshold: float) -> Tensor:
        """The step (C,) at which each curve first reaches ``threshold``: ∞ if it does not, NaN if it is NaN."""
        height = self.log - math.log(threshold)
        right = (height <= 0).double().argmax(0, keepdim=True)
        left = (right - 1).clamp_min(0)
        above, below = height.gather(0, left), height.gather(0, right)
        share = (above / (above - below)).where(right > 0, 0.0)
        found = self.steps[left].double().lerp(self.steps[right].double(), share).ceil()[0]
        return found.where((height <= 0).any(0), torch.inf).where(~height[0].isnan(), torch.nan)
