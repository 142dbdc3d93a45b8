"""Averages over neighbouring points: the Gaussian one, and plain interpolation as a yardstick for held-out errors."""

import torch
from scipy.spatial import KDTree
from torch import Tensor

# A weight of e⁻⁵⁰ is lost beside a point's own of 1. Far smaller ones would be subnormal, and several times slower.
_LEAST_EXPONENT = -50.0


def gaussian_average_(squared_distances: Tensor, variance: float) -> Tensor:
    """Turn ``squared_distances`` (n, n), in place, into the weights exp(−d² / 2δ) with each row summing to one."""
    weights = squared_distances.div_(-2 * variance).clamp_(min=_LEAST_EXPONENT).exp_()
    return weights.div_(weights.sum(1, keepdim=True))


def interpolate(points: Tensor, values: Tensor, at: Tensor | None = None) -> Tensor:
    """The mean of ``values`` (C, P) over the 2d nearest of ``points`` (P, d), weighted by inverse distance.

    Returns:
        Its value at each row of ``at``, (C, Q); by default at each of the points, from the others.

    >>> interpolate(torch.tensor([[0.0], [1.0], [4.0]]), torch.tensor([[0.0, 2.0, 8.0]]))[0, 1].round().item()
    2.0
    """
    count = min(2 * points.shape[1] + (at is None), len(points))
    found = KDTree(points.numpy()).query((points if at is None else at).numpy(), k=range(1, count + 1))
    distances, nearest = map(torch.from_numpy, found)
    weights = 1 / (distances + 1e-9 * distances.max() + 1e-100)
    if at is None:  # Among repeats of one point, the point itself need not come first.
        weights = weights * (nearest != torch.arange(len(points))[:, None])
    return (values[:, nearest] * weights).sum(-1) / weights.sum(-1)
