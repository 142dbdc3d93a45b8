"""Scale a network's weights until its top Lyapunov exponent has a chosen value."""

import math
from collections.abc import Iterator
from functools import cache

import torch
from scipy.optimize import brentq
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.measure.jacobians.layers import Network
from lfp_lightning.measure.jacobians.lyapunov import Method, chain_for, lyapunov_exponents, measuring

_LOG_FACTOR_LIMIT = math.log(1e4)


def rescale_to_exponent(
    network: Network, x: Tensor, exponent: float = 0.0, *, method: Method = "auto", tolerance: float = 2e-3
) -> float:
    """Multiply the layers' weights, in place, by the one factor c at which λ₁(c) = ``exponent``, and return c.

    Weight matrices and convolution kernels are scaled; biases and normalisation layers are not. The exponent is the
    one of :func:`lyapunov_exponents`, so BatchNorm counts as in evaluation mode.

    Args:
        network: As for :func:`lyapunov_exponents`.
        x: Typical inputs, of shape ``(n, ...)``.
        exponent: The wanted top exponent, in nats per layer: 0 is the edge of chaos, and below it is order.
        method: The estimator that should read ``exponent`` afterwards.
        tolerance: How closely.

    Raises:
        ValueError: If no factor from 10⁻⁴ to 10⁴ gives that exponent. The weights are then unchanged.

    Example:
        >>> layer = torch.nn.Linear(1, 1)
        >>> layer.weight.data.fill_(4.0).item()
        4.0
        >>> round(rescale_to_exponent([layer] * 5, torch.ones(2, 1)), 2)
        0.25
    """
    if not math.isfinite(exponent) or not tolerance > 0:
        raise UsageError(f"exponent must be finite and tolerance positive, and they are {exponent} and {tolerance}.")
    network = list(network) if isinstance(network, Iterator) else network
    with measuring(network, x):
        originals = {weight: weight.detach().clone() for weight in chain_for(network, x).weights}
    if not originals:
        raise UsageError("The layers have no weight matrices to scale. Pass modules, not functions that call them.")

    def scale(log_factor: float) -> None:
        with torch.no_grad():
            for weight, original in originals.items():
                weight.copy_(original * math.exp(log_factor))

    seen: list[float] = []

    @cache
    def excess(log_factor: float) -> float:
        scale(log_factor)
        seen.append(lyapunov_exponents(network, x, method=method).exponents[0].item())
        difference = max(seen[-1] - exponent, -_LOG_FACTOR_LIMIT)  # finite, even for a dead network
        return 0.0 if abs(difference) <= tolerance else difference

    try:
        # Without saturation λ₁(c) = λ₁(1) + log c, so the first step is exact for linear and bias-free ReLU layers.
        near, step = 0.0, -excess(0.0)
        far = step
        while excess(far) * excess(near) > 0 and abs(far) < _LOG_FACTOR_LIMIT:
            step *= 2
            near, far = far, max(-_LOG_FACTOR_LIMIT, min(far + step, _LOG_FACTOR_LIMIT))
        root = brentq(excess, near, far, disp=False) if excess(far) * excess(near) < 0 else far
        if excess(root):
            nearest = min(seen, key=lambda value: abs(value - exponent))
            raise NotApplicableError(
                f"No common factor gives the exponent {exponent:g}; the nearest was {nearest:.4g}. Normalisation, skip "
                "connections and dead units limit its range, and few inputs make it jump: choose another exponent, "
                "more inputs or a larger tolerance. The weights are unchanged."
            )
    except BaseException:
        scale(0.0)
        raise
    scale(root)
    return math.exp(root)
