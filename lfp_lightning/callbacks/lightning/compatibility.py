"""Which Trainers, strategies and models a diagnostic can watch."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.sharding import is_sharded
from lfp_lightning.record import State


def _has_unified_lightning() -> bool:
    """Whether ``lightning`` is Lightning's package, and not the user's own folder or file, which must not be run."""
    spec = find_spec("lightning")
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "pytorch", "callbacks", "callback.py").is_file() for folder in folders or ())


if TYPE_CHECKING or not _has_unified_lightning():
    AnyCallback = pl.Callback
else:

    class AnyCallback(pl.Callback, import_module("lightning.pytorch").Callback):
        """``pytorch_lightning`` and ``lightning.pytorch`` each accept only their own Callback class."""


class PicklableCallback(AnyCallback):
    """A callback whose pickle leaves out the methods of the module that Lightning lends it, and so the model."""

    def __getstate__(self) -> State:
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}


def callbacks_of(trainer: pl.Trainer) -> list[Any]:
    """The Trainer's own list, which its type does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined]


def class_names(instance: object) -> set[str]:
    """The names of an object's classes: unlike the classes, they are the same in both of Lightning's packages."""
    return {cls.__name__ for cls in type(instance).__mro__}


def check_strategy(trainer: pl.Trainer, *, reads_sharded_models: bool) -> None:
    names, remedy = (
        class_names(trainer.strategy),
        "Use strategy='ddp', or load a checkpoint and call .read(model, probe).",
    )
    known = names & {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
    if not known or names & {"DeepSpeedStrategy", "XLAStrategy"}:
        raise NotApplicableError(
            f"A reading needs the whole model on each rank, which {type(trainer.strategy).__name__} does not keep. "
            f"{remedy} FrequencySpectrum also reads under ModelParallelStrategy, which is FSDP2."
        )
    if not reads_sharded_models and is_sharded(trainer.lightning_module):
        raise NotApplicableError(f"This diagnostic needs whole weights on each rank, and they are sharded. {remedy}")
