"""A model that is linear in its weights is its own twin, so its gap is rounding whatever trains it."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import LFPPrediction
from lfp_lightning.data import SyntheticData
from lfp_lightning.measure import tangent_kernel
from lfp_lightning.models import TwoLayerNet
from lfp_lightning.report import findings
from lfp_lightning.testing.subject import Subject, subject_data
from tests.callbacks.harness import assert_same_weights, column, fit, largest, make_trainer, seed
from tests.callbacks.test_awkward_modules import Counting, Wrapping

X, Y = subject_data().tensors
BITS = torch.cat([Y > 0, Y <= 0], 1).float()


class OwnWeightsAndLoss(nn.Linear):
    def forward(self, x, labels=None, loss=F.mse_loss):
        logits = super().forward(x)
        return {"logits": logits} | ({} if labels is None else {"loss": loss(logits, labels)})


class ChildAndLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2)

    def forward(self, x, labels):
        logits = self.head(x)
        return (F.softplus(logits) - labels * logits).mean(), logits


def squares(output, y):
    return ((output - y) ** 2).mean()


# Each is `(network, step(module, x, y))`.
LOSSES = {
    "squared": (None, lambda m, x, y: F.mse_loss(m.net(x), y)),
    "cross-entropy": (None, lambda m, x, y: F.cross_entropy(m.net(x), y[:, 0].long())),
    "log-softmax, then likelihood": (None, lambda m, x, y: F.nll_loss(m.net(x).log_softmax(1), y[:, 0].long())),
    "sigmoid, then likelihood": (None, lambda m, x, y: F.binary_cross_entropy(m.net(x).sigmoid(), y)),
    "by hand": (None, lambda m, x, y: (F.softplus(f := m.net(x)) - y * f).mean()),
    "two calls": (None, lambda m, x, y: F.l1_loss(m.net(x), y) + m.net(-x).square().mean()),
    "in the network": (partial(OwnWeightsAndLoss, 2, 2), lambda m, x, y: m.net(x, labels=y)["loss"]),
    "in the network, by hand": (partial(OwnWeightsAndLoss, 2, 2), lambda m, x, y: m.net(x, y, squares)["loss"]),
    "in the network, unreadable": (ChildAndLoss, lambda m, x, y: m.net(x, y)[0]),
    "with no module": (None, lambda m, x, y: F.mse_loss(F.linear(x, m.net.weight, m.net.bias), y)),
    "annealed in a float": (None, lambda m, x, y: m.number * F.mse_loss(m.net(x), y)),
    "annealed in a buffer": (None, lambda m, x, y: m.buffer * F.mse_loss(m.net(x), y)),
    "annealed in a dict": (None, lambda m, x, y: F.mse_loss(m.net(x), y) + m.weights["decay"] * m.net.bias.norm()),
    "checkpointed": (None, lambda m, x, y: F.mse_loss(checkpoint(m.net, x, use_reentrant=False), y)),
    "reentrant": (None, lambda m, x, y: F.mse_loss(checkpoint(m.net, x.requires_grad_(), use_reentrant=True), y)),
}


class Noisy(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01 * torch.randn_like(weight)
        return loss


OPTIMIZERS = {
    "counts in its group": Counting,
    "wraps another": Wrapping,
    "draws random numbers": partial(Noisy, lr=0.1),
    "a rate in a tensor": lambda weights: torch.optim.Adam(weights, lr=torch.tensor(0.05)),
    "Adagrad": partial(torch.optim.Adagrad, lr=0.1),
}


class Linear(pl.LightningModule):
    def __init__(self, network, step, optimizer):
        super().__init__()
        self.net, self.step, self.optimizer = network() if network else nn.Linear(2, 2), step, optimizer
        self.register_buffer("buffer", torch.ones(()))
        self.weights = {}

    def forward(self, x):
        return self.net(x)

    def on_train_batch_start(self, batch, batch_idx):
        self.number = self.weights["decay"] = 1 / (1 + self.global_step)
        self.buffer.mul_(0.8)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.95

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch)

    def configure_optimizers(self):
        return self.optimizer(list(self.parameters()))


def assert_is_its_own_twin(module, data=None, tolerance=1e-11):
    run = partial(fit, module=module, train=partial(DataLoader, data or TensorDataset(X, BITS), 16), max_epochs=4)
    run, prediction = partial(run, precision="64-true"), LFPPrediction(strict=True)
    assert_same_weights(run([prediction]), run())
    assert (prediction.history[-1]["fit"] - prediction.history[0]["fit"]).abs().max() > 0.01
    assert prediction.history[-1]["step"] == 12 and largest(column(prediction, "gap")) < tolerance


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_and_hook(loss):
    assert_is_its_own_twin(partial(Linear, *LOSSES[loss], partial(torch.optim.Adam, lr=0.05)))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer(optimizer):
    assert_is_its_own_twin(partial(Linear, *LOSSES["annealed in a float"], OPTIMIZERS[optimizer]))


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.SGD])
def test_a_sparse_embedding(optimizer):
    table = partial(nn.Embedding, 47, 2, sparse=True)
    module = partial(Linear, table, LOSSES["squared"][1], partial(optimizer, lr=0.3))
    assert_is_its_own_twin(module, TensorDataset(torch.arange(47), BITS))


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(5, dtype=torch.complex128))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x.repeat(1, 4).cumsum(1)) * self.gain)[:, :2]


def test_both_parts_of_a_complex_weight_count():
    assert_is_its_own_twin(partial(Linear, Filter, LOSSES["squared"][1], partial(torch.optim.Adam, lr=0.05)))
    model, x = Filter(), X[:5].double()
    rows = [torch.autograd.grad(model(point[None])[0, 0], model.gain)[0] for point in x]
    jacobian = torch.view_as_real(torch.stack(rows)).flatten(1)
    torch.testing.assert_close(tangent_kernel(model, x, forward=lambda m, x: m(x)[:, 0]), jacobian @ jacobian.T)


def test_a_head_on_a_frozen_batchnorm_backbone_has_no_gap_and_no_drift():
    class Probing(Subject):
        def __init__(self):
            super().__init__()
            self.net[:-1].requires_grad_(False)

    model = fit([prediction := LFPPrediction(strict=True)], Probing, precision="64-true", max_epochs=4)
    assert (model.net[1].running_var - 1).abs().max() > 0.1
    assert largest(column(prediction, "gap") + column(prediction, "kernel_drift")) < 1e-11


def test_rounding_to_16_bits_is_not_taken_for_a_gap():
    exact, rounded = LFPPrediction(), LFPPrediction()
    for prediction, precision in ((exact, "32-true"), (rounded, "bf16-mixed")):
        seed()
        make_trainer([prediction], precision=precision, max_epochs=3).fit(TwoLayerNet(width=2048), SyntheticData())
    assert largest(column(exact, "gap")) < 0.01 < rounded.history[-1]["gap"]
    assert "rounding_floor" not in exact.history[-1]
    said = " ".join(f"{finding.text} {finding.advice}" for finding in findings([rounded.record]))
    assert "rounding" in said and "Widen" not in said and "left the" not in said
