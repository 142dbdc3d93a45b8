"""Bands in many dimensions, where no Fourier series can be sampled: differences of Gaussian averages."""

import math

import torch
from torch import Tensor

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.measure.gram import squared_distances
from lfp_lightning.measure.spectra.bands.splitter import Energies, Splitter, centre, edge_below
from lfp_lightning.measure.spectra.neighbours import gaussian_average_

# Each average is dense, 17 MB at this size. A larger set of points is represented by a fixed sample of them.
MOST_POINTS = 2048
_BANDS = 5
# A Gaussian of width σ halves a wave of frequency √(2 ln 2) / σ.
_HALVING = math.sqrt(2 * math.log(2))


class FilterSplitter(Splitter):
    """A splitter whose bands are differences of Gaussian averages.

    A band is what the average that halves its upper edge keeps, less what that of its lower edge keeps. The first band
    starts from the mean, and the last ends at the signal itself. These bands overlap more than those of a Fourier
    series, and the one in which an average shrinks to the point itself holds everything finer.
    """

    name = "filter"

    def __init__(self, points: Tensor, edges: Tensor | None = None) -> None:
        self._rows = seeded_rows(len(points), MOST_POINTS)
        self.work = len(points)
        self.squared_distances = squared_distances(points[self._rows] if len(points) > MOST_POINTS else points)
        if edges is None:
            radius = math.sqrt(self.squared_distances.mean() / 2)
            edges = edge_below(_HALVING / radius) * 2.0 ** torch.arange(_BANDS + 1, dtype=torch.float64)
        self.edges = edges
        self._averages = []
        for edge in edges[1:-1].tolist():
            # Applying an average takes as long as reading it from memory, which float32 halves.
            average = gaussian_average_(self.squared_distances.float(), (_HALVING / edge) ** 2)
            if average.diagonal().mean() > 0.9:
                break
            self._averages.append(average)

    def __call__(self, signals: Tensor, mask: Tensor | None = None) -> Energies:
        mask = None if mask is None else mask[:, self._rows]
        centred, _ = centre(signals[:, self._rows], mask)
        bands = signals.new_zeros(len(signals), len(self.edges) - 1)
        coarser = torch.zeros_like(centred)
        for band, average in enumerate([*self._averages, None]):
            finer = centred if average is None else (centred.float() @ average.T).double()
            if mask is not None and average is not None:
                finer = finer / (mask.float() @ average.T) * mask
            bands[:, band], coarser = (finer - coarser).square().mean(1), finer
        return Energies(bands, torch.zeros_like(bands), (signals[:, self._rows] - centred).square().mean(1))
