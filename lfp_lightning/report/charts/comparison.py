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
    shared: dict[tuple[str, str, str], list[tuple[Chart, Series]]] = {}
    for (run, sections), (stroke, color) in zip(runs.items(), cycle(product(_STROKES, style.SERIES))):
        for section, chart, series in _compared(sections):
            restyled = Series(run, series.x, series.y, color, stroke)
            shared.setdefault((section, chart.key, series.label), []).append((chart, restyled))
    for (section, key, label), found in shared.items():
        if len(found) > 1:
            # A linear axis can show any run's values, and a logarithmic one cannot.
            chart = min((chart for chart, _ in found), key=lambda chart: chart.y.log)
            curves = [series for _, series in found]
            yield replace(
                chart,
                key=f"{section}-{key}-{label}",
                title=chart.title if label in chart.title else f"{chart.title}: {label}",
                caption=f"From {section}.",
                x=StepAxis.over(np.concatenate([series.x for series in curves])),
                series=curves,
                levels=[level for level in chart.levels if all(level in other.levels for other, _ in found)],
            )


def _compared(sections: Mapping[str, Sequence[Chart]]) -> Iterator[tuple[str, Chart, Series]]:
    for section, section_charts in sections.items():
        for chart in section_charts:
            yield from ((section, chart, series) for series in chart.series if series.compared and chart.shows(series))
