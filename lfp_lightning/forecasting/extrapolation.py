"""Forecasts from the measured curves alone."""

import torch
from torch import Tensor

from lfp_lightning.forecasting.curves import Curves
from lfp_lightning.forecasting.rates import Rates

_KEPT_SLOPE, _KEPT_POWER = 0.85, 0.5
# ln E falls as this power of the time: less for a band that is further on, since its easy part has gone.
_POWER, _POWER_PER_LOG_ERROR, _LEAST_LOG_ERROR = 0.75, 0.4, -2.3


def exponential(measured: Curves, steps: Tensor) -> Curves:
    """The plain baseline: each error goes on falling by the same factor a step as over the last half of the run."""
    step = measured.last
    return Curves(steps, measured.recent(step) + (steps - step)[:, None] * measured.slope(step / 2).clamp_max(0))


def damped_trend(measured: Curves, steps: Tensor, rates: Rates) -> Curves:
    """A forecast in which each error falls at its present rate, but ever more slowly, on the learning rate's clock."""
    step, now = measured.last, measured.recent(measured.last)
    time = _time(step, steps, rates)
    power = _POWER + _POWER_PER_LOG_ERROR * now.clamp(_LEAST_LOG_ERROR, 0)
    elapsed = (torch.expm1(power * time.log()) / power).where(power != 0, time.log())
    return Curves(steps, now + _KEPT_SLOPE * step * measured.slope(2 * step / 3).clamp_max(0) * elapsed)


def damped_power_law(measured: Curves, steps: Tensor, rates: Rates) -> Curves:
    """A forecast in which each error keeps a part of the power of the step that it has followed lately, up or down."""
    step, lately = measured.last, measured.since(max(1, measured.last // 2))
    centred = lately.steps.double().log() - lately.steps.double().log().mean()
    power = centred @ lately.log / centred.square().sum().clamp_min(1e-300)
    return Curves(steps, measured.recent(step) + _KEPT_POWER * power * _time(step, steps, rates).log())


def _time(step: int, steps: Tensor, rates: Rates) -> Tensor:
    """The steps (S, 1) as multiples of the present one, on the clock of the learning rate."""
    # Where the rate is about to rise, as in a warm-up, the present slope says little about the slope at the new rate.
    unit = max(float(rates.values[0]), float(rates.values[:step].mean()), 1e-300)
    return 1 + rates.clock(steps)[:, None] / (unit * step)
