"""The logger behind ``metrics.csv``."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.files import original_text, write_csv
from lfp_lightning.runs.directory import METRICS


class MetricsFile(Logger):
    """Adds each logged row to the run's ``metrics.csv``.

    Lightning's ``CSVLogger`` deletes the file whenever a new process opens it, which under ``ddp_spawn`` and after a
    resume would lose the run so far.

    Attributes:
        trainer: Under manual optimisation Lightning's ``step`` counts batches, so each row also gets this Trainer's
            ``optimizer_step``, which is what readings count.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._path = directory / METRICS
        self._rows: list[dict[str, object]] = []
        self.trainer: Trainer | None = None

    # With no name or version, Lightning puts a user's own ModelCheckpoint files into the run's checkpoints/.
    name = ""
    version = ""

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, *args: object, **kwargs: object) -> None:
        """They are in ``config.yaml``."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        numbers = {key: value if isinstance(value, int) else float(value) for key, value in metrics.items()}
        if self.trainer is not None and not self.trainer.lightning_module.automatic_optimization:
            numbers["optimizer_step"] = self.trainer.global_step
        self._rows.append({**numbers, "step": step})

    @rank_zero_only
    def save(self) -> None:
        rows, self._rows = self._rows, []
        if not rows:
            return
        columns = self._columns()
        if all(key in columns for row in rows for key in row):
            write_csv(self._path, None, (map(row.get, columns) for row in rows))
        else:
            self._write([*(_read(self._path) if columns else ()), *rows])

    def continue_from(self, earlier_run: Path, step: int) -> None:
        """Start with an earlier run's rows from before update ``step``, less its test results."""
        if not (earlier_run / METRICS).is_file():
            return
        try:
            rows = [{key: value for key, value in row.items() if value} for row in _read(earlier_run / METRICS)]
            rows = [row for row in rows if _precedes(row, step)]
        except (ValueError, KeyError, csv.Error) as error:
            raise UsageError(f"{earlier_run / METRICS} is damaged ({error!r}). Mend or remove it.") from error
        self._write(rows)

    def _columns(self) -> list[str]:
        if not self._path.exists():
            return []
        with self._path.open(newline="", encoding="utf-8") as file:
            return [*map(original_text, next(csv.reader(file)))]

    def _write(self, rows: Sequence[Mapping[str, object]]) -> None:
        columns = ["step", *sorted({key for row in rows for key in row} - {"step"})]
        write_csv(self._path, columns, (map(row.get, columns) for row in rows))


def _precedes(row: Mapping[str, str], step: int) -> bool:
    if None in row:
        raise ValueError("a row has more cells than the header")
    return int(row["step"]) <= step and not any(key.startswith("test/") for key in row)


def _read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, [*map(original_text, next(csv.reader(file), ()))]))
