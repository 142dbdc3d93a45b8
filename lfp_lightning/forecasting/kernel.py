"""The preconditioned tangent kernel A = Sᵀ J P Jᵀ S, by its products alone.

J is the Jacobian of the predictions, P the optimizer's diagonal, and S Sᵀ the loss's curvature. Jᵀu is one backward
pass and Jv the backward pass of that, so no forward-mode rule, copy of the model or matrix is needed.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting.gauss_newton import WhitenedTerm
from lfp_lightning.forecasting.update_rule import UpdateRule

_SKETCH_SIZE = 256


class PreconditionedKernel:
    """Acts on the whitened residuals of all ``terms`` as one float64 vector (n,) on the CPU.

    Attributes:
        residual: The present whitened residual, (n,).
        rules: The rule of each parameter that the terms depend on.
        precision: The relative rounding error of a product.
    """

    def __init__(self, terms: Sequence[WhitenedTerm], rule: UpdateRule) -> None:
        self._terms, self._predictions = terms, [term.prediction for term in terms]
        self._cotangents = [torch.zeros_like(prediction, requires_grad=True) for prediction in self._predictions]
        parameters = [one.parameter for one in rule.parameters]
        with torch.enable_grad():
            pulled = torch.autograd.grad(
                self._predictions, parameters, self._cotangents, create_graph=True, allow_unused=True
            )
            used = [(one, part) for one, part in zip(rule.parameters, pulled, strict=True) if part is not None]
            if not all(part.requires_grad for _, part in used):
                raise NotApplicableError("a layer's backward pass cannot itself be differentiated")
        if not used:
            raise NotApplicableError("the optimizer holds none of the weights that the loss depends on")
        self.rules, self._pulled = [one for one, _ in used], [part for _, part in used]
        self.residual = _joined(term.whitened for term in terms)
        self.precision = max(torch.finfo(prediction.dtype).eps for prediction in self._predictions)

    def __call__(self, vector: Tensor) -> Tensor:
        """A · ``vector``."""
        return self.push_forward(self._preconditioned(self._pull_back(vector)))

    def _pull_back(self, vector: Tensor) -> Sequence[Tensor]:
        return self._transposed([term.colour(part) for term, part in self._parts(vector)])

    def _transposed(self, cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        cotangents = [part.to(like.dtype) for part, like in zip(cotangents, self._predictions, strict=True)]
        parameters = [one.parameter for one in self.rules]
        return torch.autograd.grad(self._predictions, parameters, cotangents, retain_graph=True)

    def _preconditioned(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        return [one.scale * gradient for one, gradient in zip(self.rules, gradients, strict=True)]

    def _jacobian_times(self, change: Sequence[Tensor]) -> Sequence[Tensor]:
        change = [part.detach().to(like.dtype) for part, like in zip(change, self._pulled, strict=True)]
        return torch.autograd.grad(self._pulled, self._cotangents, change, retain_graph=True, materialize_grads=True)

    def penalty_gradient(self, loss: Tensor) -> list[Tensor] | None:
        """The part of the gradient of ``loss`` that does not come through the terms, or None if it is only rounding."""
        whole = torch.autograd.grad(loss, [one.parameter for one in self.rules], retain_graph=True)
        rest = [full.to_dense() - part for full, part in zip(whole, self._pull_back(self.residual), strict=True)]
        rest_size, size = (sum(float(part.to_dense().norm()) ** 2 for part in parts) for parts in (rest, whole))
        return rest if rest_size > self.precision * size else None

    def push_forward(self, change: Sequence[Tensor]) -> Tensor:
        """Sᵀ J Δθ, (n,), for a ``change`` of each parameter of ``rules``."""
        pushed = self._jacobian_times(change)
        return _joined(term.whiten(part) for term, part in zip(self._terms, pushed, strict=True))

    def residual_changes(self, whitened_change: Tensor) -> list[Tensor]:
        """How each term's residual changes, in its own shape, when the whitened residual changes by this, (n,)."""
        return [term.residual_change(part) for term, part in self._parts(whitened_change)]

    def sketch(self) -> Tensor:
        """A few entries of J P Jᵀ z and of S z for a fixed z, (2, k), by which two steps can be compared."""
        size = len(self.residual)
        fixed = list(self._parts(torch.randn(size, generator=torch.Generator().manual_seed(0), dtype=torch.float32)))
        kernel = self._jacobian_times(self._preconditioned(self._transposed([part for _, part in fixed])))
        entries = torch.linspace(0, size - 1, min(size, _SKETCH_SIZE), dtype=torch.float64).long()
        return torch.stack([_joined(kernel), _joined(term.colour(part) for term, part in fixed)])[:, entries]

    def _parts(self, vector: Tensor) -> Iterable[tuple[WhitenedTerm, Tensor]]:
        parts = vector.split([term.whitened.numel() for term in self._terms])
        for term, part in zip(self._terms, parts, strict=True):
            yield term, part.to(term.whitened.dtype).to(term.whitened.device).view(term.whitened.shape)


def _joined(parts: Iterable[Tensor]) -> Tensor:
    # To the CPU first: a device may have no float64.
    return torch.cat([part.flatten() for part in parts]).cpu().double()
