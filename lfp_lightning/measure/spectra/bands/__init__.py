"""Band errors: a residual's size in each octave of frequency, relative to the target's."""

from lfp_lightning.measure.spectra.bands.bands import Bands

__all__ = ["Bands"]
