"""Which of a CSV file's first lines names the columns, and where its data starts."""

import re
from collections import Counter
from itertools import pairwise
from statistics import mode
from typing import NamedTuple

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.tables.cells import MISSING, is_value


class Row(NamedTuple):
    """A row of the file.

    Attributes:
        line: Its last line, counted from 1.
        spaced: Whether a space follows its delimiters, as it follows the commas of a sentence.
    """

    line: int
    cells: list[str]
    spaced: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def values(self) -> int:
        return sum(map(is_value, self.cells))

    @property
    def is_comment(self) -> bool:
        """Whether the row starts with a # that does not belong to a spreadsheet's error, such as #N/A or #REF!."""
        return self.cells[0].startswith("#") and not re.fullmatch(r"#[A-Z][A-Z/0]+[!?]?", self.cells[0])


def find_header(rows: list[Row], header: bool | None) -> tuple[list[str] | None, int]:
    """The column names, if any, and the number of lines above the data.

    Raises:
        UsageError: Where the rows allow two readings.
    """
    data = [row for row in rows if row.values and not row.is_comment] or rows
    filled, values = mode(row.filled for row in reversed(data)), mode(row.values for row in reversed(data))
    first = next((row for row in data if row.values >= values and row.filled >= filled), data[0])
    body = [row for row in data if row.line > first.line]
    above = [row for row in rows if row.line < first.line and row.filled >= min(2, filled - 1, len(row.cells) - 1)]
    above = [row for row in above if row.filled > 1 or not row.cells[0]]
    spanning = [row for row in above if _spans(row, filled)]
    if header is False:
        return None, next((row for row in spanning if row.values and not _has_a_name(row, first)), first).line - 1

    candidates = [row for row in spanning if not row.is_comment and (not row.values or _has_a_name(row, first))]
    candidates = [row for row in candidates if not row.spaced or first.spaced] or candidates
    if words := [row for row in candidates if not row.values]:
        comments = [row.line for row in rows if row.is_comment and row.line < first.line]
        return _choose_among(words).cells, max(words[-1].line, *comments, 0)
    if candidates:
        row = candidates[-1]
        if header is None and not all(cell.isdecimal() for cell in row.cells if is_value(cell)):
            raise _doubt(row)
        return row.cells, row.line
    # A title is narrower than the table. Failing a row that spans it, the nearest one is held to name the columns.
    for row in [row for row in above if not row.values][-1:]:
        if (not row.is_comment or row.filled >= filled) and not _is_title(row, first):
            return row.cells, row.line
    top = next(row for row in data if row is first or (row.filled > 1 and not _is_title(row, first)) or row in spanning)
    if header or (top is first and _names_by_number(first, body)) or _is_index_header(top):
        return top.cells, top.line
    return None, top.line - 1


def _spans(row: Row, filled: int) -> bool:
    """Whether a row has a cell for each column, bar the unnamed index of pandas and R."""
    return row.filled + (not row.cells[0]) >= filled and row.filled <= filled


def _has_a_name(row: Row, first: Row) -> bool:
    """Whether a word stands over a column of values."""
    return any(
        is_value(below) and not is_value(cell) and cell.lower() not in (*MISSING, "inf") and cell[0].isalpha()
        for cell, below in zip(row.cells, first.cells, strict=False)
    )


def _is_title(row: Row, first: Row) -> bool:
    return row.spaced and not first.spaced


def _is_index_header(row: Row) -> bool:
    """The ``,0,1`` that pandas writes above its index and unnamed columns."""
    return row.cells == ["", *map(str, range(len(row.cells) - 1))]


def _choose_among(words: list[Row]) -> Row:
    """The header among several rows of words: a title is set apart from it, and its units are in brackets."""
    if len(words) > 1 and all(re.fullmatch(r"[\[(].*[\])]|-?", cell) for cell in words[-1].cells):
        words = words[:-1]
    if len(words) > 1 and words[-2].line == words[-1].line - 1 and words[-2].cells != words[-1].cells:
        raise UsageError(
            f"lines {words[-2].line} and {words[-1].line} could both be the column names. Delete the one that holds "
            "a title or units, or start it with #"
        )
    return words[-1]


def _names_by_number(first: Row, body: list[Row]) -> bool:
    """Whether a first row that is laid out like the data, such as ``0,1,2,label``, is the header all the same."""
    numbers = [cell for cell in first.cells if is_value(cell)]
    counted = len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]
    words = [index for index, cell in enumerate(first.cells) if cell and not is_value(cell)]
    columns = {index: Counter(row.cells[index] for row in body if index < len(row.cells)) for index in words}
    if any(first.cells[index] in column for index, column in columns.items()):
        return False
    # Labels repeat, and their column's name does not.
    odd_word = any(column and 2 * len(column) <= column.total() for column in columns.values())
    whole = all(cell.isdecimal() for cell in numbers)
    rising = whole and len(numbers) > 2 and all(int(a) < int(b) for a, b in pairwise(numbers))
    over_fractions = bool(body) and all(not cell.isdecimal() for row in body for cell in row.cells)
    if counted and odd_word:
        return True
    if counted or (odd_word and whole) or (rising and over_fractions):
        raise _doubt(first)
    return False


def _doubt(row: Row) -> UsageError:
    return UsageError(f"line {row.line} could be column names or data. Pass header=True or header=False")
