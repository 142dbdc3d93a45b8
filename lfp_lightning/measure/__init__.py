"""What a given network does: spectra, tangent kernels and Lyapunov exponents, as functions on tensors."""

from lfp_lightning.measure.gaussian_filter import GaussianFilter
from lfp_lightning.measure.modes import differentiable
from lfp_lightning.measure.spectrum import TargetSpectrum

__all__ = ["GaussianFilter", "TargetSpectrum", "differentiable"]
