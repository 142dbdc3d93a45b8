"""Which of several runs is better, and in what."""

from collections.abc import Iterator, Sequence

import numpy as np

from lfp_lightning.history import as_array
from lfp_lightning.report import side_by_side, training
from lfp_lightning.report.contents import Report
from lfp_lightning.report.run import Run
from lfp_lightning.report.side_by_side import Row
from lfp_lightning.wording import listed

_LIKE_LENGTH = 1.1  # the ratio of steps up to which two runs count as equally long


def verdict(report: Report) -> list[str]:
    """The verdict, then what each run is best in, then what makes the comparison unfair."""
    runs = [run for run, _ in report]
    ranked = [index for index, run in enumerate(runs) if not training.diverged(run)]
    rows = [row for group in side_by_side.results(report).values() for row in group]
    rows = [row for row in rows if all(row.scores[index].cost for index in ranked)]
    led: dict[tuple[int, ...], list[str]] = {}
    for row in sorted(rows, key=lambda row: not any(score.held_out for score in row.scores)):
        if row.best:
            led.setdefault(tuple(row.best), []).append(_lead(row, ranked))
    leads = [f"{_names(runs, best)} lead{'s' * (len(best) == 1)} in {listed(items)}." for best, items in led.items()]
    return [_headline(runs, ranked, rows), *leads, *_caveats(runs, ranked)]


def _headline(runs: list[Run], ranked: list[int], rows: list[Row]) -> str:
    if len(ranked) < 2:
        return f"{runs[ranked[0]].name} is the only run that did not diverge." if ranked else "Every run diverged."
    if not rows:
        return "The runs share no figure that ranks them."
    held_out = [row for row in rows if row.scores[ranked[0]].held_out]
    deciding, data = (held_out, " on held-out data") if held_out else (rows, ", with no held-out figure to go by")
    unbeaten = [index for index in ranked if all(index in row.best for row in deciding if row.best)]
    if len(unbeaten) == len(ranked):
        return f"The runs are level{data}."
    if len(unbeaten) == 1:
        return f"{runs[unbeaten[0]].name} is the {'better' if len(ranked) == 2 else 'best'} run{data}."
    if unbeaten:
        return f"{_names(runs, unbeaten)} are level, and ahead of the rest{data}."
    return f"No run is best in everything{data}."


def _lead(row: Row, ranked: list[int]) -> str:
    second = min((row.scores[other] for other in ranked if other not in row.best), key=lambda score: score.cost or ())
    label = row.label if row.label[1:2].isupper() else row.label[:1].lower() + row.label[1:]
    return f"{label} ({row.scores[row.best[0]].text}, against {second.text})"


def _caveats(runs: list[Run], ranked: list[int]) -> Iterator[str]:
    if len(ranked) > 1 and (diverged := [index for index in range(len(runs)) if index not in ranked]):
        yield f"Not ranked, having diverged: {_names(runs, diverged)}."
    runs = [runs[index] for index in ranked]
    yield from (f"{run.name} is unfinished, and is judged as far as it got." for run in runs if run.unfinished)
    steps = [_last_step(run) for run in runs]
    if steps and max(steps) > _LIKE_LENGTH * min(steps):
        lengths = listed([f"{run.name} {count:,}" for run, count in zip(runs, steps, strict=True)])
        yield f"The runs differ in their number of steps: {lengths}."
    settings = [row.label for row in side_by_side.differing_settings(runs)]
    if _targets_differ(runs) or any("loss" in setting for setting in settings):
        yield "The runs differ in their data or their loss, so their figures may not measure the same thing."


def _last_step(run: Run) -> int:
    steps = [record.history[-1]["step"] for record in run.records if record.history]
    return int(max(steps or [steps.max(initial=0) for steps, _ in run.curves.values()], default=0))


def _targets_differ(runs: list[Run]) -> bool:
    first: dict[str, np.ndarray] = {}
    for record in (record for run in runs for record in run.records if "fit_target" in record.context):
        target = as_array(record.context["fit_target"])
        other = first.setdefault(record.name, target)
        if target.shape != other.shape or not np.allclose(target, other, atol=1e-6, equal_nan=True):
            return True
    return False


def _names(runs: list[Run], indices: Sequence[int]) -> str:
    *others, last = (runs[index].name for index in indices)
    return f"{', '.join(others)} and {last}" if others else last
