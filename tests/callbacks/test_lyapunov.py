import copy
import math

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks.lyapunov import LyapunovExponents
from lfp_lightning.measure.jacobians.recurrent import Unrolled
from lfp_lightning.models import ConvNet, DeepNarrowNet, TwoLayerNet
from tests.measure.lyapunov_references import dense_log_singular_values, inputs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class NoForward(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit(model, tensors, *callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(max_epochs=2, callbacks=list(callbacks), accelerator="cpu", **quiet, **options)
    trainer.fit(model, DataLoader(TensorDataset(*tensors), batch_size=4, shuffle=True))
    return trainer


def blocks():
    return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 2))


def test_a_module_with_no_forward_and_no_labels_is_read_and_not_changed():
    watched, x, callback = NoForward(blocks()), inputs(8, 3), LyapunovExponents(k=2, strict=True)
    watched.net[1].eval()  # A frozen BatchNorm keeps its running statistics.
    unwatched, initial = copy.deepcopy(watched), copy.deepcopy(watched.net)
    for model, callbacks in ((unwatched, []), (watched, [callback])):
        torch.manual_seed(1)
        trainer = fit(model, [x], *callbacks)
    assert all(torch.equal(value, unwatched.state_dict()[key]) for key, value in watched.state_dict().items())
    assert [reading["step"] for reading in callback.history] == [0, 2, 4]
    assert callback.context["layer_names"] == ["net.0", "net.4"]
    for reading, net in ((callback.history[0], initial), (callback.history[-1], watched.net)):
        torch.testing.assert_close(reading["exponents"].double(), dense_log_singular_values(net, x).mean(0) / 2)
    assert trainer.callback_metrics["lyapunov/top"].item() == pytest.approx(reading["exponents"][0].item())


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_the_convnet_in_every_precision(precision):
    model, x = ConvNet((3, 8, 8), channels=(4, 4), out_features=3, task="classification"), inputs(4, 3, 8, 8)
    callback = LyapunovExponents(strict=True)
    fit(model, [x, torch.arange(4) % 3], callback, precision=precision)
    expected = dense_log_singular_values(model, x.to(model.dtype))[:, 0].mean().item() / 3
    assert callback.history[-1]["exponents"].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("how", ["offered", "named", "listed"])
def test_hidden_layers_start_from_the_state_that_reaches_them(how):
    model, x = DeepNarrowNet(3, width=5, depth=4, gain=1.5), inputs(6, 3)
    reading = LyapunovExponents({"offered": None, "named": "hidden", "listed": model.hidden}[how]).read(model, x)
    expected = dense_log_singular_values(model.hidden, model.input(x))[:, 0].mean().item() / 4
    assert (reading["method"], reading["depth"]) == ("finite_depth", 4)
    assert reading["exponents"].item() == pytest.approx(expected, abs=1e-5)


def test_listed_layers_that_leave_out_an_activation_are_noted():
    net = blocks()
    with pytest.warns(UserWarning, match="do not compute what the model does"):
        LyapunovExponents([net[0], net[4]]).read(NoForward(net), inputs(4, 3))


def test_listed_layers_need_no_forward_at_all():
    model = NoForward(nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]))
    expected = (model.net[1].weight @ model.net[0].weight).svd().S[0].log().item() / 2
    assert LyapunovExponents(model.net).read(model, inputs(4, 3))["exponents"].item() == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("in_features", [1, 3])
def test_the_antisymmetric_network_starts_constant_and_is_read_through_its_whole_jacobian(activation, in_features):
    model, x = TwoLayerNet(in_features, 512, activation=activation), inputs(8, in_features)
    callback = LyapunovExponents(strict=True)
    fit(model, [x, x[:, :1]], callback)
    assert callback.history[0]["exponents"].item() == -math.inf and callback.context["layer_names"] == ["whole model"]
    expected = dense_log_singular_values(model, x).mean().item()
    assert callback.history[-1]["exponents"].item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(("width", "rows"), [(64, 4), (8192, 8), (65536, 32)])
def test_a_two_layer_network_is_one_layer_at_any_size(width, rows, activation):
    model, x = TwoLayerNet(3, width, activation=activation, antisymmetric=False), inputs(rows, 3)
    reading = LyapunovExponents().read(model, x)
    assert reading["depth"] == 1
    assert reading["exponents"].item() == pytest.approx(dense_log_singular_values(model, x).mean().item(), abs=1e-3)


def test_the_layers_around_a_two_layer_network_do_not_depend_on_the_probes_size():
    model = nn.Sequential(nn.Linear(3, 3), TwoLayerNet(3, 2048))
    assert len({LyapunovExponents().read(model, inputs(rows, 3))["depth"] for rows in (4, 32)}) == 1


def test_a_recurrent_cell_has_one_layer_per_time_step():
    model = NoForward(nn.GRUCell(2, 4))
    reading = LyapunovExponents(Unrolled(model.net)).read(model, inputs(3, 100, 2))
    assert (reading["method"], reading["depth"], reading["regime"]) == ("qr", 100, "ordered")


def test_a_dead_network_keeps_minus_infinity_out_of_the_logs():
    model, callback = DeepNarrowNet(3, width=4, depth=5, activation="relu"), LyapunovExponents(strict=True)
    model.input[0].bias.data.fill_(10)
    for index, layer in enumerate(model.hidden):
        layer[0].bias.data.fill_(-1e4 if index == 2 else 100)
    trainer = fit(model, [inputs(8, 3), inputs(8, 1)], callback, EarlyStopping("lyapunov/top", strict=False))
    reading = callback.history[-1]
    assert (reading["regime"], reading["dead_fraction"], reading["death_layer"]) == ("dead", 1, 2)
    assert reading["exponents"].item() == -math.inf and trainer.global_step == 4
    assert all(value.isfinite() for value in trainer.callback_metrics.values())
    assert callback.context["mean_field_exponent"] == pytest.approx(-math.log(2) / 2)


@pytest.mark.parametrize("rows", [1, 5])
def test_two_ranks_read_what_one_does(rows):
    model, x = DeepNarrowNet(3, width=6, depth=8, gain=1.5), inputs(rows, 3)
    callback = LyapunovExponents(k=2, method="qr", probe=x, strict=True)
    expected = callback.read(model, x)
    fit(model, [inputs(8, 3), inputs(8, 1)], callback, strategy="ddp_fork", devices=2)
    for key in ("exponents", "standard_error", "layer_growth"):
        torch.testing.assert_close(callback.history[0][key], expected[key], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"), [({"k": 17}, "only 16 dimensions"), ({"layers": "body"}, "no submodule")]
)
def test_a_configuration_error_comes_before_the_first_step(options, message):
    model = DeepNarrowNet(3)
    with pytest.raises(ValueError, match=message):
        fit(model, [inputs(8, 3), inputs(8, 1)], LyapunovExponents(**options))
    assert model.global_step == 0
