"""Linearised training, solved in the Krylov space of the present gradient."""

from itertools import pairwise

import torch
from torch import Tensor

from lfp_lightning.forecasting.lanczos import lanczos
from lfp_lightning.forecasting.linearised import LinearisedTraining
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.forecasting.update_rule import Momentum

_BETWEEN_CHECKS = 8  # Lanczos steps
_PIECES = 32  # of constant rate, into which the time between two forecast steps is cut if the rate changes
_MOST_HALVINGS = 8


def _flowed(matrix: Tensor, force: Tensor, times: Tensor) -> Tensor:
    """z (S, m) after each of ``times`` of dz/dτ = −force − matrix · z, from zero."""
    values, vectors = torch.linalg.eigh(matrix)
    exponents = (times[:, None] * values).clamp_min(1e-300)
    return (torch.expm1(-exponents) / exponents * times[:, None] * (force @ vectors)) @ vectors.T


class Dynamics:
    """The solution of linearised training, as coordinates (S, m) in the Krylov space of the present gradient.

    A time is a sum of learning rates.

    Args:
        training: What is solved.
        horizon: The time at which the solution must have converged.
        tolerance: The share of itself by which that may still change in a few more steps.
        most: The largest number of products.
    """

    def __init__(self, training: LinearisedTraining, horizon: float, tolerance: float, most: int) -> None:
        changes = []

        def product(z: Tensor) -> Tensor:
            result, moved = training.product(z)
            changes.append(
                [one.to(model.prediction.dtype) for one, (model, _) in zip(moved, training.models, strict=True)]
            )
            return result

        self._training, self._size = training, float(training.force.norm())
        for self._space in lanczos(product, training.force, most, training.precision):
            if len(changes) % _BETWEEN_CHECKS == 0 and self.unsettled(torch.tensor([horizon]).double()) < tolerance:
                break
        self._changes = [torch.stack(parts) for parts in zip(*changes, strict=True)]

    @property
    def size(self) -> int:
        """The dimension m of the Krylov space, which is the number of products that were taken."""
        return len(self._space.matrix)

    def _linear_flow(self, times: Tensor, size: int) -> Tensor:
        force = self._size * torch.eye(size, dtype=torch.float64)[0]
        return torch.nn.functional.pad(_flowed(self._space.matrix[:size, :size], force, times), (0, self.size - size))

    def unsettled(self, times: Tensor) -> Tensor:
        """The share by which the solution at each time changed in the last few Lanczos steps."""
        if self._space.complete:
            return torch.zeros_like(times)
        now, before = (self._linear_flow(times, size) for size in (self.size, max(1, self.size - _BETWEEN_CHECKS)))
        return ((now - before).norm(dim=1) / now.norm(dim=1)).nan_to_num(0.0)

    @property
    def is_linear(self) -> bool:
        """Whether the loss's curvature stays as it is. A cross-entropy's fades as the answers grow sure."""
        return all(model.link == "identity" for model, _ in self._training.models)

    def flow(self, times: Tensor) -> Tensor:
        """The coordinates under gradient flow, at ``times`` (S,)."""
        if self.is_linear:
            return self._linear_flow(times, self.size)
        z, now, found = torch.zeros(self.size, dtype=torch.float64), 0.0, []
        # What the terms do not account for, such as decay, is linear.
        pull, curvature = self._terms_at(z)
        force, matrix = self._size * torch.eye(self.size, dtype=torch.float64)[0] - pull, self._space.matrix - curvature

        def objective(at: Tensor) -> float:
            return self.excess(at) + float(force @ at + at @ matrix @ at / 2)

        order = times.argsort()
        for time in times[order].tolist():
            pull, curvature = self._terms_at(z)
            move = _flowed(curvature + matrix, pull + force + matrix @ z, torch.tensor([time - now]).double())[0]
            shorter, height = (z + move / 2**halvings for halvings in range(_MOST_HALVINGS)), objective(z)
            z, now = next((one for one in shorter if objective(one) <= height), z), time
            found.append(z)
        return torch.stack(found)[order.argsort()]

    def _terms_at(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The terms' gradient (m,) and curvature (m, m) at those coordinates."""
        both = torch.zeros(self.size + 1, self.size, dtype=torch.float64)
        for (model, share), changes, change in zip(self._training.models, self._changes, self._moved(z), strict=True):
            pulls = torch.cat([model.gradient(change)[None], model.curvature_times(changes, change)])
            both += share * (pulls.flatten(1) @ changes.flatten(1).T).cpu().double()
        return both[0], both[1:]

    def _moved(self, z: Tensor) -> list[Tensor]:
        return [torch.tensordot(z.to(changes.dtype).to(changes.device), changes, 1) for changes in self._changes]

    def excess(self, z: Tensor) -> float:
        """How far the terms' loss is above its least, at those coordinates."""
        pairs = zip(self._training.models, self._moved(z), strict=True)
        return sum(share * model.excess(change) for (model, share), change in pairs)

    def descend(self, momentum: Momentum, rates: Rates, steps: list[int]) -> Tensor:
        """The coordinates at each of ``steps`` under SGD's own updates, which is exact for a linear model."""
        training, (values, vectors) = self._training, torch.linalg.eigh(self._space.matrix)
        # For each mode, the state is the coordinate, the momentum buffer and the constant 1.
        state, found = values.new_zeros(len(values), 3, 1), []
        buffers = momentum.gain * training.root * training.rule.each(lambda one: one.mean)
        state[:, 1, 0], state[:, 2] = (self._space.basis @ buffers).double() @ vectors, 1
        position, buffer, one = torch.eye(3, dtype=values.dtype).expand(len(values), 3, 3).unbind(1)
        gradient = values.clamp_min(0)[:, None] * position + self._size * vectors[0, :, None] * one
        if momentum.momentum:
            buffer = momentum.momentum * buffer + (1 - momentum.dampening) * gradient
            gradient = gradient + momentum.momentum * buffer if momentum.nesterov else buffer
        for start, stop in pairwise([rates.step, *steps]):
            for count, rate in rates.pieces(start, stop, _PIECES):
                update = torch.stack([position - rate / momentum.gain * gradient, buffer, one], dim=1)
                state = torch.linalg.matrix_power(update, count) @ state
            found.append(vectors @ state[:, 0, 0])
        # A descent that diverges overflows.
        return torch.stack(found).nan_to_num(1e15).clamp(-1e15, 1e15)

    def directions(self, path: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
        """The changes of the weights along ``path`` (S, m), as amounts (S, r) of a few flat directions (r, W)."""
        # A direction counts by what it does to the predictions, but not for nothing where that is little in training.
        values, vectors = torch.linalg.eigh(self._space.matrix)
        worth = (values.clamp_min(0) + self._size / path.norm(dim=1).max().clamp_min(1e-300)).sqrt()
        weighed = path @ vectors * worth
        _, sizes, right = torch.linalg.svd(torch.nn.functional.normalize(weighed, eps=1e-300), full_matrices=False)
        kept, basis = right[sizes >= tolerance * sizes[0]], self._space.basis
        directions = kept / worth @ vectors.T
        lengths = directions.norm(dim=1)
        return weighed @ kept.T * lengths, (directions / lengths[:, None]).to(basis.dtype) @ basis * self._training.root
