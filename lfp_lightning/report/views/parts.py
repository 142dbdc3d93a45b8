"""What a view consists of, and the pieces that several views share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Generic

import numpy as np
from torch import Tensor

from lfp_lightning.finding import Finding, Score, about
from lfp_lightning.history import Column, Getter, as_array, column, peak_key, peak_labels, shape_of
from lfp_lightning.record import R, Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Chart, Heatmap, Mark, Series
from lfp_lightning.wording import Measure, capitalised, in_words, on_probe, percent

_HEATMAP_COLUMNS = 120
_HEATMAP_ROWS = 96
_SPREAD_UP_TO = 32  # entries of a vector that each get a column of the table


@dataclass(frozen=True, kw_only=True)
class View(Generic[R]):
    """How the report shows one kind of diagnostic. No piece has a default, so a view that lacks one cannot be made."""

    question: str  # its heading; empty for the diagnostic's name
    gloss: str  # a sentence under the heading
    introduction: Callable[[Record[R]], str]  # a paragraph above the charts
    charts: Callable[[Record[R]], Iterable[Chart]]  # blank ones are dropped
    findings: Callable[[Record[R]], Iterable[Finding]]  # with keys that lack the diagnostic's name
    scores: Callable[[Record[R]], Iterable[Score]]  # the few figures by which runs are compared
    columns: Callable[[Record[R], R], Mapping[str, object]]  # a reading's vectors in the table, beside its scalars


@dataclass(frozen=True, kw_only=True)
class Quantity(Score):
    """A score that is one number."""

    value: float


@dataclass(frozen=True, kw_only=True)
class Shown(Finding):
    """A finding with the key of the ``chart`` that proves it, and the points there that it quotes."""

    chart: str
    marks: Sequence[Mark] = ()


def shown(finding: Finding, chart: str, *marks: Mark) -> Shown:
    return Shown(**vars(plain(finding)), chart=chart, marks=marks)


def plain(finding: Finding) -> Finding:
    """Without its chart, as a record can store it."""
    return Finding(**{field.name: getattr(finding, field.name) for field in fields(Finding)})


def percent_mark(step: float, fraction: float, since: float | None = None) -> Mark:
    return Mark(percent(fraction), step, 100 * fraction, since)


def score_mark(measure: Measure, step: float, value: float) -> Mark:
    return Mark(measure(value), step, measure.scale * value)


def error_score(label: str, error: float, held_out: bool) -> Quantity:
    return Quantity(label, percent(error), about(error), held_out, value=error)


def percent_axis(quantity: str) -> Axis:
    """For errors and gaps, which fall over several decades."""
    return Axis(f"{quantity} (%, log scale)", log=True, lowest=1e-4)


def step_axis(record: Record) -> StepAxis:
    """With epochs too, where the readings come at the ends of epochs of one length."""
    counted = [(reading["step"], reading["epoch"]) for reading in record.history if reading["step"]]
    lengths = {step / epoch if epoch else 0 for step, epoch in counted}
    length = lengths.pop() if len(lengths) == 1 < len(counted) else 0
    return StepAxis.over([step for step, _ in counted], int(length) if length > 1 and length % 1 == 0 else None)


def percent_curve(record: Record[R], get: Getter[R], label: str, color: str, compared: str | None = None) -> Series:
    """A fraction over training, in percent."""
    found = column(record, get)
    return Series(label, found.steps, 100 * found.values, color, compared=compared or label)


def peak_curves(record: Record[R], get: Getter[R], quantity: str) -> list[Series]:
    """A relative quantity at the target's peaks over training, in percent: as many peaks as there are colours."""
    found = column(record, get)
    steps, values, names = found.steps, found.values, list(map(in_words, peak_labels(record, len(found.at()))))
    return [
        Series(
            capitalised(names[peak]),
            steps,
            100 * values[:, peak],
            color,
            compared=f"{quantity} at {names[peak]}{on_probe(record)}",
        )
        for peak, color in zip(evenly(len(names), len(style.SERIES)), style.SERIES, strict=False)
    ]


def evenly(count: int, limit: int) -> np.ndarray:
    """At most ``limit`` of the indices below ``count``, with both ends."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)


def thinned(found: Column, axis: StepAxis) -> Column:
    """As many entries as a heatmap has columns."""
    kept = axis.spread(found.steps, _HEATMAP_COLUMNS)
    return Column(found.steps[kept], [found.entries[index] for index in kept])


def heatmap(
    label: str, columns: np.ndarray, rows: np.ndarray, values: np.ndarray, limits: tuple[float, float] | None = None
) -> Heatmap:
    """A heatmap of ``values``, shaped (columns, rows), with no more cells than a picture resolves."""
    across, up = evenly(len(columns), _HEATMAP_COLUMNS), evenly(len(rows), _HEATMAP_ROWS)
    return Heatmap(label, columns[across], rows[up], values[np.ix_(across, up)].T, limits)


def frequency_axis(
    record: Record, *, limits: tuple[float, float] | None = None, names: Sequence[str] | None = None
) -> Axis:
    label = capitalised(record.context.get("axis_label", "frequency"))
    return Axis(label, whole=record.context.get("basis") == "walsh", limits=limits, names=names)


def numbered(reading: Mapping[str, object], first: int = 0) -> dict[str, float]:
    """A column of the table for each entry of each short vector."""
    short = {key: v for key, v in reading.items() if len(shape := shape_of(v) or ()) == 1 and shape[0] <= _SPREAD_UP_TO}
    return {f"{key}_{i}": entry for key, v in short.items() for i, entry in enumerate(as_array(v).tolist(), first)}


def by_peak(record: Record, name: str, vector: Tensor) -> dict[str, float]:
    """A column of the table for each of the target's peaks, named like the logged scalars."""
    keys = (peak_key(name, label) for label in peak_labels(record, len(vector)))
    return dict(zip(keys, as_array(vector).tolist(), strict=True))
