"""The FP-energy, and the bound of Eq. 4 that it gives on the test error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.theory.flow import LFPFlow
from lfp_lightning.theory.kernel import Kernel, as_points, as_targets


def fp_energy(kernel: Kernel, x: Tensor, y: Tensor) -> float:
    """The FP-energy ``E = yᵀK⁻¹y``: the least ``∫ ‖ĥ‖² / γ dξ / (2π)^d`` of any function that is ``y`` at ``x``.

    This is the energy of h_∞. It is a lower bound on that of the function that was sampled, and rises to it as the
    points grow dense.

    Args:
        kernel: γ, which gives K.
        x: Inputs of shape ``(n, d)``.
        y: Values of shape ``(n,)`` or ``(n, outputs)``.

    Example:
        A straight line of slope 3 over a length of 2 has ``∫ h′² = 18``.

        >>> from lfp_lightning.theory.gamma_kernels import PowerLawKernel
        >>> round(fp_energy(PowerLawKernel(2), torch.tensor([0.0, 2.0]), torch.tensor([0.0, 6.0])), 6)
        18.0
    """
    return LFPFlow(kernel, x, y).energy()


@dataclass(frozen=True)
class ErrorBound:
    """Eq. 4 beside the error that it bounds.

    Attributes:
        bound: The right-hand side.
        test_error: The mean of ``‖h_∞ − y‖²`` over the test points.
        energy: The target's FP-energy, as used in the bound.
        estimated: Whether that energy came from the samples. It is then too low, so ``bound`` is only an estimate.
        constant: C_γ, taken as ``2 max K(x, x)`` over the points.
    """

    bound: float
    test_error: float
    energy: float
    estimated: bool
    constant: float


def error_bound(
    kernel: Kernel,
    x: Tensor,
    y: Tensor,
    x_test: Tensor,
    y_test: Tensor,
    *,
    energy: float | None = None,
    delta: float = 0.05,
) -> ErrorBound:
    """The bound of Eq. 4 on the test error of h_∞.

    ``E (h_∞ − f*)² ≤ E_γ(f*) · C_γ · (2 + 4 √(2 ln(4/δ))) / √n``, with probability ``1 − δ`` over the sample.
    The paper leaves C_γ open; a Rademacher argument gives ``2 sup K(x, x)``.

    Args:
        kernel: γ, finite at zero or a :class:`TwoLayerKernel`.
        x: The n training inputs, drawn independently.
        y: Their targets, free of noise.
        x_test: Test inputs from the same distribution.
        y_test: Their targets.
        energy: ``E_γ(f*)``; by default estimated from the training points.
        delta: δ.

    Returns:
        The bound, beside the test error that it bounds.
    """
    if not 0 < delta < 1:
        raise UsageError(f"delta is a probability between 0 and 1, but is {delta}.")
    points, test_points = as_points(x), as_points(x_test)
    if kernel.null_degree(points.shape[1]) >= 0:
        raise UsageError("C_γ is infinite while γ(0) is. Give the power law a cutoff.")
    flow = LFPFlow(kernel, x, y)
    prediction, truth = flow.limit(x_test), as_targets(y_test, test_points)
    if prediction.shape != truth.shape:
        raise UsageError(f"y has {prediction.shape[1]} outputs, but y_test has {truth.shape[1]}.")
    target_energy = flow.energy() if energy is None else energy
    constant = 2 * float(kernel.diagonal(torch.cat([points, test_points])).max())
    return ErrorBound(
        bound=target_energy * constant * (2 + 4 * math.sqrt(2 * math.log(4 / delta))) / math.sqrt(len(points)),
        test_error=float((prediction - truth).square().sum(1).mean()),
        energy=target_energy,
        estimated=energy is None,
        constant=constant,
    )
