"""Findings of LFPPrediction: whether the network followed the linear theory, and where it left it."""

from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Reading, Record
from lfp_lightning.report.interpret.finding import Finding
from lfp_lightning.report.readings import GAP_LIMIT, as_array, column, having, peak_labels, stack
from lfp_lightning.report.wording import in_words, percent, when

_FORECAST = (
    "The theory held here, so try the command lfp forecast: it tells when gradient descent will learn each frequency "
    "of your data, without training."
)
_DRIFT_LIMIT = 0.05  # below this, the change of the kernel is too small to explain a gap


def findings(record: Record) -> Iterator[Finding]:
    drift = _drift(record)
    yield from _gap(record, drift)
    yield from _divergence(record)
    if drift is not None:
        step, value = drift
        meaning = "have changed" if value > _DRIFT_LIMIT else "stayed as they were"
        text = f"The network's features {meaning}: its tangent kernel drifted by {percent(value)} up to step {step:,}."
        yield Finding("final_kernel_drift", text, value)


def _gap(record: Record, drift: tuple[int, float] | None) -> Iterator[Finding]:
    readings = [reading for reading in having(record, "gap") if np.isfinite(reading["gap"])]
    # Network and prediction start from the same function, so their agreement at step 0 shows nothing.
    if not readings or (last := readings[-1]["step"]) == 0:
        return
    gaps = stack(readings, "gap")
    largest, closed_form = float(gaps.max()), record.context.get("method") == "lfp"
    source = "the LFP formula" if closed_form else "its linearised twin"
    details = {"final_gap": float(gaps[-1])} if readings[-1] is record.history[-1] else {}
    advice = None
    if largest > GAP_LIMIT:
        index = int(np.argmax(gaps > GAP_LIMIT))
        left, before = readings[index], readings[index - 1]["step"] if index else None
        text = (
            f"The network left the linear theory {when(before, left['step'])}, when its gap to {source} passed "
            f"{percent(GAP_LIMIT)}. {_where(record, left)}At step {last:,} the gap is {percent(gaps[-1])}."
        )
        details["left_by_step"], advice = left["step"], _remedy(closed_form, drift)
    elif _stood_still(record):
        text = f"The network's output hardly moved, so its gap of {percent(largest)} says nothing of the theory."
    else:
        text = (
            f"The network followed the linear theory: up to step {last:,}, its largest gap to {source} was "
            f"{percent(largest)}."
        )
        advice = _FORECAST
    yield Finding("max_gap", text, largest, advice=advice, details=details)


def _divergence(record: Record) -> Iterator[Finding]:
    steps, gaps = column(record, "gap")
    if len(gaps) and np.isnan(gaps[-1]):
        index = int(np.isnan(gaps).argmax())
        yield Finding(
            "diverged_by_step",
            f"The prediction diverged {when(int(steps[index - 1]) if index else None, int(steps[index]))}, so there "
            "is no gap from then on.",
            int(steps[index]),
            advice="Lower the learning rate if you need the prediction: it is unstable in the linear theory.",
        )


def _drift(record: Record) -> tuple[int, float] | None:
    steps, drifts = column(record, "kernel_drift")
    valid = np.isfinite(drifts) & (steps > 0)
    return (int(steps[valid][-1]), float(drifts[valid][-1])) if valid.any() else None


def _stood_still(record: Record) -> bool:
    """A network that stays where it started cannot get far from any prediction."""
    readings, target = having(record, "fit"), record.context.get("fit_target")
    if len(readings) < 2 or target is None:
        return False
    first, last = stack([readings[0], readings[-1]], "fit")
    spread = as_array(target).std() or 1  # The probability of the true class should be 1 everywhere.
    return bool(np.sqrt(np.mean((last - first) ** 2)) < GAP_LIMIT * spread)


def _where(record: Record, reading: Reading) -> str:
    """Which of several frequencies carried the largest gap."""
    gaps = as_array(reading.get("frequency_gap", []))
    if len(gaps) < 2 or not np.isfinite(gaps).all() or gaps.max() <= GAP_LIMIT:
        return ""
    name = in_words(peak_labels(record, len(gaps))[gaps.argmax()])
    return f"Of the target's main waves, {name} was furthest off, by {percent(gaps.max())}. "


def _remedy(closed_form: bool, drift: tuple[int, float] | None) -> str:
    if closed_form and drift is not None and drift[1] <= _DRIFT_LIMIT:
        return (
            "Widen the network to close the gap. Its kernel stayed put, so the likely cause is that a finite number "
            "of neurons only approximates the formula."
        )
    return (
        "Leaving the linear theory is no fault, but do not rely on its forecasts from there on. To stay within it, "
        "widen the network or lower the learning rate."
    )
