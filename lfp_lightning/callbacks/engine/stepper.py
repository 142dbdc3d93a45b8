"""Running a diagnostic's per-step work beside the training loop."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from torch.utils.hooks import RemovableHandle

from lfp_lightning.callbacks.engine.ranks import Ranks
from lfp_lightning.callbacks.engine.reader import device_of
from lfp_lightning.core.randomness import borrowed_randomness, generators_in

if TYPE_CHECKING:
    from lfp_lightning.callbacks.diagnostic import Diagnostic


class Stepper:
    """Calls ``before_batch`` and ``after_step``, and holds their first error until all ranks can be told.

    Telling them at once would cost a wait for the device on every step. A rank that has failed therefore skips its
    work, but keeps joining the reductions, until the next reading.
    """

    def __init__(self, diagnostic: "Diagnostic", trainer: pl.Trainer, ranks: Ranks) -> None:
        self._diagnostic, self._trainer, self._ranks = diagnostic, trainer, ranks
        self._model = trainer.lightning_module
        self._device = device_of(self._model)
        self._generators = generators_in(self._model)
        self._hooks: dict[torch.optim.Optimizer, RemovableHandle] = {}
        # Averaged with the step's tensors, so that rank 0 never saves a state that another rank's failure has spoiled.
        self._failed = torch.zeros(1, device=self._device)
        self.error: Exception | None = None

    @property
    def spoiled(self) -> bool:
        return self.error is not None or bool(self._failed)

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        for optimizer in self._trainer.optimizers:  # checked here because callbacks may replace them in mid-run
            if optimizer not in self._hooks:
                self._hooks[optimizer] = optimizer.register_step_post_hook(self._after_step)
        if self.error is None:
            self._contain(self._diagnostic.before_batch, batch, batch_idx)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # A gradient scaler skips a step by not calling it, except that a fused optimizer is called and told.
        if getattr(optimizer, "found_inf", False):
            return
        if self._ranks.size > 1:
            with torch.no_grad():
                self._failed.add_(float(self.error is not None)).clamp_(max=1)
                self._ranks.average([self._failed, *self._diagnostic.step_tensors()])
        if self.error is None:
            self._contain(self._diagnostic.after_step, optimizer)

    def _contain(self, work: Callable[..., None], *arguments: Any) -> None:
        random = self._diagnostic.steps_draw_random_numbers
        try:
            with (
                borrowed_randomness(None, self._device, self._generators) if random else nullcontext(),
                torch.no_grad(),
            ):
                work(self._model, *arguments)
        except Exception as error:
            self.error = error

    def remove(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
