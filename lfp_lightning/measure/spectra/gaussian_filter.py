"""Low and high frequencies without a direction: low = Gy and high = y − Gy, for a Gaussian average G."""

import torch
from torch import Tensor

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.measure.spectra.spectrum import as_rows

# G is dense, 134 MB at this size. A larger set of points is represented by a fixed sample of them.
MOST_POINTS = 4096
_ROWS_THAT_SET_THE_WIDTH = 256


def _choose_variance(squared_distances: Tensor) -> float:
    """A twentieth of the median squared distance, widened until the neighbours outweigh the point itself.

    In high dimension all distances are alike, and the narrower filter would return each point's own value.
    """
    rows = squared_distances[seeded_rows(len(squared_distances), _ROWS_THAT_SET_THE_WIDTH)]
    variance = float(rows[rows > 1e-12 * rows.max()].median()) / 20
    neighbourhood = min(2.0, (1 + rows.shape[1]) / 2)
    while torch.exp(rows / (-2 * variance)).sum(1).median() < neighbourhood:
        variance *= 1.25
    return variance


class GaussianFilter:
    """G is exp(−‖xᵢ − xⱼ‖² / 2δ), with each row scaled to sum to one.

    Args:
        x: Inputs, (n, ...).
        y: Targets, (n, ...), for :meth:`errors`.
        variance: δ, in squared input units; by default chosen from the distances between the points.
    """

    def __init__(self, x: Tensor, y: Tensor | None = None, *, variance: float | None = None) -> None:
        self._rows = seeded_rows(len(x), MOST_POINTS)
        points = as_rows(x[self._rows])
        points = points - points.mean(0)
        squared_distances = torch.cdist(points, points).square_().fill_diagonal_(0)
        self.variance = _choose_variance(squared_distances) if variance is None else variance
        self._average = squared_distances.div_(-2 * self.variance).softmax(1)
        self._target = None if y is None else (as_rows(y), self.norms(y))

    def norms(self, values: Tensor) -> Tensor:
        """‖low‖ and ‖high‖ of ``values`` (n, ...)."""
        rows = as_rows(values[self._rows])
        low = self._average @ rows
        return torch.stack([low.norm(), (rows - low).norm()])

    def errors(self, output: Tensor) -> tuple[float, float]:
        """The relative errors of the low and of the high part of ``output`` (n, ...). NaN for a part that y lacks."""
        if self._target is None:
            raise ValueError("Errors are relative to a target. Pass y to GaussianFilter.")
        y, sizes = self._target
        low, high = (self.norms(as_rows(output) - y) / sizes).where(sizes > 1e-9 * sizes.sum(), torch.nan).tolist()
        return low, high
