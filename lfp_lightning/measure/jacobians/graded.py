"""Linear algebra for products of many matrices, whose singular values lie further apart than floating point reaches.

A block has shape ``(n, p, size)``: for each of n inputs, p vectors. Everything here is float64.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# Cholesky QR squares the condition number, so it serves only blocks whose diagonal spreads less than this.
_CHOLESKY_SPREAD = 1e-4
# One SVD resolves singular values within e^±4 of its centre, once the rows beyond e^±18 are pulled in to there.
_WINDOW, _CLAMP = 4.0, 18.0


def orthonormalise(block: Tensor, negligible: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """Q and upper triangular R with block = Rᵀ Q, where Q holds min(p, size) orthonormal vectors.

    Where the block has lost rank, plain QR leaves rounding errors in R that would pass for slow growth. Here a row of R
    is exactly zero if the block has too few non-zero coordinates for it, or if it is under ``negligible`` · max |R|.
    """
    block = block.double()
    if block.shape[1] == 1:
        norm = block.norm(dim=2, keepdim=True)
        return block / norm.where(norm > 0, 1.0), norm
    lower, failed = torch.linalg.cholesky_ex(block @ block.mT)
    diagonal = lower.diagonal(dim1=1, dim2=2)
    hard = (failed != 0) | ~(diagonal.amin(1) > _CHOLESKY_SPREAD * diagonal.amax(1))
    if block.shape[1] > block.shape[2] or hard.all():
        return _householder(block, negligible)
    q, r = torch.linalg.solve_triangular(lower.mT, block.mT, upper=True, left=False).mT, lower.mT
    if hard.any():
        q[hard], r[hard] = _householder(block[hard], negligible[hard] if isinstance(negligible, Tensor) else negligible)
    return q, r


def _householder(block: Tensor, negligible: Tensor | float) -> tuple[Tensor, Tensor]:
    q, r = torch.linalg.qr(block.mT)
    size = r.abs().amax(2)
    possible = torch.arange(r.shape[1], device=r.device) < (block != 0).any(1).sum(1, keepdim=True)
    return q.mT, r * (possible & (size > negligible * size.amax(1, keepdim=True)))[..., None]


@dataclass
class GradedMatrix:
    """diag(exp(``log_scale``)) · ``unit``, shaped ``(n, rows)`` and ``(n, rows, columns)``; rows are unit or 0."""

    log_scale: Tensor
    unit: Tensor

    @classmethod
    def identity(cls, n: int, size: int, device: torch.device) -> "GradedMatrix":
        unit = torch.eye(size, dtype=torch.float64, device=device).expand(n, size, size)
        return cls(unit.new_zeros(n, size), unit)

    def after(self, r: Tensor) -> "GradedMatrix":
        """The product ``r`` · self."""
        logs = r.abs().log() + self.log_scale[:, None]
        largest = logs.amax(2, keepdim=True)
        unit = (r.sign() * (logs - largest.nan_to_num(neginf=0.0)).exp()) @ self.unit
        norm = unit.norm(dim=2, keepdim=True)
        return GradedMatrix((largest + norm.log())[..., 0], unit / norm.where(norm > 0, 1.0))

    def svd(self, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """The logarithms of the top ``k`` singular values, with the blocks of their left and right vectors.

        Seen from one singular value, a far larger row is as good as infinite and a far smaller one as good as zero. So
        each value is taken from an ordinary SVD with the scales clamped around it.
        """
        n, rows, columns = self.unit.shape
        k = min(k, rows)
        estimates = self.log_scale.sort(descending=True).values[:, :k]
        values = torch.full_like(estimates, -torch.inf)
        left, right = estimates.new_zeros(n, k, rows), estimates.new_zeros(n, k, columns)
        wanted = estimates > -torch.inf
        while wanted.any():
            first = wanted.int().argmax(1, keepdim=True)
            centre = estimates.gather(1, first).nan_to_num(neginf=0.0)
            scale = (self.log_scale - centre).clamp(-_CLAMP, _CLAMP).exp()
            u, singular, vh = torch.linalg.svd(scale[..., None] * self.unit, full_matrices=False)
            logs = singular[:, :k].log()
            found = wanted & (logs.abs() <= _WINDOW).scatter(1, first, True)
            values[found], left[found], right[found] = (logs + centre)[found], u.mT[:, :k][found], vh[:, :k][found]
            wanted &= ~found
        return values, left, right
