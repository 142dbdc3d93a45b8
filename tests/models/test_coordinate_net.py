import math

import pytest
import torch

from lfp_lightning.core.errors import UsageError
from lfp_lightning.models import CoordinateNet


def test_a_siren_is_its_formula_and_keeps_its_activations_spread_with_depth():
    torch.manual_seed(0)
    model, x = CoordinateNet(scale=12.0, hidden=[256] * 6), 2 * torch.rand(500, 2) - 1
    first, *hidden, last = (layer for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    activations = torch.sin(12 * first(x))
    for layer in hidden:
        activations = torch.sin(30 * layer(activations))
        assert 0.35 < activations.var() < 0.55
    torch.testing.assert_close(model(x), last(activations))


def test_fourier_features_have_the_gaussian_kernel_of_their_scale():
    torch.manual_seed(0)
    # 20,000 frequencies from a hundred networks: one that wide would hold a layer of 3 GB.
    features = [CoordinateNet(kind="fourier", scale=2.0, hidden=[200]).layers[1] for _ in range(100)]
    here, there = torch.cat([part(torch.tensor([[0.3, 0.1], [0.3, 0.2]])) for part in features], dim=1)
    assert float(here @ there) / 20_000 == pytest.approx(math.exp(-((2 * math.pi * 2 * 0.1) ** 2) / 2), abs=0.02)


def test_the_random_frequencies_are_saved_with_the_weights():
    first, second, x = CoordinateNet(kind="fourier"), CoordinateNet(kind="fourier"), torch.rand(5, 2)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second(x))


@pytest.mark.parametrize("options", [{"kind": "relu"}, {"scale": 0}, {"scale": math.nan}, {"hidden": []}])
def test_bad_arguments_are_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        CoordinateNet(**options)
