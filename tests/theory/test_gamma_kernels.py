import math

import pytest
import scipy.interpolate
import scipy.special
import torch

from lfp_lightning.theory.flow import LFPFlow
from lfp_lightning.theory.gamma_kernels import ExponentialKernel, GammaKernel, PowerLawKernel
from tests.theory.points import ball, relative_error


@pytest.mark.parametrize("d", [1, 2, 5, 10])
@pytest.mark.parametrize(
    "make",
    [
        lambda d: ExponentialKernel(0.7),
        lambda d: PowerLawKernel(d + 2.5, cutoff=1.3),
        lambda d: PowerLawKernel(d + 1.7),
        lambda d: PowerLawKernel(d + 2),
        lambda d: 2 * PowerLawKernel(d + 3) + 0.5 * PowerLawKernel(d + 2, cutoff=2.0),
    ],
)
def test_is_the_fourier_transform_of_its_gamma(make, d):
    """uᵀKu = ∫ γ |û|² dξ / (2π)^d, for a u that is blind to the null space, by the radial Bessel transform."""
    kernel, x = make(d), ball(d + 3, d)
    u = torch.linalg.svd(torch.cat([torch.ones(len(x), 1), x], 1))[0][:, -1]
    xi = torch.logspace(-2.5, 3.5, 3000, dtype=torch.float64)
    z = (xi[:, None] * torch.pdist(x)).numpy()
    wave = torch.tensor(math.gamma(d / 2) * (2 / z) ** (d / 2 - 1) * scipy.special.jv(d / 2 - 1, z))
    first, second = torch.triu_indices(len(x), len(x), 1)
    power = u.square().sum() + 2 * wave @ (u[first] * u[second])
    sphere = 2 * math.pi ** (d / 2) / math.gamma(d / 2)
    integral = torch.trapezoid(kernel.gamma(xi, d) * power * xi**d, xi.log()) * sphere / (2 * math.pi) ** d
    assert float(integral / (u @ kernel(x) @ u)) == pytest.approx(1, rel=4e-3)


@pytest.mark.parametrize("d", [1, 2])
def test_a_large_box_gives_the_closed_form(d):
    x = ball(6, d)
    boxed = GammaKernel(lambda xi: torch.exp(-xi), period=60.0, max_frequency=14.0)
    assert relative_error(boxed(x), ExponentialKernel(1.0)(x)) < 3e-3


@pytest.mark.parametrize(("d", "power", "name"), [(2, 2, "thin_plate_spline"), (3, 3, "cubic"), (2, 5, "quintic")])
def test_the_limit_of_a_power_law_is_the_polyharmonic_spline(d, power, name):
    x, y, probe = ball(30, d), ball(30, 2, seed=1), ball(8, d, seed=2)
    expected = torch.tensor(scipy.interpolate.RBFInterpolator(x.numpy(), y.numpy(), kernel=name)(probe.numpy()))
    assert relative_error(LFPFlow(PowerLawKernel(d + power), x, y).limit(probe), expected) < 1e-7


@pytest.mark.parametrize(
    ("make", "d", "message"),
    [
        (lambda: PowerLawKernel(2), 2, "fall faster"),
        (lambda: PowerLawKernel(2, cutoff=-1), 1, "cutoff"),
        (lambda: -1 * ExponentialKernel(1), 1, "positive"),
        (lambda: GammaKernel(torch.cos, period=9, max_frequency=9), 1, "finite rate"),
        (lambda: GammaKernel(torch.exp, period=0.5, max_frequency=9), 1, "wrap around"),
        (lambda: GammaKernel(torch.exp, period=9, max_frequency=9), 10, "waves"),
    ],
)
def test_refuses_a_gamma_without_a_kernel(make, d, message):
    with pytest.raises(ValueError, match=message):
        make()(ball(5, d))
