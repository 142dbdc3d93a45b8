"""How a kernel's curves become a forecast. The constants are tuned, so these hold what any choice of them must."""

import math

import pytest
import torch

from lfp_lightning.forecasting import corrections, extrapolation
from lfp_lightning.forecasting.curves import Curves
from lfp_lightning.forecasting.rates import Rates

STEPS = torch.tensor([100, 200, 400])
MEASURED = Curves(torch.tensor([50, 100]), torch.tensor([[0.0], [-1.0]]).double())


def logs(*values, steps=STEPS):
    return Curves(torch.as_tensor(steps), torch.tensor(values).double()[:, None])


def corrected(fixed, earlier=None, motion=0.0, measured=MEASURED):
    earlier = earlier and logs(*earlier, steps=[50, 100, 200, 400])
    return corrections.corrected(logs(*fixed), measured, earlier, motion).log[:, 0]


def test_a_kernels_motion_is_its_relative_change_for_each_doubling_of_the_step():
    def motion(step, *factors):
        sketch = torch.tensor([[3.0, 4.0], [1.0, 0.0]]).double()
        return corrections.Motion.between(100, sketch, step, sketch * torch.tensor(factors).double()[:, None])

    slight = motion(200, 1.002, 1.004)
    assert slight.still and slight.curvature == pytest.approx(2 * slight.kernel, rel=1e-3) and slight.kernel > 0
    assert motion(400, 1.004, 1.0).kernel == pytest.approx(slight.kernel, rel=1e-3)
    assert motion(200, 3.0, 1.0) == corrections.Motion(1.0, 0.0) and not motion(200, 1.0, 1.05).still


def test_a_moving_kernel_steepens_a_fall_in_proportion_and_leaves_a_rise():
    fixed = torch.tensor([-1.0, -1.5, -2.0]).double()
    share = (corrected(fixed.tolist(), motion=1.0) - fixed)[1:] / (fixed[1:] + 1)
    assert 0 < share[0] < 0.5 and share[1] == pytest.approx(2 * share[0])  # one doubling ahead, and two
    assert corrected([-1, -0.8, -0.5], motion=1.0).tolist() == pytest.approx([-1, -0.8, -0.5])


def test_a_promise_that_was_kept_or_bettered_changes_nothing():
    for promised in (-1.0, -0.2):
        assert corrected([-1, -1.5, -2], [0, promised, -1.5, -2]).tolist() == pytest.approx([-1, -1.5, -2])


def test_only_a_hopeful_revision_is_carried_forward_once_for_each_doubling():
    def added(earlier):
        return corrected([-1, -2, -2], earlier, 1.0) - corrected([-1, -2, -2], None, 1.0)

    assert not added([0, -1, -2.5, -2.5]).any()
    _, once, twice = added([0, -1, -1.7, -1.7]).tolist()
    assert -0.3 < once < -0.05 and twice == pytest.approx(2 * once, rel=0.1)


def test_a_fall_is_followed_only_as_deep_as_the_kernel_can_see():
    assert -8 < corrected([-1, -30, -60])[-1] < math.log(0.01)
    assert -16 < corrected([-9, -30, -60], measured=logs(0, -9, steps=[50, 100]))[-1] < -10


def test_the_noise_of_batches_adds_in_squares_and_shrinks_with_the_loss_and_the_rate():
    def added(settled=0.3, root_of_loss=1.0, rate=1.0):
        errors = torch.tensor([[0.5, 1], [0.2, root_of_loss], [0.1, root_of_loss]]).double()
        forecast, ratios = Curves(STEPS, errors.log()), torch.tensor([1, rate, rate])
        noisy = corrections.with_noise(forecast, forecast, torch.tensor([settled, 1]).double().log(), ratios)
        return (noisy.log.exp().square() - errors.square())[:, 0].tolist()

    _, some, _ = added()
    assert added() == pytest.approx([0, some, some]) and 0 < some <= 0.5**2 - 0.3**2
    assert added(settled=0.4)[1] == pytest.approx(some * (0.5**2 - 0.4**2) / (0.5**2 - 0.3**2))
    assert added(root_of_loss=0.5)[1] == pytest.approx(some / 2) == added(rate=0.5)[1]
    assert added(rate=3.0)[1] == pytest.approx(some)
    assert added(rate=0.0) == pytest.approx([0, 0, 0]) == added(settled=0.6)


def test_a_carried_forecast_keeps_its_fall_and_starts_from_the_present():
    standing = logs(0, -0.6, -1.1, -1.3, steps=[50, 100, 200, 400])
    assert corrections.carried(standing, MEASURED, STEPS).log[:, 0].tolist() == pytest.approx([-1, -1.5, -1.7])


def test_a_trend_starts_near_the_present_slope_and_flattens_sooner_for_a_band_that_is_further_on():
    def falls(now):
        measured = logs(now + 0.5, now + 0.25, now, steps=[50, 75, 100])
        ahead = extrapolation.damped_trend(measured, torch.tensor([100, 101, 1000]), Rates(100, torch.ones(1)))
        return (now - ahead.log[:, 0]).tolist()

    (none, first, far), (*_, further_on) = falls(-0.2), falls(-2.0)
    assert none == pytest.approx(0, abs=1e-6) and 0.007 < first <= 0.01
    assert 0 < further_on < far < 900 * first and falls(0.5) == pytest.approx(falls(0.0))
