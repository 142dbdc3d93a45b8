"""Running a module's own ``training_step`` again, and recording what it does."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lfp_lightning.core.calling import device_of, overrides
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.internals import PARAMETERS, unrecorded
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.structures import fresh
from lfp_lightning.core.write_guard import keeping_graphs
from lfp_lightning.observing import declaring
from lfp_lightning.observing.finding import Candidate, Key, candidates
from lfp_lightning.observing.recording import EndOfStep, Recorder
from lfp_lightning.observing.rehearsal import rehearsal


def has_training_step(model: nn.Module) -> bool:
    return overrides(model, "training_step")


def run_step(model: Any, batch: Any, batch_idx: int = 0) -> Tensor | None:
    """The loss of ``training_step`` on a copy of ``batch``, or None if it skips it. Call it in a :func:`rehearsal`."""
    step = model.training_step
    code = getattr(inspect.unwrap(step), "__code__", None)
    takes_index = code is None or code.co_argcount > 2 or code.co_flags & inspect.CO_VARARGS
    if code is not None and "dataloader_iter" in code.co_varnames[: code.co_argcount]:
        raise NotApplicableError("training_step draws its own batches from dataloader_iter. Pass probe=(x, y).")
    try:
        result = step(*(fresh(batch), batch_idx)[: 2 if takes_index else 1])
    except EndOfStep as end:
        result = end.value
    return result.get("loss") if isinstance(result, Mapping) else result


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
    """One recorded run of a training step, with its graph."""

    loss: Tensor | None
    recorder: Recorder
    candidates: dict[Key, Candidate]


def replay(model: nn.Module, batch: Any, seed: int = 0, step: Callable[[nn.Module, Any], Any] = run_step) -> Replay:
    """Run and record ``training_step``, or another ``step``, from a fixed seed, in the module's present mode.

    Raises:
        NotApplicableError: If the step raises.
    """
    recorder = Recorder(model)
    declaring.listeners.append(declarations := [])  # type: ignore[var-annotated]
    try:
        with (
            rehearsal(model, recorder, hooks=False) as snapshot,
            borrowed_randomness(seed, device_of(model), snapshot.generators),
            torch.enable_grad(),
            keeping_graphs(),
        ):
            recorder.record_calls(trainable_modules(model))
            loss = step(model, batch)
    except (NotApplicableError, UsageError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise NotApplicableError(
            f"training_step failed when it was run again ({type(error).__name__}: {error}). "
            "Pass probe=(x, y) and forward=lambda model, x: ..., which need no step."
        ) from error
    finally:
        declaring.listeners.pop()
    with torch.enable_grad():
        return Replay(loss, recorder, candidates(loss, recorder, declarations))
