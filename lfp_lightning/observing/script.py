"""Which of a module's steps a reading replays, in which mode, and which of its numbers is the loss."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from lfp_lightning.core.internals import trainer_of
from lfp_lightning.observing.modes import Mode
from lfp_lightning.observing.naming import named_scalars, number_in
from lfp_lightning.observing.recording import Log
from lfp_lightning.observing.replaying import Replay, call_step, loss_in, replay


@dataclass(frozen=True)
class Script:
    """The settings of a replay: which step is run, in which mode, and which of its numbers is the loss.

    Attributes:
        method: ``"training_step"``, ``"validation_step"`` or ``"test_step"``.
        loss: The name under which the step logs or returns its loss, or else how many single numbers it computes after
            that. None if it returns the loss.
        insists: Whether the step's own ``torch.no_grad()`` is overruled, without which its loss cannot be followed.
    """

    mode: Mode = field(default_factory=Mode)
    method: str = "training_step"
    loss: str | int | None = None
    insists: bool = False

    @property
    def evaluates(self) -> bool:
        return self.method != "training_step"

    def step(self, model: nn.Module, batch: object, batch_idx: int = 0) -> object:
        """What the step returns, in whatever mode the module is. Call it in a rehearsal."""
        return call_step(model, batch, batch_idx, self.method)

    @contextmanager
    def setting(self, model: nn.Module) -> Iterator[None]:
        """A context that puts a module from eval mode into ``mode``, and to evaluate, its Trainer into validation."""
        trainer = trainer_of(model)
        stage = trainer.state.stage if self.evaluates and trainer is not None and trainer.training else None
        try:
            if stage is not None:
                trainer.state.stage = type(stage).VALIDATING
            with self.mode.applied(model):
                yield
        finally:
            if stage is not None:
                trainer.state.stage = stage

    def replay(self, model: nn.Module, batch: object, seed: int = 0, *, owners: bool = False) -> Replay:
        """Run and record the step."""
        with self.setting(model):
            return self.with_loss(replay(model, batch, seed, self.step, owners=owners, insists=self.insists))

    def with_loss(self, run: Replay) -> Replay:
        """``run`` with the number that this script takes for its loss."""
        if self.loss is None:
            return run
        if isinstance(self.loss, str):
            value = named_scalars(run).get(self.loss)
        else:
            value = next(iter(run.recorder.tape.scalars()[self.loss :]), None)
        return replace(run, loss=None if value is None else value.tensor)

    def bare_loss(self, model: nn.Module, batch: object, batch_idx: int = 0) -> Tensor | None:
        """The loss of an unrecorded step, if that returns or names it. Call it in a rehearsal, and in the setting."""
        logged = Log()
        logged.listen_to(model)
        return self.loss_of(self.step(model, batch, batch_idx), logged)

    def loss_of(self, returned: object, logged: Mapping[str, object]) -> Tensor | None:
        """The loss among what a step returned and logged."""
        if not isinstance(self.loss, str):
            return loss_in(returned) if self.loss is None else None
        number = number_in(logged.get(self.loss, returned.get(self.loss) if isinstance(returned, Mapping) else None))
        return torch.as_tensor(number) if isinstance(number, Tensor | float) else None
