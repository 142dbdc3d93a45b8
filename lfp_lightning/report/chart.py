"""The description of a chart, which matplotlib and Plotly both draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.readings import as_array

Stroke = Literal["solid", "wide", "dashed", "dotted", "dots"]
_MARKED_UP_TO = 32  # points on a line that are few enough to show one by one


class Frames(list[Any]):
    """One array per reading. Only those that get drawn are converted, so a long history costs nothing."""


@dataclass(frozen=True)
class Series:
    """One curve. Where ``x`` or ``y`` is :class:`Frames`, it moves with the report's slider.

    Attributes:
        error: The half-width of a band around ``y``.
        compared: Whether a report on several runs overlays this curve from each.
    """

    label: str
    x: Any
    y: Any
    color: str
    stroke: Stroke = "solid"
    error: np.ndarray | None = None
    compared: bool = False

    @property
    def moves_sideways(self) -> bool:
        return isinstance(self.x, Frames)

    @property
    def moves(self) -> bool:
        return self.moves_sideways or isinstance(self.y, Frames)

    def at(self, frame: int) -> tuple[np.ndarray, np.ndarray]:
        """The points at one reading."""
        x, y = (as_array(values[frame] if isinstance(values, Frames) else values) for values in (self.x, self.y))
        return x.ravel(), y.ravel()

    @property
    def marked(self) -> bool:
        """Whether each point gets a marker."""
        return self.stroke == "dots" or len(self.at(-1)[0]) <= _MARKED_UP_TO


@dataclass(frozen=True)
class Level:
    """A horizontal line to compare with, such as a threshold."""

    label: str
    value: float
    color: str


@dataclass(frozen=True)
class Heatmap:
    """``values[i, j]`` belongs to ``rows[i]`` at ``steps[j]``. NaN is left blank."""

    label: str
    steps: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class Chart:
    """One picture.

    Attributes:
        key: Its name in wandb and on disk. It must differ from the names of the scalars, which share wandb's keys.
        caption: How to read it, for someone who has not seen it before.
        frame_steps: The step of each frame, where a series moves.
    """

    key: str
    title: str
    caption: str
    x: Axis | StepAxis
    y: Axis
    series: Sequence[Series] = ()
    levels: Sequence[Level] = ()
    heatmap: Heatmap | None = None
    frame_steps: Sequence[int] = ()

    def points(self, series: Series, frame: int = -1) -> tuple[np.ndarray, np.ndarray]:
        """The points of a series, with NaN for those that the vertical axis cannot show."""
        x, y = series.at(frame)
        visible = np.isfinite(y) & (y > 0) if self.y.log else np.isfinite(y)
        return x, np.where(visible, y, np.nan)

    def shows(self, series: Series, frame: int = -1) -> bool:
        return not np.isnan(self.points(series, frame)[1]).all()

    @property
    def blank(self) -> bool:
        if self.heatmap is not None:
            return not np.isfinite(self.heatmap.values).any()
        return not any(self.shows(series, frame) for series in self.series for frame in (0, -1))
