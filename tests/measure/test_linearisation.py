import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, jvp

from lfp_lightning.measure.tangent.linearisation import Linearisation


def convolutional():
    layers = [nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True), nn.Conv2d(3, 6, 2, groups=3)]
    return nn.Sequential(*layers, nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(6, 2)).double()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("by_input", [False, True])
def test_value_and_gradients_are_those_of_eq_7(layout, by_input):
    torch.manual_seed(0)
    initial = convolutional()
    x = torch.randn(4, 2, 6, 6, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_(by_input)
    linearisation = Linearisation(copy.deepcopy(initial), [""])
    with linearisation.running():
        linearisation.root(x)  # fixes θ₀
    origin = {name: parameter.detach() for name, parameter in initial.named_parameters()}
    shift = {name: torch.randn_like(value).requires_grad_() for name, value in origin.items()}
    linearisation.root.load_state_dict({name: origin[name] + shift[name] for name in origin})

    with linearisation.running():
        found = linearisation.root(x)
    expected = sum(jvp(lambda weights: functional_call(initial, weights, (x,)), (origin,), (shift,)))
    torch.testing.assert_close(found, expected)
    inputs = [x] if by_input else []
    torch.testing.assert_close(
        torch.autograd.grad(found.square().sum(), [*linearisation.root.parameters(), *inputs]),
        torch.autograd.grad(expected.square().sum(), [*shift.values(), *inputs]),
    )
