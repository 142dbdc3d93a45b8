"""The loss on which a prediction is trained, and comparisons of its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lfp_lightning.core.calling import call_model
from lfp_lightning.core.unpacking import split_batch
from lfp_lightning.observing.replaying import run_step
from lfp_lightning.watching.options import Options

Loss = Callable[[Tensor, Any], Tensor]


@dataclass(frozen=True)
class Objective:
    """The module's own ``training_step``, unless the user gave ``loss(output, y)``. Call it in a rehearsal."""

    options: Options
    loss: Loss | None

    def split(self, batch: object) -> tuple[Tensor, Tensor | None]:
        return split_batch(batch, self.options.unpack)

    def __call__(self, model: nn.Module, batch: object, batch_idx: int = 0) -> Tensor | None:
        if self.loss is None:
            return run_step(model, batch, batch_idx)
        x, y = self.split(batch)
        return self.loss(call_model(model, x, self.options.forward), y) * shard_weight(batch)


def shard_weight(batch: object) -> Tensor | float:
    """A named-tuple batch may carry a scalar ``weight`` on its loss, which evens out unequal DDP shards."""
    weight = getattr(batch, "weight", None)
    return weight if isinstance(batch, tuple) and torch.is_tensor(weight) and weight.ndim == 0 else 1.0


def gradients(loss: Tensor | None, weights: Sequence[Tensor]) -> list[Tensor]:
    """The loss's gradient by each of ``weights``; zero for one that it does not reach."""
    if loss is None or not loss.requires_grad:
        return [torch.zeros_like(weight) for weight in weights]
    return list(torch.autograd.grad(loss, weights, materialize_grads=True))


def agree(found: Sequence[Tensor | None], expected: Sequence[Tensor | None], *, low_precision: bool = False) -> bool:
    """Whether two gradients are the same but for rounding, parameter by parameter."""
    tolerance, floor = (0.2, 0.05) if low_precision else (0.02, 1e-4)
    sizes = [_norm(gradient) for gradient in expected]
    whole = sum(size**2 for size in sizes) ** 0.5
    for one, other, size in zip(found, expected, sizes, strict=True):
        difference = _norm(one if other is None else other if one is None else one.to_dense() - other)
        if not difference <= tolerance * size + floor * whole:
            return False
    return True


def _norm(gradient: Tensor | None) -> float:
    return 0.0 if gradient is None else float(gradient.to_dense().abs().float().norm())
