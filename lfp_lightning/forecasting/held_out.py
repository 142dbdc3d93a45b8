"""A run's held-out errors so far, and those to come."""

import math

import torch
from torch import Tensor

from lfp_lightning.contexts import Context
from lfp_lightning.forecasting import corrections, extrapolation
from lfp_lightning.forecasting.course import Course, Predictions
from lfp_lightning.forecasting.curves import Curves, log_of
from lfp_lightning.forecasting.outlook import AHEAD
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.record import Reading, State

_JUDGED = 2  # of the forecasts that have come due, the latest that are kept
_MEASURES = ("overlap", "accuracy", "psnr", "rmse")


class HeldOutTracker:
    """A run's measured held-out errors, and their forecasts.

    Its columns are the bands, the shortfall in the user's own measure, and last the total error. The shortfall is a
    root mean square error, from which a PSNR follows, or else what an accuracy lacks of 1.

    Attributes:
        measured: The errors so far.
        issued: The last few kernels' forecasts, each with the extrapolation of its step.
        left: The share of the error that the latest forecast leaves at four times its step.
    """

    def __init__(self, state: State | None = None) -> None:
        self.measured = Curves(*state["measured"]) if state else Curves.empty()
        self.issued = [(Curves(*one), Curves(*other)) for one, other in state["issued"]] if state else []

    def state(self) -> State:
        return {
            "measured": (self.measured.steps, self.measured.log),
            "issued": [[(one.steps, one.log) for one in pair] for pair in self.issued],
        }

    def measure(self, step: int, errors: TermErrors, present: Reading) -> Reading:
        """Record the ``present`` reading of those errors, and return its part of a forecast's reading."""
        self._errors, self._measure = errors, next(key for key in _MEASURES if key in present)
        row = torch.cat([present["band_error"], self._totals(present)])
        if self.measured.log.shape[1:] != row.shape:
            self.measured, self.issued = Curves.empty(), []
        self.measured = self.measured.with_row(step, row)
        self.issued = [pair for pair in self.issued if pair[0].first < step]
        return {
            "held_out_error": present["total_error"],
            "held_out_score": present[self._measure],
            "held_out_band_edges": present["band_edges"],
            "held_out_band_error": present["band_error"],
        }

    def context(self) -> Context:
        return {
            "held_out_measure": "residual" if self._errors.constant else self._measure,
            "held_out_steps": self.measured.steps,
            "held_out_errors": self.measured.log[:, -1].exp().float(),
            "held_out_scores": self._score(self.measured).float(),
        }

    def _totals(self, scores: Reading) -> Tensor:
        value = scores[self._measure]
        if self._measure in ("accuracy", "overlap"):  # No forecast can tell less than half a point from none.
            value = max(1 - value, 0.5 / self._errors.context["points"])
        return torch.tensor(
            [10 ** (-value / 20) if self._measure == "psnr" else value, scores["total_error"]], dtype=torch.float64
        )

    def _score(self, curves: Curves) -> Tensor:
        log = curves.log[:, -2]
        if self._measure == "psnr":
            return -20 * log / math.log(10)
        return log.exp() if self._measure == "rmse" else (1 - log.exp()).clamp_min(0)

    def curves(self, steps: Tensor, predictions: Predictions) -> Curves:
        """The errors of the predictions, of which the first are for ``steps``."""
        rows, errors = [], self._errors
        for values in predictions.stacks():
            totals = torch.stack([self._totals(errors.scores(one)) for one in values])
            rows.append(torch.cat([errors.bands.errors(values - errors.target), totals], dim=1))
        return Curves(steps, log_of(torch.cat(rows)[: len(steps)]))

    def forecast(
        self, steps: Tensor, rates: Rates, ahead: tuple[Course, Predictions] | None, *, insist: bool
    ) -> Reading:
        """The forecast at ``steps``, the present one first: from this kernel, a recent one, or else the curve."""
        measured, step, doubt = self.measured, self.measured.last, ahead[0].doubt if ahead else 1.0
        expected = trend = extrapolation.damped_power_law(measured, steps, rates)
        due = [pair for pair in self.issued if 2 * pair[0].first <= step]
        misses = torch.tensor([[self._miss(one) for one in pair] for pair in due]).view(-1, 2)
        if ahead is not None:
            expected = self.curves(steps, ahead[1])
            self.issued = [*due[-_JUDGED:], *self.issued[len(due) :][:1], (expected, trend)]
        elif self.issued and step < 2 * self.issued[-1][0].first:
            expected = corrections.carried(self.issued[-1][0], measured, steps)
        reading: Reading = {}
        if expected is not trend and not insist and len(due) > 1 and corrections.is_losing(*misses.mean(0)):
            expected, doubt, reading["held_out_reason"] = trend, 1.0, "the kernel's forecasts have been doing worse"
        method = "extrapolation" if expected is trend else "kernel"
        interval = corrections.interval(
            expected, f"held-out {method}", misses[-1:, int(expected is trend)].sum(), doubt
        )
        lower, upper = corrections.widened(*interval, rates)
        self.left = float((expected.at(AHEAD * step) - expected.log[0])[-1].exp())
        reading |= {
            "held_out_method": method,
            "held_out_band_forecast": expected.errors[1:, :-2],
            "best_step": self._best_step(expected),
        }
        for suffix, curves in {"": expected, "_lower": lower, "_upper": upper}.items():
            reading[f"held_out_forecast{suffix}"] = curves.errors[1:, -1]
        ends = torch.stack([self._score(lower), self._score(upper)]).sort(0).values
        scores = {"": self._score(expected), "_lower": ends[0], "_upper": ends[1]}
        return reading | {f"held_out_score_forecast{suffix}": values[1:] for suffix, values in scores.items()}

    def _miss(self, forecast: Curves) -> float:
        """The |ln ratio| of its total error at twice its step."""
        step = 2 * forecast.first
        return float((forecast.at(step) - self.measured.at(step))[-1].abs())

    def _best_step(self, expected: Curves) -> float:
        """The step of the least total error, behind or ahead; ∞ if that is still falling at the last step."""
        steps = torch.cat([self.measured.steps, expected.steps[1:]])
        best = int(steps[torch.cat([self.measured.log[:, -1], expected.log[1:, -1]]).nan_to_num(math.inf).argmin()])
        return math.inf if best == expected.last else float(best)
