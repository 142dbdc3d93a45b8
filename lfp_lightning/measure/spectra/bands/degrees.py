"""Bands of a function of Boolean inputs: one for each Walsh degree."""

import math

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.bands.splitter import Energies, Splitter, centre
from lfp_lightning.measure.spectra.walsh import WalshBasis


class DegreeSplitter(Splitter):
    """A splitter by Walsh degree. On a sample of the cube, the level at which sampling leaks is subtracted."""

    name = "walsh"

    def __init__(self, corners: Tensor, dimension: int) -> None:
        self._basis = WalshBasis(corners, dimension)
        self.edges = torch.arange(dimension + 1, dtype=torch.float64) + 0.5
        self.work = max(2 << dimension, len(corners))
        self._sets = torch.tensor([math.comb(dimension, k + 1) for k in range(dimension)], dtype=torch.float64)
        # By Parseval, the mean squared coefficient of the sample's own indicator: (1 − share) / n without repeats.
        repeats = corners.unique(return_counts=True)[1] / len(corners)
        self._leak = max(float(repeats.double().square().sum()) - 0.5**dimension, 0.0)

    def __call__(self, signals: Tensor, mask: Tensor | None = None) -> Energies:
        centred, _ = centre(signals, mask)
        leak = self._leak * centred.square().mean(1, keepdim=True)
        bands = (self._basis.energies(centred.T).T - leak * self._sets) / (1 - self._leak)
        return Energies(bands, leak * (2 * self._sets).sqrt(), (signals - centred).square().mean(1))
