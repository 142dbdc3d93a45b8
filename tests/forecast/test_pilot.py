"""forecast(..., optimizer=...), against the training that it forecasts."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.core.errors import UsageError
from lfp_lightning.forecast import forecast
from lfp_lightning.measure import Bands
from lfp_lightning.models import CoordinateNet

X = ((torch.arange(64.0) + 0.5) / 32 - 1)[:, None]
Y = (math.pi * X).sin() + (5 * math.pi * X).sin()


def siren():
    torch.manual_seed(0)
    return CoordinateNet(1, hidden=[64, 64], scale=10, lr=3e-4)


def learned_steps(model, optimizer, most):
    bands, errors = Bands(X, Y), []
    for _ in range(most):
        optimizer.zero_grad()
        errors.append((residual := model(X) - Y).detach())
        residual.square().mean().backward()
        optimizer.step()
    return (bands.errors(torch.stack(errors))[:, bands.present] <= 0.1).double().argmax(0).tolist()


def test_adam_learns_a_sirens_bands_inside_their_intervals():
    model = siren()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = forecast(model, (X, Y), optimizer="adam", loss="mse", pilot_steps=25)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (result.method, result.lr, len(result.labels)) == ("kernel", 3e-4, 2)
    real = learned_steps(model, model.configure_optimizers(), 600)
    assert min(real) > 25
    for step, expected, (early, late) in zip(real, result.steps, result.intervals, strict=True):
        assert early <= step <= (late or math.inf) and 0.5 < expected / step < 2
    assert "due at about step" in str(result)
    assert [band["step"] for band in json.loads(json.dumps(result.to_dict()))["bands"]] == result.steps


def test_a_linear_model_is_forecast_exactly_from_an_optimizer_that_is_left_alone():
    class Waves(nn.Linear):
        def forward(self, x):
            return super().forward((math.pi * x * torch.tensor([1, 5])).sin() * torch.tensor([1, 0.4]))

    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := Waves(2, 1)).parameters(), 0.02, momentum=0.5)
    result = forecast(model, (X, Y), optimizer=optimizer, loss="mse", pilot_steps=20, frequencies=[5 * math.pi])
    assert not optimizer.state
    assert result.steps == learned_steps(model, optimizer, 500)[1:] and result.steps[0] > 200


def test_another_optimizer_on_mini_batches_of_classes_is_extrapolated():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2))
    data = DataLoader(TensorDataset(X, (X[:, 0] > 0.2).long()), 16)
    result = forecast(model, data, optimizer=lambda weights: torch.optim.RMSprop(weights, 0.01), pilot_steps=20)
    assert (result.method, result.batch_size, result.loss) == ("extrapolation", 16, "cross_entropy")
    assert "RMSprop" in result.notes[0]
    assert result.record.history[0]["loss"] == pytest.approx(F.cross_entropy(model(X), data.dataset.tensors[1]).item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "Adan"}, "one of torch.optim's"),
        ({"optimizer": "Adam", "momentum": 0.9}, "could not be made"),
        ({"optimizer": "Adam", "pilot_steps": 2}, "pilot_steps must"),
        ({"optimizer": "Adam", "method": "lfp"}, "Leave them out"),
        ({"optimizer": torch.optim.Adam([nn.Parameter(torch.ones(1))])}, "this model's weights"),
        ({"optimizer": "SGD", "lr": 1e6}, "diverged"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        forecast(nn.Linear(1, 1), (X, Y), **options)
