"""Charts, findings and scores from the losses and accuracies that a model logs itself."""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from lfp_lightning.finding import DIVERGED, Finding, Score, about
from lfp_lightning.history import wants_log_scale
from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Chart, Mark, Series
from lfp_lightning.report.run import Run, names_accuracy, split_of
from lfp_lightning.report.views.parts import Quantity, score_mark, shown
from lfp_lightning.wording import MEASURES, capitalised, listed, number

_ACCURACY = MEASURES["accuracy"]
_TIED_ACCURACY = 0.01


def _percent_per_unit(run: Run, name: str) -> int:
    """100 for an accuracy that is logged as a fraction, and 1 for one that is logged in percent."""
    values = run.curves[name][1] if name in run.curves else np.array(run.metrics[name])
    return 1 if (values > 1).any() else 100


def _accuracies(run: Run) -> dict[str, float]:
    """The last of each, as a fraction."""
    return {name: v * _percent_per_unit(run, name) / 100 for name, v in run.metrics.items() if names_accuracy(name)}


def _losses(run: Run) -> dict[str, float]:
    return {name: value for name, value in run.metrics.items() if not names_accuracy(name)}


def _in_words(name: str) -> str:
    """The usual names spelled out. Any other is the user's own, and stays."""
    if not re.fullmatch(r"(train|val|test)[/_](loss|acc|accuracy)", name):
        return name
    return f"{('training', 'validation', 'test')[split_of(name)]} {'accuracy' if names_accuracy(name) else 'loss'}"


def _label(name: str) -> str:
    return name if _in_words(name) == name else capitalised(_in_words(name))


def charts(run: Run) -> Iterator[Chart]:
    for key in ("loss", "accuracy"):
        accuracy = key == "accuracy"
        curves = [(name, *curve) for name, curve in run.curves.items() if names_accuracy(name) == accuracy]
        splits = [split_of(name) for name, _, _ in curves]
        # A split keeps its colour from chart to chart, unless two curves would share it.
        colors = [style.SERIES[split] for split in splits] if len(set(splits)) == len(splits) else style.SERIES
        series = []
        for (name, steps, values), color in zip(curves, colors, strict=False):
            label = _label(name)
            scale = _percent_per_unit(run, name) if accuracy else 1
            series.append(Series(label, steps, scale * values, color, compared=label))
        if not series:
            continue
        if accuracy:
            y = Axis("Accuracy (%)", limits=(-3, 103))
        elif wants_log_scale(np.concatenate([values[values != 0] for _, _, values in curves])):
            y = Axis("Loss (log scale)", log=True)
        else:
            y = Axis("Loss")
        read = [reading["step"] for record in run.records for reading in record.history[-1:]]
        x = StepAxis.over(np.concatenate([read, *(steps for _, steps, _ in curves)]))
        chart = Chart(key, key.capitalize(), "As the model logged it during the run.", x, y, series)
        if not chart.blank:
            yield chart


def findings(run: Run) -> Iterator[Finding]:
    if losses := _losses(run):
        text = listed([f"{_in_words(name)} {number(value)}" for name, value in losses.items()])
        advice = DIVERGED if diverged(run) else None
        finding = Finding("loss", f"Last logged: {text}.", [*losses.values()][-1], advice=advice)
        yield shown(
            finding, "loss", *(Mark(number(losses[name]), step, losses[name]) for name, step in _ends(run, losses))
        )
    if accuracies := _accuracies(run):
        text = listed([f"{_in_words(name)} {_ACCURACY(value)}" for name, value in accuracies.items()])
        finding = Finding("accuracy", f"Last logged: {text}.", [*accuracies.values()][-1])
        marks = (score_mark(_ACCURACY, step, accuracies[name]) for name, step in _ends(run, accuracies))
        yield shown(finding, "accuracy", *marks)


def _ends(run: Run, names: Iterable[str]) -> list[tuple[str, int]]:
    """The last step of each of these that has a curve."""
    return [(name, run.curves[name][0][-1]) for name in names if name in run.curves]


def scores(run: Run) -> Iterator[Score]:
    for name, value in (_losses(run) | _accuracies(run)).items():
        label, held_out = _label(name), split_of(name) in (1, 2)
        if names_accuracy(name):
            cost = -value - _TIED_ACCURACY / 2, -value + _TIED_ACCURACY / 2
            yield Quantity(label, _ACCURACY(value), cost, held_out, value=value)
        else:
            yield Quantity(label, number(value), about(value), held_out, value=value)


def diverged(run: Run) -> bool:
    """Whether the run, a loss or a reading met NaN or infinity."""
    return run.diverged or first_overflow(run) is not None or not all(map(math.isfinite, _losses(run).values()))


def first_overflow(run: Run) -> int | None:
    """The step of the first reading that met NaN or infinity, among the diagnostics that never recovered."""
    return min((step for record in run.records for step in record.divergences()), default=None)
