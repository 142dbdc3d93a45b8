"""Finding the evenly spaced grid on which points lie, in spite of rounding and holes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_FEWEST_POINTS_ON_AN_AXIS = 4
_MOST_AXES = 4
_MOST_NODES_ON_AN_AXIS = 1 << 20
# How far a point may lie from its node, in grid spacings. Calendar months lie 0.07 from theirs.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Lattice:
    """An evenly spaced grid whose first node is at ``origin``, and the flat index of each point's node on it."""

    shape: tuple[int, ...]
    spacings: tuple[float, ...]
    origin: tuple[float, ...]
    nodes: Tensor

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def complete(self) -> bool:
        """Whether every node holds exactly one point."""
        return len(self.nodes) == self.size == len(self.nodes.unique())


def place_on_grid(
    x: Tensor, shape: tuple[int, ...], spacings: tuple[float, ...], origin: tuple[float, ...]
) -> Lattice | None:
    """The points ``x`` (n, d) on the given grid, or None if one of them lies on no node."""
    position = (x - x.new_tensor(origin)) / x.new_tensor(spacings)
    index = position.round().long()
    if (position - index).abs().max() > _TOLERANCE or index.min() < 0 or (index >= torch.tensor(shape)).any():
        return None
    strides = torch.tensor([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return Lattice(shape, spacings, origin, (index * strides).sum(1))


def _fit_axis(column: Tensor) -> tuple[int, float, float] | None:
    """The number of nodes, the spacing and the first node of the coarsest grid that could hold ``column``."""
    levels = column.unique()
    span = float(levels[-1] - levels[0])
    levels = levels[torch.cat([torch.tensor([True]), levels.diff() > span / (2 * _MOST_NODES_ON_AN_AXIS)])]
    if len(levels) < _FEWEST_POINTS_ON_AN_AXIS:
        return None
    gaps = levels.diff()
    spacing = gaps[gaps < 1.5 * gaps.min()].mean()
    # Counting nodes gap by gap keeps a rounded spacing's error from adding up along the axis.
    index = torch.cat([gaps.new_zeros(1), (gaps / spacing).round().cumsum(0)])
    if index[-1] >= _MOST_NODES_ON_AN_AXIS:
        return None
    centred = index - index.mean()
    spacing = centred @ (levels - levels.mean()) / (centred @ centred)
    return int(index[-1]) + 1, float(spacing), float(levels.mean() - spacing * index.mean())


def find_lattice(x: Tensor) -> Lattice | None:
    """The grid on which all the points ``x`` (n, d) lie, in any order, if there is one."""
    if x.shape[1] > _MOST_AXES:
        return None
    axes = [axis for column in x.T if (axis := _fit_axis(column)) is not None]
    if len(axes) < x.shape[1]:
        return None
    shape, spacings, origin = zip(*axes, strict=True)
    return place_on_grid(x, shape, spacings, origin) if math.prod(shape) < 1 << 62 else None
