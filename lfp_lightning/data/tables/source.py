"""What a reader of a user's file hands to TableData, and the limit on its size."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.tables.time_axis import TimeAxis

# The parsed values, their float64 table and its shuffled copy are alive together.
_BYTES_PER_VALUE = 24


class Spelling(NamedTuple):
    """What the user has said about how a file is written. Whatever is None is found from the file."""

    delimiter: str | None
    decimal: str | None
    header: bool | None
    encoding: str


@dataclass
class Table:
    """Finite float64 inputs ``(n, ...)`` and targets ``(n, outputs)``; class labels may be text.

    Attributes:
        test_rows: How many of the last rows the file itself sets apart for testing.
        time_axes: How each input that held dates or times is counted, by its name.
    """

    x: np.ndarray
    y: np.ndarray
    feature_names: list[str]
    target_names: list[str]
    test_rows: int = 0
    time_axes: dict[str, TimeAxis] = field(default_factory=dict)


def require_fits(path: Path, values: float, max_gb: float) -> None:
    """Refuse a file whose values need more than ``max_gb`` of memory."""
    needed = values * _BYTES_PER_VALUE / 1e9
    if needed > max_gb:
        raise UsageError(
            f"{path} holds at least {values:,.0f} values, which need {needed:.3g} GB of memory to read, and the limit "
            f"is {max_gb:g} GB. Use a sample of its rows, or raise max_gb."
        )
