"""Steps built from random losses, masks, reductions and modes: each reading equals a direct computation."""

import random

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import distributions, nn

from lfp_lightning.core.untouched import untouched
from lfp_lightning.observing.modes import Mode, trained_mode
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.script import Script

TARGETS = {
    "values": lambda: 5 * torch.randn(10, 4) + 2,
    "bits": lambda: torch.randint(2, (10, 4)).float(),
    "greys": lambda: torch.rand(10, 4),
    "counts": lambda: torch.poisson(torch.full((10, 4), 3.0)),
}


def binary(f, y):
    return F.binary_cross_entropy_with_logits(f, y, reduction="none")


# Each element's loss, the kind of target, and what turns an output into a prediction of it; None if nothing does.
LOSSES = [
    (lambda f, y: F.mse_loss(f, y, reduction="none"), "values", torch.clone),
    (lambda f, y: F.huber_loss(f, y, reduction="none"), "bits", torch.clone),
    (lambda f, y: (y - f).abs() / (1 + y.abs()), "values", torch.clone),
    (lambda f, y: torch.where((e := f - y).abs() < 1, e * e / 2, e.abs() - 0.5), "values", torch.clone),
    (lambda f, y: torch.max(0.8 * (y - f), 0.2 * (f - y)), "values", torch.clone),
    (lambda f, y: (e := y - f) * (0.3 - (e < 0).float()), "counts", torch.clone),
    (lambda f, y: ((f - y) ** 2).log1p(), "greys", torch.clone),
    (lambda f, y: (f - y).square().clamp(max=4), "values", torch.clone),
    (lambda f, y: -distributions.Laplace(f, 2.0).log_prob(y), "values", torch.clone),
    (lambda f, y: -distributions.Poisson(F.softplus(f)).log_prob(y), "counts", F.softplus),
    (lambda f, y: f.exp() - y * f, "counts", torch.exp),
    (binary, "bits", torch.sigmoid),
    (binary, "greys", torch.sigmoid),
    (lambda f, y: F.binary_cross_entropy(f.sigmoid(), y, reduction="none"), "greys", torch.sigmoid),
    (lambda f, y: (1 - (-(each := binary(f, y))).exp()) ** 2 * each, "bits", torch.sigmoid),
    (lambda f, y: F.softplus(f) - y * f, "bits", torch.sigmoid),
    (lambda f, y: (1 - (2 * y - 1) * f).relu(), "bits", None),
    (lambda f, y: -(f - y).square(), "values", None),
]
MASKS = [
    lambda loss, f, y, keep: loss(f, y) * keep,
    lambda loss, f, y, keep: loss(f, y) * (keep * torch.linspace(0.1, 3, 4)),
    lambda loss, f, y, keep: loss(f, y)[keep],
    lambda loss, f, y, keep: loss(f[keep], y[keep]),
    lambda loss, f, y, keep: loss(f, y).masked_fill(~keep, 0),
    lambda loss, f, y, keep: torch.where(keep & (f > -100), loss(f, y), 0),
    lambda loss, f, y, keep: loss(f.flatten(), y.flatten()) * keep.flatten(),
]
REDUCTIONS = [
    torch.mean,
    torch.sum,
    lambda each: 0.01 * each.sum(-1).mean() + 7,
    lambda each: (each.sum() / 1000).exp(),
    lambda each: each.flatten().topk(6).values.mean(),
    lambda each: each.flatten().sort(descending=True).values[:6].sum(),
]


class Unscaled(nn.Module):
    def forward(self, x):
        return x if self.training else 3 * x + 1


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class DropsAndUnscales(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(x) if self.training else x - 2


# A last layer, and what it computes in training but for its noise.
MODES = [
    (nn.Identity, torch.clone),
    (nn.Dropout, torch.clone),
    (Unscaled, torch.clone),
    (Noisy, torch.clone),
    (DropsAndUnscales, torch.clone),
    (lambda: nn.BatchNorm1d(4), lambda x: (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()),
]


class Built(pl.LightningModule):
    def __init__(self, layers, loss, mask, reduce):
        super().__init__()
        self.first, self.rest = nn.Linear(3, 4), nn.Sequential(*layers)
        self.loss = lambda f, y, keep: reduce(mask(loss, f, y, keep))

    def training_step(self, batch, batch_idx):
        return self.loss(self.rest(self.first(batch[0])), *batch[1:])


@pytest.mark.parametrize("seed", range(130))
def test_a_reading_is_the_direct_computation_or_is_withheld(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    (loss, kind, link), modes = choose(LOSSES), [choose(MODES), choose(MODES)]
    model = Built([make() for make, _ in modes], loss, choose(MASKS), choose(REDUCTIONS))
    batches = [(torch.randn(10, 3), TARGETS[kind](), torch.rand(10, 4) < share) for share in (choose([0.7, 1]), 0.7)]
    running = Mode.of(model)
    with torch.no_grad(), untouched(model):
        observation = Observation(model, batches, Script(trained_mode(model, batches[0], running)))
        model.first.weight.mul_(-2)  # Training has moved on, and other elements now have the largest errors.
        terms = observation.terms(model)
        if link is None:
            assert (terms, observation.explained) == ([], 0)
            return
        outputs = [modes[1][1](modes[0][1](model.first(x))) for x, _, _ in batches]
    expected = torch.cat([(link(f) - y)[keep] for f, (_, y, keep) in zip(outputs, batches, strict=True)])
    ((values, target),), counted = (term.values() for term in terms), terms[0].mask
    found = (values - target).flatten() if counted is None else (values - target)[counted]
    torch.testing.assert_close(found.float(), expected, rtol=1e-4, atol=1e-4)
