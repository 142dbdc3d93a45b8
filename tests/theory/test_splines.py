import pytest
import torch

from lfp_lightning.theory.flow import LFPFlow
from lfp_lightning.theory.gamma_kernels import PowerLawKernel
from lfp_lightning.theory.splines import cubic_spline, linear_spline
from tests.theory.points import ball, relative_error


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("spline", "exponent"), [(linear_spline, 2), (cubic_spline, 4)])
def test_is_the_limit_of_its_power_law_within_and_beyond_the_data(spline, exponent, seed):
    x, y, probe = ball(8, 1, seed), ball(9, 2, seed + 9), torch.linspace(-2, 2, 41)
    x = torch.cat([x, x[:1]])
    assert relative_error(spline(x, y, probe), LFPFlow(PowerLawKernel(exponent), x, y).limit(probe)) < 1e-6


def test_fits_noise_on_points_too_dense_for_a_kernel_matrix():
    x, y = ball(20_000, 1), ball(20_000, 1, seed=1)
    assert relative_error(cubic_spline(x, y, x), y) < 1e-9


@pytest.mark.parametrize(("x", "message"), [(torch.ones(3), "two different"), (ball(3, 2), "on a line")])
def test_refuses_points_that_define_no_spline(x, message):
    with pytest.raises(ValueError, match=message):
        cubic_spline(x, torch.zeros(3), x)
