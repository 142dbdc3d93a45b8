"""Pooling outputs of different scales, so that a pressure in pascals does not hide a velocity in metres a second."""

import torch
from torch import Tensor

# Below this ratio of spreads, such as that of an image's colours, outputs are pooled as they are.
_UNLIKE_SCALES = 3.0


def output_weights(variance: Tensor) -> Tensor:
    """What to multiply each output's energy by before pooling, from its target's ``variance`` (C,).

    >>> output_weights(torch.tensor([1.0, 2.0])).tolist(), output_weights(torch.tensor([1.0, 100.0, 0.0])).tolist()
    ([1.0, 1.0], [100.0, 1.0, 1.0])
    """
    varying = variance > 1e-24 * variance.max()
    if not varying.any() or variance.max() <= _UNLIKE_SCALES**2 * variance[varying].min():
        return torch.ones_like(variance)
    return (variance.max() / variance).where(varying, 1.0)
