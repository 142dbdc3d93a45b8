"""The charts of FrequencySpectrum."""

from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Level
from lfp_lightning.report.charts import parts, snapshots
from lfp_lightning.report.readings import as_array, having, learned_threshold, peak_labels, stack, steps_of


def charts(record: Record) -> Iterator[Chart]:
    fit = snapshots.along_input if record.context.get("fit_is_curve") else snapshots.by_target
    yield from fit(record, "fit", "Network and target", "The network's output, beside what it should be.")
    yield from snapshots.spectra(
        record,
        "Spectra of network and target",
        "How much of each wave the function contains: smooth trends on the left, fine detail on the right.",
    )
    yield from _error_heatmap(record)
    threshold = learned_threshold(record)
    yield Chart(
        "peak_errors",
        "Error at the target's main frequencies",
        "A frequency counts as learned when its curve crosses the dashed line. The error compares both height and "
        "position of a wave; 100% is what an output without that wave scores.",
        parts.step_axis(record),
        parts.percent_axis("Relative error"),
        parts.peak_curves(record, "error", "Error"),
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
            parts.percent_curve(record, "low_error", "Smooth part", style.SERIES[0], "Error in the smooth part"),
            parts.percent_curve(record, "high_error", "Fine detail", style.SERIES[1], "Error in the fine detail"),
        ],
    )


def _error_heatmap(record: Record) -> Iterator[Chart]:
    """Over the whole band where the target has one, and over its peaks otherwise."""
    axis = parts.step_axis(record)
    readings = parts.thinned(having(record, "grid_error"), axis)
    errors = stack(readings, "grid_error")
    measured = np.flatnonzero(np.isfinite(errors).any(axis=0)) if readings else np.array([])
    if _is_band(measured, peaks=len(record.context.get("labels") or ())):
        band = slice(measured[0], measured[-1] + 1)
        rows, errors, y = as_array(record.context["grid"])[band], errors[:, band], parts.frequency_axis(record)
    elif readings := parts.thinned(having(record, "error"), axis):
        errors = stack(readings, "error")
        rows = np.arange(errors.shape[1])
        y = parts.frequency_axis(record, names=peak_labels(record, len(rows)))
    else:
        return
    yield Chart(
        "error_heatmap",
        "Error by frequency over training",
        "Yellow is not learned and dark is learned. If the bottom darkens first, low frequencies are learned first."
        + (" In blank cells the target is too weak to measure an error against." if np.isnan(errors).any() else ""),
        axis,
        y,
        heatmap=parts.heatmap("Relative error (%)", steps_of(readings), rows, 100 * errors, (0, 100)),
    )


def _is_band(measured: np.ndarray, peaks: int) -> bool:
    """Whether these indices of the grid say more than the peaks do, without leaving the picture mostly blank."""
    return len(measured) > peaks and 3 * len(measured) > measured[-1] - measured[0]
