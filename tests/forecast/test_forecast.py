import json
import math

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import LFPPrediction
from lfp_lightning.data import ParityData, SyntheticData
from lfp_lightning.forecast import forecast
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.models import MLP, TwoLayerNet
from tests.callbacks.harness import make_trainer
from tests.theory.points import relative_error

X = ((torch.arange(32, dtype=torch.float64) + 0.5) / 16 - 1)[:, None] * math.pi
Y = torch.sin(X) + torch.sin(3 * X)


class Features(nn.Module):
    """Linear in its weights, so its forecast is exact. The shared weights couple its outputs."""

    def __init__(self, outputs=1):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("knots", torch.linspace(-4, 4, 12, dtype=torch.float64))
        self.register_buffer("mix", torch.randn(12, outputs, dtype=torch.float64, generator=generator))
        self.shared = nn.Parameter(torch.zeros(12, dtype=torch.float64))
        self.head = nn.Linear(12, outputs).double()

    def forward(self, x):
        features = torch.exp(-(x - self.knots).abs())
        return self.head(features) + (features * self.shared) @ self.mix


def half_squared(output, y):
    return (output - y).square().sum() / (2 * len(y))


def train(model, x, y, result, steps, loss=half_squared, readout=lambda output: output):
    """Train as forecast, and return the first step at which each frequency is at or below the threshold."""
    spectrum = TargetSpectrum(x, result.y, basis=result.to_dict()["basis"], frequencies=result.frequencies)
    optimizer = torch.optim.SGD(model.parameters(), result.lr, result.momentum, nesterov=result.nesterov)
    reached = []
    for _ in range(steps):
        output = model(x)
        reached.append(spectrum.error(readout(output)) <= result.threshold)
        optimizer.zero_grad()
        loss(output, y).backward()
        optimizer.step()
    return [column.index(True) if True in column else None for column in torch.stack(reached).T.tolist()]


@pytest.mark.parametrize("options", [{}, {"momentum": 0.95}, {"momentum": 0.8, "nesterov": True, "threshold": 0.2}])
@pytest.mark.parametrize("loss", ["half_squared", "mse"])
def test_is_exact_for_a_linear_model(options, loss):
    torch.manual_seed(0)
    model, y = Features(3), torch.cat([Y, -Y, torch.cos(X)], dim=1)
    result = forecast(model, (X, y), loss=loss, **options)
    assert (result.method, result.labels) == ("empirical", ["1", "3"])
    assert "only for gradient descent" in str(result)
    steps = max(result.steps) + 1
    assert train(model, X, y, result, steps, F.mse_loss if loss == "mse" else half_squared) == result.steps
    assert relative_error(result.predict(X + 0.1, steps), model(X + 0.1).detach()) < 1e-8


@pytest.mark.parametrize("outputs", [1, 2])
def test_is_exact_for_a_linear_classifier(outputs):
    torch.manual_seed(0)
    model, labels = Features(outputs), (X[:, 0] > 0).long()
    result = forecast(model, (X, labels), frequencies=[1, 3], momentum=0.5, threshold=0.2, max_steps=300)
    if outputs == 1:
        measured = train(model, X, labels[:, None].double(), result, 300, F.binary_cross_entropy_with_logits, F.sigmoid)
    else:
        measured = train(model, X, labels, result, 300, F.cross_entropy, lambda logits: logits.softmax(1))
    assert None not in measured
    assert measured == result.steps
    end = model(X).detach()
    assert relative_error(result.predict(X), end.sigmoid() if outputs == 1 else end.softmax(1)) < 1e-8


def test_a_wide_network_takes_the_forecast_steps_and_ends_at_the_forecast_function():
    torch.manual_seed(0)
    model, x, y = TwoLayerNet(momentum=0.7), X[1::2].float(), Y[1::2].float()
    result = forecast(model, (x, y), threshold=0.02)
    assert (result.method, result.momentum, result.lr) == ("lfp", 0.7, pytest.approx(model.stable_lr(x)))
    assert train(model, x, y, result, 1000) == pytest.approx(result.steps, rel=0.02)
    assert relative_error(model(X.float()).detach(), result.predict(X)) < 0.01


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}, {"momentum": 0.5, "nesterov": True}])
@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_the_largest_stable_rate_is_the_edge(options, factor):
    model = Features()
    result = forecast(model, (X, Y), lr=factor * forecast(model, (X, Y), **options).max_lr, **options)
    train(model, X, Y, result, 300)
    assert result.converges == (factor < 1) == bool(half_squared(model(X), Y) < 1)
    if not result.converges:
        assert result.steps == [None, None]
        assert "diverges" in str(result)
        with pytest.raises(ValueError, match="diverges"):
            result.predict(X)


def test_a_small_model_ends_at_its_least_squares_fit_and_says_so():
    result = forecast(nn.Linear(1, 1), (X.float(), Y.float()))
    design = torch.cat([X, torch.ones_like(X)], dim=1)
    assert relative_error(result.predict(X), design @ torch.linalg.lstsq(design, Y).solution) < 1e-5
    assert result.steps == [None, None]
    assert "misses the training targets" in str(result)


def test_repeated_inputs_end_at_the_mean_of_their_targets():
    result = forecast(TwoLayerNet(width=256), (torch.cat([X, X]), torch.cat([Y + 0.1, Y - 0.1])), frequencies=[1])
    assert relative_error(result.predict(X), Y) < 1e-8


def test_takes_every_form_of_data_and_changes_nothing():
    model, x, y = TwoLayerNet(width=256), X.float(), Y.float()
    state, weights = torch.get_rng_state(), model.a.clone()
    forms = [
        (x[:, 0].numpy(), y[:, 0].numpy()),
        TensorDataset(x, y),
        DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True),
        SyntheticData(frequencies=[1, 3], n_train=32),
    ]
    assert all(forecast(model, form).steps == forecast(model, (x, y)).steps for form in forms)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(weights, model.a)
    assert model.training
    assert model.lr is None


def test_a_sample_of_dense_data_gives_nearly_the_same_steps():
    model, data = TwoLayerNet(width=256), SyntheticData(n_train=1000, batch_size=10)
    whole, sampled = forecast(model, data), forecast(model, data, max_points=500)
    assert sampled.steps == pytest.approx(whole.steps, rel=0.3)
    assert "sample of 500 of the 1,000" in str(sampled)
    assert "Batches of 10" in str(whole)


def test_names_what_does_not_hold():
    torch.manual_seed(0)
    assert "bias_range" in forecast(TwoLayerNet(width=256, bias_range=1.0), (X, Y)).notes[0]
    assert "infinite width" in forecast(TwoLayerNet(width=16), (X, Y)).notes[0]
    assert "would have moved" in str(forecast(TwoLayerNet(1, 256, 0.3, 0.3), (X, Y)))
    assert "not in the target" in str(forecast(TwoLayerNet(width=256), (X, Y), frequencies=[1, 2]))
    assert "from the origin" in str(forecast(TwoLayerNet(width=256, bias_range=110.0), (X + 100, Y)))
    assert "train with adam" in str(forecast(MLP(4, hidden=[8]), ParityData(4, n_train=16)))


def test_forecasts_the_error_on_held_out_points():
    torch.manual_seed(0)
    model, data = TwoLayerNet(6, bias_range=3.0, momentum=0.9), ParityData(6, n_train=24)
    result = forecast(model, data)
    train(model, *data.points(), result, 300)
    x, y = data.points("test")
    assert (
        1 < result.test_error == pytest.approx(float((model(x).detach() - y).norm() / (y - y.mean()).norm()), rel=0.02)
    )
    assert f"{result.test_error:.1%}" in str(result)
    assert result.plot().axes[1].lines[0].get_label() == "held-out points"


def test_a_classifier_in_the_plane_draws_the_probability_of_the_true_class():
    torch.manual_seed(0)
    data = SyntheticData(lambda x: (x[:, 0] > 0).long(), in_features=2, n_train=60, n_test=50)
    result = forecast(MLP(2, hidden=[16], out_features=2, task="classification"), data, max_steps=300)
    counts = [bar.get_height() for bar in result.plot().axes[1].patches]
    assert sum(counts) == 50
    assert sum(counts[10:]) > 45


def test_gives_json_errors_and_a_figure():
    result = forecast(TwoLayerNet(width=256), (X, Y))
    assert [row["step"] for row in json.loads(json.dumps(result.to_dict()))["frequencies"]] == result.steps
    after, before = result.errors([result.steps[1], result.steps[1] - 1])[:, 1]
    assert after <= 0.1 < before
    assert [line.get_label() for line in result.plot().axes[0].lines] == ["1", "3", "threshold"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 10}, "between 0 and 1"),
        ({"lr": -1.0}, "positive"),
        ({"momentum": 1.0}, "below 1"),
        ({"method": "lfp"}, "needs a TwoLayerNet"),
        ({"max_points": 10**6}, "GB"),
        ({"loss": "cross_entropy"}, "labels from 0 to 1"),
        ({"data": (X, torch.cat([Y, Y], 1))}, "2 columns"),
        ({"data": (X, Y * torch.nan)}, "NaN"),
        ({"data": TensorDataset(X)}, "needs targets"),
    ],
)
def test_refuses_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        forecast(**{"model": Features(), "data": (X, Y)} | options)


@pytest.mark.parametrize("scale", [0.3, 3])
def test_a_two_layer_networks_actual_weights_count(scale):
    torch.manual_seed(0)
    model, x, y = TwoLayerNet(width=1024), X.float(), Y.float()
    drawn = forecast(model, (x, y))
    for weight in (model.a, model.w):
        weight.data *= scale
    scaled = forecast(model, (x, y), lr=drawn.lr)
    assert (drawn.method, scaled.method) == ("lfp", "empirical")
    # The kernel is quadratic in a and w together, but for the biases' share, which is quartic.
    assert min(scale**2, scale**4) < drawn.max_lr / scaled.max_lr < max(scale**2, scale**4)
    assert scaled.converges == (scale < 1)
    assert scaled.steps == forecast(model, (x, y), lr=drawn.lr, method="empirical").steps != drawn.steps


@pytest.mark.parametrize("width", [16, 256])
def test_the_forecast_and_the_callback_choose_alike(width):
    prediction, data = LFPPrediction(strict=True), SyntheticData(repeats=1)
    make_trainer([prediction], max_steps=1).fit(TwoLayerNet(width=width), data)
    chosen = forecast(TwoLayerNet(width=width), data).method
    assert (chosen, prediction.context["method"]) == (("lfp", "lfp") if width == 256 else ("empirical", "linearized"))


def test_a_module_with_no_forward_is_called_as_the_callbacks_call_it():
    module = pl.LightningModule()
    module.net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    assert torch.equal(*(forecast(model, (X, Y)).errors([0, 50]) for model in (module, module.net)))
