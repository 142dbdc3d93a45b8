"""What the LFP experiments share: plain training, the distance between two functions, and bounded checks."""

from collections.abc import Iterable, Iterator
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from lfp_lightning.experiments.outcome import Check
from lfp_lightning.models import SupervisedModule, TwoLayerNet


def updates(model: SupervisedModule, batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    """Take one step of the model's own optimizer for each batch, yielding the output that the step started from."""
    optimizer = model.configure_optimizers()
    for x, y in batches:
        output = model(x)
        optimizer.zero_grad()
        model.loss(output, y).backward()
        optimizer.step()
        yield output.detach()


def fit(model: SupervisedModule, x: Tensor, y: Tensor, steps: int) -> None:
    """Train on full batches, a TwoLayerNet at its stable rate."""
    if isinstance(model, TwoLayerNet):
        model.lr = model.stable_lr(x)
    for _ in updates(model, repeat((x, y), steps)):
        pass


@torch.no_grad()
def evaluate(model: SupervisedModule, x: Tensor) -> Tensor:
    return torch.cat([model(rows) for rows in x.split(512)]).double()


def relative_distance(output: Tensor, reference: Tensor) -> float:
    return float((output - reference).norm() / reference.norm())


def log_slope(x: Iterable[float], y: Iterable[float]) -> float:
    """The exponent of the power law that fits best on logarithmic axes."""
    return float(np.polyfit(np.log(list(x)), np.log(list(y)), 1)[0])


def at_most(name: str, measured: float, limit: float, expected: float | None = None) -> Check:
    return Check(name, measured, expected, f"at most {limit:g}", measured <= limit)


def at_least(name: str, measured: float, limit: float, expected: float | None = None) -> Check:
    return Check(name, measured, expected, f"at least {limit:g}", measured >= limit)
