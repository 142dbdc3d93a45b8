"""A loss as a sum of parts, and the share that each has in it."""

from collections.abc import Sequence

import torch

from lfp_lightning.observing.tape import RESHAPES, SUMS, Tail, Value, below, on_host, rerun

_JOINS = {*SUMS, "stack", "cat", "setitem"}
_LINEAR = {*_JOINS, *RESHAPES, "sum", "mean", "mul", "rmul", "div", "truediv", "neg", "getitem"}


def parts_of(tail: Tail) -> list[Value]:
    """The summands of the loss. Those that are summed element by element stay together if they share an operand.

    So a likelihood with its normalising term is one part, and a VAE's reconstruction and divergence are two.
    """
    parts, waiting, seen = [], [tail.loss], set()
    while waiting:
        if (top := waiting.pop()) in seen:
            continue
        seen.add(top)
        value = top
        while value.name in _LINEAR and len(inner := _summands(value)) == 1:
            value = inner[0]
        if value.name in _JOINS and len(inner := _summands(value)) > 1 and _are_apart(inner):
            waiting += reversed(inner)
        else:
            parts.append(top)
    return parts


def unweighted(part: Value) -> Value:
    """The part before it was multiplied by its weight."""
    while part.name in ("mul", "rmul") and len(inner := part.learned_operands) == 1:
        if any(operand.tensor.ndim for operand in part.operands if operand is not inner[0]):
            break
        part = inner[0]
    return part


def _summands(value: Value) -> list[Value]:
    if value.name in _JOINS:
        return [operand for operand in dict.fromkeys(value.operands) if operand.kind != "data"]
    factors = [operand for operand in value.operands if operand.kind == "learned"]
    return [] if "div" in value.name and factors != value.operands[:1] else factors


def _are_apart(summands: Sequence[Value]) -> bool:
    if all(summand.tensor.ndim == 0 for summand in summands):
        return True
    learned = [value for summand in summands for value in below([summand]) if value.kind == "learned"]
    return len(learned) == len(set(learned))


def shares_of(tail: Tail, parts: Sequence[Value]) -> list[float]:
    """The size of each part, with its weight, over that of them all."""
    if len(parts) == 1:
        return [1.0]
    with torch.enable_grad():
        given = {part: on_host(part).requires_grad_() for part in parts}
        loss = rerun(tail.above(parts), given)[tail.loss]
        weights = torch.autograd.grad(loss.sum(), list(given.values()), materialize_grads=True)
    sizes = [abs(float((weight * on_host(part)).nansum())) for weight, part in zip(weights, parts, strict=True)]
    return [size / sum(sizes) if sum(sizes) else 1 / len(sizes) for size in sizes]
