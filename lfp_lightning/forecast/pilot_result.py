"""What a pilot's forecast holds, and how it prints."""

import math
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from lfp_lightning import report
from lfp_lightning.record import ForecastReading, Record
from lfp_lightning.report.views.forecast.findings import due
from lfp_lightning.report.views.forecast.readings import band_names
from lfp_lightning.wording import number, percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PilotForecast:
    """A forecast of each band that the target has, from ``forecast(..., optimizer=...)``. It prints as a table.

    Attributes:
        record: The pilot's readings, as ``LearningForecast`` would have stored them.
        optimizer: The name of its class.
        lr: Its learning rate, or the highest of its groups'.
        batch_size: The points in an update.
        loss: The loss that was trained on.
        bands: Which of the bands of ``reading`` the other attributes list.
        notes: What was assumed.
    """

    record: Record[ForecastReading]
    optimizer: str
    lr: float
    batch_size: int
    loss: str
    bands: list[int]
    notes: list[str]

    @property
    def reading(self) -> ForecastReading:
        """The forecast at the pilot's last step, with ``future_steps``, ``forecast``, ``lower`` and ``upper``."""
        return self.record.history[-1]

    @property
    def method(self) -> str:
        """How the forecast was made: ``"kernel"`` or ``"extrapolation"``."""
        return self.reading["method"]

    @property
    def max_steps(self) -> int:
        """How far the forecast looks."""
        return int(self.reading["future_steps"][-1])

    @property
    def labels(self) -> list[str]:
        """The bands' names."""
        names = band_names(self.record, self.reading)
        return [names[band] for band in self.bands]

    @property
    def edges(self) -> list[tuple[float, float]]:
        """Each band's lowest and highest frequency, in radians per input unit or per element of an output."""
        edges = self.reading["band_edges"].tolist()
        return [(edges[band], edges[band + 1]) for band in self.bands]

    @property
    def steps(self) -> list[int | None]:
        """The step at which each band was or should be learned; None if it is not expected by ``max_steps``."""
        return self._whole(self.reading["learned_at"])

    @property
    def intervals(self) -> list[tuple[int | None, int | None]]:
        """The steps at which the two ends of each band's 80% interval reach the threshold."""
        ends = self.reading["learned_at_lower"], self.reading["learned_at_upper"]
        return list(zip(*map(self._whole, ends), strict=True))

    def _whole(self, steps: Tensor) -> list[int | None]:
        return [int(step) if step < math.inf else None for step in steps[self.bands].tolist()]

    def plot(self) -> "Figure":
        """Each band's error during the pilot, and the fan ahead. A target with no bands gives its loss."""
        figures = report.figures(self.record, keys=("bands", "loss_ahead"))
        return figures.get("bands") or figures["loss_ahead"]

    def to_dict(self) -> dict[str, object]:
        """The forecast as JSON data."""
        errors = self.reading["band_error"][self.bands].tolist()
        rows = zip(self.labels, self.edges, errors, self.steps, self.intervals, strict=True)
        settings = ("method", "optimizer", "lr", "batch_size", "loss", "max_steps")
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in settings},
            "threshold": self.record.context["threshold"],
            "pilot_steps": self.reading["step"],
            "bands": [dict(zip(("label", "edges", "error", "step", "interval"), row, strict=True)) for row in rows],
            "final_loss": self.reading["final_loss"],
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        reading, pilot = self.reading, self.reading["step"]
        lines = [
            f"Forecast from a pilot of {pilot:,} steps, read on {self.record.context['probe_size']:,} points",
            f"{self.optimizer} at learning rate {self.lr:.4g}, on batches of {self.batch_size:,}",
        ]
        table = [("band", "error now", f"within {percent(self.record.context['threshold'])}")]
        for band, label, step in zip(self.bands, self.labels, self.steps, strict=True):
            when = f"at step {step:,}, in the pilot" if step is not None and step <= pilot else due(reading, band)
            table.append((label, percent(float(reading["band_error"][band])), when))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += [f"  {a:>{widths[0]}}   {b:>{widths[1]}}   {c}" for a, b, c in table] if self.bands else []
        ends = (number(reading["final_loss_lower"], 2), number(reading["final_loss_upper"], 2))
        lines.append(
            f"The loss is {number(reading['loss'], 2)}, and at step {reading['planned_steps']:,} it should be about "
            f"{number(reading['final_loss'], 2)} ({' to '.join(ends)})"
        )
        lines += [textwrap.fill(note, 110, initial_indent="- ", subsequent_indent="  ") for note in self.notes]
        return "\n".join(lines)
