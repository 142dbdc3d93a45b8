"""One statement about a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

DIVERGED = "Lower the learning rate, or clip the gradients: the network's values reached NaN or infinity."


@dataclass(frozen=True)
class Finding:
    """A statement that the readings support.

    Attributes:
        key: A stable name that starts with the diagnostic's, such as ``"lfp/max_gap"``.
        text: The statement, with its numbers.
        value: What ``key`` names.
        advice: What to try next, if anything.
        details: The statement's further numbers, by key.
    """

    key: str
    text: str
    value: float | str
    advice: str | None = field(default=None, kw_only=True)
    details: Mapping[str, float | str] = field(default_factory=dict, kw_only=True)

    @property
    def values(self) -> dict[str, float | str]:
        """The value and the details together."""
        return {self.key: self.value, **self.details}

    def under(self, name: str) -> "Finding":
        """The same finding with ``name/`` before each key."""
        details = {f"{name}/{key}": value for key, value in self.details.items()}
        return replace(self, key=f"{name}/{self.key}", details=details)
