"""Arranging a target as signals over points, and choosing how to split them."""

import math

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.bands.boxes import find_box
from lfp_lightning.measure.spectra.bands.degrees import DegreeSplitter
from lfp_lightning.measure.spectra.bands.filters import FilterSplitter
from lfp_lightning.measure.spectra.bands.series import SeriesSplitter
from lfp_lightning.measure.spectra.bands.splitter import NoBands, Splitter
from lfp_lightning.measure.spectra.walsh import cube_corners

_FEWEST_POINTS = 8
_FEWEST_LEVELS = 4
_MOST_COORDINATES = 4


def point_axes(inputs: Tensor | None, shape: torch.Size) -> int:
    """How many leading axes of a target of ``shape`` count points.

    It is one, unless a whole image's coordinates come as a single sample, such as (1, pixels, 2) or (1, H, W, 2).
    """
    if inputs is None or inputs.ndim < 3 or inputs.shape[-1] > _MOST_COORDINATES or not inputs.is_floating_point():
        return 1
    leading = inputs.ndim - 1
    if inputs.shape[:-1] != shape[:leading] or len(shape) > inputs.ndim or (inputs != inputs[:1]).any():
        return 1
    return leading


class Layout:
    """Turns values shaped like the target into (samples, channels, points).

    Along output ``axes`` each row is a sample. Along the inputs there is one sample, whose points are the first
    ``leading`` axes, less the rows in which ``mask`` keeps nothing.
    """

    def __init__(self, shape: torch.Size, axes: tuple[int, ...], leading: int, mask: Tensor | None) -> None:
        self.shape, self.axes, self.leading = shape, axes, leading
        self.rows: Tensor | None = None
        if mask is not None and not axes:
            kept = mask.reshape(shape[:leading].numel(), -1).any(1)
            self.rows = None if kept.all() else kept.nonzero()[:, 0]

    def __call__(self, values: Tensor) -> Tensor:
        """``values`` (R, *shape) as (R, samples, channels, points)."""
        if self.axes:
            moved = values.movedim([axis + 1 for axis in self.axes], list(range(-len(self.axes), 0)))
            return moved.reshape(len(values), self.shape[0], -1, math.prod(self.shape[axis] for axis in self.axes))
        rows = values.reshape(len(values), self.shape[: self.leading].numel(), -1)
        return (rows if self.rows is None else rows[:, self.rows]).mT[:, None]

    def points(self, inputs: Tensor) -> Tensor:
        """``inputs`` as (points, features), in float64."""
        points = inputs.detach().cpu().double().reshape(self.shape[: self.leading].numel(), -1)
        return points if self.rows is None else points[self.rows]


def splitter_for(points: Tensor, like: Splitter | None) -> Splitter:
    """The best way to split signals on ``points`` (P, d), with the edges of ``like`` where those apply."""
    if not (varying := (points != points[0]).any(0)).all():
        points = points[:, varying]
    if (corners := cube_corners(points)) is not None:
        return DegreeSplitter(corners, points.shape[1])
    if len(points) < _FEWEST_POINTS or (points.shape[1] <= 1 and len(points.unique()) < _FEWEST_LEVELS):
        return NoBands()
    if isinstance(like, SeriesSplitter) and len(like.box.shape) == points.shape[1]:
        box = like.box.with_points(points) or find_box(points)
        if box is not None:
            return SeriesSplitter(box, like.edges)
    if isinstance(like, FilterSplitter):
        return FilterSplitter(points, like.edges)
    box = find_box(points)
    return FilterSplitter(points) if box is None else SeriesSplitter(box)
