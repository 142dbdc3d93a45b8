"""Charts that overlay the same curve from several runs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np

from lfp_lightning.report import style
from lfp_lightning.report.axis import StepAxis
from lfp_lightning.report.chart import Chart, Series, Stroke
from lfp_lightning.report.contents import Report

# Each lets the earlier ones show through, so that equal runs all stay visible.
_STROKES: tuple[Stroke, ...] = ("wide", "dashed", "thin", "dotted", "solid")


def overlays(runs: Report) -> Iterator[Chart]:
    """One chart per curve that two or more runs have."""
    shared: dict[tuple[str, str], list[tuple[Chart, Series]]] = {}
    for (run, sections), stroke, color in zip(runs, cycle(_STROKES), cycle(style.SERIES)):
        for name, chart in ((section.name, chart) for section in sections for chart in section.charts):
            for series in chart.series:
                if series.compared and chart.shows(series):
                    curve = Series(run.name, series.x, series.y, color, stroke)
                    shared.setdefault((name, series.compared), []).append((chart, curve))
    for (section, title), found in shared.items():
        curves = [series for _, series in found]
        if len(curves) == 1 or all(len(series.x) == 1 for series in curves):
            continue
        negative = any((series.y < 0).any() for series in curves)
        chart = (min if negative else max)((chart for chart, _ in found), key=lambda chart: chart.y.log)
        yield replace(
            chart,
            key=f"{section}-{title}",
            title=title,
            caption=f"From {section}, one curve per run." if section else "As each model logged it.",
            x=StepAxis.over(np.concatenate([series.x for series in curves])),
            series=curves,
            levels=[level for level in chart.levels if all(level in other.levels for other, _ in found)],
        )
