"""The linearised twin: Eq. 7, trained beside the network on its batches, its loss and a copy of its optimizer."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.diagnostic import ROWS_PER_CALL
from lfp_lightning.callbacks.engine.silent_copy import silent_copy
from lfp_lightning.callbacks.prediction.objective import Objective, agree
from lfp_lightning.measure.tangent.linearisation import Linearisation

_SETTINGS = (bool, int, float, str)


class LinearisedCopy:
    """The twin as a function."""

    def __init__(self, model: nn.Module, networks: Sequence[str], call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        self.module: Any = silent_copy(model)
        self._linearisation, self._call = Linearisation(self.module, networks), call

    def predict(self, x: Tensor) -> Tensor:
        calls = self._linearisation.calls
        with self._linearisation.running():
            output = torch.cat([self._call(self.module, chunk) for chunk in x.split(ROWS_PER_CALL)])
        if self._linearisation.calls == calls:
            raise ValueError(
                f"The model's output does not come from {self._linearisation.networks[-1]!r}, the network that is "
                "trained, so the gap would be a false zero. Pass forward=lambda model, x: ... that calls that "
                "submodule of the model it is given."
            )
        return output

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters()) | dict(self.module.named_buffers())

    def state(self) -> dict[str, Any]:
        origin = self._linearisation.origin
        # Parameters that have been frozen all along are the network's own, which the checkpoint has already.
        frozen = {name for name, p in self.module.named_parameters() if not p.requires_grad and name not in origin}
        tensors = {name: tensor for name, tensor in self._tensors().items() if name not in frozen}
        return {"networks": self._linearisation.networks, "origin": origin, "tensors": tensors}

    def load(self, state: dict[str, Any]) -> None:
        tensors = self._tensors()
        for name, stored in state["tensors"].items():
            tensors[name].detach().copy_(stored)
        self._linearisation.origin = {
            name: torch.empty_like(tensors[name]).copy_(stored) for name, stored in state["origin"].items()
        }


def training_context(trainer: pl.Trainer) -> AbstractContextManager:
    """The network's precision, except that float16 is replaced by float32: the twin has no loss scaler of its own."""
    return nullcontext() if trainer.precision == "16-mixed" else trainer.precision_plugin.train_step_context()


def is_low_precision(trainer: pl.Trainer) -> bool:
    return "16" in trainer.precision or torch.get_float32_matmul_precision() != "highest"


class Twin(LinearisedCopy):
    """The twin in training."""

    def __init__(self, trainer: pl.Trainer, objective: Objective, networks: Sequence[str]) -> None:
        model = trainer.lightning_module
        super().__init__(model, networks, objective.diagnostic.call)
        self._trainer, self._objective = trainer, objective
        self._modules = list(zip(model.modules(), self.module.modules(), strict=True))
        self._parameters = list(zip(model.parameters(), self.module.parameters(), strict=True))
        self._counterparts = {id(real): twin for real, twin in self._parameters}
        self._followed = trainer.optimizers[0]
        self._optimizer = self._copy_of(self._followed)
        self._accumulating_for: int | None = None
        self._unchecked = trainer.precision != "16-mixed"

    def _copy_of(self, optimizer: Any) -> Any:
        return copy.deepcopy(optimizer, dict(self._counterparts))

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        # Train and eval flags, dropout rates, annealed coefficients and freezing are set by hooks the copy never runs.
        for module, counterpart in self._modules:
            vars(counterpart).update({name: value for name, value in vars(module).items() if type(value) in _SETTINGS})
        for real, twin in self._parameters:
            twin.requires_grad_(real.requires_grad)
        # Not cleared after the step, because a loss scaler may have skipped that.
        if self._accumulating_for != self._trainer.global_step:
            self._accumulating_for = self._trainer.global_step
            for _, twin in self._parameters:
                twin.grad = None
        with torch.enable_grad(), self._linearisation.running():
            with training_context(self._trainer):
                loss = self._objective(self.module, batch, batch_idx)
            if loss is not None:
                trainable = [twin for _, twin in self._parameters if twin.requires_grad]
                (loss / self._trainer.accumulate_grad_batches).backward(inputs=trainable)
                self.module.on_after_backward()

    def step_tensors(self) -> list[Tensor]:
        trained = [twin for real, twin in self._parameters if real.requires_grad]
        for twin in trained:
            twin.grad = torch.zeros_like(twin) if twin.grad is None else twin.grad
        return [twin.grad for twin in trained]

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        trainer = self._trainer
        self._match(optimizer)
        for real, twin in self._parameters:
            if real.grad is None:  # an optimizer skips such a parameter, which is not the same as a zero gradient
                twin.grad = None
        self.module.on_before_optimizer_step(self._optimizer)
        self.module.configure_gradient_clipping(
            self._optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )
        self._optimizer.step()
        if self._unchecked:
            self._unchecked = False
            expected, found = ([parameter.grad for parameter in side] for side in zip(*self._parameters, strict=True))
            if not agree(found, expected, low_precision=is_low_precision(trainer)):
                raise RuntimeError(
                    "the twin's first gradient differs from the network's, so it is not following the same training. "
                    "Something other than training_step changes the batch, the random numbers or the gradients, or "
                    "loss= is not the module's loss"
                )

    def _match(self, optimizer: torch.optim.Optimizer) -> None:
        """Take over this step's settings, whatever scheduler or hook made them, and any new parameter groups."""
        if optimizer is not self._followed:
            self._followed, self._optimizer = optimizer, self._copy_of(optimizer)
            self._optimizer.state.clear()  # the new optimizer started empty too, and has just taken its first step
        for index, group in enumerate(optimizer.param_groups):
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            if index < len(self._optimizer.param_groups):
                self._optimizer.param_groups[index].update(settings)
            else:
                self._optimizer.add_param_group(
                    settings | {"params": [self._counterparts[id(p)] for p in group["params"]]}
                )

    def state(self) -> dict[str, Any]:
        return super().state() | {"optimizer": self._optimizer.state_dict()["state"]}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._unchecked = False
        # A second `fit` builds a new optimizer, and then the twin's starts afresh too.
        if self._followed.state:
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": copy.deepcopy(state["optimizer"])})
