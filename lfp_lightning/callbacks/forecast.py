"""What will the network learn, and when?"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal, Unpack, get_args

import torch
from torch import nn

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.kernels import differentiable
from lfp_lightning.forecasting.forecaster import KernelCurves
from lfp_lightning.forecasting.linearised import LinearisedTraining
from lfp_lightning.forecasting.rates import Rates, shared_rates
from lfp_lightning.forecasting.schedule import FutureRates, present_rates
from lfp_lightning.forecasting.tracker import FORECAST_STEPS, MEASURED_STEPS, Coverage, Tracker
from lfp_lightning.forecasting.update_rule import update_rule
from lfp_lightning.measure.spectra.units import Unit
from lfp_lightning.observing.declaring import OBSERVE_HINT
from lfp_lightning.observing.observation import Observation
from lfp_lightning.record import Reading, State
from lfp_lightning.watching.errors import Start
from lfp_lightning.watching.options import SharedOptions
from lfp_lightning.watching.probe import Probe
from lfp_lightning.watching.probing import observed_probe
from lfp_lightning.watching.ranks import describe
from lfp_lightning.watching.run_data import RunData
from lfp_lightning.watching.schedule import Schedule
from lfp_lightning.watching.whole_domain import whole_domain

Method = Literal["auto", "kernel", "extrapolation"]
_LOOKS_A_KERNEL = 200  # A kernel takes about as long as this many forward passes over the probe.
_LOGGED = ("loss", "final_loss", "final_loss_lower", "final_loss_upper", "miss", "baseline_miss", "coverage")
_MOST_GROWTH, _FEW_VALUES = 4, 1 << 20  # of a sample, up to which all the points are taken instead
_NEARLY_ALL = 0.9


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
    informs_verdict = True
    _measured_steps = MEASURED_STEPS  # between the forecasts, those at which the errors are only measured
    _working = ("_errors", "_term_name", "_tracker", "_rates", "_forecasts", "_measurements", "_coverage")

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

    def _when(self) -> Schedule:
        schedule = self.options.when(also=self._measured_steps)
        schedule.by_name &= self.options.schedule != FORECAST_STEPS
        return schedule

    def choose_probe(self, data: RunData) -> Probe:
        """The spectrum's; or else all the data where that is small or a grid, since a sample's kernel is another's."""
        shared = data.leading.get((data.source(self.options.split, self.default_split), self.options.probe_size))
        if shared is not None and self._member.may_share:
            return shared
        sample = super().choose_probe(data)
        count, size = data.count(sample.source), len(sample.x)
        if self.options.probe_size:
            return sample
        if count is not None and size < count <= _MOST_GROWTH * size and count * sample.x[0].numel() <= _FEW_VALUES:
            return data.probe(sample.source, None)
        return whole_domain(data, sample, both_splits=False)

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        if self._is_the_steps and probe.observation is None and probe.y is not None and hasattr(model, "training_step"):
            with suppress(NotApplicableError):  # The step may take batches of another structure.
                if (observation := Observation(model, [(probe.x, probe.y)])).has_terms:
                    self._member.turn_to(observed_probe(observation, None, probe.source))
        if not (terms := self._sight.look(model).terms):
            raise NotApplicableError(f"A forecast needs a prediction and its target, and found none. {OBSERVE_HINT}")
        # It is prepared again if the step's points change, and then goes on from where it is.
        saved = (self.get_state() if "_tracker" in vars(self) else self.saved_state) if self.history else None
        starts = {terms[0].name: Start(*saved["start"])} if saved and saved["start"] else {}
        self._errors = self._sight.errors(self.axes, self._member.first_step, starts)
        time_unit = getattr(self._member.loop.datamodule, "time_unit", None)
        errors, self._term_name = self._errors.of[terms[0].name], terms[0].name
        self._tracker = Tracker(errors, self.threshold, saved and saved["tracker"], time_unit=time_unit)
        self._forecasts, self._measurements = self.options.when(), Schedule(None, None, self._measured_steps)
        self._rates = FutureRates()
        vars(self).pop("_coverage", None)

    @property
    def _is_the_steps(self) -> bool:
        """Whether what is read is the training step's own prediction and target."""
        return self.options.forward is None and self.options.target is None

    def get_state(self) -> State:
        start = self._errors.starts.get(self._term_name)
        return {"tracker": self._tracker.state(), "start": start and tuple(start)}

    def measure(self, model: nn.Module, probe: Probe) -> Reading | None:
        occasion, loop, tracker = self._member.occasion, self._member.loop, self._tracker
        if occasion.is_extra:
            return None
        is_first, step = not self.history or not len(tracker.forecaster.measured.steps), occasion.step
        previous = step if is_first else tracker.forecaster.measured.last
        due = self._forecasts.due(previous, step, occasion.epoch if occasion.ends_epoch else None)
        measured = self._measurements.due(previous, step, None)
        # What is read only for a monitor, or because training ends, must not change the forecasts of a resumed run.
        tracker = tracker if is_first or due or measured else tracker.fork()
        look = self._sight.look(model)
        reading = tracker.measure(step, self._errors.reading(look.terms[0], self.threshold), look.loss)
        self.record.context.update(tracker.context())
        if is_first:
            self._note_first_kernel(model)
            return reading
        if measured and not (due or occasion.is_last or loop.monitored(self.name)):
            return None
        wants_kernel = due or (occasion.is_last and not tracker.has_recent_kernel)
        return self._forecast(model, tracker if due else tracker.fork(), wants_kernel)

    def _forecast(self, model: nn.Module, tracker: Tracker, wants_kernel: bool) -> Reading:
        end, (rates, scales) = self._member.loop.planned_steps(), self._future_rates()
        kernel, reason = None, self._why_not_the_kernel()
        if reason is None and wants_kernel:
            try:
                kernel = self._kernel_curves(model, tracker, rates, scales, end)
            except NotApplicableError as error:
                reason = str(error).rstrip(".")
            except RuntimeError as error:  # torch's, for a layer with no second derivative or a device that is full
                reason = f"the kernel could not be taken ({describe(error)})"
        if reason is not None and self.method == "kernel":
            self.note(f"It extrapolates, since {reason}.")
        reading = tracker.forecast(rates, end, kernel, reason, insist=self.method == "kernel")
        self.record.context["outlook"] = tracker.outlook
        return reading

    def _why_not_the_kernel(self) -> str | None:
        member, probe = self._member, self._sight.probe
        if self.method == "extrapolation":
            return "method='extrapolation' was passed"
        if not self._is_the_steps or probe.observation is None or not probe.observation.has_terms:
            return "what is read is not a term of the training step's loss"
        if probe.source == "val":
            return "the kernel forecasts errors on the training data only"
        if len(member.loop.optimizers) != 1:
            return "the run has several optimizers" if member.loop.optimizers else "no optimizer was given"
        if self.options.budget and not member.budget.affords_kernel(_LOOKS_A_KERNEL * member.data.batches_in(probe)):
            return "the kernel does not fit the budget"
        return None if self.method == "kernel" else self._tracker.objection(self._coverage)

    @cached_property
    def _coverage(self) -> Coverage:
        """How the probe stands to the training data: all of it or a sample, and one update's worth or many."""
        data, probe = self._member.data, self._sight.probe
        assert probe.observation is not None
        rows, count = probe.observation.rows, data.count("train")
        sample = count is None or rows < _NEARLY_ALL * count or data.is_stream("train")
        if sample and len(probe.observation.batches) == 1:
            # A dataset may serve the same full batch many times an epoch. A larger probe then holds nothing new.
            larger = data.probe("train", 3 * rows).observation
            sample = larger is None or larger.rows > rows
        return Coverage(sample, data.batches_in(probe) / self._member.loop.batches_per_update)

    def _future_rates(self) -> tuple[Rates, list[float]]:
        loop = self._member.loop
        if len(loop.optimizers) != 1:
            return Rates(loop.step, torch.ones(1)), []
        by_group = present_rates(loop.optimizers[0])[None]
        try:
            if (scheduled := loop.scheduler()) is not None:
                by_group = self._rates(*scheduled, by_group[0], loop.step, loop.planned_steps())
        except NotApplicableError as error:
            self.note(f"The forecast is for the present learning rate, since {error}.")
        return shared_rates(loop.step, by_group)

    def _linearised(self, model: nn.Module, scales: list[float]) -> LinearisedTraining:
        rule = update_rule(self._member.loop.optimizers[0], scales)
        with differentiable(model):
            return LinearisedTraining(self.steps(model, self._sight.probe), rule, 0.25 if self.options.budget else 1)

    def _note_first_kernel(self, model: nn.Module) -> None:
        """Under SGD there is a kernel from the start, by which the first forecast can tell whether it is moving."""
        if self._member.loop.trains and self._why_not_the_kernel() is None:
            with suppress(NotApplicableError, RuntimeError):  # The first forecast will say why.
                self._tracker.motion(self._linearised(model, self._future_rates()[1]))

    def _kernel_curves(
        self, model: nn.Module, tracker: Tracker, rates: Rates, scales: list[float], end: int | None
    ) -> KernelCurves:
        noisy = self._coverage.noisy or self._member.loop.clips
        training = self._linearised(model, scales)
        return tracker.kernel_curves(training, tracker.motion(training), rates, end, noisy=noisy)

    def scalars(self, reading: Reading) -> dict[str, float]:
        scalars = {key: reading.get(key, math.nan) for key in _LOGGED} | {"learned_by_end": math.nan}
        learned = reading.get("learned_at", torch.full_like(reading["band_error"], math.nan))
        if "planned_steps" in reading:
            scalars["learned_by_end"] = float((learned[~learned.isnan()] <= reading["planned_steps"]).double().mean())
        keys = Unit(**self.record.context["unit"]).keys(reading["band_edges"].tolist())
        scalars |= {f"learned_at_{key}": step for key, step in zip(keys, learned.tolist(), strict=True)}
        # A monitor must find its key even while that has no value, as for a band that is not expected.
        watched = self._member.loop.monitored(self.name) if self._keeper.member else ()
        return {key: value for key, value in scalars.items() if math.isfinite(value) or f"{self.name}/{key}" in watched}
