"""What the trials showed, as an object, a table and a page."""

import base64
import io
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pytorch_lightning as pl
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import nn

from lfp_lightning.callbacks.lightning.compatibility import class_names
from lfp_lightning.core import internals
from lfp_lightning.core.files import replacing, write_text
from lfp_lightning.cures.cure import Cure
from lfp_lightning.cures.experiment import own_callback, trainer_for
from lfp_lightning.cures.isolation import undisturbed
from lfp_lightning.finding import Finding
from lfp_lightning.record import Record
from lfp_lightning.report import scenes, style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Chart, Series
from lfp_lightning.wording import capitalised, number, percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNVERIFIED = (
    "Unverified: this loss holds an equation, and a lower one need not mean a better solution. Pass score=, such as "
    "the error against a reference or measurements."
)


@dataclass(frozen=True, eq=False, repr=False)
class Tried:
    """One row of the table.

    Attributes:
        cures: The changes that it made together.
        steps: The step that it reached.
        error: Its lowest held-out error; for the run as it is, its last.
        curve: That error by step.
        failure: What ended it early.
    """

    name: str
    cures: tuple[Cure, ...]
    steps: int
    error: float
    curve: dict[int, float]
    failure: str | None = None

    @property
    def change(self) -> str:
        """What to do in your own code."""
        return " ".join(cure.change for cure in self.cures)

    def callbacks(self) -> list[pl.Callback]:
        """New callbacks that make this change in a Trainer of your own."""
        return [own_callback(cure) for cure in self.cures]

    def __repr__(self) -> str:
        return self.name


@dataclass(repr=False)
class Cured:
    """What ``try_cures`` returns. It prints as a table, and shows its curves too in a notebook.

    Attributes:
        best: The cure that won, or None.
        model: The trained module, in eval mode: the winner's, or else the run's own.
        tried: The run as it is, and then each cure.
        measure: What ``error`` is: ``"held-out error"``, ``"held-out loss"``, ``"training loss"`` or ``"score"``.
        verified: False for a PINN that was judged by its loss.
        causes: The diagnosis of the run as it is.
        advised: By a cause's key, the cures that make its change, if any can.
        steps: The steps of all the trials together, beyond that run.
        interrupted: Whether Ctrl-C ended the search.
        look: Takes the readings for the page's pictures.
        wandb_group: The name of the trials' group, if there is one.
    """

    best: Tried | None
    model: nn.Module
    tried: list[Tried]
    measure: str
    verified: bool
    causes: Sequence[Finding]
    advised: dict[str, tuple[Cure, ...]]
    steps: int
    interrupted: bool
    look: Callable[[], dict[str, Sequence[Record]]] = field(default=dict)
    wandb_group: str | None = None

    @property
    def gain(self) -> float:
        """The run's error over the winner's, or 1. NaN for a loss that is not positive."""
        before, after = self.tried[0].error, (self.best or self.tried[0]).error
        return 1.0 if self.best is None else before / after if after > 0 else math.nan

    def save(self, path: str | Path) -> None:
        """Write the model as a checkpoint for ``load_from_checkpoint``. Its ``"state_dict"`` suits any module."""
        (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            if "LightningModule" in class_names(self.model):
                _save_by_trainer(self.model, partial)
            else:
                saved = {"state_dict": self.model.state_dict(), "pytorch-lightning_version": pl.__version__}  # type: ignore[attr-defined]
                torch.save(saved | {"hyper_parameters": {}}, partial)

    def report(self, path: str | Path) -> Path:
        """Write a page with the table, the curves, and the pictures before and after. Returns its path."""
        pictures = {title: _scenes(records) for title, records in self.look().items()}
        (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
        write_text(path, self._html(pictures, is_page=True))
        return path

    def __repr__(self) -> str:
        header, *rows = self._cells()
        name, steps, error = (max(len(row[column]) for row in (header, *rows)) for column in range(3))
        lines = [f"{a:<{name}}  {b:>{steps}}  {c:>{error}}  {d}".rstrip() for a, b, c, d in (header, *rows)]
        return "\n".join(
            [*lines, "", *(textwrap.fill(line, 100, subsequent_indent="  ") for line in self._sentences())]
        )

    def _repr_html_(self) -> str:
        return self._html({}, is_page=False)

    def _html(self, pictures: dict[str, list[str]], *, is_page: bool) -> str:
        environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
        return environment.get_template("cured.html").render(
            cells=self._cells(), sentences=self._sentences(), curves=self._curves(), pictures=pictures, is_page=is_page
        )

    def _shown(self, error: float) -> str:
        return "–" if math.isinf(error) else percent(error) if self.measure == "held-out error" else number(error)

    def _cells(self) -> list[tuple[str, str, str, str]]:
        rows = [
            (row.name, f"{row.steps:,}", self._shown(row.error), "best" if row is self.best else row.failure or "")
            for row in self.tried
        ]
        return [("Cure", "Steps", capitalised(self.measure), ""), *rows]

    def _sentences(self) -> list[str]:
        said = ["Interrupted: this is the best so far."] * self.interrupted
        if self.best is None:
            text = f"No cure beat the run's best {self.measure} by 5%, and by more than luck would."
            return [*said, f"{text} The model is the run's own."]
        before, after = self._shown(self.tried[0].error), self._shown(self.best.error)
        fall = f"falls from {before} to {after}" if before != "–" else f"is {after}, where the run diverged"
        said += [f"Best: {self.best.name}. The {self.measure} {fall}.", f"What to change: {self.best.change}"]
        return said + [_UNVERIFIED] * (not self.verified)

    def _curves(self) -> str | None:
        from lfp_lightning.report.draw import draw

        others = [row for row in self.tried[1:] if row is not self.best and len(row.curve) > 1]
        leading = {self.tried[0]: style.TARGET} | ({self.best: style.NETWORK} if self.best else {})
        scale, unit = (100, " (%)") if self.measure == "held-out error" else (1, "")
        series = []
        for row, color in (dict(zip(others, style.SERIES, strict=False)) | leading).items():  # The last lies on top.
            if points := [(step, scale * error) for step, error in row.curve.items() if math.isfinite(error)]:
                series.append(Series(row.name, *np.array(points).T, color, "solid" if row in leading else "thin"))  # type: ignore[call-arg]
        if not series:
            return None
        axis = Axis(capitalised(self.measure) + unit, log=all((one.y > 0).all() for one in series))
        steps = StepAxis.over(np.concatenate([one.x for one in series]))
        return _png(draw(Chart("cures", "The trials", "", steps, axis, series)))


def _save_by_trainer(module: Any, path: Path) -> None:
    """Write a checkpoint by a Trainer, which notes how the hyperparameters were given and calls the module's hook."""
    earlier = internals.trainer_of(module)
    with undisturbed():
        trainer = module.trainer = trainer_for(module, accelerator="cpu", devices=1, barebones=True)
        try:
            trainer.strategy.connect(module)
            trainer.save_checkpoint(path, weights_only=True)
        finally:
            module.trainer = earlier


def _scenes(records: Sequence[Record]) -> list[str]:
    from matplotlib.text import Text

    from lfp_lightning.report.draw import draw

    figures = [draw(chart) for chart in scenes.charts(records)]
    for text in (text for figure in figures for text in figure.findobj(Text)):
        text.set_text(text.get_text().removesuffix(", step 0"))  # The reading was of a trained module.
    return [*map(_png, figures)]


def _png(figure: "Figure") -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return base64.b64encode(buffer.getvalue()).decode()
