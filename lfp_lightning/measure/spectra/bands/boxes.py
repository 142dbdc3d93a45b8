"""Fourier series on the box that holds some points: by an FFT on a grid, and a non-uniform FFT elsewhere."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.bands.splitter import octave_edges
from lfp_lightning.measure.spectra.lattice import Lattice, find_lattice, place_on_grid
from lfp_lightning.measure.spectra.nufft import modes_to_points, points_to_modes

# The finest wave on scattered points, in cycles across the box, by dimension. The sample must not set the edges.
_MOST_CYCLES = {1: 1024, 2: 128, 3: 16}
# A grid emptier than this is only the rounding of scattered points.
_MOST_NODES_A_POINT = 256
_MOST_NODES = 1 << 24


class Box(ABC):
    """P points in a box, and the waves that are periodic on it.

    Attributes:
        name: ``"grid"`` or ``"scattered"``.
        lengths: The box's sides, (d,).
        positions: Each point's place in it, between 0 and 1 along each side, (P, d).
        shape: How many waves there are along each side, in the FFT's order.
        edges: The band edges that suit the box, in radians per unit of length.
        complete: Whether the waves are orthogonal on the points.
    """

    name: str
    lengths: Tensor
    positions: Tensor
    shape: tuple[int, ...]
    edges: Tensor
    complete: bool = False

    @property
    def cycles(self) -> Tensor:
        """Each wave's cycles across the box, (K, d)."""
        sides = [torch.fft.fftfreq(size, 1 / size, dtype=torch.float64).round().long() for size in self.shape]
        return torch.stack(torch.meshgrid(*sides, indexing="ij"), -1).flatten(0, -2)

    @abstractmethod
    def analyse(self, values: Tensor) -> Tensor:
        """The mean over the points of ``values`` (S, P) times each conjugate wave, (S, K)."""

    @abstractmethod
    def synthesise(self, coefficients: Tensor) -> Tensor:
        """The real part of the series with ``coefficients`` (S, K) at the points, (S, P)."""

    @abstractmethod
    def mean_wave(self, cycles: Tensor) -> Tensor:
        """The mean over the points of the conjugate waves with ``cycles`` (..., d), which may lie beyond ``shape``."""

    @abstractmethod
    def with_points(self, points: Tensor) -> "Box | None":
        """The same box around other ``points`` (P, d), or None if they do not lie in it."""


class GridBox(Box):
    """Points on the nodes of a grid, which may have holes."""

    name = "grid"

    def __init__(self, lattice: Lattice) -> None:
        self.lattice, self.shape, self.complete = lattice, lattice.shape, lattice.complete
        sizes, spacings = (torch.tensor(part, dtype=torch.float64) for part in (lattice.shape, lattice.spacings))
        self.lengths = sizes * spacings
        self.positions = torch.stack(torch.unravel_index(lattice.nodes, lattice.shape), 1) / sizes
        nyquist = 2 * math.pi * (sizes // 2) / self.lengths
        self.edges = octave_edges(2 * math.pi / float(self.lengths.max()), float(nyquist.max()), float(nyquist.norm()))
        self._in_order = self.complete and bool((lattice.nodes.diff() == 1).all())
        self._dims = tuple(range(1, len(self.shape) + 1))

    @classmethod
    def of_shape(cls, shape: tuple[int, ...]) -> "GridBox":
        """The box of an array's elements, one unit apart."""
        return cls(Lattice(shape, (1.0,) * len(shape), (0.0,) * len(shape), torch.arange(math.prod(shape))))

    def analyse(self, values: Tensor) -> Tensor:
        filled = values
        if not self._in_order:
            filled = values.new_zeros(len(values), self.lattice.size).index_add_(1, self.lattice.nodes, values)
        return torch.fft.fftn((filled / values.shape[1]).reshape(-1, *self.shape), dim=self._dims).flatten(1)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        series = torch.fft.ifftn(coefficients.view(-1, *self.shape), dim=self._dims, norm="forward")
        return series.real.flatten(1)[:, self.lattice.nodes]

    def mean_wave(self, cycles: Tensor) -> Tensor:
        means = self.analyse(torch.ones_like(self.positions[:, 0])[None]).view(self.shape)
        return means[(cycles % torch.tensor(self.shape)).unbind(-1)]

    def with_points(self, points: Tensor) -> Box | None:
        lattice = place_on_grid(points, self.shape, self.lattice.spacings, self.lattice.origin)
        return None if lattice is None else GridBox(lattice)


class ScatteredBox(Box):
    """Points anywhere in a box of up to three dimensions. Waves finer than their mean spacing are left out."""

    name = "scattered"

    def __init__(self, points: Tensor, origin: Tensor, lengths: Tensor) -> None:
        count, dimension = points.shape
        self._origin, self.lengths, self.positions = origin, lengths, (points - origin) / lengths
        most = _MOST_CYCLES[dimension]
        self.shape = (2 * min(max(int((count ** (1 / dimension) - 1) / 2), 1), most) + 1,) * dimension
        finest = 2 * math.pi * most / lengths
        self.edges = octave_edges(2 * math.pi / float(lengths.max()), float(finest.max()))
        self._angles = (2 * math.pi * self.positions.T).contiguous()

    @classmethod
    def around(cls, points: Tensor) -> "ScatteredBox":
        """The box from which ``points`` (P, d) were drawn: on average their range falls two gaps short of it."""
        low, high = points.aminmax(dim=0)
        gap = (high - low) / (len(points) - 1)
        return cls(points, low - gap, high - low + 2 * gap)

    def analyse(self, values: Tensor) -> Tensor:
        return points_to_modes(self._angles, values, self.shape).flatten(1) / values.shape[1]

    def synthesise(self, coefficients: Tensor) -> Tensor:
        return modes_to_points(self._angles, coefficients.view(-1, *self.shape)).real

    def mean_wave(self, cycles: Tensor) -> Tensor:
        shape = (2 * int(cycles.max()) + 1,) * len(self.shape)
        sums = points_to_modes(self._angles, torch.ones_like(self._angles[:1]), shape)[0]
        return sums[cycles.unbind(-1)] / len(self.positions)

    def with_points(self, points: Tensor) -> Box | None:
        box = ScatteredBox(points, self._origin, self.lengths)
        return box if box.positions.min() > -0.05 and box.positions.max() < 1.05 else None


def find_box(points: Tensor) -> Box | None:
    """The grid or the box of ``points`` (P, d), or None where they have too many dimensions for a Fourier series."""
    lattice = find_lattice(points)
    if lattice is not None and lattice.size <= min(_MOST_NODES_A_POINT * len(points), _MOST_NODES):
        return GridBox(lattice)
    return ScatteredBox.around(points) if points.shape[1] in _MOST_CYCLES else None
