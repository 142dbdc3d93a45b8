"""What a report holds, whether it becomes a page or a folder of figures."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from lfp_lightning.core.errors import UsageError
from lfp_lightning.report import training, views
from lfp_lightning.report.chart import Chart
from lfp_lightning.report.finding import Finding
from lfp_lightning.report.run import Run


@dataclass(frozen=True)
class Section:
    """One diagnostic's part of a report, or with no ``name`` that of the model's own log."""

    name: str
    heading: str
    findings: list[Finding]
    charts: list[Chart]
    gloss: str = ""
    introduction: str = ""
    notes: Sequence[str] = ()
    picture: bytes | None = None


def contents(runs: Run | Iterable[Run]) -> list[tuple[Run, list[Section]]]:
    """Each run, under a distinct name, with its sections."""
    runs = [runs] if isinstance(runs, Run) else list(runs)
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise UsageError("A report needs one or more runs: load_run(path), or Run(name, [callback.record, ...]).")
    names = distinct(run.name for run in runs)
    return [(replace(run, name=name), list(_sections(run))) for run, name in zip(runs, names, strict=True)]


def _sections(run: Run) -> Iterator[Section]:
    if len({record.name for record in run.records}) < len(run.records):
        raise UsageError(f"Two diagnostics of {run.name} share a name. Give each its own with `name=`.")
    for record in sorted(run.records, key=lambda record: [*views.VIEWS, record.kind].index(record.kind)):
        view, notes = views.view_of(record), record.context.get("notes") or ()
        several = sum(views.view_of(other) is view for other in run.records) > 1
        heading = f"{view.question} ({record.name})" if view.question and several else view.question or record.name
        found, charts, introduction = views.findings([record]), views.charts(record), view.introduction(record)
        yield Section(record.name, heading, found, charts, view.gloss, introduction, notes, record.figure_png)
    if run.metrics or run.curves:
        yield Section("", "How well does it fit?", list(training.findings(run)), list(training.charts(run)))


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with a number after each repeat.

    >>> distinct(["a", "b", "a"])
    ['a', 'b', 'a-2']
    """
    result: list[str] = []
    for name in names:
        candidate, count = name, 1
        while candidate in result:
            count += 1
            candidate = f"{name}-{count}"
        result.append(candidate)
    return result
