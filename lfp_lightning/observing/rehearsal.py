"""A context in which a module's own steps and hooks can run without the run noticing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lfp_lightning.core.effects import contained
from lfp_lightning.core.snapshot import Snapshot
from lfp_lightning.core.stand_ins import Silence
from lfp_lightning.core.untouched import preserved
from lfp_lightning.core.write_guard import WriteGuard
from lfp_lightning.observing.recording import EndOfStep, StepGuard


class _Proxy:
    """A stand-in that reads from the real object and keeps what is written to itself."""

    def __init__(self, real: Any, **own: Any) -> None:
        vars(self).update(own, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


def _end_step(closure: Callable | None = None, *args: Any, **kwargs: Any) -> None:
    raise EndOfStep(closure and closure())


def _end_at_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
    raise EndOfStep(loss)


def _inert_optimizers(module: Any, *args: object, **kwargs: object) -> object:
    found = type(module).optimizers(module)
    return [_Proxy(one, step=_end_step) for one in found] if isinstance(found, list) else _Proxy(found, step=_end_step)


def _silence(module: nn.Module) -> None:
    """Make a LightningModule log and print nothing, and end a manually optimised step before any weight moves."""
    if hasattr(type(module), "log_dict"):
        silence, optimizers = Silence(), partial(_inert_optimizers, module)
        vars(module).update(log=silence, log_dict=silence, print=silence)
        vars(module).update(manual_backward=_end_at_backward, optimizers=optimizers)


@contextmanager
def rehearsal(model: nn.Module, guard: WriteGuard | None = None, *, hooks: bool = True) -> Iterator[Snapshot]:
    """A context in which the module's steps and hooks log and save nothing, and after which their work is undone."""
    with contained(replay=True), preserved(model, guard=guard or StepGuard(model), hooks=hooks) as snapshot:
        snapshot.visit_modules(_silence)
        yield snapshot
