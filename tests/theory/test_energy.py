import math

import pytest
import torch

from lfp_lightning.theory.energy import error_bound, fp_energy
from lfp_lightning.theory.flow import LFPFlow
from lfp_lightning.theory.gamma_kernels import PowerLawKernel
from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel
from tests.theory.points import ball

KERNEL = TwoLayerKernel(1.0, 1.0, 2.0)


@pytest.mark.parametrize("frequency", [1, 3])
@pytest.mark.parametrize("exponent", [2, 4])
def test_the_energy_of_a_sampled_sine_rises_to_its_integral(exponent, frequency):
    grids = [torch.linspace(-math.pi, math.pi, n, dtype=torch.float64) for n in (9, 33, 257)]
    coarse, medium, fine = (fp_energy(PowerLawKernel(exponent), x, torch.sin(frequency * x)) for x in grids)
    assert coarse < medium < fine == pytest.approx(math.pi * frequency**exponent, rel=1e-3)


def test_the_energy_grows_over_training_to_its_closed_form():
    x, y = ball(12, 3), ball(12, 2, seed=1)
    flow = LFPFlow(KERNEL, x, y)
    assert 0 == flow.energy(0) < flow.energy(10) < flow.energy()
    assert flow.energy() == pytest.approx(float((y * torch.linalg.solve(KERNEL(x), y)).sum()))


def test_the_bound_lies_above_the_error_and_marks_an_estimate():
    centres, alpha, x, x_test = ball(5, 2), ball(5, 1, seed=1), ball(766, 2, seed=2), ball(200, 2, seed=3)
    energy = float(alpha.T @ KERNEL(centres) @ alpha)
    data = (x, KERNEL(x, centres) @ alpha, x_test, KERNEL(x_test, centres) @ alpha)
    exact, estimate = error_bound(KERNEL, *data, energy=energy), error_bound(KERNEL, *data)
    assert (exact.estimated, estimate.estimated) == (False, True)
    assert 0 < exact.test_error < estimate.bound < exact.bound
    # At this n the bound only just matches f² ≤ E · sup K(x, x), which needs no data at all.
    assert exact.bound == pytest.approx(energy * float(KERNEL.diagonal(torch.cat([x, x_test])).max()), rel=1e-3)


def test_refuses_a_bound_without_a_constant():
    x = ball(5, 1)
    with pytest.raises(ValueError, match="cutoff"):
        error_bound(PowerLawKernel(2), x, x, x, x)
    with pytest.raises(ValueError, match="probability"):
        error_bound(KERNEL, x, x, x, x, delta=5)
