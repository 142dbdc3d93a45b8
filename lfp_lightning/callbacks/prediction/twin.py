"""The linearised twin: Eq. 7, trained beside the network on its batches, its loss and a copy of its optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.prediction.objective import Objective, agree
from lfp_lightning.callbacks.prediction.optimizer_copy import OptimizerCopy
from lfp_lightning.callbacks.prediction.planning import NO_TWIN, Plan, check_writes
from lfp_lightning.callbacks.prediction.precision import is_low_precision, training_context
from lfp_lightning.core import internals
from lfp_lightning.core.calling import overrides
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.measure.tangent.linearisation import Linearisation, Pass
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.record import State

_GRADIENT_HOOKS = ("on_before_optimizer_step", "configure_gradient_clipping")


class Twin:
    """The twin as a function, which needs the network for its architecture and for its frozen weights."""

    method = "linearized"

    def __init__(self, linearisation: Linearisation) -> None:
        self.linearisation = linearisation

    @classmethod
    def from_state(cls, state: State, model: nn.Module) -> "Twin":
        linearisation = Linearisation(model, state["networks"], differentiates=state.get("differentiates", False))
        linearisation.load(state, model)
        return cls(linearisation)

    @contextmanager
    def standing_in(self, model: nn.Module) -> Iterator[Callable[..., Any]]:
        """A context in which ``model`` is the twin. It gives a function that makes any call of the model."""
        use = Pass(self.linearisation)
        with rehearsal(model, use, hooks=False) as snapshot, use.installed(model, snapshot):
            yield use.call
        if not use.joins:
            raise NotApplicableError(
                f"The model's output does not come from {self.linearisation.networks[-1]!r}, the network that is "
                "trained, so the gap would be a false zero. Pass forward=lambda model, x: ... that calls that "
                "submodule of the model it is given."
            )

    def state(self) -> State:
        return self.linearisation.state()


class TrainedTwin(Twin):
    """The twin in training. It steps just before the network, so that it sees the same settings and random numbers."""

    def __init__(self, trainer: pl.Trainer, objective: Objective, plan: Plan) -> None:
        self._trainer, self._objective, self._joins_at = trainer, objective, plan.joins_at
        self._model: Any = trainer.lightning_module
        super().__init__(plan.linearise(self._model))
        self._pairs = [(real, self.linearisation.weights[name]) for name, real in self._model.named_parameters()]
        self._optimizer = self._copy_of(trainer.optimizers[0])
        self._accumulating_for: int | None = None
        self._has_gradient = False
        self._unchecked = trainer.precision != "16-mixed"
        self._sizes_after_step: Tensor | None = None
        self._moved_by_hook = torch.zeros((), dtype=torch.bool, device=trainer.strategy.root_device)

    def _copy_of(self, optimizer: torch.optim.Optimizer) -> OptimizerCopy:
        return OptimizerCopy(optimizer, {id(real): twin for real, twin in self._pairs})

    @contextmanager
    def _with_own_weights(self, *, linear: bool) -> Iterator[Pass]:
        use = Pass(self.linearisation, joins_at=self._joins_at)
        with rehearsal(self._model, use) as snapshot, use.installed(self._model, snapshot, linear=linear):
            yield use
        check_writes(use)

    def before_batch(self, batch: object, batch_idx: int) -> None:
        self.linearisation.follow_freezing(self._model)
        # Not cleared after the step, because a loss scaler may have skipped that.
        if self._accumulating_for != self._trainer.global_step:
            self._accumulating_for = self._trainer.global_step
            for _, twin in self._pairs:
                twin.grad = None
        self._has_gradient = True
        self._notice_moved_weights()
        self._sizes_after_step = None  # a step may write into the weights itself, and then does so to the twin's too
        with torch.enable_grad():
            with self._with_own_weights(linear=True) as use, training_context(self._trainer):
                loss = use.call(partial(self._objective, self._model), batch, batch_idx)
            if loss is None:
                return
            if not use.joins:
                raise NotApplicableError(f"A training step went around the network that the twin follows. {NO_TWIN}")
            self.linearisation.backward(loss / self._trainer.accumulate_grad_batches)
        if overrides(self._model, "on_after_backward"):
            with self._with_own_weights(linear=False):
                self._model.on_after_backward()

    def step_tensors(self) -> list[Tensor]:
        trained = [twin for real, twin in self._pairs if real.requires_grad and twin.numel()]
        for twin in trained:
            twin.grad = torch.zeros_like(twin) if twin.grad is None else twin.grad
        return [twin.grad for twin in trained if twin.grad is not None]

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._has_gradient:
            raise NotApplicableError(
                f"The optimizer takes several losses in a step, which a twin cannot follow. {NO_TWIN}"
            )
        self._has_gradient = False
        if optimizer is not self._optimizer.followed:
            self._optimizer = self._copy_of(optimizer)
        self._optimizer.take_over_settings()
        for real, twin in self._pairs:
            if real.grad is None:  # an optimizer skips such a parameter, which is not the same as a zero gradient
                twin.grad = None
            elif real.grad.is_sparse and twin.grad is not None:  # and a sparse one skips the other rows
                twin.grad = twin.grad.sparse_mask(real.grad.coalesce())
        if any(overrides(self._model, hook) for hook in _GRADIENT_HOOKS):
            with self._with_own_weights(linear=False):
                self._finish_gradients()
        elif self._trainer.gradient_clip_val:
            self._finish_gradients()
        if self._unchecked:
            self._check_first_gradient()
        self._optimizer.step()

    def _finish_gradients(self) -> None:
        trainer, optimizer = self._trainer, self._optimizer.optimizer
        # A hook that sets the rate has done so once already, for the network, and the twin has taken that over.
        settings = [dict(group) for group in optimizer.param_groups]
        self._model.on_before_optimizer_step(optimizer)
        for group, before in zip(optimizer.param_groups, settings, strict=True):
            group.update(before)
        self._model.configure_gradient_clipping(
            optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )

    def _check_first_gradient(self) -> None:
        self._unchecked = False
        expected, found = ([parameter.grad for parameter in side] for side in zip(*self._pairs, strict=True))
        if not agree(found, expected, low_precision=is_low_precision(self._trainer)):
            raise NotApplicableError(
                "The twin's first gradient differs from the network's, so it is not following the same training. "
                "Something other than training_step changes the batch, the random numbers or the gradients, or "
                f"loss= is not the module's loss. {NO_TWIN}"
            )

    def after_step(self) -> None:
        self._optimizer.note_settings()
        self._sizes_after_step = self._sizes()

    def _sizes(self) -> Tensor:
        trained = [real.detach() for real, _ in self._pairs if real.requires_grad]
        return (
            torch.stack([size.float() for size in internals.FOREACH_NORM.of(torch)(trained)])
            if trained
            else torch.empty(0)
        )

    def _notice_moved_weights(self) -> None:
        """Without a wait for the device. The tolerance lets an optimizer switch to its averaged weights and back."""
        before = self._sizes_after_step
        if before is not None and (now := self._sizes()).shape == before.shape:
            tolerance = max(1e-5, 4 * torch.finfo(self._model.dtype).eps)
            self._moved_by_hook |= ((now - before).abs() > tolerance * before).any()

    def check(self) -> None:
        """Raise if the network's weights were changed by anything but its optimizer."""
        self._notice_moved_weights()
        if self._moved_by_hook:
            raise NotApplicableError(
                f"Something changes the weights between steps, as clamping or pruning does, and the twin cannot "
                f"follow that. {NO_TWIN}"
            )

    def state(self) -> State:
        return super().state() | self._optimizer.state()

    def load(self, state: State) -> None:
        self.linearisation.load(state, self._model)
        self._optimizer.load(state)
        self._unchecked = False
