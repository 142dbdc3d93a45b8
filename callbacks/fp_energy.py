"""A plugin that puts the theory library to work on a live network."""

from typing import Any

from torch import nn

from lfp_lightning.callbacks import Diagnostic, Probe
from lfp_lightning.theory import PowerLawKernel, fp_energy


class FPEnergy(Diagnostic):
    """The FP-energy of the network's function, which grows as it takes on high frequencies.

    It is the least ∫ ‖ξ‖^(d+1) |ĥ(ξ)|² dξ / (2π)^d of any function that agrees with the network on the probe, and so a
    lower bound on the network's own. On a line that is ∫ h′(x)² dx. It suits inputs of up to some tens of dimensions.
    """

    def measure(self, model: nn.Module, probe: Probe) -> dict[str, Any]:
        x = probe.x.reshape(len(probe.x), -1).double()
        kernel = PowerLawKernel(x.shape[1] + 1)
        return {"energy": fp_energy(kernel, x, self.outputs(model, probe.x).double())}
