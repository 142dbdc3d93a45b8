"""The stand-in must refuse what the real devices refuse, or the other tests here would show nothing."""

import pytest
import torch
from torch.autograd import forward_ad

from tests.devices.stand_in.device import DEVICE, like


def test_it_refuses_operands_on_the_cpu():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


def test_as_a_mac_it_has_no_float64_and_no_forward_rule_for_linear():
    layer, x = torch.nn.Linear(2, 2).to(DEVICE), torch.ones(1, 2, device=DEVICE)
    with like(float64=False, forward_rules=False):
        with pytest.raises(TypeError, match="float64"):
            x.double()
        with pytest.raises(NotImplementedError, match="forward AD"):
            torch.func.jvp(layer, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD"):
            layer(forward_ad.make_dual(x, x))
