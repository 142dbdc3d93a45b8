"""The charts of LFPPrediction."""

from collections.abc import Iterator

from lfp_lightning.record import Record
from lfp_lightning.report import style
from lfp_lightning.report.chart import Chart, Level
from lfp_lightning.report.charts import parts, snapshots
from lfp_lightning.report.readings import GAP_LIMIT


def charts(record: Record) -> Iterator[Chart]:
    on_a_line = record.context.get("fit_is_curve")
    yield from (snapshots.along_input if on_a_line else snapshots.against_prediction)(
        record,
        "prediction",
        "Network against its prediction",
        f"While the theory holds, {'the two curves coincide' if on_a_line else 'the points lie on the diagonal'}. "
        "The prediction is computed from the network's initial state and is never fitted to it.",
    )
    yield from snapshots.spectra(
        record,
        "Spectra of target, network and prediction",
        "Where the network stands above its prediction, it holds more of that wave than the linear theory expects.",
    )
    limit = Level(f"Leaves the theory ({100 * GAP_LIMIT:g}%)", 100 * GAP_LIMIT, style.REFERENCE)
    yield Chart(
        "gap_over_training",
        "Distance from the linear theory",
        "The gap is the distance between network and prediction, relative to the target's spread. Kernel drift is the "
        "change in the network's features since the start; the theory assumes none.",
        parts.step_axis(record),
        parts.percent_axis("Relative size"),
        [
            parts.percent_curve(record, "gap", "Gap", style.NETWORK, "Gap to the prediction"),
            parts.percent_curve(record, "kernel_drift", "Kernel drift", style.SERIES[2]),
        ],
        [limit],
    )
    yield Chart(
        "gap_by_frequency",
        "Gap at the target's main frequencies",
        "Each gap is relative to the target's wave at that frequency. If a curve crosses the dashed line, that is "
        "where the network leaves its prediction.",
        parts.step_axis(record),
        parts.percent_axis("Gap"),
        parts.peak_curves(record, "frequency_gap", "Gap"),
        [Level(f"{100 * GAP_LIMIT:g}% of the wave", 100 * GAP_LIMIT, style.REFERENCE)],
    )
