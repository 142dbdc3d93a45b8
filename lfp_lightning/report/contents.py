"""What a report holds, whether it becomes a page or a folder of figures."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lfp_lightning.report.chart import Chart
from lfp_lightning.report.charts import charts, comparison, training
from lfp_lightning.report.run import Run

OWN_METRICS = "the model's log"  # the section beside those of the diagnostics


@dataclass(frozen=True)
class Contents:
    """
    Attributes:
        runs: The runs, under distinct names.
        sections: The charts of each run, by the run's name and then by diagnostic.
        overlays: The charts that compare the runs.
    """

    runs: list[Run]
    sections: dict[str, dict[str, list[Chart]]]
    overlays: list[Chart]

    @classmethod
    def of(cls, runs: Run | Iterable[Run]) -> "Contents":
        named = _distinct([runs] if isinstance(runs, Run) else list(runs))
        sections = {
            run.name: {record.name: charts(record) for record in run.records}
            | {OWN_METRICS: list(training.charts(run))}
            for run in named
        }
        return cls(named, sections, list(comparison.charts(sections)))

    def charts(self) -> list[Chart]:
        return self.overlays + [
            chart for run in self.sections.values() for section in run.values() for chart in section
        ]


def _distinct(runs: list[Run]) -> list[Run]:
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise ValueError("A report needs one or more runs: load_run(path), or Run(name, [callback.record, ...]).")
    for run in runs:
        if len({record.name for record in run.records}) < len(run.records):
            raise ValueError(f"Two diagnostics of {run.name} share a name. Give each its own with `name=`.")
    names = distinct(run.name for run in runs)
    return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]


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
