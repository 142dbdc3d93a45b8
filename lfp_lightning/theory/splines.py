"""Eq. 9: the limits on a line when one term of Eq. 8 dominates. Both cost O(n log n), and stay exact at any n."""

import numpy as np
import scipy.interpolate
import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.theory.kernel import as_points, as_targets


def linear_spline(x: Tensor, y: Tensor, at: Tensor) -> Tensor:
    """The interpolant with the least ``∫ h′²``, which is the limit for γ = 1/ξ². It is constant beyond the data.

    Args:
        x: Inputs, ``(n,)`` or ``(n, 1)``, in any order. Repeated inputs take the mean of their targets.
        y: Targets, ``(n,)`` or ``(n, outputs)``. For an h_ini, pass ``y − h_ini(x)`` and add ``h_ini(at)``.
        at: Where to evaluate, ``(m,)`` or ``(m, 1)``.

    Returns:
        Values of shape ``(m, outputs)``.

    Example:
        >>> linear_spline(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 4.0]), torch.tensor([0.5, 9.0])).tolist()
        [[1.0], [4.0]]
    """
    knots, values = _knots(x, y)
    inside = _coordinates(at).clip(knots[0], knots[-1])
    return as_points(at).new_tensor(scipy.interpolate.make_interp_spline(knots, values, k=1)(inside))


def cubic_spline(x: Tensor, y: Tensor, at: Tensor) -> Tensor:
    """The natural cubic spline, with the least ``∫ h″²``: the limit for γ = 1/ξ⁴. It is straight beyond the data.

    The arguments are those of :func:`linear_spline`.
    """
    knots, values = _knots(x, y)
    spline = scipy.interpolate.CubicSpline(knots, values, bc_type="natural")
    points = _coordinates(at)
    inside = points.clip(knots[0], knots[-1])
    return as_points(at).new_tensor(spline(inside) + (points - inside)[:, None] * spline(inside, 1))


def _coordinates(x: Tensor) -> np.ndarray:
    points = as_points(x)
    if points.shape[1] != 1 or not bool(torch.isfinite(points).all()):
        raise UsageError("Splines need finite inputs on a line. In more dimensions, use LFPFlow with a PowerLawKernel.")
    return points[:, 0].cpu().numpy()


def _knots(x: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
    knots, group, counts = np.unique(_coordinates(x), return_inverse=True, return_counts=True)
    if len(knots) < 2:
        raise UsageError("A spline needs at least two different inputs.")
    targets = as_targets(y, as_points(x)).cpu().numpy()
    sums = np.zeros((len(knots), targets.shape[1]))
    np.add.at(sums, group, targets)
    return knots, sums / counts[:, None]
