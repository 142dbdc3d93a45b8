"""Causes that only show when no commoner one does, each on a real run, with the numbers in its sentence."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lfp_lightning.finding import Change
from scripts.bench.faults.networks import mlp
from scripts.bench.faults.run import Learner
from scripts.bench.networks import Apply
from tests.diagnosis.small_runs import classifier, examined, regression, table


def verdict(make):
    """The first cause, and the run after its training."""
    runs = []
    (found, *_), _ = examined(lambda: runs.append(make()) or runs[0], tries=False)
    return found, runs[0]


def share_in(text):
    return float(re.search(r"([\d.]+)%", text)[1]) / 100


def test_a_frozen_backbone_that_leaves_the_head_little_to_learn_is_suspected():
    def make():
        net = mlp(4, 4, "tanh", 4, "tanh", 4)
        net[:3].requires_grad_(False)
        return regression(net=net, data=table(lambda x: x[:, :1].abs().expand(-1, 4)), steps=200)

    found, _ = verdict(make)
    assert (found.diagnosis, found.certainty) == ("no_gradient", "suspected"), found.text
    assert found.change == Change("code", "requires_grad", "False", "True")
    assert share_in(found.text) == pytest.approx(40 / 60, abs=0.005)  # Each layer has 20 weights.
    assert "net.0.weight, net.0.bias and net.2.weight" in found.text


def test_a_loss_that_falls_and_then_is_nan_is_suspected_of_a_singular_point():
    def loss(model, x, y):  # It leaves its domain as the fit improves.
        return (F.mse_loss(model(x), y) - 0.4).sqrt()

    class Noting(Learner):
        def on_before_backward(self, loss):
            losses.append(loss.item())

    losses = []
    found, _ = verdict(lambda: regression(loss=loss, lr=0.01, module=Noting))
    assert (found.diagnosis, found.certainty) == ("singular_loss", "suspected"), found.text
    # The weights after the first NaN loss are NaN, and a reading at a step sees that step's loss.
    first_nan, read = [*map(math.isnan, losses)].index(True), (0, 1, 5, 10, 20, 40)
    last, failed = max(step for step in read if step < first_nan), min(step for step in read if step > first_nan)
    told = re.search(r"fell from ([\d.]+) to ([\d.]+) .* by step (\d+)", found.text).groups()
    assert [*map(float, told)] == pytest.approx([losses[0], losses[last], failed], rel=0.005)


@pytest.mark.parametrize(("dead", "certainty"), [(39, "proved"), (37, "suspected")])
def test_dead_units_are_counted(dead, certainty):
    def make():
        net = mlp(4, 40, "relu", 8)
        net[0].bias.data[:dead], net[0].bias.data[dead:] = -20, 1
        return regression(net=net, data=table(lambda x: torch.cat([x, x.abs()], 1)))

    found, run = verdict(make)
    assert (found.diagnosis, found.certainty) == ("no_gradient", certainty), found.text
    is_off = (run.module.net[:2](run.train.dataset.tensors[0]) == 0).all(0)
    assert is_off.sum() == dead and share_in(found.text) == pytest.approx(dead / 40, abs=0.0051)
    assert "after net.0.weight" in found.text and found.change == Change("code", "the activation", "relu", "leaky_relu")


def test_saturated_units_are_counted():
    def make():
        net = mlp(4, 16, Apply(lambda x: 100 * x), "tanh", 1)
        return regression(net=net, data=table(lambda x: x[:, :1], rows=32), lr=1e-3, steps=12)

    found, run = verdict(make)
    assert (found.diagnosis, found.certainty) == ("no_gradient", "suspected"), found.text
    slopes = 1 - run.module.net[:3](run.train.dataset.tensors[0]).square()
    assert share_in(found.text) == pytest.approx((slopes < 0.027).float().mean().item(), abs=0.006)
    assert found.change == Change("code", "the activation", "tanh", "relu")


def test_targets_that_nothing_predicts_are_suspected_of_being_out_of_step():
    found, run = verdict(lambda: regression(data=table(lambda x: x[:, :1].flip(0)), steps=200))
    assert (found.diagnosis, found.certainty) == ("labels_misaligned", "suspected"), found.text
    (x, y), (new_x, new_y) = run.train.dataset.tensors, run.val.dataset.tensors
    for predicted in (run.module(new_x), new_x @ torch.linalg.lstsq(x, y).solution):
        assert F.mse_loss(predicted, new_y).sqrt() > 0.93 * new_y.std(correction=0)


def test_classes_that_are_fitted_as_amounts_are_counted():
    def labels(x):
        return torch.tensor([1.0, 3, 0, 2])[torch.bucketize(x[:, :1].contiguous(), torch.tensor([-0.7, 0, 0.7]))]

    found, run = verdict(lambda: regression(net=mlp(2, 16, "tanh", 1), data=table(labels, 2), steps=200, lr=0.003))
    assert (found.diagnosis, found.certainty) == ("wrong_loss", "suspected"), found.text
    count = len({*run.train.dataset.tensors[1].flatten().tolist()})
    assert f"probably {count} classes" in found.text and f"{count} outputs" in found.advice
    assert found.change == Change("code", "the loss", "mse_loss", "cross_entropy")


class WithDropoutAndBatchNorm(nn.Sequential):
    """A name does not make a layer."""


def test_a_network_that_trains_in_eval_mode_is_told_which_layers_that_changes():
    def make():
        net = WithDropoutAndBatchNorm(*mlp(4, 0.0, 16, nn.BatchNorm1d(16), "relu", 0.2, 3))
        run = classifier(net=net, lr=0.003, steps=12)
        run.module.eval()
        return run

    found, run = verdict(make)
    assert (found.diagnosis, found.certainty) == ("wrong_mode", "suspected"), found.text
    assert run.module.net[2].num_batches_tracked == 0 and re.findall(r"\bnet\b(?:\.\d)*", found.text) == [
        "net.2",
        "net.4",
    ]
    assert found.change == Change("code", "the mode", "eval", "train")


def test_a_rounding_that_stops_the_gradient_is_proved():
    def make():
        net = mlp(4, 4, "tanh", 4, Apply(torch.sign), 4)
        return regression(net=net, data=table(lambda x: x.flip(1)), steps=12)

    found, run = verdict(make)
    assert (found.diagnosis, found.certainty) == ("no_gradient", "proved"), found.text
    x, y = run.train.dataset.tensors
    gradients = torch.autograd.grad(F.mse_loss(run.module(x), y), [*run.module.parameters()])
    is_zero = torch.cat([one.flatten() for one in gradients]) == 0
    assert "exactly zero" in found.text and share_in(found.text) == pytest.approx(is_zero.sum().item() / 60, abs=0.005)
