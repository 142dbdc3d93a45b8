"""One problem, trained by a real Trainer under LearningForecast."""

import time
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from lfp_lightning.callbacks import LearningForecast
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.data.base import SupervisedData
from lfp_lightning.record import Reading, Record
from lfp_lightning.runs.assembly import quiet_lightning
from scripts.forecast_scores.problems import Problem

SCORED_STEPS = (25, 50, 100, 200, 400)
_TIMED_POINTS, _TIMED_PASSES = 1 << 14, 20


class _Module(pl.LightningModule):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.network, self.loss, self.configure = problem.network, problem.loss, problem.configure

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.loss(self.network, *batch)

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = self.configure()
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}] if scheduler else []


class _Data(SupervisedData):
    def __init__(self, problem: Problem) -> None:
        super().__init__(batch_size=problem.batch_size, repeats=100)
        self._points = problem.x, problem.y

    def load(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {"train": self._points, "test": (self._points[0][:0], self._points[1][:0])}


class _Timed(LearningForecast):
    """Notes the processor time of each reading that takes the kernel."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.seconds: list[float] = []

    def measure(self, model: nn.Module, probe: Probe) -> Reading | None:
        started = time.process_time()
        reading = super().measure(model, probe)
        if reading and reading.get("method") == "kernel" and self.trainer and self.trainer.global_step in SCORED_STEPS:
            self.seconds.append(time.process_time() - started)
        return reading


@dataclass
class Outcome:
    """A run's record, and the cost of each kernel's forecast in training passes over the probe."""

    family: str
    record: Record
    passes: list[float] = field(default_factory=list)


def train(problem: Problem, method: Any = "auto") -> Outcome:
    """Only the forecasts that can be scored at four times their step are made."""
    steps = [step for step in SCORED_STEPS if 4.4 * step <= problem.steps]
    forecast, module = _Timed(schedule=steps, method=method, strict=True), _Module(problem)
    with quiet_lightning():
        trainer = pl.Trainer(
            accelerator="cpu",
            max_steps=problem.steps,
            max_epochs=-1,
            callbacks=[forecast, _NoClosingKernel(forecast)],
            limit_val_batches=0,
            barebones=True,
        )
        trainer.fit(module, _Data(problem))
    a_pass = _pass_seconds(problem, forecast.context["probe_size"]) if forecast.seconds else 1.0
    return Outcome(problem.family, forecast.record, [seconds / a_pass for seconds in forecast.seconds])


class _NoClosingKernel(pl.Callback):
    """The forecast at the last step cannot be scored, so its kernel is spared."""

    def __init__(self, forecast: LearningForecast) -> None:
        self._forecast = forecast

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps - 1:
            self._forecast.method = "extrapolation"


def _pass_seconds(problem: Problem, points: int) -> float:
    """The processor time of a forward pass, a backward pass and an update on the probe's points, in a bare loop."""
    optimizer, times = problem.configure()[0], []
    for _ in range(1 + min(_TIMED_PASSES, 2 * _TIMED_POINTS // points)):
        started = time.process_time()
        optimizer.zero_grad()
        problem.loss(problem.network, problem.x[:points], problem.y[:points]).backward()
        optimizer.step()
        times.append(time.process_time() - started)
    return sum(times[1:]) / len(times[1:])
