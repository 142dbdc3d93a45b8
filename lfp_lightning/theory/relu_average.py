"""The tangent kernel of Eq. 5 with ReLU, averaged over the neurons' initial distribution.

With ``s = u·x`` for the direction u of w, and ``on`` the event that a neuron is active at both points,

    K = A ⟨(s + c)(s′ + c) on⟩ + B ⟨on⟩ + C ⟨(x·x′ − s s′) on⟩,

where ``A = ⟨a² + r²⟩``, ``B = ⟨a² r²⟩`` and ``C = ⟨a²⟩``. The last term is the rotation of w, which Eq. 8 drops.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lfp_lightning.theory.kernel import distances
from lfp_lightning.theory.sphere import coordinate_rule


class Moments(NamedTuple):
    """The moments of the initial weights: ``A = ⟨a² + r²⟩``, ``B = ⟨a² r²⟩`` and ``C = ⟨a²⟩``."""

    cubic: float
    linear: float
    rotation: float


def uniform_bias_terms(moments: Moments, bias_range: float, dimension: int) -> dict[str, float]:
    """Eq. 8 in real space, as the coefficients of 1, x·x′, δ and δ³, where δ = ‖x − x′‖."""
    mean_slope = _mean_absolute_coordinate(dimension)
    return {
        "constant": moments.cubic * bias_range**2 / 6 + moments.linear / 2,
        "bilinear": moments.cubic / (2 * dimension),
        "linear": -moments.linear * mean_slope / (4 * bias_range),
        "cubic": moments.cubic * mean_slope / (12 * bias_range * (dimension + 1)),
    }


def _mean_absolute_coordinate(dimension: int) -> float:
    return math.exp(math.lgamma(dimension / 2) - math.lgamma((dimension + 1) / 2)) / math.sqrt(math.pi)


def uniform_bias_block(x: Tensor, x2: Tensor, moments: Moments, bias_range: float) -> Tensor:
    """The kernel matrix for c uniform on ``[−R, R]``, in a closed form that is exact while ``R ≥ ‖x‖``."""
    d = x.shape[1]
    terms = uniform_bias_terms(moments, bias_range, d)
    delta = distances(x, x2)
    inner = x @ x2.T
    # The rotation adds C (d − 1) x·x′ / 2d − turn · δ (d x·x′ − (x·e)(x′·e)), with e = (x − x′) / δ, and
    # 4 δ² (x·e)(x′·e) = (‖x‖² − ‖x′‖²)² − δ⁴.
    rotation = moments.rotation if d > 1 else 0.0
    turn = rotation * _mean_absolute_coordinate(d) / (4 * bias_range * (d + 1))
    slope = torch.addcmul(delta.new_tensor(terms["linear"]), delta, delta, value=terms["cubic"] - turn / 4)
    if rotation:
        slope.add_(inner, alpha=-turn * d)
    block = inner.mul_(terms["bilinear"] + rotation * (d - 1) / (2 * d)).add_(terms["constant"]).addcmul_(slope, delta)
    if rotation:
        norm_gap = x.square().sum(1, keepdim=True) - x2.square().sum(1)
        block.addcdiv_(norm_gap.square_(), delta.clamp_(min=1e-15 * bias_range), value=turn / 4)
    return block


def gaussian_bias_nodes(reach: float, dimension: int, bias_std: float) -> tuple[int, int]:
    """The numbers of quadrature nodes for u's two components, for points within ``reach`` of the origin."""
    detail = math.ceil(3 * reach / bias_std * min(1.0, 4 / math.sqrt(dimension)))
    return (1, 1) if dimension == 1 else (14 + detail, 2 if dimension == 2 else 4 + detail)


def gaussian_bias_block(x: Tensor, x2: Tensor, moments: Moments, bias_std: float) -> Tensor:
    """The kernel matrix for c from N(0, σ²): closed in c, and by quadrature over two components of u."""
    d = x.shape[1]
    inner = x @ x2.T

    def integrand(s: Tensor, s2: Tensor) -> Tensor:
        low = torch.minimum(s, s2)
        active = torch.special.ndtr(low / bias_std)
        edge = torch.exp(-0.5 * (low / bias_std).square()) * (bias_std / math.sqrt(2 * math.pi))
        ramps = (s * s2 + bias_std**2) * active + torch.maximum(s, s2) * edge
        return moments.cubic * ramps + (moments.linear + moments.rotation * (inner - s * s2)) * active

    if d == 1:
        return (integrand(x, x2.T) + integrand(-x, -x2.T)) / 2

    # Each pair has its own frame, x = (along, across) and x′ = (along − δ, across), which puts the integrand's kink at
    # the boundary between two hemispheres. At δ = 0 any frame will do.
    delta = distances(x, x2)
    norms, norms2 = x.norm(dim=1, keepdim=True), x2.norm(dim=1)
    along = ((delta.square() + norms.square() - norms2.square()) / (2 * delta)).nan_to_num(0.0).clamp(-norms, norms)
    across = (norms.square() - along.square()).clamp(min=0).sqrt()
    angle_count, cross_count = gaussian_bias_nodes(float(max(norms.max(), norms2.max())), d, bias_std)
    cross_nodes, harmonics = coordinate_rule(d - 1, cross_count, x)
    nodes, weights = np.polynomial.legendre.leggauss(angle_count)
    angles = (nodes + 1) / 2 * min(math.pi / 2, 7 / math.sqrt(d))
    weights = weights * np.cos(angles) ** (d - 2)
    block = torch.zeros_like(inner)
    for angle, weight in zip(angles, weights / (2 * weights.sum()), strict=True):
        for cross_node, cross_weight in zip(cross_nodes, harmonics[0], strict=True):
            s = math.sin(angle) * along + math.cos(angle) * cross_node * across
            s2 = s - math.sin(angle) * delta
            block += weight * cross_weight * (integrand(s, s2) + integrand(-s, -s2))
    return block
