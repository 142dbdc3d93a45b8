"""Reading a user's CSV file, with errors that name the line and the column."""

import csv
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lfp_lightning.data.csv_layout import Layout, find_layout
from lfp_lightning.data.table_source import Table, require_fits

if TYPE_CHECKING:
    import pandas as pd

_SAMPLED_LINES = 1000
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_LEAVE_OUT = "List the numeric columns in features, to leave it out."
_CLASSIFY = "Pass task='classification' if it holds class labels, or name another column as target."
_MEND_ROW = "Mend the row; a comma inside a cell needs quotes around the cell."


def read_csv(
    path: Path,
    *,
    target: Sequence[str | int] | None,
    features: Sequence[str | int] | None,
    labels: bool,
    delimiter: str | None,
    decimal: str | None,
    header: bool | None,
    encoding: str,
    max_gb: float,
) -> Table:
    """The chosen columns: by default the last as the target and the rest as inputs. ``labels`` allows text targets."""
    try:
        with path.open(encoding=encoding, newline="") as file:
            lines = list(islice(file, _SAMPLED_LINES))
        try:
            layout = find_layout(lines, delimiter=delimiter, decimal=decimal, header=header)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path} cannot be read: {error}.") from error
        require_fits(path, layout.width * path.stat().st_size * len(lines) / sum(map(len, lines)), max_gb)
        frame = _read_frame(path, layout, encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}). Save it as CSV UTF-8, or pass its encoding, such as "
            "encoding='cp1252' or 'utf-16'."
        ) from error

    names = list(frame.columns)
    targets = _select(path, names, target or [-1])
    inputs = _select(path, names, features) if features else [name for name in names if name not in targets]
    if not inputs:
        raise ValueError(f"{path} has no column left for the inputs: it has only {names}. Check its delimiter.")
    if both := [name for name in targets if name in inputs]:
        raise ValueError(f"The column {both[0]!r} is both an input and the target. Leave it out of features.")
    x = np.column_stack([_numbers(path, frame[name], layout, _LEAVE_OUT) for name in inputs])
    columns = [_labels(path, frame[n]) if labels else _numbers(path, frame[n], layout, _CLASSIFY) for n in targets]
    return Table(x, np.column_stack(columns), inputs, targets)


def _read_frame(path: Path, layout: Layout, encoding: str) -> "pd.DataFrame":
    """The rows that hold anything, indexed by line number, under their column names."""
    import pandas as pd

    try:
        frame = pd.read_csv(
            path,
            sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
            decimal=layout.decimal,
            encoding=encoding,
            header=None,
            # One spare column shows a row with too many cells, which pandas would turn into an index or cut short.
            names=range(layout.width + 1),
            skiprows=layout.skipped_lines,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} has rows of different lengths ({str(error).strip()}). {_MEND_ROW}") from error
    if not isinstance(frame.index, pd.RangeIndex):
        raise ValueError(f"{path}, line {layout.skipped_lines + 1}, has too many cells. {_MEND_ROW}")
    frame.index += layout.skipped_lines + 1
    frame = frame.dropna(how="all")
    if frame.empty:
        raise ValueError(f"{path} has a header and no data.")
    if (line := frame.pop(layout.width).first_valid_index()) is not None:
        raise ValueError(f"{path}, line {line}, has more than {layout.width} cells. {_MEND_ROW}")
    return _named(path, frame, layout.names)


def _named(path: Path, frame: "pd.DataFrame", header: list[str] | None) -> "pd.DataFrame":
    names: dict[int, str] = {}
    for index, column in frame.items():
        name = header[index] if header and index < len(header) else ""
        # An unnamed first column under a header is the row index that pandas and R write.
        if not name and (column.isna().all() or (header and index == 0)):
            continue
        if header and not name:
            raise ValueError(f"{path} has no name for its column {index + 1}, counting from 1. {_MEND_ROW}")
        if name in names.values():
            raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
        names[index] = name or str(len(names))
    return frame[list(names)].rename(columns=names)


def _select(path: Path, names: list[str], wanted: Sequence[str | int]) -> list[str]:
    chosen = []
    for column in wanted:
        if str(column) in names:
            chosen.append(str(column))
        elif isinstance(column, int) and -len(names) <= column < len(names):
            chosen.append(names[column])
        else:
            raise ValueError(f"{path} has no column {column!r}. Its columns are {', '.join(map(repr, names))}.")
    return chosen


def _require_present(path: Path, column: "pd.Series") -> None:
    missing = column.isna()
    if column.dtype.kind not in "biuf":
        missing |= column.astype(str).str.strip().str.lower().isin(_MISSING)
    if missing.any():
        raise ValueError(
            f"{path}, line {missing.idxmax()}: the column {column.name!r} has no value ({missing.sum()} of its "
            f"{len(column)} rows have none). Fill in or delete those rows."
        )


def _numbers(path: Path, column: "pd.Series", layout: Layout, remedy_for_text: str) -> np.ndarray:
    import pandas as pd

    _require_present(path, column)
    values = column
    if column.dtype.kind not in "biuf":
        text = column.astype(str).str.strip().str.lower().replace({"true": "1", "false": "0"})
        marks = {"−": "-", **({",": ".", ".": "?"} if layout.decimal == "," else {})}
        values = pd.to_numeric(text.str.translate(str.maketrans(marks)), errors="coerce")
    wrong = ~np.isfinite(values.astype(float))
    if wrong.any():
        cell = str(column[wrong.idxmax()])
        remedy = remedy_for_text if wrong.all() else "Mend or delete that row."
        if "," in cell and not any(map(str.isalpha, cell)):
            remedy = "Save the numbers without thousands separators, and pass decimal=',' if the comma is their point."
        raise ValueError(
            f"{path}, line {wrong.idxmax()}: the column {column.name!r} holds {cell!r}, which is no finite number. "
            + remedy
        )
    return values.to_numpy(float)


def _labels(path: Path, column: "pd.Series") -> np.ndarray:
    _require_present(path, column)
    return column.to_numpy(float) if column.dtype.kind in "iuf" else column.astype(str).str.strip().to_numpy(str)
