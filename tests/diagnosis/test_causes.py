"""Each cause on a real run that has it, and on the same run without it."""

import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import StepLR

from lfp_lightning.callbacks import Diagnostic, FrequencySpectrum
from lfp_lightning.core.errors import UsageError
from lfp_lightning.finding import Change, Finding
from scripts.bench.faults.data import sampled
from scripts.bench.faults.equations import arch, slope
from scripts.bench.faults.networks import Recurrent, Sine, mlp, siren
from scripts.bench.faults.run import Learner, supervised
from scripts.bench.networks import Apply
from tests.diagnosis.small_runs import (
    Around,
    amounts,
    changed,
    classes,
    classifier,
    examined,
    poisson,
    regression,
    table,
)


def without_a_graph(u, x):
    return torch.autograd.grad(slope(u, x).sum(), x, retain_graph=True)[0] + u + arch(x)


def with_a_gap(x, y):
    return x.index_fill(0, torch.tensor([5]), math.nan), y


class OfAnotherNetwork(Learner):
    def trained(self):
        return nn.Linear(1, 1).parameters()


AT_ONCE = {
    "outputs of shape (96, 1) meet targets of shape (96,)": (
        "loss_shapes",
        lambda: regression(data=table(lambda x: x[:, 0]), steps=1),
    ),
    "between 0 and 1, but the targets lie between 2 and 7.": (
        "output_range",
        lambda: regression("sigmoid", data=table(lambda x: (4.5 + 4 * x[:, :1]).clamp(2, 7)), steps=1),
    ),
    "A softmax keeps the logits between 0 and 1": ("double_activation", lambda: classifier("softmax", steps=1)),
    "over axis 0 of outputs of shape (96, 3), which is the batch": (
        "wrong_axis",
        lambda: classifier(nn.LogSoftmax(0), loss=supervised(F.nll_loss), steps=1),
    ),
    "nll_loss takes the logarithms of probabilities, but is given raw scores": (
        "wrong_loss",
        lambda: classifier(loss=supervised(F.nll_loss), steps=1),
    ),
    "the gradient of its sqrt is not": (
        "singular_loss",
        lambda: regression(loss=lambda model, x, y: (model(x) - y).mul(y > 0).square().sqrt().mean(), steps=1),
    ),
    "All 96 training labels that were read are of class 0, while the held-out ones have 3 classes": (
        "bad_targets",
        lambda: classifier(data=changed(classes(), lambda x, y: (x, 0 * y)), steps=1),
    ),
    "The training inputs hold NaN": ("bad_inputs", lambda: regression(data=changed(amounts(), with_a_gap), steps=1)),
    "The held-out data has shifted": (
        "data_shift",
        lambda: classifier(data=changed(classes(), val=lambda x, y: (x + 100, y)), steps=1),
    ),
    "100% of the held-out examples are of classes that the training data lacks": (
        "data_shift",
        lambda: classifier(data=changed(classes(), lambda x, y: (x, y % 2), lambda x, y: (x, 0 * y + 2)), steps=1),
    ),
    'so the term "equation" has no gradient': ("no_gradient", lambda: poisson("relu")),
    "taken without create_graph": ("no_gradient", lambda: poisson(residual=without_a_graph)),
    "does not hold any of the weights": ("no_gradient", lambda: classifier(module=OfAnotherNetwork, steps=1)),
    "which net.2.bias does not change": ("wrong_loss", lambda: poisson(boundary=None)),
    "probably on the wrong scale for the network: the targets are 5,000 ±": (
        "unscaled",
        lambda: regression(data=table(lambda x: 5000 + 10 * (x[:, :1] - x[:, :1].mean())), steps=1),
    ),
}


@pytest.mark.parametrize("evidence", AT_ONCE)
def test_a_fault_of_set_up_is_told_in_one_warning_with_its_evidence(evidence):
    name, make = AT_ONCE[evidence]
    (found, *_), (warning,) = examined(make)
    assert found.diagnosis == name and evidence in found.text and found.text in warning
    assert (found.certainty == "suspected") == ("probably" in found.text) == ("may have a fault" in warning)


class NeverCleared(Learner):
    def optimizer_zero_grad(self, *_):
        pass


class NeverStepped(Learner):
    def on_before_optimizer_step(self, optimizer):
        optimizer.zero_grad()


def by_class(x, y):
    return x[y.argsort()], y[y.argsort()]


def ring():
    return table(lambda x: (x.norm(dim=1) > 1.2).long(), 2)


def series():
    return sampled(lambda count: torch.randn(count, 6), lambda x: x[:, 1:2] + x[:, 2:3], 96, 64)


def wave(cycles, points=96):
    return sampled(lambda count: 2 * torch.rand(count, 1) - 1, lambda x: (math.pi * cycles * x).sin(), points, 64)


def coordinates(omega, cycles, steps=40, points=96):
    return regression(net=mlp(1, 24, Sine(omega), 1), data=wave(cycles, points), lr=0.01, steps=steps)


def saturating(model, x, y):
    p, is_first = model(x).sigmoid(), (y == 0).float()[:, None]
    return -(is_first * p.log() + (1 - is_first) * (1 - p).log()).mean()


AT_THE_END = {
    "after each of the 4 updates": ("stale_gradients", lambda: classifier(module=NeverCleared, steps=12)),
    "No weight has changed in 12 steps": ("no_update", lambda: classifier(module=NeverStepped, steps=12)),
    "does not reach 50% of the weight tensors": (
        "no_gradient",
        lambda: classifier(net=mlp(4, 1, Apply(torch.Tensor.detach), 3), steps=12),
    ),
    "the log of a sigmoid with no guard": ("singular_loss", lambda: classifier(loss=saturating, lr=0.05, steps=60)),
    "The held-out targets are out of step": (
        "labels_misaligned",
        lambda: regression(data=changed(amounts(), val=lambda x, y: (x, y.flip(0)))),
    ),
    "served in order of class": (
        "unshuffled",
        lambda: classifier(data=changed(classes(), by_class), batch=8, shuffle=False, optimizer=SGD, lr=2.0, steps=36),
    ),
    "mixes the rows of a batch": (
        "wrong_axis",
        lambda: regression(net=Recurrent(1, 1, 4, batch_first=False), data=series(), steps=12),
    ),
    "acts in eval mode too": ("wrong_mode", lambda: regression(net=mlp(4, 16, Apply(F.dropout), 1), steps=12)),
    "The network is linear in its input": (
        "no_nonlinearity",
        lambda: classifier(net=mlp(2, 8, 2), data=ring(), steps=12),
    ),
    "does not depend at all on 5 of an example's 6 values": (
        "ignores_input",
        lambda: regression(net=Around(lambda x, net: net(x[:, :1]), mlp(1, 8, "tanh", 1)), data=series(), steps=12),
    ),
    "net.0.weight has 1 units": (
        "too_small",
        lambda: regression(net=mlp(4, 1, 4), data=table(lambda x: x.flip(1)), lr=0.1),
    ),
    "they are still alike": ("bad_initialisation", lambda: classifier(net=mlp(4, 16, "relu", 3, init=nn.init.zeros_))),
    "which drops 95%": ("too_much_dropout", lambda: regression(net=mlp(4, 16, "tanh", 0.95, 1))),
    "the inputs of column": ("unscaled", lambda: classifier(data=changed(classes(), *2 * [lambda x, y: (x + 60, y)]))),
    "StepLR had taken the learning rate from 0.03 to": (
        "rate_vanished",
        lambda: regression(schedule=partial(StepLR, step_size=1, gamma=0.1)),
    ),
    "A weight decay of 3 holds the fit back": ("decay_dominates", lambda: regression(weight_decay=3.0)),
    "At a rate of 0.1, 20 steps": ("rate_too_low", lambda: regression(optimizer=SGD, lr=1e-3)),
    "The learning rate is too high": ("unstable", lambda: regression(optimizer=SGD, lr=1.5)),
    "fits its training points with detail": ("too_rough", lambda: coordinates(60, 1, 200, 12)),
    "times the scale, 100 steps from the first weights": ("too_smooth", lambda: coordinates(4, 5, 200)),
}


@pytest.mark.parametrize("evidence", AT_THE_END)
def test_a_cause_that_takes_training_to_show_is_proved(evidence):
    name, make = AT_THE_END[evidence]
    (found, *_), _ = examined(make)
    assert (found.diagnosis, found.certainty, found.rivals) == (name, "proved", ()), found.text
    assert evidence in found.text and "try_cures" not in found.advice


def on_two_grids():
    """The target is the field one sixteenth of the domain further on, which the network learns as one point."""

    def fields(points):
        return sampled(lambda count: torch.randn(count, 1, points), lambda x: x.roll(points // 16, -1), 16, 16)

    net = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular")
    return regression(net=net, data=fields(32)._replace(train=fields(16).train), lr=0.1)


SUSPECTED = {
    "on training fields of shape (1, 16), and": ("grid_dependent", on_two_grids),
    "The gradient fades through the 7 layers": (
        "no_gradient",
        lambda: regression(net=mlp(4, *6 * (8, "sigmoid"), 1), optimizer=SGD, lr=0.1, steps=200),
    ),
    "has collapsed to a constant": (
        "ignores_input",
        lambda: poisson(residual=lambda u, x: 100 * u + slope(u, x), steps=200, start=lambda model: model(ZERO) - 1),
    ),
}
ZERO = torch.zeros(1, 1)


@pytest.mark.parametrize("evidence", SUSPECTED)
def test_a_cause_that_is_only_suspected_names_its_rivals(evidence):
    name, make = SUSPECTED[evidence]
    (found, *_), _ = examined(make, tries=False)
    assert (found.diagnosis, found.certainty) == (name, "suspected") and evidence in found.text
    assert found.rivals and "the cause may instead be" in found.advice and found.advice.endswith(").")


def adapted():
    """A frozen layer beside an adapter that starts at zero."""
    frozen, down, up = nn.Linear(4, 3).requires_grad_(False), nn.Linear(4, 8), nn.Linear(8, 3, bias=False)
    nn.init.zeros_(up.weight)
    return classifier(net=Around(lambda x, *parts: parts[0](x) + parts[2](parts[1](x)), frozen, down, up), lr=0.01)


SOUND = {
    "classes": lambda: classifier(nn.LogSoftmax(1), loss=supervised(F.nll_loss), batch=16, weight_decay=1e-4),
    "bounded targets": lambda: regression("sigmoid", data=table(lambda x: x[:, :1].sigmoid())),
    "noise": lambda: regression(net=mlp(4, 1), data=table(lambda x: x[:, :1] + 0.7 * torch.randn(len(x), 1)), lr=0.1),
    "an adapter": adapted,
    "a sequence": lambda: regression(net=Recurrent(1, 1, 8), data=series(), steps=12),
    "mild dropout": lambda: regression(net=mlp(4, 16, "tanh", 0.1, 1), schedule=partial(StepLR, step_size=30)),
    "a wave": lambda: coordinates(20, 5, 100),
    "a SIREN": lambda: regression(net=siren(1, 16, 2, 8), data=wave(2), lr=1e-3),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_gets_no_warning_and_no_fault(name):
    (found,), warnings = examined(SOUND[name])
    assert found.diagnosis in ("healthy", "still_learning", None) and not warnings, found.text


def test_gradients_that_gather_between_updates_are_not_stale():
    def make():
        run = classifier(batch=8, steps=12)
        run.trainer_arguments["accumulate_grad_batches"] = 5
        return run

    assert "stale_gradients" not in [one.diagnosis for one in examined(make)[0]]


def test_a_shift_gives_each_split_its_own_mean():
    (found, *_), _ = examined(lambda: classifier(data=changed(classes(), val=lambda x, y: (x + 100, y)), steps=1))
    there, here = re.search(r"are (\S+) ± \S+ there, and (\S+) ±", found.text.replace("−", "-")).groups()
    assert (float(there), float(here)) == pytest.approx((100, 0), abs=0.5)


def test_training_targets_that_are_out_of_step_are_not_blamed_on_the_held_out_ones():
    (found, *_), _ = examined(lambda: regression(data=changed(amounts(), lambda x, y: (x, y.flip(0)))))
    assert found.text.startswith("The training targets are out of step") and "the training inputs" in found.advice


def test_a_bottlenecks_floor_is_that_of_the_singular_values():
    runs = []
    make = AT_THE_END["net.0.weight has 1 units"][1]
    (found, *_), _ = examined(lambda: runs.append(make()) or runs[0])
    y = runs[0].train.dataset.tensors[1].double()
    power = torch.linalg.svdvals(y - y.mean(0)).square()
    assert f"under {float(power[1:].sum() / (y - y.mean()).square().sum()) ** 0.5:.0%}," in found.text


def test_a_fading_gradient_is_told_by_the_ratio_of_the_two_layers_norms():
    make = SUSPECTED["The gradient fades through the 7 layers"][1]
    torch.manual_seed(0)
    net, (x, y) = (run := make()).module.net, run.train.dataset.tensors
    first, last = torch.autograd.grad(F.mse_loss(net(x), y), [net[0].weight, net[-1].weight])
    said = re.search(r"is ([\d,]+) times smaller", examined(make, tries=False)[0][0].text)[1]
    assert float(said.replace(",", "")) == pytest.approx(float(last.norm() / first.norm()), rel=0.05)


def test_the_least_error_that_a_last_activation_allows_is_its_closed_form():
    # Targets of ±2 lie 1 beyond a tanh, and have a spread of 2.
    signs = table(lambda x: 2 - 4.0 * (torch.arange(len(x))[:, None] % 2))
    (found,), _ = examined(lambda: regression("tanh", data=signs, steps=1))
    assert found.text.endswith("No weights can bring the error under 50%.")
    assert found.change == Change("code", "the last activation", "tanh", "none")


def test_a_trials_loss_is_that_of_real_training_with_the_advice():
    (found,), _ = examined(slow := AT_THE_END["At a rate of 0.1, 20 steps"][1])
    assert found.change == Change("rate", "hparams.lr", 1e-3, 0.1, factor=100.0)
    told = re.search(r"a loss of ([\d.]+) on the probe, where the run ended at ([\d.]+)\.", found.text).groups()
    for make, loss in zip((lambda: regression(optimizer=SGD, lr=0.1, steps=20), slow), told, strict=True):
        torch.manual_seed(0)
        run = make().fit()
        x, y = run.val.dataset.tensors
        assert float(loss) == pytest.approx(F.mse_loss(run.module(x), y).item(), rel=0.05)


def test_with_no_trial_the_same_fault_is_a_suspicion_with_rivals_and_the_call_that_tests_it():
    (found,), _ = examined(AT_THE_END["The learning rate is too high"][1], tries=False)
    assert (found.diagnosis, found.certainty) == ("unstable", "suspected") and "unscaled" in found.rivals
    assert found.advice.startswith("Divide hparams.lr by 30, from 1.5 to 0.05. This is a suspicion")
    assert found.advice.endswith("lfp_lightning.try_cures(build, train, val, max_steps=40).")


def test_at_a_rate_of_zero_no_trial_wins_by_where_it_starts():
    (found,), _ = examined(lambda: regression(data=table(lambda x: 1 + 0.1 * x[:, :1]), lr=0.0))
    assert (found.diagnosis, found.change.advised) == ("not_learning", 1e-3)


def test_a_run_with_two_faults_gets_both():
    found, _ = examined(lambda: classifier("softmax", module=NeverCleared, steps=12))
    assert [(one.key, one.diagnosis) for one in found] == [
        ("spectrum/diagnosis", "double_activation"),
        ("spectrum/diagnosis_2", "stale_gradients"),
    ]


def test_a_plugins_cause_is_told_in_place_of_a_state():
    class Heavy(Diagnostic):
        def measure(self, model, probe):
            return {"weights": sum(weight.numel() for weight in model.parameters())}

        def findings(self):
            count = self.history[-1]["weights"]
            yield Finding("weights", f"It has {count} weights.", count, advice="Prune it.", diagnosis="too_heavy")

    (found,), _ = examined(partial(classifier, steps=12), Heavy(every_n_steps=12))
    assert (found.diagnosis, found.certainty, found.text) == ("too_heavy", "suspected", "It has 131 weights.")


def test_an_equation_whose_terms_are_met_is_only_probably_solved_and_a_reference_decides():
    solved = partial(poisson, steps=200)
    (found,), _ = examined(solved)
    assert (found.diagnosis, found.certainty) == ("healthy", "suspected") and "reference=" in found.advice
    (found,), _ = examined(solved, reference=lambda x: 2 * arch(x))
    assert found.diagnosis != "healthy" and "an error of 50% against the reference" in found.text
    with pytest.raises(UsageError, match="reference must be a function"):
        FrequencySpectrum(reference=torch.zeros(3))


def test_a_neglected_condition_is_named_with_the_users_own_weight():
    (found,), _ = examined(partial(poisson, steps=120, weight=1e-5))
    assert found.diagnosis == "term_imbalance"
    assert (found.change.setting, found.change.present) == ("hparams.boundary_weight", pytest.approx(1e-5))


def test_held_out_points_that_are_the_training_points_earn_no_health():
    def make(repeats):
        data = amounts()
        return regression(net=mlp(4, 1), data=data._replace(val=data.train) if repeats else data, lr=0.2, steps=70)

    assert examined(partial(make, False))[0][0].diagnosis == "healthy"
    assert "among the training points" in examined(partial(make, True))[0][0].text
