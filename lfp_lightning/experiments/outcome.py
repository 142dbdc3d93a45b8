"""What an experiment hands back: checks against theory, supporting numbers, and figures."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from matplotlib.figure import Figure

Values = Mapping[str, object]  # JSON data, in which arrays count as lists


@dataclass(frozen=True)
class Check:
    """One measured value beside the value of the paper or of exact theory.

    Attributes:
        name: What is measured, in words.
        measured: The measured value.
        expected: The paper's or the theory's value, or None where they give no number.
        criterion: The rule that decides ``passed``, in words, such as ``"at most 0.002"``.
        passed: Whether the rule held. For a negative control, whether the wrong theory was rejected.
    """

    name: str
    measured: float
    expected: float | None
    criterion: str
    passed: bool


@dataclass
class Outcome:
    """The result of an experiment's ``run(quick, seed)``.

    Attributes:
        checks: The verdicts.
        figures: Figures by file stem.
        values: Further measurements and settings, as JSON data.
        notes: Remarks for the reader, such as where the paper's statement fails.
    """

    checks: list[Check]
    figures: dict[str, Figure]
    values: Values = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)
