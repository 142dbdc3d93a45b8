"""The charts of a run's own losses and accuracies."""

from collections.abc import Iterator

import numpy as np

from lfp_lightning.report import style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Chart, Series
from lfp_lightning.report.readings import wants_log_scale
from lfp_lightning.report.run import Run, split_of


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
