"""The LFP model's own prediction, from a network's initial statistics and output and nothing else of it."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import pytorch_lightning as pl
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lfp_lightning.callbacks.engine.compatibility import overrides
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.engine.silent_copy import silent_copy
from lfp_lightning.callbacks.prediction.objective import Objective, gradients, shard_weight
from lfp_lightning.callbacks.prediction.row_index import RowIndex
from lfp_lightning.callbacks.probe import Probe, like_model
from lfp_lightning.theory.descent import KernelDescent
from lfp_lightning.theory.kernel import Kernel

_GRADIENT_HOOKS = ("backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_SGD_SETTINGS = ("lr", "momentum", "nesterov", "dampening")
_ROWS_THAT_TEST_THE_LOSS = 64


@runtime_checkable
class HasKernel(Protocol):
    """What a model offers for the closed form. It raises ValueError, with the reason, where the form does not hold."""

    def lfp_kernel(self, rotation: bool = True) -> Kernel: ...


class KernelFunction:
    """h(x) = h_ini(x) + K(x, X) α, with h_ini given by a copy of the initial network."""

    def __init__(self, model: Any, rotation: bool, x: Tensor, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        self.module, self._call = silent_copy(model).eval(), call
        self._kernel, self._x = model.lfp_kernel(rotation), like_model(x, model)
        self._descent: KernelDescent

    def _residual(self) -> Tensor:
        """A function that is no longer trained has no use for one."""
        return torch.zeros_like(self._call(self.module, self._x), dtype=torch.float64)

    def predict(self, x: Tensor) -> Tensor:
        initial = self._call(self.module, x)
        return initial + self._descent.displacement(like_model(x, self.module).reshape(len(x), -1)).view(initial.shape)

    def state(self) -> dict[str, Any]:
        return {"initial": self.module.state_dict(), "x": self._x, "descent": self._descent.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["initial"])
        self._descent = KernelDescent(self._kernel, self._x.reshape(len(self._x), -1), self._residual())
        self._descent.load_state_dict(state["descent"])


class ClosedForm(KernelFunction):
    """The same, stepped with the run's batches, learning rate and momentum. Where it does not hold: ValueError."""

    def __init__(self, trainer: pl.Trainer, data: RunData, objective: Objective, probe: Probe, rotation: bool) -> None:
        model = trainer.lightning_module
        _check_run(trainer, data, objective)
        points = data.probe("train", None).for_model(model)
        super().__init__(model, rotation, points.x, objective.diagnostic.call)
        for x in (points.x, probe.x):
            self._kernel.check_inputs(x.reshape(len(x), -1).double())
        self._trainer, self._objective = trainer, objective
        self._loss_scale = _loss_scale(model, objective, data.batch(_ROWS_THAT_TEST_THE_LOSS))
        assert points.y is not None  # the loss was just found to compare with it
        self._y, self._index = points.y, RowIndex(points.x, points.y)
        self._strayed = self._find(data.first_batch)[1]
        self._rows: Tensor | None = None
        self._last_batch: list[tuple[Tensor, Tensor]] = []
        if self._strayed:
            raise ValueError("The batches are not rows of a fixed training set, as happens under augmentation.")
        self._descent = KernelDescent(self._kernel, self._x.reshape(len(self._x), -1), self._residual())
        self._gradient = torch.zeros_like(self._descent.state_dict()["alpha"])
        self._accumulating_for: int | None = None

    @property
    def fingerprint(self) -> int:
        """Equal on ranks that hold the same training set."""
        return self._index.fingerprint

    def _residual(self) -> Tensor:
        initial = self._call(self.module, self._x).double()
        return (self._y.reshape(initial.shape) - initial).reshape(len(initial), -1)

    def _find(self, batch: Any) -> tuple[Tensor, Tensor]:
        x, y = self._objective.split(batch)
        assert y is not None
        return self._index.find(like_model(x, self.module), y)

    def predict(self, x: Tensor) -> Tensor:
        if self._strayed:
            raise RuntimeError("a batch held points that are not in the training set. Pass method='linearized'")
        return super().predict(x)

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        x, y = self._objective.split(batch)
        if not self._is_last_batch(x, y):
            rows, strayed = self._find(batch)
            whole = rows.is_cpu and len(rows) == len(self._x) and torch.equal(rows, torch.arange(len(rows)))
            self._rows = None if whole else rows
            self._strayed = self._strayed | strayed
            self._last_batch = [(part, part.clone()) for part in (x, y) if part is not None and part.is_cpu]
        scale = self._loss_scale / self._trainer.accumulate_grad_batches * shard_weight(batch)
        gradient = self._descent.gradient(self._rows).mul_(scale)
        step = self._trainer.global_step
        self._gradient = gradient.add_(self._gradient) if step == self._accumulating_for else gradient
        self._accumulating_for = step

    def _is_last_batch(self, *parts: Tensor | None) -> bool:
        """A full batch is served again and again, and matching its rows would cost more than a small network's step."""
        return len(self._last_batch) == len(parts) and all(
            part is seen and torch.equal(seen, values)
            for part, (seen, values) in zip(parts, self._last_batch, strict=True)
        )

    def step_tensors(self) -> list[Tensor]:
        return [self._gradient]

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._descent.step(self._gradient, **_plain_sgd_settings(optimizer))

    def state(self) -> dict[str, Any]:
        return super().state() | {"strayed": self._strayed}

    def load(self, state: dict[str, Any]) -> None:
        if not torch.equal(state["x"].to(self._x), self._x):
            raise ValueError(
                "The closed form was started on another training set, and cannot go on with this one. "
                "Give LFPPrediction a new name= to start a new prediction here."
            )
        # A second `fit` builds a new optimizer, which has forgotten its momentum.
        descent = state["descent"] if self._trainer.optimizers[0].state else {"alpha": state["descent"]["alpha"]}
        super().load(state | {"descent": descent})
        self._strayed = state["strayed"].to(self._x.device)


def _plain_sgd_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    if type(optimizer) is not torch.optim.SGD:
        raise ValueError(f"The closed form needs SGD, and the optimizer is {type(optimizer).__name__}.")
    first, *others = ({name: group[name] for name in _SGD_SETTINGS} for group in optimizer.param_groups)
    if any(group["weight_decay"] or group["maximize"] for group in optimizer.param_groups):
        raise ValueError("The closed form has no weight decay, and minimises.")
    if any(other != first for other in others):
        raise ValueError("The closed form needs one learning rate and momentum for all parameters.")
    return first


def _check_run(trainer: pl.Trainer, data: RunData, objective: Objective) -> None:
    model, optimizer = trainer.lightning_module, trainer.optimizers[0]
    if not isinstance(model, HasKernel):
        raise ValueError(f"{type(model).__name__} has no closed-form kernel; TwoLayerNet has.")
    model.lfp_kernel()
    _plain_sgd_settings(optimizer)
    optimised = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if any(id(parameter) not in optimised for parameter in model.parameters()):
        raise ValueError("The closed form needs every parameter to train, and the optimizer leaves some out.")
    if trainer.gradient_clip_val or any(overrides(model, hook) for hook in _GRADIENT_HOOKS):
        raise ValueError("The closed form cannot follow clipping, or hooks that may change the gradients.")
    if objective.diagnostic.options.forward is not None:
        raise ValueError("The closed form describes the network's own output, which forward= may change.")
    if data.is_stream("train"):
        raise ValueError("The closed form needs a fixed training set, and the data is a stream.")
    if optimizer.state and not objective.diagnostic.history:
        raise ValueError("The closed form must start with the run, and this optimizer already has momentum.")


def _loss_scale(model: nn.Module, objective: Objective, batch: Any) -> float:
    """The training loss as a multiple of Σ‖f − y‖²/2n. ``MSELoss`` gives 2.

    It is judged by gradients in float64, on two batch sizes, so that a small penalty or a sum over the batch shows.
    """
    clone = silent_copy(model).double()
    whole = apply_to_collection(batch, Tensor, lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
    half = apply_to_collection(whole, Tensor, lambda tensor: tensor[::2] if tensor.ndim else tensor)
    found, squared = [], []
    with torch.enable_grad():
        for part in (whole, half):
            x, y = objective.split(part)
            output = objective.diagnostic.call(clone, x)
            if y is None or y.numel() != output.numel():
                raise ValueError("The closed form needs a target for each output.")
            squared += gradients((output - y.reshape(output.shape)).square().sum() / (2 * len(y)), clone)
            found += gradients(objective(clone, part), clone)
    actual, reference = (torch.cat([gradient.flatten() for gradient in side]) for side in (found, squared))
    scale = float(actual @ reference / (reference @ reference))
    if not (scale > 0 and (actual - scale * reference).norm() <= 1e-9 * actual.norm()):
        raise ValueError("The closed form needs the mean squared error alone, and the module's loss is something else.")
    return scale
