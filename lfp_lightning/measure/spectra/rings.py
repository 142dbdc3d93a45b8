"""The FFT of values on a regular grid, averaged over rings of equal ‖ξ‖."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.bands.boxes import GridBox
from lfp_lightning.measure.spectra.bands.series import SeriesSplitter
from lfp_lightning.measure.spectra.basis import Basis
from lfp_lightning.measure.spectra.lattice import Lattice

_VALUES_AT_ONCE = 1 << 18


class _Rings(Basis):
    name = "fft"

    def __init__(self, shape: Sequence[int], spacings: Sequence[float]) -> None:
        self._shape = tuple(shape)
        axes = [
            2 * math.pi * torch.fft.fftfreq(n, h, dtype=torch.float64) for n, h in zip(shape, spacings, strict=True)
        ]
        radius = torch.stack(torch.meshgrid(*axes, indexing="ij")).norm(dim=0).flatten()
        width = min(float(axis[1].abs()) for axis in axes)
        rings, self._ring_of, self._members = (radius / width).round().unique(return_inverse=True, return_counts=True)
        self.grid = width * rings[1:]

    def _ring_amplitudes(self, fields: Tensor) -> Tensor:
        """The root mean square coefficient in each ring, (G, channels), of ``fields`` (samples, channels, *shape)."""
        dims, at_once = tuple(range(2, fields.ndim)), max(1, _VALUES_AT_ONCE // fields[0].numel())
        squares = (
            torch.fft.fftn(part, dim=dims, norm="forward").abs().square().sum(0) for part in fields.split(at_once)
        )
        power = (reduce(torch.add, squares) / len(fields)).flatten(1).T
        total = power.new_zeros(len(self._members), power.shape[1]).index_add_(0, self._ring_of, power)
        return (total / self._members[:, None])[1:].sqrt().to(torch.complex128)


class GridBasis(_Rings):
    """The FFT basis of inputs on a grid, such as a coordinate network's. On a line each band is one coefficient.

    Holes are filled from the slowest waves, and what those leave out leaks as noise.
    """

    def __init__(self, lattice: Lattice) -> None:
        super().__init__(lattice.shape, lattice.spacings)
        self._order = lattice.nodes.argsort()
        self._holes = None if lattice.complete else SeriesSplitter(GridBox(lattice))
        on_a_line = len(lattice.shape) == 1
        self.axis_label = f"{'frequency' if on_a_line else 'ring frequency'} (radians per input unit)"
        # The FFT counts phase from the first point, and the projection from the centre.
        self._to_centre = torch.exp(1j * self.grid * lattice.spacings[0] * lattice.nodes.double().mean())[:, None]
        repeats = lattice.nodes.unique(return_counts=True)[1].double() / len(lattice.nodes)
        if (leak := float(repeats.square().sum()) - 1 / lattice.size) > 1e-9 / lattice.size:
            self.noise_variance, self.noise_terms = torch.full_like(self.grid, leak), self._members[1:].double()

    def leaking(self, values: Tensor) -> Tensor:
        if self._holes is None:
            return values
        return values * (self._holes.completed(values.T)[1] / values.square().mean(0)).nan_to_num(0.0).sqrt()

    def bands(self, values: Tensor) -> Tensor:
        ordered = values[self._order] if self._holes is None else self._holes.completed(values.T)[0].T
        if len(self._shape) == 1:
            return torch.fft.rfft(ordered, dim=0, norm="forward")[1:] * self._to_centre
        return self._ring_amplitudes(ordered.T.reshape(1, -1, *self._shape))


class AxesBasis(_Rings):
    """The FFT basis of targets that are series, images or volumes of ``shape``, with rings averaged over the samples.

    Its values are (n, channels × elements), with the elements running fastest.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape, (1.0,) * len(shape))
        element = {1: "step", 2: "pixel"}.get(len(shape), "voxel")
        self.axis_label = f"{'ring ' * (len(shape) > 1)}frequency (radians per {element})"

    def bands(self, values: Tensor) -> Tensor:
        return self._ring_amplitudes(values.reshape(len(values), -1, *self._shape))
