import pytest
import torch
from torch import nn
from torch.func import functional_call, jvp

from lfp_lightning.core.untouched import preserved
from lfp_lightning.measure.tangent.linearisation import Linearisation, Pass


def convolutional():
    layers = [nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True), nn.Conv2d(3, 6, 2, groups=3)]
    layers += [nn.BatchNorm2d(6, track_running_stats=False), nn.LayerNorm([2, 2])]
    return nn.Sequential(*layers, nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(6, 2)).double()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("by_input", [False, True])
def test_value_and_gradients_are_those_of_eq_7(layout, by_input):
    torch.manual_seed(0)
    initial = convolutional()
    x = torch.randn(4, 2, 6, 6, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_(by_input)
    linearisation = Linearisation(initial, [""])
    origin = {name: parameter.detach() for name, parameter in initial.named_parameters()}
    shift = {name: torch.randn_like(value).requires_grad_() for name, value in origin.items()}
    for name, weight in linearisation.weights.items():
        weight.data += shift[name].detach()

    with preserved(initial, guard=(use := Pass(linearisation))) as snapshot, use.installed(initial, snapshot):
        found = initial(x)
    expected = sum(jvp(lambda weights: functional_call(initial, weights, (x,)), (origin,), (shift,)))
    torch.testing.assert_close(found, expected)
    if by_input:
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), x, retain_graph=True) for y in (found, expected))
        )
    linearisation.backward(found.square().sum())
    torch.testing.assert_close(
        [weight.grad for weight in linearisation.weights.values()],
        list(torch.autograd.grad(expected.square().sum(), list(shift.values()))),
    )
