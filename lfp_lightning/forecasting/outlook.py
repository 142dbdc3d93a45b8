"""What a forecast means for the diagnosis: whether the open bands are on their way, and what more steps would bring."""

import math

import torch
from torch import Tensor

from lfp_lightning.contexts import Outlook
from lfp_lightning.forecasting.curves import Curves, future_steps
from lfp_lightning.forecasting.extrapolation import damped_trend
from lfp_lightning.forecasting.rates import Rates

AHEAD = 4  # times the step, at which the error that is left is taken


def outlook(ahead: Curves, sizes: Tensor, threshold: float) -> Outlook:
    """The outlook of a forecast.

    Args:
        ahead: From the present step on, each band's error, and in the last column the whole error in any unit.
        sizes: The present residual in each band, over the whole target, (B,).
        threshold: The error at which a band counts as learned.
    """
    step, due = ahead.first, ahead.crossings(threshold)[:-1]
    change = (ahead.at(AHEAD * step) - ahead.log[0]).exp()
    weights = sizes.square().where(~due.isnan(), 0.0)
    left = ((weights * change[:-1].square()).nansum() / weights.sum()).sqrt() if weights.any() else change[-1]
    matters = (due > step) & (sizes > threshold / 2)
    expected = due[matters & due.isfinite()]
    is_stuck = matters.any() and due[sizes.where(matters, 0.0).argmax()] == math.inf
    more_steps = int(expected.max()) - step if len(expected) else 0
    return {"more_steps": None if is_stuck else more_steps, "left": float(left.nan_to_num(0.0))}


def extrapolated_outlook(measured: Curves, sizes: Tensor, threshold: float) -> Outlook:
    """The outlook of measured errors alone, at a steady learning rate."""
    step = measured.last
    steps = torch.cat([torch.tensor([step]), future_steps(step, None)])
    return outlook(damped_trend(measured, steps, Rates(step, torch.ones(1))), sizes, threshold)
