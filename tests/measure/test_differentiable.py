"""The kernels that `differentiable` turns off. A CPU cannot run cuDNN's, so the switches themselves are read."""

import pytest
import torch
from torch import nn

from lfp_lightning.measure import differentiable


def switches():
    backends = torch.backends
    return backends.cudnn.enabled, backends.mkldnn.enabled, backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    ("model", "fused"), [(None, False), (nn.Sequential(nn.GRU(1, 1)), False), (nn.Conv1d(1, 1, 1), True)]
)
def test_fused_recurrent_kernels_are_off_where_there_may_be_a_recurrent_layer_and_come_back(model, fused):
    assert switches() == (True, True, True)
    with pytest.raises(ZeroDivisionError), differentiable(model):
        inside = switches()
        raise ZeroDivisionError
    assert (inside, switches()) == ((fused, fused, False), (True, True, True))
