"""Taking a dominant tilt out of values before their spectrum is read at single frequencies."""

import math

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.bands.series import SeriesSplitter

# The share of the variance that a plane must explain for the tilt to go in part, and in full. A line explains 61% of
# sin x and 75% of a step, and both are better read as the waves that they are.
_PARTLY, _FULLY = 0.8, 0.9


class Detrender:
    """Removes the tilt that :class:`Bands` would, from values that are mostly tilt. Their mean stays.

    Args:
        splitter: That of the points, or of the elements of one sample.
        target: (n, outputs). Where it is mostly tilt, every other value loses its own, however small.
        along_outputs: Whether each row holds whole signals, rather than one point of each.
    """

    def __init__(self, splitter: SeriesSplitter, target: Tensor, *, along_outputs: bool) -> None:
        self._splitter, self._along_outputs = splitter, along_outputs
        self._ramps = torch.linalg.qr(splitter.box.positions - splitter.box.positions.mean(0)).Q
        self._least = self._dominance(self._signals(target))

    def __call__(self, rows: Tensor) -> Tensor:
        """``rows`` (n, outputs) without their tilt."""
        signals = self._signals(rows)
        share = torch.maximum(self._dominance(signals), self._least)
        if not share.any() or not signals.isfinite().all():
            return rows
        trend = self._splitter.trend(signals)
        level = signals - share[:, None] * (trend - trend.mean(1, keepdim=True))
        return level.reshape(rows.shape) if self._along_outputs else level.T

    def _signals(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, math.prod(self._splitter.box.shape)) if self._along_outputs else rows.T

    def _dominance(self, signals: Tensor) -> Tensor:
        centred = signals - signals.mean(1, keepdim=True)
        explained = ((centred @ self._ramps).square().sum(1) / centred.square().sum(1)).nan_to_num(0.0)
        return ((explained - _PARTLY) / (_FULLY - _PARTLY)).clamp(0, 1)
