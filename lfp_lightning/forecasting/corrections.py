"""From the curves of a fixed kernel to a forecast for a network whose kernel moves, and the interval around it.

The constants were chosen on the tuning seeds of ``scripts/bench/forecast``. A change needs a new score on other seeds.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lfp_lightning.forecasting.curves import Curves
from lfp_lightning.forecasting.rates import Rates

# The kernel grows as features form, as this power of the step. Under Adam the preconditioner grows as well.
GROWTH_UNDER_SGD, GROWTH_UNDER_ADAM = 0.8, 1.2
NOISE_STEPS = 4  # What full-batch descent would remove in this many steps is taken to be the batches' noise.

_FULL_MOTION = 0.1  # the relative change of the kernel, as the step doubles, from which it counts as fully moving
_STILL = 0.1
_REVISION = 1 / 3
_SMALL_FALL = 0.2
_STEEPENING = 0.07  # per ln(s / t): a band that has begun to fall grows the features that it needs
_NOISE = 0.2
_LEAST_LOG, _DEEPEST_FALL = -5.0, 2.5
# The distances to the interval's ends: per ln(s / t), per unit of forecast change, and per unit of the last miss.
_SIDES = {  # below, and above
    "kernel": ((0.3, 0.1, 1.0), (0.01, 0.5, 0.55)),
    "extrapolation": ((0.5, 0.2, 1.0), (0.01, 0.7, 0.4)),
    "held-out kernel": ((0.095, 0.58, 0.5), (0.05, 0.165, 0.3)),
    "held-out extrapolation": ((0.35, 0.5, 0.2), (0.055, 0.78, 0.0)),
}
_LOSING_FACTOR, _LOSING_MARGIN = 1.5, 0.05


@dataclass(frozen=True)
class Motion:
    """How fast the tangent kernel and the loss's curvature change as training goes on.

    Each is from 0, for what has stayed as it was, to 1, for what moves as in a network that learns features.

    Attributes:
        kernel: The motion of the preconditioned tangent kernel.
        curvature: The motion of the loss's curvature, which only a squared error keeps.
    """

    kernel: float = 1.0
    curvature: float = 1.0

    @classmethod
    def between(cls, earlier_step: int, earlier_sketch: Tensor, step: int, sketch: Tensor) -> "Motion":
        """The motion between two steps, from the sketches of their kernels."""
        if sketch.shape != earlier_sketch.shape:
            return cls()
        change = (sketch - earlier_sketch).norm(dim=1) / earlier_sketch.norm(dim=1)
        doublings = math.log2(step / earlier_step) if earlier_step else 1.0
        return cls(*(change / doublings / _FULL_MOTION).nan_to_num(1.0).clamp_max(1).tolist())

    @property
    def overall(self) -> float:
        return max(self.kernel, self.curvature)

    @property
    def still(self) -> bool:
        """Whether training has been linear to within about 1%."""
        return self.overall < _STILL


def corrected(fixed: Curves, measured: Curves, earlier: Curves | None, motion: float) -> Curves:
    """Correct the curves of the present kernel, ``fixed``, by how those of an ``earlier`` kernel have fared.

    A kernel that promises more than the earlier one did will go on improving, so that revision is carried forward.
    And where only part of the earlier one's promised fall came about, only that part of the new fall is expected.
    """
    step, now = fixed.first, measured.recent(fixed.first)
    # The Krylov space holds none of the slowest modes, so it says nothing about a fall much deeper than this.
    floor = (now - _DEEPEST_FALL).clamp_max(_LEAST_LOG)
    log, ahead = fixed.log.maximum(floor), (fixed.steps / step).log()[:, None]
    if earlier is not None:
        revision = (log - earlier.at(fixed.steps).maximum(floor)).clamp_max(0)
        revision = Curves(fixed.steps, revision).at(fixed.steps.clamp_max(max(step, earlier.last)))
        revisions = ahead / math.log(step / earlier.first)
        log = (log + motion * _REVISION * revisions * revision).maximum(floor)
        then = measured.recent(earlier.first)
        promised, fallen = then - earlier.at(step).maximum(floor), then - now
        delivered = (fallen.clamp_min(0) + _SMALL_FALL) / (promised.clamp_min(0) + _SMALL_FALL)
        log = now + (log - now) * delivered.clamp_max(1)
    log = (log + motion * _STEEPENING * ahead * (log - now).clamp_max(0)).maximum(floor)
    return Curves(fixed.steps, torch.cat([now[None], log[1:]]))


def with_noise(forecast: Curves, fixed: Curves, settled: Tensor, rate_ratio: Tensor) -> Curves:
    """Add the error that mini-batches keep up, which shrinks with the loss and with the learning rate.

    Args:
        forecast: The forecast without it.
        fixed: The curves of the fixed kernel, whose last column is the root of the loss.
        settled: ln error (C,) after ``NOISE_STEPS`` of the kernel's flow.
        rate_ratio: The learning rate at each of the steps, over the present one, (S,).
    """
    noise = ((2 * forecast.log[0]).exp() - (2 * settled).exp()).clamp_min(0)
    shrinkage = (fixed.log[:, -1] - settled[-1]).exp().nan_to_num(1.0) * rate_ratio.clamp_max(1)
    log = 0.5 * ((2 * forecast.log).exp() + _NOISE * shrinkage[:, None] * noise).log()
    return Curves(forecast.steps, torch.cat([forecast.log[:1], log[1:]]))


def carried(standing: Curves, measured: Curves, steps: Tensor) -> Curves:
    """A recent forecast, moved so that it starts from the errors measured now."""
    return Curves(steps, standing.at(steps) + measured.recent(measured.last) - standing.at(measured.last))


def interval(forecast: Curves, method: str, miss: Tensor, doubt: Tensor | float = 1.0) -> tuple[Curves, Curves]:
    """The lower and upper ends of the 80% interval. It is lopsided, since a stuck band may give way at any time.

    Args:
        forecast: Its first row is the present.
        method: ``"kernel"`` or ``"extrapolation"``, after ``"held-out "`` for those errors.
        miss: |ln ratio| (C,) by which the forecast of about half as many steps ago missed the present errors.
        doubt: From 1 down to 0 for a step at which the forecast is exact, (S, 1).
    """
    ahead = (forecast.steps / forecast.first).log()[:, None]
    parts = (doubt * ahead, doubt * (forecast.log - forecast.log[0]).abs(), miss * ahead.sqrt())
    below, above = (sum(c * part for c, part in zip(side, parts, strict=True)) for side in _SIDES[method])
    return Curves(forecast.steps, forecast.log - below), Curves(forecast.steps, forecast.log + above)


def widened(lower: Curves, upper: Curves, rates: Rates) -> tuple[Curves, Curves]:
    """The interval, widened to hold the run also if it goes at the other pace that ``rates`` allows."""
    if rates.is_sure:
        return lower, upper
    steps = rates.as_far(lower.steps)
    # An error falls ever more slowly, so beyond the last step it stays above the line on which it got there.
    beyond = (steps - lower.last).clamp_min(0)[:, None] * lower.slope(lower.last).clamp_max(0)
    low, high = lower.log.minimum(lower.at(steps) + beyond), upper.log.maximum(upper.at(steps))
    return Curves(lower.steps, low), Curves(upper.steps, high)


def is_losing(kernel_miss: Tensor, trend_miss: Tensor) -> bool:
    """Whether the kernel's forecasts have clearly done worse than extrapolation, by their mean |ln ratio|."""
    return bool(kernel_miss > _LOSING_FACTOR * trend_miss + _LOSING_MARGIN)
