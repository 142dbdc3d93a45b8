"""Putting a model's outputs and its targets on one scale: class probabilities for a classifier, else as they are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Link = Literal["identity", "sigmoid", "softmax"]

# Outputs are compared in float64: 1 GB at this many values.
_MOST_VALUES = 1 << 27


@dataclass(frozen=True)
class Readout:
    """How to read one model's outputs.

    Attributes:
        task: ``"regression"`` or ``"classification"``.
        link: What turns outputs into probabilities.
        class_axis: The axis of the classes, for a softmax or for outputs that are probabilities already.
        target: The targets on that scale, one-hot for class labels, in float64 on the CPU. None without labels.
    """

    task: str
    link: Link
    class_axis: int
    target: Tensor | None

    def values(self, output: Tensor) -> Tensor:
        """``output`` on the target's scale, (n, outputs), in float64 on the CPU."""
        values = output.detach().cpu().double()
        if self.link != "identity":
            values = values.sigmoid() if self.link == "sigmoid" else values.softmax(self.class_axis)
        if not values.isfinite().all():
            raise FloatingPointError("the outputs hold NaN or infinity")
        return values.reshape(len(values), -1)


def infer_readout(output: Tensor, y: Tensor | None, link_of_loss: Callable[[], Link | None] = lambda: None) -> Readout:
    """Tell classification from regression by the shapes and values of ``output`` and ``y``.

    Targets in [0, 1] that are shaped like the output could be either. Only then is ``link_of_loss`` asked which link
    the training loss applies; it gives None where it cannot tell.

    >>> infer_readout(torch.zeros(2, 3), torch.tensor([2, 0])).target.tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    if output.numel() > _MOST_VALUES:
        raise ValueError(
            f"The probe's outputs, of shape {tuple(output.shape)}, would need {output.numel() * 8e-9:.1f} GB for each "
            "copy, and the limit is 1 GB. Lower probe_size, or pass forward= and unpack= that select some outputs."
        )
    if output.is_complex() or (y is not None and y.is_complex()):
        raise ValueError("Outputs and targets must be real. Apply torch.view_as_real in forward= and unpack=.")
    if y is None:
        return Readout("regression", "identity", -1, None)
    output, y = output.detach().cpu().double(), y.detach().cpu()
    if y.numel() != output.numel():
        return _from_class_labels(output, y)
    target = y.double().reshape(output.shape)
    link: Link = "identity"
    if target.min() >= 0 and target.max() <= 1:
        link = link_of_loss() or ("identity" if y.is_floating_point() else "sigmoid")
    if link == "identity":
        return Readout("regression", link, -1, target)
    return Readout("classification", "identity" if _are_probabilities(output, link, 1) else link, 1, target)


def _are_probabilities(output: Tensor, link: Link, class_axis: int) -> bool:
    return link == "softmax" and bool(output.min() >= 0 and (output.sum(class_axis) - 1).abs().max() < 0.01)


def _from_class_labels(output: Tensor, y: Tensor) -> Readout:
    shape = [size for size in y.shape[1:] if size != 1]
    # Classes come second in torch's losses, and last in sequence models, which settles a tie.
    axes = [
        axis
        for axis in (output.ndim - 1, 1)
        if axis >= 1 and [size for i, size in enumerate(output.shape) if i not in (0, axis) and size != 1] == shape
    ]
    if output.ndim < 2 or not axes or (y != y.long()).any() or y.max() >= output.shape[axes[0]]:
        raise ValueError(
            f"Cannot compare outputs of shape {tuple(output.shape)} with targets of shape {tuple(y.shape)}: those are "
            "neither values for each output nor class labels. Pass forward= to give what the loss sees, or unpack=."
        )
    axis = 1 if output.ndim > 3 and 1 in axes else axes[0]
    if y.min() < 0:
        raise ValueError(
            f"The class labels include {int(y.min())}, which marks rows to ignore. Pass a probe= without such rows."
        )
    index = y.long().reshape([1 if i == axis else size for i, size in enumerate(output.shape)])
    link: Link = "identity" if _are_probabilities(output, "softmax", axis) else "softmax"
    return Readout("classification", link, axis, torch.zeros_like(output).scatter_(axis, index, 1.0))
