"""Sending readings to a Trainer's loggers, on rank 0."""

import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from matplotlib.figure import Figure
from PIL import Image

from lfp_lightning import report
from lfp_lightning.callbacks.engine.compatibility import class_names
from lfp_lightning.record import Record

# Figures are redrawn once this many times their own cost has passed, and the history has grown by this factor.
_PATIENCE = 100
_GROWTH = 1.25
_FIRST_WAIT_SECONDS = 60
_DPI = 100


class Publisher:
    """Scalars go to every logger at every reading. Figures are slow and large, so they go to wandb now and then."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, self._loggers = trainer, trainer.loggers
        self._summarised: set[str] = set()
        self._step: int | None = None
        self._wandb: list[Any] = [logger for logger in self._loggers if "WandbLogger" in class_names(logger)]
        self._drawn_readings = 0
        self._next_drawing = time.monotonic() + _FIRST_WAIT_SECONDS

    def scalars(self, scalars: dict[str, float], step: int) -> None:
        """Log the finite scalars of the reading after ``step`` optimizer steps."""
        self._step = logged_step(self._trainer, step)
        for logger in self._loggers if scalars else ():
            logger.log_metrics(scalars, step=self._step)
        self._withdraw(self._summarised - set(scalars))
        self._summarised = set(scalars)

    def _withdraw(self, keys: set[str]) -> None:
        """wandb's summary keeps a key's last value, which would pass for the current one."""
        for logger in self._wandb if keys else ():
            logger.experiment.summary.update(dict.fromkeys(keys))

    def figures(self, record: Record, own_figure: Callable[[], Figure | None], *, last: bool = False) -> None:
        """Draw after the first minute, at the last reading, and in between for about 1% of the run's time."""
        readings, started = len(record.history), time.monotonic()
        due = last or (started >= self._next_drawing and readings >= _GROWTH * self._drawn_readings)
        due = due and readings != self._drawn_readings
        # A plugin's own figure is tried at the first reading too, so that a mistake in it shows before training.
        if (due or readings == 1) and (figure := own_figure()) is not None:
            record.figure_png = _png(figure)
        if not due:
            return
        self._drawn_readings = readings
        step = logged_step(self._trainer, record.history[-1]["step"]) if self._step is None else self._step
        for key, figure in report.figures(record).items() if self._wandb else ():
            image = Image.open(io.BytesIO(_png(figure)))
            for logger in self._wandb:
                logger.log_image(f"{record.name}/{key}", [image], step=step)
        self._next_drawing = started + _PATIENCE * (time.monotonic() - started)

    def findings(self, record: Record) -> None:
        """End this diagnostic's part of wandb's summary. The last to end adds the findings and the report of all."""
        if not self._wandb:
            return
        if record.failures and record.history and record.failures[-1]["step"] > record.history[-1]["step"]:
            self._withdraw(self._summarised)
        callbacks: list[Any] = self._trainer.callbacks  # type: ignore[attr-defined]
        records = [one.record for one in callbacks if isinstance(getattr(one, "record", None), Record)]
        # A diagnosis draws on several records, so none may be left to take its last reading.
        if next((one for one in reversed(records) if one.history), None) is not record:
            return
        summary = report.summary(records) | _sentences(records)
        for logger in self._wandb:
            logger.experiment.summary.update(summary)
        if not any(getattr(one, "writes_report", False) for one in callbacks):
            with tempfile.TemporaryDirectory() as folder:
                run = report.Run(type(self._trainer.lightning_module).__name__, records)
                page = report.write_report(run, Path(folder, "report.html"))
                for logger in self._wandb:
                    send_report(logger, page)


def _sentences(records: list[Record]) -> dict[str, str]:
    """Each diagnostic's findings in words, under ``NAME/findings``."""
    lines: dict[str, list[str]] = {}
    for finding in report.findings(records):
        if finding.text:
            name = finding.key.partition("/")[0]
            lines.setdefault(f"{name}/findings", []).append(" ".join(filter(None, [finding.text, finding.advice])))
    return {key: "\n".join(sentences) for key, sentences in lines.items()}


def logged_step(trainer: pl.Trainer, step: int) -> int:
    """Where the present moment, after ``step`` optimizer steps, lies on the axis of the module's own metrics.

    Under manual optimisation that axis counts batches, however many optimizers step in each.
    """
    if trainer.lightning_module.automatic_optimization:
        return step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def send_report(logger: Any, page: Path) -> None:
    """Show an HTML report in the run of a ``WandbLogger``, under the key ``report``."""
    import wandb

    with page.open(encoding="utf-8") as file:
        logger.experiment.log({"report": wandb.Html(file, inject=False)})


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    if figure.canvas.manager is not None:  # made by pyplot, which would keep it for ever
        from matplotlib import pyplot

        pyplot.close(figure)
    return buffer.getvalue()
