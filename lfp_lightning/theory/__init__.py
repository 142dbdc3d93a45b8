"""What the mathematics predicts, as functions on tensors."""

from lfp_lightning.theory.descent import KernelDescent
from lfp_lightning.theory.energy import ErrorBound, error_bound, fp_energy
from lfp_lightning.theory.flow import LFPFlow
from lfp_lightning.theory.gamma_kernels import ExponentialKernel, GammaKernel, PowerLawKernel
from lfp_lightning.theory.gaussian_process import Gaussian, WideKernels, nngp_posterior, ntk_ensemble, wide_kernels
from lfp_lightning.theory.kernel import Kernel
from lfp_lightning.theory.lyapunov_laws import (
    collapse_probability,
    gaussian_exponents,
    gaussian_standard_errors,
    relu_exponent,
    stability_threshold,
)
from lfp_lightning.theory.mean_field import mean_field_exponent
from lfp_lightning.theory.splines import cubic_spline, linear_spline
from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel

__all__ = [
    "ErrorBound",
    "ExponentialKernel",
    "GammaKernel",
    "Gaussian",
    "Kernel",
    "KernelDescent",
    "LFPFlow",
    "PowerLawKernel",
    "TwoLayerKernel",
    "WideKernels",
    "collapse_probability",
    "cubic_spline",
    "error_bound",
    "fp_energy",
    "gaussian_exponents",
    "gaussian_standard_errors",
    "linear_spline",
    "mean_field_exponent",
    "nngp_posterior",
    "ntk_ensemble",
    "relu_exponent",
    "stability_threshold",
    "wide_kernels",
]
