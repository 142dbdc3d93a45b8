"""What a given network does: spectra, tangent kernels and Lyapunov exponents, as functions on tensors."""

from lfp_lightning.core.kernels import differentiable
from lfp_lightning.measure.jacobians.chain import LayerChain
from lfp_lightning.measure.jacobians.lyapunov import LyapunovSpectrum, lyapunov_exponents
from lfp_lightning.measure.jacobians.recurrent import Unrolled
from lfp_lightning.measure.jacobians.rescale import rescale_to_exponent
from lfp_lightning.measure.spectra.bands import Bands
from lfp_lightning.measure.spectra.gaussian_filter import GaussianFilter
from lfp_lightning.measure.spectra.learning_times import learning_times
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.measure.tangent.kernel import tangent_kernel

__all__ = [
    "Bands",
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
