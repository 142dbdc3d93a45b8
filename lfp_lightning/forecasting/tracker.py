"""One run's forecasts as readings, from the errors that were measured in it."""

import copy
import math
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from lfp_lightning.contexts import Context, Outlook
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting.corrections import Motion
from lfp_lightning.forecasting.curves import Curves, future_steps
from lfp_lightning.forecasting.forecaster import Forecaster, KernelCurves
from lfp_lightning.forecasting.linearised import LinearisedTraining
from lfp_lightning.forecasting.outlook import extrapolated_outlook, outlook
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.record import Reading, State

_MOST_BATCHES = 64  # in a probe whose kernel is taken unasked: it costs about a hundred steps for each
_HALTED = 0.05  # a learning rate over the highest of the run
FIRST_FORECAST = 25
FORECAST_STEPS = [FIRST_FORECAST * 2**k for k in range(36)]
# Eight an octave, and one more just before each forecast, so that the present level is a median of three.
MEASURED_STEPS = sorted({round(FIRST_FORECAST * 2 ** (k / 16)) for k in range(-32, 560) if k % 2 == 0 or k % 16 == 15})


@dataclass(frozen=True)
class Coverage:
    """A probe beside the run.

    Attributes:
        sample: Whether training has points that the probe lacks.
        batches: How many updates' worth of data the probe holds.
    """

    sample: bool
    batches: float

    @property
    def noisy(self) -> bool:
        """Whether an update sees other points than the probe's."""
        return self.sample or self.batches > 1.3  # A rank's share of a full batch is not always an even one.


class Tracker:
    """Takes the main term's band errors, and turns forecasts of them into the keys of a ``ForecastReading``.

    Args:
        errors: Those of the loss's main term over the whole probe.
        threshold: The relative error at which a band counts as learned.
        time_unit: Where the only input is time, the seconds in one unit of it.
        state: What :meth:`state` gave in an earlier part of the run.

    Attributes:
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
        self._classifies = errors.class_axis is not None
        self._first_loss: float | None = None
        self._sketches: list[tuple[int, Tensor]] = []
        self._present: Reading = {}
        self._highest_rate = state.get("highest_rate", 0.0) if state else 0.0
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
            "highest_rate": self._highest_rate,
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

    def objection(self, coverage: Coverage) -> str | None:
        """Why the kernel of such a probe is not worth taking, if it is not."""
        # A sample's kernel fits its few points much faster than training fits them all. A series or a field brings
        # many values with each point, and there it has been seen to hold.
        if coverage.sample and (self._classifies or not self.bands.axes):
            return "the probe is only a sample of the training points, whose kernel would be too hopeful"
        if coverage.batches > _MOST_BATCHES:
            return f"each kernel would cost as much as about {100 * coverage.batches:,.0f} steps of training"
        return None

    @property
    def has_recent_kernel(self) -> bool:
        """Whether one was taken since the run had half as many steps."""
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
        self._first_loss = loss if self._first_loss is None else self._first_loss
        self._sizes, by_band = errors["band_size"], errors["band_error"]
        root = math.sqrt(loss / self._first_loss) if loss >= 0 and self._first_loss > 0 else math.nan
        self.forecaster.record(step, torch.cat([by_band, by_band.new_tensor([root])]))
        self._present = {"band_edges": self.bands.edges, "band_error": by_band, "loss": loss}
        return self._present

    def motion(self, training: LinearisedTraining) -> Motion:
        """How far the kernel has moved since about half as many steps ago. It takes one product."""
        step, sketch = self.forecaster.measured.last, training.kernel.sketch()
        if not sketch.isfinite().all():
            raise NotApplicableError("the kernel is not finite")
        earlier = [one for one in self._sketches if one[0] < step]
        halfway = [one for one in earlier if 2 * one[0] <= step][-1:]
        self._sketches = halfway + [one for one in earlier if 2 * one[0] > step][:3] + [(step, sketch)]
        return Motion.between(*self._sketches[0], step, sketch) if earlier else Motion()

    def kernel_curves(
        self, training: LinearisedTraining, motion: Motion, rates: Rates, end: int | None, *, noisy: bool
    ) -> KernelCurves:
        """What the present kernel says; see :meth:`LinearisedTraining.curves`."""
        curves = training.curves(self.bands, self._steps(end), rates, motion, noisy=noisy)
        offset = torch.zeros_like(curves.fixed.log[0])
        offset[-1] = self.forecaster.measured.log[-1, -1]
        settled = None if curves.settled is None else curves.settled + offset
        return replace(curves, fixed=Curves(curves.fixed.steps, curves.fixed.log + offset), settled=settled)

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
        carry, self._highest_rate = self.has_recent_kernel, max(self._highest_rate, float(rates.values.max()))
        issued, method = self.forecaster.forecast(self._steps(end), rates, kernel, carry=carry, insist=insist)
        # Once a schedule has brought the rate to nothing, no network would learn. A longer one is then the question.
        if rates.values[-1] > _HALTED * self._highest_rate:
            self.outlook = outlook(issued.expected, self._sizes, self.threshold)
        else:
            self.outlook = extrapolated_outlook(self.forecaster.measured, self._sizes, self.threshold)
        reading = self._present | {"method": method, "future_steps": issued.expected.steps[1:]}
        if method != "kernel":
            lost = kernel is not None or carry
            otherwise = "the kernel's forecasts have been doing worse" if lost else "no kernel has been taken lately"
            reading["reason"] = otherwise if lost or reason is None else reason.rstrip(".")
        named = {"forecast": issued.expected, "lower": issued.lower, "upper": issued.upper, "baseline": issued.baseline}
        reading |= {key: _capped(curves.log[1:, :-1].exp()) for key, curves in named.items()}
        ends = {"": issued.expected, "_lower": issued.lower, "_upper": issued.upper}
        for suffix, curves in ends.items():
            reading[f"learned_at{suffix}"] = self._learned_at(curves)
            reading[f"loss_forecast{suffix}"] = _capped(self._loss(curves)[1:])
            if end is not None:
                final = Curves(curves.steps[:1], curves.at(end)[None])
                reading[f"final_loss{suffix}"] = float(self._loss(final)) if end > issued.step else reading["loss"]
        if end is not None:
            reading["planned_steps"] = end
        return reading | self.forecaster.score()

    def _steps(self, end: int | None) -> Tensor:
        step = self.forecaster.measured.last
        return torch.cat([torch.tensor([step]), future_steps(step, end)])

    def _loss(self, curves: Curves) -> Tensor:
        return (self._first_loss or math.nan) * (2 * curves.log[:, -1]).exp()

    def _learned_at(self, forecast: Curves) -> Tensor:
        """For a band that is learned already, the step at which it first was."""
        due, past = forecast.crossings(self.threshold), self.forecaster.measured.crossings(self.threshold)
        return torch.where(due <= forecast.first, past, due)[:-1]


def _capped(values: Tensor) -> Tensor:
    return values.clamp_max(1e30)


def _are_alike(edges: Tensor, others: Tensor) -> bool:
    """Whether two sets of bands are the same but for the extent of their points, which a step may draw anew."""
    return edges.shape == others.shape and torch.allclose(edges, others, rtol=0.2)
