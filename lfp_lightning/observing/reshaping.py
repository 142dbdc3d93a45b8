"""Giving a term back the shape that it had before the loss flattened it."""

from dataclasses import replace

import torch
from torch import Tensor

from lfp_lightning.core.structures import plain
from lfp_lightning.observing.recording import Recorder
from lfp_lightning.observing.tape import RESHAPES, Value
from lfp_lightning.observing.term import Term


def restored(term: Term, value: Value, recorder: Recorder) -> Term:
    """The term in the shape that its prediction, which is ``value``, had before the loss flattened it or chose rows."""
    best = term
    while value.tensor.grad_fn not in recorder.outputs:
        if (index := _rows_chosen(value)) is None and value.name not in RESHAPES:
            break
        is_own = index is None or term.prediction.data_ptr() == value.tensor.data_ptr()
        value = value.operands[0]
        if not is_own or (earlier := _before(term, plain(value.tensor), index)) is None:
            break
        term = earlier
        if index is not None or _axes(term.prediction) > _axes(best.prediction):
            best = term
    return best


def _rows_chosen(value: Value) -> Tensor | None:
    """The index by which ``value`` was taken, unless it takes a row twice, which must then count twice."""
    if value.operation is None or value.name != "getitem" or not isinstance(chosen := value.operation.args[1], Value):
        return None
    index = plain(chosen.tensor)
    return index if index.dtype == torch.bool or 1 < len(index.unique()) == index.numel() else None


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
    if axis is not None:  # Answers of yes or no lie along the channels, whatever the loss did with those.
        axis = source.ndim - 1 if term.link == "softmax" else min(1, source.ndim - 1)
    return replace(term, prediction=values, target=target, mask=mask, class_axis=axis)
