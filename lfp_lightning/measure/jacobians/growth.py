"""The two ways to measure log growth through a sequence of Jacobians, J = J_L ⋯ J₁, for a batch of inputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from lfp_lightning.measure.jacobians.graded import GradedMatrix, orthonormalise
from lfp_lightning.measure.jacobians.jacobian import Jacobian

# (p, size) -> a random block of shape (n, p, size)
RandomBlock = Callable[[int, int], Tensor]

_LONGEST_STRIDE = 12
_SAFE_LOG_LENGTH = 20.0
_MOST_STRAIN = 1.25
_MAX_ITERATIONS = 100
_BASIS_VALUES, _SMALLEST_BASIS = 1 << 22, 6  # Lanczos goes on from its better half, rather than keep over 32 MB.
_EXACT_UP_TO = 16
# A row has converged once an iteration moves none of its exponents by more than this.
_TOLERANCE = {torch.float64: 1e-7}
_SINGLE_TOLERANCE = 1e-5


class Growth(NamedTuple):
    """Log growth of each direction ``(n, ≤ k)`` and of the first by layer ``(n, L)``, and convergence ``(n,)``."""

    total: Tensor
    by_layer: Tensor
    converged: Tensor


def qr_growth(jacobians: Iterable[Jacobian], block: Tensor) -> Growth:
    """Log growth by the QR method: Σₗ log |Rₗ,ᵢᵢ|, where Jₗ Qₗ₋₁ = Qₗ Rₗ and Q₀ spans the block.

    It holds a few layers at a time. The sum is the same if QR waits for several layers, so it waits for as long as the
    vectors stay distinguishable.
    """
    block, _ = orthonormalise(block)
    total, by_layer = block.new_zeros(block.shape[:2]), []
    remaining, stride = iter(jacobians), 1
    while group := list(islice(remaining, stride)):
        steps = [_qr_step(group, block, total)]
        strain = steps[0].strain
        if len(group) > 1 and not strain <= _MOST_STRAIN:
            steps = [_qr_step(group[:1], block, total)]
            for jacobian in group[1:]:
                steps.append(_qr_step([jacobian], steps[-1].block, steps[-1].total))
        block, total = steps[-1].block, steps[-1].total
        by_layer += [step.by_layer for step in steps]
        stride = max(1, int(len(group) / max(strain, len(group) / _LONGEST_STRIDE))) if strain < math.inf else 1
    return Growth(total, torch.cat(by_layer, dim=1), torch.ones_like(total[:, 0], dtype=torch.bool))


class _Step(NamedTuple):
    """The block and its log growth after one QR step.

    ``strain`` is the share of the safe range of floating point that the vectors' lengths and angles used up.
    """

    block: Tensor
    total: Tensor
    by_layer: Tensor
    strain: float


def _qr_step(group: Sequence[Jacobian], block: Tensor, total: Tensor) -> _Step:
    block, lengths = group[0].push(block), []
    for jacobian in group[1:]:
        lengths.append(torch.linalg.vector_norm(block[:, 0], dim=1))
        block = jacobian.push(block)
    block, r = orthonormalise(block, _negligible(group[0]) if len(group) == 1 < block.shape[1] else 0.0)
    diagonal = r.diagonal(dim1=1, dim2=2).abs()
    logs, first = diagonal.log(), torch.stack([*lengths, diagonal[:, 0]], dim=1).log()
    total = total[:, : logs.shape[1]]
    alive = total != -torch.inf
    spread = (logs - logs[:, :1]).abs().where(alive, 0.0).max() / -math.log(_resolution(group[0]) ** 0.45)
    strain = spread.maximum(first.abs().where(alive[:, :1], 0.0).max() / _SAFE_LOG_LENGTH).item()
    by_layer = first.diff(dim=1, prepend=torch.zeros_like(first[:, :1])).where(alive[:, :1], -torch.inf)
    return _Step(block, total + logs, by_layer, strain)


def singular_growth(jacobians: Sequence[Jacobian], size: int, k: int, random_block: RandomBlock) -> Growth:
    """log σᵢ(J) for the top k singular values; ``size`` is the first state's.

    Where either end of the chain is small, one sweep from a full basis of that end is exact. Otherwise Lanczos finds
    the top value alone, and LOBPCG several.
    """
    last_size = jacobians[-1].output[0].numel()
    if k == 1 and min(size, last_size) > _EXACT_UP_TO:
        total, top, converged = _lanczos(jacobians, random_block(1, size))
    elif min(size, last_size) > max(32, 6 * k):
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


def _lanczos(jacobians: Sequence[Jacobian], start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lanczos on JᵀJ: one product with J and one with Jᵀ a step. Each row stops by itself, whatever its batch."""
    tolerance = _TOLERANCE.get(jacobians[-1].output.dtype, _SINGLE_TOLERANCE) * len(jacobians)
    basis, matrix = torch.nn.functional.normalize(start, dim=2), start.new_zeros(len(start), 0, 0)
    converged, top = torch.zeros(len(start), dtype=torch.bool, device=start.device), basis
    total = unit = start.new_full((len(start), 1), -torch.inf)
    for step in range(min(_MAX_ITERATIONS, start.shape[2])):
        image, growth = _scaled_product(jacobians, basis[:, -1:], backward=False)
        back, more = _scaled_product(jacobians, image, backward=True)
        # In units of the first product's length, since the lengths themselves may overflow.
        unit = unit if step else (growth + more).where(growth > -torch.inf, 0.0)
        back = back.to(basis.dtype) * (growth + more - unit).exp()[:, :, None]
        column = back @ basis.mT
        matrix = torch.cat([torch.nn.functional.pad(matrix, (0, 1)), column], dim=1)
        values, vectors = torch.linalg.eigh(matrix)
        now = (values[:, -1:].clamp(min=0).log() + unit) / 2
        top = top.where(converged[:, None, None], vectors[:, :, -1:].mT @ basis)
        rest = back - column @ basis
        rest -= (rest @ basis.mT) @ basis
        length = rest.norm(dim=2)
        # The top Ritz vector's residual bounds its value's error, which a small change from one step would not.
        residual = (length * vectors[:, -1, -1:].abs() / values[:, -1:]).nan_to_num(0.0)
        settled = (residual <= tolerance) | (
            ((now - total).abs() <= tolerance / 3) & (residual.square() <= 30 * tolerance)
        )
        total, converged = total.where(converged[:, None], now), converged | settled[:, 0]
        if converged.all():
            break
        if basis.shape[1] >= max(_SMALLEST_BASIS, _BASIS_VALUES // start.numel()):
            best = slice(basis.shape[1] // 2, None)
            basis, matrix = vectors[:, :, best].mT @ basis, values[:, best].diag_embed()
        basis = torch.cat([basis, (rest / length[:, :, None]).nan_to_num(0.0)], dim=1)
    return total, top, converged


def _scaled_product(jacobians: Sequence[Jacobian], block: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    """J·block, or Jᵀ·block going backward, with each row scaled to entries of at most 1; and the scale's log."""
    log_scale = block.new_zeros(len(block), 1, dtype=torch.float64)
    for jacobian in reversed(jacobians) if backward else jacobians:
        block = jacobian.pull(block) if backward else jacobian.push(block)
        size = torch.maximum(block.amax((1, 2)), -block.amin((1, 2)))
        block = block / size.where(size > 0, 1.0)[:, None, None]
        log_scale += size.double().log()[:, None]
    if log_scale.isnan().any() or log_scale.isposinf().any():
        raise FloatingPointError("A layer's derivative is not finite at one of the inputs.")
    return block, log_scale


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
    if k == 1:  # The largest singular value survives plain multiplication, so only the scale needs care.
        block, log_scale = _scaled_product(jacobians, block, backward)
        product.log_scale += log_scale
        block, r = orthonormalise(block)
        return block, product.after(r)
    for jacobian in reversed(jacobians) if backward else jacobians:
        block, r = orthonormalise(jacobian.pull(block) if backward else jacobian.push(block), _negligible(jacobian))
        product = product.after(r)
    if product.log_scale.isnan().any() or product.log_scale.isposinf().any():
        raise FloatingPointError("A layer's derivative is not finite at one of the inputs.")
    return block, product


def _negligible(jacobian: Jacobian) -> Tensor | float:
    """The relative size below which a direction counts as lost.

    It is well above the rounding error that such a direction leaves behind, even in an ill-conditioned block.
    """
    return _resolution(jacobian) ** 0.7 * jacobian.grading()


def _resolution(jacobian: Jacobian) -> float:
    return torch.finfo(jacobian.output.dtype).eps
