"""A term of the loss as a sum of squares: the Gauss-Newton model, in which every loss is treated alike."""

import torch
from torch import Tensor

_LEAST_PROBABILITY = 1e-4  # A surer wrong answer would have an unbounded whitened residual.
_LEAST_RESIDUAL = 0.3  # of the median, below which an absolute error is rounded off


class WhitenedTerm:
    """With the loss's curvature in the prediction written H = S Sᵀ, the vector u for which its gradient is S u.

    The weights come from the loss's own gradient g, as w = g / residual. That is exact for any weighted squared error
    or cross-entropy, and for other losses it is the weight of iteratively reweighted least squares.

    Args:
        prediction: Attached to the autograd graph of the weights. Logits, unless the link is the identity.
        residual: link(prediction) − target, in the prediction's shape, and zero where an element does not count.
        gradient: The loss's gradient with respect to the prediction.
        link: ``"identity"``, ``"sigmoid"`` or ``"softmax"``.
        class_axis: The axis of a softmax.
    """

    def __init__(
        self, prediction: Tensor, residual: Tensor, gradient: Tensor, link: str = "identity", class_axis: int = -1
    ) -> None:
        self.prediction, self._axis = prediction, class_axis
        dtype = torch.promote_types(prediction.dtype, torch.float32)
        logits, residual, gradient = (part.detach().to(dtype) for part in (prediction, residual, gradient))
        self._probabilities: Tensor | None = None
        if link == "softmax":
            weights = _ratio(*((residual * part).sum(class_axis, keepdim=True) for part in (gradient, residual)))
            floored = logits.softmax(class_axis).clamp_min(_LEAST_PROBABILITY)
            variance = self._probabilities = floored / floored.sum(class_axis, keepdim=True)
        elif link == "sigmoid":
            weights = _ratio(gradient, residual)
            variance = (logits.sigmoid() * (-logits).sigmoid()).clamp_min(_LEAST_PROBABILITY)
        else:
            weights, variance = _rounded_off(_ratio(gradient, residual), residual), torch.ones_like(residual)
        self._root = (weights * variance).sqrt()
        self._per_weight = weights.reciprocal().where(weights > 0, 0.0)
        self.whitened = (gradient / self._root).where(self._root > 0, 0.0)

    def colour(self, whitened: Tensor) -> Tensor:
        """S u, in the prediction's shape."""
        scaled = self._root * whitened
        if self._probabilities is None:
            return scaled
        return scaled - self._probabilities * scaled.sum(self._axis, keepdim=True)

    def whiten(self, change: Tensor) -> Tensor:
        """Sᵀ Δf: the change of u when the prediction changes by Δf."""
        if self._probabilities is not None:
            change = change - (self._probabilities * change).sum(self._axis, keepdim=True)
        return self._root * change

    def residual_change(self, whitened_change: Tensor) -> Tensor:
        """The change of the residual that goes with a change of u."""
        return self.colour(whitened_change) * self._per_weight


def _ratio(gradient: Tensor, residual: Tensor) -> Tensor:
    weights = gradient / residual
    return weights.where(weights.isfinite() & (weights > 0), 0.0)


def _rounded_off(weights: Tensor, residual: Tensor) -> Tensor:
    """The weights of an absolute error grow as 1 / |residual|, and a few near-perfect points would take the kernel."""
    counted = weights > 0
    if not counted.any():
        return weights
    size = residual.abs()
    least = _LEAST_RESIDUAL * size[counted].median()
    small = counted & (size < least)
    if not small.any() or weights[small].median() < 3 * weights[counted].median():
        return weights
    return weights * (size / least).clamp_max(1)
