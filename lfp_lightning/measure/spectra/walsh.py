"""The Walsh-Hadamard spectrum of a function of Boolean inputs.

With inputs read as ±1, the coefficient of a set S of inputs is (1/n) Σⱼ yⱼ Πᵢ∈S xⱼᵢ. The amplitude at degree k is the
root of the summed squares over all sets of size k.
"""

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.basis import Basis

MOST_INPUTS = 20


def cube_corners(x: Tensor) -> Tensor | None:
    """Each row's corner as an integer, if every column of ``x`` (n, d) takes exactly two values."""
    if not 2 <= x.shape[1] <= MOST_INPUTS:
        return None
    low, high = x == x.amin(0), x == x.amax(0)
    if not (low ^ high).all():
        return None
    return (low.long() << torch.arange(x.shape[1])).sum(1)


class WalshBasis(Basis):
    """The Walsh basis, with a band for each degree from 1 to d.

    On the whole cube the spectrum is exact; on a sample each coefficient carries noise.
    """

    name = "walsh"
    axis_label = "Walsh degree (inputs that interact)"

    def __init__(self, corners: Tensor, dimension: int) -> None:
        self._corners, self._dimension = corners, dimension
        self._degree = torch.zeros(1, dtype=torch.long)
        for _ in range(dimension):
            self._degree = torch.cat([self._degree, self._degree + 1])
        self.grid = torch.arange(1, dimension + 1, dtype=torch.float64)
        if not len(corners) == len(corners.unique()) == 1 << dimension:
            self.noise_terms = self._degree.bincount()[1:].double()
            self.noise_variance = self.noise_terms / len(corners)

    def bands(self, values: Tensor) -> Tensor:
        return self.energies(values).sqrt().to(torch.complex128)

    def energies(self, values: Tensor) -> Tensor:
        """The summed squared coefficients of ``values`` (n, outputs) at each degree from 1, (d, outputs)."""
        outputs = values.shape[1]
        table = values.new_zeros(len(self._degree), outputs).index_add_(0, self._corners, values / len(values))
        for bit in range(self._dimension):
            plus, minus = table.view(-1, 2, outputs << bit).unbind(1)
            table = torch.stack([plus + minus, plus - minus], dim=1)
        energy = values.new_zeros(self._dimension + 1, outputs)
        energy.index_add_(0, self._degree, table.view(-1, outputs).square())
        return energy[1:]

    def label(self, frequency: float) -> str:
        return f"degree {frequency:.0f}"
