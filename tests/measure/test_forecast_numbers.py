"""The forecast's interval, its scores and its reading of an optimizer, against closed forms and real steps."""

import math

import pytest
import torch
from torch import nn

from lfp_lightning.forecasting import corrections, scoring
from lfp_lightning.forecasting.curves import Curves
from lfp_lightning.forecasting.update_rule import update_rule

STEPS = torch.tensor([100, 200, 400, 1000])


def curves(*columns, steps=STEPS):
    return Curves(steps, torch.tensor(columns).double().T.log())


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.AdamW, {}),
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.5, "dampening": 0.2}),
    ],
)
def test_the_rule_of_an_optimizer_with_decay_is_the_step_that_it_takes(make, options):
    weight, gradient = nn.Parameter(torch.tensor([2.0, -3.0]).double()), torch.tensor([5.0, 0.1]).double()
    optimizer = make([weight], lr=1e-7, weight_decay=0.3, **options)
    for _ in range(20):  # The weight all but stands, so the gradient is steady with its decay too.
        before, weight.grad = weight.detach().clone(), gradient.clone()
        optimizer.step()
    (rule,) = update_rule(optimizer, [2.0]).parameters
    expected = 0.5e-7 * (rule.scale * gradient + rule.decay * weight)
    torch.testing.assert_close(expected, before - weight, rtol=1e-4, atol=0)


def widths(errors, method="kernel", miss=0.0, doubt=1.0):
    """How far the interval reaches below the forecast and above it, in ln error at each step."""
    forecast = curves(errors)
    lower, upper = corrections.interval(forecast, method, torch.tensor([miss]), doubt)
    return (forecast.log - lower.log)[:, 0], (upper.log - forecast.log)[:, 0]


STUCK, FALLING = [0.9] * 4, [0.9, 0.2, 0.01, 1e-4]


@pytest.mark.parametrize("method", ["kernel", "extrapolation"])
def test_a_stuck_band_may_give_way_and_a_promised_fall_may_not_come(method):
    below, above = widths(STUCK, method)
    assert (below[1:] > 5 * above[1:]).all() and (above[1:] > 0).all()
    below, above = widths(FALLING, method)
    assert (above[1:] > below[1:]).all()
    assert (above[1:] < math.log(0.9) - torch.tensor(FALLING[1:]).log()).all()


@pytest.mark.parametrize("errors", [STUCK, FALLING])
def test_the_interval_opens_from_the_present_and_with_each_cause_of_doubt(errors):
    plain = torch.stack(widths(errors))
    assert not plain[:, 0].any() and (plain.diff() > 0).all()
    assert (torch.stack(widths(errors, miss=0.5)) > plain)[:, 1:].all()
    assert torch.stack(widths(errors, "extrapolation")).sum() > plain.sum()
    torch.testing.assert_close(torch.stack(widths(errors, doubt=0.5)), plain / 2)


def test_a_forecast_is_scored_at_each_horizon_within_the_errors_that_matter():
    measured = curves([0.8, 0.4, 0.2, 0.001], [0.05, 0.9, 0.9, 0.9])  # The second band was learned already.
    forecast = curves([0.8, 9.0, 0.1, 0.04], [0.05] * 4)
    # Errors count as no more than 150% and no less than 2%.
    assert scoring.misses([forecast], measured).exp().tolist() == pytest.approx([1.5 / 0.4, 2, 2])
    assert len(scoring.misses([forecast], measured.up_to(400))) == 2
    interval = curves([0.8, 0.5, 0.1, 0.01], [1.0] * 4), curves([0.8, 0.6, 0.15, 0.015], [1.0] * 4)
    assert scoring.covered([interval], measured).tolist() == [False, False, True]
