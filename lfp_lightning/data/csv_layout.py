"""How a CSV file is laid out, judged from its first lines."""

import csv
import re
from dataclasses import dataclass
from statistics import mode

_DELIMITERS = "\t;|,"
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_GROUPED_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}(,\d{3})+")


@dataclass(frozen=True)
class Layout:
    """Where the data starts, and how its cells are written.

    Attributes:
        delimiter: What separates cells; a space stands for any run of them.
        decimal: The decimal mark.
        names: One per column, empty where the header gives none; None for a file without a header.
        width: The number of columns.
        skipped_lines: The lines above the data: titles, comments and the header.
    """

    delimiter: str
    decimal: str
    names: list[str] | None
    width: int
    skipped_lines: int


def find_layout(lines: list[str], *, delimiter: str | None, decimal: str | None, header: bool | None) -> Layout:
    """Infer whatever is None. Raises ValueError where the lines allow two readings."""
    delimiter = delimiter or _delimiter(lines)
    rows = [(number, cells) for number, cells in _rows(lines, delimiter) if any(cells)]
    if not any(_numbers(cells) for _, cells in rows):
        raise ValueError("it holds no rows of numbers. It needs one row per point, with its inputs and its target")
    names, skipped = _header(rows, header)
    if names and names[0].startswith("#") and names[0][1:2] in ("", " "):
        # numpy.savetxt writes its header as a comment.
        names = names[1:] if delimiter == " " else [names[0].removeprefix("# "), *names[1:]]
    body = [cells for number, cells in rows if number > skipped]
    width = max(len(names or ()), mode(len(cells) for cells in body) if body else 0)
    return Layout(delimiter, decimal or _decimal(body), names, width, skipped)


def _header(rows: list[tuple[int, list[str]]], header: bool | None) -> tuple[list[str] | None, int]:
    """The column names, if any, and the number of lines above the data."""
    numeric = [(number, cells) for number, cells in rows if _numbers(cells) and not _is_comment(cells)] or rows
    filled = mode(_filled(cells) for _, cells in reversed(numeric))
    numbers = mode(_numbers(cells) for _, cells in reversed(numeric))
    start, first = next((number, cells) for number, cells in numeric if _numbers(cells) >= numbers)
    above = [(number, cells) for number, cells in rows if number < start and _filled(cells) > 1]
    words = [(number, cells) for number, cells in above if not _numbers(cells)] if header is not False else []
    # A title is narrower than the table. Failing a row that spans it, the nearest one is held to name the columns.
    spanning = [(number, cells) for number, cells in words if _filled(cells) >= filled - 1 and not _is_comment(cells)]
    nearest = [(number, cells) for number, cells in words[-1:] if not _is_comment(cells) or _filled(cells) >= filled]
    if found := spanning or nearest:
        return found[0][1], found[0][0]
    if header:
        number, cells = above[-1] if above else (start, first)
        return cells, number
    if header is None and _counts_columns(first):
        raise ValueError(f"line {start} could be column names or data. Pass header=True or header=False")
    return None, numeric[0][0] - 1


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row's last line, counted from 1, and its cells."""
    text = (" ".join(line.split()) for line in lines) if delimiter == " " else lines
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]


def _delimiter(lines: list[str]) -> str:
    """The first candidate that splits most rows. The comma comes last, since it may be the decimal mark."""
    for delimiter in _DELIMITERS:
        rows = [cells for _, cells in _rows(lines, delimiter) if any(cells) and not _is_comment(cells)]
        if 2 * sum(len(cells) > 1 for cells in rows) > len(rows):
            return delimiter
    return " "


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's errors, such as #N/A and #REF!, are cells."""
    return cells[0].startswith("#") and not re.fullmatch(r"#[A-Z][A-Z/0]+[!?]?", cells[0])


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _counts_columns(cells: list[str]) -> bool:
    """Whether a row reads 0, 1, 2 ..., which is the header that pandas writes for unnamed columns."""
    counted = cells if cells[0] else cells[1:]
    return len(counted) > 1 and counted == [str(index) for index in range(len(counted))]


def _decimal(rows: list[list[str]]) -> str:
    """A comma where some number has one that cannot be a thousands separator, and none has a point."""
    numbers = [cell for cells in rows for cell in cells if _NUMBER.fullmatch(cell)]
    has_comma = any("," in number and not _GROUPED_THOUSANDS.fullmatch(number) for number in numbers)
    return "," if has_comma and not any("." in number for number in numbers) else "."
