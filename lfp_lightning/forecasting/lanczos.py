"""The Lanczos iteration, which gives f(A) b for a symmetric matrix A that is known only by its products."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RitzPairs:
    """Approximate eigenpairs of A in the Krylov space of b, in float64 on the CPU.

    Attributes:
        values: (m,), rising and clamped at 0.
        basis: (m, n), the orthonormal Lanczos vectors as rows.
        rotation: (m, m); its columns are the Ritz vectors in that basis, which spares a second copy of the basis.
        complete: Whether the Krylov space was exhausted, so that f(A) b is exact for every f.
    """

    values: Tensor
    basis: Tensor
    rotation: Tensor
    complete: bool

    def coefficients(self, vector: Tensor) -> Tensor:
        """The components (m,) of a vector (n,) along the Ritz vectors."""
        return self.rotation.T @ (self.basis @ vector)

    def combine(self, coefficients: Tensor) -> Tensor:
        """The vector (n,) with these components (m,)."""
        return (self.rotation @ coefficients) @ self.basis


def lanczos(product: Callable[[Tensor], Tensor], start: Tensor, steps: int, precision: float = 1e-16) -> RitzPairs:
    """Run the Lanczos iteration with full reorthogonalisation.

    Args:
        product: ``v -> A v`` for a positive semi-definite A, on float64 vectors (n,) on the CPU.
        start: b, (n,), which is not zero.
        steps: The most products to take.
        precision: The relative rounding error of a product. The iteration ends when a new direction is no larger.

    Returns:
        The Ritz pairs, with which f(A) b ≈ ``combine(f(values) * coefficients(b))``.

    >>> rates, b = torch.tensor([1.0, 2.0]).double(), torch.ones(2).double()
    >>> pairs = lanczos(lambda v: rates * v, b, steps=64)
    >>> torch.allclose(pairs.combine((-pairs.values).exp() * pairs.coefficients(b)), (-rates).exp())
    True
    """
    steps = min(steps, len(start))
    basis = start.new_empty(steps, len(start))
    tridiagonal = start.new_zeros(steps, steps)
    basis[0] = start / start.norm()
    size = 1
    while True:
        known, last = basis[:size], size - 1
        vector = product(basis[last])
        tridiagonal[last, last] = basis[last] @ vector
        for _ in range(2):  # One pass leaves rounding errors that grow into copies of the largest eigenvalue.
            vector = vector - (known @ vector) @ known
        length = vector.norm()
        complete = size == len(start) or not length > precision * tridiagonal.abs().max()
        if complete or size == steps:
            break
        tridiagonal[size, last] = tridiagonal[last, size] = length
        basis[size] = vector / length
        size += 1
    values, rotation = torch.linalg.eigh(tridiagonal[:size, :size])
    return RitzPairs(values.clamp_min(0), basis[:size], rotation, complete)
