"""Where trials run: one after another in this process, or side by side on Ray."""

import sys
from collections.abc import Callable, Mapping, Sequence

from lfp_lightning.core.errors import UsageError
from lfp_lightning.cures.experiment import Experiment
from lfp_lightning.cures.held_out import Yardstick
from lfp_lightning.cures.isolation import undisturbed
from lfp_lightning.cures.trial import Outcome, Plan, Trial


class Serial:
    """The engine whose trials take turns in this process.

    Attributes:
        outcomes: Of every plan that has been started, in that order.
    """

    def __init__(self, experiment: Experiment, yardstick: Yardstick, on_step: Callable[[int], object]) -> None:
        self._experiment, self._yardstick, self._on_step = experiment, yardstick, on_step
        self._trials: dict[Plan, Trial] = {}
        self.outcomes: dict[Plan, Outcome] = {}

    def advance(self, until: Mapping[Plan, float]) -> None:
        """Train each plan up to its step."""
        for plan, step in until.items():
            if plan not in self.outcomes:
                self._trials[plan] = Trial(self._experiment, plan, self._yardstick, self._on_step)
                self.outcomes[plan] = self._trials[plan].outcome
            self._trials[plan].advance(step)

    def advance_through(self, plan: Plan, stops: Sequence[float]) -> None:
        """Train one plan, with a reading at each of these steps."""
        for step in stops:
            self.advance({plan: step})

    def end(self, plan: Plan) -> None:
        """Let go of a plan that will not be trained further."""
        if plan in self._trials:
            self._trials.pop(plan).close()


class OnRay(Serial):
    """The engine whose stretches are Ray tasks. Each starts its plan anew, so no waiting trial holds a worker."""

    def __init__(self, experiment: Experiment, yardstick: Yardstick, on_step: Callable[[int], object]) -> None:
        super().__init__(experiment, yardstick, on_step)
        self._ray = ray = sys.modules["ray"]
        wants_gpu = "GPU" in ray.cluster_resources() and experiment.options.get("accelerator") != "cpu"
        self._task = ray.remote(num_gpus=int(wants_gpu))(_train)
        self._shared = ray.put(experiment), ray.put(yardstick)
        self._stops: dict[Plan, list[float]] = {}

    def advance_through(self, plan: Plan, stops: Sequence[float]) -> None:
        self._stops[plan] = list(stops[:-1])
        self.advance({plan: stops[-1]})

    def advance(self, until: Mapping[Plan, float]) -> None:
        tasks = {}
        for plan, step in until.items():
            if not self.outcomes.setdefault(plan, Outcome(plan.first_step)).is_over:
                self._stops.setdefault(plan, []).append(step)
                tasks[plan] = self._task.remote(*self._shared, plan, self._stops[plan])
        try:
            for plan, task in tasks.items():
                before = self.outcomes[plan].step
                try:
                    self.outcomes[plan] = self._ray.get(task)
                except self._ray.exceptions.RayError as error:  # Its worker has died.
                    self.outcomes[plan].failure, self.outcomes[plan].is_over = error, True
                self._on_step((self.outcomes[plan].step - before) * plan.passes)
        except KeyboardInterrupt:
            for task in tasks.values():
                self._ray.cancel(task)
            raise


def _train(experiment: Experiment, yardstick: Yardstick, plan: Plan, stops: list[float]) -> Outcome:
    with undisturbed():
        trial = Trial(experiment, plan, yardstick)
        is_over = [trial.advance(stop).is_over for stop in stops][-1]
        trial.close().is_over = is_over
    return trial.outcome


def engine_named(name: str) -> type[Serial]:
    if name not in ("serial", "ray"):
        raise UsageError(f"engine must be 'serial' or 'ray', not {name!r}.")
    if name == "ray" and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        raise UsageError(
            "engine='ray' needs a running Ray: pip install 'lfp-lightning[ray]', and call ray.init() first."
        )
    return OnRay if name == "ray" else Serial
