"""A record's charts as matplotlib figures, and a report's as files."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lfp_lightning.core.files import replacing
from lfp_lightning.record import Record
from lfp_lightning.report.chart import Chart
from lfp_lightning.report.charts import charts
from lfp_lightning.report.contents import OWN_METRICS, Contents, distinct
from lfp_lightning.report.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figures(record: Record, *, keys: Collection[str] | None = None) -> dict[str, "Figure"]:
    """The record's figures by name; those that follow the report's slider show the last reading.

    A figure for which the record holds no data is left out. A plugin gets one per scalar and array, and its own
    under ``"figure"``.

    Args:
        keys: The names of the figures to draw; by default all.
    """
    from lfp_lightning.report.draw import draw, draw_png

    drawn = {chart.key: draw(chart) for chart in charts(record) if keys is None or chart.key in keys}
    if record.figure_png and (keys is None or "figure" in keys):
        drawn["figure"] = draw_png(record.figure_png)
    return drawn


def save_figures(runs: Run | Iterable[Run], directory: str | Path, *, format: str = "pdf") -> list[Path]:
    """Write each figure of the report to a file of its own, and return the paths.

    Args:
        format: Any that matplotlib writes, such as ``"pdf"``, ``"svg"`` or ``"png"``.
    """
    from matplotlib import rc_context

    from lfp_lightning.report.draw import draw, draw_png

    named = list(_named_pictures(Contents.of(runs)))
    stems = distinct(re.sub(r"[^\w.]+", "-", name.lower()).strip("-.")[:150] for name, _ in named)
    paths = [Path(directory) / f"{stem}.{format}" for stem in stems]
    Path(directory).mkdir(parents=True, exist_ok=True)
    # Journals refuse matplotlib's default Type 3 fonts.
    with rc_context({"pdf.fonttype": 42}):
        for path, (_, picture) in zip(paths, named, strict=True):
            figure = draw(picture) if isinstance(picture, Chart) else draw_png(picture)
            with replacing(path) as partial:
                figure.savefig(partial, dpi=300, format=format)
    return paths


def _named_pictures(contents: Contents) -> Iterator[tuple[str, Chart | bytes]]:
    for chart in contents.overlays:
        yield f"compared-{chart.key.removeprefix(OWN_METRICS)}", chart
    for run in contents.runs:
        prefix = run.name if len(contents.runs) > 1 else ""
        for section, section_charts in contents.sections[run.name].items():
            yield from (
                (f"{prefix}-{section.removeprefix(OWN_METRICS)}-{chart.key}", chart) for chart in section_charts
            )
        yield from (
            (f"{prefix}-{record.name}-figure", record.figure_png) for record in run.records if record.figure_png
        )
