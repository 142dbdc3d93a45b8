"""Keeping readings to a share of the training time, by reading less often."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lfp_lightning.callbacks.engine.ranks import Ranks
from lfp_lightning.core.errors import UsageError

# Readings may always take this part of the budget, however dear the set-up was, or a short run would get none.
_ALWAYS_FREE = 0.25
_CHEAP_READING_SECONDS = 0.1
# A probe has 128 points or more; or from 16, if they are signals or fields with this many values among them.
_FEWEST_POINTS, _FEWEST_SIGNALS, _FEWEST_VALUES = 128, 16, 4096
_EARLY_STEP = 2


class Budget:
    """The time of one diagnostic, or of several that then read at the same steps.

    Rank 0's clock decides. After each reading it names the next step that can be afforded, so nothing is sent between.

    Args:
        share: Of the time that training itself takes. None sets no limit, and only keeps the account.

    Attributes:
        spent: The seconds that went on set-up and readings in this run.
    """

    def __init__(self, share: float | None) -> None:
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise UsageError(
                f"budget is a share of the training time, above 0 and at most 1, such as 0.05, not {share!r}."
            )
        self.share = share
        self.start(0, None, 0)

    def start(self, step: int, end: int | None, fewest: int) -> None:
        """Begin a run at ``step``, which is planned to ``end`` and is to have at least ``fewest`` readings."""
        self._began, self._first_step, self._end, self._fewest = time.perf_counter(), step, end, fewest
        self._granted = step
        self._next: int | None = None
        self.spent = self._optional = self._round = 0.0
        self._is_optional = False

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def whole_run(self, step: int, end: int | None) -> float:
        """The seconds that the run will have taken at ``end``, with no further reading."""
        steps_to_come = max(0, (end or 0) - step)
        return self.elapsed + (self.elapsed - self.spent) * steps_to_come / max(1, step - self._first_step)

    def _marks(self, after: int) -> list[int]:
        """The steps from which a reading is due whatever it costs: most of them late, where a diagnosis looks.

        One is in the first steps, where a rate that is too high overshoots.
        """
        if self._end is None:
            return [1 << after.bit_length()] if self._fewest else []
        marks = [math.ceil(self._end * (index / self._fewest) ** 1.5) for index in range(1, self._fewest)]
        marks[:1] = [min(mark, _EARLY_STEP) for mark in marks[:1]]
        return [mark for mark in marks if mark > after]

    def grants(self, step: int, end: int | None, ranks: Ranks) -> bool:
        """Whether a reading that is due at ``step`` is taken, in a run now planned to ``end``. Every rank must ask."""
        self._end = end
        if self.share is None or step == self._granted:
            return True
        if self._next is None:  # The first reading came before there was any training time to compare it with.
            self.plan(step, ranks)
        needed = any(mark <= step for mark in self._marks(self._granted)[:1])
        if needed or step >= (self._next or 0):
            self._granted, self._round, self._is_optional = step, 0.0, not needed
        return step == self._granted

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - began
            self.spent, self._round = self.spent + seconds, self._round + seconds
            self._optional += seconds * self._is_optional

    def plan(self, step: int, ranks: Ranks) -> None:
        """After a reading, find when the next can be afforded. Every rank must call this."""
        if self.share is None or step <= self._first_step:
            return
        training = self.elapsed - self.spent
        to_come = (2 + len(self._marks(step))) * self._round  # that one, the marks' and the last
        needed = min(self.spent + to_come, (self._optional + self._round) / _ALWAYS_FREE) / self.share
        self._next = ranks.from_first(
            self._first_step + math.ceil((step - self._first_step) * needed / max(training, 1e-9))
        )

    def affords(self, seconds: float, step: int, ranks: Ranks) -> bool:
        """Whether that much more work now fits the budget of the run so far, or of half the planned run."""
        if self.share is None:
            return True
        done = max(1, step - self._first_step)
        training = (self.elapsed - self.spent) * max(1.0, ((self._end or 0) - self._first_step) / 2 / done)
        return ranks.from_first(seconds <= _CHEAP_READING_SECONDS or self.spent + seconds <= self.share * training)

    def affordable_points(self, per_batch: int, seconds_per_batch: float, values_per_point: int) -> int:
        """The size of probe whose fewest readings fit, from the time of a forward pass: a third of a training step."""
        passes = (self.share or 1) * 3 * ((self._end or 0) - self._first_step) / (4 * self._fewest + 8)
        points = per_batch * max(passes, _CHEAP_READING_SECONDS / seconds_per_batch)
        fewest = min(_FEWEST_POINTS, max(_FEWEST_SIGNALS, _FEWEST_VALUES // values_per_point))
        return max(fewest, 1 << int(math.log2(max(points, 1))))
