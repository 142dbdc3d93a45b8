"""The charts of LyapunovExponents."""

from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Level, Series
from lfp_lightning.report.charts import parts
from lfp_lightning.report.readings import as_array, column, having, starts_constant, steps_of

_NAMED_UP_TO = 16  # layers whose names fit under an axis


def charts(record: Record) -> Iterator[Chart]:
    yield from _exponents(record)
    yield from _layer_growth(record)
    dead = parts.percent_curve(record, "dead_fraction", "Dead inputs", style.NETWORK)
    if np.any(dead.y[1 if starts_constant(record) else 0 :] > 0):
        yield Chart(
            "dead_inputs",
            "Inputs whose signal dies",
            "For these inputs some layer passes nothing on: the output ignores them, and no gradient flows back.",
            parts.step_axis(record),
            Axis("Share of the inputs read (%)", limits=(-3, 103)),
            [dead],
        )


def _exponents(record: Record) -> Iterator[Chart]:
    steps, exponents = column(record, "exponents")
    if not len(steps):
        return
    error_steps, errors = column(record, "standard_error")
    band = errors[:, 0] if np.array_equal(steps, error_steps) else None
    top, *others = parts.evenly(exponents.shape[1], 1 + len(style.SERIES))
    series = [Series("Top exponent", steps, exponents[:, top], style.NETWORK, error=band, compared="Top exponent")]
    series += [
        Series(f"Exponent {index + 1}", steps, exponents[:, index], color)
        for index, color in zip(others, style.SERIES, strict=False)
    ]
    yield Chart(
        "exponents_over_training",
        "Lyapunov exponents over training",
        "Above zero, a small change to the input grows from layer to layer (chaotic); below zero it fades (ordered)."
        + (" The band is one standard error over the inputs." if band is not None else "")
        + (
            " Where the output ignores the input, the exponent is −∞ and is not drawn."
            if np.isneginf(exponents).any()
            else ""
        ),
        parts.step_axis(record),
        Axis("Exponent (ln growth per layer)"),
        series,
        [Level("Edge of chaos", 0.0, style.REFERENCE), *_theory(record)],
    )


def _theory(record: Record) -> list[Level]:
    """What the model's own theory expects of the top exponent: the law for its width if there is one."""
    for key, label in (("exact_exponents", "Exact law"), ("mean_field_exponent", "Infinite width")):
        if key in record.context and np.isfinite(top := as_array(record.context[key]).flat[0]):
            return [Level(f"{label}, at initialisation", float(top), style.PREDICTION)]
    return []


def _layer_growth(record: Record) -> Iterator[Chart]:
    readings = having(record, "layer_growth")
    depth = len(readings[-1]["layer_growth"]) if readings else 0
    if depth < 2:
        return
    names = record.context.get("layer_names") or ()
    named = len(names) == depth <= _NAMED_UP_TO
    layers = np.arange(depth) + (0 if named else 1)
    series = [Series("Network", layers, parts.frames(readings, "layer_growth"), style.NETWORK)]
    if len(readings) > 1:
        first = readings[0]
        series.insert(0, Series(f"At step {first['step']:,}", layers, first["layer_growth"], style.SERIES[3]))
    yield Chart(
        "growth_by_layer",
        "Growth in each layer",
        "A layer above zero amplifies a small change to the input, and one below zero damps it. The top exponent is "
        "the mean of these values."
        + (
            " The curve ends where the signal dies."
            if np.isneginf(as_array(readings[-1]["layer_growth"])).any()
            else ""
        ),
        Axis("Layer", names=names) if named else Axis("Layer, counted from the input", whole=True),
        Axis("Growth (natural log)"),
        series,
        [Level("No growth", 0.0, style.REFERENCE)],
        frame_steps=steps_of(readings).tolist(),
    )
