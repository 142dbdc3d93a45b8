"""The FFT of values on a regular grid, averaged over rings of equal ‖ξ‖."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.basis import Basis

_FEWEST_POINTS_ON_AN_AXIS = 4
_MOST_AXES = 4
# How far a point may lie from its node, in grid spacings. float32 coordinates are far closer than this.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Lattice:
    """An evenly spaced grid, and the flat index of each point's node on it."""

    shape: tuple[int, ...]
    spacings: tuple[float, ...]
    nodes: Tensor

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def complete(self) -> bool:
        """Whether every node holds exactly one point."""
        return len(self.nodes) == self.size == len(self.nodes.unique())


def find_lattice(x: Tensor) -> Lattice | None:
    """The grid on which all the points ``x`` (n, d) lie, in any order, if there is one."""
    if x.shape[1] > _MOST_AXES:
        return None
    shape, spacings, nodes = [], [], torch.zeros(len(x), dtype=torch.long)
    for column in x.T:
        levels = column.unique()
        if len(levels) < _FEWEST_POINTS_ON_AN_AXIS:
            return None
        span = float(levels[-1] - levels[0])
        intervals = round(span / float(levels.diff().min()))
        position = (column - levels[0]) * (intervals / span)
        if intervals >= 1 << 20 or (position - position.round()).abs().max() > _TOLERANCE:
            return None
        shape.append(intervals + 1)
        spacings.append(span / intervals)
        nodes = nodes * shape[-1] + position.round().long()
    return Lattice(tuple(shape), tuple(spacings), nodes)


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
        """``fields`` (samples, channels, *shape) to the root mean square coefficient in each ring, (G, channels)."""
        coefficients = torch.fft.fftn(fields, dim=tuple(range(2, fields.ndim)), norm="forward")
        power = coefficients.abs().square().mean(0).flatten(1).T
        total = power.new_zeros(len(self._members), power.shape[1]).index_add_(0, self._ring_of, power)
        return (total / self._members[:, None])[1:].sqrt().to(torch.complex128)


class GridBasis(_Rings):
    """For inputs that fill a grid, as a coordinate network's do. On a line each band is one complex coefficient."""

    def __init__(self, lattice: Lattice) -> None:
        super().__init__(lattice.shape, lattice.spacings)
        self._order = lattice.nodes.argsort()
        on_a_line = len(lattice.shape) == 1
        self.axis_label = f"{'frequency' if on_a_line else 'ring frequency'} (radians per input unit)"
        # The FFT counts phase from the first point, and the projection from the centre.
        self._to_centre = torch.exp(0.5j * self.grid * lattice.spacings[0] * (lattice.size - 1))[:, None]

    def bands(self, values: Tensor) -> Tensor:
        ordered = values[self._order]
        if len(self._shape) == 1:
            return torch.fft.rfft(ordered, dim=0, norm="forward")[1:] * self._to_centre
        return self._ring_amplitudes(ordered.T.reshape(1, -1, *self._shape))


class ImageBasis(_Rings):
    """For targets that are themselves images (n, channels, height, width); the rings are averaged over the images."""

    axis_label = "ring frequency (radians per pixel)"

    def __init__(self, height: int, width: int) -> None:
        super().__init__((height, width), (1.0, 1.0))

    def bands(self, values: Tensor) -> Tensor:
        return self._ring_amplitudes(values.reshape(len(values), -1, *self._shape))
