"""What a report holds, whether it becomes a page or a folder of figures."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from lfp_lightning.core.errors import UsageError
from lfp_lightning.finding import Finding, Score
from lfp_lightning.report import expected, scenes, training, views
from lfp_lightning.report.chart import Chart
from lfp_lightning.report.run import Run
from lfp_lightning.wording import probe_in_words


@dataclass(frozen=True)
class Section:
    """One diagnostic's part of a report, or with no ``name`` the run's scenes or the model's own log."""

    name: str
    heading: str
    findings: list[Finding]
    charts: list[Chart]
    _: KW_ONLY
    scores: Sequence[Score] = ()
    data: str = ""  # what it was read on
    gloss: str = ""
    introduction: str = ""
    notes: Sequence[str] = ()
    picture: bytes | None = None


Report = list[tuple[Run, list[Section]]]


def contents(runs: Run | Iterable[Run]) -> Report:
    """Each run, under a distinct name, with its sections."""
    runs = [runs] if isinstance(runs, Run) else list(runs)
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise UsageError("A report needs one or more runs: load_run(path), or Run(name, [callback.record, ...]).")
    names = distinct(run.name for run in runs)
    return [(replace(run, name=name), list(_sections(run))) for run, name in zip(runs, names, strict=True)]


def _sections(run: Run) -> Iterator[Section]:
    if len({record.name for record in run.records}) < len(run.records):
        raise UsageError(f"Two diagnostics of {run.name} share a name. Give each its own with `name=`.")
    yield Section("", "", [], list(scenes.charts(run.records)))
    for record in run.records:
        if "expected" in record.context and record.history:
            found, charts = [expected.finding(record)], [expected.chart(record)]
            yield Section(f"{record.name}-expected", "Did the forecast come true?", found, charts)
    everything = views.findings(run.records)
    for record in sorted(run.records, key=lambda record: [*views.VIEWS, record.kind].index(record.kind)):
        view = views.view_of(record)
        several = sum(views.view_of(other) is view for other in run.records) > 1
        yield Section(
            record.name,
            f"{view.question} ({record.name})" if view.question and several else view.question or record.name,
            [finding for finding in everything if _owner(finding, run) == record.name],
            # A scene shows all that the plain fit does.
            [chart for chart in views.charts(record) if chart.key != "fit" or not record.context.get("scenes")],
            scores=list(view.scores(record)),
            data=probe_in_words(record),
            gloss=view.gloss,
            introduction=view.introduction(record),
            notes=record.context.get("notes") or (),
            picture=record.figure_png,
        )
    if run.metrics or run.curves:
        found, charts = list(training.findings(run)), list(training.charts(run))
        yield Section("", "How well does it fit?", found, charts, scores=list(training.scores(run)))


def _owner(finding: Finding, run: Run) -> str:
    """The longest name that starts its key, since a name may hold a slash itself."""
    return max((record.name for record in run.records if finding.key.startswith(f"{record.name}/")), key=len)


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
