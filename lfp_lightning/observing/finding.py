"""Finding what may be the terms of a loss in a recorded step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.structures import plain
from lfp_lightning.observing import graph
from lfp_lightning.observing.declaring import Declaration
from lfp_lightning.observing.recording import LINKS, Node, Operation, Recorder
from lfp_lightning.observing.term import Term, term_from_shapes

Key = tuple[Any, int]  # a site, and which of the terms there


@dataclass(frozen=True, eq=False)
class Candidate:
    """A possible term, still in the shape that its operation saw.

    Attributes:
        witness: The tensor by which the loss's gradient shows whether this is a term, and which elements count.
        node: The graph node of the prediction.
        origin: What it was found in.
        bare: A difference with no square or absolute value above it.
    """

    term: Term
    witness: Tensor
    node: Node
    origin: Operation | Declaration
    bare: bool = False


def candidates(loss: Tensor | None, recorder: Recorder, declarations: list[Declaration]) -> dict[Key, Candidate]:
    """What the step declared, then what the operations nearest to ``loss`` compare, each under a lasting key."""
    declared = [_declared(declaration) for declaration in declarations]
    found = {} if loss is None else {c.origin: c for c in _nearest(loss.grad_fn, recorder)}
    nodes = {candidate.node for candidate in declared}
    keyed: dict[Key, Candidate] = {("declared", index): candidate for index, candidate in enumerate(declared)}
    counts: Counter = Counter()
    for candidate in sorted(found.values(), key=lambda candidate: getattr(candidate.origin, "order", 0)):
        sides = (candidate.node, candidate.witness.grad_fn)  # A declared residual is the difference itself.
        if all(nodes.isdisjoint(graph.through_transparent(side)) for side in sides):
            site = getattr(candidate.origin, "site", None)
            keyed[site, counts[site]] = candidate
            counts[site] += 1
    return keyed


def _nearest(root: Node, recorder: Recorder) -> Iterator[Candidate]:
    def ends_the_walk(node: Node) -> bool:
        return node in recorder.layers or getattr(recorder.operations.get(node), "kind", None) in ("loss", "size")

    for node in graph.ancestors([root], ends_the_walk):
        operation = recorder.operations.get(node)
        if operation is not None and (candidate := _candidate(operation, recorder)) is not None:
            yield replace(candidate, bare=operation.kind == "difference")


def _candidate(operation: Operation, recorder: Recorder) -> Candidate | None:
    learned = [graph.is_learned(operand) for operand in operation.operands]
    if not any(learned):
        return None
    prediction = operation.operands[learned.index(True)]
    if operation.kind == "difference":
        if all(learned) or graph.is_weights_alone(prediction):
            return None
        target = operation.sign * operation.operands[learned.index(False)].reshape(prediction.shape)
        return Candidate(_term(prediction, target), operation.result, prediction.grad_fn, operation)
    if operation.function in LINKS:
        return _classification(operation) if learned[0] else None
    if operation.kind == "loss":
        other = operation.operands[1 - learned.index(True)]
        if other.shape != prediction.shape and other.numel() != 1:
            return None  # broadcast against each other, which is seldom meant
        if all(learned):
            return Candidate(_term(prediction - other, None), prediction, prediction.grad_fn, operation)
        if other.any():
            return Candidate(_term(prediction, other), prediction, prediction.grad_fn, operation)
    return _against_zero(operation, prediction, recorder)


def _against_zero(operation: Operation, residual: Tensor, recorder: Recorder) -> Candidate | None:
    """A measure of size, which compares the two sides of a difference if there is one just below it."""
    if graph.is_weights_alone(residual):
        return None
    for node in graph.through_transparent(residual.grad_fn):
        if node in recorder.outputs:
            break
        if (below := recorder.operations.get(node)) is not None:
            found = _candidate(below, recorder)
            if found is not None or not all(map(graph.is_learned, below.operands)):
                return found
    return Candidate(_term(residual, None), residual, residual.grad_fn, operation) if residual.ndim else None


def _term(prediction: Tensor, target: Tensor | None) -> Term:
    prediction = plain(prediction)
    target = torch.zeros_like(prediction) if target is None else plain(target).detach().expand_as(prediction)
    return term_from_shapes("", prediction, target, "identity")


def _classification(operation: Operation) -> Candidate | None:
    witness, target = operation.operands
    prediction, target, link = plain(witness), plain(target).detach(), LINKS[operation.function]
    if link == "softmax" and prediction.ndim < 2:
        return None
    mask = None
    if operation.function is F.kl_div and target.min() < 0:
        target = target.exp()
    if target.ndim < prediction.ndim:
        mask = (target >= 0) & (target < prediction.shape[1])
        target = target.long().where(mask, 0)
    axis = prediction.ndim - 1 if operation.function is F.kl_div else min(1, prediction.ndim - 1)
    return Candidate(Term("", prediction, target, mask, None, link, axis), witness, witness.grad_fn, operation)


def _declared(declaration: Declaration) -> Candidate:
    prediction, target = plain(declaration.prediction), declaration.target
    if not isinstance(target, Tensor) or target.ndim == 0:
        target = torch.zeros_like(prediction) + (0 if target is None else target)
    try:
        term = term_from_shapes(declaration.name or "", prediction, plain(target).detach(), declaration.link)
        if declaration.mask is not None:
            mask = plain(declaration.mask).bool()
            term = replace(term, mask=mask.reshape(*mask.shape, *[1] * (term.target.ndim - mask.ndim)))
            term = replace(term, mask=term.mask.expand_as(term.target))  # type: ignore[union-attr]
    except (UsageError, RuntimeError) as error:
        raise UsageError(
            f"observe() cannot compare a prediction of shape {tuple(prediction.shape)} with a target of shape "
            f"{tuple(target.shape)}. Give values in the same shape, or class labels, and a mask like the target."
        ) from error
    inputs = None if declaration.inputs is None else plain(declaration.inputs).detach()
    return Candidate(replace(term, inputs=inputs), declaration.prediction, declaration.prediction.grad_fn, declaration)
