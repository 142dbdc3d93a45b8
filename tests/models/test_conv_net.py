import pytest
import torch
import torch.nn.functional as F

from lfp_lightning.models import ConvNet


def test_it_is_two_convolutions_with_relu_and_pooling_and_a_linear_layer():
    torch.manual_seed(0)
    model, x = ConvNet((2, 9, 13), channels=[3, 4], out_features=5), torch.rand(6, 2, 9, 13)
    w1, b1, w2, b2, w, b = model.parameters()
    hidden = F.max_pool2d(F.conv2d((x - 0.5) / 0.25, w1, b1, padding=1).relu(), 2)
    hidden = F.max_pool2d(F.conv2d(hidden, w2, b2, padding=1).relu(), 2)
    torch.testing.assert_close(model(x), hidden.flatten(1) @ w.T + b)


def test_it_runs_under_vmap():
    model, x = ConvNet((1, 4, 4)), torch.rand(3, 1, 4, 4)
    torch.testing.assert_close(torch.vmap(model)(x[:, None])[:, 0], model(x))


@pytest.mark.parametrize(("shape", "message"), [((10,), "needs images"), ((3, 2, 32), "at least 4 × 4")])
def test_other_inputs_are_refused_with_the_reason(shape, message):
    with pytest.raises(ValueError, match=message):
        ConvNet(shape)
