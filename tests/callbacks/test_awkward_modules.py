"""A seeded property test: modules built from awkward parts train to the same weights and steps, watched or not."""

import collections
import itertools
import queue
import random
import types
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

from callbacks.sharpness import Sharpness
from lfp_lightning.callbacks import FrequencySpectrum, LFPPrediction, LyapunovExponents
from lfp_lightning.testing.subject import subject_data
from tests.callbacks.harness import assert_readings_are_finite, assert_same_weights, fit

X, Y = subject_data(24).tensors
WIDTH = 4


class Part(nn.Module):
    """A layer from WIDTH to WIDTH. `effect(self, x)` makes its output depend on whatever state it keeps."""

    def __init__(self, effect, **state):
        super().__init__()
        self.layer, self.effect = nn.Linear(WIDTH, WIDTH), effect
        for name, value in state.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.effect(self, self.layer(x))


def aliased():
    part = Part(lambda self, x: self.again(x))
    part.again = part.layer
    return part


def tied():
    part = Part(lambda self, x: self.other(x) * self.listed[0].mean(), other=nn.Linear(WIDTH, WIDTH))
    part.other.weight, part.listed = part.layer.weight, [part.layer.bias]
    return part


def listing(self, x):
    self.seen.append(len(x))
    self.recent.append(x.detach().mean())
    return x * (1 + 0.01 * len(self.seen)) + 0.1 * sum(self.recent)


def counting(self, x):
    self.stats.counts["calls"] += 1
    self.stats.array += 1
    self.shapes.add(len(self.shapes))
    return x + 0.01 * (self.stats.counts["calls"] + float(self.stats.array.sum()) + len(self.shapes))


def averaging(self, x):
    self.mean.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
    self.last = (self.last[0].detach() / 2 + x.mean(0),)
    return x - self.mean - self.last[0]


def clamping(self, x):
    self.gain.data.mul_(0.99)
    self.teacher.data = 0.5 * self.teacher.data + 0.5 * self.layer.bias.data
    return x * self.gain.clone() + self.teacher


def hooked():
    part, calls = Part(lambda self, x: x), []
    part.layer.register_forward_hook(lambda _, __, output: calls.append(1) or output * (1 + 0.01 * len(calls)))
    part.layer.bias.register_hook(lambda gradient: calls.append(1) or gradient)
    part.layer.register_full_backward_hook(lambda *_: calls.append(1))
    return part


def closing():
    part, calls = Part(None), 0

    def effect(_, x):
        nonlocal calls
        calls += 1
        return part.layer(x) + 0.01 * calls

    part.effect = effect
    return part


CALLS, TOTAL = collections.Counter(), 0


def count_globally():
    global TOTAL
    TOTAL += 1
    CALLS["forward"] += 1


class Sharing(nn.Linear):
    """Its state is in its class and in globals."""

    def __init__(self):
        global TOTAL
        super().__init__(WIDTH, WIDTH)
        TOTAL, Sharing.calls, Sharing.sizes = 0, 0, []
        CALLS.clear()

    def forward(self, x):
        count_globally()
        Sharing.calls += 1
        self.sizes.append(len(x))
        return super().forward(x) + 0.01 * (TOTAL + CALLS["forward"] + self.calls + len(self.sizes))


def noise(self, x):
    return x + 0.1 * (
        self.numpy.random() + self.python.random() + torch.rand((), generator=self.torch) + random.random()
    )


PARTS = {
    "aliased": aliased,
    "tied": tied,
    "globals": Sharing,
    "in place": lambda: Part(lambda self, x: x.mul_(2).add_(0.1).relu_()),
    "lists": lambda: Part(listing, seen=[], recent=collections.deque(maxlen=2)),
    "counters": lambda: Part(
        counting, shapes=set(), stats=types.SimpleNamespace(counts=collections.Counter(), array=np.zeros(2))
    ),
    "tensors": lambda: Part(averaging, mean=torch.zeros(WIDTH), last=(torch.zeros(WIDTH),)),
    "weights": lambda: Part(
        clamping, gain=nn.Parameter(torch.ones(WIDTH)), teacher=nn.Parameter(torch.zeros(WIDTH), False)
    ),
    "hooks": hooked,
    "closure": closing,
    "generators": lambda: Part(noise, numpy=np.random.default_rng(0), python=random.Random(0), torch=torch.Generator()),
    "iterator": lambda: Part(lambda self, x: x + 0.01 * next(self.ticks), ticks=itertools.count()),
    "BatchNorm and dropout": lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "checkpointing": lambda: Part(lambda self, x: checkpoint(self.layer, x, use_reentrant=True)),
}


class Counting(torch.optim.Optimizer):
    """Counts in its group, in place, and uses the gradient as scratch space."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "count": torch.zeros(())})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            group["count"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= weight.grad.mul_(group["lr"] / group["count"].sqrt())
        return loss


class Wrapping(torch.optim.Optimizer):
    """Holds another optimizer and never calls its base class's constructor, as timm's Lookahead does."""

    def __init__(self, parameters):
        self.inner, self.steps = torch.optim.Adam(parameters, lr=0.05), 0
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["eps"] = 1e-3 * self.steps
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()


OPTIMIZERS = [partial(torch.optim.Adam, lr=0.02), Counting, Wrapping, partial(torch.optim.LBFGS, lr=0.01, max_iter=2)]


class Awkward(pl.LightningModule):
    def __init__(self, parts, optimizer, style):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, WIDTH), *(PARTS[name]() for name in parts), nn.Tanh(), nn.Linear(WIDTH, 1)
        )
        self.make_optimizer, self.style, self.automatic_optimization = optimizer, style, "manual" not in style

    def forward(self, x):
        return self.net(x.mul_(0.5))

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()

        def loss():
            return F.mse_loss(self(batch[0].clone()), batch[1].add_(0.1))

        def closure():
            optimizer.zero_grad()
            value = loss()
            value.backward() if self.style == "manual, by torch" else self.manual_backward(value)
            return value

        if self.style == "sets its rate":
            optimizer.param_groups[0]["lr"] *= 0.9
        if self.automatic_optimization:
            return loss()
        with optimizer.toggle_model():
            return optimizer.step(closure)

    def configure_optimizers(self):
        return self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad])


class Shared(IterableDataset):
    """Its queue is behind a closure, which any copy shares."""

    def __init__(self):
        rows = queue.SimpleQueue()
        for row in [*zip(X, Y, strict=True)] * 2 + [None] * 9:
            rows.put(row)
        self.take = lambda: rows.get()

    def __iter__(self):
        return itertools.islice(iter(self.take, None), 24)


class Remembering(Dataset):
    def __init__(self):
        self.asked = []

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.asked.append(index)
        return X[index] + 1e-3 * len(self.asked), Y[index]


def draw(case):
    """Every part is the first of some case, so that none is left to chance."""
    choose = random.Random(case)
    parts = [list(PARTS)[case % len(PARTS)], *choose.sample(list(PARTS), choose.randrange(3))]
    style = choose.choice(["automatic", "automatic", "sets its rate", "manual", "manual, by torch"])
    dataset = choose.choice([Shared, Remembering, partial(subject_data, 24)])
    return parts, choose.choice(OPTIMIZERS), style, dataset


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", range(2 * len(PARTS)))
def test_watching_changes_nothing(case):
    parts, optimizer, style, dataset = draw(case)
    run = partial(fit, module=partial(Awkward, parts, optimizer, style), train=lambda: DataLoader(dataset(), 8))
    spectrum, *others = [
        make(every_n_steps=2) for make in (FrequencySpectrum, LFPPrediction, LyapunovExponents, Sharpness)
    ]
    watched, plain = run([spectrum, *others]), run()
    assert_same_weights(watched, plain)
    assert watched.global_step == plain.global_step == 6
    assert all(type(weight) is nn.Parameter for _, weight in watched.named_parameters(remove_duplicate=False))
    assert all(diagnostic.history or diagnostic.failures for diagnostic in others)
    if "iterator" in parts:
        assert "iterator" in spectrum.context["stood_down"]
    else:
        assert (spectrum.failures, spectrum.history[-1]["step"]) == ([], 6)
        assert_readings_are_finite(spectrum)


def test_wandb_watch_sees_the_real_training_alone():
    import wandb

    def histograms(callbacks):
        logged = []
        with wandb.init() as run:

            def watched():
                model = Awkward(["BatchNorm and dropout"], OPTIMIZERS[0], "automatic")
                run.watch(model, log="all", log_freq=2)
                run._torch.log_tensor_stats = lambda tensor, name: logged.append(
                    (name.split("/")[0], tensor.sum().item())
                )
                return model

            fit(callbacks, watched)
        return logged

    try:
        unwatched = histograms([])
        assert (
            histograms([make(strict=True) for make in (FrequencySpectrum, LFPPrediction, LyapunovExponents)])
            == unwatched
        )
        assert {name for name, _ in unwatched} == {"gradients", "parameters"}
    finally:
        wandb.teardown()
