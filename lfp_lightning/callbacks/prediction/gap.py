"""The distance between a network and its prediction, in all and frequency by frequency."""

import math
from typing import Any

from torch import Tensor

from lfp_lightning.callbacks.comparison import Display, coordinates, declared_frequencies, spectrum_context
from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.measure.spectra.projection import principal_direction
from lfp_lightning.measure.spectra.readout import Readout
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum, as_rows


class Gap:
    def __init__(self, diagnostic: Diagnostic, probe: Probe, readout: Readout) -> None:
        self._readout = readout
        x, target = as_rows(coordinates(probe.x)), readout.target
        self._spread = 0.0 if target is None else float((target - target.mean(0)).norm())
        self._spectrum = None
        if target is not None and (target != target[0]).any():
            self._spectrum = TargetSpectrum(x, target, frequencies=declared_frequencies(diagnostic))
            coordinate = self._spectrum.coordinate
        else:
            self._spread, centred = 0.0, x - x.mean(0)
            coordinate = x[:, 0] if x.shape[1] == 1 or not centred.any() else centred @ principal_direction(centred)[0]
        self._display = Display(coordinate, readout, on_a_line=x.shape[1] == 1)
        self.context = self._display.context | ({} if self._spectrum is None else spectrum_context(self._spectrum))

    def between(self, network_output: Tensor, predicted_output: Tensor) -> dict[str, Any]:
        network, predicted = self._readout.values(network_output), self._readout.values(predicted_output)
        distance, scale = float((network - predicted).norm()), self._spread or float(predicted.norm())
        reading = {
            "gap": distance / scale if scale else math.inf if distance else 0.0,
            "fit": self._display(network),
            "fit_prediction": self._display(predicted),
        }
        if self._spectrum is None:
            return reading
        return reading | {
            "frequencies": self._spectrum.frequencies,
            "frequency_gap": self._spectrum.relative_size(network - predicted),
            "grid_output": self._spectrum.amplitudes(network).float(),
            "grid_prediction": self._spectrum.amplitudes(predicted).float(),
        }
