"""From a file's named columns to its inputs and targets."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.tables.cells import DATE, MISSING, CellError
from lfp_lightning.data.tables.dates import read_times
from lfp_lightning.data.tables.numbers import choose_mark, decimal_mark, to_numbers
from lfp_lightning.data.tables.source import Table
from lfp_lightning.data.tables.time_axis import MIDNIGHT, count_times

# What pandas calls a column that had no name, such as the row index of a file that it once wrote itself.
_UNNAMED = re.compile(r"Unnamed: (\d+)(\.\d+)*")
_LEAVE_OUT = "List the other columns in features, to leave it out."
_AS_DATES = "If it holds dates, pass their form, such as date_format='%d/%m/%Y'."
_CLASSIFY = "Pass task='classification' if it holds class labels, or name another column as target."


@dataclass
class Sheet:
    """A file's columns, with the rows indexed by their line.

    Attributes:
        decimal: The decimal mark that the user gave.
        usual_decimal: The one that the file's first lines show.
        point_is_usual: Whether 1.000 is 1 in files of this kind, where nothing else shows.
        place: What the index counts, for messages.
    """

    path: Path
    frame: pd.DataFrame
    decimal: str | None = None
    usual_decimal: str | None = None
    point_is_usual: bool = True
    place: str = "line"

    def __post_init__(self) -> None:
        if self.frame.columns.has_duplicates:
            name = self.frame.columns[self.frame.columns.duplicated()][0]
            raise UsageError(f"{self.path} has two columns named {name!r}. Rename one.")
        if "" in self.frame:  # the row index that pandas and R write, which only a time series needs
            dated = self.looks_dated("") and "date" not in self.frame
            self.frame = self.frame.rename(columns={"": "date"}) if dated else self.frame.drop(columns="")

    def table(
        self,
        *,
        target: Sequence[str | int] | None,
        features: Sequence[str | int] | None,
        labels: bool,
        date_format: str | None,
    ) -> Table:
        """The chosen columns: by default the last as the target and the rest as inputs. ``labels`` allows text."""
        usual = [name for name in self.frame if not self._is_leftover(name)]
        undated = next(([name] for name in reversed(usual) if labels or not self.looks_dated(name)), None)
        targets = self._select(target or undated or [-1])
        inputs = self._select(features) if features else [name for name in usual if name not in targets]
        if not inputs:
            names = list(self.frame)
            remedy = "Check its delimiter." if len(names) == 1 else "Name a row index in features to use it."
            raise UsageError(f"{self.path} has no column left for the inputs: it has only {names}. {remedy}")
        if both := [name for name in targets if name in inputs]:
            raise UsageError(f"The column {both[0]!r} is both an input and the target. Leave it out of features.")

        times = {name: found for name in inputs if (found := self._times(name, date_format))}
        remedy = f"{_LEAVE_OUT} {_AS_DATES}" if len(inputs) > 1 else f"It is the only input. {_AS_DATES}"
        x = {name: None if name in times else self._numbers(name, remedy) for name in inputs}
        dates, clocks = ([name for name in times if times[name][1] is dated] for dated in (True, False))
        if len(dates) == len(clocks) == 1:  # One moment in two columns.
            times[dates[0]] = times[dates[0]][0] + (times.pop(clocks[0])[0] - MIDNIGHT), True
            del x[clocks[0]]
        axes = {}
        for name, (moments, dated) in times.items():
            x[name], axes[name] = count_times(moments, dated=dated)
        y = [self._labels(name) if labels else self._numbers(name, _CLASSIFY) for name in targets]
        return Table(np.column_stack(list(x.values())), np.column_stack(y), list(x), targets, time_axes=axes)  # type: ignore[arg-type]

    def looks_dated(self, name: str) -> bool:
        """Whether a column starts with a date or a time."""
        column = self.frame[name].dropna()
        return column.dtype.kind not in "biuf" and len(column) > 0 and bool(DATE.fullmatch(str(column.iloc[0]).strip()))

    def _is_leftover(self, name: str) -> bool:
        match = _UNNAMED.fullmatch(name)
        return match is not None and (self.frame[name].isna().all() or (match[1] == "0" and not self.looks_dated(name)))

    def _select(self, wanted: Sequence[str | int]) -> list[str]:
        names, chosen = list(self.frame), []
        for column in wanted:
            if str(column) in names:
                chosen.append(str(column))
            elif isinstance(column, int) and -len(names) <= column < len(names):
                chosen.append(names[column])
            else:
                raise UsageError(
                    f"{self.path} has no column {column!r}. Its columns are {', '.join(map(repr, names))}."
                )
        return chosen

    def _text(self, name: str) -> pd.Series | None:
        """A column's cells, or None if it is numeric already. None of them is missing."""
        column = self.frame[name]
        text = None if column.dtype.kind in "biuf" else column.astype(str).astype(object).str.strip()
        missing = column.isna() if text is None else column.isna() | text.str.lower().isin(MISSING)
        if missing.any():
            raise UsageError(
                f"{self.path}, {self.place} {missing.idxmax()}: the column {name!r} has no value ({missing.sum()} of "
                f"its {len(column)} rows have none). Fill in or delete those rows."
            )
        return text

    @contextmanager
    def _naming_cells(self, name: str) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            cell = str(self.frame[name][error.line]).strip()
            raise UsageError(
                f"{self.path}, {self.place} {error.line}: the column {name!r} holds {cell!r}, {error}"
            ) from None

    def _times(self, name: str, date_format: str | None) -> tuple[np.ndarray, bool] | None:
        text, column = self._text(name), self.frame[name]
        # Years such as 1987 are numbers, unless the user's format says otherwise.
        if text is None and date_format and date_format.startswith("%Y") and column.dtype.kind != "b":
            whole = (column % 1 == 0).all() and column.between(1000, 10**14).all()
            text = column.astype("int64").astype(str).astype(object) if whole else None
        with self._naming_cells(name):
            return None if text is None else read_times(text, date_format)

    @cached_property
    def _decimal_elsewhere(self) -> str | None:
        texts = (column.dropna().astype(str) for _, column in self.frame.items() if column.dtype.kind not in "biuf")
        return self.usual_decimal or decimal_mark(cell.strip() for text in texts for cell in text.unique())

    def _numbers(self, name: str, remedy_for_text: str) -> np.ndarray:
        text = self._text(name)
        with self._naming_cells(name):
            if text is None:
                values = self.frame[name].to_numpy(float)
            else:
                mark = self.decimal or choose_mark(text, self._decimal_elsewhere, point_is_usual=self.point_is_usual)
                values = to_numbers(text, mark)
            if (wrong := ~np.isfinite(values)).any():
                remedy = remedy_for_text if wrong.all() else "Mend or delete that row."
                raise CellError(self.frame.index[wrong.argmax()], f"which is no finite number. {remedy}")
        return values

    def _labels(self, name: str) -> np.ndarray:
        text, column = self._text(name), self.frame[name]
        if text is None:
            return column.astype(str).to_numpy(str) if column.dtype.kind == "b" else column.to_numpy(float)
        numbers = to_numbers(text, self.decimal or self._decimal_elsewhere or ".")
        return numbers if np.isfinite(numbers).all() and not text.str.isalpha().any() else text.to_numpy(str)
