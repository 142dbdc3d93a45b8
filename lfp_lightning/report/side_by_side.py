"""The table that compares runs: the settings in which they differ, and what came of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lfp_lightning.core.errors import UsageError
from lfp_lightning.finding import Score
from lfp_lightning.report import training
from lfp_lightning.report.contents import Report
from lfp_lightning.report.run import Run

_ABSENT = Score("", "–")


@dataclass(frozen=True)
class Row:
    """One score of every run. ``best`` holds the indices of those that no other beats, unless that is all of them."""

    label: str
    scores: list[Score]
    best: Sequence[int] = ()


def table(report: Report) -> dict[str, list[Row]]:
    """The rows under each heading."""
    runs = [run for run, _ in report]
    groups = {"Settings that differ": differing_settings(runs), **results(report)}
    return {heading: rows for heading, rows in groups.items() if rows}


def results(report: Report) -> dict[str, list[Row]]:
    """Each section's scores. A run that diverged is not ranked: its last good reading says nothing of its end."""
    ranked = [index for index, (run, _) in enumerate(report) if not training.diverged(run)]
    found: dict[str, dict[str, list[Score]]] = {}
    for index, (_, sections) in enumerate(report):
        for section in sorted(sections, key=lambda section: section.name != ""):
            for score in section.scores:
                found.setdefault(section.heading, {}).setdefault(score.label, [_ABSENT] * len(report))[index] = score
    return {
        heading: [Row(label, scores, _best(scores, ranked)) for label, scores in rows.items()]
        for heading, rows in found.items()
    }


def _best(scores: list[Score], ranked: list[int]) -> list[int]:
    costs = {index: cost for index in ranked if (cost := scores[index].cost) and not math.isnan(sum(cost))}
    if len(costs) < len(ranked):
        return []
    best = [index for index, (low, _) in costs.items() if not any(high < low for _, high in costs.values())]
    return best if len(best) < len(ranked) else []


def differing_settings(runs: Sequence[Run]) -> list[Row]:
    """Empty unless every run has a configuration."""
    import yaml

    if any(run.config is None for run in runs):
        return []
    try:
        # This loader leaves every value as it was typed.
        settings = [dict(_flat(yaml.load(run.config or "", yaml.BaseLoader))) for run in runs]
    except yaml.YAMLError as error:
        raise UsageError(f"A run's config.yaml is damaged. Mend or remove it. {error}") from error
    keys = sorted({key for run in settings for key in run} - {"run_dir"})
    rows = (Row(key, [Score(key, run[key]) if key in run else _ABSENT for run in settings]) for key in keys)
    return [row for row in rows if len(set(row.scores)) > 1]


def _flat(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Settings under the names that override them on the command line."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, path if key in ("init_args", "class_path", "dict_kwargs") else (*path, key))
    else:
        yield ".".join(path), str(value).replace("'", "")
