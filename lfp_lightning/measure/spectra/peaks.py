"""Which bands of a target's spectrum hold signal, and which of those are worth following."""

import torch
from scipy.special import gammainccinv
from torch import Tensor

from lfp_lightning.measure.spectra.basis import Basis

FALSE_ALARM_RATE = 0.01
MOST_PEAKS = 8
# Shares of the tallest band, below which a band is rounding or leakage, and below which it is no peak.
_NEGLIGIBLE = 1e-4
_MINOR = 0.02
_ABOVE_THE_MEDIAN = 3.0
_SIDE_LOBE = 0.15
_MOSTLY_SIGNAL = 4.0  # times the noise's power


def significant_bands(basis: Basis, amplitude: Tensor, centred_target: Tensor) -> Tensor:
    """A mask of the bands that random labels would reach, anywhere in the spectrum, once in a hundred samples.

    Noise energy is close to a gamma variable. For one output and M complex coefficients, the level is the noise floor
    times √ln(M/α). More outputs average the noise, and lower the level.
    """
    mask = amplitude > _NEGLIGIBLE * amplitude.max()
    if basis.noise_variance is None or basis.noise_terms is None:
        return mask
    variances = torch.linalg.svdvals(centred_target).square() / len(centred_target)
    effective_outputs = variances.sum().square() / variances.square().sum()
    shape = basis.noise_terms * effective_outputs / 2
    level = torch.from_numpy(gammainccinv(shape.numpy(), FALSE_ALARM_RATE / len(amplitude))) / shape
    # A wide ring clears that level while it is still mostly noise, and its error would then be that of other waves.
    level = level.clamp(min=_MOSTLY_SIGNAL) if basis.name == "fft" else level
    return mask & (amplitude.square() > variances.sum() * basis.noise_variance * level)


def peak_bands(basis: Basis, amplitude: Tensor, significant: Tensor) -> Tensor:
    """The indices of the tallest peaks, in order of frequency."""
    candidates = significant & (amplitude > _MINOR * amplitude.max())
    # An exact transform has no sampling noise, but the target may have noise of its own, which fills every bin.
    clear = candidates & (amplitude > _ABOVE_THE_MEDIAN * amplitude.median())
    candidates = clear if basis.name == "fft" and len(amplitude) > MOST_PEAKS and clear.any() else candidates
    # A few independent bands are lines in their own right even side by side, as in sin x + sin 2x.
    padded, listed = (torch.nn.functional.pad(values, (1, 1)) for values in (amplitude, candidates))
    # But weak neighbours on both sides are the leakage of a line that lies just off its bin.
    leaks = listed[:-2] & listed[2:] & (torch.maximum(padded[:-2], padded[2:]) < _SIDE_LOBE * amplitude)
    if leaks.any() or not (basis.resolved and candidates.sum() <= MOST_PEAKS):
        candidates &= (amplitude > padded[:-2]) & (amplitude >= padded[2:])
    indices = candidates.nonzero().flatten()
    return indices[amplitude[indices].argsort(descending=True, stable=True)[:MOST_PEAKS]].sort().values
