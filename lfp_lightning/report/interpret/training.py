"""Findings from the losses and accuracies that a model logs itself."""

import math
from collections.abc import Iterator

from lfp_lightning.report.interpret.finding import Finding
from lfp_lightning.report.interpret.wording import listed, number, percent
from lfp_lightning.report.run import Run

_OVERFITTING = 0.2  # training accuracy above held-out accuracy


def findings(run: Run) -> Iterator[Finding]:
    accuracies = {name: value for name, value in run.metrics.items() if "acc" in name.lower()}
    if accuracies:
        trained = [value for name, value in accuracies.items() if "train" in name]
        held_out = [value for name, value in accuracies.items() if "val" in name or "test" in name]
        advice = None
        if trained and held_out and (lead := trained[-1] - held_out[-1]) > _OVERFITTING:
            advice = f"Try more training data: accuracy is {100 * lead:.0f} points lower on held-out data than on it."
        text = listed([f"{name} is {percent(value)}" for name, value in accuracies.items()])
        yield Finding("accuracy", f"As last logged, {text}.", list(accuracies.values())[-1], advice=advice)
    losses = {name: value for name, value in run.metrics.items() if name not in accuracies}
    if losses:
        diverged = not all(map(math.isfinite, losses.values()))
        text = listed([f"{name} is {number(value)}" for name, value in losses.items()])
        advice = "Lower the learning rate: the loss is no longer finite." if diverged else None
        yield Finding("loss", f"As last logged, {text}.", list(losses.values())[-1], advice=advice)
