"""Sending readings to a Trainer's loggers, on rank 0."""

import io
import time
from collections.abc import Callable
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
        self._loggers = trainer.loggers
        self._wandb: list[Any] = [logger for logger in self._loggers if "WandbLogger" in class_names(logger)]
        self._drawn_readings = 0
        self._next_drawing = time.monotonic() + _FIRST_WAIT_SECONDS

    def scalars(self, scalars: dict[str, float], step: int) -> None:
        for logger in self._loggers if scalars else ():
            logger.log_metrics(scalars, step=step)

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
        for key, figure in report.figures(record).items() if self._wandb else ():
            image = Image.open(io.BytesIO(_png(figure)))
            for logger in self._wandb:
                logger.log_image(f"{record.name}/{key}", [image], step=record.history[-1]["step"])
        self._next_drawing = started + _PATIENCE * (time.monotonic() - started)

    def findings(self, record: Record) -> None:
        for logger in self._wandb:
            logger.experiment.summary.update(report.summary([record]))


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    if figure.canvas.manager is not None:  # made by pyplot, which would keep it for ever
        from matplotlib import pyplot

        pyplot.close(figure)
    return buffer.getvalue()
