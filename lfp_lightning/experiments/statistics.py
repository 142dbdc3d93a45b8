"""Statistical checks that share one false-alarm rate over a whole experiment."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from lfp_lightning.experiments.outcome import Check

FALSE_ALARM_RATE = 1e-3


@dataclass(frozen=True)
class Evidence:
    """The comparison that speaks most against a hypothesis. ``p_value`` allows for the number of ``comparisons``."""

    measured: float
    expected: float | None
    p_value: float
    comparisons: int = 1
    allowance: float = 0.0


class Verdicts:
    """Hypotheses that should hold, and others that should be rejected, each tested at 0.1% over their number.

    By Bonferroni's inequality, the chance that any true hypothesis is rejected is then at most 0.1%.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[str, Evidence, bool]] = []

    def holds(self, name: str, evidence: Evidence) -> None:
        self._entries.append((name, evidence, True))

    def rejected(self, name: str, evidence: Evidence) -> None:
        self._entries.append((name, evidence, False))

    def control(self, name: str, evidence: Evidence) -> None:
        """Add a wrong theory that must be rejected, which shows that the check beside it can fail."""
        self.rejected(f"Control: {name}", evidence)

    def checks(self) -> list[Check]:
        level = FALSE_ALARM_RATE / len(self._entries)
        checks = []
        for name, evidence, should_hold in self._entries:
            criterion = f"p = {evidence.p_value:.1g} must be {'above' if should_hold else 'below'} {level:.1g}"
            criterion += f"; worst of {evidence.comparisons}" if evidence.comparisons > 1 else ""
            criterion += f"; allowing ±{evidence.allowance:.2g}" if evidence.allowance else ""
            passed = evidence.p_value > level if should_hold else evidence.p_value <= level
            checks.append(Check(name, evidence.measured, evidence.expected, criterion, passed))
        return checks


def estimates(
    measured: ArrayLike, expected: ArrayLike, error: ArrayLike, *, allowance: ArrayLike = 0.0, degrees: float = np.inf
) -> Evidence:
    """A t-test that estimates with standard errors lie within ``allowance`` of the expected values."""
    measured, expected, error, allowance = _arrays(measured, expected, error, allowance)
    scores = _scores(np.abs(measured - expected) - allowance, error)
    return _worst(measured, expected, 2 * stats.t.sf(scores, degrees), allowance, scores)


def means(samples: ArrayLike, expected: ArrayLike, *, allowance: ArrayLike = 0.0) -> Evidence:
    """A t-test that independent samples, along the first axis, have the expected means."""
    mean, error = mean_and_error(samples)
    return estimates(mean, expected, error, allowance=allowance, degrees=np.shape(samples)[0] - 1)


def means_at_most(samples: ArrayLike, limit: ArrayLike) -> Evidence:
    mean, error, limit = _arrays(*mean_and_error(samples), limit)
    scores = _scores(mean - limit, error)
    return _worst(mean, limit, stats.t.sf(scores, np.shape(samples)[0] - 1), 0.0, scores)


def proportions(hits: ArrayLike, trials: ArrayLike, expected: ArrayLike, *, side: str = "both") -> Evidence:
    """A binomial test that counts have the expected probabilities, or by ``side`` "at most" or "at least" those."""
    hits, trials, expected = _arrays(hits, trials, expected)
    too_few, too_many = stats.binom.cdf(hits, trials, expected), stats.binom.sf(hits - 1, trials, expected)
    p_values = {"both": 2 * np.minimum(too_few, too_many), "at most": too_many, "at least": too_few}[side]
    return _worst(hits / trials, expected, p_values, 0.0, np.abs(hits / trials - expected))


def mean_and_error(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    values = np.asarray(samples, dtype=float)
    return values.mean(0), values.std(0, ddof=1) / np.sqrt(len(values))


def _arrays(*values: ArrayLike) -> list[np.ndarray]:
    return [array.ravel() for array in np.broadcast_arrays(*(np.asarray(value, dtype=float) for value in values))]


def _scores(excess: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The excess in standard errors. With no spread at all, any excess is certain and none is no evidence."""
    return np.divide(excess, error, out=np.where(excess > 0, np.inf, -np.inf), where=error != 0)


def _worst(
    measured: np.ndarray, expected: np.ndarray, p_values: np.ndarray, allowance: ArrayLike, ties: np.ndarray
) -> Evidence:
    if np.isnan(p_values).any():  # Neither verdict may pass on a measurement that failed.
        return Evidence(np.nan, None, np.nan, len(p_values))
    index = np.lexsort((-ties, p_values))[0]
    p_value = min(1.0, float(p_values[index]) * len(p_values))
    allowed = float(np.broadcast_to(allowance, measured.shape)[index])
    return Evidence(float(measured[index]), float(expected[index]), p_value, len(p_values), allowed)
