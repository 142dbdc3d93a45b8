"""What a cell looks like, and the error for one that cannot be read."""

import re

MISSING = ("", "na", "n/a", "#n/a", "nan", "nat", "null")
NUMBER = re.compile(r"[-+−]?(\d[\d.,'’ \xa0\u202f]*|[.,]\d+)([eE][-+]?\d+)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"\d+[-/:]\d.*|\d+\. ?\d+\. ?\d.*|\d{{8}}T.*|\d{{4}}[- ]?[qmw]\d.*|q[1-4][- ]?\d{{4}}"
    rf"|([a-z]{{3,9}},? )?(\d+\w*[-/ .]+)?{_MONTH}[-/ .,']+\d.*|\d{{4}}[-/ ]{_MONTH}",
    re.IGNORECASE,
)


class CellError(ValueError):
    """A cell that cannot be read, or that reads two ways. Its text completes "the column holds CELL, …"."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a date or a time."""
    return bool(NUMBER.fullmatch(cell) or DATE.fullmatch(cell))
