"""Initial values for the neurons of Eq. 5."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.quasirandom import SobolEngine

from lfp_lightning.core.errors import UsageError
from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel

Sampling = Literal["sobol", "independent"]


def draw_neurons(
    law: TwoLayerKernel, count: int, in_features: int, out_features: int, sampling: Sampling
) -> tuple[Tensor, Tensor, Tensor]:
    """``a (count, out_features)``, ``w (count, in_features)`` and ``c (count,)`` from the law that the kernel averages.

    Sobol points bring a layer's kernel to its infinite-width value faster than the 1/√count of independent draws.
    """
    if sampling not in ("sobol", "independent"):
        raise UsageError(f"sampling must be 'sobol' or 'independent', but is {sampling!r}.")
    gaussian = law.magnitudes == "gaussian"
    # One evenly spread angle covers the circle better than two Gaussians do.
    by_angle = in_features == 2 and not gaussian
    sizes = [1, 1 if by_angle else in_features, out_features]
    for_c, for_w, for_a = _unit_cube(count, sum(sizes), sampling).split(sizes, dim=1)

    c = torch.special.ndtri(for_c) if law.biases == "gaussian" else 2 * for_c - 1
    a = torch.special.ndtri(for_a) if gaussian else torch.where(for_a < 0.5, -1.0, 1.0).double()
    if by_angle:
        w = torch.cat([torch.cos(2 * math.pi * for_w), torch.sin(2 * math.pi * for_w)], dim=1)
    else:
        w = torch.special.ndtri(for_w)
        w = w / math.sqrt(in_features) if gaussian else F.normalize(w, dim=1)
    dtype = torch.get_default_dtype()
    return (law.a_scale * a).to(dtype), (law.w_scale * w).to(dtype), (law.bias_range * c[:, 0]).to(dtype)


def _unit_cube(count: int, dimension: int, sampling: Sampling) -> Tensor:
    """Points strictly inside (0, 1)^dimension, none of them on a mid-plane, seeded from torch's global generator."""
    cells = 2**SobolEngine.MAXBIT
    points = (torch.randint(cells, (count, dimension), dtype=torch.float64) + 0.5) / cells
    if sampling == "sobol":
        # Coordinates past the engine's last keep their independent draws.
        engine = SobolEngine(min(dimension, SobolEngine.MAXDIM), scramble=True, seed=int(torch.randint(cells, ())))
        # The engine keeps its first point in the default dtype, where it may round up to 1.
        drawn = engine.draw(count, dtype=torch.float64).clamp(max=1 - 1 / cells)
        points[:, : engine.dimension] = drawn + 0.5 / cells
    return points
