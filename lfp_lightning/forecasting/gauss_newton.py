"""A model of each term of the loss as a function of its prediction, in which every loss is treated alike."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.structures import plain
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.term import Term

_LEAST_PROBABILITY = 1e-4  # A surer wrong answer would have no curvature to hold it back.
_LEAST_RESIDUAL = 0.3  # of the median, below which an absolute error is rounded off
_TINY, _NOTHING = 1e-12, 1e-6
# The last is a residual with its forcing added back.
_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Alias", "Clone", "Squeeze", "Unsqueeze", "ToCopy", "AddBackward")


class TermModel:
    """A weighted squared error or cross-entropy that has the real loss's gradient, w · (link(prediction) − target).

    It is exact for those losses, with any weights. For others it is the model of iteratively reweighted least squares.
    Every ``change`` is one of the prediction, and may have leading axes.

    Args:
        term: Its target is the one that the loss pulls towards; see :func:`aimed_at`.
        gradient: The loss's, with respect to the term's prediction.
    """

    def __init__(self, term: Term, gradient: Tensor) -> None:
        dtype = torch.promote_types(term.prediction.dtype, torch.float32)
        self.prediction, gradient = (part.detach().to(dtype) for part in (term.prediction, gradient))
        self.link, self._axis = term.link, (term.class_axis or 0) % term.prediction.ndim - term.prediction.ndim
        values, target = term.values()
        residual = (values - target).to(dtype).to(gradient.device)
        if self.link == "softmax":
            self._weights = _ratio(*((residual * part).sum(self._axis, keepdim=True) for part in (gradient, residual)))
        else:
            self._weights = _ratio(gradient, residual)
        if self.link == "identity":
            self._weights = _rounded_off(self._weights, residual)
            residual = (gradient / self._weights).where(self._weights > 0, 0.0)
        self._target = self._linked(0.0) - residual

    def _linked(self, change: Tensor | float) -> Tensor:
        moved = self.prediction + change
        return (
            moved
            if self.link == "identity"
            else moved.sigmoid()
            if self.link == "sigmoid"
            else moved.softmax(self._axis)
        )

    def gradient(self, change: Tensor | float = 0.0) -> Tensor:
        return self._weights * (self._linked(change) - self._target)

    def curvature_times(self, vectors: Tensor, change: Tensor | float = 0.0) -> Tensor:
        """The model's Hessian at that change, times ``vectors`` that are shaped like one."""
        if self.link == "identity":
            return self._weights * vectors
        chances = self._linked(change)
        if self.link == "sigmoid":
            return self._weights * (chances * (1 - chances)).clamp_min(_LEAST_PROBABILITY) * vectors
        chances = chances.clamp_min(_LEAST_PROBABILITY)
        chances = chances / chances.sum(self._axis, keepdim=True)
        return self._weights * chances * (vectors - (chances * vectors).sum(self._axis, keepdim=True))

    def excess(self, change: Tensor | float = 0.0) -> float:
        """How far the model's loss is above its least."""
        moved, target = self.prediction + change, self._target
        if self.link == "identity":
            return float((self._weights * (moved - target).square()).sum()) / 2
        if self.link == "sigmoid":
            moved, target = torch.stack([moved, torch.zeros_like(moved)]), torch.stack([target, 1 - target])
        target, logarithms = target.clamp(0, 1), moved.log_softmax(0 if self.link == "sigmoid" else self._axis)
        return max(0.0, float((self._weights * (torch.xlogy(target, target) - target * logarithms)).sum()))


def models_of(step: Step) -> list[tuple[Tensor, TermModel]]:
    """Each term's prediction and model, in one batch. Terms that share a prediction count as one."""
    assert step.loss is not None
    # A prediction may be a reshaped copy of what the loss saw, and then the gradient arrives further down.
    chains = [list(_reshaped_from(term.prediction)) for term in step.terms]
    edges = list(dict.fromkeys(edge for chain in chains for edge in chain))
    found = dict(zip(edges, torch.autograd.grad(step.loss, edges, retain_graph=True, allow_unused=True), strict=True))
    models = {}
    for term, chain in zip(aimed_at(step), chains, strict=True):
        edge = next((edge for edge in chain if found[edge] is not None), None)
        if edge is None or found[edge].is_complex():
            raise NotApplicableError("the term that is read is not the tensor that the loss was given")
        if edge not in models:
            models[edge] = term.prediction, TermModel(term, plain(found[edge]).reshape(term.prediction.shape))
    return list(models.values())


def aimed_at(step: Step) -> list[Term]:
    """The terms, with the probabilities that a cross-entropy pulls towards as targets. Label smoothing shifts those.

    Its gradient is linear in the predicted probabilities, so two trial predictions give the line. A third checks it.
    """
    if step.loss_at is None or all(term.link == "identity" for term in step.terms):
        return step.terms
    generator, trials = torch.Generator().manual_seed(0), []
    draws = [torch.rand(term.prediction.shape, generator=generator, device="cpu") + 0.5 for term in step.terms]
    for size in (-1, 2, 0):
        logits = [
            (size * draw * _signs(term)).to(term.prediction.dtype) for term, draw in zip(step.terms, draws, strict=True)
        ]
        with torch.enable_grad():
            if (loss := step.loss_at([one.requires_grad_() for one in logits])) is None:
                return step.terms
            trials.append(zip(logits, torch.autograd.grad(loss, logits, materialize_grads=True), strict=True))
    return [_aimed(term, points) for term, *points in zip(step.terms, *trials, strict=True)]


def _signs(term: Term) -> Tensor:
    """+1 and −1 in turn along a softmax's classes, so that trial probabilities differ well."""
    axis = (term.class_axis or 0) % term.prediction.ndim
    signs = 1 - 2 * (torch.arange(term.prediction.shape[axis], device="cpu") % 2)
    return signs.view(-1, *[1] * (term.prediction.ndim - axis - 1))


def _aimed(term: Term, points: Sequence[tuple[Tensor, Tensor]]) -> Term:
    if term.link == "identity":
        return term
    axis, is_softmax = term.class_axis or 0, term.link == "softmax"
    (p, g), (q, h), (r, check) = (
        (logits.detach().double().softmax(axis) if is_softmax else logits.detach().double().sigmoid(), pull.double())
        for logits, pull in points
    )
    rise, run = (g - h) * (p - q), (p - q).square()
    weights = rise.sum(axis, keepdim=True) / run.sum(axis, keepdim=True) if is_softmax else rise / run
    if not (weights * (r - p) + g - check).norm() <= 1e-4 * check.norm():
        return term
    target = (p - g / weights).where(weights > 0, p).clamp(0, 1)
    target = target.where((target - target.round()).abs() > 1e-5, target.round()).float()
    return Term(term.name, term.prediction, target, None, None, term.link, term.class_axis)


def mean_floor(steps: Iterable[Step]) -> float:
    """The batches' loss at perfect predictions, such as the entropy of smoothed labels; 0 where it cannot be told."""
    total, rows = 0.0, 0
    for step in steps:
        if (
            step.loss is None
            or not step.terms
            or (abs(floor := _floor(step)) <= _NOTHING * abs(float(step.loss.detach())) and not rows)
        ):
            return 0.0
        total, rows = total + floor * len(step.terms[0].target), rows + len(step.terms[0].target)
    return total / max(rows, 1)


def _floor(step: Step) -> float:
    if step.loss_at is None or step.loss is None:
        return 0.0
    ideals = []
    for term in aimed_at(step):
        target = term.values()[1]
        target = target if term.link == "identity" else target.clamp(_TINY, 1 - _TINY)
        ideals.append(target if term.link == "identity" else target.logit() if term.link == "sigmoid" else target.log())
    loss = step.loss_at([ideal.to(term.prediction.dtype) for ideal, term in zip(ideals, step.terms, strict=True)])
    floor = math.nan if loss is None else float(loss)
    return floor if floor < float(step.loss.detach()) else 0.0


def _reshaped_from(tensor: Tensor) -> Iterator[GradientEdge]:
    node, index = get_gradient_edge(tensor)[:2]
    yield GradientEdge(node, index)
    while node.name().startswith(_RESHAPES) and (earlier := node.next_functions[0])[0] is not None:
        node = earlier[0]
        yield GradientEdge(node, earlier[1])


def _ratio(gradient: Tensor, residual: Tensor) -> Tensor:
    weights = gradient / residual
    return weights.where(weights.isfinite() & (weights > 0), 0.0)


def _rounded_off(weights: Tensor, residual: Tensor) -> Tensor:
    """The weights, scaled down at the smallest residuals if they grow there as an absolute error's do.

    Those grow as 1 / |residual|, and a few near-perfect points would take the kernel.
    """
    counted = weights > 0
    if not counted.any():
        return weights
    size = residual.abs()
    least = _LEAST_RESIDUAL * size[counted].median()
    small = counted & (size < least)
    if not small.any() or weights[small].median() < 3 * weights[counted].median():
        return weights
    return weights * (size / least).clamp_max(1)
