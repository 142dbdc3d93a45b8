"""Exact Lyapunov exponents of networks of any finite width w whose weights are independent N(0, gain²/w).

A Gaussian matrix looks the same in every basis, so in each layer the i-th direction grows by an independent factor
gain/√w · χ with w − i + 1 degrees of freedom (Newman, 1986). ψ is the digamma function.
"""

import math

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from lfp_lightning.core.errors import UsageError


def gaussian_exponents(width: int, gain: float = 1.0, *, slope: float = 1.0) -> Tensor:
    """The Lyapunov exponents of a product of Gaussian matrices, of shape ``(width,)``.

    λᵢ = ln(gain |slope| / √w) + (ln 2 + ψ((w − i + 1)/2))/2. These are the exponents of a linear network, and of a
    bias-free one at the origin, where σ′(0) = ``slope``.

    Example:
        >>> gaussian_exponents(4).round(decimals=5).tolist()
        [-0.13518, -0.32833, -0.63518, -1.32833]
    """
    _check(width, gain * abs(slope))
    return math.log(gain * abs(slope) / math.sqrt(width)) + torch.from_numpy(_mean_log_chi(np.arange(width, 0, -1)))


def gaussian_standard_errors(width: int, depth: int) -> Tensor:
    """√(ψ′((w − i + 1)/2) / 4L): the spread of each QR estimate over networks of depth L, of shape ``(width,)``."""
    _check(width, 1.0)
    return torch.from_numpy(np.sqrt(special.polygamma(1, np.arange(width, 0, -1) / 2) / (4 * depth)))


def stability_threshold(width: int, *, slope: float = 1.0) -> float:
    """√(w/2) exp(−ψ(w/2)/2) / |slope|: the gain below which the origin of a bias-free network attracts.

    Args:
        width: w, the units in each layer.
        slope: The activation's, at zero.

    Example:
        >>> round(stability_threshold(2), 3), round(stability_threshold(1000), 3)
        (1.335, 1.001)
    """
    return math.exp(-gaussian_exponents(width, slope=slope)[0].item())


def relu_exponent(width: int, gain: float = math.sqrt(2)) -> float:
    """The top exponent of a ReLU network given that it survives, with no biases or symmetric ones.

    It is the law above, averaged over the number of active units, which is binomial and at least one.

    Args:
        width: w, the units in each layer.
        gain: The weights' standard deviation, times √w.

    Example:
        >>> round(relu_exponent(8), 3)
        -0.199
    """
    _check(width, gain)
    active = np.arange(1, width + 1)
    mean = np.average(_mean_log_chi(active), weights=stats.binom.pmf(active, width, 0.5))
    return math.log(gain / math.sqrt(width)) + float(mean)


def collapse_probability(width: int, depth: int) -> float:
    """1 − (1 − 2⁻ʷ)ᴸ: the chance that a bias-free ReLU network maps a given non-zero input to zero (Example 2).

    Args:
        width: w, the units in each layer.
        depth: L, the number of layers.

    Example:
        >>> round(collapse_probability(2, 2), 6)
        0.4375
    """
    _check(width, 1.0)
    return -math.expm1(depth * math.log1p(-(2.0**-width)))


def _mean_log_chi(degrees: np.ndarray) -> np.ndarray:
    return (math.log(2) + special.digamma(degrees / 2)) / 2


def _check(width: int, scale: float) -> None:
    if width < 1 or not scale > 0:
        raise UsageError(f"The width must be at least 1, the gain positive and the slope non-zero; got width {width}.")
