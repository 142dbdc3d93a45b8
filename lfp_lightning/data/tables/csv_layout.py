"""How a CSV file is laid out, judged from its first lines."""

import csv
from dataclasses import dataclass
from itertools import zip_longest
from statistics import mode

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.tables.csv_header import Row, find_header
from lfp_lightning.data.tables.dates import dates_in_digits
from lfp_lightning.data.tables.numbers import TWO_WAYS, decimal_mark

_DELIMITERS = "\t;|,"


@dataclass(frozen=True)
class Layout:
    """Where the data starts, and how its cells are written.

    Attributes:
        delimiter: What separates cells; a space stands for any run of them.
        decimal: The decimal mark, or None if the first lines do not show it.
        names: One per column, empty where the header gives none; None for a file without a header.
        width: The number of columns.
        skipped_lines: The lines above the data: titles, comments and the header.
        unsure: The columns that must be seen as text, because they only may be plain numbers.
    """

    delimiter: str
    decimal: str | None
    names: list[str] | None
    width: int
    skipped_lines: int
    unsure: list[int]


def find_layout(lines: list[str], *, delimiter: str | None, decimal: str | None, header: bool | None) -> Layout:
    """The layout of a file, inferring whatever is None. Raises UsageError where the lines allow two readings."""
    delimiter = delimiter or _delimiter(lines)
    rows = _rows(lines, delimiter)
    if not any(row.values for row in rows):
        raise UsageError("it holds no rows of numbers. It needs one row per point, with its inputs and its target")
    names, skipped = find_header(rows, header)
    if names and names[0].startswith("#") and names[0][1:2] in ("", " "):
        # numpy.savetxt writes its header as a comment.
        names = names[1:] if delimiter == " " else [names[0].removeprefix("# "), *names[1:]]
    body = [row.cells for row in rows if row.line > skipped]
    width = max(len(names or ()), mode(map(len, body)) if body else 0)
    columns = [{cell for cell in column if cell} for column in zip_longest(*body)][:width]
    unsure = [index for index, cells in enumerate(columns) if _is_unsure(cells)]
    sure = (cell for index, cells in enumerate(columns) if index not in unsure for cell in cells)
    return Layout(delimiter, decimal or decimal_mark(sure), names, width, skipped, unsure)


def _is_unsure(cells: set[str]) -> bool:
    return dates_in_digits(cells) or (any(map(TWO_WAYS.fullmatch, cells)) and decimal_mark(cells) is None)


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    """The rows that hold anything."""
    text = [" ".join(line.split()) for line in lines] if delimiter == " " else lines
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    rows = (
        Row(reader.line_num, [cell.strip() for cell in cells], f"{delimiter} " in text[reader.line_num - 1])
        for cells in reader
    )
    return [row for row in rows if row.filled]


def _delimiter(lines: list[str]) -> str:
    """The first candidate that splits most rows. The comma comes last, since it may be the decimal mark."""
    for delimiter in _DELIMITERS:
        rows = [row for row in _rows(lines, delimiter) if not row.is_comment]
        if 2 * sum(len(row.cells) > 1 for row in rows) > len(rows):
            return delimiter
    return " "
