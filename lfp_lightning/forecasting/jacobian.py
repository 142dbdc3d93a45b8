"""The Jacobian J of some predictions with respect to the weights, by its products alone.

Jᵀu is one backward pass and Jv the backward pass of that, so no forward-mode rule, copy of the model or matrix is
needed.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import NODE_OUTPUTS
from lfp_lightning.observing.observation import Step

_FREE = ("ViewBackward", "UnsafeView", "TBackward", "Transpose", "Permute", "Expand")


def flat(parts: Iterable[Tensor]) -> Tensor:
    """Tensors as one real vector of at least single precision, on the first one's device."""
    # The backward pass of `view_as_real` fails on a slice that begins at an odd position.
    pieces = [(torch.stack([p.real, p.imag], -1) if p.is_complex() else p.to_dense()).flatten() for p in parts]
    vector = torch.cat([piece.to(pieces[0].device) for piece in pieces])
    return vector.to(torch.promote_types(vector.dtype, torch.float32))


def gradient_of(outputs: Sequence[Tensor], weights: Sequence[Tensor], pulls: Sequence[Tensor] | None = None) -> Tensor:
    """Jᵀ ``pulls``, or the gradient of a loss, as a :func:`flat` vector on the CPU. The graph is kept."""
    return flat(torch.autograd.grad(outputs, weights, pulls, retain_graph=True, materialize_grads=True)).cpu()


class Jacobian:
    """The Jacobian of ``predictions`` with respect to ``weights``.

    The predictions keep their graph. A change of the weights is a :func:`flat` vector.
    """

    def __init__(self, predictions: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        self._predictions, self._weights = predictions, weights
        self._pulls = [torch.zeros_like(prediction, requires_grad=True) for prediction in predictions]
        if not all(prediction.requires_grad for prediction in predictions):
            raise NotApplicableError("the step's prediction has no gradient")
        with torch.enable_grad():
            pulled = torch.autograd.grad(predictions, weights, self._pulls, create_graph=True, allow_unused=True)
            if not (used := [part for part in pulled if part is not None]):
                raise NotApplicableError("the optimizer holds none of the weights that the loss depends on")
            if not all(part.requires_grad for part in used):
                raise NotApplicableError("a layer's backward pass cannot itself be differentiated")
            pairs = zip(weights, pulled, strict=True)
            self._pulled = flat(torch.zeros_like(weight) if part is None else part for weight, part in pairs)

    def times(self, change: Tensor) -> Sequence[Tensor]:
        """J · ``change``, in the shape of each prediction."""
        change = change.to(self._pulled.dtype).to(self._pulled.device)
        return torch.autograd.grad(self._pulled, self._pulls, change, retain_graph=True, materialize_grads=True)

    def transposed_times(self, pulls: Sequence[Tensor]) -> Tensor:
        """Jᵀ · ``pulls``, on the CPU."""
        pulls = [pull.to(like.dtype) for pull, like in zip(pulls, self._predictions, strict=True)]
        return gradient_of(self._predictions, self._weights, pulls)


def in_groups(steps: Iterable[Step], most_values: int) -> Iterator[tuple[list[Step], bool]]:
    """Batches whose graphs hold about that many values together, and whether they are all that there are.

    One pass through many graphs is much quicker than a pass through each.
    """
    group: list[Step] = []
    values, is_first = 0, True
    for step in steps:
        if step.loss is None or not step.terms:
            raise NotApplicableError("the step gave no loss whose terms are known")
        size = _graph_size(step.loss)
        if group and values + size > most_values:
            yield group, False
            group, values, is_first = [], 0, False
        group.append(step)
        values += size
    yield group, is_first


def _graph_size(loss: Tensor) -> int:
    """How many values the operations behind ``loss`` gave, which bounds what its graph holds."""
    pending, seen, size = [loss.grad_fn], set(), 0
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if not node.name().startswith(_FREE):
                size += sum(math.prod(output.shape) for output in NODE_OUTPUTS.of(node))
    return size
