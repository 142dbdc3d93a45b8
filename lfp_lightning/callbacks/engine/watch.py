"""One diagnostic's course through one call of ``fit``: when to read, what to do with a reading, and with a failure."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

from lfp_lightning.callbacks.engine.monitors import Monitors
from lfp_lightning.callbacks.engine.plain import to_plain
from lfp_lightning.callbacks.engine.publisher import Publisher
from lfp_lightning.callbacks.engine.ranks import RankError, describe
from lfp_lightning.callbacks.engine.reader import Reader
from lfp_lightning.callbacks.engine.stepper import Stepper
from lfp_lightning.core.randomness import borrowed_randomness

if TYPE_CHECKING:
    from lfp_lightning.callbacks.diagnostic import Diagnostic


class Watch:
    """Every rank makes the same decisions here, because they depend only on the Trainer's counters."""

    def __init__(
        self, diagnostic: "Diagnostic", trainer: pl.Trainer, reader: Reader, progress: dict[str, Any] | None
    ) -> None:
        self._diagnostic, self._trainer, self._reader, self._resumed = diagnostic, trainer, reader, progress
        self._publisher = Publisher(trainer)
        self._monitors = Monitors(trainer, diagnostic.name)
        self._stepper: Stepper | None = None
        self._previous_step, self._epochs = trainer.global_step, trainer.current_epoch
        self._attempted_step: int | None = None
        self._closing_step: int | None = None
        self._warned: set[str] = set()
        self._stopped = bool(progress and progress["stopped"])
        self._begun = False
        if diagnostic.history:
            self._inform_monitors(diagnostic.history[-1])

    def progress(self) -> dict[str, Any] | None:
        """What a later run needs to go on from here.

        ``stopped`` says that per-step work has failed: its state is then behind the network's, so nothing more is
        read. ``closing_step`` marks a reading that was taken only because training ended there.
        """
        if not self._begun:
            return self._resumed
        state = None
        with self._forgiven("Its state could not be saved, so a resumed run will take no readings"):
            state = self._plain_state()
        return {
            "step": self._trainer.global_step,
            "trained": self._trainer.state.fn == "fit",
            "closing_step": self._closing_step,
            "stopped": self._stopped or state is None or (self._stepper is not None and self._stepper.spoiled),
            "probe": self._reader.stored_probe,
            "state": state,
        }

    def _plain_state(self) -> dict[str, Any]:
        return to_plain(self._diagnostic.get_state(), f"The state of {self._diagnostic.name}")

    def begin(self) -> None:
        """Set up, and take the first reading. That tests the whole configuration, so its errors are always raised."""
        diagnostic, history = self._diagnostic, self._diagnostic.history
        self._reader.prepare(diagnostic, self._trainer.lightning_module, self._resumed and self._resumed["state"])
        self._begun = True
        if diagnostic.follows_steps and not self._stopped:
            self._stepper = Stepper(diagnostic, self._trainer, self._reader.ranks)
        if self._resumed is None:
            self._read(strict=True)
            self._plain_state()  # a state that cannot be stored is better found now than at the first checkpoint
            return
        self._attempted_step = self._trainer.global_step
        if history[-1]["step"] == self._resumed["closing_step"]:
            history.pop()  # the uninterrupted run would not have read there

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._epochs = self._trainer.current_epoch
        # Not at the start of training: the module's own hooks for that run after ours, and may finish building it.
        if not self._begun and self._reader.data is not None:
            self._reader.data.first_batch = batch
            self.begin()
        if self._stepper is not None:
            self._stepper.before_batch(batch, batch_idx)

    def after_batch(self, batch_idx: int) -> None:
        """Epochs are read here, on their last batch, so that validation, monitors and checkpoints all come after."""
        trainer, step = self._trainer, self._trainer.global_step
        if self._reader.ranks.size == 1:
            self._check_steps()
        if trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches:
            self.after_epoch()
        if self._diagnostic.options.schedule.due(self._previous_step, step, None) or self._monitors.look_at(step):
            self._read()
        elif step == trainer.max_steps or self._epochs == trainer.max_epochs:
            self._read_for_the_end()
        self._previous_step = step

    def before_validation(self) -> None:
        if self._monitors:
            self._read()

    def after_epoch(self) -> None:
        self._epochs, step = self._trainer.current_epoch + 1, self._trainer.global_step
        if self._monitors or self._diagnostic.options.schedule.due(step, step, self._epochs):
            self._read()

    def finish(self) -> None:
        self._check_steps()
        self._read_for_the_end()
        if self._begun:
            with self._publishing() as writes:
                if writes:
                    self._publisher.figures(self._diagnostic.record, self._diagnostic.figure, last=True)
                    self._publisher.findings(self._diagnostic.record)

    def release(self) -> None:
        if self._stepper is not None:
            self._stopped = self._stopped or self._stepper.spoiled
            self._stepper.remove()
            self._stepper = None

    def _read_for_the_end(self) -> None:
        if self._attempted_step != self._trainer.global_step:
            self._closing_step = self._trainer.global_step
            self._read()

    def _read(self, *, strict: bool = False) -> None:
        diagnostic, step = self._diagnostic, self._trainer.global_step
        if not self._begun or self._attempted_step == step:
            return
        self._attempted_step = step
        self._check_steps()
        reading = None
        if not self._stopped:
            with self._forgiven("A reading failed", strict=strict):
                reading = self._reader.read(diagnostic, self._trainer.lightning_module, step, self._epochs)
                diagnostic.history.append(reading)
        with self._publishing(strict=strict) as writes:
            scalars = self._inform_monitors(reading)
            if writes and reading is not None:
                self._publisher.scalars(scalars, step)
                self._publisher.figures(diagnostic.record, diagnostic.figure)

    def _inform_monitors(self, reading: dict[str, Any] | None) -> dict[str, float]:
        diagnostic = self._diagnostic
        latest = diagnostic.scalars(diagnostic.history[-1]) if diagnostic.history else {}
        scalars = {f"{diagnostic.name}/{key}": float(value) for key, value in latest.items()}
        finite = {key: value for key, value in scalars.items() if reading is not None and math.isfinite(value)}
        self._monitors.update(finite, withheld=set(scalars) - set(finite))
        return finite

    def _check_steps(self) -> None:
        if self._stepper is None:
            return
        error = self._stepper.error
        if error is None and self._reader.ranks.size == 1:
            return
        failures = len(self._diagnostic.failures)
        with (
            self._forgiven("Following the steps failed, and no more readings are taken"),
            self._reader.ranks.together(),
        ):
            if error is not None:
                raise error
        if len(self._diagnostic.failures) > failures:
            self._stopped = True
            self.release()

    @contextmanager
    def _publishing(self, *, strict: bool = False) -> Iterator[bool]:
        """Yields whether this rank writes. Loggers and figures may draw random numbers, or fail on rank 0 alone."""
        with self._forgiven("Logging failed", strict=strict), self._reader.ranks.together(), borrowed_randomness():
            yield self._reader.ranks.rank == 0

    @contextmanager
    def _forgiven(self, what: str, *, strict: bool = False) -> Iterator[None]:
        diagnostic, step = self._diagnostic, self._trainer.global_step
        try:
            yield
        except Exception as error:
            message = str(error) if isinstance(error, RankError) else describe(error)
            diagnostic.failures.append({"step": step, "epoch": self._epochs, "error": message})
            if strict or diagnostic.options.strict:
                raise
            if what not in self._warned and self._reader.ranks.rank == 0:
                warnings.warn(
                    f"{diagnostic.name}: {what} at step {step} ({message}). Training goes on; failures are listed in "
                    ".failures, and strict=True raises instead.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            self._warned.add(what)
