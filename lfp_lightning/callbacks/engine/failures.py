"""What an error in a diagnostic leads to. Only a wrong argument, or ``strict=True``, ever stops the run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import pytorch_lightning as pl

from lfp_lightning.callbacks.engine.plugin import Plugin
from lfp_lightning.callbacks.engine.ranks import RankError, describe, kind_of
from lfp_lightning.core.errors import NotApplicableError, UsageError


class Failures:
    """One run's policy, which every rank applies alike.

    Attributes:
        epochs: The epochs completed, for the record.
        stood_down: Whether the diagnostic takes no more readings.
    """

    def __init__(self, diagnostic: Plugin, trainer: pl.Trainer) -> None:
        self._diagnostic, self._trainer = diagnostic, trainer
        self._warned: set[str] = set()
        self.epochs = trainer.current_epoch
        self.stood_down = False

    def stops_the_start(self, error: Exception) -> bool:
        """Whether an error in set-up or in the first reading is raised, where it costs the user no training."""
        diagnostic, kind = self._diagnostic, kind_of(error)
        own_bug = kind is not NotApplicableError and not diagnostic.stands_down_on_errors
        return diagnostic.options.strict or kind is UsageError or own_bug

    @contextmanager
    def forgiven(self, what: str, *, for_good: bool = False, at_start: bool = False) -> Iterator[None]:
        """Record an error in the block and warn once. A method that does not apply ends the readings."""
        try:
            yield
        except Exception as error:
            self.record(error, what, for_good=for_good, at_start=at_start)

    def record(self, error: Exception, what: str, *, for_good: bool = False, at_start: bool = False) -> None:
        record, step = self._diagnostic.record, self._trainer.global_step
        message = str(error) if isinstance(error, RankError) else describe(error)
        record.failures.append({"step": step, "epoch": self.epochs, "error": message})
        if self._diagnostic.options.strict or (at_start and self.stops_the_start(error)):
            raise error
        if kind_of(error) is NotApplicableError or for_good:
            cause = str(error) if isinstance(error, NotApplicableError) else f"{what} ({message})"
            cause = cause if cause.endswith(".") else f"{cause}."
            self.stood_down, record.context["stood_down"] = True, cause
            text = f"{record.name} stands down at step {step}, and training goes on with no more readings. {cause}"
        else:
            text = (
                f"{record.name}: {what} at step {step} ({message}). Training goes on; failures are listed in "
                ".failures, and strict=True raises instead."
            )
        if (self.stood_down or what not in self._warned) and self._trainer.is_global_zero:
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        self._warned.add(what)
