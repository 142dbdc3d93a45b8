"""The report as one HTML file that works offline."""

import base64
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from lfp_lightning import __version__
from lfp_lightning.core.files import write_text
from lfp_lightning.report import interactive, side_by_side, style
from lfp_lightning.report.axis import StepAxis
from lfp_lightning.report.chart import Chart
from lfp_lightning.report.contents import contents
from lfp_lightning.report.opening import opening, warnings
from lfp_lightning.report.overlays import overlays
from lfp_lightning.report.run import Run
from lfp_lightning.report.verdict import verdict

_FRAME_BYTES = 2_500_000  # for all that moves; Plotly itself takes under 5 MB
_MOST_STOPS = 150


def write_report(runs: Run | Iterable[Run], path: str | Path) -> Path:
    """Write the report of one run, or a comparison of several, to the HTML file ``path``, and return that path.

    >>> from lfp_lightning.record import Record
    >>> record = Record("mine", history=[{"step": 0, "epoch": 0, "norm": 1.0}, {"step": 9, "epoch": 1, "norm": 2.0}])
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     page = write_report(Run("first try", [record]), f"{folder}/report.html").read_text(encoding="utf-8")
    >>> "mine/norm went from 1 at step 0 to 2 at step 9." in page
    True
    """
    from plotly.offline import get_plotlyjs

    report = contents(runs)
    runs = [run for run, _ in report]
    stops = _stops([c for _, sections in report for section in sections for c in section.charts if c.frame_steps])
    page = _template().render(
        runs=report,
        overlays=list(overlays(report)),
        table=side_by_side.table(report) if len(runs) > 1 else {},
        verdict=verdict(report) if len(runs) > 1 else [],
        opening=opening,
        warnings=warnings,
        on_dark=style.ON_DARK,
        stops=stops,
        stop_labels=_stop_labels(runs, stops),
        plotly=get_plotlyjs(),
        version=__version__,
    )
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page)
    return path


@cache
def _template() -> Template:
    """The page, compiled once, since that is half of a small report's time."""
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda png: base64.b64encode(png).decode()
    environment.filters["specification"] = interactive.specification
    return environment.get_template("page.html")


def _stops(moving: list[Chart]) -> list[int]:
    """The steps of the slider: every reading, or as many as fit the page's budget."""
    if not moving:
        return []
    steps = np.unique(np.concatenate([chart.frame_steps for chart in moving]))
    affordable = _FRAME_BYTES // sum(map(interactive.frame_bytes, moving))
    return steps[StepAxis.over(steps).spread(steps, int(np.clip(affordable, 2, _MOST_STOPS)))].tolist()


def _stop_labels(runs: list[Run], stops: list[int]) -> list[str]:
    """With the epoch, where there is only one run to count it by."""
    readings = (reading for record in runs[0].records for reading in record.history) if len(runs) == 1 else ()
    epochs = {reading["step"]: reading.get("epoch") for reading in readings}
    return [f"step {step:,}" + ("" if epochs.get(step) is None else f", epoch {epochs[step]:,}") for step in stops]
