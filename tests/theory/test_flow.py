import math

import pytest
import torch

from lfp_lightning.theory.descent import KernelDescent
from lfp_lightning.theory.flow import LFPFlow
from lfp_lightning.theory.gamma_kernels import ExponentialKernel, GammaKernel, PowerLawKernel
from lfp_lightning.theory.splines import cubic_spline, linear_spline
from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel
from tests.theory.points import ball, relative_error

KERNEL = TwoLayerKernel(1.0, 1.0, 2.0)
CIRCLE = torch.arange(32, dtype=torch.float64) * (2 * math.pi / 32)


@pytest.mark.parametrize("time", [0.0, 0.3, 500.0])
def test_the_flow_is_the_matrix_exponential_for_any_start_and_density(time):
    x, y, probe, weights = ball(15, 3), ball(15, 2, seed=1), ball(6, 3, seed=2), ball(15, 1, seed=3)[:, 0].abs()

    def initial(points):
        return points[:, :2].sin()

    gram, density = KERNEL(x), weights / weights.sum()
    remaining = torch.matrix_exp(-time * gram * density) @ (y - initial(x))
    expected = initial(probe) + KERNEL(probe, x) @ torch.linalg.solve(gram, y - initial(x) - remaining)
    flow = LFPFlow(KERNEL, x, y, initial=initial, weights=weights)
    assert relative_error(flow.at(probe, time), expected) < 1e-10
    assert flow.loss(time) == pytest.approx(float(density @ remaining.square().sum(1)) / 2)
    limit = initial(probe) + KERNEL(probe, x) @ torch.linalg.solve(gram, y - initial(x))
    assert relative_error(flow.limit(probe), limit) < 1e-10


@pytest.mark.parametrize(("momentum", "nesterov"), [(0.0, False), (0.25, False), (0.95, False), (0.9, True)])
@pytest.mark.parametrize("scale", [1e-6, 0.25, 1.0, 1.3])
def test_any_step_is_reached_at_once(momentum, nesterov, scale):
    """A scale of 1 gives the top mode a root at zero, and 0.25 with momentum 0.25 a double root."""
    x, y, probe = ball(10, 2), ball(10, 2, seed=1), ball(4, 2, seed=2)
    flow, descent = LFPFlow(KERNEL, x, y), KernelDescent(KERNEL, x, y)
    lr = scale / float(flow.rates[0])
    for step in range(1, 101):
        descent.step(descent.gradient(), lr, momentum, nesterov)
        if step in (1, 2, 7, 100):
            predicted = flow.after(probe, step, lr, momentum=momentum, nesterov=nesterov)
            assert relative_error(predicted, descent.displacement(probe)) < 1e-8
    assert not flow.after(probe, 0, lr).any()
    late = flow.after(probe, 10**15, lr, momentum=momentum, nesterov=nesterov)
    assert relative_error(late, flow.limit(probe)) < 1e-8


@pytest.mark.parametrize("function", [lambda xi: xi**-2, lambda xi: torch.exp(-xi), lambda xi: xi**2 / 25])
def test_on_a_uniform_density_each_frequency_decays_at_its_own_gamma(function):
    """So an increasing γ learns sin 5x first."""
    kernel = GammaKernel(function, period=2 * math.pi, max_frequency=10)
    flow = LFPFlow(kernel, CIRCLE, CIRCLE.sin() + (5 * CIRCLE).sin())
    low, high = -torch.expm1(-7 * function(torch.tensor([1.0, 5.0], dtype=torch.float64)) / (2 * math.pi))
    probe = 0.9 * CIRCLE
    assert relative_error(flow.at(probe, 7.0)[:, 0], low * probe.sin() + high * (5 * probe).sin()) < 1e-10


@pytest.mark.parametrize("kernel", [ExponentialKernel(0.5), PowerLawKernel(4), PowerLawKernel(4, cutoff=1.0)])
def test_the_dissipation_adds_up_to_the_fall_of_the_loss(kernel):
    flow = LFPFlow(kernel, ball(9, 1), ball(9, 2, seed=1))
    xi = (torch.arange(-20_000, 20_000, dtype=torch.float64) + 0.5) * 0.02
    fall = (flow.loss(2 - 1e-3) - flow.loss(2 + 1e-3)) / 2e-3
    assert float(flow.dissipation(xi, 2.0).sum()) * 0.02 / (2 * math.pi) == pytest.approx(fall, rel=1e-4)


def test_an_infinite_rate_at_zero_is_the_limit_of_a_small_cutoff():
    x, y, probe = ball(9, 1), ball(9, 1, seed=1), ball(5, 1, seed=2)
    exact, near = (LFPFlow(PowerLawKernel(2, cutoff=cutoff), x, y).at(probe, 3.0) for cutoff in (0.0, 1e-5))
    assert relative_error(near, exact) < 1e-4


def test_repeated_points_end_at_their_mean_and_count_twice_on_the_way():
    x, y = ball(6, 2), ball(6, 1, seed=1)
    x, y = torch.cat([x, x[:1]]), torch.cat([y, y[:1] + 1])
    flow, descent = LFPFlow(KERNEL, x, y), KernelDescent(KERNEL, x, y)
    for _ in range(20):
        descent.step(descent.gradient(), 0.4)
    assert relative_error(flow.after(x, 20, 0.4), descent.displacement(x)) < 1e-10
    assert flow.limit(x[:1]).item() == pytest.approx(y[0].item() + 0.5)
    assert flow.loss(math.inf) == pytest.approx(0.5 / 14)


def test_near_duplicates_give_the_right_limit_or_a_message():
    x = torch.tensor([-1.0, 0.0, 1e-9, 0.4, 1.0], dtype=torch.float64)
    probe, jump = torch.linspace(-1, 1, 9), torch.tensor([0.0, 1.0, 2.0, 0.0, 1.0])
    assert relative_error(LFPFlow(PowerLawKernel(2), x, jump).limit(probe), linear_spline(x, jump, probe)) < 1e-5
    assert relative_error(LFPFlow(PowerLawKernel(4), x, x.sin()).limit(x)[:, 0], x.sin()) < 1e-8
    flow = LFPFlow(PowerLawKernel(4), x, jump)
    assert flow.at(probe, 1e4).isfinite().all()
    with pytest.raises(ValueError, match="near-duplicate"):
        flow.limit(probe)
    assert LFPFlow(PowerLawKernel(4), x, jump, tolerance=math.inf).limit(x[1:2]).item() == pytest.approx(1.5)


@pytest.mark.parametrize("kernel", [PowerLawKernel(4), TwoLayerKernel(1e-6, 30.0, 4.0)])
def test_thousands_of_points_on_a_line_under_the_cubic_kernel(kernel):
    x, probe = ball(2000, 1, radius=math.pi), torch.linspace(-3, 3, 301, dtype=torch.float64)
    x = x.sign() * x.square() / math.pi  # uniform
    y = torch.sin(x) + torch.sin(5 * x)
    assert relative_error(LFPFlow(kernel, x, y).limit(probe), cubic_spline(x, y, probe)) < 1e-6


@pytest.mark.parametrize("d", [1, 2, 5])
def test_a_stationary_kernel_does_not_care_where_the_origin_is(d):
    x, y, probe = ball(20, d), ball(20, 1, seed=1), ball(5, d, seed=2)
    kernel = PowerLawKernel(d + 3) + PowerLawKernel(d + 1)
    far = LFPFlow(kernel, x + 1e6, y).limit(probe + 1e6)
    assert relative_error(far, LFPFlow(kernel, x, y).limit(probe)) < 1e-6


def test_two_points_under_the_cubic_kernel_give_their_line():
    flow = LFPFlow(PowerLawKernel(4), torch.tensor([0.0, 1.0]), torch.tensor([1.0, 3.0]))
    assert flow.limit(torch.tensor([2.0])).item() == pytest.approx(5.0)


def test_refuses_what_has_no_answer():
    x = ball(5, 1)
    with pytest.raises(ValueError, match="diverges"):
        LFPFlow(KERNEL, x, x).after(x, 10, lr=5.0)
    with pytest.raises(ValueError, match="cutoff"):
        LFPFlow(PowerLawKernel(2), x, x).after(x, 10, lr=0.1)
    with pytest.raises(ValueError, match="general position"):
        LFPFlow(PowerLawKernel(5), x.repeat(1, 2), x)
    with pytest.raises(ValueError, match="weights"):
        LFPFlow(KERNEL, x, x, weights=-torch.ones(5))
    with pytest.raises(ValueError, match="time"):
        LFPFlow(KERNEL, x, x).at(x, -1)
    with pytest.raises(ValueError, match="GB"):
        LFPFlow(KERNEL, torch.linspace(0, 1, 50_000), torch.zeros(50_000))
