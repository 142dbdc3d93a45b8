"""Each cure gives the run that its user would get by making the change in their own code."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning import cures
from lfp_lightning.callbacks.lightning.trainer_loop import TrainerLoop
from lfp_lightning.cures.candidates import candidates
from lfp_lightning.cures.held_out import Measured
from lfp_lightning.cures.layers import Layers, layers_of
from lfp_lightning.cures.plain import PlainModule, PlainRecipe
from lfp_lightning.cures.survey import Survey, survey_of
from lfp_lightning.cures.trial import name_of
from lfp_lightning.finding import Change, Finding
from lfp_lightning.observing.observation import Observation
from tests.cures.subject import Net, assert_same_weights, by_hand, loaders, points


@pytest.mark.parametrize(
    ("cure", "before", "after"),
    [
        (cures.ScaleRate(8), {}, {"lr": 8e-3}),
        (cures.ScaleRate(8), {"schedule": "cycle"}, {"lr": 8e-3, "schedule": "cycle"}),
        (cures.ScaleRate(8), {"schedule": "warm"}, {"lr": 8e-3, "schedule": "warm"}),
        (cures.HoldRate(), {"schedule": "warm"}, {}),
        (cures.SetWeightDecay(), {"decay": 5.0}, {}),
        (cures.SetWeightDecay(added=5.0), {}, {"decay": 5.0}),
        (cures.WeighTerm("edge", 100), {"weight": 0.01}, {"weight": 1.0}),
        (cures.Repair("less dropout", ["layers.2"]), {"dropout": 0.75}, {"dropout": 0.25}),
    ],
    ids=str,
)
def test_a_cure_is_the_edit_that_it_names(cure, before, after):
    train = loaders()[0]
    edited = by_hand(partial(Net, **after), train)
    assert_same_weights(by_hand(partial(Net, **before), train, [cure]), edited, 1e-6)


def test_zeroing_the_gradients_gives_the_run_that_did_not_forget():
    class Forgetful(Net):
        def optimizer_zero_grad(self, *_):
            pass

    assert_same_weights(by_hand(Forgetful, loaders()[0], [cures.ZeroGradients()]), by_hand(Net, loaders()[0]))


def test_weight_decay_is_set_only_where_an_optimizer_has_it():
    weights = [nn.Parameter(torch.ones(1))]
    optimizers = torch.optim.AdamW(weights, weight_decay=0.5), torch.optim.SparseAdam(weights)
    cures.SetWeightDecay().on_fit_start(SimpleNamespace(optimizers=optimizers), None)
    assert [one.param_groups[0].get("weight_decay") for one in optimizers] == [0, None]


@pytest.mark.parametrize(
    "loss",
    [partial(lambda net, weight: weight, weight=3), lambda *given: given[1], lambda net, batch=0, weight=1: batch],
    ids=["bound keyword", "any arguments", "defaults"],
)
def test_a_plain_loss_gets_the_batch_if_it_has_a_place_for_it(loss):
    assert PlainModule(nn.Identity(), PlainRecipe(loss, torch.optim.Adam, None)).training_step(3, 0) == 3


def test_the_diagnosis_puts_its_changes_first_together_and_then_singly():
    changes = Change("rate", "lr", 1e-5, 1e-3), Change("scale", "ω₀", factor=0.25), Change("data", "examples", factor=4)
    survey = Survey(None, 1.0, 100, 1e-5, 0.0, False, Layers(["first.weight"]))
    advised, general = candidates(survey, [Finding("key", "", 0, change=change) for change in changes])
    assert [*map(name_of, advised)] == ["rate × 100, first layer ÷ 4", "rate × 100", "first layer ÷ 4"]
    assert [*map(name_of, general)] == ["rate × 10", "rate ÷ 10", "first layer × 5", "first layer ÷ 5"]


def test_a_deep_linear_stack_is_offered_the_gain_that_makes_it_an_isometry():
    def build():
        net = Net()
        net.layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(8)), nn.Linear(2, 1))
        for layer in net.layers:
            nn.init.orthogonal_(layer.weight, gain=0.25)
        return net

    found = []
    look = LambdaCallback(
        on_train_batch_start=lambda trainer, _, batch, __: found.append(
            survey_of(TrainerLoop(trainer), batch, val, None)
        )
    )
    train, val = loaders()
    by_hand(build, train, [look], steps=1)
    assert found[0].gain[1] == pytest.approx(4, 0.05) and "layers.3.weight" in found[0].gain[0]


def test_standardising_trains_as_on_standardised_data_and_predicts_in_the_users_units():
    x, y = points(80, 0, scale=50.0, shift=200.0)
    layers = layers_of(net := Net().eval(), Observation(net, [(x, y)]))
    cured = by_hand(Net, DataLoader(TensorDataset(x, y), 16), [cures.Standardise(layers.inputs, layers.targets)])
    u, v = ((part - part.mean(0)) / part.std(0, correction=0) for part in (x, y))
    standard = by_hand(Net, DataLoader(TensorDataset(u, v), 16))
    (fresh := Net()).load_state_dict(cured.state_dict())
    torch.testing.assert_close(fresh(x), standard(u) * y.std(correction=0) + y.mean(), rtol=1e-5, atol=1e-3)


def test_the_first_layer_may_be_a_buffer_that_is_transposed_and_scaled():
    class Fourier(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("waves", torch.randn(2, 2))

        def forward(self, x):
            return self.layers((x @ (2 * math.pi * self.waves.T)).sin())

    layers = layers_of(net := Fourier().eval(), Observation(net, [points(16, 0)]))
    assert (layers.first, layers.inputs) == (["waves"], {})
    plain, scaled = (by_hand(Fourier, loaders()[0], one) for one in ([], [cures.ScaleWeights(["waves"], 5)]))
    torch.testing.assert_close(scaled.waves, 5 * plain.waves)


def test_only_an_activation_that_ends_the_network_is_offered_for_removal():
    net = Net().eval()
    assert "no last activation" not in layers_of(net, Observation(net, [points(16, 0)])).repairs
    net.layers.append(nn.Sigmoid())
    layers = layers_of(net, Observation(net, [points(16, 0)]))
    assert (layers.repairs["no last activation"], layers.targets) == (["layers.4"], {})


def test_a_finished_schedule_is_rewarmed_held_and_then_decayed_in_a_straight_line():
    rates = []
    note = LambdaCallback(on_before_optimizer_step=lambda _, __, one: rates.append(one.param_groups[0]["lr"]))
    by_hand(partial(Net, 0.1, schedule="cycle"), loaders()[0], [cures.TrainOn(14, 12), cures.DecayRate(18, 14), note])
    assert rates[12:] == pytest.approx([0.03, 0.03, 0.03, 0.0225, 0.015, 0.0075])


def test_the_luckiest_of_ten_equals_is_seldom_called_better_and_a_real_lead_is():
    generator = torch.Generator().manual_seed(0)

    def reading(size=1.0):
        parts = (size * torch.randn(100, generator=generator).double()).square()
        return Measured(1, float(parts.mean().sqrt()), parts)

    searches = [(reading(), min((reading() for _ in range(10)), key=lambda one: one.error)) for _ in range(300)]
    assert sum(best.error < 0.95 * run.error for run, best in searches) > 200  # The margin alone would not do.
    assert sum(best.beats(run, among=10) for run, best in searches) < 0.2 * 300
    assert all(reading(0.5).beats(run, among=10) for run, _ in searches)


@pytest.mark.parametrize(("error", "other", "beats"), [(0.96, 1, False), (0.94, 1, True), (-1.04, -1, False)])
def test_a_lead_must_be_five_percent(error, other, beats):
    one, run = (Measured(1, value, torch.full((20,), float(value))) for value in (error, other))
    assert one.beats(run, among=1) == beats
