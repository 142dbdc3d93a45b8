"""Finding the terms of a loss in a recorded step, and checking them against the loss's own gradient."""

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
from lfp_lightning.observing.declaring import Declaration, Link
from lfp_lightning.observing.recording import LINKS, Node, Operation, Recorder
from lfp_lightning.observing.term import Term, term_from_shapes

Key = tuple[Any, int]  # a site, and which of the terms there

# The share of gradient × residual that may have the wrong sign, which leaves room for rounding alone.
_DISAGREEMENT = 1e-3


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


@dataclass(frozen=True)
class Verdict:
    """What the gradient showed of a term in one batch. It is kept for later readings, which take no gradient."""

    mask: Tensor | None
    link: Link
    class_axis: int | None


def check(loss: Tensor | None, found: dict[Key, Candidate]) -> dict[Key, Verdict]:
    """The candidates that are terms: the loss must pull each element towards its target, or not depend on it."""
    wanted = {key: c.witness for key, c in found.items() if c.witness.requires_grad}
    gradients = {}
    if wanted and loss is not None and loss.requires_grad:
        parts = torch.autograd.grad(
            loss, [*wanted.values()], torch.ones_like(loss), allow_unused=True, retain_graph=True
        )
        gradients = dict(zip(wanted, parts, strict=True))
    verdicts = {key: _verdict(candidate, gradients.get(key)) for key, candidate in found.items()}
    passed = {key: verdict for key, verdict in verdicts.items() if verdict is not None}
    # A bare difference of one sign may be a constant that was added to the loss.
    doubtful = [key for key in passed if found[key].bare and len(found[key].witness.sign().unique()) == 1]
    return passed if len(doubtful) == len(passed) else {key: passed[key] for key in passed if key not in doubtful}


@torch.no_grad()
def _verdict(candidate: Candidate, gradient: Tensor | None) -> Verdict | None:
    term, declared = candidate.term, isinstance(candidate.origin, Declaration)
    if gradient is None or not gradient.any():
        return Verdict(term.mask, term.link, term.class_axis) if declared or gradient is not None else None
    gradient = plain(gradient)
    gradient = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).reshape(term.prediction.shape)
    if term.has_labels:
        return _label_verdict(term, gradient, declared)
    if getattr(candidate.origin, "kind", None) == "difference":
        result = plain(candidate.witness)
        residuals = {term.link: (torch.view_as_real(result) if result.is_complex() else result).view_as(gradient)}
    else:
        residuals = {link: _residual(term, link) for link in _links(candidate, gradient)}
    for link, residual in residuals.items():
        work = (gradient * residual).nan_to_num(0.0)
        if -work.clamp(max=0).sum() <= _DISAGREEMENT * work.abs().sum() or getattr(
            candidate.origin, "function", None
        ) in (F.kl_div,):
            counts = (
                (gradient.nan_to_num(0.0) != 0) | (residual.abs() <= _rounding(term, link))
            ) & term.target.isfinite()
            if link == "softmax":
                counts = counts.any(term.class_axis or -1, keepdim=True).expand_as(counts)
            axis = term.class_axis if link == term.link else term.prediction.ndim - 1
            return Verdict(counts if term.mask is None else term.mask, link, axis)
    # A declared target need not be what the loss compares: it may be a PINN's exact solution.
    return Verdict(term.mask, term.link, term.class_axis) if declared else None


def _rounding(term: Term, link: Link) -> float:
    """A residual so small that its gradient may be exactly zero although the element counts."""
    return 0.0 if link == "identity" else torch.finfo(term.prediction.dtype).eps


def _links(candidate: Candidate, gradient: Tensor) -> list[Link]:
    term = candidate.term
    if not isinstance(candidate.origin, Declaration) or candidate.origin.link is not None:
        return [term.link]
    if term.target.min() < 0 or term.target.max() > 1:
        return ["identity"]
    sums_to_zero = gradient.ndim > 1 and gradient.sum(-1).abs().max() <= 1e-3 * gradient.abs().max()
    return ["identity", "softmax" if sums_to_zero else "sigmoid"]


def _residual(term: Term, link: Link) -> Tensor:
    if link == "softmax":
        return term.prediction.softmax(term.class_axis or -1) - term.target
    return (term.prediction.sigmoid() if link == "sigmoid" else term.prediction) - term.target.to(term.prediction)


def _label_verdict(term: Term, gradient: Tensor, declared: bool) -> Verdict | None:
    """No one-hot target is built: a language model's would take gigabytes."""
    axis = term.class_axis or 0
    at_label = term.target.unsqueeze(axis)
    pull = gradient.gather(axis, at_label).squeeze(axis)
    if pull.sum() > 0 and not declared:
        return None  # the loss pushes the label's probability down, as an adversary's does
    own = term.prediction.gather(axis, at_label).squeeze(axis)
    doubt = 1 - own if term.link == "identity" else term.prediction.logsumexp(axis) - own
    counts = (pull != 0) | (doubt <= _rounding(term, "softmax"))
    return Verdict(counts if term.mask is None else counts & term.mask, term.link, term.class_axis)


def restored(candidate: Candidate, verdict: Verdict, recorder: Recorder) -> Term:
    """The term with the verdict's mask and link, in the shape that the prediction had before the loss flattened it."""
    term = replace(candidate.term, link=verdict.link, class_axis=verdict.class_axis)
    if verdict.mask is not None and verdict.mask.shape == term.target.shape:
        term = replace(term, mask=verdict.mask.to(term.target.device))
    best, node = term, candidate.node
    while isinstance(candidate.origin, Operation) and node in recorder.reshapes and node not in recorder.outputs:
        source, index = recorder.reshapes[node]
        node = source.grad_fn
        if (earlier := _before(term, plain(source), index)) is None:
            break
        term = earlier
        if index is not None or _axes(term.prediction) > _axes(best.prediction):
            best = term
    return best


def _axes(tensor: Tensor) -> int:
    return 1 + sum(size > 1 for size in tensor.shape[1:])


def _before(term: Term, source: Tensor, index: Tensor | None) -> Term | None:
    """The term on the source of a reshape or of a choice of rows, or None if that mixes up the classes."""
    axis, prediction = term.class_axis, term.prediction
    if source.shape == prediction.shape and index is None:
        return term
    keeps_classes = axis == prediction.ndim - 1 and source.shape[-1:] == prediction.shape[-1:]
    if (term.link == "softmax" or term.has_labels) and not keeps_classes:
        return None
    if source.is_complex() or (index is None and source.numel() != prediction.numel()):
        return None
    shape = source.shape[:-1] if term.has_labels else source.shape
    mask = torch.ones_like(term.target, dtype=torch.bool) if term.mask is None else term.mask
    if index is None:
        target, mask = term.target.reshape(shape), mask.reshape(shape)
    else:
        target, mask = (part.new_zeros(shape).index_put_((index,), part) for part in (term.target, mask))
    # A difference of two learned tensors has no source of its own, and is only reshaped.
    values = source if index is not None else prediction.reshape(source.shape)
    return replace(
        term, prediction=values, target=target, mask=mask, class_axis=axis if axis is None else source.ndim - 1
    )
