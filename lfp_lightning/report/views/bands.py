"""The bands of FrequencySpectrum: how fine a detail is resolved, in the user's own units."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, groupby, product
from operator import itemgetter

import numpy as np

from lfp_lightning.finding import Finding, Score
from lfp_lightning.history import Column, as_array, column, peak_key
from lfp_lightning.measure.spectra.units import Unit
from lfp_lightning.record import Record, SpectrumReading
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis
from lfp_lightning.report.chart import Chart, Level, Mark, Series, Stroke
from lfp_lightning.report.views import parts
from lfp_lightning.wording import MEASURES, Measure, capitalised, listed, number, on_probe, percent

Spectra = Record[SpectrumReading]
_NOTICEABLE = 0.01  # a band's residual over the whole target; a smaller one is not worth a mention
_TRACE = 0.1  # percent
_STROKES: tuple[Stroke, ...] = ("solid", "dashed", "thin")
_LAGGING = 2.0  # an output's error over the best output's


def unit_of(record: Spectra, term: int = 0) -> Unit | None:
    """None for readings that have no bands."""
    terms = record.context.get("terms")
    return Unit(**terms[term]["unit"]) if terms and "unread" not in record.context else None


def _edges(record: Spectra, term: int = 0) -> list[float]:
    return as_array(record.context["terms"][term]["band_edges"]).tolist()


def axes_taken(record: Spectra) -> str:
    """A sentence for the introduction, where frequencies do not lie along the inputs."""
    if not (axes := record.context.get("axes")):
        return ""
    named = f"axis {axes[0]}" if len(axes) == 1 else f"axes {', '.join(map(str, axes[:-1]))} and {axes[-1]}"
    return f" Here the waves run along the target's own {named}, where axis 0 counts the samples; axes= chooses others."


def in_units(record: Spectra) -> Spectra:
    """The record as charts should name it, with its peaks and its grid of frequencies in the user's units."""
    unit, frequencies = unit_of(record), column(record, lambda r: r["frequencies"]).at()
    if unit is None or record.context.get("basis") != "fft" or (unit.kind == "radians" and not unit.seconds):
        return record
    context = record.context.copy()
    if frequencies.ndim == 1:
        context["labels"] = [unit.name(frequency).removeprefix("a ") for frequency in frequencies]
    if unit.kind != "radians":
        domain = unit.domain if unit.kind == "cycles" else f"{unit.length:,.0f} steps"
        context["grid"] = context["grid"] * unit.length / (2 * math.pi)
        context["axis_label"] = f"frequency (cycles per {domain})"
    return replace(record, context=context)


def charts(record: Spectra) -> Iterator[Chart]:
    if (unit := unit_of(record)) is None:
        return
    threshold, steps = record.context.get("threshold", 0.1), parts.step_axis(record)
    width = "one degree" if unit.kind == "degree" else "about an octave of frequency"
    against = "the residual at the start" if record.context["terms"][0]["constant_target"] else "the target"
    curves, empty = _band_curves(record, unit)
    # A trace in an empty band must not squeeze the target's own into a corner.
    axis, least = parts.percent_axis("Relative error"), min([_TRACE, *(y for one in curves for y in one.y if y > 0)])
    yield Chart(
        "band_errors",
        "Error in each band",
        f"Each band is {width}, and its error is relative to what {against} holds there. "
        "It counts as learned below the dashed line."
        + f" Where {against} is empty, what the network puts there is relative to the whole."
        * len(empty),
        steps,
        replace(axis, lowest=max(axis.lowest, least)),
        [*curves, *empty],
        [Level(f"Learned ({100 * threshold:g}%)", 100 * threshold, style.REFERENCE)],
    )
    yield from _parts_of_the_error(record)
    if psnr := column(record, lambda r: r["psnr"]):
        series = Series("PSNR", psnr.steps, psnr.values, style.NETWORK, compared=f"PSNR{on_probe(record)}")
        caption = "The peak signal-to-noise ratio. Every 6 dB halves the error."
        yield Chart("picture_quality", "Quality of the picture", caption, steps, Axis("PSNR (dB)"), [series])
    if score := _classifiers_score(record):
        _, measure, found = score
        label = capitalised(measure.name)
        series = Series(
            label, found.steps, measure.scale * found.values, style.NETWORK, compared=f"{label}{on_probe(record)}"
        )
        axis = Axis(label + f" ({measure.unit})" * bool(measure.unit))
        yield Chart("score", f"The {measure.name}", "On the same points at every reading.", steps, axis, [series])
    terms, sizes = record.context["terms"], column(record, lambda r: r["term_sizes"])
    if len(terms) > 1 and sizes:
        yield Chart(
            "terms",
            "Size of each term of the loss",
            "Each term on its own points, before any weight. One that stays level while the others fall is neglected.",
            steps,
            Axis("Root mean square residual (log scale)", log=True),
            [
                Series(term["name"], sizes.steps, size, color, compared=f"Size of {term['name']}")
                for term, size, color in zip(terms, sizes.values.T, style.SERIES, strict=False)
            ],
        )


def _classifiers_score(record: Spectra) -> tuple[str, Measure, Column] | None:
    """Its key, wording and course. A segmentation's accuracy is mostly that on its background, so there the overlap."""
    scores = ((key, MEASURES[key], column(record, itemgetter(key))) for key in ("overlap", "accuracy"))
    return next((score for score in scores if score[2]), None)


def _parts_of_the_error(record: Spectra) -> Iterator[Chart]:
    """Only where a finding points to them."""
    keys, steps, y = (
        {one.key for one in findings(record)},
        parts.step_axis(record),
        parts.percent_axis("Relative error"),
    )
    if "final_trend_error" in keys:
        total, trend = column(record, lambda r: r["total_error"]), column(record, lambda r: r["trend_error"])
        series = [
            Series("Whole error", total.steps, 100 * total.values, style.NETWORK, "wide"),
            Series("Offset and tilt", trend.steps, 100 * trend.values, style.SERIES[0]),
        ]
        yield Chart(
            "offset_and_tilt", "The error's offset and tilt", "Both are relative to the target.", steps, y, series
        )
    if "worst_output_error" in keys:
        found = column(record, lambda r: r["output_error"])
        order = np.argsort(-found.at())[: np.isfinite(found.at()).sum()]
        series = [
            Series(f"Output {output + 1}", found.steps, 100 * found.values[:, output], color)
            for output, color in zip(order[parts.evenly(len(order), len(style.SERIES))], style.SERIES, strict=False)
        ]
        yield Chart("output_errors", "Error of each output", "Each is on its own scale.", steps, y, series)


def _band_curves(record: Spectra, unit: Unit) -> tuple[list[Series], list[Series]]:
    """A curve for each band that the target has, and one for all the others together, if there are any."""
    errors, sizes = column(record, lambda r: r["band_error"]), column(record, lambda r: r["band_size"])
    edges, present = _edges(record), np.isfinite(errors.values).any(axis=0) if errors else np.array([], dtype=bool)
    labels, looks = unit.labels(edges), cycle(product(_STROKES, style.SERIES))
    curves = []
    for band, (stroke, color) in zip(np.flatnonzero(present), looks, strict=False):
        label, compared = capitalised(labels[band]), f"Error at {labels[band]}{on_probe(record)}"
        curves.append(Series(label, errors.steps, 100 * errors.values[:, band], color, stroke, compared=compared))
    if present.all() or not sizes:
        return curves, []
    gaps = [[*bands] for has, bands in groupby(range(len(present)), present.__getitem__) if not has]
    label = f"Empty in the target: {listed([unit.span(edges[gap[0]], edges[gap[-1] + 1]) for gap in gaps])}"
    stray = 100 * np.linalg.norm(sizes.values[:, ~present], axis=1)
    return curves, [Series(label, sizes.steps, stray, style.REFERENCE, "dotted")]


def findings(record: Spectra) -> Iterator[Finding]:
    last = next((reading for reading in reversed(record.history) if "total_error" in reading), None)
    if last is None or (unit := unit_of(record)) is None:
        return
    if score := _classifiers_score(record):
        key, measure, found = score
        step, value = int(found.steps[-1]), float(found.values[-1])
        finding = Finding(f"final_{key}", f"At step {step:,} it has {measure.said(value)}{on_probe(record)}.", value)
        yield parts.shown(finding, "score", parts.score_mark(measure, step, value))
    yield from _resolved(record, last, unit)
    total, threshold = last["total_error"], record.context.get("threshold", 0.1)
    if last["step"] and last["trend_error"] > max(total / 2**0.5, threshold / 2):
        text = (
            f"Most of the error of {percent(total)}{on_probe(record)} is an offset or a tilt, which belongs to no band"
        )
        # The tilt is a median, so the rest may cancel some of it, and a part larger than the whole would only puzzle.
        text += f": {percent(last['trend_error'])} of the target's size." if last["trend_error"] < total else "."
        marks = [parts.percent_mark(last["step"], error) for error in {total, min(total, last["trend_error"])}]
        yield parts.shown(Finding("final_trend_error", text, last["trend_error"]), "offset_and_tilt", *marks)
    outputs = as_array(last.get("output_error", []))
    if np.isfinite(outputs).any() and np.nanmax(outputs) > max(_LAGGING * np.nanmin(outputs), threshold):
        worst = int(np.nanargmax(outputs))
        text = (
            f"Output {worst + 1} of {len(outputs)} lags{on_probe(record)}: on its own scale its error is "
            f"{percent(outputs[worst])}, against {percent(np.nanmin(outputs))} for the best."
        )
        marks = [parts.percent_mark(last["step"], error) for error in (outputs[worst], np.nanmin(outputs))]
        yield parts.shown(Finding("worst_output_error", text, float(outputs[worst])), "output_errors", *marks)
    if len(terms := record.context["terms"]) > 1:
        sizes = column(record, lambda r: r["term_sizes"]).values
        items = [
            f'"{term["name"]}" {number(now, 2)}, from {number(start, 2)}'
            for term, start, now in zip(terms, sizes[0], sizes[-1], strict=True)
        ]
        finding = Finding("terms", f"The size of each term's residual{on_probe(record)}: {listed(items)}.", len(terms))
        yield parts.shown(finding, "terms", *(Mark(number(size, 2), last["step"], size) for size in sizes[-1]))


def _resolved(record: Spectra, last: SpectrumReading, unit: Unit) -> Iterator[Finding]:
    errors, sizes = as_array(last["band_error"]), as_array(last["band_size"])
    threshold, reach = record.context.get("threshold", 0.1), last["resolved_frequency"]
    details = {"final_total_error": last["total_error"]} | ({"final_psnr": last["psnr"]} if "psnr" in last else {})
    text, marks = "", []
    if np.isfinite(errors).any():
        constant, labels = record.context["terms"][0]["constant_target"], unit.labels(_edges(record))
        subject = "the residual has fallen" if constant else "the target is resolved"
        goal = f"to {percent(threshold)} of its first size" if constant else f"to within {percent(threshold)}"
        missing = np.flatnonzero((errors > threshold) & (sizes > _NOTICEABLE))
        extent = "in every band" if not (errors > threshold).any() else unit.up_to(reach)
        claim = f"{subject} {goal} {extent}" if reach else f"not even the slowest band has come {goal}"
        psnr = f", with {MEASURES['psnr'].said(last['psnr'])}" if "psnr" in last else ""
        text = f"At step {last['step']:,}{on_probe(record)}, {claim}{psnr}."
        if missing.size:
            text += f" Errors that remain: {listed([f'{percent(errors[b])} at {labels[b]}' for b in missing])}."
        marks = [parts.percent_mark(last["step"], errors[band]) for band in missing]
    yield parts.shown(Finding("final_resolved_frequency", text, reach, details=details), "band_errors", *marks)


def scores(record: Spectra) -> Iterator[Score]:
    last = next((reading for reading in reversed(record.history) if "total_error" in reading), None)
    if last is None or (unit := unit_of(record)) is None:
        return
    data, held_out = on_probe(record), record.context.get("probe_source") in ("val", "train+val")
    if "psnr" in last:
        psnr = last["psnr"]
        yield parts.Quantity(f"PSNR{data}", MEASURES["psnr"](psnr), (-psnr - 0.2, -psnr + 0.2), held_out, value=psnr)
    elif math.isfinite(last["total_error"]) and not record.context["terms"][0]["constant_target"]:
        yield parts.error_score(f"Total error{data}", last["total_error"], held_out)
    if np.isfinite(as_array(last["band_error"])).any():
        reach = last["resolved_frequency"]
        yield Score(f"Resolved{data}", unit.up_to(reach) if reach else "no band", (-reach, -reach))


def columns(record: Spectra, reading: SpectrumReading) -> dict[str, float]:
    """A column of the table for each band and term, named like the logged scalars, and for each output and split."""
    if (unit := unit_of(record)) is None or "band_error" not in reading:
        return {}
    keys = (f"band_error_{key}" for key in unit.keys(_edges(record)))
    found = dict(zip(keys, as_array(reading["band_error"]).tolist(), strict=True))
    if len(terms := record.context["terms"]) > 1:
        sizes = zip(terms, as_array(reading.get("term_sizes", [])).tolist(), strict=False)
        found |= {peak_key("size", term["name"]): size for term, size in sizes}
    found |= zip(("training_error", "held_out_error"), as_array(reading.get("split_errors", [])).tolist(), strict=False)
    outputs = as_array(reading.get("output_error", []))
    return found | (parts.numbered({"output_error": outputs.tolist()}, first=1) if len(outputs) > 1 else {})
