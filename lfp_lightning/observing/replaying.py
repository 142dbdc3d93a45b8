"""Running a module's own ``training_step`` or ``validation_step`` again, and recording what it does."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from lfp_lightning.core.calling import device_of, overrides
from lfp_lightning.core.errors import NotApplicableError, UsageError, is_out_of_memory
from lfp_lightning.core.internals import PARAMETERS, unrecorded
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.structures import fresh
from lfp_lightning.core.write_guard import WriteGuard, keeping_graphs
from lfp_lightning.observing import declaring
from lfp_lightning.observing.declaring import Declaration
from lfp_lightning.observing.recording import EndOfStep, Recorder
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.tape import Function, Tail

StepFunction = Callable[[nn.Module, object], object]


def has_training_step(model: nn.Module) -> bool:
    return overrides(model, "training_step")


def call_step(model: nn.Module, batch: object, batch_idx: int = 0, method: str = "training_step") -> object:
    """What one of the module's steps returns for a copy of ``batch``. Call it in a :func:`rehearsal`."""
    step: Function = getattr(model, method)
    code = getattr(inner := inspect.unwrap(step), "__code__", None)
    names = () if code is None else code.co_varnames[inspect.ismethod(inner) : code.co_argcount]
    if "dataloader_iter" in names:
        raise NotApplicableError(f"{method} draws its own batches from dataloader_iter. Pass probe=(x, y).")
    takes_index = code is None or code.co_argcount > 2 or code.co_flags & inspect.CO_VARARGS
    try:
        return step(*(fresh(batch), batch_idx, 0)[: 3 if "dataloader_idx" in names else 2 if takes_index else 1])
    except EndOfStep as end:
        return end.value


def loss_in(returned: object) -> Tensor | None:
    """The loss in what a step returned."""
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    return loss if isinstance(loss, Tensor) else None


def run_step(model: nn.Module, batch: object, batch_idx: int = 0) -> Tensor | None:
    """The loss of ``training_step`` on a copy of ``batch``, or None if it skips it. Call it in a :func:`rehearsal`."""
    return loss_in(call_step(model, batch, batch_idx))


def trainable_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules that hold trainable weights, at any depth, by name."""
    holds: dict[nn.Module, bool] = {}

    def visit(module: nn.Module) -> bool:
        if module not in holds:
            holds[module] = any(p is not None and p.requires_grad for p in PARAMETERS.of(module).values())
            holds[module] |= sum(visit(child) for child in module.children()) > 0
        return holds[module]

    with unrecorded():
        return [(name, module) for name, module in model.named_modules() if visit(module)]


@dataclass(frozen=True)
class Replay:
    """One recorded run of a step, with its graph."""

    loss: Tensor | None
    returned: object
    recorder: Recorder
    declarations: list[Declaration]

    @cached_property
    def tail(self) -> Tail | None:
        """The operations that gave the loss, if it has a gradient."""
        if self.loss is None or not self.loss.requires_grad:
            return None
        with unrecorded():
            return Tail(self.recorder.tape.value(self.loss))


@contextmanager
def stepping(model: nn.Module, guard: WriteGuard | None, seed: int | None) -> Iterator[None]:
    """A rehearsal with gradients, from a fixed seed or else with the random numbers that the run is about to draw.

    Raises:
        NotApplicableError: If the step inside raises.
    """
    try:
        with (
            rehearsal(model, guard, hooks=False) as snapshot,
            borrowed_randomness(seed, device_of(model), snapshot.generators),
            torch.enable_grad(),
            keeping_graphs(),
        ):
            yield
    except Exception as error:
        if isinstance(error, NotApplicableError | UsageError) or is_out_of_memory(error):
            raise
        raise NotApplicableError(
            f"training_step failed when it was run again ({type(error).__name__}: {error}). "
            "Pass probe=(x, y) and forward=lambda model, x: ..., which need no step."
        ) from error


def replay(model: nn.Module, batch: object, seed: int = 0, step: StepFunction = call_step, **options: bool) -> Replay:
    """Run and record ``training_step``, or another ``step``, from a fixed seed, in the module's present mode.

    ``options`` are those of :class:`Recorder`.

    Raises:
        NotApplicableError: If the step raises.
    """
    recorder, declarations = Recorder(model, **options), list[Declaration]()
    declaring.listeners.append(declarations)
    try:
        with stepping(model, recorder, seed):
            recorder.record_calls(trainable_modules(model))
            recorder.logged.listen_to(model)
            returned = step(model, batch)
    finally:
        declaring.listeners.pop()
    return Replay(loss_in(returned), returned, recorder, declarations)
