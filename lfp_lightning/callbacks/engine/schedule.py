"""When readings are taken."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from numbers import Integral
from typing import Literal

from lfp_lightning.core.errors import UsageError

_READINGS_PER_DECADE = 20


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


class Schedule:
    """A rule that depends on the step and epoch alone, so that a resumed run reads where the whole run would have.

    Attributes:
        by_name: Whether the user named each step, and so wants those readings whatever they cost.
    """

    def __init__(
        self, every_n_epochs: int | None, every_n_steps: int | None, steps: Literal["log"] | Sequence[int] | None
    ) -> None:
        for name, count in (("every_n_epochs", every_n_epochs), ("every_n_steps", every_n_steps)):
            if count is not None:
                require_count(name, count)
        if isinstance(steps, str | Integral) and steps != "log":
            raise UsageError(f"schedule must be 'log' or a list of steps, not {steps!r}.")
        self._logarithmic = isinstance(steps, str)
        self._listed = [] if steps is None or isinstance(steps, str) else sorted(steps)
        for step in self._listed:
            require_count("Each step in schedule", step, least=0)
        self._every_n_steps = every_n_steps
        # A rule in steps replaces the default of one reading an epoch.
        by_steps = every_n_steps is not None or steps is not None
        self._every_n_epochs = None if by_steps and every_n_epochs == 1 else every_n_epochs
        self.by_name = bool(self._listed) and not (self._every_n_steps or self._every_n_epochs)

    def _marks_up_to(self, step: int) -> int:
        marks = bisect_right(self._listed, step) + (step // self._every_n_steps if self._every_n_steps else 0)
        if self._logarithmic and step:
            marks += 1 + math.floor(_READINGS_PER_DECADE * math.log10(step) + 1e-9)
        return marks

    def due(self, previous_step: int, step: int, finished_epoch: int | None) -> bool:
        """Whether a batch that moved the count of steps, and perhaps finished an epoch (from 1), needs a reading."""
        if finished_epoch and self._every_n_epochs and finished_epoch % self._every_n_epochs == 0:
            return True
        return self._marks_up_to(step) > self._marks_up_to(previous_step)
