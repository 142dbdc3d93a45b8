"""The report as one HTML file that works offline."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lfp_lightning import __version__
from lfp_lightning.core.files import write_text
from lfp_lightning.record import Record
from lfp_lightning.report import interactive, side_by_side
from lfp_lightning.report.axis import StepAxis
from lfp_lightning.report.chart import Chart
from lfp_lightning.report.contents import OWN_METRICS, Contents
from lfp_lightning.report.interpret import findings, training
from lfp_lightning.report.interpret.finding import Finding
from lfp_lightning.report.run import Run

_FRAME_BYTES = 2_500_000  # for all that moves; Plotly itself takes under 5 MB
_MOST_STOPS = 150
_QUESTIONS = {
    "spectrum": "What has it learned?",
    "lfp": "Does it follow the linear theory?",
    "lyapunov": "Is it ordered or chaotic?",
}
_GLOSSES = {
    "spectrum": "Low frequencies make a function's broad shape, and high ones its detail.",
    "lfp": "The linear frequency principle (LFP) predicts training from the initial weights.",
    "lyapunov": "A small change to the input either fades or grows with depth.",
}


@dataclass(frozen=True)
class _Section:
    """One diagnostic's part of the page."""

    heading: str
    findings: list[Finding]
    charts: list[Chart]
    kind: str = ""
    owner: str = ""  # the diagnostic's name, where the run has several of its kind
    notes: list[str] = field(default_factory=list)
    reason: str | None = None
    gloss: str = ""
    picture: str | None = None


def write_report(runs: Run | Iterable[Run], path: str | Path) -> Path:
    """Write the report of one run, or a comparison of several, to the HTML file ``path``, and return that path.

    >>> record = Record("mine", history=[{"step": 0, "epoch": 0, "norm": 1.0}, {"step": 9, "epoch": 1, "norm": 2.0}])
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     page = write_report(Run("first try", [record]), f"{folder}/report.html").read_text(encoding="utf-8")
    >>> "mine/norm went from 1 at step 0 to 2 at step 9." in page
    True
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    contents = Contents.of(runs)
    stops = _stops(contents)
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["specification"] = lambda chart: interactive.specification(chart, stops)
    page = environment.get_template("page.html").render(
        runs=[(run, _sections(run, contents)) for run in contents.runs],
        overlays=contents.overlays,
        tables=_tables(contents.runs),
        stops=stops,
        stop_labels=_stop_labels(contents.runs, stops),
        plotly=get_plotlyjs(),
        version=__version__,
    )
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page)
    return path


def _tables(runs: list[Run]) -> dict[str, side_by_side.Rows]:
    if len(runs) == 1:
        return {}
    return {"Settings that differ": side_by_side.differing_settings(runs), "Results": side_by_side.results(runs)}


def _stops(contents: Contents) -> list[int]:
    """The steps of the slider: every reading, or as many as fit the page's budget."""
    moving = [chart for chart in contents.charts() if chart.frame_steps]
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


def _sections(run: Run, contents: Contents) -> list[_Section]:
    charts = contents.sections[run.name]
    ordered = sorted(run.records, key=lambda record: [*_QUESTIONS, record.kind].index(record.kind))
    sections = [_section(record, run, charts[record.name]) for record in ordered]
    if run.metrics or charts[OWN_METRICS]:
        sections.append(_Section("How well does it fit?", list(training.findings(run)), charts[OWN_METRICS]))
    return sections


def _section(record: Record, run: Run, charts: list[Chart]) -> _Section:
    built_in = record.kind in _QUESTIONS
    owner = record.name if built_in and sum(other.kind == record.kind for other in run.records) > 1 else ""
    return _Section(
        _QUESTIONS.get(record.kind, record.name) + (f" ({owner})" if owner else ""),
        findings([record]),
        charts,
        kind=record.kind if built_in else "",
        owner=owner,
        notes=list(record.context.get("notes") or ()),
        reason=_method(record),
        gloss=_GLOSSES.get(record.kind, ""),
        picture=base64.b64encode(record.figure_png).decode() if record.figure_png else None,
    )


def _method(record: Record) -> str | None:
    if record.kind != "lfp" or "reason" not in record.context:
        return None
    chosen = "the formula" if record.context.get("method") == "lfp" else "a twin"
    return f"This run has {chosen}. {record.context['reason']}"
