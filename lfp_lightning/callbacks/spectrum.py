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
    spectrum_context,
)
from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.measure.spectra.gaussian_filter import GaussianFilter
from lfp_lightning.measure.spectra.lattice import find_lattice
from lfp_lightning.measure.spectra.learning_times import LearningTime, learning_times
from lfp_lightning.measure.spectra.spectrum import BasisName, Frequencies, TargetSpectrum, as_rows, check_basis_name
from lfp_lightning.measure.spectra.walsh import cube_corners
from lfp_lightning.observing.declaring import OBSERVE_HINT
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
    reads_sharded_models = True
    stands_down_on_errors = True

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
            raise UsageError(f"threshold is a relative error, between 0 and 1, not {threshold}.")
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
        count = data.count(probe.source)
        if self.options.probe_size or self.basis == "projection" or count is None or count > _LARGEST_WHOLE_DOMAIN:
            return probe
        if not probe.x.numel() or probe.x.is_complex():
            return probe
        if cube_corners(x := as_rows(probe.x)) is None:
            lattice = find_lattice(x)
            whole = lattice is not None and lattice.size == count > len(x)
            return data.probe(probe.source, None) if whole else probe
        corners = 2 ** x.shape[1]
        if count == corners:
            return data.probe(probe.source, None)
        if self.options.split is None and data.has("val") and data.count("val") == corners - count:
            return data.probe("train+val", None)
        return probe

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        if not (terms := self.terms(model, probe)):
            if probe.observation is None:
                raise UsageError("FrequencySpectrum needs a target, and the probe has none. Pass (x, y), or target=.")
            raise NotApplicableError(f"The loss could not be read as a prediction and a target. {OBSERVE_HINT}")
        term = terms[0]
        values, target = term.values()
        # A residual has no target to be relative to, so it is compared with its own start.
        self._offset = -values if term.is_residual else torch.zeros(())
        x, target = coordinates(term), target + self._offset
        if term.inputs is None:
            raise NotApplicableError(
                "The predictions have no inputs of their own, as with whole graphs. To name a vector for each, add "
                "lfp_lightning.observe(prediction, target, inputs=vectors) to training_step."
            )
        if (target == target[0]).all() or (x == x[0]).all():
            raise (UsageError if probe.source == "given" else NotApplicableError)(
                f"The {'inputs' if (x == x[0]).all() else 'targets'} are the same at all {len(x):,} points of the "
                "probe, so there is no spectrum. Pass a probe= in which they vary, with the rare classes in it."
            )
        frequencies = declared_frequencies(self) if self.frequencies is None else self.frequencies
        if frequencies is None and self.history and len(self.history[-1]["frequencies"]):
            frequencies = self._earlier_frequencies(x, target)
        try:
            self._spectrum = TargetSpectrum(
                x, target, basis=self.basis, frequencies=frequencies, direction=self.direction
            )
        except ValueError as error:
            chosen = self.frequencies is not None or self.direction is not None or self.basis != "auto"
            raise (UsageError if chosen else NotApplicableError)(str(error)) from error
        self._filter = GaussianFilter(x, target)
        self._display = Display(self._spectrum.coordinate, term, target, on_a_line=x[0].numel() == 1)
        self.context.update(spectrum_context(self._spectrum), **self._display.context)
        self.context.update(threshold=self.threshold, filter_variance=self._filter.variance)
        if holds_tokens(term.inputs):
            self.note(
                "Integer inputs are read as tokens, and compared one-hot. If they are quantities, make them floats."
            )
        for remark in self._spectrum.notes:
            self.note(remark)

    def _earlier_frequencies(self, x: Tensor, target: Tensor) -> Tensor | None:
        """Those that the history follows, if the probe has changed so that its own peaks are others."""
        earlier = self.history[-1]["frequencies"]
        own = TargetSpectrum(x, target, basis=self.basis, direction=self.direction).frequencies
        return None if own.shape == earlier.shape and torch.allclose(own, earlier) else earlier

    def measure(self, model: nn.Module, probe: Probe) -> dict[str, Any]:
        spectrum = self._spectrum
        values = self.terms(model, probe)[0].values()[0] + self._offset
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
