"""Training with the network taken as linear in its weights, as products that are summed batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting.gauss_newton import TermModel, models_of
from lfp_lightning.forecasting.jacobian import Jacobian, flat, gradient_of, in_groups
from lfp_lightning.forecasting.update_rule import UpdateRule
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.trials import real

Replays = Callable[[], Iterable[Step]]
_SKETCH_SIZE = 256


@dataclass(frozen=True)
class _Group:
    """Batches whose graphs are alive together. Each term counts by the ``rows`` of its batch."""

    jacobian: Jacobian
    models: list[TermModel]
    rows: list[int]


class LinearisedTraining:
    """Training as the linear system dz/dτ = −``force`` − A z, for the change of the weights Δθ = ``root`` · z.

    With J the predictions' Jacobian, H the loss's curvature in them, and the optimizer's diagonal P and decay D,
    A = √P Jᵀ H J √P + D. It has the eigenvalues of the preconditioned tangent kernel, and unlike that it has room for
    a decay that differs from weight to weight.

    Args:
        replays: Gives the training step on each batch, with its graph.
        rule: The optimizer's.
        most_values: Graphs that hold more than this many are not kept, but made again for each product.

    Attributes:
        root: √P. Like ``force``, it is a flat vector on the CPU.
        loss: The mean loss.
        models: Those of each batch's terms, each with its share of that.
        precision: The relative rounding error of a product.

    Raises:
        NotApplicableError: If the derivatives cannot be taken.
    """

    def __init__(self, replays: Replays, rule: UpdateRule, most_values: int) -> None:
        self._replays, self.rule, self._most_values = replays, rule, most_values
        self._kept: _Group | None = None
        weights = flat(rule.weights).detach().cpu()
        gradient, by_terms, loss = torch.zeros_like(weights), torch.zeros_like(weights), 0.0
        counted: list[tuple[TermModel, int]] = []
        self._rows, self.precision = 0, 0.0
        for steps, is_all in in_groups(replays(), most_values):
            group = self._group(steps)
            with torch.enable_grad():
                total = torch.stack(
                    [_rows_of(one) * one.loss.reshape(()) for one in steps if one.loss is not None]
                ).sum()
            pairs = list(zip(group.models, group.rows, strict=True))
            gradient += gradient_of([total], rule.weights)
            by_terms += group.jacobian.transposed_times([rows * model.gradient() for model, rows in pairs])
            loss, counted, self._rows = (
                loss + float(total.detach()),
                counted + pairs,
                self._rows + sum(map(_rows_of, steps)),
            )
            self.precision = max(self.precision, *(torch.finfo(t.prediction.dtype).eps for t in steps[0].terms))
            self._kept = group if is_all else None
        self.loss, self.models = loss / self._rows, [(model, rows / self._rows) for model, rows in counted]
        scale, self._decay = rule.each(lambda one: one.scale), rule.each(lambda one: one.decay)
        self.root = scale.sqrt()
        self.force = self.root * gradient / self._rows + self.scaled_down(self._decay * weights)
        if (gradient - by_terms).norm() ** 2 > self.precision * gradient.norm() ** 2:
            self._decay = self._decay + scale * _as_decay((gradient - by_terms) / self._rows, weights, rule.weights)
        if not (self.force.isfinite().all() and self.force.any()):
            raise NotApplicableError("the loss's gradient is zero or not finite")

    def scaled_down(self, change: Tensor) -> Tensor:
        """The z of a change of the weights."""
        return (change / self.root).where(self.root > 0, 0.0)

    def product(self, z: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A z, and the change of each model's prediction."""
        total, changes = torch.zeros_like(z), list[Tensor]()
        for group in self._groups():
            moved = group.jacobian.times(self.root * z)
            parts = zip(group.models, group.rows, moved, strict=True)
            total += group.jacobian.transposed_times([rows * model.curvature_times(one) for model, rows, one in parts])
            changes += moved
        return self.root * total / self._rows + self._decay * z, changes

    def _groups(self) -> Iterator[_Group]:
        if self._kept is not None:
            yield self._kept
        else:
            yield from (self._group(steps) for steps, _ in in_groups(self._replays(), self._most_values))

    def _group(self, steps: Sequence[Step]) -> _Group:
        found = [(prediction, model, _rows_of(step)) for step in steps for prediction, model in models_of(step)]
        predictions, models, rows = map(list, zip(*found, strict=True))
        return _Group(Jacobian(predictions, self.rule.weights), models, rows)


def sketch(step: Step, rule: UpdateRule) -> Tensor:
    """A few entries of J P Jᵀ v and of H v for a fixed v, (2, k), by which two steps' kernels can be compared."""
    predictions, models = zip(*models_of(step), strict=True)
    generator, jacobian = torch.Generator().manual_seed(0), Jacobian(predictions, rule.weights)
    fixed = [
        torch.randn(one.shape, generator=generator, dtype=torch.float32, device="cpu").to(one.device)
        for one in predictions
    ]
    kernel = flat(jacobian.times(rule.each(lambda one: one.scale) * jacobian.transposed_times(fixed)))
    curvature = flat(model.curvature_times(one) for model, one in zip(models, fixed, strict=True))
    entries = torch.linspace(0, len(kernel) - 1, min(len(kernel), _SKETCH_SIZE), dtype=torch.float64).long()
    return torch.stack([kernel.cpu().double(), curvature.cpu().double()])[:, entries]


def _rows_of(step: Step) -> int:
    return len(step.terms[0].target)


def _as_decay(gradient: Tensor, weights: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """For each weight, the decay that best gives its tensor's part of a penalty's gradient. It is exact for squares."""
    sizes = [real(tensor).numel() for tensor in tensors]
    pairs = zip(gradient.split(sizes), weights.split(sizes), strict=True)
    return torch.cat([(pull @ own / (own @ own)).nan_to_num(0.0).clamp_min(0).expand(len(own)) for pull, own in pairs])
