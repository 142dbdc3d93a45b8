"""One term of a loss: a prediction, its target, and which elements count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.observing.declaring import Link

MOST_CLASSES = 1024
_NO_CLASS = -10_000  # the logit of a class that a batch lacks, as a smaller batch of contrasted pairs does
# Values are compared in float64: 1 GB at this many.
_MOST_VALUES = 1 << 27


@dataclass(frozen=True)
class Term:
    """What one part of a loss compares.

    Attributes:
        name: The one that ``observe`` was given, or ``"loss"`` for an only term. Otherwise the one under which the step
            logs or returns it, that of its loss module, or ``"term 1"`` and so on.
        prediction: (n, ...), in the shape that it had before the loss flattened it.
        target: The same shape, with zeros for a residual; or class labels, which lack the axis of the classes.
        mask: Shaped like ``target``, and True where an element counts. None if all do.
        inputs: The point that each row belongs to, (n, ...). None where a row has no input of its own, as for a graph.
        link: What turns the prediction into the target's scale.
        class_axis: The axis of the classes, or None for a regression.
    """

    name: str
    prediction: Tensor
    target: Tensor
    mask: Tensor | None = None
    inputs: Tensor | None = None
    link: Link = "identity"
    class_axis: int | None = None

    @property
    def task(self) -> str:
        """The kind of problem: ``"regression"`` or ``"classification"``."""
        return "regression" if self.class_axis is None else "classification"

    @property
    def has_labels(self) -> bool:
        """Whether the target holds class numbers."""
        return self.target.ndim < self.prediction.ndim

    @property
    def is_residual(self) -> bool:
        """Whether the target is zero throughout, as it is for a PINN's equation."""
        return self.class_axis is None and not self.target.any()

    def map(self, function: Callable[[Tensor], Tensor]) -> "Term":
        """The term with ``function`` applied to each of its tensors."""
        tensors = {name: getattr(self, name) for name in ("prediction", "target", "mask", "inputs")}
        mapped: dict[str, Any] = {name: function(value) for name, value in tensors.items() if value is not None}
        return replace(self, **mapped)

    def values(self) -> tuple[Tensor, Tensor]:
        """The prediction and the target on one scale and in one shape, in float64 on the CPU.

        A classifier gives probabilities and one-hot labels. An element that does not count is given, in both, the mean
        of the targets that do count there, so that it adds neither error nor signal.
        """
        if self.prediction.numel() > _MOST_VALUES:
            raise NotApplicableError(
                f"The probe's outputs, of shape {tuple(self.prediction.shape)}, would need over 1 GB. Lower probe_size."
            )
        values, target = self.prediction.detach().cpu().double(), self.target.detach().cpu()
        mask, axis = None if self.mask is None else self.mask.cpu(), self.class_axis or 0
        if self.link != "identity":
            values = values.sigmoid() if self.link == "sigmoid" else values.softmax(axis)
        if self.has_labels:
            target = torch.zeros_like(values).scatter_(axis, target.unsqueeze(axis), 1.0)
            mask = None if mask is None else mask.unsqueeze(axis)
        target = target.double()
        if mask is not None:
            mean = target.where(mask, 0.0).sum(0) / mask.sum(0).clamp(min=1)
            values, target = values.where(mask, mean), target.where(mask, mean)
        if not values.isfinite().all():
            raise FloatingPointError("the outputs hold NaN or infinity")
        return values, target

    def with_classes(self, kept: Tensor | None, prediction: Tensor | None = None) -> "Term":
        """The term over the sorted classes ``kept`` and one more for all others. Its ``prediction`` may be given."""
        if kept is None or self.class_axis is None:
            return self
        kept, axis = kept.to(self.target.device), self.class_axis
        if prediction is None:
            logits = self.prediction.log() if self.link == "identity" else self.prediction
            others = logits.index_fill(axis, kept, -torch.inf).logsumexp(axis, keepdim=True)
            prediction = torch.cat([logits.index_select(axis, kept), others], axis)
        places = torch.searchsorted(kept, self.target.contiguous()).clamp(max=len(kept) - 1)
        labels = places.where(kept[places] == self.target, len(kept))
        return replace(self, prediction=prediction, target=labels, link="softmax")


def commonest_classes(labels: Tensor) -> Tensor:
    """The classes to keep of a head that has more than ``MOST_CLASSES``."""
    classes, counts = labels.cpu().unique(return_counts=True)
    return classes[counts.argsort(descending=True, stable=True)[: MOST_CLASSES - 1]].sort().values


def has_many_classes(term: Term) -> bool:
    return term.has_labels and term.prediction.shape[term.class_axis or 0] > MOST_CLASSES


def join(terms: Sequence[Term]) -> Term:
    """The rows of one term in several batches, without those that do not count. Shorter rows are padded, and masked."""
    first = terms[0]
    masks = [torch.ones_like(term.target, dtype=torch.bool) if term.mask is None else term.mask for term in terms]
    inputs = [term.inputs for term in terms if term.inputs is not None]
    mask = _padded(masks)
    joined = replace(
        first,
        prediction=_padded([term.prediction for term in terms], _NO_CLASS if first.link == "softmax" else 0),
        target=_padded([term.target for term in terms]),
        mask=mask,
        inputs=_padded(inputs) if len(inputs) == len(terms) else None,
    )
    if not (counting := mask.reshape(len(mask), -1).any(1)).all():
        joined = joined.map(lambda tensor: tensor[counting])
    return replace(joined, mask=None) if mask[counting].all() else joined


def _padded(parts: Sequence[Tensor], value: int = 0) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    margins = [[n for a, b in zip(p.shape[:0:-1], shape[::-1], strict=True) for n in (0, b - a)] for p in parts]
    return torch.cat(
        [F.pad(part, margin, value=value) if any(margin) else part for part, margin in zip(parts, margins, strict=True)]
    )


def term_from_shapes(name: str, output: Tensor, y: Tensor, link: Link | None) -> Term:
    """The term for an output and a target that the user has paired. ``link`` is None where nothing says which it is.

    Raises:
        UsageError: If the targets are neither values for each output nor class labels.

    >>> term_from_shapes("loss", torch.zeros(2, 3), torch.tensor([2, 0]), None).values()[1].tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    y = y.to(output.device)
    if output.is_complex():
        output, y = torch.view_as_real(output), torch.view_as_real(y.to(output.dtype))
    if y.numel() == output.numel():
        link = link or "identity"
        term = Term(name, output, y.reshape(output.shape), link=link)
        return term if link == "identity" else _classifying(term, min(1, output.ndim - 1))
    shape = [size for size in y.shape[1:] if size != 1]
    # Classes come second in torch's losses, and last in sequence models, which settles a tie.
    axes = [
        axis
        for axis in (output.ndim - 1, 1)
        if axis >= 1 and [size for i, size in enumerate(output.shape) if i not in (0, axis) and size != 1] == shape
    ]
    if output.ndim < 2 or not axes or (y != y.long()).any() or y.max() >= output.shape[axes[0]]:
        raise UsageError(
            f"Cannot compare outputs of shape {tuple(output.shape)} with targets of shape {tuple(y.shape)}: those are "
            "neither values for each output nor class labels. Pass forward= to give what the loss sees, or unpack=."
        )
    axis = 1 if output.ndim > 3 and 1 in axes else axes[0]
    labels = y.long().reshape(output.shape[:axis] + output.shape[axis + 1 :])
    mask = labels >= 0 if labels.min() < 0 else None
    return _classifying(Term(name, output, labels.clamp(min=0), mask, link="softmax"), axis)


def _classifying(term: Term, axis: int) -> Term:
    output = term.prediction
    sums_to_one = term.link == "softmax" and output.min() >= 0 and (output.sum(axis) - 1).abs().max() < 0.01
    return replace(term, class_axis=axis, link="identity" if sums_to_one else term.link)
