"""What has the network learned? Which frequencies of the target, and which not yet."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.comparison import (
    Display,
    by_frequency,
    coordinates,
    declared_frequencies,
    holds_tokens,
    readout_for,
    spectrum_context,
)
from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.measure.spectra.gaussian_filter import GaussianFilter
from lfp_lightning.measure.spectra.lattice import find_lattice
from lfp_lightning.measure.spectra.learning_times import LearningTime, learning_times
from lfp_lightning.measure.spectra.spectrum import BasisName, Frequencies, TargetSpectrum, as_rows, check_basis_name
from lfp_lightning.measure.spectra.walsh import cube_corners
from lfp_lightning.record import Reading

_LARGEST_WHOLE_DOMAIN = 512 * 512


class FrequencySpectrum(Diagnostic):
    """Follows |F_output(ξ) − F_target(ξ)| / |F_target(ξ)|, on complex values, at the target's frequencies.

    A classifier's probabilities are compared with one-hot labels. Each reading holds ``basis``, ``frequencies``,
    ``target`` and ``output`` (complex, (K, outputs)), ``error`` (K,), ``mean_error``, and the Gaussian filter's
    ``low_error`` and ``high_error``, with the curves that the figures need.

    Args:
        frequencies: Scalars or vectors, in radians per input unit. By default those that the data module declares,
            or else the target's peaks.
        basis: ``"auto"`` takes ``"walsh"`` for Boolean inputs, ``"fft"`` for grids and images, else ``"projection"``.
        direction: The direction of the projection; by default the inputs' first principal direction.
        threshold: The relative error at which a frequency counts as learned.
        **options: The arguments of :class:`Diagnostic`.

    >>> x = (torch.arange(32.0)[:, None] + 0.5) * torch.pi / 16
    >>> only_the_slow_wave = FrequencySpectrum(forward=lambda model, x: x.sin())
    >>> only_the_slow_wave.read(nn.Identity(), (x, x.sin() + (5 * x).sin()))["error"].round(decimals=4).tolist()
    [0.0, 1.0]
    """

    kind = "spectrum"
    default_name = "spectrum"
    default_probe_size = 2048

    def __init__(
        self,
        *,
        frequencies: Frequencies | None = None,
        basis: BasisName = "auto",
        direction: Sequence[float] | Tensor | None = None,
        threshold: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_basis_name(basis)
        if not 0 < threshold < 1:
            raise ValueError(f"threshold is a relative error, between 0 and 1, not {threshold}.")
        self.frequencies, self.basis, self.direction, self.threshold = frequencies, basis, direction, threshold

    @property
    def learned(self) -> dict[str, LearningTime]:
        """For each frequency, the last step read above ``threshold`` and the first read at or below it, or None."""
        if not self.history:
            return {}
        errors = torch.stack([reading["error"] for reading in self.history])
        times = learning_times([reading["step"] for reading in self.history], errors, self.threshold)
        return dict(zip(self.context["labels"], times, strict=True))

    def choose_probe(self, data: RunData) -> Probe:
        """The usual sample, or the whole of a grid or Boolean cube, since only there is a spectrum exact."""
        probe = super().choose_probe(data)
        x, count = as_rows(probe.x), data.count(probe.source)
        if self.options.probe_size or self.basis == "projection" or count is None or count > _LARGEST_WHOLE_DOMAIN:
            return probe
        if cube_corners(x) is None:
            lattice = find_lattice(x)
            return data.probe(probe.source, None) if lattice is not None and lattice.size == count else probe
        corners = 2 ** x.shape[1]
        if count == corners:
            return data.probe(probe.source, None)
        if self.options.split is None and data.has("val") and data.count("val") == corners - count:
            train, val = data.probe("train", None), data.probe("val", None)
            y = None if train.y is None or val.y is None else torch.cat([train.y, val.y])
            return Probe(torch.cat([train.x, val.x]), y, "train+val")
        return probe

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        self._readout = readout_for(self, model, probe)
        if self._readout.target is None:
            raise ValueError(
                "FrequencySpectrum compares the network with a target, and the data has no labels. "
                "Pass target=lambda x: ..., such as a reference solution, or probe=(x, y), or unpack=."
            )
        x, target = coordinates(probe.x), self._readout.target
        frequencies = declared_frequencies(self) if self.frequencies is None else self.frequencies
        self._spectrum = TargetSpectrum(x, target, basis=self.basis, frequencies=frequencies, direction=self.direction)
        self._filter = GaussianFilter(x, target)
        self._display = Display(self._spectrum.coordinate, self._readout, on_a_line=x[0].numel() == 1)
        self.context.update(spectrum_context(self._spectrum), **self._display.context)
        self.context.update(threshold=self.threshold, filter_variance=self._filter.variance)
        if holds_tokens(probe.x):
            self.note(
                "Integer inputs are read as tokens, and compared one-hot. If they are quantities, make them floats."
            )
        for remark in self._spectrum.notes:
            self.note(remark)

    def measure(self, model: nn.Module, probe: Probe) -> dict[str, Any]:
        spectrum = self._spectrum
        values = self._readout.values(self.outputs(model, probe.x, flatten=False))
        low_error, high_error = self._filter.errors(values)
        reading = spectrum.compare(values)
        return reading | {
            "basis": spectrum.basis,
            "frequencies": spectrum.frequencies,
            "target": spectrum.target,
            "low_error": low_error,
            "high_error": high_error,
            "fit": self._display(values),
            # Only figures use these, and a long run keeps thousands.
            "grid_output": reading["grid_output"].float(),
            "grid_error": reading["grid_error"].float(),
        }

    def scalars(self, reading: Reading) -> dict[str, float]:
        return super().scalars(reading) | by_frequency("error", self.context["labels"], reading["error"])
