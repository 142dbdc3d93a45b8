"""The held-out side of a forecast, read on the held-out spectrum's points or else on a sample of its own."""

import copy
from contextlib import nullcontext, suppress

from torch import Tensor, nn

from lfp_lightning.callbacks.forecasts.kernels import steps_on
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting.course import Course, Predictions
from lfp_lightning.forecasting.held_out import HeldOutTracker
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.observing.modes import Mode
from lfp_lightning.observing.observation import ProbeChanged
from lfp_lightning.observing.term import Term
from lfp_lightning.record import Reading, State
from lfp_lightning.watching.errors import Axes, ProbeErrors, Start, has_coordinates
from lfp_lightning.watching.member import Member
from lfp_lightning.watching.whole_domain import whole_domain

_POINTS = 2048  # at most; a forecast that samples its own training points takes no more than of those


class HeldOut:
    """Measures a run's held-out error, and forecasts it. Its methods are called in a reading, by every rank.

    Args:
        member: The forecast's.
        axes: Those along which frequencies lie, if the user named them.
        training: The errors on the training points.
        saved: What :meth:`state` gave in an earlier part of the run.

    Attributes:
        term: The main term as last measured. None if the run has no held-out data that can be read.
    """

    def __init__(self, member: Member, axes: Axes, training: ProbeErrors, saved: State | None) -> None:
        self._member, self._axes, self._training = member, axes, training
        self._tracker = HeldOutTracker(saved)
        self._starts = {name: Start(*start) for name, start in saved["starts"].items()} if saved else {}
        data, size = member.data, member.diagnostic.options.probe_size
        self._key, self._own, self._is_read = ("val", size), None, member.source != "val" and member.loop.trains
        self.term: Term | None = None
        if self._is_read and self._key not in data.leading and data.has("val") and not data.is_stream("val"):
            with suppress(NotApplicableError):
                sample = data.sample("val", "val", size, _POINTS)
                self._own = sample if size else whole_domain(data, sample, both_splits=False)

    def state(self) -> State:
        return self._tracker.state() | {"starts": {name: tuple(start) for name, start in self._starts.items()}}

    def fork(self) -> "HeldOut":
        """A copy, whose measurements and forecasts leave this one as it is."""
        other = copy.copy(self)
        other._tracker = copy.copy(self._tracker)
        return other

    @property
    def errors(self) -> TermErrors:
        """Those of :attr:`term`."""
        return next(iter(self._errors.of.values()))

    def measure(self, model: nn.Module, threshold: float) -> Reading:
        """Its part of the present reading."""
        try:
            self.term = self._look(model) if self._is_read else None
        except NotApplicableError:  # The training data is forecast all the same.
            self.term, self._is_read = None, False
        if self.term is None:
            return {}
        present = self._errors.reading(self.term, threshold)
        reading = self._tracker.measure(self._member.occasion.step, self.errors, present)
        self._member.diagnostic.record.context.update(self._tracker.context())
        return reading

    def _look(self, model: nn.Module) -> Term | None:
        data = self._member.data
        probe = data.leading.get(self._key) or self._own
        if probe is None or (sight := data.sight_of(probe)).is_refuted or data.is_waiting("val"):
            return None
        try:
            terms = sight.look(model).terms
        except ProbeChanged:
            sight.observe_again()
            terms = sight.look(model).terms
        if not terms:
            return None
        like = self._training if any(map(has_coordinates, terms)) else None
        self._sight, self._errors = sight, sight.errors(self._axes, self._member.first_step, self._starts, like)
        self._starts, main = self._errors.starts, next(iter(self._errors.of))
        return next(term for term in terms if term.name == main)

    def predictions(self, model: nn.Module, course: Course) -> Predictions:
        """The values of :attr:`term` along the course."""
        if self.term is None or self._sight.probe.observation is None:
            raise NotApplicableError("the held-out points are not read through a step")
        # Running statistics follow the weights, so the change is that under each batch's own.
        layers = self._member.data.mode.normalising
        with Mode(normalising=layers).applied(model) if layers else nullcontext():
            return course.predictions(steps_on(self._sight, model), self.term)

    def forecast(
        self, steps: Tensor, rates: Rates, kernel: tuple[Course, Predictions] | None, reason: str, *, insist: bool
    ) -> Reading:
        """Its part of a forecast at ``steps``. The ``reason`` is given if that is not from a kernel."""
        reading = self._tracker.forecast(steps, rates, kernel, insist=insist)
        self._member.diagnostic.record.context["outlook"]["held_out_left"] = self._tracker.left
        return reading if reading["held_out_method"] == "kernel" else {"held_out_reason": reason} | reading
