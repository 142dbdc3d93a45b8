"""What an error in a diagnostic leads to. Only a wrong argument, or ``strict=True``, ever stops the run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lfp_lightning.observing.held_out import NotHeldOutError
from lfp_lightning.record import Cause
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.memory import free
from lfp_lightning.watching.plugin import Plugin
from lfp_lightning.watching.ranks import cause_of, describe


class Failures:
    """One diagnostic's policy in one run, which every rank applies alike.

    Attributes:
        epochs: The epochs completed, for the record.
        stood_down: Whether the diagnostic takes no more readings.
    """

    def __init__(self, diagnostic: Plugin, loop: Loop) -> None:
        self._diagnostic, self._loop = diagnostic, loop
        self._warned: set[str] = set()
        self.epochs = 0
        self.stood_down = False

    @property
    def reason(self) -> str | None:
        """Why it stood down, if it has."""
        return self._diagnostic.record.context.get("stood_down", "It failed") if self.stood_down else None

    def stops_the_start(self, error: Exception) -> bool:
        """Whether an error in set-up or in the first reading is raised, where it costs the user no training."""
        diagnostic, cause = self._diagnostic, cause_of(error)
        own_bug = cause not in (Cause.NOT_APPLICABLE, Cause.OUT_OF_MEMORY) and not diagnostic.stands_down_on_errors
        return diagnostic.options.strict or cause is Cause.USAGE or own_bug

    @contextmanager
    def forgiven(self, what: str, *, for_good: bool = False, at_start: bool = False) -> Iterator[None]:
        """Record an error in the block and warn once. A method that does not apply ends the readings."""
        try:
            yield
        except Exception as error:
            self.record(error, what, for_good=for_good, at_start=at_start)

    def record(self, error: Exception, what: str, *, for_good: bool = False, at_start: bool = False) -> None:
        record, step, message, cause = self._diagnostic.record, self._loop.step, describe(error), cause_of(error)
        record.failures.append({"step": step, "epoch": self.epochs, "error": message, "cause": cause.value})
        if cause is Cause.OUT_OF_MEMORY:
            free(error)
        is_no_fault = isinstance(error, NotHeldOutError)  # Some libraries serve a validation loader in every run.
        if not is_no_fault and (self._diagnostic.options.strict or (at_start and self.stops_the_start(error))):
            self.stood_down |= for_good
            raise error
        if cause is Cause.NOT_APPLICABLE or for_good:
            self.stand_down(str(error) if cause is Cause.NOT_APPLICABLE else f"{what} ({message})")
        elif what not in self._warned:
            self._warned.add(what)
            self._warn(
                f"{record.name}: {what} at step {step} ({message}). Training goes on; failures are listed in "
                ".failures, and strict=True raises instead."
            )

    def stand_down(self, reason: str) -> None:
        """End the readings, and say so."""
        record, reason = self._diagnostic.record, reason if reason.endswith(".") else f"{reason}."
        self.stood_down, record.context["stood_down"] = True, reason
        self._warn(
            f"{record.name} stands down at step {self._loop.step}, and training goes on with no more readings. {reason}"
        )

    def _warn(self, text: str) -> None:
        if self._loop.speaks:
            warnings.warn(text, RuntimeWarning, stacklevel=1)
