"""The spectrum along one direction: F(ξ) = (1/n) Σⱼ yⱼ exp(−iξ p·xⱼ), for centred inputs."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from lfp_lightning.measure.spectra.basis import Basis
from lfp_lightning.measure.spectra.fourier import EvenFourierSum
from lfp_lightning.measure.spectra.lattice import find_lattice

_MOST_BANDS_ON_A_LINE = 256
_BANDS_OF_A_PROJECTION = 64
_OVERSAMPLING = 4
_LARGEST_DENSE_COVARIANCE = 256


def _top_eigenpair(product: Callable[[Tensor], Tensor], size: int, tolerance: float) -> tuple[float, Tensor]:
    operator = LinearOperator((size, size), lambda v: product(torch.from_numpy(v).flatten()).numpy(), dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(size)
    values, vectors = eigsh(operator, k=1, v0=start, ncv=12, tol=tolerance)
    return float(values[0]), torch.from_numpy(vectors[:, 0].copy())


def principal_direction(centred: Tensor) -> tuple[Tensor, str | None]:
    """The first principal direction of ``centred`` (n, d), and a remark if the sample does not pin it down."""
    n, d = centred.shape
    if d == 1 or not centred.any():
        return centred.new_ones(d) / d**0.5, None
    if d <= _LARGEST_DENSE_COVARIANCE:
        variances, directions = torch.linalg.eigh(centred.T @ centred)
        direction, first, second = directions[:, -1], float(variances[-1]), float(variances[-2])
    else:
        first, direction = _top_eigenpair(lambda v: (centred @ v) @ centred, d, tolerance=1e-12)
        # The second often sits in a crowd, where it converges slowly, and two digits of it are enough.
        second, _ = _top_eigenpair(lambda v: (centred @ v) @ centred - first * (direction @ v) * direction, d, 1e-2)
    direction = direction * direction[direction.abs().argmax()].sign()
    ratio = max(second / first, 0.0)
    # First-order perturbation: another sample turns the direction by about √(ratio/n) / (1 − ratio) radians.
    if ratio < 0.9 and math.sqrt(ratio / n) < 0.2 * (1 - ratio):
        return direction, None
    return direction, (
        f"The principal direction is ill-defined: the second variance is {ratio:.2f} of the first, so the spectrum's "
        "direction is an accident of the sample. Pass direction=, or rely on the low and high errors."
    )


class ProjectionBasis(Basis):
    """The Fourier basis of evenly spaced frequencies along the coordinates ``t`` (n,).

    On a line they are the bins of the interval that the points cover, since between those bins leakage moves a peak.
    The projection of a cloud has no sharp ends, and is sampled more finely.
    """

    name = "projection"

    def __init__(self, t: Tensor, *, on_a_line: bool) -> None:
        n = len(t)
        lattice = find_lattice(t[:, None]) if on_a_line else None
        even = lattice is not None and lattice.complete
        # The range of n points falls short of their interval: by one cell if even, and by two on average if scattered.
        spacing = 2 * math.pi / (float(t.max() - t.min()) * (n if even else n + 1) / (n - 1))
        if on_a_line:
            self._sum = EvenFourierSum(t, spacing, min(max(n // 2, 1), _MOST_BANDS_ON_A_LINE))
        else:
            self._sum = EvenFourierSum(t, spacing / _OVERSAMPLING, _BANDS_OF_A_PROJECTION)
        self.grid = self._sum.frequencies
        self.axis_label = f"frequency{'' if on_a_line else ' along the projection'} (radians per input unit)"
        if not even:
            self.noise_variance, self.noise_terms = torch.full_like(self.grid, 1 / n), torch.full_like(self.grid, 2)
        overlap = torch.exp(1j * self.grid[0] * t).mean().abs()
        self.resolved = bool(overlap < 0.2)

    def bands(self, values: Tensor) -> Tensor:
        return self._sum(values)
