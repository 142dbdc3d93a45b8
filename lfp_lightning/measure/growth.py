"""The two ways to measure log growth through a sequence of Jacobians, J = J_L ⋯ J₁, for a batch of inputs."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfp_lightning.measure.graded import GradedMatrix, orthonormalise
from lfp_lightning.measure.jacobian import Jacobian

# (p, size) -> a random block of shape (n, p, size)
RandomBlock = Callable[[int, int], Tensor]

_MAX_ITERATIONS = 100
# A row has converged once an iteration moves none of its exponents by more than this.
_TOLERANCE = {torch.float64: 1e-7}
_SINGLE_TOLERANCE = 1e-5


class Growth(NamedTuple):
    """Log growth of each direction ``(n, ≤ k)`` and of the first by layer ``(n, L)``, and convergence ``(n,)``."""

    total: Tensor
    by_layer: Tensor
    converged: Tensor


def qr_growth(jacobians: Iterable[Jacobian], block: Tensor) -> Growth:
    """Σₗ log |Rₗ,ᵢᵢ|, where Jₗ Qₗ₋₁ = Qₗ Rₗ and Q₀ spans the block. Holds one layer at a time."""
    block, _ = orthonormalise(block)
    total = block.new_zeros(block.shape[:2])
    by_layer = []
    for jacobian in jacobians:
        block, r = orthonormalise(jacobian.push(block), _negligible(jacobian) if block.shape[1] > 1 else 0.0)
        logs = r.diagonal(dim1=1, dim2=2).abs().log()
        total = total[:, : logs.shape[1]] + logs
        by_layer.append(logs[:, 0].where(total[:, 0] != -torch.inf, -torch.inf))
    return Growth(total, torch.stack(by_layer, dim=1), torch.ones_like(total[:, 0], dtype=torch.bool))


def singular_growth(jacobians: Sequence[Jacobian], size: int, k: int, random_block: RandomBlock) -> Growth:
    """log σᵢ(J) for the top k singular values; ``size`` is the first state's.

    Where either end of the chain is small, one sweep from a full basis of that end is exact. Otherwise LOBPCG iterates.
    """
    last_size = jacobians[-1].output[0].numel()
    if min(size, last_size) > max(32, 6 * k):
        total, top, converged = _iterate(jacobians, k, random_block(3 * k, size))
    else:
        backward = last_size < size
        small = min(size, last_size)
        basis = torch.linalg.qr(random_block(small, small)).Q
        end, product = _sweep(jacobians, basis, k, backward)
        total, left, right = product.svd(k)
        top = left[:, :1] @ end if backward else right[:, :1] @ basis
        converged = torch.ones_like(total[:, 0], dtype=torch.bool)
    # A dead input has no top direction. A random one lasts exactly as long as any direction does.
    top = top.where(total[:, :1, None] > -torch.inf, random_block(1, size))
    return Growth(total, qr_growth(jacobians, top).by_layer, converged)


def _iterate(jacobians: Sequence[Jacobian], k: int, block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rayleigh-Ritz on the span of JᵀJ V, V and the V before. Each row stops by itself, whatever its batch."""
    tolerance = _TOLERANCE.get(jacobians[-1].output.dtype, _SINGLE_TOLERANCE) * len(jacobians)
    converged = torch.zeros(len(block), dtype=torch.bool, device=block.device)
    previous, total, top = block[:, :0], None, block[:, :1]
    for _ in range(_MAX_ITERATIONS):
        basis = torch.linalg.qr(block.mT).Q.mT
        end, product = _sweep(jacobians, basis, k, backward=False)
        values, left, right = product.svd(k)
        vectors = right @ basis
        top = top.where(converged[:, None, None], vectors[:, :1])
        if total is not None:
            values = total.where(converged[:, None], values)
            converged = ((values == total) | ((values - total).abs() <= tolerance)).all(1)
        total = values
        if converged.all():
            break
        pulled, _ = _sweep(jacobians, left @ end, k, backward=True)
        block, previous = torch.cat([pulled, vectors, previous], dim=1), vectors
    assert total is not None
    return total, top, converged


def _sweep(jacobians: Sequence[Jacobian], block: Tensor, k: int, backward: bool) -> tuple[Tensor, GradedMatrix]:
    """Q and T with J·block = Q T, or Jᵀ·block = Q T going backward, accurate for the top k singular values."""
    product = GradedMatrix.identity(len(block), block.shape[1], block.device)
    for jacobian in reversed(jacobians) if backward else jacobians:
        block = jacobian.pull(block) if backward else jacobian.push(block)
        if k == 1:  # The largest singular value survives plain multiplication, so only the scale needs care.
            norm = torch.maximum(block.amax((1, 2)), -block.amin((1, 2)))
            block = block / norm.where(norm > 0, 1.0)[:, None, None]
            product.log_scale += norm.double().log()[:, None]
        else:
            block, r = orthonormalise(block, _negligible(jacobian))
            product = product.after(r)
    if k == 1:
        block, r = orthonormalise(block)
        product = product.after(r)
    if product.log_scale.isnan().any() or product.log_scale.isposinf().any():
        raise FloatingPointError("A layer's derivative is not finite at one of the inputs.")
    return block, product


def _negligible(jacobian: Jacobian) -> Tensor | float:
    """Well above the rounding error that a lost direction leaves behind, even in an ill-conditioned block."""
    return torch.finfo(jacobian.output.dtype).eps ** 0.7 * jacobian.grading()
