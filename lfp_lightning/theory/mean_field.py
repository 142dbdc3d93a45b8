"""The top Lyapunov exponent in the limit of infinite width, where every pre-activation is Gaussian."""

import math

import torch
from scipy.optimize import brentq

from lfp_lightning.core.errors import UsageError
from lfp_lightning.theory.nonlinearities import Activation, activation_function

# Many even cells rather than Gauss-Hermite nodes, because ReLU and hard tanh have kinks.
_CELLS, _REACH = 2**15, 8.0
# The variance tends to 0 or to ∞ where it has no fixed point between these.
_LOG_VARIANCES = (-40.0, 40.0)


def mean_field_exponent(gain: float, bias_std: float = 0.0, *, activation: Activation = "tanh") -> float:
    """The top Lyapunov exponent at infinite width, ½ ln χ₁.

    χ₁ = gain² E σ′(√q z)² at the fixed point q = gain² E σ(√q z)² + bias_std², for z ~ N(0, 1). A network of width w
    lies O(1/w) below that exponent, which near the edge of chaos is enough to change the sign.

    Args:
        gain: The weights' standard deviation, times √width.
        bias_std: The biases' standard deviation.
        activation: σ, by name or as a function.

    Returns:
        The top exponent at infinite width, in nats per layer.

    Example:
        >>> round(mean_field_exponent(1.5), 3)
        0.065
    """
    if not gain > 0 or not bias_std >= 0:
        raise UsageError(f"gain must be positive and bias_std not negative, and they are {gain} and {bias_std}.")
    function = activation_function(activation)
    with torch.inference_mode(False), torch.enable_grad():
        z = (torch.arange(_CELLS, dtype=torch.float64) + 0.5) * (2 * _REACH / _CELLS) - _REACH
        weights = (-z.square() / 2).softmax(0)

        def surplus(log_variance: float) -> float:
            mapped = gain**2 * weights @ function(math.exp(log_variance / 2) * z).square() + bias_std**2
            return mapped.item() / math.exp(log_variance) - 1

        low, high = _LOG_VARIANCES
        fixed = low if surplus(low) <= 0 else high if surplus(high) >= 0 else brentq(surplus, low, high, xtol=1e-9)
        preactivation = (math.exp(fixed / 2) * z).requires_grad_()
        (slope,) = torch.autograd.grad(function(preactivation).sum(), preactivation)
        return (gain**2 * weights @ slope.square()).log().item() / 2
