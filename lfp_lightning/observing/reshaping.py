"""Giving a term back the shape that it had before the loss flattened it."""

from dataclasses import replace

import torch
from torch import Tensor

from lfp_lightning.core.structures import plain
from lfp_lightning.observing.checking import Verdict
from lfp_lightning.observing.finding import Candidate
from lfp_lightning.observing.recording import Operation, Recorder
from lfp_lightning.observing.term import Term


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
