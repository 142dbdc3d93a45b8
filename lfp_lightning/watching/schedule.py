"""When readings are due."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from numbers import Integral
from typing import Literal

from lfp_lightning.core.errors import UsageError

_READINGS_PER_DECADE = 20
# The one schedule of `diagnostics()`: six steps to a doubling, which is twenty to a decade. The forecast's own steps,
# 25, 50, 100 and so on, are those whose key is a multiple of six.
GRID = {key: round(25 * 2 ** (key / 6)) for key in range(-24, 200)}
GRID_STEPS = sorted(set(GRID.values()))


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


class Schedule:
    """A rule that depends on the step and epoch alone, so that a resumed run reads where the whole run would have.

    Args:
        every_n_epochs: As in ``Diagnostic``.
        every_n_steps: Likewise.
        steps: Its ``schedule``.
        also: Further steps, which the diagnostic needs for itself.

    Attributes:
        every_n_epochs: None where epochs do not count.
        by_name: Whether the user named each step, and so wants those readings whatever they cost.
    """

    def __init__(
        self,
        every_n_epochs: int | None,
        every_n_steps: int | None,
        steps: Literal["log"] | Sequence[int] | None,
        also: Sequence[int] = (),
    ) -> None:
        for name, count in (("every_n_epochs", every_n_epochs), ("every_n_steps", every_n_steps)):
            if count is not None:
                require_count(name, count)
        if isinstance(steps, str | Integral) and steps != "log":
            raise UsageError(f"schedule must be 'log' or a list of steps, not {steps!r}.")
        self._logarithmic = isinstance(steps, str)
        listed = [] if steps is None or isinstance(steps, str) else list(steps)
        for step in listed:
            require_count("Each step in schedule", step, least=0)
        self._listed, self._every_n_steps = sorted({*listed, *also}), every_n_steps
        # A rule in steps replaces the default of one reading an epoch.
        by_steps = every_n_steps is not None or steps is not None
        self.every_n_epochs = None if by_steps and every_n_epochs == 1 else every_n_epochs
        self.by_name = bool(listed) and not (every_n_steps or self.every_n_epochs)

    def next_after(self, step: int) -> float:
        """The first later step that is due, whatever the epoch; ∞ if there is none."""
        later = bisect_right(self._listed, step)
        candidates = self._listed[later : later + 1]
        if self._every_n_steps:
            candidates.append(step - step % self._every_n_steps + self._every_n_steps)
        if self._logarithmic:
            mark = math.floor(_READINGS_PER_DECADE * math.log10(step) + 1e-9) + 1 if step else 0
            candidates.append(math.ceil(10 ** ((mark - 1e-9) / _READINGS_PER_DECADE)))
        return min(candidates, default=math.inf)

    def due(self, previous_step: int, step: int, finished_epoch: int | None) -> bool:
        """Whether a batch that moved the count of steps, and perhaps finished an epoch (from 1), needs a reading."""
        if finished_epoch and self.every_n_epochs and finished_epoch % self.every_n_epochs == 0:
            return True
        return self.next_after(previous_step) <= step
