import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lfp_lightning.measure.tangent.kernel import tangent_kernel
from lfp_lightning.models import TwoLayerNet


class Wired(nn.Module):
    def __init__(self, wiring, **parts):
        super().__init__()
        self.parts, self.wiring = nn.ModuleDict(parts), wiring

    def forward(self, x):
        return self.wiring(self.parts, x)


def partly_frozen():
    net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))
    for parameter in (*net[0].parameters(), net[2].weight, net[4].bias):
        parameter.requires_grad_(False)
    return net


def tied():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    net[2].weight = net[0].weight
    return net


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 9), nn.ReLU(inplace=True), nn.Linear(9, 3, bias=False)),
    "normalised": lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1)),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2), nn.Flatten(), nn.Linear(3, 2)),
    "frozen": partly_frozen,
    "tied": tied,
    "two layer": lambda: TwoLayerNet(4, 16, 1.0, 1.0, out_features=2),
    "called twice": lambda: Wired(lambda p, x: p.f(p.f(x).tanh()), f=nn.Linear(4, 4)),
    "transposed": lambda: Wired(lambda p, x: F.linear(p.f(x).tanh(), p.f.weight.T), f=nn.Linear(4, 3)),
    "unused": lambda: Wired(lambda p, x: p.f(x)[:, 0], f=nn.Linear(4, 2), g=nn.Linear(2, 2)),
    "flipped rows": lambda: Wired(lambda p, x: p.f(x.flip(0)).flip(0), f=nn.Linear(4, 2)),
    "branching": lambda: Wired(lambda p, x: p.f(x) if x.abs().max() < 1e3 else x, f=nn.LayerNorm(4)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    "lstm": lambda: Wired(lambda p, x: p.f(x[..., None])[0][:, -1], f=nn.LSTM(1, 2, batch_first=True)),
    "attention": lambda: Wired(
        lambda p, x: p.f(p.e((x > 0).long())).mean(1),
        e=nn.Embedding(2, 4),
        f=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ),
}


def dense_reference(model, x):
    model = copy.deepcopy(model).eval()
    parameters = [p for p in model.parameters() if p.requires_grad]
    output = model(x).reshape(len(x), -1)
    rows = [
        torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True) for value in output.flatten()
    ]
    jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
    return (jacobian @ jacobian.T).view(*output.shape, *output.shape)


@pytest.mark.parametrize("name", MODELS)
def test_equals_the_dense_jacobian_product_and_leaves_the_model_alone(name):
    torch.manual_seed(0)
    model, x = MODELS[name]().double(), torch.randn(7, 4, dtype=torch.float64)
    before, expected = copy.deepcopy(model.state_dict()), dense_reference(model, x)
    mean = expected.diagonal(dim1=1, dim2=3).mean(2)
    with torch.inference_mode():
        torch.testing.assert_close(tangent_kernel(model, x.clone()), mean)
    torch.testing.assert_close(tangent_kernel(model, x[:3], x[3:], per_output=True), expected[:3, :, 3:])
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), before, rtol=0, atol=0)
    assert all(part.training and not part._forward_hooks for part in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_paths_for_large_sizes_change_nothing(monkeypatch):
    torch.manual_seed(0)
    model, x = MODELS["convolution"](), torch.randn(7, 4)
    whole = tangent_kernel(model, x, dtype=torch.float64)
    module = inspect.getmodule(tangent_kernel)
    monkeypatch.setattr(module, "_MAX_JACOBIAN_ENTRIES", 35)
    monkeypatch.setattr("lfp_lightning.measure.tangent.factors._ROWS_PER_PASS", 3)
    monkeypatch.setattr("lfp_lightning.measure.gram._MIN_SIDE_FOR_SYMMETRY", 2)
    assert whole.dtype == torch.float64
    torch.testing.assert_close(tangent_kernel(model, x), whole.float())


def test_forward_reaches_a_structured_output():
    model, x = Wired(lambda p, x: {"y": p.f(x)}, f=nn.Linear(4, 1)), torch.randn(3, 4)
    torch.testing.assert_close(tangent_kernel(model, x, forward=lambda m, x: m(x)["y"]), x @ x.T + 1)
    with pytest.raises(ValueError, match="forward="):
        tangent_kernel(model, x)


def test_refuses_a_model_without_gradients():
    with pytest.raises(ValueError, match="no parameter"):
        tangent_kernel(nn.Linear(1, 1).requires_grad_(False), torch.ones(1, 1))
    with pytest.raises(ValueError, match="detach"):
        tangent_kernel(nn.Linear(1, 1), torch.ones(1, 1), forward=lambda model, x: model(x).detach())


@pytest.mark.parametrize("side", [3, 9], ids=["few positions", "many"])
@pytest.mark.parametrize("other", [False, True])
def test_layers_with_positions_match_each_points_own_gradient(side, other):
    torch.manual_seed(0)
    convolutions = [
        nn.Conv2d(2, 12, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(12, 24, 2, stride=2, bias=False),
        nn.Flatten(2),
    ]
    model = nn.Sequential(*convolutions, nn.LazyLinear(5), nn.Tanh(), nn.Flatten(), nn.LazyLinear(2)).double()
    x = torch.randn(6, 2, side, side, dtype=torch.float64)
    rows = [
        [torch.autograd.grad(output, [*model.parameters()], retain_graph=True) for output in row] for row in model(x)
    ]
    jacobian = torch.stack([torch.cat([part.flatten() for parts in row for part in parts]) for row in rows])
    found = tangent_kernel(model, x[:4], x[1:]) if other else tangent_kernel(model, x)[:4, 1:]
    torch.testing.assert_close(found, jacobian[:4] @ jacobian[1:].T / 2)
