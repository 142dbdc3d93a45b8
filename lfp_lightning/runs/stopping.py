"""Ending a run early at a point that it can resume from: after Ctrl-C or SIGTERM, or when it has diverged."""

import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor
from torch.multiprocessing import ProcessExitedException

from lfp_lightning.core.internals import SIGNALS, START_METHOD
from lfp_lightning.runs.saving import Pace, save_checkpoint

INTERRUPTED, TERMINATED, DIVERGED = 128 + signal.SIGINT, 128 + signal.SIGTERM, 3

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_BETWEEN_LOOKS = 0.5
# Weights can blow up until every unit is dead, which leaves the training loss finite and only other inputs at NaN.
_HUGE = 1e8
_PATIENCE = 20  # steps with a NaN loss, which a loss scaler or the module itself may be skipping


class Stop(SystemExit):
    """The run ends early. Its code, one of the three above, is all that a spawned worker can tell its parent."""


class RunGuard(Callback):
    """Keeps the last good checkpoint, and stops the run with every rank at the same step.

    The checkpoint is written at the end of training, on a signal, and after epochs unless that was seconds ago. Looking
    at the weights or asking the other ranks makes the host wait for the device, so it is done about twice a second.

    Args:
        path: Where the checkpoint goes; None writes none.

    Attributes:
        code: The exit code of the signal that this process has received, or 0.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._pace = Pace()
        self.code = 0
        self._users_handlers: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}
        self._checked: set[str] = set()
        self._losses: deque[Tensor] = deque(maxlen=_PATIENCE)
        self._interval, self._since_look, self._looked_at = 1, 0, 0.0
        self._resumable = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._users_handlers = {number: signal.getsignal(number) for number in _SIGNALS}

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_signals(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_signals(trainer)
        # By name, since FSDP2 swaps the tensors and frees the old ones. A weight that starts infinite, such as a logit
        # that masks, is meant to be.
        self._checked = {
            name
            for name, weight in pl_module.named_parameters()
            if not torch.nn.parameter.is_lazy(weight) and _below([weight], math.inf)
        }
        self._looked_at = time.monotonic()

    def on_before_optimizer_step(self, *_: object) -> None:
        self._resumable = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._since_look += 1
        self._resumable = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        urgent = bool(self.code)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach().reshape(()))
            urgent = urgent or (loss.is_cpu and not math.isfinite(self._losses[-1]))
        due = self._since_look >= self._interval or (urgent and trainer.world_size == 1)
        # A checkpoint of an epoch's last batch would resume without that epoch's validation and metrics.
        if due and self._resumable and not trainer.is_last_batch:
            self._look(trainer, save=False)

    def on_validation_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        # Ranks may have different numbers of validation batches, so they cannot agree here.
        if self.code and trainer.world_size == 1 and (self._resumable or trainer.sanity_checking):
            self._look(trainer, save=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._look(trainer, save=self._pace.due)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._look(trainer, save=True, last=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # A signal to the whole process group also ends a loader's workers, whose error may arrive before the step ends.
        if self.code and isinstance(exception, Exception) and trainer.world_size == 1 and self._resumable:
            with suppress(Stop):  # An error raised here would skip Lightning's teardown.
                self._look(trainer, save=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._users_handlers = {}
        self._losses.clear()

    def _take_signals(self, trainer: Trainer) -> None:
        """Lightning's handlers stop in mid-step, or start a collective on one rank. It restores the earlier ones."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if self._users_handlers[number] != signal.SIG_IGN:
                    signal.signal(number, self._on_signal)
        if trainer.received_sigterm and (connector := SIGNALS.find(trainer)):
            connector.received_sigterm, self.code = False, TERMINATED

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.code == INTERRUPTED:
            raise KeyboardInterrupt  # The second Ctrl-C does not wait.
        self.code = self.code or 128 + number
        if callable(handler := self._users_handlers.get(number)) and handler is not signal.default_int_handler:
            handler(number, frame)

    def _look(self, trainer: Trainer, *, save: bool, last: bool = False) -> None:
        losses = torch.stack([loss.float() for loss in self._losses]).tolist() if self._losses else [0.0]
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        weights: list[Tensor] = [w for name, w in trainer.lightning_module.named_parameters() if name in self._checked]
        diverged = (
            not _below(weights, _HUGE if _logs_nan_loss(trainer) else math.inf)
            or (math.isinf(losses[-1]) and not scaled)
            or (len(losses) == _PATIENCE and not any(map(math.isfinite, losses)))
        )
        now, first = time.monotonic(), trainer.is_global_zero
        pace = self._since_look * _SECONDS_BETWEEN_LOOKS / max(now - self._looked_at, 1e-6)
        votes = [
            *(diverged, self.code == INTERRUPTED, self.code == TERMINATED, not math.isfinite(losses[-1])),
            *(first and save, first * min(int(pace), 2 * self._interval)),
        ]
        if trainer.world_size > 1:
            shared = torch.tensor(votes, dtype=torch.float32, device=trainer.strategy.root_device)
            votes = trainer.strategy.reduce(shared, reduce_op="sum").tolist()
        diverged, interrupted, terminated, doubtful, save = map(bool, votes[:5])
        self._interval, self._since_look, self._looked_at = max(1, int(votes[5])), 0, now
        if diverged:
            raise Stop(DIVERGED)
        signalled = interrupted or terminated
        if self._path and not trainer.sanity_checking and (last or signalled or (save and not doubtful)):
            with self._pace.job():
                save_checkpoint(trainer, self._path)
        if signalled:
            raise Stop(INTERRUPTED if interrupted else TERMINATED)


class CheckpointingGuard(RunGuard, Checkpoint):
    """A guard that Lightning knows as the run's checkpointer: it is called last, and no other one is added."""


def _logs_nan_loss(trainer: Trainer) -> bool:
    return any("loss" in key and not value.isfinite().all() for key, value in trainer.callback_metrics.items())


def _below(weights: list[Tensor], limit: float) -> bool:
    # A sharded weight is judged by each rank's own part.
    parts = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights)
    flags = [(part.detach().abs() < limit).all() for part in parts if not part.is_sparse]
    return not flags or bool(torch.stack([flag.to(flags[0].device) for flag in flags]).all())


@contextmanager
def early_stops(trainer: Trainer) -> Iterator[None]:
    """Around ``fit``: raise :class:`Stop` for a signal or a divergence, whichever process or error it showed in."""
    (guard,) = [callback for callback in trainer.callbacks if isinstance(callback, RunGuard)]  # type: ignore[attr-defined]
    try:
        with _stops_of_workers(trainer):
            yield
    except Exception as error:
        if guard.code:
            raise Stop(guard.code) from error
        raise


@contextmanager
def _stops_of_workers(trainer: Trainer) -> Iterator[None]:
    """In the parent of spawned or forked workers: pass signals on to them, and raise their :class:`Stop` here."""
    launcher, parent = trainer.strategy.launcher, os.getpid()
    codes: list[int] = []
    if not START_METHOD.find(launcher) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def pass_on(number: int, frame: FrameType | None) -> None:
        if os.getpid() != parent:  # a forked worker, which has its own handler
            return
        workers = [worker for worker in getattr(launcher, "procs", ()) if isinstance(worker, BaseProcess)]
        if not workers or (codes and number == signal.SIGINT):
            raise Stop(128 + number)
        codes.append(128 + number)
        with suppress(ProcessLookupError):
            # Not SIGINT: the terminal has sent them that too, and a second one would not wait for the checkpoint.
            workers[0].terminate()

    earlier = {number: signal.signal(number, pass_on) for number in _SIGNALS}
    try:
        yield
    except ProcessExitedException as error:
        if codes or error.exit_code in (INTERRUPTED, TERMINATED, DIVERGED):
            raise Stop(codes[0] if codes else error.exit_code) from None
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
