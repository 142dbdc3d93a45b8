"""Findings of a plugin: where each of its scalars started and ended."""

from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Record
from lfp_lightning.report.interpret.finding import Finding
from lfp_lightning.report.readings import column, shapes
from lfp_lightning.report.wording import number


def findings(record: Record) -> Iterator[Finding]:
    for key in (key for key, shape in shapes(record).items() if shape == ()):
        steps, values = column(record, key)
        steps, values = steps[~np.isnan(values)], values[~np.isnan(values)]
        if len(steps):
            if (values == values[0]).all():
                course = f"is {number(values[0])} at every reading"
            else:
                course = (
                    f"went from {number(values[0])} at step {steps[0]:,} to {number(values[-1])} at step {steps[-1]:,}"
                )
            text = f"{record.name}/{key} {course}."
            yield Finding(f"final_{key}", text, float(values[-1]))
