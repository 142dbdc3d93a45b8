"""One problem, trained under LearningForecast alone or under ``diagnostics()``."""

import math
import statistics
import time
from typing import Literal

from pytorch_lightning import Callback, Trainer

from lfp_lightning.callbacks import LearningForecast
from scripts.bench.problem import Problem
from scripts.bench.training import Outcome, fit

SCORED_STEPS = (25, 50, 100, 200, 400)
_TIMED_POINTS, _TIMED_PASSES = 1 << 14, 20


class _StepClock(Callback):
    """Notes the processor time at the start of each step."""

    def __init__(self) -> None:
        self._starts: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._starts.append(time.process_time())

    def extra_seconds(self, step: int) -> float:
        """How much longer than usual the step took that ended with the reading at ``step``."""
        lengths = [end - start for start, end in zip(self._starts, self._starts[1:], strict=False)]
        return lengths[step - 1] - statistics.median(lengths)


def alone(problem: Problem, method: Literal["auto", "kernel", "extrapolation"]) -> Outcome:
    """With no budget. Only the forecasts that can be scored at four times their step are asked for."""
    steps = [step for step in SCORED_STEPS if 4.4 * step <= problem.steps]
    forecast, clock = LearningForecast(schedule=steps, method=method, strict=True), _StepClock()
    try:
        outcome = fit(problem, [clock, forecast])
    except FloatingPointError:
        return Outcome(problem.family, [], math.inf)
    if kernels := [r["step"] for r in forecast.history if r["step"] in steps and r.get("method") == "kernel"]:
        a_pass = _pass_seconds(problem, forecast.context["probe_size"])
        outcome.passes = [clock.extra_seconds(step) / a_pass for step in kernels]
    return outcome


def _pass_seconds(problem: Problem, points: int) -> float:
    """The processor time of a forward pass, a backward pass and an update on the probe's points, in a bare loop."""
    optimizer, times = problem.configure()[0], []
    x, y = problem.train
    for _ in range(1 + min(_TIMED_PASSES, 2 * _TIMED_POINTS // points)):
        started = time.process_time()
        optimizer.zero_grad()
        problem.loss(problem.network, x[:points], y[:points]).backward()
        optimizer.step()
        times.append(time.process_time() - started)
    return sum(times[1:]) / len(times[1:])
