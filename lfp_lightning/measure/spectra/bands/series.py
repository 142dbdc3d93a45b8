"""Bands of a Fourier series, with the trend taken out and the noise of missing points subtracted."""

import math
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.bands.boxes import Box, GridBox
from lfp_lightning.measure.spectra.bands.splitter import Energies, Splitter, centre

_MOST_FITTED_WAVES = 512
_POINTS_A_FITTED_WAVE = 4
# The ridge on the slowest and on the fastest fitted wave. Plain least squares would swing wildly inside a hole.
_LEAST_RIDGE, _MOST_RIDGE = 1e-4, 0.05
_LEAKAGE_OF_A_GUESSED_BOX = 0.02
# Wave k votes on the tilt with weight k^-0.75, up to k = 24. The first five waves together are then outvoted, and so
# are all those beyond the ninth, which would take a mismatch at the two ends for a tilt.
_VOTE_DECAY, _VOTING_WAVES = 0.75, 24


def _weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted median (S,) of each row of ``values`` (S, K), with ``weights`` (K,)."""
    ordered, order = values.sort(1)
    middle = (weights[order].cumsum(1) < weights.sum() / 2).sum(1, keepdim=True)
    return ordered.gather(1, middle)[:, 0]


def _power(coefficients: Tensor) -> Tensor:
    return coefficients.real.square() + coefficients.imag.square()


class SeriesSplitter(Splitter):
    """Sums the squared Fourier coefficients of a signal over each band of ‖ξ‖.

    A series takes its box as periodic, so a tilt would leak into every band. Each slow wave along a side gives an
    estimate of the tilt, and their weighted median is taken out first, as far as that adds no energy. Unlike a
    least-squares line, which finds a slope in sin x, it leaves a sum of a few periodic waves as it is.

    Where points are missing, each wave leaks into all the others. So the slowest waves, which hold most of the energy,
    are fitted together by least squares. What remains leaks as white noise of a known level, which is subtracted.
    """

    def __init__(self, box: Box, edges: Tensor | None = None) -> None:
        self.box, self.name, self.edges = box, box.name, box.edges if edges is None else edges
        self.leakage = _LEAKAGE_OF_A_GUESSED_BOX if box.name == "scattered" else 0.0
        cycles, count = box.cycles, len(box.positions)
        self.work = 4 * max(len(cycles), count)
        frequency = (2 * math.pi * cycles / box.lengths).norm(dim=1)
        self._band = torch.bucketize(frequency[1:], self.edges[1:-1], right=True)
        self._waves = self._band.bincount(minlength=len(self.edges) - 1).double()
        radius = cycles.double().norm(dim=1)
        self._far = radius >= radius.median()
        self._fitted = radius[:0].long()
        self._noise_level = self._white_leak(torch.ones(1, count, dtype=torch.float64))
        if not box.complete:
            self._prepare_fit(cycles, radius)
        self._ramps = (box.positions - box.positions.mean(0)).T
        self._ramp_coefficients = self._coefficients(self._ramps)[0]
        # On a sample, a ramp's coefficients fall below the noise after about √P waves.
        reach = _VOTING_WAVES if box.complete else min(max(8, count**0.5), _VOTING_WAVES)
        along = [(side > 0) & (side == radius) & (side <= reach) for side in cycles.T]
        self._along = [(waves.nonzero()[:, 0], radius[waves] ** -_VOTE_DECAY) for waves in along]

    def _white_leak(self, weights: Tensor) -> Tensor:
        """The power that a signal of unit variance leaks to a distant wave, for each row of ``weights`` (S, P)."""
        share = weights.mean(1).clamp(min=1e-12)
        return _power(self.box.analyse(weights))[:, self._far].mean(1) / share.square()

    def _prepare_fit(self, cycles: Tensor, radius: Tensor) -> None:
        most = min(len(self.box.positions) // _POINTS_A_FITTED_WAVE, _MOST_FITTED_WAVES, len(radius) - 1)
        # Whole rings only, so that every wave comes with its mirror image and the fit is real.
        inside = (2 * cycles.abs() < torch.tensor(self.box.shape)).all(1)
        self._fitted = (inside & (radius < radius.sort().values[most])).nonzero()[:, 0]
        if not len(self._fitted):
            return
        gram = self.box.mean_wave(cycles[self._fitted, None] - cycles[self._fitted])
        speed = radius[self._fitted] / radius[self._fitted].max().clamp(min=1)
        self._inverse_gram = torch.linalg.inv(gram + torch.diag(_LEAST_RIDGE + _MOST_RIDGE * speed.square()))

    def _coefficients(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """The series of ``signals`` (S, P), as (S, K), and the variance of what leaks, (S,)."""
        coefficients = self.box.analyse(signals)
        if not len(self._fitted):
            return coefficients, signals.square().mean(1)
        fit = torch.zeros_like(coefficients)
        fit[:, self._fitted] = coefficients[:, self._fitted] @ self._inverse_gram.T
        rest = signals - self.box.synthesise(fit)
        # The fit absorbs this much of any other wave, as it would of noise.
        kept = 1 - min(len(self._fitted) * float(self._noise_level), 0.5)
        variance = rest.square().sum(1) / (signals.shape[1] - len(self._fitted))
        return fit + self.box.analyse(rest) / kept, variance / kept

    def completed(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """``signals`` (S, P) on every node of the box's grid, (S, K), and the variance that holes turn into noise."""
        coefficients, variance = self._coefficients(signals)
        dims = tuple(range(1, len(self.box.shape) + 1))
        series = torch.fft.ifftn(coefficients.view(-1, *self.box.shape), dim=dims, norm="forward")
        return series.real.flatten(1), variance

    def trend(self, signals: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean and the tilt of ``signals`` (S, P) at the points."""
        design = torch.cat([torch.ones_like(self._ramps[:1]), self._ramps])
        gram = design @ design.T if mask is None else torch.einsum("ip,jp,sp->sij", design, design, mask)
        # Least squares goes first, so that a pure tilt leaves nothing, whatever the points.
        line = ((signals @ design.T)[:, None] @ torch.linalg.pinv(gram, hermitian=True))[:, 0]
        trend = line @ design
        coefficients = self._coefficients((signals - trend) if mask is None else (signals - trend) * mask)[0]
        for side, (waves, weights) in enumerate(self._along):
            ramp = self._ramp_coefficients[side : side + 1]
            if mask is not None:
                ramp = self._coefficients(centre(self._ramps[side] * mask, mask)[0])[0]
            slopes = (coefficients[:, waves] / ramp[:, waves]).real.nan_to_num(0.0, 0.0, 0.0)
            bound = line[:, side + 1].abs()
            trend.addr_(_weighted_median(slopes, weights).clamp(-bound, bound), self._ramps[side])
        return trend

    def __call__(self, signals: Tensor, mask: Tensor | None = None) -> Energies:
        trend = self.trend(signals, mask)
        rest, level = signals - trend, self._noise_level
        share = signals.new_ones(1)
        if mask is not None:
            rest, mean = centre(rest * mask, mask)
            trend, share = (trend + mean[:, None]) * mask, mask.mean(1).clamp(min=1e-12)
            level = self._white_leak(mask) * share
        coefficients, variance = self._coefficients(rest)
        constant = coefficients[:, :1].real
        sums = signals.new_zeros(len(signals), len(self._waves)).index_add_(1, self._band, _power(coefficients[:, 1:]))
        leak = (level * variance)[:, None]
        # Zeros in the holes scale a wave's power by share². One factor stays: a signal counts as far as it is there.
        return Energies(
            (sums - leak * self._waves) / share[:, None],
            leak * (2 * self._waves).sqrt() / share[:, None],
            (trend + constant).square().mean(1),
        )


_OF_SHAPE: WeakValueDictionary[tuple[int, ...], SeriesSplitter] = WeakValueDictionary()


def splitter_of_shape(shape: tuple[int, ...]) -> SeriesSplitter:
    """The splitter of an array's elements. It is many times a signal's size, so all who need one at a time share it."""
    return _OF_SHAPE.get(shape) or _OF_SHAPE.setdefault(shape, SeriesSplitter(GridBox.of_shape(shape)))
