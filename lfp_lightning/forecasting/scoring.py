"""How far forecasts were from what then happened."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lfp_lightning.forecasting.curves import Curves

HORIZONS = (2, 4, 10)  # times the step of the forecast
# Nobody cares whether a band ends at 1% or at 0.1%, or how far above 100% it strays.
_CLIP = (math.log(0.02), math.log(1.5))
_OPEN = math.log(0.1)  # Only bands that were still above this are scored.


def clipped(log: Tensor) -> Tensor:
    """ln error within the range that is scored."""
    return log.clamp(*_CLIP)


def outcomes(forecast: Curves, measured: Curves, step: int) -> tuple[Tensor, Tensor]:
    """The forecast and the measured ln error at ``step``, clipped, of the columns that were open at the forecast."""
    scored = measured.recent(forecast.first) > _OPEN
    return clipped(forecast.at(step))[scored], clipped(measured.level(0.9 * step, 1.1 * step))[scored]


def misses(forecasts: Iterable[Curves], measured: Curves, horizons: Iterable[float] = HORIZONS) -> Tensor:
    """|ln(forecast / measured)| of each open column of each forecast, at each horizon that the run has reached."""
    pairs = [
        outcomes(forecast, measured, step)
        for forecast in forecasts
        for horizon in horizons
        if forecast.first < (step := round(horizon * forecast.first)) <= measured.last
    ]
    return torch.cat([measured.log.new_empty(0), *((expected - real).abs() for expected, real in pairs)])


def covered(intervals: Iterable[tuple[Curves, Curves]], measured: Curves) -> Tensor:
    """Whether each interval, a lower and an upper end, held what was measured, in the order of :func:`misses`."""
    held = [torch.empty(0, dtype=torch.bool)]
    for lower, upper in intervals:
        for step in (round(horizon * lower.first) for horizon in HORIZONS):
            if lower.first < step <= measured.last:
                (low, real), (high, _) = outcomes(lower, measured, step), outcomes(upper, measured, step)
                held.append((low <= real) & (real <= high))
    return torch.cat(held)
