"""Pooling outputs of different scales, so that a pressure in pascals does not hide a velocity in metres a second."""

import torch
from torch import Tensor

# Below this ratio of ranges, such as that of an image's colours or of one-hot labels, outputs are pooled as they are.
_UNLIKE_SCALES = 3.0


def output_weights(target: Tensor) -> Tensor:
    """What to multiply each output's energy by before pooling, (C,), for a ``target`` of shape (C, values).

    >>> output_weights(torch.tensor([[0.0, 1], [0, 2]])).tolist()
    [1.0, 1.0]
    >>> output_weights(torch.tensor([[0.0, 1], [0, 10], [5, 5]])).tolist()
    [100.0, 1.0, 1.0]
    """
    low, high = target.aminmax(dim=1)
    ranges, variance = high - low, target.var(1, correction=0)
    varying = ranges > 1e-6 * torch.maximum(low.abs(), high.abs())
    if not varying.any() or ranges[varying].max() <= _UNLIKE_SCALES * ranges[varying].min():
        return torch.ones_like(variance)
    return (variance.max() / variance).where(varying, 1.0)
