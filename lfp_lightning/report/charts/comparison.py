"""Charts that overlay the same curve from several runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, product

import numpy as np

from lfp_lightning.report import style
from lfp_lightning.report.axis import StepAxis
from lfp_lightning.report.chart import Chart, Series, Stroke

_STROKES: tuple[Stroke, ...] = ("solid", "dashed", "dotted")


def charts(runs: Mapping[str, Mapping[str, Sequence[Chart]]]) -> Iterator[Chart]:
    """One chart per curve that two or more runs have. ``runs[run][section]`` holds a section's charts."""
    shared: dict[tuple[str, str], list[tuple[Chart, Series]]] = {}
    for (run, sections), (stroke, color) in zip(runs.items(), cycle(product(_STROKES, style.SERIES))):
        for section, title, chart, series in _compared(sections):
            shared.setdefault((section, title), []).append((chart, Series(run, series.x, series.y, color, stroke)))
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
            caption=f"From {section}, one curve per run.",
            x=StepAxis.over(np.concatenate([series.x for series in curves])),
            series=curves,
            levels=[level for level in chart.levels if all(level in other.levels for other, _ in found)],
        )


def _compared(sections: Mapping[str, Sequence[Chart]]) -> Iterator[tuple[str, str, Chart, Series]]:
    for section, section_charts in sections.items():
        for chart in section_charts:
            yield from ((section, s.compared, chart, s) for s in chart.series if s.compared and chart.shows(s))
