"""The tangent kernel of Eq. 5 with ``σ(z) = offset + gain·tanh(steepness·z)``, averaged over the initial neurons.

With ``s = u·x`` for the direction u of w, and σ and σ′ taken at ``r (s + c)``,

    K = ⟨σσ⟩ + ⟨a²⟩ ⟨σ′σ′ (r² + (s + c)(s′ + c) + x·x′ − s s′)⟩,

where ``x·x′ − s s′`` is the rotation of w. Each product is averaged over u by the Funk–Hecke formula, in any dimension,
and over c and r by Gauss quadrature. All three converge geometrically, because σ is analytic.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.special
import scipy.stats
import torch
from torch import Tensor

from lfp_lightning.theory.sphere import coordinate_rule, zonal_polynomials

_MAX_ENTRIES = 2**20


class Sigmoidal(NamedTuple):
    offset: float
    gain: float
    steepness: float


SIGMOIDALS = {"tanh": Sigmoidal(0.0, 1.0, 1.0), "sigmoid": Sigmoidal(0.5, 0.5, 0.5)}


def radius_rule(w_scale: float, gaussian: bool, dimension: int) -> list[tuple[float, float]]:
    """Nodes and weights for r = ‖w‖, which is fixed, or follows w ~ N(0, w_scale² / d)."""
    if not gaussian:
        return [(w_scale, 1.0)]
    law = scipy.stats.chi(dimension, scale=w_scale / math.sqrt(dimension))
    low, high = law.ppf([1e-10, 1 - 1e-10])
    nodes, weights = scipy.special.roots_legendre(32)
    radii = low + (high - low) * (nodes + 1) / 2
    weights = weights * law.pdf(radii)
    return list(zip(radii.tolist(), (weights / weights.sum()).tolist(), strict=True))


def _harmonic_count(sharpness: float, dimension: int) -> int:
    return 2 if dimension == 1 else 8 + math.ceil(7 * sharpness * min(1.0, 4 / math.sqrt(dimension)))


def _bias_count(sharpness: float, gaussian: bool) -> int:
    return 21 + math.ceil(40 * sharpness) if gaussian else 8 + math.ceil(10 * sharpness)


def smooth_terms(
    shape: Sigmoidal, radii: list[tuple[float, float]], reach: float, dimension: int, bias_range: float, gaussian: bool
) -> int:
    """The number of terms that the quadrature sums for one pair of points within ``reach`` of the origin."""
    sharpnesses = (shape.steepness * radius for radius, _ in radii)
    return sum(_harmonic_count(k * reach, dimension) * _bias_count(k * bias_range, gaussian) for k in sharpnesses)


def _bias_rule(bias_range: float, gaussian: bool, sharpness: float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for c that resolve features of width 1 / sharpness."""
    count = _bias_count(sharpness * bias_range, gaussian)
    if gaussian:
        nodes = np.linspace(-6.5, 6.5, count)
        weights = np.exp(-(nodes**2) / 2)
    else:
        nodes, weights = scipy.special.roots_legendre(count)
    return bias_range * nodes, weights / weights.sum()


def smooth_block(
    x: Tensor,
    x2: Tensor,
    shape: Sigmoidal,
    radii: list[tuple[float, float]],
    *,
    a_scale: float,
    bias_range: float,
    gaussian_bias: bool,
    rotation: bool,
) -> Tensor:
    d = x.shape[1]
    inner = x @ x2.T
    norms, norms2 = x.norm(dim=1), x2.norm(dim=1)
    cosine = (inner / torch.outer(norms, norms2)).nan_to_num(1.0).clamp(-1, 1)
    both = torch.cat([norms, norms2])
    block = torch.zeros_like(inner)
    for radius, share in radii:
        sharpness = shape.steepness * radius
        nodes, to_harmonics = coordinate_rule(d, _harmonic_count(sharpness * float(both.max()), d), x)
        s = (nodes[:, None] * both)[..., None]
        biases, weights = map(x.new_tensor, _bias_rule(bias_range, gaussian_bias, sharpness))
        chunk = max(1, _MAX_ENTRIES // s.numel())
        for c, weight in zip(biases.split(chunk), weights.split(chunk), strict=True):
            tanh = torch.tanh(sharpness * (s + c))
            slope = (a_scale * shape.gain * shape.steepness) * (1 - tanh.square())
            features = torch.stack([slope, shape.offset + shape.gain * tanh, (s + c) * slope, s * slope], dim=1)
            harmonics = torch.tensordot(to_harmonics, features * (share * weight).sqrt(), dims=1)
            for zonal, harmonic in zip(zonal_polynomials(cosine, d, len(nodes)), harmonics, strict=True):
                slopes, values, stretches, projections = harmonic[:, : len(x)] @ harmonic[:, len(x) :].mT
                term = values + stretches + radius**2 * slopes
                if rotation:
                    term += inner * slopes - projections
                block.addcmul_(zonal, term)
    return block


def smooth_line_gamma(
    frequencies: Tensor, shape: Sigmoidal, radii: list[tuple[float, float]], a_scale: float
) -> Tensor:
    """γ on a line, for biases of density 1. The three terms come from a, c and w."""
    gamma = torch.zeros_like(frequencies)
    for radius, share in radii:
        sharpness = shape.steepness * radius
        k = math.pi * frequencies / (2 * sharpness)
        stretch = (k / k.tanh() - 1).nan_to_num(0.0) * (a_scale / radius)
        transform = shape.gain * math.pi / (sharpness * k.sinh())
        gamma += share * transform.square() * (1 + (a_scale * frequencies).square() + stretch.square())
    return gamma
