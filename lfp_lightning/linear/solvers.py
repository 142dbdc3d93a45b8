"""Solvers of full-batch descent on a linear model, for the squared loss and for cross-entropy."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.learning_times import learning_times
from lfp_lightning.theory.modes import Modes

ErrorOf = Callable[[Tensor], Tensor]

_GROWTH = 1.02


@dataclass(frozen=True)
class Descent:
    """The settings of ``torch.optim.SGD``."""

    lr: float
    momentum: float
    nesterov: bool


class Solver(ABC):
    """A solver of full-batch descent, which gives the outputs on the training points after any number of steps."""

    @abstractmethod
    def outputs(self, steps: Sequence[int]) -> Iterator[Tensor]:
        """What is compared with the target, ``(n, outputs)``, after each of these ascending numbers of steps."""

    @abstractmethod
    def alpha(self, steps: int | None) -> Tensor:
        """α after these steps; None stands for the end."""

    @abstractmethod
    def first_steps(self, error_of: ErrorOf, threshold: float, max_steps: int) -> list[int | None]:
        """For each of the errors, the first step at which it is at or below the threshold."""

    def readout(self, output: Tensor) -> Tensor:
        """The network's raw output on the scale on which it is compared with the target."""
        return output

    def _scan(self, steps: Sequence[int], error_of: ErrorOf, threshold: float) -> list[tuple[int | None, int | None]]:
        errors, waiting = [], torch.tensor(True)
        for output in self.outputs(steps):
            errors.append(error_of(output))
            waiting = waiting & (errors[-1] > threshold)
            if not waiting.any():
                break
        return learning_times(steps[: len(errors)], torch.stack(errors), threshold)


class SquaredLossSolver(Solver):
    """Solves the squared loss in closed form, so that a late step costs no more than an early one."""

    def __init__(self, modes: Modes, start: Tensor, descent: Descent) -> None:
        self._modes, self._start, self._descent = modes, start, descent

    def _progress(self, steps: int | None) -> Tensor:
        if steps is None:
            return self._modes.limit()
        return self._modes.descent(steps, self._descent.lr, self._descent.momentum, self._descent.nesterov)

    def outputs(self, steps: Sequence[int]) -> Iterator[Tensor]:
        return (self._start + self._modes.fitted(self._progress(step)).view_as(self._start) for step in steps)

    def alpha(self, steps: int | None) -> Tensor:
        return self._modes.alpha(self._progress(steps))

    def first_steps(self, error_of: ErrorOf, threshold: float, max_steps: int) -> list[int | None]:
        # Momentum makes the error swing at first, so every step is looked at until the swings have died away.
        swinging = min(max_steps, 5000, math.ceil(50 / (1 - self._descent.momentum)))
        later = (round(swinging * _GROWTH**k) for k in itertools.count())
        steps = [*range(swinging), *itertools.takewhile(lambda step: step < max_steps, later), max_steps]
        firsts = []
        for column, (above, below) in enumerate(self._scan(steps, error_of, threshold)):
            while above is not None and below is not None and below - above > 1:
                middle = (above + below) // 2
                reached = error_of(next(self.outputs([middle])))[column] <= threshold
                above, below = (above, middle) if reached else (middle, below)
            firsts.append(below)
        return firsts


class CrossEntropySolver(Solver):
    """Solves cross-entropy one update at a time, since it is not quadratic. The logits grow for ever."""

    def __init__(self, gram: Tensor, start: Tensor, target: Tensor, descent: Descent, horizon: int) -> None:
        self._gram, self._start, self._target, self._descent, self._horizon = gram, start, target, descent, horizon
        self._final: Tensor | None = None

    def readout(self, output: Tensor) -> Tensor:
        return output.sigmoid() if output.shape[1] == 1 else output.softmax(1)

    def _states(self, steps: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        alpha = torch.zeros_like(self._start).view(len(self._gram), -1)
        descent = self._descent
        optimizer = torch.optim.SGD([alpha], descent.lr, descent.momentum, nesterov=descent.nesterov)
        done, probabilities = 0, self.readout(self._start)
        for wanted in steps:
            for _ in range(wanted - done):
                alpha.grad = (probabilities - self._target).view_as(alpha) / len(self._target)
                optimizer.step()
                probabilities = self.readout(self._start + (self._gram @ alpha).view_as(self._start))
            done = wanted
            yield alpha, probabilities

    def outputs(self, steps: Sequence[int]) -> Iterator[Tensor]:
        return (probabilities for _, probabilities in self._states(steps))

    def alpha(self, steps: int | None) -> Tensor:
        if steps not in (None, self._horizon):
            return next(self._states([steps or 0]))[0]
        if self._final is None:
            self._final = next(self._states([self._horizon]))[0]
        return self._final

    def first_steps(self, error_of: ErrorOf, threshold: float, max_steps: int) -> list[int | None]:
        return [below for _, below in self._scan(range(max_steps + 1), error_of, threshold)]
