"""Running a diagnostic's per-step work beside the training loop."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from lfp_lightning.core.calling import device_of
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.snapshot import Snapshot
from lfp_lightning.watching.interception import Interception
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.memory import free
from lfp_lightning.watching.plugin import Plugin
from lfp_lightning.watching.ranks import RankError


class Stepper:
    """Calls the per-step methods, and holds their first error until all ranks can be told.

    Telling them at once would cost a wait for the device on every step. A rank that has failed therefore skips its
    work, but keeps joining the reductions, until the next reading.

    The optimizer's ``step`` is wrapped, because torch's hooks are silent in an optimizer that wraps another, and come
    before the closure in which Lightning takes the gradients.
    """

    def __init__(self, diagnostic: Plugin, loop: Loop) -> None:
        self._diagnostic, self._loop, self._ranks, self._model = diagnostic, loop, loop.ranks, loop.model
        self._device = device_of(self._model)
        with Snapshot(self._model) as snapshot:
            self._generators = snapshot.generators
        self._interceptions: dict[int, Interception] = {}
        # Averaged with the step's tensors, so that rank 0 never saves a state that another rank's failure has spoiled.
        self._failed = torch.zeros(1, device=self._device)
        self.error: Exception | None = None
        self._intercept()

    @property
    def spoiled(self) -> bool:
        return self.error is not None or bool(self._failed)

    def before_batch(self, batch: object, batch_idx: int) -> None:
        self._intercept()  # Callbacks may replace the optimizers in mid-run.
        self._contain(self._diagnostic.before_batch, batch, batch_idx)

    def _intercept(self) -> None:
        for optimizer in self._loop.optimizers:
            if id(optimizer) not in self._interceptions:
                self._interceptions[id(optimizer)] = Interception(optimizer, "step", partial(self._step, optimizer))

    def _step(self, optimizer: torch.optim.Optimizer, step: Callable, *args: object, **kwargs: object) -> object:
        # A gradient scaler skips a step by not calling it, except that a fused optimizer is called and told.
        is_skipped = not self._diagnostic.sees_skipped_steps and getattr(optimizer, "found_inf", False)
        if is_skipped or not self._loop.optimizers:
            return step(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")

        def closure_then_ours(*arguments: object) -> object:
            loss = closure(*arguments)  # type: ignore[operator]
            self._before_step(optimizer)
            return loss

        if not callable(closure):
            self._before_step(optimizer)
        elif args:
            args = (closure_then_ours, *args[1:])
        else:
            kwargs["closure"] = closure_then_ours
        result = step(*args, **kwargs)
        self._contain(self._diagnostic.after_step, optimizer)
        return result

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._ranks.size > 1:
            try:
                with torch.no_grad():
                    self._failed.add_(float(self.error is not None)).clamp_(max=1)
                    self._ranks.average([self._failed, *self._diagnostic.step_tensors()])
            except RankError as error:
                self.error = self.error or error
        self._contain(self._diagnostic.before_step, optimizer)

    def _contain(self, work: Callable[..., None], *arguments: object) -> None:
        if self.error is not None:
            return
        random = self._diagnostic.steps_draw_random_numbers
        try:
            with (
                borrowed_randomness(None, self._device, self._generators) if random else nullcontext(),
                torch.no_grad(),
            ):
                work(self._model, *arguments)
        except Exception as error:
            self.error = error
            free(error)

    def remove(self) -> None:
        for interception in self._interceptions.values():
            interception.remove()
