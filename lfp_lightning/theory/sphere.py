"""Quadrature for averages over a direction u, uniform on the unit sphere in d dimensions."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg
import torch
from torch import Tensor


def coordinate_rule(dimension: int, size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss nodes ``tᵢ`` for one coordinate of u, and the matrix that takes values ``f(tᵢ)`` to harmonics.

    Row l of the matrix gives f's coefficient on the orthonormal Gegenbauer polynomial of degree l, so row 0 holds the
    quadrature weights. On a line u is ±1 and there are two nodes, whatever the size asked for.
    """
    degree = np.arange(2, 2 if dimension == 1 else size)
    squares = degree * (degree + dimension - 3) / ((2 * degree + dimension - 2) * (2 * degree + dimension - 4))
    couplings = np.sqrt(np.concatenate([[1 / dimension], squares]))
    nodes, vectors = scipy.linalg.eigh_tridiagonal(np.zeros(len(couplings) + 1), couplings)
    return like.new_tensor(nodes), like.new_tensor(vectors * vectors[0])


def zonal_polynomials(cosine: Tensor, dimension: int, count: int) -> Iterator[Tensor]:
    """The Gegenbauer polynomials of degrees below ``count`` (at least 2), scaled to be 1 at cosine 1."""
    previous, current = torch.ones_like(cosine), cosine
    yield previous
    yield current
    for degree in range(1, count - 1):
        following = ((2 * degree + dimension - 2) * cosine * current - degree * previous) / (degree + dimension - 2)
        previous, current = current, following
        yield current
