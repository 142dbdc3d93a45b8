"""What will the network learn, and when?"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, Unpack, get_args

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.engine.monitors import Monitors
from lfp_lightning.callbacks.engine.options import SharedOptions
from lfp_lightning.callbacks.engine.probing import observed_probe
from lfp_lightning.callbacks.engine.ranks import describe
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.engine.run_length import planned_steps
from lfp_lightning.callbacks.engine.schedule import Schedule
from lfp_lightning.callbacks.forecasting.coverage import coverage_of, widened
from lfp_lightning.callbacks.forecasting.future_rates import FutureRates
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.callbacks.spectra.terms import Start, term_errors
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.kernels import differentiable
from lfp_lightning.forecasting.forecaster import KernelCurves
from lfp_lightning.forecasting.linearised import LinearisedTraining
from lfp_lightning.forecasting.rates import Rates, shared_rates
from lfp_lightning.forecasting.schedule import present_rates
from lfp_lightning.forecasting.tracker import (
    FORECAST_STEPS,
    MEASURED_STEPS,
    Coverage,
    Tracker,
    main_term_and_loss,
)
from lfp_lightning.forecasting.update_rule import update_rule
from lfp_lightning.measure.spectra.units import Unit
from lfp_lightning.observing.declaring import OBSERVE_HINT
from lfp_lightning.observing.term import Term
from lfp_lightning.record import Reading

Method = Literal["auto", "kernel", "extrapolation"]
_LOOKS_A_KERNEL = 200  # A kernel takes about as long as this many forward passes over the probe.
_LOGGED = ("loss", "final_loss", "final_loss_lower", "final_loss_upper", "miss", "baseline_miss", "coverage")
_MEASUREMENTS = Schedule(None, None, MEASURED_STEPS)


class _WithMeasurements(Schedule):
    """The user's schedule of forecasts, and the steps between at which the errors are only measured."""

    def __init__(self, forecasts: Schedule, *, by_default: bool) -> None:
        self.forecasts, self.by_name = forecasts, forecasts.by_name and not by_default

    def due(self, previous_step: int, step: int, finished_epoch: int | None) -> bool:
        return any(one.due(previous_step, step, finished_epoch) for one in (self.forecasts, _MEASUREMENTS))


class LearningForecast(Diagnostic):
    """Forecasts each band's error, the step at which it will be learned, and the loss at the end of the planned run.

    At steps 25, 50, 100 and so on it solves the LFP equation for the network's present kernel, with the optimizer's
    preconditioner and the learning rates to come. Where that does not apply, costs too much or has been doing worse, it
    extrapolates the measured errors, and the reading's ``method`` and ``reason`` say so. It scores its own forecasts.
    :class:`~lfp_lightning.record.ForecastReading` lists a reading's keys.

    Args:
        threshold: The relative error at which a band counts as learned.
        method: ``"kernel"`` takes the kernel wherever it can be taken, and ``"extrapolation"`` never does.
        axes: The target's axes along which frequencies lie, as in :class:`FrequencySpectrum`.
        **options: The arguments of :class:`Diagnostic`.
    """

    kind = "forecast"
    default_name = "forecast"
    default_probe_size = 512
    stands_down_on_errors = True
    fewest_readings = 8

    def __init__(  # type: ignore[misc]  # Here every_n_epochs has another default.
        self,
        *,
        threshold: float = 0.1,
        method: Method = "auto",
        axes: int | Sequence[int] | None = None,
        every_n_epochs: int | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        if every_n_epochs is None and options.get("every_n_steps") is None and options.get("schedule") is None:
            options["schedule"] = FORECAST_STEPS
        options["every_n_epochs"] = every_n_epochs
        super().__init__(**options)
        if not 0 < threshold < 1:
            raise UsageError(f"threshold is a relative error, between 0 and 1, not {threshold}.")
        if method not in get_args(Method):
            raise UsageError(f"method must be one of {get_args(Method)}, not {method!r}.")
        self.threshold, self.method, self.axes = threshold, method, axes
        self._forecasts = self.options.schedule
        schedule = _WithMeasurements(self._forecasts, by_default=options.get("schedule") is FORECAST_STEPS)
        self.options = replace(self.options, schedule=schedule)
        self._first_step = 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._first_step = trainer.global_step  # A stream's first reading is taken later, of this step's weights.
        super().on_train_start(trainer, pl_module)

    def choose_probe(self, data: RunData) -> Probe:
        """All the data where that is small or a grid, since the kernel of a sample forecasts another run."""
        probe = super().choose_probe(data)
        return probe if self.options.probe_size else widened(probe, data)

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        self._probe, self._rates = self._with_batches(model, probe), FutureRates()
        self._term = self._look(model)[0].map(Tensor.cpu)
        self._look_seconds, self._kernel_seconds = math.inf, 0.0
        self._start_tracking(None)
        self._coverage: Coverage | None = None
        if self.trainer and self.run_data and self.trainer.state.fn == "fit" and self._probe.observation:
            self._coverage = coverage_of(self._probe, self.trainer, self.run_data)

    def _start_tracking(self, state: dict[str, Any] | None) -> None:
        start = Start(*state["start"]) if state and state["start"] else None
        errors, self._start = term_errors(self._term, self.axes, start=start)
        time_unit = getattr(self.run_data and self.run_data.datamodule, "time_unit", None)
        self._tracker = Tracker(errors, self.threshold, state and state["tracker"], time_unit=time_unit)

    def get_state(self) -> dict[str, Any]:
        coverage = self._coverage and vars(self._coverage)
        return {"tracker": self._tracker.state(), "start": self._start and tuple(self._start), "coverage": coverage}

    def set_state(self, state: dict[str, Any]) -> None:
        self._start_tracking(state)
        if self._coverage and state["coverage"]:  # The batch that a run resumes on may be a short one.
            self._coverage = replace(self._coverage, batches=state["coverage"]["batches"])

    def release(self) -> None:
        for name in ("_probe", "_term"):
            vars(self).pop(name, None)

    def _with_batches(self, model: nn.Module, probe: Probe) -> Probe:
        """The probe with the training step's view of it, unless the user has said what to compare instead."""
        options = self.options
        if options.forward is not None or options.target is not None:
            return replace(probe, observation=None)
        if probe.observation is None and probe.y is not None and hasattr(model, "training_step"):
            with suppress(NotApplicableError):  # The step may take batches of another structure.
                observed = observed_probe(model, [(probe.x, probe.y)], None, probe.source)
                return observed if observed.observation and observed.observation.has_terms else probe
        return probe

    def _look(self, model: nn.Module) -> tuple[Term, float]:
        """The main term and the loss, which is NaN where the step is not what is read."""
        if self._probe.observation is not None and self._probe.observation.has_terms:
            return main_term_and_loss(self.steps(model, self._probe))
        if not (terms := self.terms(model, self._probe)):
            raise NotApplicableError(f"A forecast needs a prediction and its target, and found none. {OBSERVE_HINT}")
        return terms[0], math.nan

    def measure(self, model: nn.Module, probe: Probe) -> Reading | None:
        trainer, tracker = self.trainer, self._tracker
        if trainer is None or not self.history or not len(tracker.forecaster.measured.steps):
            reading = tracker.measure(
                trainer.global_step if trainer and self.history else self._first_step, *self._look(model)
            )
            if trainer is not None and trainer.state.fn == "fit":
                self._note_first_kernel(model, trainer)
            self.context.update(tracker.context())
            return reading
        step, previous, end = trainer.global_step, tracker.forecaster.measured.last, planned_steps(trainer)
        served = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        epoch = trainer.current_epoch + 1 if trainer.is_last_batch or served == trainer.num_training_batches else None
        due, measured = self._forecasts.due(previous, step, epoch), _MEASUREMENTS.due(previous, step, None)
        ending = step == end or trainer.should_stop
        # What is read only for a monitor, or because training ends, must not change the forecasts of a resumed run.
        tracker = tracker if due or measured else tracker.fork()
        started = time.perf_counter()
        present = self._look(model)
        self._look_seconds = min(self._look_seconds, time.perf_counter() - started)
        tracker.measure(step, *present)
        self.context.update(tracker.context())
        if measured and not (due or ending or Monitors(trainer, self.name)):
            return None
        return self._forecast(model, trainer, tracker if due else tracker.fork(), end, due=due, ending=ending)

    def _forecast(
        self, model: nn.Module, trainer: pl.Trainer, tracker: Tracker, end: int | None, *, due: bool, ending: bool
    ) -> Reading:
        rates, scales = self._future_rates(trainer, end)
        kernel, reason = None, self._why_not_the_kernel(trainer)
        if reason is None and (due or (ending and not tracker.has_recent_kernel)):
            try:
                kernel = self._kernel_curves(model, trainer, tracker, rates, scales, end)
            except NotApplicableError as error:
                reason = str(error).rstrip(".")
            except RuntimeError as error:  # torch's, for a layer with no second derivative or a device that is full
                reason = f"the kernel could not be taken ({describe(error)})"
        if reason is not None and self.method == "kernel":
            self.note(f"It extrapolates, since {reason}.")
        reading = tracker.forecast(rates, end, kernel, reason, insist=self.method == "kernel")
        # For the diagnosis. Once a schedule has brought the rate to zero, nothing would be learned by any network.
        self.context.pop("outlook", None)
        if reading["method"] == "kernel" and rates.values[-1] > 0 and (outlook := tracker.outlook(reading)):
            self.context["outlook"] = outlook
        return reading

    def _why_not_the_kernel(self, trainer: pl.Trainer) -> str | None:
        coverage, observation = self._coverage, self._probe.observation
        if self.method == "extrapolation":
            return "method='extrapolation' was passed"
        if coverage is None or observation is None or not observation.has_terms:
            return "what is read is not a term of the training step's loss"
        if self._probe.source == "val":
            return "the kernel forecasts errors on the training data only"
        if len(trainer.optimizers) != 1:
            return "the run has several optimizers"
        return None if self.method == "kernel" else self._tracker.objection(coverage)

    def _future_rates(self, trainer: pl.Trainer, end: int | None) -> tuple[Rates, list[float]]:
        if len(trainer.optimizers) != 1:
            return Rates(trainer.global_step, torch.ones(1)), []
        try:
            by_group = self._rates(trainer, end)
        except NotApplicableError as error:
            self.note(f"The forecast is for the present learning rate, since {error}.")
            by_group = present_rates(trainer.optimizers[0])[None]
        return shared_rates(trainer.global_step, by_group)

    def _linearised(self, model: nn.Module, trainer: pl.Trainer, scales: list[float]) -> LinearisedTraining:
        rule = update_rule(trainer.optimizers[0], scales)
        with differentiable(model):
            return LinearisedTraining(self.steps(model, self._probe), rule)

    def _note_first_kernel(self, model: nn.Module, trainer: pl.Trainer) -> None:
        """Under SGD there is a kernel from the start, by which the first forecast can tell whether it is moving."""
        if self._why_not_the_kernel(trainer) is None:
            with suppress(NotApplicableError, RuntimeError):  # The first forecast will say why.
                scales = self._future_rates(trainer, planned_steps(trainer))[1]
                self._tracker.motion(self._linearised(model, trainer, scales))

    def _kernel_curves(
        self,
        model: nn.Module,
        trainer: pl.Trainer,
        tracker: Tracker,
        rates: Rates,
        scales: list[float],
        end: int | None,
    ) -> KernelCurves:
        assert self._coverage is not None
        if not self.affords(self._kernel_seconds or _LOOKS_A_KERNEL * self._look_seconds):
            raise NotApplicableError("the kernel does not fit the budget")
        started = time.perf_counter()
        training = self._linearised(model, trainer, scales)
        motion = tracker.motion(training)
        noisy = self._coverage.noisy or bool(trainer.gradient_clip_val)
        curves = tracker.kernel_curves(training, motion, rates, end, noisy=noisy)
        self._kernel_seconds = time.perf_counter() - started
        return curves

    def scalars(self, reading: Reading) -> dict[str, float]:
        scalars = {key: reading.get(key, math.nan) for key in _LOGGED} | {"learned_by_end": math.nan}
        learned = reading.get("learned_at", torch.full_like(reading["band_error"], math.nan))
        if "planned_steps" in reading:
            scalars["learned_by_end"] = float((learned[~learned.isnan()] <= reading["planned_steps"]).double().mean())
        keys = Unit(**self.context["unit"]).keys(reading["band_edges"].tolist())
        scalars |= {f"learned_at_{key}": step for key, step in zip(keys, learned.tolist(), strict=True)}
        # A monitor must find its key even while that has no value, as for a band that is not expected.
        watched = Monitors(self.trainer, self.name).keys if self.trainer else ()
        return {key: value for key, value in scalars.items() if math.isfinite(value) or f"{self.name}/{key}" in watched}
