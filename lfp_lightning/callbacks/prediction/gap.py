"""The distance between a network and its prediction, in all and frequency by frequency."""

import math

from torch import Tensor

from lfp_lightning.callbacks.comparison import Display, spectrum_context
from lfp_lightning.measure.spectra.projection import principal_direction
from lfp_lightning.measure.spectra.spectrum import Frequencies, TargetSpectrum, as_rows
from lfp_lightning.observing.term import Term
from lfp_lightning.record import LFPReading
from lfp_lightning.watching.errors import coordinates


class Gap:
    """Compares two predictions of one term. With no target that varies, the gap is relative to the second."""

    def __init__(self, term: Term, frequencies: Frequencies | None) -> None:
        x, target = as_rows(coordinates(term)), term.values()[1]
        self._spread = float((target - target.mean(0)).norm()) if (target != target[0]).any() else 0.0
        self._spectrum = None
        if self._spread and (x != x[0]).any() and term.inputs is not None:
            self._spectrum = TargetSpectrum(x, target, frequencies=frequencies)
            coordinate = self._spectrum.coordinate
        else:
            centred = x - x.mean(0)
            coordinate = x[:, 0] if x.shape[1] == 1 or not centred.any() else centred @ principal_direction(centred)[0]
        self._display = Display(coordinate, term, None if term.is_residual else target, on_a_line=x.shape[1] == 1)
        self.context = self._display.context | ({} if self._spectrum is None else spectrum_context(self._spectrum))

    def size(self, network: Tensor, predicted: Tensor) -> float:
        """The gap between two sets of the term's ``values``."""
        distance, scale = float((network - predicted).norm()), self._spread or float(predicted.norm())
        return distance / scale if scale else math.inf if distance else 0.0

    def between(self, network: Tensor, predicted: Tensor) -> LFPReading:
        reading: LFPReading = {
            "gap": self.size(network, predicted),
            "fit": self._display(network),
            "fit_prediction": self._display(predicted),
        }
        if self._spectrum is not None:
            reading["frequencies"] = self._spectrum.frequencies
            reading["frequency_gap"] = self._spectrum.relative_size(as_rows(network - predicted))
            reading["grid_output"] = self._spectrum.amplitudes(as_rows(network)).float()
            reading["grid_prediction"] = self._spectrum.amplitudes(as_rows(predicted)).float()
        return reading
