"""Plain statements about a run, each computed from its readings."""

import math
from collections.abc import Iterable
from dataclasses import replace

from lfp_lightning.record import Record
from lfp_lightning.report.interpret import lfp, lyapunov, plugin, spectrum
from lfp_lightning.report.interpret.finding import DIVERGED, Finding
from lfp_lightning.report.wording import plural

_BY_KIND = {"spectrum": spectrum.findings, "lfp": lfp.findings, "lyapunov": lyapunov.findings}


def findings(records: Iterable[Record]) -> list[Finding]:
    """What the readings support, in plain words. A statement that they do not support is left out.

    >>> history = [{"step": 0, "epoch": 0, "gap": 0.0}, {"step": 100, "epoch": 1, "gap": 0.002}]
    >>> (finding,) = findings([Record("lfp", "lfp", history)])
    >>> finding.key, finding.value
    ('lfp/max_gap', 0.002)
    """
    return [finding.under(record.name) for record in records for finding in _of(record)]


def summary(records: Iterable[Record]) -> dict[str, float | str]:
    """The findings' values by key, flat and finite, so that runs sort by them in wandb or in a table."""
    values = {key: value for finding in findings(records) for key, value in finding.values.items()}
    return {key: value for key, value in values.items() if isinstance(value, str) or math.isfinite(value)}


def _of(record: Record) -> list[Finding]:
    found = list(_BY_KIND.get(record.kind, plugin.findings)(record))
    if not record.failures:
        return found
    first = record.failures[0]
    text = (
        f"{plural(len(record.failures), 'reading')} of {record.name} failed, the first at step {first['step']:,} "
        f"({first['error']})."
    )
    advice = "Pass strict=True to a diagnostic that fails, to stop there and see the traceback."
    if first["error"].startswith(FloatingPointError.__name__):
        advice = DIVERGED
        found = [replace(finding, advice=None) for finding in found]  # All else is a symptom.
    return [Finding("failed_readings", text, len(record.failures), advice=advice), *found]
