"""A record's charts as matplotlib figures, and a report's as files."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lfp_lightning.core.files import replacing
from lfp_lightning.record import Record
from lfp_lightning.report import scenes
from lfp_lightning.report.chart import Chart
from lfp_lightning.report.contents import contents, distinct
from lfp_lightning.report.overlays import overlays
from lfp_lightning.report.run import Run
from lfp_lightning.report.views import charts

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figures(record: Record, *, keys: Collection[str] | None = None) -> dict[str, "Figure"]:
    """The record's figures by name; those that follow the report's slider show the last reading.

    A figure for which the record holds no data is left out. A plugin gets one per scalar and array, and its own
    under ``"figure"``.

    Args:
        record: A callback's ``record``.
        keys: The names of the figures to draw; by default all.
    """
    from lfp_lightning.report.draw import draw, draw_png

    wanted = [*scenes.charts([record]), *charts(record)]
    drawn = {chart.key: draw(chart) for chart in wanted if keys is None or chart.key in keys}
    if record.figure_png and (keys is None or "figure" in keys):
        drawn["figure"] = draw_png(record.figure_png)
    return drawn


def save_figures(runs: Run | Iterable[Run], directory: str | Path, *, format: str = "pdf") -> list[Path]:
    """Write each figure of the report to a file of its own, and return the paths.

    Args:
        runs: One run, or several to compare.
        directory: Where the files go. It is created if need be.
        format: Any that matplotlib writes, such as ``"pdf"``, ``"svg"`` or ``"png"``.
    """
    from matplotlib import rc_context

    from lfp_lightning.report.draw import draw, draw_png

    named = list(_named_pictures(runs))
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


def _named_pictures(runs: Run | Iterable[Run]) -> Iterator[tuple[str, Chart | bytes]]:
    report = contents(runs)
    yield from ((f"compared-{chart.key}", chart) for chart in overlays(report))
    for run, sections in report:
        for section in sections:
            prefix = f"{run.name}-{section.name}" if len(report) > 1 else section.name
            yield from ((f"{prefix}-{chart.key}", chart) for chart in section.charts)
            yield from [(f"{prefix}-figure", section.picture)] if section.picture else []
