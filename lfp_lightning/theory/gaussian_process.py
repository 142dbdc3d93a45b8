"""Infinitely wide networks as Gaussian processes, before and after they are made to fit a sample.

Layer l computes zₗ = gainₗ Wₗ hₗ₋₁ / √fan-in + bias_stdₗ bₗ and hₗ = σ(zₗ), with W and b standard normal. The output is
the last z.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError, UsageError

# The trapezoid rule, whose error falls exponentially with the number of nodes for a smooth activation.
_NODES_PER_DEVIATION, _REACH = 4, 7.0
_SMOOTH = {
    "tanh": (torch.tanh, lambda value: 1 - value.square()),
    "sigmoid": (torch.sigmoid, lambda value: value * (1 - value)),
}


class WideKernels(NamedTuple):
    """The covariance K of the output at initialisation, and the tangent kernel Θ, each of shape ``(n, n)``."""

    nngp: Tensor
    ntk: Tensor


class Gaussian(NamedTuple):
    """A Gaussian law: its ``mean`` ``(m, ...)``, like the targets, and the ``covariance`` ``(m, m)`` of each output."""

    mean: Tensor
    covariance: Tensor


def wide_kernels(
    x: Tensor, gains: Sequence[float], bias_stds: Sequence[float], activation: str = "relu"
) -> WideKernels:
    """The NNGP kernel K and the tangent kernel Θ of an infinitely wide network.

    Kₗ = gainₗ² E[σ(z) σ(z′)] + bias_stdₗ² and Θₗ = Kₗ + gainₗ² E[σ′(z) σ′(z′)] Θₗ₋₁, with (z, z′) ~ N(0, Kₗ₋₁).

    Args:
        x: Inputs of shape ``(n, d)``.
        gains: One for each layer, the readout included.
        bias_stds: Likewise.
        activation: ``"relu"``, ``"tanh"``, ``"sigmoid"`` or ``"linear"``.

    Returns:
        K as ``nngp`` and Θ as ``ntk``, each of shape ``(n, n)``.
    """
    if x.ndim != 2 or not gains or len(gains) != len(bias_stds):
        raise UsageError("x must have shape (n, d), and gains and bias_stds one entry for each layer.")
    if activation not in ("relu", "linear", *_SMOOTH):
        raise UsageError(f"Wide kernels are known for relu, tanh, sigmoid and linear, not for {activation!r}.")
    x = x.double()
    nngp = ntk = gains[0] ** 2 * x @ x.T / x.shape[1] + bias_stds[0] ** 2
    for gain, bias_std in zip(gains[1:], bias_stds[1:], strict=True):
        values, slopes = _expectations(nngp, activation)
        nngp = gain**2 * values + bias_std**2
        ntk = nngp + gain**2 * slopes * ntk
    return WideKernels(nngp, ntk)


def nngp_posterior(kernels: WideKernels, y: Tensor, *, noise_variance: float = 0.0) -> Gaussian:
    """The NNGP posterior: the law of wide networks that fit by chance, or whose last layer alone was trained.

    It is N(K₊ₓ Kₓₓ⁻¹ y, K₊₊ − K₊ₓ Kₓₓ⁻¹ Kₓ₊). The kernels' first ``len(y)`` points x are the sample, and the result
    describes the others, +. A tolerance τ on the fit acts, to second order, as a ``noise_variance`` of τ²/3.

    Args:
        kernels: Of the sample's points, then the queries.
        y: The sample's targets.
        noise_variance: Of the noise allowed on the targets.

    Returns:
        The mean and covariance of the outputs at the queries.

    Example:
        >>> kernels = wide_kernels(torch.tensor([[-1.0], [1.0], [3.0]]), gains=[1, 2**0.5], bias_stds=[1, 0])
        >>> y = torch.tensor([1.0, -0.5])
        >>> round(nngp_posterior(kernels, y).mean.item(), 4), round(ntk_ensemble(kernels, y).mean.item(), 4)
        (-1.4756, -1.2984)
    """
    noisy = kernels.nngp.clone()
    noisy.diagonal()[: len(y)] += noise_variance
    return _corrected(noisy, noisy, y)


def ntk_ensemble(kernels: WideKernels, y: Tensor) -> Gaussian:
    """The law of wide networks with all layers trained by gradient descent.

    It is N(Θ₊ₓ Θₓₓ⁻¹ y, B K Bᵀ), with B = [−Θ₊ₓ Θₓₓ⁻¹, I]. This is no Gaussian process conditioned on the sample,
    neither with K nor with Θ. Points are as in :func:`nngp_posterior`.

    Args:
        kernels: Of the sample's points, then the queries.
        y: The sample's targets.

    Returns:
        The mean and covariance of the outputs at the queries.
    """
    return _corrected(kernels.nngp, kernels.ntk, y)


def _corrected(prior: Tensor, kernel: Tensor, y: Tensor) -> Gaussian:
    """The law of f + (the kernel's interpolant of y − f), for f ~ N(0, prior)."""
    s = len(y)
    if not 0 < s < len(kernel):
        raise UsageError(f"The kernels have {len(kernel)} points: the {s} of the sample must come first, then queries.")
    if torch.linalg.matrix_rank(kernel[:s, :s], hermitian=True) < s:
        raise NotApplicableError("The kernel is singular on the sample. Remove repeated inputs, or allow some noise.")
    weights = torch.linalg.solve(kernel[:s, :s], kernel[:s, s:]).T
    b = torch.cat([-weights, torch.eye(len(weights), dtype=weights.dtype, device=weights.device)], dim=1)
    return Gaussian(weights @ y.to(weights), b @ prior @ b.T)


def _expectations(covariance: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """E[σ(z) σ(z′)] and E[σ′(z) σ′(z′)] for every pair."""
    if activation == "linear":
        return covariance, torch.ones_like(covariance)
    deviation = covariance.diagonal().sqrt()
    scale = deviation[:, None] * deviation
    cosine = (covariance / scale.where(scale > 0, 1.0)).clamp(-1, 1).fill_diagonal_(1)
    sine = (1 - cosine.square()).sqrt()
    if activation == "relu":
        both_active = (math.pi - cosine.acos()) / (2 * math.pi)
        return scale * (sine / (2 * math.pi) + both_active * cosine), both_active * (scale > 0)
    function, slope_from_value = _SMOOTH[activation]
    count = 2 * math.ceil(_REACH * _NODES_PER_DEVIATION * max(1.0, deviation.max().item())) + 1
    nodes = torch.linspace(-_REACH, _REACH, count, dtype=covariance.dtype, device=covariance.device)
    weights = (-nodes.square() / 2).softmax(0)
    values, slopes = torch.zeros_like(covariance), torch.zeros_like(covariance)
    for node, weight in zip(nodes, weights, strict=True):
        first = function(deviation[:, None] * node)
        second = function(deviation[:, None] * (cosine[..., None] * node + sine[..., None] * nodes))
        values += weight * first * (second @ weights)
        slopes += weight * slope_from_value(first) * (slope_from_value(second) @ weights)
    return (values + values.T) / 2, (slopes + slopes.T) / 2
