"""The ways in which one operation of a loss may compare a prediction with a target."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from lfp_lightning.core.structures import plain
from lfp_lightning.observing.recording import Recorder
from lfp_lightning.observing.tape import RESHAPES, SUMS, Value, below
from lfp_lightning.observing.trials import Scale

Form = Literal["likelihood", "sum", "pair", "labels", "product", "size"]

_PRODUCTS = {"mul", "rmul", "multiply", "div", "truediv", "xlogy", "where", "einsum", "dot", "linalg_vecdot"}
_SIZES = {"square", "abs", "absolute", "norm", "linalg_norm", "linalg_vector_norm", "pow"}
_SELECTIONS = {"getitem", "gather", "masked_fill", "masked_select", "setitem"}
_SQUASHINGS = {"sigmoid", "softmax", "log_softmax", "log_sigmoid", "hardsigmoid", "tanh", "clamp"}
_MOST_SOURCES = 8


@dataclass(frozen=True, eq=False)
class Comparison:
    """A prediction and a target that meet in one operation. A trial has yet to show that the loss compares them.

    Attributes:
        result: What the operation gave.
        varied: The value that a trial varies.
        goal: What that should be, or class labels.
        prediction: What is read, and ``target`` what it is read against. These are ``varied`` and ``goal``, except
            where the prediction is not a tensor of the step's own.
        source: The value that has the prediction's shape, and may have had a better one before.
        given: The values of which the target is made.
        axis: That of the classes, for labels.
    """

    form: Form
    result: Value
    varied: Value
    goal: Tensor
    prediction: Tensor
    target: Tensor
    source: Value
    given: Sequence[Value] = field(default=())
    axis: int = -1

    def scales(self, *, is_reused: bool) -> Iterator[tuple[Scale, int]]:
        """The scales that the values admit, with their axis. ``is_reused`` means the loss takes ``varied`` twice."""
        goal, now = self.goal, plain(self.varied.tensor).detach()
        axes = [axis for axis in dict.fromkeys((goal.ndim - 1, 1)) if 0 < axis < goal.ndim and goal.shape[axis] > 1]
        if self.form == "sum" and is_reused and self._is_squashed() and ((goal == 0) | (goal == 1)).all():
            yield "probability", -1
        if self.form in ("sum", "size") or goal.is_complex():
            yield "real", -1
            return
        yield from (("direction", axis) for axis in axes)
        yield "real", -1
        known = goal[goal.isfinite()]
        if (known >= 0).all():
            if (known <= 1).all():
                yield from (("softmax", axis) for axis in axes if goal.sum(axis).max() < 1.01)
                # Logits may happen to lie in (0, 1) at the start, so it takes a squashing to put probabilities first.
                scales: list[Scale] = ["sigmoid", "probability"] if now.min() >= 0 and now.max() <= 1 else ["sigmoid"]
                yield from ((scale, -1) for scale in (scales[::-1] if self._is_squashed() else scales))
            if now.min() > 0:
                yield "positive", -1
            yield "exp", -1

    def _is_squashed(self) -> bool:
        now = plain(self.varied.tensor).detach()
        squashes = any(value.name in _SQUASHINGS for value in below([self.varied]))
        return squashes and not now.is_complex() and bool(now.min() >= 0 and now.max() <= 1)


def comparisons(value: Value, recorder: Recorder) -> Iterator[Comparison]:
    """What the operation behind ``value`` may compare, the likeliest first. Their order is the same in every step."""
    if value.operation is None or value.kind != "learned":
        return
    if value.operation.likelihood is not None:
        yield from _likelihood(value)
    if value.name in SUMS:
        yield from _sum(value, recorder)
    elif value.name in _SIZES or (value.name in _PRODUCTS and len(set(value.operands)) == 1 < len(value.operands)):
        if (operand := value.operands[0]).kind == "learned" and operand.tensor.ndim:
            yield _pair("size", value, operand, torch.zeros_like(plain(operand.tensor)))
    elif len(value.operands) > 1:
        yield from _pairs(value)


def _pair(form: Form, result: Value, varied: Value, target: Tensor, given: Sequence[Value] = ()) -> Comparison:
    return Comparison(form, result, varied, target, plain(varied.tensor), target, varied, given)


def _likelihood(value: Value) -> Iterator[Comparison]:
    """A distribution's mean, against the values whose probability is taken."""
    assert value.operation is not None and value.operation.likelihood is not None
    distribution, observed = value.operation.likelihood
    if observed.requires_grad or distribution.has_enumerate_support:  # a sample of the model's own, or classes
        return
    with suppress(NotImplementedError):
        mean = plain(distribution.mean)
        fits = mean.shape == observed.shape and mean.shape[: value.tensor.ndim] == value.tensor.shape
        if mean.requires_grad and fits:
            yield Comparison("likelihood", value, value, plain(value.tensor).detach(), mean, plain(observed), value)


def _sum(value: Value, recorder: Recorder) -> Iterator[Comparison]:
    """The comparisons of what is learned in a sum with all that is given: ``u'' + a + b`` has the target −(a + b)."""
    learned: list[tuple[int, Value]] = []
    given: list[tuple[int, Value | float]] = []
    waiting = [(1, value)]
    while waiting:
        sign, one = waiting.pop()
        if one is not value and not _goes_on(one, value, recorder):
            (given if one.kind == "data" else learned).append((sign, one))
            continue
        if one.operation is None or one.operation.kwargs or len(one.operation.args) != 2:
            return
        for own, operand in zip(SUMS[one.name], one.operation.args, strict=True):
            if isinstance(operand, Value):
                waiting.append((sign * own, operand))
            elif isinstance(operand, int | float):
                given.append((sign * own, operand))
    residual = plain(value.tensor)
    if not residual.ndim or all(one.tensor.numel() < residual.numel() for _, one in learned):
        return  # broadcast against each other, which is seldom meant
    values, zeros = [one for _, one in given if isinstance(one, Value)], torch.zeros_like(residual)
    if not any(one.tensor.ndim for one in values):
        yield _pair("sum", value, value, zeros)
        return
    target = zeros
    for sign, part in given:
        addend = plain(part.tensor).detach() if isinstance(part, Value) else part
        target = target - addend if sign > 0 else target + addend
    if len(learned) > 1:
        yield Comparison("sum", value, value, zeros, residual + target, target, value, values)
        return
    (sign, source), varied = learned[0], learned[0][1]
    prediction = plain(source.tensor)
    target = (target if sign > 0 else -target).reshape(prediction.shape)
    # The prediction comes first, since a loss may take its difference twice, once for each side.
    yield Comparison("sum", value, varied, target, prediction, target, source, values)
    yield Comparison("sum", value, value, zeros, prediction, target, source, values)
    while varied.name in RESHAPES:
        varied = varied.operands[0]
        yield Comparison("sum", value, varied, target, prediction, target, source, values)


def _goes_on(inner: Value, outer: Value, recorder: Recorder) -> bool:
    """Whether a sum inside a sum is more of the same residual, and not a prediction with a skip connection."""
    if inner.name not in SUMS or inner.kind != "learned" or inner.tensor.grad_fn in recorder.outputs:
        return False
    assert inner.operation is not None and outer.operation is not None
    return recorder.differentiates or inner.operation.site[:2] == outer.operation.site[:2]


def _pairs(value: Value) -> Iterator[Comparison]:
    assert value.operation is not None
    is_product = value.name in _PRODUCTS
    first = next(operand for operand in value.operands if operand.kind != "data")
    prediction = plain(first.tensor)
    others = [operand for operand in value.operands[:3] if operand is not first]
    if not prediction.ndim or (is_product and first.kind == "weights") or value.name in ("cat", "stack", *RESHAPES):
        return
    for other in others[::-1] if value.name == "getitem" else others:
        target = plain(other.tensor).detach()
        if other.kind != "data":
            if other is others[0] and not is_product and target.shape == prediction.shape:
                yield Comparison("pair", value, first, target, prediction, plain(other.tensor), first, [other])
        elif value.name not in _SELECTIONS and target.numel() == prediction.numel():
            target = target.to(prediction.dtype)
            target = target.exp() if value.operation.kwargs.get("log_target") else target
            given = [other, *(one for one in others if one.kind != "data")]  # such as a Gaussian's variance
            for one in _sources(first):
                yield _pair("product" if is_product else "pair", value, one, target.reshape(one.tensor.shape), given)
        elif target.ndim == 0 and value.name.endswith("loss"):
            yield _pair("pair", value, first, target.to(prediction).expand(prediction.shape), [other])
        elif target.dtype == torch.int64 and prediction.ndim > 1 and (value.name != "getitem" or len(others) == 2):
            yield from _labels(value, first, other)


def _sources(value: Value) -> Iterator[Value]:
    """``value``, and those of its size from which it was made. A loss may take a logarithm before it meets a target."""
    found = [value]
    for one in found:
        yield one
        inner = [v for v in one.learned_operands if v not in found and v.tensor.numel() == value.tensor.numel()]
        found += inner[: _MOST_SOURCES - len(found)]


def _labels(value: Value, scores: Value, given: Value) -> Iterator[Comparison]:
    if value.name != "cross_entropy":  # which takes logits. The others take probabilities, or their logarithms.
        scores = next((one.operands[0] for one in _sources(scores) if one.name in ("softmax", "log_softmax")), scores)
    logits, labels = plain(scores.tensor), plain(given.tensor)
    for axis in dict.fromkeys((1, logits.ndim - 1)):
        shape = logits.shape[:axis] + logits.shape[axis + 1 :]
        if labels.shape in (shape, (*shape[:axis], 1, *shape[axis:])):
            target = labels.reshape(shape)
            yield Comparison("labels", value, scores, target, logits, target, scores, [given], axis)
