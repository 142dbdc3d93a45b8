"""What the mathematics predicts, as functions on tensors."""

from lfp_lightning.theory.energy import fp_energy
from lfp_lightning.theory.gamma_kernels import PowerLawKernel
from lfp_lightning.theory.kernel import Kernel

__all__ = ["Kernel", "PowerLawKernel", "fp_energy"]
