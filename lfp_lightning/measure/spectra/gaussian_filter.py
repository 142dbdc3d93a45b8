"""Low and high frequencies without a direction: low = Gy and high = y − Gy, for a Gaussian average G."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.errors import UsageError
from lfp_lightning.measure.gram import squared_distances
from lfp_lightning.measure.spectra.axes import choose_axes
from lfp_lightning.measure.spectra.bands import Bands
from lfp_lightning.measure.spectra.neighbours import gaussian_average_
from lfp_lightning.measure.spectra.scales import output_weights
from lfp_lightning.measure.spectra.spectrum import as_rows

# G is dense, 134 MB at this size. A larger set of points is represented by a fixed sample of them.
MOST_POINTS = 4096
_ROWS_THAT_SET_THE_WIDTH = 256


def _choose_variance(distances: Tensor) -> float:
    """The default δ: a twentieth of the median squared distance, widened until the neighbours outweigh the point.

    In high dimension all distances are alike, and the narrower filter would return each point's own value.
    """
    rows = distances[seeded_rows(len(distances), _ROWS_THAT_SET_THE_WIDTH)]
    variance = float(rows[rows > 1e-12 * rows.max()].median()) / 20
    neighbourhood = min(2.0, (1 + rows.shape[1]) / 2)
    while torch.exp(rows / (-2 * variance)).sum(1).median() < neighbourhood:
        variance *= 1.25
    return variance


def _average(distances: Tensor, variance: float | None) -> tuple[Tensor, float]:
    variance = _choose_variance(distances) if variance is None else variance
    return gaussian_average_(distances, variance), variance


class GaussianFilter:
    """A Gaussian low-pass filter G: the weights exp(−‖xᵢ − xⱼ‖² / 2δ), with each row scaled to sum to one.

    It averages over the inputs, or within each target where that is a series, an image or a volume.

    Args:
        x: Inputs, (n, ...).
        y: Targets, (n, ...), for :meth:`errors`.
        variance: δ, in squared input units or elements; by default chosen from the distances between the points.
        axes: The axes of ``y`` to average along, as in :class:`Bands`.
        bands: Those of the same inputs, whose distances are then not computed again.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor | None = None,
        *,
        variance: float | None = None,
        axes: int | Sequence[int] | None = None,
        bands: Bands | None = None,
    ) -> None:
        self.axes = () if y is None else choose_axes(y, axes)
        self._rows = seeded_rows(len(x), MOST_POINTS)
        self._shape = y.shape[1:] if y is not None and self.axes else torch.Size([-1])
        # Along each axis: the elements that are read, and their average.
        self._averages: dict[int, tuple[Tensor, Tensor]] = {}
        for axis in sorted(self.axes, key=lambda axis: -self._shape[axis - 1]):
            elements = seeded_rows(self._shape[axis - 1], MOST_POINTS)
            average, variance = _average(squared_distances(elements.double()[:, None]), variance)
            self._averages[axis] = (elements, average)
        if not self.axes:
            known = None if bands is None else bands.squared_distances
            if known is not None and len(known) == len(x):
                distances = known.clone()
            else:
                distances = squared_distances(as_rows(x[self._rows]))
            average, variance = _average(distances, variance)
            self._averages[0] = (torch.arange(len(self._rows)), average)
        self.variance = variance
        self._target = None
        if y is not None:
            over, sample = (0, *self.axes), self._sample(y)
            centred = sample - sample.mean(over, keepdim=True)
            by_output = sample.movedim(over, tuple(range(-len(over), 0))).flatten(-len(over))
            weights = output_weights(by_output.reshape(-1, by_output.shape[-1]))
            scales = weights.sqrt().view([1 if axis in over else size for axis, size in enumerate(sample.shape)])
            self._target = (sample, scales, self._norms(centred * scales))

    def _sample(self, values: Tensor) -> Tensor:
        sample = as_rows(values if len(values) == len(self._rows) else values[self._rows]).reshape(
            len(self._rows), *self._shape
        )
        for axis, (elements, _) in self._averages.items():
            sample = sample if len(elements) == sample.shape[axis] else sample.index_select(axis, elements)
        return sample

    def _norms(self, sample: Tensor) -> Tensor:
        low = sample
        for axis, (_, average) in self._averages.items():
            low = torch.tensordot(average, low, dims=([1], [axis])).movedim(0, axis)
        return torch.stack([low.norm(), (sample - low).norm()])

    def norms(self, values: Tensor) -> Tensor:
        """‖low‖ and ‖high‖ of ``values`` (n, ...)."""
        return self._norms(self._sample(values))

    def errors(self, output: Tensor) -> tuple[float, float]:
        """The errors of the low and of the high part of ``output`` (n, ...), relative to those of y about its mean.

        NaN for a part that y lacks. Outputs of different scales count alike.
        """
        if self._target is None:
            raise UsageError("Errors are relative to a target. Pass y to GaussianFilter.")
        y, scales, sizes = self._target
        ratios = self._norms((self._sample(output) - y) * scales) / sizes
        low, high = ratios.where(sizes > 1e-9 * sizes.sum(), torch.nan).tolist()
        return low, high
