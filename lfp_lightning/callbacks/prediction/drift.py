"""How far the neural tangent kernel (NTK) has moved since the start."""

import math

from torch import Tensor, nn

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.prediction.twin import Twin
from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.calling import like_model
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.linear.model import with_tensors_of
from lfp_lightning.measure.tangent.kernel import tangent_kernel
from lfp_lightning.record import State
from lfp_lightning.watching.probe import Probe

_POINTS = 16
# Each output costs a backward pass, so a large network is judged on fewer: outputs × weights ≤ budget.
_OUTPUTS, _BUDGET, _BUDGET_OF_FORMAT_1 = 10, 1 << 20, 1 << 23


class KernelDrift:
    """‖K − K₀‖ / ‖K₀‖ on the points ``x``, where ``kernel`` is K₀."""

    def __init__(self, x: Tensor, kernel: Tensor, budget: int = _BUDGET_OF_FORMAT_1) -> None:
        self._x, self._kernel, self._budget = x, kernel.cpu(), budget

    @classmethod
    def at_start(cls, diagnostic: Diagnostic, model: nn.Module, probe: Probe) -> "KernelDrift | None":
        """None, with a note, where the network is no function of single inputs."""
        x = probe.x[seeded_rows(len(probe.x), _POINTS)]
        try:
            return cls(x, _kernel(diagnostic, model, x, _BUDGET), _BUDGET)
        except NotApplicableError as error:
            diagnostic.note(f"There is no kernel drift. {error}")
            return None

    def measure(self, diagnostic: Diagnostic, model: nn.Module, prediction: object) -> float:
        initial = self._kernel
        if isinstance(prediction, Twin) and (own := prediction.linearisation).buffers:
            # Running statistics move even where no weight does, as in a frozen backbone. That is no change of features.
            with with_tensors_of(model, own.origin | own.buffers), diagnostic.evaluating(model):
                initial = _kernel(diagnostic, model, self._x, self._budget)
        return float((_kernel(diagnostic, model, self._x, self._budget) - initial).norm() / initial.norm())

    def state(self) -> State:
        return {"x": self._x, "kernel": self._kernel, "budget": self._budget}


def _kernel(diagnostic: Diagnostic, model: nn.Module, x: Tensor, budget: int) -> Tensor:
    weights = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    count = min(_OUTPUTS, max(1, budget // max(1, weights)))

    def some_outputs(module: nn.Module, rows: Tensor) -> Tensor:
        output = diagnostic.call(module, rows).reshape(len(rows), -1)
        return output[:, :: math.ceil(output.shape[1] / count)]

    x = like_model(x, model)
    with borrowed_randomness(0, x.device):
        return tangent_kernel(model, x, forward=some_outputs).cpu().double()
