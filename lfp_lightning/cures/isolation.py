"""What stands between a trial and the user's files and loggers."""

import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.profilers import PassThroughProfiler
from torch import Tensor

from lfp_lightning.core.effects import contained
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.runs.assembly import quiet_lightning

Checkpoint = dict[str, Any]
_FRAMEWORKS = ("pytorch_lightning.", "lightning.", "lfp_lightning.")


@contextmanager
def undisturbed() -> Iterator[None]:
    """A context in which Trainers come and go in silence, and leave the process its random numbers and signals."""
    # Each Trainer puts back the handlers that it found, and they do not end in the order in which they began.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    devices = torch.random.fork_rng(range(torch.cuda.device_count()), enabled=torch.cuda.is_initialized())
    try:
        with quiet_lightning(), devices, borrowed_randomness():
            warnings.simplefilter("ignore")
            yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


class NoLogger(DummyLogger):
    """A logger of nothing, for modules and callbacks that count on one. What they write in its folder is contained."""

    @property
    def save_dir(self) -> str:
        return "."

    log_dir = save_dir


class HeldCheckpoint(CheckpointIO):
    """Keeps a Trainer's last checkpoint in memory, whatever path it is given."""

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint = checkpoint or {}

    def save_checkpoint(self, checkpoint: Checkpoint, *_: object, **__: object) -> None:  # type: ignore[override]
        self.checkpoint = _copied({key: value for key, value in checkpoint.items() if "hyper_parameters" not in key})

    def load_checkpoint(self, *_: object, **__: object) -> Checkpoint:
        """A copy, from which an ended run goes on with a new epoch. Lightning would first give it an empty one."""
        checkpoint = _copied(self.checkpoint)
        loop = checkpoint["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
        if epochs["completed"] == epochs["ready"]:
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        return checkpoint

    def remove_checkpoint(self, path: object) -> None:
        """Nothing: there is no file."""


def _copied(checkpoint: Checkpoint) -> Checkpoint:
    return apply_to_collection(checkpoint, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def checkpoint_of(trainer: pl.Trainer) -> Checkpoint:
    """What ``save_checkpoint`` would write."""
    usual, trainer.strategy.checkpoint_io = trainer.strategy.checkpoint_io, (held := HeldCheckpoint())
    try:
        trainer.save_checkpoint("memory")
    finally:
        trainer.strategy.checkpoint_io = usual
    return held.checkpoint


class Containment(PassThroughProfiler):
    """Keeps what the user's own steps and hooks print, log and save from the outside.

    It is a profiler since Lightning tells nobody else of the start and the end of each hook.
    """

    def __init__(self, trainer: pl.Trainer, module: pl.LightningModule, callbacks: list[pl.Callback]) -> None:
        super().__init__()
        self._owners = {
            f"[LightningModule]{type(module).__name__}": module,
            **{f"[Callback]{callback.state_key}": callback for callback in callbacks},
        }
        self._steps = {
            f"[Strategy]{type(trainer.strategy).__name__}.{name}_step" for name in ("training", "validation")
        }
        self._is_users = cache(self._is_users)  # type: ignore[method-assign]

    def _is_users(self, action: str) -> bool:
        owner, _, hook = action.rpartition(".")
        method = getattr(self._owners.get(owner), hook, None) if hook.startswith("on_") else None
        return action in self._steps or not getattr(method, "__module__", _FRAMEWORKS[0]).startswith(_FRAMEWORKS)

    def profile(self, action_name: str) -> AbstractContextManager[None]:  # type: ignore[override]
        return contained(replay=True) if self._is_users(action_name) else nullcontext()
