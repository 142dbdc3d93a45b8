"""The rate γ(ξ) of the LFP model in real space: a kernel.

Frequencies are angular, and ``K(x, x′) = ∫ γ(ξ) exp(iξ·(x − x′)) dξ / (2π)^d``. Eq. 1 then reads
``∂h/∂t = −∫ K(·, x′) (h − f*)(x′) ρ(x′) dx′``, which needs no grid of frequencies in any dimension.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.theory.products import Product, dense_matrix, matrix_product


class Kernel(ABC):
    """A symmetric kernel K(x, x′). Kernels add, and multiply by positive numbers, as their γ do.

    Points have shape ``(n, d)``, or ``(n,)`` on a line. Results are float64, on the points' device. A subclass writes
    :meth:`block` and :meth:`gamma`.
    """

    @abstractmethod
    def block(self, x: Tensor, x2: Tensor) -> Tensor:
        """K between checked float64 points ``(n, d)`` and ``(m, d)``, a few hundred of each at most."""

    @abstractmethod
    def gamma(self, frequencies: Tensor, in_features: int = 1) -> Tensor:
        """γ at the given ‖ξ‖, in radians per input unit."""

    def null_degree(self, in_features: int) -> int:
        """The degree of the polynomials that cost no FP-energy because γ(0) is infinite; −1 if there are none."""
        return -1

    def check_inputs(self, x: Tensor) -> None:
        """Raise a ValueError if the kernel's assumptions fail at these points."""
        if not bool(torch.isfinite(x).all()):
            raise NotApplicableError("The inputs hold NaN or infinite values. Drop or fill those rows.")

    def check_cost(self, x: Tensor, x2: Tensor) -> None:  # noqa: B027 - most kernels are cheap at any size
        """Raise a ValueError if the matrix between these points would take unreasonably long."""

    def __call__(self, x: Tensor, x2: Tensor | None = None) -> Tensor:
        """The matrix ``K(x, x2)`` of shape ``(n, m)``; ``x2`` defaults to ``x``."""
        return dense_matrix(self.block, *self._checked(x, x if x2 is None else x2))

    def diagonal(self, x: Tensor) -> Tensor:
        """``K(xᵢ, xᵢ)``, of shape ``(n,)``."""
        points = as_points(x)
        self.check_inputs(points)
        return torch.cat([self.block(rows, rows).diagonal() for rows in points.split(32)])

    def product(self, x: Tensor, centres: Tensor) -> Product:
        """The map ``α ↦ K(x, centres) α``, in bounded memory and cheap to call many times."""
        return matrix_product(self.block, *self._checked(x, centres))

    def _checked(self, x: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        left = as_points(x)
        right = left if x2 is x else as_points(x2)
        if left.shape[1] != right.shape[1]:
            raise UsageError(f"Points with {left.shape[1]} and with {right.shape[1]} features cannot be compared.")
        self.check_inputs(left if right is left else torch.cat([left, right]))
        self.check_cost(left, right)
        return left, right

    def __add__(self, other: "Kernel") -> "Kernel":
        return _Mixture(((1.0, self), (1.0, other))) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, weight: float) -> "Kernel":
        require_positive(weight=weight)
        return _Mixture(((float(weight), self),))

    __rmul__ = __mul__


@dataclass(frozen=True)
class _Mixture(Kernel):
    terms: tuple[tuple[float, Kernel], ...]

    def block(self, x: Tensor, x2: Tensor) -> Tensor:
        return torch.stack([weight * kernel.block(x, x2) for weight, kernel in self.terms]).sum(0)

    def gamma(self, frequencies: Tensor, in_features: int = 1) -> Tensor:
        return torch.stack([weight * kernel.gamma(frequencies, in_features) for weight, kernel in self.terms]).sum(0)

    def null_degree(self, in_features: int) -> int:
        return max(kernel.null_degree(in_features) for _, kernel in self.terms)

    def check_inputs(self, x: Tensor) -> None:
        for _, kernel in self.terms:
            kernel.check_inputs(x)

    def check_cost(self, x: Tensor, x2: Tensor) -> None:
        for _, kernel in self.terms:
            kernel.check_cost(x, x2)


def as_points(values: Tensor) -> Tensor:
    """One float64 row per point, whatever the shape of a point."""
    points = torch.as_tensor(values).detach().to(torch.float64)
    if points.ndim == 0 or points.numel() == 0:
        raise UsageError(f"Expected one row per point and at least one point, but got shape {tuple(points.shape)}.")
    return points.reshape(len(points), -1)


def as_targets(values: Tensor, x: Tensor) -> Tensor:
    """One finite float64 row of outputs for each of the points ``x``, on their device."""
    targets = as_points(values).to(x.device)
    if len(targets) != len(x):
        raise UsageError(f"There are {len(x)} inputs but {len(targets)} targets.")
    if not bool(torch.isfinite(targets).all()):
        raise NotApplicableError(
            "The targets or the initial output hold NaN or infinite values. Drop or fill those rows."
        )
    return targets


def magnitudes_of(frequencies: Tensor) -> Tensor:
    """The argument of :meth:`Kernel.gamma` as non-negative float64 values."""
    return torch.as_tensor(frequencies, dtype=torch.float64).abs()


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise UsageError(f"{name} must be a positive number, but is {value}.")


def distances(x: Tensor, x2: Tensor) -> Tensor:
    """``‖xᵢ − x2ⱼ‖`` at the speed of a matrix product, yet accurate for close pairs and far from the origin."""
    if x.shape[1] == 1:
        return (x - x2.T).abs_()
    if x.shape[1] <= 3:
        first, *others = (column[:, None] - column2 for column, column2 in zip(x.T, x2.T.contiguous(), strict=True))
        squares = first.square_()
        for difference in others:
            squares.addcmul_(difference, difference)
        return squares.sqrt_()
    left, right = x - x[0], x2 - x[0]
    norms, norms2 = left.square().sum(1, keepdim=True), right.square().sum(1)
    squares = (norms + norms2).addmm_(left, right.T, alpha=-2)
    # ‖x‖² + ‖x′‖² − 2x·x′ cancels for close pairs, so those are taken again from their differences.
    close = 1e-4 * norms
    if bool((squares.amin(1, keepdim=True) <= close).any()):
        rows, columns = (squares <= close).nonzero(as_tuple=True)
        squares[rows, columns] = (x[rows] - x2[columns]).square().sum(1)
    return squares.sqrt_()
