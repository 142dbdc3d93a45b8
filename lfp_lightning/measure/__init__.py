"""What a given network does: spectra, tangent kernels and Lyapunov exponents, as functions on tensors."""

from lfp_lightning.measure.chain import LayerChain
from lfp_lightning.measure.gaussian_filter import GaussianFilter
from lfp_lightning.measure.learning_times import learning_times
from lfp_lightning.measure.lyapunov import LyapunovSpectrum, lyapunov_exponents
from lfp_lightning.measure.modes import differentiable
from lfp_lightning.measure.recurrent import Unrolled
from lfp_lightning.measure.rescale import rescale_to_exponent
from lfp_lightning.measure.spectrum import TargetSpectrum
from lfp_lightning.measure.tangent_kernel import tangent_kernel

__all__ = [
    "GaussianFilter",
    "LayerChain",
    "LyapunovSpectrum",
    "TargetSpectrum",
    "Unrolled",
    "differentiable",
    "learning_times",
    "lyapunov_exponents",
    "rescale_to_exponent",
    "tangent_kernel",
]
