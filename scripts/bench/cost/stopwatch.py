"""The time that a Trainer spends in its callbacks."""

import time

from pytorch_lightning.profilers import Profiler


class Stopwatch(Profiler):
    """Adds up the seconds in the callbacks' hooks and the strategy's ``on_`` hooks, where set-up and readings lie.

    Two runs differ by more than the few percent in question, so the callbacks are timed within one.

    Args:
        leave_out: The class of a callback that belongs to the benchmark.
    """

    def __init__(self, leave_out: type | None = None) -> None:
        super().__init__()
        self.seconds, self._began, self._depth = 0.0, 0.0, 0
        self._left_out = f"[Callback]{leave_out.__qualname__}." if leave_out else ()

    def _counts(self, action: str) -> bool:
        if action.startswith("[Strategy]"):
            return ".on_" in action
        return action.startswith("[Callback]") and not action.startswith(self._left_out)

    def start(self, action_name: str) -> None:
        if self._counts(action_name):
            self._depth += 1
            if self._depth == 1:
                self._began = time.perf_counter()

    def stop(self, action_name: str) -> None:
        if self._counts(action_name):
            self._depth -= 1
            if not self._depth:
                self.seconds += time.perf_counter() - self._began
