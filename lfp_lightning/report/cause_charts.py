"""The chart that bears out a cause: the first of a run's charts that holds a figure which the sentence quotes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lfp_lightning.diagnosis.curve import Curve
from lfp_lightning.finding import Finding
from lfp_lightning.history import as_array, column
from lfp_lightning.record import Record
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Chart, Level, Mark, Series
from lfp_lightning.report.views import bands, parts
from lfp_lightning.wording import MEASURES, number, percent

_SPLITS = {"train": ("Training", style.SERIES[0]), "val": ("Held out", style.SERIES[1])}
_NAMED_UP_TO = 16  # layers whose names fit under an axis
_REMEDIES = {
    "none": "Restarted",
    "standardise": "Standardised",
    "no_decay": "No decay",
    "no_dropout": "No dropout",
    "initialise": "Initialised anew",
    "shrink": "Smaller weights",
}


class _Measure(NamedTuple):
    key: str
    title: str
    axis: Axis
    said: Callable[[float], str]
    scale: float = 1.0


_MEASURES = (
    _Measure("reference_error", "The error against the reference", parts.percent_axis("Error"), percent, 100),
    _Measure("overlap", "The Dice overlap", Axis("Dice overlap", limits=(-0.03, 1.03)), MEASURES["overlap"]),
    _Measure("accuracy", "The accuracy", Axis("Accuracy (%)", limits=(-3, 103)), MEASURES["accuracy"], 100),
    _Measure("psnr", "The PSNR", Axis("PSNR (dB)"), MEASURES["psnr"]),
    _Measure("total_error", "The error", parts.percent_axis("Relative error"), percent, 100),
    _Measure("loss", "The loss", Axis("Loss"), number),
)


def with_chart(cause: Finding, records: Sequence[Record]) -> tuple[Finding, Chart | None]:
    """The cause with its marks, and its chart. A verdict that no chart bears out gets the run's course."""
    spectra = {r.context.get("probe_source", ""): r for r in reversed(records) if r.kind == "spectrum" and r.history}
    if not spectra:
        return cause, None
    main, key = spectra.get("train") or next(iter(spectra.values())), cause.key.rpartition("/")[2]
    courses = [chart for measure in _MEASURES if not (chart := _course(spectra, measure)).blank]
    own = _OWN_CHARTS.get(cause.diagnosis or "", lambda *_: ())(main, spectra.get("val"))
    for chart in (*_trials(main, cause), *own, *courses):
        if marks := [mark for mark in chart.marks if mark.is_in(cause.text)]:
            # Of several columns with the same figures, the sentence means the one that it names.
            marks = [mark for mark in marks if Mark(f"column {mark.x}", 0, 0).is_in(cause.text)] or marks
            return parts.shown(cause, key, *marks), replace(chart, key=key, marks=())
    if key != "diagnosis" or not courses or all(len(series.x) < 2 for series in courses[0].series):
        return cause, None
    caption = f"{courses[0].caption} This is how the run went; the sentence's own measurement is not a curve."
    return parts.shown(cause, key), replace(courses[0], key=key, caption=caption, marks=())


def _course(spectra: Mapping[str, Record], measure: _Measure) -> Chart:
    series: list[Series] = []
    marks = []
    for source, record in sorted(spectra.items()):
        found = column(record, itemgetter(measure.key))
        label, color = _SPLITS.get(source, ("All points read", style.NETWORK))
        curves = [(label, color, found.steps, found.values)]
        if measure.key == "total_error" and (both := column(record, lambda r: r["split_errors"])):
            curves = [(*look, both.steps, values) for look, values in zip(_SPLITS.values(), both.values.T, strict=True)]
        for label, color, steps, values in curves:
            series.append(Series(label, steps, measure.scale * values, color, "solid" if series else "wide"))
            marks += _landmarks(record, steps, values, measure)
    axis = measure.axis
    if measure.key == "loss" and all((one.y > 0).all() for one in series):
        axis = Axis("Loss (log scale)", log=True)
    across = StepAxis.over(np.concatenate([one.x for one in series]))
    caption = "On the same points at every reading."
    return Chart("", f"{measure.title} over training", caption, across, axis, series, marks=marks)


def _landmarks(record: Record, steps: np.ndarray, values: np.ndarray, measure: _Measure) -> list[Mark]:
    """The last value, the best as a diagnosis judges that, and the first: one for each figure."""
    if not (finite := np.isfinite(values) & ~np.isin(steps, record.context.get("extra_steps", ()))).any():
        return []
    steps, values = steps[finite], values[finite]
    own = Curve(steps, values)
    errors = column(record, lambda r: r["total_error"])
    by_error = errors and measure.key not in ("loss", "total_error")
    best = (
        np.flatnonzero(steps == (Curve(errors.steps, errors.values) if by_error else own).best_step),
        np.flatnonzero(values == own.best),
    )
    marks: dict[str, Mark] = {}
    for at in (-1, *np.concatenate(best), 0):
        marks.setdefault(label := measure.said(values[at]), Mark(label, steps[at], measure.scale * values[at]))
    return [*marks.values()]


def _examination(record: Record | None) -> Mapping[str, Any]:
    return record.context.get("examination", {}) if record else {}


def _trials(record: Record, cause: Finding) -> Iterator[Chart]:
    end = _examination(record).get("end", {})
    if cause.certainty != "proved" or not (trials := end.get("trials")):
        return
    losses = np.array([end["trial_loss"], *(trial["loss"] for trial in trials)])
    names = ["This run", *(_remedy(trial["remedy"], cause) for trial in trials)]
    marks = [Mark(number(loss, 2), at, loss) for at, loss in enumerate(losses) if math.isfinite(loss)]
    # A trial with nothing changed may end at the run's own figure.
    told = [mark for mark in marks if mark.is_in(cause.text) and (mark is marks[0] or mark.label != marks[0].label)]
    if not any(mark.x for mark in told) or (math.isfinite(losses[0]) and told[0].x):
        return
    is_log = bool((losses[np.isfinite(losses)] > 0).all())
    yield Chart(
        "",
        "The run beside trials of a change",
        "Each trial trained on the probe with at most one thing changed, and was then undone. Lower is better.",
        Axis(
            "What was tried",
            names=[n + ", diverged" * (not math.isfinite(v)) for n, v in zip(names, losses, strict=True)],
            limits=(-0.5, len(names) - 0.5),
        ),
        Axis("Loss (log scale)" if is_log else "Loss", log=is_log),
        [
            Series("Trials" if at else "This run", [at], [loss], style.SERIES[0] if at else style.NETWORK, "wide")
            for at, loss in enumerate(losses)
        ],
        marks=told,
    )


def _remedy(remedy: Mapping[str, Any], cause: Finding) -> str:
    if remedy["kind"] in ("none", "rate") and remedy.get("onward"):
        return "At the first rate"
    if remedy["kind"] == "none" and cause.diagnosis == "unshuffled":
        return "Shuffled"
    return _REMEDIES.get(remedy["kind"]) or f"{remedy['kind'].capitalize()} × {number(remedy.get('factor', 1), 2)}"


def _bands(record: Record, _: Record | None) -> Iterator[Chart]:
    for chart in (chart for chart in bands.charts(record) if chart.key == "band_errors"):
        ends = [(series.x[-1], series.y[-1]) for series in chart.series if series.compared]
        yield replace(chart, marks=[Mark(percent(y / 100), x, y) for x, y in ends])


def _terms(record: Record, _: Record | None) -> Iterator[Chart]:
    """The shares that the sentence gives are of yardsticks that are not drawn, so it is quoted by the terms' names."""
    for chart in (chart for chart in bands.charts(record) if chart.key == "terms"):
        yield replace(chart, marks=[Mark(f'"{one.label}"', one.x[-1], one.y[-1]) for one in chart.series])


def _rate(record: Record, _: Record | None) -> Iterator[Chart]:
    rates = column(record, lambda r: r["learning_rate"])
    marks = {f"{rate:.2g}": (step, rate) for step, rate in zip(rates.steps[::-1], rates.values[::-1], strict=True)}
    yield Chart(
        "",
        "The learning rate over training",
        "As the optimizer had it at each reading.",
        parts.step_axis(record),
        Axis("Learning rate (log scale)", log=True),
        [Series("Learning rate", rates.steps, rates.values, style.NETWORK)],
        marks=[Mark(label, *point) for label, point in marks.items()],
    )


def _columns(record: Record, held_out: Record | None) -> Iterator[Chart]:
    for part in ("inputs", "targets"):
        series, marks = [], []
        for (label, color), one in zip(_SPLITS.values(), (record, held_out), strict=True):
            if found := _examination(one).get("data", {}).get(part):
                mean, spread = as_array(found["mean"]), as_array(found["spread"])
                # Each column is a level piece, so that a single one has a band too.
                x, low, y, high = (
                    (np.arange(len(mean))[:, None] + [-0.4, 0, 0.4]).ravel(),
                    *((mean + side * spread).repeat(3) for side in (-1, 0, 1)),
                )
                series.append(Series(label, x, y, color, "thin", band=(low, high)))
                marks += [Mark(f"{number(m)} ± {number(spread[at], 2)}", at, m) for at, m in enumerate(mean)]
        caption = "As the network and the loss get them. The band is one standard deviation."
        x_axis, y_axis = Axis("Column", whole=True), Axis("Mean", from_zero=True)
        yield Chart("", f"The {part}, column by column", caption, x_axis, y_axis, series, marks=marks)


def _layers(record: Record, _: Record | None) -> Iterator[Chart]:
    layers = _examination(record).get("settings", {}).get("layers", [])
    names, sizes = [one["name"] for one in layers], np.array([one["gain"] * 3**0.5 for one in layers])
    yield Chart(
        "",
        "The size of each layer's first weights",
        "Relative to what torch gives a layer with that many inputs.",
        Axis("Layer", names=names) if len(names) <= _NAMED_UP_TO else Axis("Layer, from 0", whole=True),
        Axis("Size (times torch's own, log scale)", log=True),
        [Series("At step 0", np.arange(len(sizes)), sizes, style.NETWORK, "dots")],
        [Level("torch's own", 1.0, style.REFERENCE)],
        marks=[Mark(number(size, 2), at, size) for at, size in enumerate(sizes)],
    )


def _idle(record: Record, _: Record | None) -> Iterator[Chart]:
    units = _examination(record).get("end", {}).get("flow", {}).get("units", [])
    shares = np.array([one["idle"] for one in units])
    yield Chart(
        "",
        "Units that pass no gradient",
        "Those that no input turns on, or that lie in an activation's flat tail, after the last step.",
        Axis("Activation after", names=[one["layer"] for one in units]),
        Axis("Dead or saturated (%)", limits=(-3, 103)),
        [Series("Network", np.arange(len(units)), 100 * shares, style.NETWORK)],
        marks=[parts.percent_mark(at, shares[at]) for at, one in enumerate(units) if one["idle"] == shares.max()][:1],
    )


_OWN_CHARTS: dict[str, Callable[[Record, Record | None], Iterator[Chart] | tuple[()]]] = {
    "no_gradient": _idle,
    "too_smooth": _bands,
    "term_imbalance": _terms,
    "rate_vanished": _rate,
    "unscaled": _columns,
    "data_shift": _columns,
    "bad_initialisation": _layers,
}
