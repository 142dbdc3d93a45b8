import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import FrequencySpectrum, LearningForecast, LFPPrediction, LyapunovExponents
from lfp_lightning.data import SyntheticData
from lfp_lightning.forecast import forecast
from lfp_lightning.measure import lyapunov_exponents
from lfp_lightning.models import MLP, TwoLayerNet
from lfp_lightning.testing.checks import first_difference
from lfp_lightning.testing.subject import Subject
from tests.callbacks.harness import assert_same_weights, assert_unnoticed, fit, loader, make_trainer, seed
from tests.devices.stand_in.device import DEVICE, like, state
from tests.devices.stand_in.trainers import CountWaits, on_fake


def fit_on_device(callbacks=(), **options):
    return fit(callbacks, **(on_fake() | options))


def test_watching_changes_nothing(kind):
    diagnostics = [FrequencySpectrum(strict=True), LyapunovExponents(strict=True)]
    assert_unnoticed(fit_on_device, diagnostics + ([LFPPrediction(strict=True)] if kind == "cuda" else []), [0, 3, 6])


def test_the_forecast_of_a_run_is_that_of_the_cpu(kind):
    class Plain(Subject):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    found, expected = (LearningForecast(strict=True, schedule=[3, 6]) for _ in range(2))
    assert_same_weights(fit_on_device([found], module=Plain), fit_on_device(module=Plain))
    fit([expected], module=Plain)
    assert len(found.history) > 1
    assert first_difference(found.history, expected.history, tolerance=0.02) is None


@pytest.mark.parametrize("make", [partial(TwoLayerNet, width=512), partial(MLP, 1, hidden=[32])], ids=["wide", "mlp"])
def test_a_forecast_is_that_of_the_cpu(make, kind):
    seed()
    model, data = make(), SyntheticData()
    expected = forecast(model, data)
    found = forecast(model.to(DEVICE), data)
    assert (found.method, found.steps[0]) == (expected.method, pytest.approx(expected.steps[0], rel=0.01))
    x = data.points()[0]
    torch.testing.assert_close(found.predict(x, 100).cpu(), expected.predict(x, 100), rtol=1e-3, atol=1e-4)


def test_the_kernel_of_a_run_and_of_a_pilot_forecast_as_on_the_cpu(kind):
    def last_readings(device, **settings):
        seed()
        model, watcher = MLP(1, hidden=[16], lr=0.01), LearningForecast(strict=True)
        pilot = forecast(model.to(device), SyntheticData(), optimizer="Adam", pilot_steps=8)
        make_trainer([watcher], max_steps=8, **settings).fit(model.cpu(), SyntheticData())
        return watcher.history[-1], pilot.reading

    for found, expected in zip(last_readings(DEVICE, **on_fake()), last_readings("cpu"), strict=True):
        assert (found["method"], found.get("reason")) == ("kernel", None)
        torch.testing.assert_close(found["forecast"][:12], expected["forecast"][:12], rtol=0.02, atol=0, equal_nan=True)


class Sequence(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.out = layer, nn.Linear(8, 1)

    def forward(self, x):
        features = self.layer(x)
        return self.out((features[0] if isinstance(features, tuple) else features)[:, -1])


class Unrolled(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(8, 8)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return (state[0] if isinstance(state, tuple) else state)[:, None]


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, 2, dropout=0.2)

    def forward(self, x):
        return self.lstm(nn.utils.rnn.pack_padded_sequence(x, [2] * len(x), batch_first=True))[1][0].transpose(0, 1)


class CausalAttention(nn.Module):
    """Heads narrower than the sequence is long, and fewer of them for keys than for queries."""

    def __init__(self):
        super().__init__()
        self.parts = nn.Linear(8, 16)

    def forward(self, x):
        query, key, value = self.parts(x).unflatten(2, (8, 2)).transpose(1, 2).split([4, 2, 2], 1)
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=0.3, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)


LAYERS = {
    "lstm": partial(nn.LSTM, 8, 8, 2, batch_first=True, dropout=0.2),
    "gru": partial(nn.GRU, 8, 4, batch_first=True, bidirectional=True),
    "packed": Packed,
    "lstm cell": partial(Unrolled, nn.LSTMCell),
    "gru cell": partial(Unrolled, nn.GRUCell),
    "attention": partial(nn.TransformerEncoderLayer, 8, 2, 16, dropout=0.3, batch_first=True),
    "causal attention": CausalAttention,
}


def sequences():
    x = torch.randn(32, 3, 8, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x[:, :, 0].sum(1, keepdim=True)), 16)


class SlowLearner(Subject):
    """With steps this small the twin stays with the network, unless it sees other dropout masks."""

    def __init__(self, layer):
        super().__init__()
        self.net = Sequence(layer())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def gap_of(layer, **options):
    """The last gap, as a share of how far the network has moved: near 1 for a twin that has taken other steps."""
    run = partial(fit_on_device, module=partial(SlowLearner, layer), train=sequences, max_epochs=1)
    prediction = LFPPrediction(strict=True, probe_size=8)
    model = run([prediction], **{name: make() for name, make in options.items()})
    assert_same_weights(model, run(**{name: make() for name, make in options.items()}))
    seed()
    x, start = sequences().dataset.tensors[0], SlowLearner(layer).eval()
    predicted, trained = prediction.predict(x), model.eval()(x)
    return float((predicted - trained).norm() / (trained - start(x)).norm())


@pytest.mark.parametrize("layer", LAYERS)
def test_the_twin_follows_layers_that_have_fused_kernels(layer):
    assert gap_of(LAYERS[layer]) < 0.01


def mixed_float16():
    return [MixedPrecision("16-mixed", "fake", torch.amp.GradScaler("fake", init_scale=64))]


def test_the_twin_has_the_masks_of_attention_under_16_mixed():
    assert gap_of(LAYERS["attention"], plugins=mixed_float16) < 0.02


def test_the_twin_runs_under_tf32():
    earlier, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        with like(tf32=True):
            assert gap_of(LAYERS["gru"]) < 0.02
    finally:
        torch.backends.cuda.matmul.fp32_precision = earlier


def test_on_a_mac_the_twin_stands_down_and_training_goes_on():
    prediction = LFPPrediction()
    with like(float64=False, forward_rules=False), pytest.warns(RuntimeWarning, match="no forward-mode derivative"):
        assert_same_weights(fit_on_device([prediction]), fit_on_device())
    assert prediction.history == []


def test_the_twin_leaves_nothing_on_the_device():
    class Wide(Subject):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(2, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))

    prediction, models, left = LFPPrediction(strict=True, probe_size=8), [], []
    for callbacks in ([], [prediction]):
        gc.collect()
        before = state.bytes
        models.append(fit_on_device(callbacks, module=Wide, max_epochs=1))
        gc.collect()
        left.append(state.bytes - before)
    assert left[1] - left[0] < 0.05 * sum(weight.nbytes for weight in models[0].parameters())
    assert prediction.predict(torch.zeros(1, 2)).isfinite().all()


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("method", ["qr", "finite_depth"])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.Mish])
def test_exponents_without_float64_are_those_of_the_cpu(k, method, activation):
    seed()
    layers = [nn.Sequential(nn.Linear(40, 40), activation()) for _ in range(4)]
    x = torch.randn(2, 40)
    expected = lyapunov_exponents(layers, x, k=k, method=method).per_input
    with like(float64=False, forward_rules=False):
        found = lyapunov_exponents([layer.to(DEVICE) for layer in layers], x.to(DEVICE), k=k, method=method)
    torch.testing.assert_close(found.per_input, expected, rtol=0, atol=1e-3)


class Fused(Subject):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


@pytest.mark.parametrize("case", ["twin", "closed form", "fused under a loss scaler"])
def test_an_ordinary_step_never_waits_for_the_device(case):
    options = {
        "twin": {},
        "closed form": {"module": partial(TwoLayerNet, 2, width=256, bias_range=10.0)},
        "fused under a loss scaler": {"module": Fused, "plugins": mixed_float16()},
    }[case]
    diagnostics = [make(strict=True, probe_size=8) for make in (FrequencySpectrum, LFPPrediction, LyapunovExponents)]
    fit_on_device([waits := CountWaits(), *diagnostics], train=partial(loader, 48, 8), max_epochs=1, **options)
    assert diagnostics[1].history[0]["method"] == ("lfp" if case == "closed form" else "linearized")
    assert waits.ours() == {}
