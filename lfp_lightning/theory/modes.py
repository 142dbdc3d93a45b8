"""Linear training in the kernel's eigenbasis, where every mode decays alone and any time is reached at once."""

import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError

# Eigenvalues below this share of the largest are lost in the rounding of the others.
_RESOLUTION = 1e-14


class Modes:
    """The eigenpairs of ``√ρ K √ρ``, with the initial residual written in them.

    A *progress* is a tensor with one entry per mode: the share of that mode's residual that has been fitted.

    Args:
        gram: K on the training points, ``(n, n)``.
        residual: ``y − h_ini`` there, ``(n, outputs)``.
        weights: ρ, the points' positive weights in the loss, ``(n,)``.
        free: Functions ``(n, k)`` that are fitted at no cost, and so take no part in the modes.

    Attributes:
        rates: The eigenvalues, ascending.
        amplitudes: The residual's coordinates, ``(n, outputs)``.
        resolved: Which rates stand clear of rounding error.
    """

    def __init__(self, gram: Tensor, residual: Tensor, weights: Tensor, free: Tensor | None = None) -> None:
        root = weights.sqrt()[:, None]
        matrix, scaled = (root * gram).mul_(root.T), root * residual
        size = float(torch.linalg.matrix_norm(matrix))
        if free is None:
            rates, vectors = torch.linalg.eigh(matrix)
        else:
            complement = torch.linalg.qr(root * free, mode="complete")[0][:, free.shape[1] :]
            rates, vectors = torch.linalg.eigh(complement.T @ matrix @ complement)
            vectors = complement @ vectors
        self._floor = _RESOLUTION * size
        self.resolved = rates > self._floor
        self.rates = rates.clamp(min=1e-100)
        self.amplitudes = vectors.T @ scaled
        self._root, self._vectors = root, vectors

    def limit(self) -> Tensor:
        """The progress after infinite time."""
        return self.resolved.double()

    def resolves(self, time: float) -> bool:
        """Whether the modes lost in rounding are still at rest by this time."""
        return time * self._floor < 1

    def flow(self, time: float) -> Tensor:
        """The progress of gradient flow, ``1 − exp(−λt)``."""
        progress = -torch.expm1(-time * self.rates)
        return progress if self.resolves(time) else progress * self.resolved

    def descent(self, steps: int, lr: float, momentum: float = 0.0, nesterov: bool = False) -> Tensor:
        """The progress after full-batch steps of ``torch.optim.SGD`` at a constant rate."""
        progress = _descent_progress(lr * self.rates, steps, momentum, nesterov)
        return progress if self.resolves(steps * lr / (1 - momentum)) else progress * self.resolved

    def fitted(self, progress: Tensor) -> Tensor:
        """``h − h_ini`` on the training points, apart from the free functions."""
        return self._vectors @ (progress[:, None] * self.amplitudes) / self._root

    def alpha(self, progress: Tensor) -> Tensor:
        """α in ``h = h_ini + K(·, X) α``."""
        return self._root * (self._vectors @ ((progress / self.rates)[:, None] * self.amplitudes))

    def energy(self, progress: Tensor) -> float:
        """``αᵀKα``, summed over outputs."""
        return float((progress.square() / self.rates) @ self.amplitudes.square().sum(1))


def largest_stable_lr(top_rate: float, momentum: float = 0.0, nesterov: bool = False) -> float:
    """The learning rate at and above which the fastest mode no longer decays."""
    if not 0 <= momentum < 1:
        raise UsageError(f"momentum must be at least 0 and below 1, but is {momentum}.")
    return 2 * (1 + momentum) / (top_rate * (1 + 2 * momentum if nesterov else 1))


def _descent_progress(s: Tensor, steps: int, momentum: float, nesterov: bool) -> Tensor:
    """``1 − e_t``, where a mode with ``s = lr·λ`` follows ``e_{t+1} = (2 − b) e_t − (1 − b + s) e_{t−1}``.

    The recurrence's roots are written as ``1 − u``, so that slow modes keep their precision.
    """
    if steps == 0:
        return torch.zeros_like(s)
    first = s * (1 + momentum) if nesterov else s
    b = 1 - momentum + first
    spread = torch.sqrt((b.square() - 4 * s).to(torch.complex128))
    slow, fast = 2 * s / (b + spread), (b + spread) / 2

    def log_root(u: Tensor) -> Tensor:
        return torch.log1p(-torch.where(u == 1, 1 - 1e-16, u))

    quotient = (torch.exp(steps * log_root(slow)) - torch.exp(steps * log_root(fast))) / spread
    double_root = steps * torch.exp((steps - 1) * log_root((slow + fast) / 2))
    quotient = torch.where(spread.abs() < 1e-6 * b, double_root, quotient)
    return ((first - slow) * quotient - torch.expm1(steps * log_root(slow))).real
