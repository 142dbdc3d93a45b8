"""The charts of LFPPrediction."""

from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Level, Series
from lfp_lightning.report.charts import parts
from lfp_lightning.report.readings import GAP_LIMIT, as_array, having, steps_of


def charts(record: Record) -> Iterator[Chart]:
    prediction = "LFP prediction" if record.context.get("method") == "lfp" else "Linearised twin"
    title = "Network against its prediction"
    unfitted = "The prediction is computed from the network's initial state and is never fitted to it."
    if parts.is_curve(record):
        yield from parts.fit_chart(
            record, "prediction", title, f"While the theory holds, the two curves coincide. {unfitted}", prediction
        )
    else:
        yield from _scatter(
            record,
            title,
            f"One dot per probe point: while the theory holds, all lie on the diagonal. {unfitted}",
            prediction,
        )
    yield from parts.spectra_chart(
        record,
        "Spectra of target, network and prediction",
        "Where the network stands above its prediction, it holds more of that wave than the linear theory expects.",
        prediction,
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
            parts.curve(record, "gap", "Gap", style.NETWORK, scale=100),
            parts.curve(record, "kernel_drift", "Kernel drift", style.SERIES[2], scale=100),
        ],
        [limit],
    )
    yield Chart(
        "gap_by_frequency",
        "Gap at the target's main frequencies",
        "Each gap is relative to the target's wave at that frequency. The curve that rises first shows where the "
        "network leaves its prediction.",
        parts.step_axis(record),
        parts.percent_axis("Gap"),
        parts.peak_curves(record, "frequency_gap"),
    )


def _scatter(record: Record, title: str, caption: str, prediction: str) -> Iterator[Chart]:
    readings = having(record, "fit", "fit_prediction")
    if not readings:
        return
    predicted = parts.frames(readings, "fit_prediction")
    ends = np.concatenate(
        [as_array(reading[key]) for reading in (readings[0], readings[-1]) for key in ("fit", "fit_prediction")]
    )
    ends = ends[np.isfinite(ends)]
    diagonal = np.linspace(ends.min(), ends.max(), 64) if ends.size else ends
    output = record.context.get("fit_y_label", "output")
    yield Chart(
        "prediction",
        title,
        caption,
        Axis(f"{prediction}: {output}"),
        Axis(f"Network: {output}"),
        [
            Series("Exact agreement", diagonal, diagonal, style.PREDICTION, "dashed"),
            Series("Probe points", predicted, parts.frames(readings, "fit"), style.NETWORK, "dots"),
        ],
        frame_steps=steps_of(readings).tolist(),
    )
