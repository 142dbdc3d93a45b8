"""A Watch in a Trainer: Lightning's events, as the Watch's."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from multiprocessing.util import Finalize

import pytorch_lightning as pl
from torch import Tensor

from lfp_lightning.callbacks.keeper import Keeper
from lfp_lightning.callbacks.lightning.compatibility import callbacks_of
from lfp_lightning.callbacks.lightning.trainer_loop import TrainerLoop
from lfp_lightning.observing.recording import Log
from lfp_lightning.watching.closing import INTERRUPTED, Closing
from lfp_lightning.watching.interception import Interception
from lfp_lightning.watching.watch import Watch


class Attachment:
    """The one Watch of a Trainer's run. The first diagnostic makes it, and the others join.

    Each of them passes on each of Lightning's hooks, and the first to do so has the effect.

    Attributes:
        is_over: Whether the run has ended, and nothing of ours is left in it.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, self.loop, self.is_over = trainer, TrainerLoop(trainer), False
        self.watch = Watch(self.loop, _closing(trainer), trainer.current_epoch)
        self._keepers: list[Keeper] = []
        self._is_in_a_batch = self._has_trained = False
        self._validation_log: tuple[Log, Interception] | None = None
        # A strategy's hooks come after the callbacks' and the module's, which may anneal, build or swap weights.
        hooks: dict[str, Callable[..., object]] = {
            "on_train_batch_start": self._before_batch,
            "on_train_end": self._after_training,
            "backward": self._before_backward,
        }
        self._undo: list[Callable[[], object]] = [
            Interception(trainer.strategy, name, hook).remove for name, hook in hooks.items() if self.loop.trains
        ]
        # Lightning does not call `on_exception` in spawned or forked workers.
        if multiprocessing.parent_process() is not None and trainer.strategy.launcher is not None:
            self._undo.append(Finalize(None, self.abandon, (KeyboardInterrupt(),), exitpriority=0).cancel)

    def join(self, keeper: Keeper) -> None:
        self._keepers.append(keeper)
        keeper.join(self.watch, resume=self.loop.trains)

    def _monitored(self, step: int | None = None) -> set[str]:
        return {member.name for member in self.watch.members if self.loop.monitors.keys(member.name, step)}

    def _before_batch(self, hook: Callable, batch: object, batch_idx: int, *args: object) -> None:
        hook(batch, batch_idx, *args)
        if not self.loop.is_borrowed:
            self._is_in_a_batch, self.watch.epoch = True, self._trainer.current_epoch
            self.watch.before_batch(batch, batch_idx)
            if self.watch.review.is_due("train") and self.watch.will_read(ends_epoch=self._ends_epoch(batch_idx)):
                self.watch.review.before_step(batch, batch_idx)

    def _ends_epoch(self, batch_idx: int) -> bool:
        return self._trainer.is_last_batch or batch_idx + 1 == self._trainer.num_training_batches

    def _before_backward(
        self, backward: Callable[..., object], loss: Tensor, *args: object, **kwargs: object
    ) -> object:
        if (referee := self.watch.review.referee).is_listening:
            is_divided = self.loop.model.automatic_optimization
            referee.hear(loss.detach() * (self._trainer.accumulate_grad_batches if is_divided else 1))
        return backward(loss, *args, **kwargs)

    def after_batch(self, batch_idx: int) -> None:
        """Epochs are read here, on their last batch, so that validation, monitors and checkpoints all come after."""
        if self._is_in_a_batch:
            trainer, step, self._is_in_a_batch = self._trainer, self.loop.step, False
            ends_epoch = self._ends_epoch(batch_idx)
            self.watch.review.referee.after_step()
            self.watch.review.settle("train")
            self.watch.epoch += ends_epoch
            is_last = step == trainer.max_steps or self.watch.epoch == trainer.max_epochs
            wanted = self._monitored(None if ends_epoch else step)
            self.watch.after_step(ends_epoch=ends_epoch, is_last=is_last, wanted=wanted)

    def after_epoch(self) -> None:
        """Catch an epoch that the module cut short. Lightning also calls its hook when it stops in mid-epoch."""
        trainer = self._trainer
        if (
            self.watch.epoch == trainer.current_epoch
            and not trainer.should_stop
            and self.loop.step != trainer.max_steps
        ):
            self.watch.epoch += 1
            self.watch.between_steps(ends_epoch=True, wanted=self._monitored())

    def before_validation(self) -> None:
        if self.loop.trains:
            self.watch.between_steps(wanted=self._monitored())

    def before_held_out_batch(self, keeper: Keeper, batch: object, batch_idx: int) -> None:
        if self._keepers[:1] != [keeper]:
            return
        self.watch.before_held_out_batch(batch)
        if self.watch.review.before_validation_step(batch, batch_idx):
            logged = Log()
            self._validation_log = logged, Interception(self.loop.model, "log", partial(_also_into, logged))
            self._undo.append(self._validation_log[1].remove)

    def after_held_out_batch(self, returned: object) -> None:
        if self._validation_log is not None:
            (logged, interception), self._validation_log = self._validation_log, None
            interception.remove()
            self.watch.review.referee.hear_validation(returned, logged)

    def after_validation(self) -> None:
        """Evaluation on its own takes one reading, here."""
        if self.loop.trains:
            self.watch.after_validation()
        else:
            self.watch.begin(None)
            self._finish()

    def end_training(self) -> None:
        if not self._has_trained:
            self._has_trained = True
            self.watch.end_training()

    def _after_training(self, hook: Callable) -> None:
        hook()
        if not self.loop.is_borrowed:
            self._finish()

    def _finish(self) -> None:
        self.watch.finish()
        self.release()

    def abandon(self, exception: BaseException) -> None:
        """End early. After Ctrl-C there is still the verdict and the report of what was read."""
        if isinstance(exception, KeyboardInterrupt):
            self.watch.conclude(INTERRUPTED)
        self.release()

    def release(self) -> None:
        self.is_over = True
        while self._undo:
            self._undo.pop()()
        self.watch.release()
        while self._keepers:
            self._keepers.pop().leave()


def _also_into(
    logged: Log, log: Callable[..., None], name: str, value: object, *args: object, **kwargs: object
) -> None:
    logged[name] = value
    log(name, value, *args, **kwargs)


def _closing(trainer: pl.Trainer) -> Closing:
    """That of the Trainer's ``ClosingReport``, unless another callback makes the report."""
    writers = [one for one in callbacks_of(trainer) if getattr(one, "writes_report", False)]
    closings = [one.closing_in(trainer) for one in writers if hasattr(one, "closing_in")]
    return Closing(sends_report=False) if len(closings) < len(writers) else next(iter(closings), Closing())
