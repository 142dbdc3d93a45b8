"""Findings from the losses and accuracies that a model logs itself."""

import math
from collections.abc import Iterator

from lfp_lightning.report.interpret.finding import DIVERGED, Finding
from lfp_lightning.report.run import Run, split_of
from lfp_lightning.report.wording import listed, number, percent

_OVERFITTING = 0.2  # training accuracy above held-out accuracy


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
