import math

import pytest
import torch

from lfp_lightning.theory.mean_field import mean_field_exponent


@pytest.mark.parametrize(
    ("gain", "bias_std", "activation", "growth"),
    [(0.8, 0, "tanh", 0.8), (3, 0.5, "linear", 3), (1, 0, "relu", 0.5**0.5), (2, 0.3, "relu", 2**0.5)],
)
def test_closed_forms(gain, bias_std, activation, growth):
    assert mean_field_exponent(gain, bias_std, activation=activation) == pytest.approx(math.log(growth), abs=1e-9)


@pytest.mark.parametrize(("gain", "bias_std"), [(1.5, 0.0), (1.0, 0.3), (2.5, 0.3)])
def test_a_very_wide_layer_iterated_to_its_fixed_point(gain, bias_std):
    z, variance = torch.randn(400_000, generator=torch.Generator().manual_seed(0)), 1.0
    for _ in range(30):
        variance = gain**2 * torch.tanh(variance**0.5 * z).square().mean() + bias_std**2
    expected = (gain**2 * torch.cosh(variance**0.5 * z).pow(-4).mean()).log().item() / 2
    assert mean_field_exponent(gain, bias_std) == pytest.approx(expected, abs=4e-3)
