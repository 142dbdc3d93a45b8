"""Charts and findings from the losses and accuracies that a model logs itself."""

import math
from collections.abc import Iterator

import numpy as np

from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Chart, Series
from lfp_lightning.report.finding import DIVERGED, Finding
from lfp_lightning.report.readings import wants_log_scale
from lfp_lightning.report.run import Run, split_of
from lfp_lightning.report.wording import listed, number, percent

_OVERFITTING = 0.2  # training accuracy above held-out accuracy


def charts(run: Run) -> Iterator[Chart]:
    for key, word, scale in (("loss", "loss", 1), ("accuracy", "acc", 100)):
        curves = [(name, *curve) for name, curve in run.curves.items() if word in name.lower()]
        splits = [split_of(name) for name, _, _ in curves]
        # A split keeps its colour from chart to chart, unless two curves would share it.
        colors = [style.SERIES[split] for split in splits] if len(set(splits)) == len(splits) else style.SERIES
        series = [
            Series(name, steps, scale * values, color, compared=name)
            for (name, steps, values), color in zip(curves, colors, strict=False)
        ]
        if not series:
            continue
        if key == "accuracy":
            y = Axis("Accuracy (%)", limits=(-3, 103))
        elif wants_log_scale(np.concatenate([values[values != 0] for _, _, values in curves])):
            y = Axis("Loss (log scale)", log=True)
        else:
            y = Axis("Loss")
        x = StepAxis.over(np.concatenate([steps for _, steps, _ in curves]))
        chart = Chart(key, key.capitalize(), "As the model logged it during the run.", x, y, series)
        if not chart.blank:
            yield chart


def findings(run: Run) -> Iterator[Finding]:
    accuracies = {name: value for name, value in run.metrics.items() if "acc" in name.lower()}
    if accuracies:
        trained = [value for name, value in accuracies.items() if split_of(name) == 0]
        held_out = [value for name, value in accuracies.items() if split_of(name) in (1, 2)]
        advice = None
        if trained and held_out and (lead := trained[-1] - held_out[-1]) > _OVERFITTING:
            advice = f"Try more training data: held-out accuracy is {100 * lead:.0f} points below training accuracy."
        text = listed([f"{name} {percent(value)}" for name, value in accuracies.items()])
        yield Finding("accuracy", f"Last logged: {text}.", list(accuracies.values())[-1], advice=advice)
    losses = {name: value for name, value in run.metrics.items() if name not in accuracies}
    if losses:
        diverged = not all(map(math.isfinite, losses.values()))
        text = listed([f"{name} {number(value)}" for name, value in losses.items()])
        advice = DIVERGED if diverged else None
        yield Finding("loss", f"Last logged: {text}.", list(losses.values())[-1], advice=advice)
