"""What a reader of a user's file hands to TableData, and the limit on its size."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

# The parsed values, their float64 table and its shuffled copy are alive together.
_BYTES_PER_VALUE = 24


@dataclass
class Table:
    """Finite float64 inputs ``(n, ...)`` and targets ``(n, outputs)``; class labels may be text.

    Attributes:
        test_rows: How many of the last rows the file itself sets apart for testing.
    """

    x: np.ndarray
    y: np.ndarray
    feature_names: list[str]
    target_names: list[str]
    test_rows: int = 0


def require_fits(path: Path, values: float, max_gb: float) -> None:
    """Refuse a file, before reading it, whose values need more than ``max_gb`` of memory."""
    needed = values * _BYTES_PER_VALUE / 1e9
    if needed > max_gb:
        raise ValueError(
            f"{path} holds about {values:,.0f} values, which need {needed:.3g} GB of memory to read, and the limit is "
            f"{max_gb:g} GB. Use a sample of its rows, or raise max_gb."
        )
