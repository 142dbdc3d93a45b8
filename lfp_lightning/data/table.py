"""A user's own data, from a table or an NPZ file."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.periods import SECONDS_IN
from lfp_lightning.data.base import Frequencies, SupervisedData
from lfp_lightning.data.loader import Batch
from lfp_lightning.data.tables.npz_file import read_npz
from lfp_lightning.data.tables.source import Spelling, Table

Columns = int | str | Sequence[int | str]

_LARGEST_FULL_BATCH = 4096
_MINI_BATCH = 256
# A column whose range is a smaller part of its size than this keeps under three digits of it in float32.
_SMALLEST_RELATIVE_RANGE = 1e-4


class TableData(SupervisedData):
    """A data set with one point per row of a table, or of an NPZ file's arrays. It is read and checked at once.

    Attributes:
        feature_names: The input columns.
        target_names: The target columns.
        classes: For classification, the label behind each class number.
        scaling: With ``standardize``, each column's ``(mean, standard deviation)`` by name.
        time_axes: For each input that holds dates or times, by name: the ``unit`` and ``start`` that it is counted in.
        time_unit: Where time is the only input, the seconds in one unit of it as the network gets it.

    Args:
        path: The file: CSV, which may be compressed, NPZ, a spreadsheet, Parquet, Feather, Stata or JSON.
        target: The target's columns, by name or position from 0, or its arrays. By default the last column, or ``y``.
        features: The inputs' columns or arrays. By default all other columns, or ``x``.
        task: ``"classification"`` takes the target's distinct values, text or whole numbers, as classes.
        test_fraction: The share of rows held out at random for validation and test, unless an NPZ file brings
            ``x_test`` and ``y_test``.
        standardize: Give every input and regression target a mean of 0 and a deviation of 1 over the training rows.
        frequencies: The target's known frequencies, in radians per unit of the inputs as the network gets them.
        batch_size: Points per update, or None for all. ``"auto"`` takes all of up to 4,096, and otherwise 256.
        delimiter: What separates cells; by default found among comma, semicolon, tab, bar and spaces.
        decimal: The decimal mark; by default a comma only where the numbers leave no doubt.
        header: Whether the table starts with column names; by default whether its first row is text.
        date_format: How dates are written, such as ``"%d/%m/%Y"``; by default any usual spelling that leaves no doubt.
        encoding: The text's encoding.
        max_gb: Refuse a file that would need more memory than this, in GB.
        **kwargs: ``repeats`` and ``seed``, as in :class:`SupervisedData`.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Path(folder, "wave.csv")
        ...     _ = path.write_text("t;height\\n0,5;1\\n1,5;3\\n")
        ...     TableData(path, test_fraction=0).points()[0].tolist()
        [[0.5], [1.5]]
    """

    def __init__(
        self,
        path: str | Path,
        *,
        target: Columns | None = None,
        features: Columns | None = None,
        task: Literal["regression", "classification"] = "regression",
        test_fraction: float = 0.2,
        standardize: bool = False,
        frequencies: Frequencies | None = None,
        batch_size: int | Literal["auto"] | None = "auto",
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        header: bool | None = None,
        date_format: str | None = None,
        encoding: str = "utf-8-sig",
        max_gb: float = 4.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size=None if batch_size == "auto" else batch_size, **kwargs)
        if task not in ("regression", "classification"):
            raise UsageError(f"task must be 'regression' or 'classification', not {task!r}.")
        if not 0 <= test_fraction < 1:
            raise UsageError(f"test_fraction must be at least 0 and below 1, not {test_fraction}.")
        if delimiter is not None and len(delimiter) != 1:
            raise UsageError(f"delimiter must be one character, not {delimiter!r}.")
        self.path = Path(path).expanduser()
        if not self.path.is_file():
            raise FileNotFoundError(f"There is no file {self.path}. Give the path of a CSV or NPZ file.")
        self.task, self.test_fraction, self.standardize = task, test_fraction, standardize
        self.frequencies = frequencies
        self.classes: list[str] = []
        self.scaling: dict[str, tuple[float, float]] = {}
        self._target, self._features = _listed(target), _listed(features)
        self._spelling = Spelling(delimiter, decimal, header, encoding)
        self._date_format, self._max_gb = date_format, max_gb
        if len(self.points()[0]) > _LARGEST_FULL_BATCH and batch_size == "auto":
            self.batch_size = _MINI_BATCH

    def _read(self) -> Table:
        from lfp_lightning.data.tables.pandas_file import read_sheet  # Only a table should wait for pandas.

        labels = self.task == "classification"
        if self.path.suffix.lower() == ".npz":
            return read_npz(self.path, target=self._target, features=self._features, labels=labels, max_gb=self._max_gb)
        sheet = read_sheet(self.path, self._spelling, self._max_gb)
        return sheet.table(target=self._target, features=self._features, labels=labels, date_format=self._date_format)

    def load(self) -> dict[str, Batch]:
        table = self._read()
        self.time_axes = table.time_axes
        self.feature_names, self.target_names = table.feature_names, table.target_names
        self.input_shape = table.x.shape[1:]
        train = self._training_rows(table)
        inputs = table.x.reshape(len(table.x), -1)
        if not np.ptp(inputs[train], axis=0).any():
            raise UsageError(f"{self.path}: every training row has the same inputs. Name other columns in features.")
        for name, column in zip(self.target_names, table.y[train].T, strict=True):
            if (column == column[0]).all():
                raise UsageError(
                    f"{self.path}: the target {name!r} is {column[0]} in every training row, so there is nothing to "
                    "learn. Name another column as target."
                )
        x = self._floats(inputs, self.feature_names, train).reshape(table.x.shape)
        if self.time_axes and len(self.feature_names) == 1:
            ((name, axis),) = self.time_axes.items()
            self.time_unit = SECONDS_IN[axis.unit] * self.scaling.get(name, (0.0, 1.0))[1]
        if self.task == "classification":
            y = self._class_numbers(table.y)
            self.out_features = len(self.classes)
        else:
            y = self._floats(table.y, self.target_names, train)
            self.out_features = y.shape[1]
        return {"train": (x[train], y[train]), "test": (x[~train], y[~train])}

    def _training_rows(self, table: Table) -> np.ndarray:
        rows = len(table.x)
        held_out = table.test_rows or round(self.test_fraction * rows)
        if rows - held_out < 2:
            raise UsageError(f"{self.path} leaves {rows - held_out} of its {rows} rows to train on, and 2 are needed.")
        order = np.arange(rows) if table.test_rows else np.random.default_rng(self.seed).permutation(rows)
        return order < rows - held_out

    def _floats(self, values: np.ndarray, names: list[str], train: np.ndarray) -> torch.Tensor:
        if self.standardize:
            mean, deviation = values[train].mean(0), values[train].std(0)
            deviation[np.ptp(values[train], axis=0) == 0] = 1.0
            self.scaling.update(zip(names, zip(mean.tolist(), deviation.tolist(), strict=True), strict=True))
            values = (values - mean) / deviation
        elif torch.get_default_dtype() != torch.float64:
            spread, size = np.ptp(values, axis=0), np.abs(values).max(0)
            blurred = ((spread > 0) & (spread < _SMALLEST_RELATIVE_RANGE * size)) | (size > np.finfo(np.float32).max)
            if blurred.any():
                column = blurred.argmax()
                raise UsageError(
                    f"{self.path}: the column {names[column]!r} spans {spread[column]:.3g} at a size of "
                    f"{size[column]:.3g}, which float32 cannot resolve. Pass standardize=True."
                )
        return torch.from_numpy(values).to(torch.get_default_dtype())

    def _class_numbers(self, labels: np.ndarray) -> torch.Tensor:
        if labels.shape[1] > 1:
            raise UsageError(f"Classification takes one column of labels, and the target is {self.target_names}.")
        classes, numbers = np.unique(labels[:, 0], return_inverse=True)
        if classes.dtype.kind == "f":
            if (fractions := classes[classes % 1 != 0]).size:
                raise UsageError(
                    f"{self.path}: the target {self.target_names[0]!r} holds {fractions[0]}, which is no class label. "
                    "Pass task='regression'."
                )
            classes = classes.astype(int)
        else:
            self._require_distinct(classes.tolist())
        self.classes = classes.astype(str).tolist()
        return torch.from_numpy(numbers).long()

    def _require_distinct(self, labels: list[str]) -> None:
        """Refuse two spellings of a word, which would become two classes. Single letters may differ by case."""
        seen: dict[str, str] = {}
        for label in labels:
            word = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            if len(word) > 1 and seen.setdefault(word, label) != label:
                raise UsageError(
                    f"{self.path}: the target {self.target_names[0]!r} has both {seen[word]!r} and {label!r}. Spell "
                    "them alike if they are one class, and rename one if they are two."
                )

    def __str__(self) -> str:
        goal = f"{len(self.classes)} classes of " if self.classes else ""
        inputs = [
            f"{name} (in {self.time_axes[name]})" if name in self.time_axes else name for name in self.feature_names
        ]
        return (
            f"{self.path}: {goal}{_shortened(self.target_names)} from {_shortened(inputs)}; "
            f"{len(self.points()[0]):,} rows to train on and {len(self.points('test')[0]):,} held out"
        )


def _shortened(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 6 else [*names[:5], f"{len(names) - 5:,} more"])


def _listed(columns: Columns | None) -> Sequence[int | str] | None:
    return [columns] if isinstance(columns, int | str) else columns
