"""The part of a FrequencySpectrum reading that follows single frequencies, and the smooth and the fine part."""

from typing import Any

import torch
from torch import Tensor

from lfp_lightning.callbacks.comparison import Display, spectrum_context
from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.measure.spectra.gaussian_filter import GaussianFilter
from lfp_lightning.measure.spectra.learning_times import peaks_in_bands
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.observing.term import Term

_MOST_VALUES = 1 << 19


class Peaks:
    """A term's :class:`TargetSpectrum` and :class:`GaussianFilter`, along the axes that its bands have taken.

    Args:
        x: The term's points, or None if its frequencies lie along its own axes.
        earlier: The frequencies that earlier readings followed, which are kept if the probe's own peaks are others.
        **options: ``basis``, ``frequencies`` and ``direction``.
    """

    def __init__(
        self, x: Tensor | None, term: Term, errors: TermErrors, earlier: Tensor | None, **options: Any
    ) -> None:
        axes, shape, leading = errors.bands.axes, errors.target.shape, errors.bands.layout.leading
        self._shape = (-1, *shape[leading:])
        # A constant target has no waves to be relative to, so the residual is compared with its own start.
        self._offset = -errors.reference if errors.constant else None
        along_inputs = not axes or options["basis"] in ("projection", "walsh") or options["direction"] is not None
        # The bands are summed sample by sample. The peaks need many copies at once, so large fields give a few samples.
        self._rows = None if along_inputs else seeded_rows(shape[0], max(1, _MOST_VALUES // shape[1:].numel()))
        target = self._arranged(errors.target)
        x = x.flatten(0, leading - 1) if x is not None and along_inputs else torch.arange(float(len(target)))
        self.spectrum = TargetSpectrum(x, target, axes=axes, **options)
        own = self.spectrum.frequencies
        if earlier is not None and not (own.shape == earlier.shape and torch.allclose(own, earlier)):
            options["frequencies"] = earlier
            self.spectrum = TargetSpectrum(x, target, axes=axes, **options)
        self._filter = GaussianFilter(x, target, axes=axes, bands=errors.bands)
        self._display = Display(self.spectrum.coordinate, term, target, on_a_line=x[0].numel() == 1 and not axes)
        self.context = spectrum_context(self.spectrum) | self._display.context
        self.context["filter_variance"] = self._filter.variance
        self.context |= peaks_in_bands(self.spectrum, errors.bands)

    def _arranged(self, values: Tensor) -> Tensor:
        values = values if self._offset is None else values + self._offset
        values = values if self._rows is None or len(self._rows) == len(values) else values[self._rows]
        return values.reshape(self._shape)

    def __call__(self, values: Tensor) -> dict[str, Any]:
        values = self._arranged(values)
        low_error, high_error = self._filter.errors(values)
        reading = self.spectrum.compare(values)
        return dict(reading) | {
            "basis": self.spectrum.basis,
            "frequencies": self.spectrum.frequencies,
            "target": self.spectrum.target,
            "low_error": low_error,
            "high_error": high_error,
            "fit": self._display(values),
            # Only figures use these, and a long run keeps thousands.
            "grid_output": reading["grid_output"].float(),
            "grid_error": reading["grid_error"].float(),
        }
