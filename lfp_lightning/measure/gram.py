"""The inner products and the distances between all pairs of rows."""

import math

import torch
from torch import Tensor

_MIN_SIDE_FOR_SYMMETRY = 64


def gram(rows: Tensor) -> Tensor:
    """``rows @ rows.T``. Large ones come from the upper blocks alone, at five eighths of the work."""
    if min(rows.shape) < _MIN_SIDE_FOR_SYMMETRY:
        return rows @ rows.T
    product = rows.new_empty(len(rows), len(rows))
    size = math.ceil(len(rows) / 4)
    for top in range(0, len(rows), size):
        band = torch.mm(rows[top : top + size], rows[top:].T, out=product[top : top + size, top:])
        product[top + size :, top : top + size] = band[:, size:].T
    return product


def squared_distances(points: Tensor) -> Tensor:
    """‖xᵢ − xⱼ‖² of ``points`` (n, d), as (n, n).

    >>> squared_distances(torch.tensor([[0.0, 0], [3, 4]])).tolist()
    [[0.0, 25.0], [25.0, 0.0]]
    """
    products = gram(points - points.mean(0))
    norms = products.diagonal().clone()
    return torch.add(norms, products, alpha=-2, out=products).add_(norms[:, None]).clamp_(min=0)
