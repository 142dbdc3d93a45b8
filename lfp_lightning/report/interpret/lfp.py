"""Findings of LFPPrediction: whether the network followed the linear theory, and where it left it."""

from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Reading, Record
from lfp_lightning.report.interpret.finding import Finding
from lfp_lightning.report.readings import GAP_LIMIT, as_array, column, having, peak_labels, stack
from lfp_lightning.report.wording import in_words, percent, when

_DRIFT_LIMIT = 0.05  # below this, the change of the kernel is too small to explain a gap


def findings(record: Record) -> Iterator[Finding]:
    readings = [reading for reading in having(record, "gap") if np.isfinite(reading["gap"])]
    # Network and prediction start from the same function, so their agreement at step 0 shows nothing.
    if not readings or readings[-1]["step"] == 0:
        return
    gaps = stack(readings, "gap")
    closed_form = record.context.get("method") == "lfp"
    source = "the LFP formula" if closed_form else "its linearised twin"
    details: dict[str, float | str] = {"final_gap": float(gaps[-1])}
    drift = _drift(record)

    if gaps.max() <= GAP_LIMIT:
        text = (
            f"The network followed the linear theory: up to step {readings[-1]['step']:,}, its largest gap to {source} "
            f"was {percent(gaps.max())}."
        )
        if _stood_still(record):
            text = f"The network's output did not move, so its gap of {percent(gaps.max())} says nothing of the theory."
        yield Finding("max_gap", text, float(gaps.max()), details=details)
    else:
        index = int(np.argmax(gaps > GAP_LIMIT))
        left = readings[index]
        text = (
            f"The network left the linear theory {when(readings[index - 1]['step'] if index else None, left['step'])}, "
            f"when its gap to {source} passed {percent(GAP_LIMIT)}{_where(record, left)}. "
            f"At step {readings[-1]['step']:,} the gap is {percent(gaps[-1])}."
        )
        details["left_by_step"] = left["step"]
        yield Finding("max_gap", text, float(gaps.max()), advice=_remedy(closed_form, drift), details=details)

    if drift is not None:
        step, value = drift
        meaning = "have changed" if value > _DRIFT_LIMIT else "stayed as they were"
        yield Finding(
            "final_kernel_drift",
            f"Its features {meaning}: the tangent kernel drifted by {percent(value)} up to step {step:,}.",
            value,
        )


def _drift(record: Record) -> tuple[int, float] | None:
    steps, drifts = column(record, "kernel_drift")
    valid = np.isfinite(drifts) & (steps > 0)
    return (int(steps[valid][-1]), float(drifts[valid][-1])) if valid.any() else None


def _stood_still(record: Record) -> bool:
    readings = having(record, "fit")
    return len(readings) > 1 and np.array_equal(as_array(readings[0]["fit"]), as_array(readings[-1]["fit"]))


def _where(record: Record, reading: Reading) -> str:
    """Which of several frequencies carried the largest gap."""
    gaps = as_array(reading.get("frequency_gap", []))
    if len(gaps) < 2 or not np.isfinite(gaps).all():
        return ""
    return f", most of all at {in_words(peak_labels(record, len(gaps))[gaps.argmax()])} ({percent(gaps.max())})"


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
