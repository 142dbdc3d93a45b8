"""What plain interpolation achieves between the points: a yardstick for a network's held-out error."""

import torch
from scipy.spatial import KDTree
from torch import Tensor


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
