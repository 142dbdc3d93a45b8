"""One run's forecasts as readings, from the errors that were measured in it."""

import copy
import math
from dataclasses import asdict, replace

import torch
from torch import Tensor

from lfp_lightning.contexts import Context, Outlook
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting.corrections import Motion
from lfp_lightning.forecasting.course import Course, Predictions
from lfp_lightning.forecasting.curves import Curves, future_steps, log_of
from lfp_lightning.forecasting.forecaster import Forecaster, KernelCurves
from lfp_lightning.forecasting.outlook import outlook
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.record import Reading, State

FIRST_FORECAST = 25
FORECAST_STEPS = [FIRST_FORECAST * 2**k for k in range(36)]
# Eight an octave, and one more just before each forecast, so that the present level is a median of three.
MEASURED_STEPS = sorted({round(FIRST_FORECAST * 2 ** (k / 16)) for k in range(-32, 560) if k % 2 == 0 or k % 16 == 15})


class Tracker:
    """The main term's band errors over a run, and their forecasts as the keys of a ``ForecastReading``.

    Args:
        errors: Those of the loss's main term over the whole probe.
        threshold: The relative error at which a band counts as learned.
        time_unit: Where the only input is time, the seconds in one unit of it.
        state: What :meth:`state` gave in an earlier part of the run.

    Attributes:
        floor: The least that the loss can be. Set it before the first measurement.
        outlook: What the latest forecast means for the diagnosis.
    """

    def __init__(
        self,
        errors: TermErrors,
        threshold: float,
        state: State | None = None,
        *,
        time_unit: float | None = None,
    ) -> None:
        self.bands, self.threshold, self.forecaster = errors.bands, threshold, Forecaster()
        self._unit = self.bands.unit if self.bands.axes else replace(self.bands.unit, seconds=time_unit)
        self.errors = errors
        self.floor: float = state.get("floor", 0.0) if state else 0.0
        self._reach: list[float] = state.get("reach", []) if state else []
        self._first_loss: float | None = None
        self._sketches: list[tuple[int, Tensor]] = []
        self._present: Reading = {}
        self.outlook: Outlook = {"more_steps": 0}
        if state is not None and _are_alike(state["band_edges"], self.bands.edges):
            self.forecaster.restore(state["forecaster"])
            self._first_loss, self._sketches = state["first_loss"], list(state["sketches"])

    def state(self) -> State:
        """What a resumed run needs, as tensors and primitives."""
        return {
            "band_edges": self.bands.edges,
            "forecaster": self.forecaster.state(),
            "first_loss": self._first_loss,
            "sketches": self._sketches,
            "floor": self.floor,
            "reach": self._reach,
        }

    def context(self) -> Context:
        """What the report needs beside the readings."""
        measured = self.forecaster.measured
        return {
            "threshold": self.threshold,
            "unit": asdict(self._unit),
            "band_shares": self.bands.shares,
            "measured_steps": measured.steps,
            "measured_error": measured.log[:, :-1].exp().float(),
            "measured_loss": self._loss(measured).float(),
        }

    @property
    def has_recent_kernel(self) -> bool:
        """Whether a kernel was taken since the run had half as many steps."""
        last = self.forecaster.last_kernel_step
        return last is not None and self.forecaster.measured.last < 2 * last

    def fork(self) -> "Tracker":
        """A copy, whose measurements and forecasts leave this one as it is."""
        other = copy.copy(self)
        other.forecaster = copy.copy(self.forecaster)
        other.forecaster.issued = list(self.forecaster.issued)
        return other

    def measure(self, step: int, errors: Reading, loss: float) -> Reading:
        """Record the main term's present ``errors``, and return ``band_edges``, ``band_error`` and ``loss``."""
        above = max(loss - self.floor, 0.0) if self.floor else loss
        self._first_loss = above if self._first_loss is None else self._first_loss
        self._sizes, by_band = errors["band_size"], errors["band_error"]
        root = math.sqrt(above / self._first_loss) if above >= 0 and self._first_loss > 0 else math.nan
        self.forecaster.record(step, torch.cat([by_band, by_band.new_tensor([root])]))
        self._present = {"band_edges": self.bands.edges, "band_error": by_band, "loss": loss}
        return self._present

    def motion(self, sketch: Tensor) -> Motion:
        """How far the kernel that has this sketch has moved since about half as many steps ago."""
        step = self.forecaster.measured.last
        if not sketch.isfinite().all():
            raise NotApplicableError("the kernel is not finite")
        earlier = [one for one in self._sketches if one[0] < step]
        halfway = [one for one in earlier if 2 * one[0] <= step][-1:]
        self._sketches = halfway + [one for one in earlier if 2 * one[0] > step][:3] + [(step, sketch)]
        return Motion.between(*self._sketches[0], step, sketch) if earlier else Motion()

    def kernel_curves(self, course: Course, predictions: Predictions) -> KernelCurves:
        """What the present kernel says, from the main term's ``predictions`` along its course."""
        by_band = torch.cat([self.bands.errors(values - self.errors.target) for values in predictions.stacks()])
        log = log_of(torch.cat([by_band, course.loss.sqrt()[:, None]], dim=1))
        log[:, -1] += self.forecaster.measured.log[-1, -1]
        self._reach = (log[-1] - log[0])[:-1].exp().tolist()
        return KernelCurves(
            Curves(course.steps, log[:-2]), course.motion, log[-2] if course.is_noisy else None, course.doubt
        )

    def forecast(
        self, rates: Rates, end: int | None, kernel: KernelCurves | None, reason: str | None, *, insist: bool = False
    ) -> Reading:
        """The reading of the step last measured.

        Args:
            rates: The learning rates from now on.
            end: The step at which the run is to stop.
            kernel: What the present kernel says. Without it, a recent kernel's forecast is carried on.
            reason: Why there is no kernel, if one was wanted.
            insist: Use the kernel's forecast even if it has been losing to extrapolation.
        """
        carry = self.has_recent_kernel
        issued, method = self.forecaster.forecast(self.steps(end), rates, kernel, carry=carry, insist=insist)
        self.outlook = outlook(issued.expected, self._sizes, self.threshold)
        self.outlook["method"] = method
        if (kernel is not None or carry) and self._reach:
            self.outlook["reach"] = self._reach
        reading = self._present | {"method": method, "future_steps": issued.expected.steps[1:]}
        if method != "kernel":
            lost = kernel is not None or carry
            otherwise = "the kernel's forecasts have been doing worse" if lost else "no kernel has been taken lately"
            reading["reason"] = otherwise if lost or reason is None else reason.rstrip(".")
        named = {"forecast": issued.expected, "lower": issued.lower, "upper": issued.upper, "baseline": issued.baseline}
        reading |= {key: curves.errors[1:, :-1] for key, curves in named.items()}
        ends = {"": issued.expected, "_lower": issued.lower, "_upper": issued.upper}
        for suffix, curves in ends.items():
            reading[f"learned_at{suffix}"] = self._learned_at(curves)
            reading[f"loss_forecast{suffix}"] = self._loss(curves)[1:].clamp_max(1e30)
            if end is not None:
                final = Curves(curves.steps[:1], curves.at(end)[None])
                reading[f"final_loss{suffix}"] = float(self._loss(final)) if end > issued.step else reading["loss"]
        if end is not None:
            reading["planned_steps"] = end
        if rates.is_stretched:
            reading["longer_schedule"] = True
        return reading | self.forecaster.score()

    def steps(self, end: int | None) -> Tensor:
        """The present step and those that a forecast is for."""
        step = self.forecaster.measured.last
        return torch.cat([torch.tensor([step]), future_steps(step, end)])

    def _loss(self, curves: Curves) -> Tensor:
        return self.floor + (self._first_loss or math.nan) * (2 * curves.log[:, -1]).exp()

    def _learned_at(self, forecast: Curves) -> Tensor:
        """The step at which each band is expected to be learned or, if it is already, at which it first was."""
        due, past = forecast.crossings(self.threshold), self.forecaster.measured.crossings(self.threshold)
        return torch.where(due <= forecast.first, past, due)[:-1]


def _are_alike(edges: Tensor, others: Tensor) -> bool:
    """Whether two sets of bands are the same but for the extent of their points, which a step may draw anew."""
    return edges.shape == others.shape and torch.allclose(edges, others, rtol=0.2)
