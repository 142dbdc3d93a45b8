"""The finding that holds a diagnosis, and the phrases that its advice shares."""

import math

from lfp_lightning.diagnosis.evidence import Evidence
from lfp_lightning.finding import Diagnosis, Finding

NEEDS_HELD_OUT = (
    'Give the run validation data, and read it: with diagnostics(), FrequencySpectrum(split="val", name="held_out") or '
    "lfp fit --held_out true."
)


def verdict(diagnosis: Diagnosis | None, text: str, advice: str | None = None, **change: float) -> Finding:
    """``change`` repeats the advice as a number, such as ``scale_factor=4``, for a script to follow."""
    details = {f"advised_{key}": value for key, value in change.items()}
    return Finding("diagnosis", text, diagnosis or "undecided", advice=advice, details=details, diagnosis=diagnosis)


def rounded(value: float) -> int:
    """To two digits, which is more than any estimate here deserves.

    >>> rounded(3149.0), rounded(7.6)
    (3100, 8)
    """
    return int(round(value, min(0, 1 - math.floor(math.log10(max(value, 1))))))


def sweep(evidence: Evidence) -> str:
    """How to search around the advice, where there is a held-out error to search on."""
    if evidence.held_out is None:
        return ""
    return f" To search around that, run a wandb sweep that minimises {evidence.held_out.record.name}/total_error."
