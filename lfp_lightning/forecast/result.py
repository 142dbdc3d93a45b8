"""What a forecast holds, and how it prints."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.periods import period_text
from lfp_lightning.forecast.figure import draw_errors, draw_function
from lfp_lightning.linear.model import LinearModel
from lfp_lightning.linear.solvers import Solver
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.report import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
_KERNEL_NAMES = {"lfp": "the closed-form LFP kernel", "empirical": "the network's empirical tangent kernel"}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Forecast:
    """A forecast from the initial kernel, as :func:`~lfp_lightning.forecast.forecast` gives it. It prints as a table.

    Attributes:
        method: ``"lfp"`` for the closed-form kernel, or ``"empirical"``.
        loss: The loss that was assumed.
        steps: For each frequency, the first step with an error of at most ``threshold``; None if no step up to
            ``max_steps`` has one.
        lr: The learning rate that the steps are for, with ``momentum`` and ``nesterov``.
        max_lr: The rate at and above which descent diverges. For a classifier, a rate below which it cannot.
        x: The training inputs that were used.
        y: Their targets, ``(n, outputs)``, one-hot for a classifier.
        held_out: Up to 400 test points ``(x, y)``, where the data is one of our data modules and has some.
        notes: The assumptions that the forecast rests on, and those that failed.
        time_unit: The seconds in one unit of the input, where the data says that its only input is time.
    """

    method: str
    loss: str
    steps: list[int | None]
    threshold: float
    max_steps: int
    lr: float
    momentum: float
    nesterov: bool
    max_lr: float
    x: Tensor
    y: Tensor
    held_out: tuple[Tensor, Tensor] | None
    notes: list[str]
    time_unit: float | None = None
    _spectrum: TargetSpectrum
    _model: LinearModel
    _solver: Solver | None

    @property
    def frequencies(self) -> Tensor:
        """The frequencies that ``steps`` belongs to, ``(K,)`` or ``(K, d)``, as ``FrequencySpectrum`` gives them."""
        return self._spectrum.frequencies

    @property
    def labels(self) -> list[str]:
        """The frequencies' names."""
        return self._spectrum.labels

    @property
    def periods(self) -> list[str] | None:
        """The frequencies' periods, such as ``"12 months"``, where the only input is time."""
        if self.time_unit is None:
            return None
        return [period_text(frequency, self.time_unit) for frequency in self.frequencies.flatten().tolist()]

    @property
    def converges(self) -> bool:
        """Whether descent converges at this learning rate. If not, there are no steps and no prediction."""
        return self._solver is not None

    @cached_property
    def test_error(self) -> float | None:
        """``‖end function − y‖ / ‖y − its mean‖`` on ``held_out``. From 1 up, it does no better than a constant."""
        if self.held_out is None or not self.converges:
            return None
        x, y = self.held_out
        spread = float((y - y.mean(0)).norm())
        return float((self.predict(x) - y).norm()) / spread if spread else None

    def _require_solver(self, steps: Sequence[int]) -> Solver:
        if self._solver is None:
            raise UsageError(f"Descent diverges at lr={self.lr:g}. Take a rate below {self.max_lr:.4g}.")
        if any(step < 0 or step != int(step) for step in steps):
            raise UsageError(f"steps must be whole numbers from 0 up, not {list(steps)}.")
        return self._solver

    def predict(self, x: Tensor, steps: int | None = None) -> Tensor:
        """The network's output ``(m, outputs)`` after ``steps``; by default the function that it ends at.

        A classifier gives probabilities, by default after ``max_steps``, since its logits never settle.
        """
        solver = self._require_solver([] if steps is None else [steps])
        points = torch.as_tensor(x)
        if points.shape[1:] != self.x.shape[1:]:
            if math.prod(points.shape[1:]) != self.x[0].numel():
                raise UsageError(
                    f"Expected inputs of shape (m, ...) like {tuple(self.x.shape)}, not {tuple(points.shape)}."
                )
            points = points.reshape(-1, *self.x.shape[1:])
        output = self._model.output(
            points.to(self.x.dtype), partial(self._model.displacement, self.x, solver.alpha(steps))
        )
        return solver.readout(output.reshape(len(points), -1).cpu())

    def errors(self, steps: Sequence[int]) -> Tensor:
        """The relative error of each frequency after each number of steps, ``(len(steps), K)``."""
        ordered = sorted({int(step) for step in steps})
        outputs = self._require_solver(steps).outputs(ordered)
        by_step = dict(zip(ordered, map(self._spectrum.error, outputs), strict=True))
        return torch.stack([by_step[int(step)] for step in steps])

    def plot(self, steps: int | None = None) -> "Figure":
        """Each frequency's error over training, beside the function after ``steps``, by default at the end."""
        figure = style.new_figure(11, 4)
        error_axes, function_axes = figure.subplots(1, 2)
        last = max((self.max_steps if step is None else 4 * step for step in self.steps), default=0)
        grid = np.unique(np.geomspace(1, min(max(last, 10), self.max_steps), 200).round().astype(int)).tolist()
        curves = list(zip(self.periods or self.labels, self.errors(grid).T, strict=True))
        draw_errors(error_axes, grid, curves, self.threshold, "period" if self.periods else self._spectrum.axis_label)
        classifier = self.loss == "cross_entropy"
        steps = self.max_steps if classifier and steps is None else steps
        training = self.x, self.y
        draw_function(function_axes, partial(self.predict, steps=steps), training, self.held_out, classifier=classifier)
        function_axes.set_title("The function it ends at" if steps is None else f"The function after {steps:,} steps")
        return figure

    def to_dict(self) -> dict[str, object]:
        """The forecast as JSON data."""
        rows = zip(self.labels, self.frequencies.tolist(), self._amplitudes(), self.steps, strict=True)
        settings = ("method", "loss", "threshold", "max_steps", "lr", "momentum", "nesterov", "max_lr", "converges")
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in settings},
            "test_error": self.test_error,
            "points": len(self.x),
            "basis": self._spectrum.basis,
            "frequencies": [dict(zip(("label", "frequency", "amplitude", "step"), row, strict=True)) for row in rows],
            "periods": self.periods,
            "notes": list(self.notes),
        }

    def _amplitudes(self) -> list[float]:
        return torch.linalg.vector_norm(self._spectrum.target, dim=1).tolist()

    def __repr__(self) -> str:
        kind = "Nesterov momentum" if self.nesterov else "momentum"
        momentum = f" with {kind} {self.momentum:g}" if self.momentum else ""
        stable = "Largest rate sure to be stable" if self.loss == "cross_entropy" else "Largest stable rate"
        lines = [
            f"Forecast from {_KERNEL_NAMES[self.method]}, on {len(self.x):,} points",
            f"Full-batch descent at learning rate {self.lr:.4g}{momentum}. {stable}: {self.max_lr:.4g}",
        ]
        if self.converges and self.labels:
            table: list[tuple[str, ...]] = [
                (self._spectrum.axis_label, "amplitude", f"steps to {100 * self.threshold:g}% error")
            ]
            absent = self.errors([0])[0].isnan().tolist()
            for label, amplitude, step, missing in zip(
                self.labels, self._amplitudes(), self.steps, absent, strict=True
            ):
                never = "not in the target" if missing else f"over {self.max_steps:,}"
                table.append((label, f"{amplitude:.3g}", never if step is None else f"{step:,}"))
            if self.periods:
                table = [(period, *row) for period, row in zip(["period", *self.periods], table, strict=True)]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += ["  " + "   ".join(map(str.rjust, row, widths)) for row in table]
        if self.test_error is not None:
            when = f"After {self.max_steps:,} steps" if self.loss == "cross_entropy" else "At the end"
            lines.append(f"{when}, the error on held-out points is {self.test_error:.1%} of the target's spread")
        lines += [textwrap.fill(note, 110, initial_indent="- ", subsequent_indent="  ") for note in self.notes]
        return "\n".join(lines)
