"""A context in which a module's own steps and hooks can run without the run noticing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lfp_lightning.core.internals import TRAINER, trainer_of
from lfp_lightning.core.snapshot import Snapshot
from lfp_lightning.core.untouched import Silence, preserved
from lfp_lightning.core.write_guard import WriteGuard
from lfp_lightning.observing.recording import EndOfStep, StepGuard


class _Proxy:
    """Reads come from the real object. Writes stay here."""

    def __init__(self, real: Any, **own: Any) -> None:
        vars(self).update(own, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


def _end_step(closure: Callable | None = None, *args: Any, **kwargs: Any) -> None:
    raise EndOfStep(closure and closure())


def _end_at_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
    raise EndOfStep(loss)


def _silence(module: Any) -> None:
    """Nothing is logged, and under manual optimisation the step ends before any weight moves."""
    silence, trainer = Silence(), trainer_of(module)
    vars(module).update(log=silence, log_dict=silence, print=silence, manual_backward=_end_at_backward)
    if trainer is not None and not isinstance(trainer, _Proxy):
        optimizers = module.optimizers()
        inert = [_Proxy(o, step=_end_step) for o in (optimizers if isinstance(optimizers, list) else [optimizers])]
        vars(module)["optimizers"] = lambda *_, **__: inert if isinstance(optimizers, list) else inert[0]
        vars(module)[TRAINER.name] = _Proxy(trainer, logger=silence if trainer.loggers else None, loggers=[])


@contextmanager
def rehearsal(model: nn.Module, guard: WriteGuard | None = None, *, hooks: bool = True) -> Iterator[Snapshot]:
    """A context in which the module's steps and hooks log nothing, and after which all that they changed is undone."""
    trainer = trainer_of(model)
    run = [] if trainer is None else [*trainer.optimizers, *(c.scheduler for c in trainer.lr_scheduler_configs)]
    with preserved(
        model, *run, getattr(trainer, "datamodule", None), guard=guard or StepGuard(model), hooks=hooks
    ) as snapshot:
        for module in snapshot.modules:
            if hasattr(type(module), "log_dict"):
                _silence(module)
        yield snapshot
