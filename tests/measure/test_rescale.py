import pytest
import torch
from torch import nn

from lfp_lightning.measure.jacobians.rescale import rescale_to_exponent
from tests.measure.lyapunov_references import dense_log_singular_values, gaussian_layers, inputs


@pytest.mark.parametrize("target", [-0.4, 0.0, 0.15])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_the_dense_jacobian_has_the_chosen_exponent(activation, target):
    model, x = nn.Sequential(*gaussian_layers([16] * 7, activation=activation, bias_std=0.1)), inputs(6, 16)
    weight, bias = model[2][0].weight.clone(), model[2][0].bias.clone()
    factor = rescale_to_exponent(model, x, target)
    assert dense_log_singular_values(model, x)[:, 0].mean().item() / 6 == pytest.approx(target, abs=2.1e-3)
    torch.testing.assert_close(model[2][0].weight, factor * weight)
    assert torch.equal(model[2][0].bias, bias)


def test_an_exponent_out_of_reach_leaves_the_weights_as_they_were():
    linear = gaussian_layers([4, 4])[0][0]
    weight = linear.weight.clone()
    with pytest.raises(ValueError, match="No common factor"):
        rescale_to_exponent([nn.Sequential(linear, nn.LayerNorm(4))], inputs(3, 4), 5.0)
    assert torch.equal(linear.weight, weight)


def test_functions_have_no_weights():
    with pytest.raises(ValueError, match="no weight matrices"):
        rescale_to_exponent([torch.tanh], inputs(3, 4))
