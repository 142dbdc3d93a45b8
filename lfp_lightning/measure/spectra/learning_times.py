"""When each frequency was learned."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.bands import Bands
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.record import SpectrumReading

LearningTime = tuple[int | None, int | None]
# A band's error also holds noise and its neighbours' leakage, so it overrules a peak only from this many thresholds.
_CLEARLY_OPEN = 3.0


def learning_times(steps: Sequence[int], errors: Tensor, threshold: float = 0.1) -> list[LearningTime]:
    """For each column of ``errors`` (readings, K), the two steps between which it first fell to ``threshold``.

    The first is None for a frequency that was there at the first reading, and the second for one not yet learned.

    Args:
        steps: The step of each reading.
        errors: Relative errors, of shape ``(readings, K)``.
        threshold: The error at which a frequency counts as learned.

    Returns:
        K pairs: the last step above the threshold, and the first at or below it.

    >>> learning_times([0, 10, 20], torch.tensor([[1.0, 1.0], [0.05, 0.8], [0.01, 0.5]]))
    [(0, 10), (20, None)]
    """
    times: list[LearningTime] = []
    for reached in (torch.as_tensor(errors) <= threshold).T.tolist():
        first = reached.index(True) if True in reached else len(steps)
        times.append((steps[first - 1] if first else None, steps[first] if first < len(steps) else None))
    return times


def peaks_in_bands(spectrum: TargetSpectrum, bands: Bands) -> dict[str, Tensor]:
    """Each peak's band and its share of the target there, (K,), as the context that :func:`wave_errors` needs.

    Nothing where the bands are not those of a Fourier series along the same axes.
    """
    if bands.box is None or spectrum.axes != bands.axes or spectrum.basis == "walsh":
        return {}
    frequencies = spectrum.frequencies
    sizes = frequencies.norm(dim=1) if frequencies.ndim == 2 else frequencies.abs()
    holding = torch.bucketize(sizes, bands.edges[1:-1], right=True)
    energy = 2 * spectrum.target.abs().square() @ bands.weights  # with the mirror image at −ξ
    in_band = bands.shares[holding] * (bands.spread.square() @ bands.weights)
    return {"peak_bands": holding, "peak_shares": (energy / in_band).clamp(max=1)}


def wave_errors(reading: SpectrumReading, context: Mapping[str, object]) -> Tensor:
    """The error of the wave at each peak, (K,): that of its coefficient, unless its band shows it to be a coincidence.

    One coefficient does not make a wave. A tilt has one at every frequency, and a projection sees a single slice of a
    wave in several inputs, so a network can sweep through the right value while it has the wrong shape. If the wave
    is a share p of its band and all else there is missing, a band error e leaves it an error of √((e² − 1 + p) / p).
    """
    errors, bands, shares = reading["error"], context.get("peak_bands"), context.get("peak_shares")
    threshold = context.get("threshold")
    if not (isinstance(bands, Tensor) and isinstance(shares, Tensor) and isinstance(threshold, float)):
        return errors
    if "band_error" not in reading or bands.shape != errors.shape:  # stored by an earlier release, and resumed
        return errors
    least = ((reading["band_error"][bands].square() - 1 + shares) / shares).sqrt()
    return least.where((errors <= threshold) & (least > _CLEARLY_OPEN * threshold), errors)
