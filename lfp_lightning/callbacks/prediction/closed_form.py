"""The LFP model's own prediction, from a network's initial statistics and output and nothing else of it."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.prediction.objective import Objective, gradients, shard_weight
from lfp_lightning.callbacks.prediction.row_index import RowIndex
from lfp_lightning.core.calling import call_model, device_of, like_model, overrides
from lfp_lightning.core.devices import float64_device, in_float64
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.structures import map_tensors
from lfp_lightning.linear.choice import closed_form_kernel
from lfp_lightning.linear.model import LinearModel
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.record import State
from lfp_lightning.theory.descent import KernelDescent
from lfp_lightning.watching.probe import Probe
from lfp_lightning.watching.run_data import RunData

_GRADIENT_HOOKS = ("backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_SGD_SETTINGS = ("lr", "momentum", "nesterov", "dampening")
_ROWS_THAT_TEST_THE_LOSS = 64


class ClosedForm:
    """The closed-form prediction as a function: the linear model, with α over the training inputs ``x``."""

    method = "lfp"

    def __init__(self, linear: LinearModel, x: Tensor, y: Tensor | None = None) -> None:
        assert linear.kernel is not None
        self._linear, self._x = linear, x
        initial = linear.initial(x).reshape(len(x), -1)
        residual = torch.zeros_like(initial) if y is None else y.reshape(initial.shape).to(initial.device) - initial
        self._descent = KernelDescent(linear.kernel, _as_rows(x), residual)

    @classmethod
    def from_state(cls, state: State, model: Any, rotation: bool) -> "ClosedForm":
        linear = LinearModel(model, None, model.lfp_kernel(rotation))
        linear.weights = state["initial"]
        function = ClosedForm(linear, like_model(state["x"], model))
        function._descent.load_state_dict(state["descent"])
        return function

    def predict(self, x: Tensor) -> Tensor:
        x = like_model(x, self._linear.model)
        return self._linear.output(x, lambda rows: self._descent.displacement(_as_rows(rows)))

    def state(self) -> State:
        return {"initial": self._linear.weights, "x": self._x, "descent": self._descent.state_dict()}


class TrainedClosedForm(ClosedForm):
    """The closed form in training: α takes the run's batches, learning rate and momentum.

    Args:
        insist: The user asked for the closed form by name.
        resumed: The state of the earlier run, whose initial weights and kernel hold.

    Raises:
        NotApplicableError: With the assumption that the run does not meet.
    """

    def __init__(
        self, trainer: pl.Trainer, data: RunData, objective: Objective, probe: Probe, *, rotation: bool, insist: bool,
        resumed: State | None,
    ) -> None:  # fmt: skip
        model: Any = trainer.lightning_module
        kernel = (
            model.lfp_kernel(rotation)
            if resumed
            else closed_form_kernel(
                model, probe.x, forward=objective.options.forward, rotation=rotation, any_width=insist
            )
        )
        _check_run(trainer, data, objective, resumed is not None)
        points = data.pairs().for_model(model)
        if not resumed:
            closed_form_kernel(model, points.x, any_width=insist)
        elif not torch.equal(resumed["x"].to(points.x), points.x):
            raise NotApplicableError("The closed form was started on another training set.")
        self._trainer, self._objective = trainer, objective
        self._loss_scale = _loss_scale(model, objective, data.batch(_ROWS_THAT_TEST_THE_LOSS))
        assert points.y is not None  # the loss was just found to compare with it
        linear = LinearModel(model, None, kernel)
        linear.weights = resumed["initial"] if resumed else linear.weights
        super().__init__(linear, points.x, points.y)
        self._index = RowIndex(points.x, points.y)
        self._strayed = self._find(data.first_batch)[1]
        self._rows: Tensor | None = None
        self._last_batch: list[tuple[Tensor, Tensor]] = []
        if self._strayed:
            raise NotApplicableError("The batches are not rows of a fixed training set, as happens under augmentation.")
        self._gradient = torch.zeros_like(self._descent.state_dict()["alpha"])
        self._accumulating_for: int | None = None

    @property
    def fingerprint(self) -> int:
        """Equal on ranks that hold the same training set."""
        return self._index.fingerprint

    def _find(self, batch: object) -> tuple[Tensor, Tensor]:
        x, y = self._objective.split(batch)
        assert y is not None
        return self._index.find(like_model(x, self._linear.model), y)

    def check(self) -> None:
        if self._strayed:
            raise NotApplicableError("A batch held points that are not in the training set. Pass method='linearized'.")

    def before_batch(self, batch: object, batch_idx: int) -> None:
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

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._descent.step(self._gradient, **_plain_sgd_settings(optimizer))

    def after_step(self) -> None:
        """The closed form looks at nothing of the trained network."""

    def state(self) -> State:
        return super().state() | {"strayed": self._strayed}

    def load(self, state: State) -> None:
        # A second `fit` builds a new optimizer, which has forgotten its momentum.
        descent = state["descent"] if self._trainer.optimizers[0].state else {"alpha": state["descent"]["alpha"]}
        self._descent.load_state_dict(descent)
        self._strayed = state["strayed"].to(float64_device(self._x.device))


def _as_rows(x: Tensor) -> Tensor:
    return in_float64(x.reshape(len(x), -1))


def _plain_sgd_settings(optimizer: torch.optim.Optimizer) -> State:
    if type(optimizer) is not torch.optim.SGD:
        raise NotApplicableError(f"The closed form needs SGD, and the optimizer is {type(optimizer).__name__}.")
    first, *others = ({name: group[name] for name in _SGD_SETTINGS} for group in optimizer.param_groups)
    if any(group["weight_decay"] or group["maximize"] for group in optimizer.param_groups):
        raise NotApplicableError("The closed form has no weight decay, and minimises.")
    if any(other != first for other in others):
        raise NotApplicableError("The closed form needs one learning rate and momentum for all parameters.")
    return first


def _check_run(trainer: pl.Trainer, data: RunData, objective: Objective, resumed: bool) -> None:
    model, optimizer = trainer.lightning_module, trainer.optimizers[0]
    _plain_sgd_settings(optimizer)
    optimised = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if any(id(parameter) not in optimised for parameter in model.parameters()):
        raise NotApplicableError("The closed form needs every parameter to train, and the optimizer leaves some out.")
    if trainer.gradient_clip_val or any(overrides(model, hook) for hook in _GRADIENT_HOOKS):
        raise NotApplicableError("The closed form cannot follow clipping, or hooks that may change the gradients.")
    if data.is_stream("train"):
        raise NotApplicableError("The closed form needs a fixed training set, and the data is a stream.")
    if optimizer.state and not resumed:
        raise NotApplicableError("The closed form must start with the run, and this optimizer already has momentum.")


def _loss_scale(model: nn.Module, objective: Objective, batch: object) -> float:
    """The training loss as a multiple of Σ‖f − y‖²/2n. ``MSELoss`` gives 2.

    It is judged by gradients in float64, on two batch sizes, so that a small penalty or a sum over the batch shows.
    """
    device = float64_device(device_of(model))

    def doubled(tensor: Tensor) -> Tensor:
        return in_float64(tensor) if tensor.is_floating_point() else tensor.to(device)

    whole = map_tensors(doubled, batch)
    weights = [nn.Parameter(doubled(parameter.detach())) for parameter in model.parameters()]
    found, squared = [], []
    with torch.enable_grad(), rehearsal(model, hooks=False) as snapshot:
        snapshot.substitute(dict(zip(map(id, model.parameters()), weights, strict=True)))
        snapshot.substitute({id(buffer): buffer.to(device) for buffer in model.buffers()})
        for part in (whole, map_tensors(lambda tensor: tensor[::2] if tensor.ndim else tensor, whole)):
            x, y = objective.split(part)
            output = call_model(model, x)
            if y is None or y.numel() != output.numel():
                raise NotApplicableError("The closed form needs a target for each output.")
            squared += gradients((output - y.reshape(output.shape)).square().sum() / (2 * len(y)), weights)
            found += gradients(objective(model, part), weights)
    actual, reference = (torch.cat([gradient.flatten() for gradient in side]) for side in (found, squared))
    scale = float(actual @ reference / (reference @ reference))
    if not (scale > 0 and (actual - scale * reference).norm() <= 1e-9 * actual.norm()):
        raise NotApplicableError(
            "The closed form needs the mean squared error alone, and the module's loss is something else."
        )
    return scale
