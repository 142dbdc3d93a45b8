"""What a view says of a run: a statement, and a figure to compare runs by."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

Diagnosis = Literal[
    "healthy", "still_learning", "not_learning", "unstable", "too_smooth", "too_rough", "overfitting", "term_imbalance"
]
DIVERGED = "Lower the learning rate, or clip the gradients: the network's values reached NaN or infinity."


@dataclass(frozen=True)
class Finding:
    """A statement that the readings support.

    Attributes:
        key: A stable name that starts with the diagnostic's, such as ``"lfp/max_gap"``.
        text: The statement, with its numbers. A view leaves it empty for a value that is worth a summary's column, but
            says too little to be read out.
        value: What ``key`` names.
        advice: What to try next, if anything.
        details: The statement's further numbers, by key.
        diagnosis: The run's state or fault. At most one finding of a run has one.
    """

    key: str
    text: str
    value: float | str
    advice: str | None = field(default=None, kw_only=True)
    details: Mapping[str, float | str] = field(default_factory=dict, kw_only=True)
    diagnosis: Diagnosis | None = field(default=None, kw_only=True)

    @property
    def values(self) -> dict[str, float | str]:
        """The value and the details together."""
        return {self.key: self.value, **self.details}

    def under(self, name: str) -> "Finding":
        """The same finding with ``name/`` before each key."""
        details = {f"{name}/{key}": value for key, value in self.details.items()}
        return replace(self, key=f"{name}/{self.key}", details=details)


@dataclass(frozen=True)
class Score:
    """One row of the table that compares runs.

    Attributes:
        label: What it is, in words that name the data.
        text: Its value as a reader should see it.
        cost: The interval in which the value lies, signed so that lower is better; None where neither way is. A run
            beats another only if their intervals do not meet.
        held_out: Whether it was taken on held-out data, which decides the verdict.
    """

    label: str
    text: str
    cost: tuple[float, float] | None = None
    held_out: bool = False


def about(value: float) -> tuple[float, float]:
    """The cost of an error or a loss: two that lie within 5% of each other count as a tie."""
    return value - 0.025 * abs(value), value + 0.025 * abs(value)
