"""The view of FrequencySpectrum: which frequencies were learned, when, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch

from lfp_lightning.measure.spectra.learning_times import learning_times
from lfp_lightning.record import Record, SpectrumReading
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Level
from lfp_lightning.report.finding import Finding, Score, about
from lfp_lightning.report.readings import as_array, column, peak_key, peak_labels
from lfp_lightning.report.views import parts, snapshots
from lfp_lightning.report.wording import capitalised, in_words, listed, on_probe, percent, when

Spectra = Record[SpectrumReading]
_INTRODUCTION = (
    "Any function is a sum of waves: slow ones (low frequencies) make its broad shape, and fast ones its detail. "
    "Networks tend to learn the slow waves first, which is one reason why they generalise, and why fine detail takes so"
    " long."
)
_READ_MORE_OFTEN = (
    'Read more often, with schedule="log", to see the order: several frequencies were learned between the first two '
    "readings."
)
_CLEAR_DIFFERENCE = 0.02  # in relative error; a smaller change or lead is not called one


def charts(record: Spectra) -> Iterator[Chart]:
    yield from snapshots.fit(record, "fit", "Network and target", "The network's output, beside what it should be.")
    yield from snapshots.spectra(
        record,
        "Spectra of network and target",
        "How much of each wave the function contains: smooth trends on the left, fine detail on the right.",
    )
    yield from _error_heatmap(record)
    threshold = _threshold(record)
    yield Chart(
        "peak_errors",
        "Error at the target's main frequencies",
        "A frequency counts as learned when its curve crosses the dashed line. The error compares both height and "
        "position of a wave; 100% is what an output without that wave scores.",
        parts.step_axis(record),
        parts.percent_axis("Relative error"),
        parts.peak_curves(record, lambda r: r["error"], "Error"),
        [Level(f"Learned ({100 * threshold:g}%)", 100 * threshold, style.REFERENCE)],
    )
    yield Chart(
        "low_and_high_errors",
        "Error in the smooth part and in the fine detail",
        "The smooth part (low frequencies) is the function averaged over neighbouring inputs, and the fine detail "
        "(high frequencies) is the rest. Most networks fit the smooth part first.",
        parts.step_axis(record),
        Axis("Relative error (%)", from_zero=True),
        [
            parts.percent_curve(
                record, lambda r: r["low_error"], "Smooth part", style.SERIES[0], "Error in the smooth part"
            ),
            parts.percent_curve(
                record, lambda r: r["high_error"], "Fine detail", style.SERIES[1], "Error in the fine detail"
            ),
        ],
    )


def _error_heatmap(record: Spectra) -> Iterator[Chart]:
    """Over the whole band where the target has one, and over its peaks otherwise."""
    axis = parts.step_axis(record)
    found = parts.thinned(column(record, lambda r: r["grid_error"]), axis)
    measured = np.flatnonzero(np.isfinite(found.values).any(axis=0))
    if "grid" in record.context and _is_band(measured, peaks=len(record.context.get("labels") or ())):
        band = slice(measured[0], measured[-1] + 1)
        rows, errors, y = as_array(record.context["grid"])[band], found.values[:, band], parts.frequency_axis(record)
    elif found := parts.thinned(column(record, lambda r: r["error"]), axis):
        rows, errors = np.arange(len(found.at())), found.values
        y = parts.frequency_axis(record, names=peak_labels(record, len(rows)))
    else:
        return
    yield Chart(
        "error_heatmap",
        "Error by frequency over training",
        "Yellow is not learned and purple is learned."
        + (" If the bottom turns purple first, low frequencies are learned first." if len(rows) > 1 else "")
        + (" In blank cells the target is too weak to measure an error against." if np.isnan(errors).any() else ""),
        axis,
        y,
        heatmap=parts.heatmap("Relative error (%)", found.steps, rows, 100 * errors, (0, 100)),
    )


def _is_band(measured: np.ndarray, peaks: int) -> bool:
    """Whether these indices of the grid say more than the peaks do, without leaving the picture mostly blank."""
    return len(measured) > peaks and 3 * len(measured) > measured[-1] - measured[0]


@dataclass(frozen=True)
class _Peak:
    """One of the target's frequencies. Its error first met the threshold after step ``before`` and by step ``at``."""

    label: str
    frequency: float
    before: int | None
    at: int | None
    error: float
    falling: bool

    @property
    def name(self) -> str:
        return in_words(self.label)


def findings(record: Spectra) -> Iterator[Finding]:
    errors = column(record, lambda r: r["error"])
    if errors and (valid := np.isfinite(errors.values).any(axis=-1)).any():
        peaks = _peaks(record, errors.steps[valid], errors.values[valid])
        yield from _learned(record, peaks)
        yield from _not_learned(record, peaks, int(errors.steps[valid][-1]))
        yield from _order(peaks)
    yield from _smooth_and_fine(record)
    yield from _strongest_degree(record)


def _threshold(record: Spectra) -> float:
    return record.context.get("threshold", 0.1)


def _peaks(record: Spectra, steps: np.ndarray, errors: np.ndarray) -> list[_Peak]:
    count = errors.shape[1]
    times = learning_times(steps.tolist(), torch.from_numpy(errors), _threshold(record))
    vectors = column(record, lambda r: r["frequencies"]).at().reshape(count, -1)
    second_half = errors[max(int(np.searchsorted(steps, steps[-1] / 2, side="right")) - 1, 0) :]
    return [
        _Peak(label, float(np.linalg.norm(vector)), before, at, float(course[-1]), _falls(course))
        for label, vector, (before, at), course in zip(
            peak_labels(record, count), vectors, times, second_half.T, strict=True
        )
        if np.isfinite(course[-1])
    ]


def _falls(errors: np.ndarray) -> bool:
    """Whether the later errors lie below the earlier ones by more than the curve's own jitter."""
    errors = errors[np.isfinite(errors)]
    if len(errors) < 2:
        return False
    earlier, later = np.array_split(errors, 2)
    rises = np.diff(errors)[np.diff(errors) > 0]
    jitter = np.median(rises) if rises.size else 0
    return bool(np.median(earlier) - np.median(later) > max(2 * jitter, _CLEAR_DIFFERENCE / 2))


def _learned(record: Spectra, peaks: list[_Peak]) -> Iterator[Finding]:
    threshold = _threshold(record)
    learned = [(peak, peak.at) for peak in peaks if peak.at is not None and peak.error <= threshold]
    if not learned:
        return
    details: dict[str, float] = {peak_key("learned_by_step", peak.label): at for peak, at in learned}
    details |= {
        peak_key("learned_after_step", peak.label): peak.before for peak, _ in learned if peak.before is not None
    }
    if len(learned) == len(peaks):
        details |= {"all_learned_by_step": max(at for _, at in learned), "not_learned": 0}
    unordered = sum(peak.before == 0 and at > 1 for peak, at in learned) > 1
    yield Finding(
        "learned",
        f"Learned to within {percent(threshold)}{on_probe(record)}: "
        f"{listed([f'{peak.name} {when(peak.before, at)}' for peak, at in learned])}.",
        len(learned),
        advice=_READ_MORE_OFTEN if unordered else None,
        details=details,
    )


def _not_learned(record: Spectra, peaks: list[_Peak], step: int) -> Iterator[Finding]:
    missed = [peak for peak in peaks if peak.error > _threshold(record)]
    if not missed:
        return
    items = [
        f"{peak.name} has an error of {percent(peak.error)}"
        + ("" if peak.at is None else f", though it had been learned by step {peak.at:,}")
        for peak in missed
    ]
    classifier = record.context.get("task") == "classification"
    unsure = " A classifier's error stays high until it is sure of its answers." if classifier else ""
    yield Finding(
        "not_learned",
        f"Not learned{on_probe(record)} at step {step:,}: {listed(items)}.{unsure}",
        len(missed),
        advice=_remedy(record, missed, peaks) if step else None,
        details={"learned": 0} if len(missed) == len(peaks) else {},
    )


def _remedy(record: Spectra, missed: list[_Peak], peaks: list[_Peak]) -> str:
    held_out = record.context.get("probe_source") in ("val", "train+val")
    if lost := [peak for peak in missed if peak.at is not None]:
        remedy = "Stop earlier or lower the learning rate" if held_out else "Lower the learning rate"
        return f"{remedy}: {lost[0].name} was learned and then lost."
    if falling := [peak for peak in missed if peak.falling]:
        return f"Train for longer: the error at {falling[0].name} was still falling in the second half of the run."
    stalled = f"The error at {missed[0].name} did not fall steadily in the second half of the run."
    if held_out:
        return f"{stalled} If the training data is already fitted, the network needs more examples, not more steps."
    if all(peak.error > 1 - _CLEAR_DIFFERENCE for peak in peaks):
        return "The network has matched nothing of the target's waves. Check the learning rate and initial weights."
    if not any(peak.frequency < missed[-1].frequency and peak.error < missed[-1].error for peak in peaks):
        return f"{stalled} If its curve is jagged, lower the learning rate; if it is flat, try a larger network."
    return (
        f"{stalled} High frequencies can take far longer than low ones: train for much longer, or speed them up with "
        "Fourier features or larger first-layer weights."
    )


def _order(peaks: list[_Peak]) -> Iterator[Finding]:
    """Only pairs whose intervals do not overlap say anything about the order."""
    pairs = [
        (first, later)
        for first, later in permutations(peaks, 2)
        if first.at is not None
        and first.before is not None
        and later.before is not None
        and first.at <= later.before
        and not np.isclose(first.frequency, later.frequency)
    ]
    if not pairs:
        return
    share = sum(first.frequency < later.frequency for first, later in pairs) / len(pairs)
    if 0 < share < 1:
        text = (
            f"The order was mixed: of {len(pairs)} pairs of frequencies that the readings tell apart, the lower one "
            f"was learned first in {round(share * len(pairs))}."
        )
    else:
        ratio, first, later = max((((b.before or 0) / (a.at or 1), a, b) for a, b in pairs), key=lambda pair: pair[0])
        verb = "took" if later.at is not None else "needs"
        lead = f"{verb} at least {int(ratio):,} times as many steps as" if ratio >= 2 else "came after"
        opening = "Low frequencies came first" if share else "High frequencies came first, which is unusual"
        text = f"{opening}: {later.name} {lead} {first.name}."
    yield Finding("low_first_share", text, share)


def _smooth_and_fine(record: Spectra) -> Iterator[Finding]:
    errors = column(record, lambda r: (r["low_error"], r["high_error"]))
    if not (valid := np.isfinite(errors.values).all(axis=-1)).any() or not errors:
        return
    step, (low, high) = errors.steps[valid][-1], errors.values[valid][-1].tolist()
    text = (
        f"the error{on_probe(record)} at step {step:,} is {percent(low)} in the target's smooth part and "
        f"{percent(high)} in its fine detail."
    )
    if step and low < min(high, 1) - _CLEAR_DIFFERENCE:
        text = f"Broad shape is ahead of detail: {text}"
    if max(low, high) > 1.1:
        text += " Over 100%, the network does worse than leaving that part out."
    yield Finding("final_low_error", capitalised(text), low, details={"final_high_error": high})


def _strongest_degree(record: Spectra) -> Iterator[Finding]:
    """What the network made instead, where it has not matched a Boolean target."""
    output, context = column(record, lambda r: r["grid_output"]).at(), record.context
    if not output.size or context.get("basis") != "walsh":
        return
    made, wanted = (int(context["grid"][values.argmax()]) for values in (output, as_array(context["grid_target"])))
    if output.max() > 0 and made != wanted:
        yield Finding(
            "strongest_degree",
            f"The network's output is strongest at degree {made} and the target at degree {wanted}, where a degree is "
            "the number of inputs that act together.",
            made,
        )


def scores(record: Spectra) -> Iterator[Score]:
    data, held_out = on_probe(record), record.context.get("probe_source") in ("val", "train+val")
    errors = column(record, lambda r: (r["low_error"], r["high_error"])).at().tolist()
    for part, error in zip(("smooth part", "fine detail"), errors, strict=False):
        yield Score(f"Error in the {part}{data}", percent(error), about(error), held_out)
    found = column(record, lambda r: r["error"])
    for peak in _peaks(record, found.steps, found.values) if found else ():
        text = f"not by step {peak.before or 0:,}" if peak.at is None else when(peak.before, peak.at)
        yield Score(
            f"Learning {peak.name}{data}", text, ((peak.before or -1) + 1, np.inf if peak.at is None else peak.at)
        )


VIEW = parts.View[SpectrumReading](
    question="What has it learned?",
    gloss="Low frequencies make a function's broad shape, and high ones its detail.",
    introduction=lambda record: _INTRODUCTION,
    charts=charts,
    findings=findings,
    scores=scores,
    columns=lambda record, r: parts.by_peak(record, "error", r["error"]) if "error" in r else {},
)
