"""A run's measured errors and past forecasts, and the next forecast that follows from them."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from lfp_lightning.forecasting import corrections, extrapolation, scoring
from lfp_lightning.forecasting.curves import Curves
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.record import State

# Forecasts that are closer together than this factor add nothing to a score, and are no check on one another.
_APART = 1.4
_JUDGED = 3
_LEAST_MISSED = math.log(0.02)


@dataclass(frozen=True)
class KernelCurves:
    """What the kernel of one step says, before any correction.

    Attributes:
        fixed: The errors to come if it keeps its shape.
        motion: How far it has been moving.
        settled: Where training is noisy, ln error (C,) once the noise has died away. Otherwise None.
        doubt: (S, 1), from 1 down to 0 where ``fixed`` is exact.
    """

    fixed: Curves
    motion: corrections.Motion
    settled: Tensor | None
    doubt: Tensor


@dataclass(frozen=True)
class Issued:
    """One forecast with its interval, and those of the other methods, by which it is scored."""

    expected: Curves
    lower: Curves
    upper: Curves
    baseline: Curves
    trend: Curves
    by_kernel: Curves | None = None
    fixed: Curves | None = None

    @property
    def step(self) -> int:
        return self.expected.first


class Forecaster:
    """A run's measured errors and earlier forecasts, from which it makes and scores the next.

    Its columns are the bands, and last the root of the loss above its floor, over that of the first loss.

    Attributes:
        measured: The errors so far.
        issued: Earlier forecasts, far enough apart to be scored.
    """

    def __init__(self) -> None:
        self.measured = Curves.empty()
        self.issued: list[Issued] = []

    def record(self, step: int, errors: Tensor) -> None:
        """Add the errors (C,) of the present step, in place of any from that step on."""
        self.measured = self.measured.with_row(step, errors)
        self.issued = [one for one in self.issued if one.step < step]

    @property
    def last_kernel_step(self) -> int | None:
        """The step of the latest kernel that was kept."""
        return next((one.step for one in reversed(self.issued) if one.fixed is not None), None)

    def forecast(
        self, steps: Tensor, rates: Rates, kernel: KernelCurves | None, *, carry: bool = False, insist: bool = False
    ) -> tuple[Issued, str]:
        """The forecast at ``steps``, which begin with the present one, and ``"kernel"`` or ``"extrapolation"``.

        Args:
            steps: (S,).
            rates: The learning rates from now on.
            kernel: What the present kernel says, if it was taken.
            carry: Without one, go on from the last kernel's forecast.
            insist: Use the kernel's forecast even if it has been losing to extrapolation.
        """
        measured, doubt = self.measured, 1.0 if kernel is None else kernel.doubt
        trend = extrapolation.damped_trend(measured, steps, rates)
        by_kernel = None if kernel is None else self._corrected(kernel, rates)
        if by_kernel is None and carry:
            standing = next(one.by_kernel for one in reversed(self.issued) if one.fixed is not None)
            by_kernel = standing and corrections.carried(standing, measured, steps)
        if by_kernel is not None and (insist or not self.is_losing()):
            expected, method = by_kernel, "kernel"
        else:
            expected, method, doubt = trend, "extrapolation", 1.0
        lower, upper = corrections.widened(*corrections.interval(expected, method, self._last_miss(), doubt), rates)
        baseline = extrapolation.exponential(measured, steps)
        issued = Issued(expected, lower, upper, baseline, trend, by_kernel, kernel.fixed if kernel else None)
        since = self.last_kernel_step if kernel is not None else self.issued[-1].step if self.issued else None
        if since is None or issued.step >= _APART * since:
            self.issued.append(issued)
        return issued, method

    def _earlier(self, candidates: list[Issued]) -> Issued | None:
        """The forecast that was made nearest to half as many steps ago."""
        step = self.measured.last
        old_enough = [one for one in candidates if _APART * one.step <= step <= one.expected.last]
        return min(old_enough, key=lambda one: abs(math.log(2 * one.step / step)), default=None)

    def _corrected(self, kernel: KernelCurves, rates: Rates) -> Curves:
        if kernel.motion.still and kernel.settled is None:
            return kernel.fixed
        earlier = self._earlier([one for one in self.issued if one.fixed is not None])
        forecast = corrections.corrected(
            kernel.fixed, self.measured, earlier.fixed if earlier else None, kernel.motion.kernel
        )
        if kernel.settled is None:
            return forecast
        ahead = (forecast.steps - rates.step).clamp_max(len(rates.values) - 1)
        ratio = (rates.values[ahead] / rates.values[0]).nan_to_num(1.0)
        return corrections.with_noise(forecast, kernel.fixed, kernel.settled, ratio)

    def _last_miss(self) -> Tensor:
        step, earlier = self.measured.last, self._earlier(self.issued)
        if earlier is None:
            return torch.zeros_like(self.measured.log[-1])
        # The median of the last steps lags behind a falling error, and the last one alone may be a spike.
        real = torch.stack([self.measured.recent(step), self.measured.log[-1]])
        return (earlier.expected.at(step).clamp_min(_LEAST_MISSED) - real.clamp_min(_LEAST_MISSED)).abs().amin(0)

    def is_losing(self) -> bool:
        """Whether the last few kernels' forecasts have clearly done worse than extrapolation would have."""
        due = [one for one in self.issued if one.fixed is not None and 2 * one.step <= self.measured.last][-_JUDGED:]
        measured = self._scored(self.measured)
        kernel = scoring.misses([self._scored(one.by_kernel) for one in due if one.by_kernel], measured).mean()
        trend = scoring.misses([self._scored(one.trend) for one in due], measured).mean()
        return len(due) > 1 and corrections.is_losing(kernel, trend)

    def score(self) -> dict[str, float]:
        """The mean |ln ratio| of the forecasts that have come due and of the baseline, and the intervals' coverage."""
        measured = self._scored(self.measured)
        misses = scoring.misses([self._scored(one.expected) for one in self.issued], measured)
        baseline = scoring.misses([self._scored(one.baseline) for one in self.issued], measured)
        held = scoring.covered([(self._scored(one.lower), self._scored(one.upper)) for one in self.issued], measured)
        return {
            "scored": len(misses),
            "miss": float(misses.mean()),
            "baseline_miss": float(baseline.mean()),
            "coverage": float(held.double().mean()),
        }

    def _scored(self, curves: Curves) -> Curves:
        """The bands, or the loss if the target has none."""
        return curves if self.measured.log[0, :-1].isnan().all() else Curves(curves.steps, curves.log[:, :-1])

    def state(self) -> State:
        """Tensors and lists, from which :meth:`restore` goes on."""
        issued = [{f.name: (c.steps, c.log) for f in fields(one) if (c := getattr(one, f.name))} for one in self.issued]
        return {"measured": (self.measured.steps, self.measured.log), "issued": issued}

    def restore(self, state: State) -> None:
        self.measured = Curves(*state["measured"])
        self.issued = [Issued(**{name: Curves(*curves) for name, curves in one.items()}) for one in state["issued"]]
