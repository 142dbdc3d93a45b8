"""Training under a kernel that is held fixed, solved in the Krylov space of the present residual."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting.kernel import PreconditionedKernel
from lfp_lightning.forecasting.lanczos import lanczos
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.forecasting.update_rule import Momentum

LANCZOS_STEPS = 64  # With 32 the slowest modes are missed, and the forecast is too hopeful.
_PIECES = 32  # of constant rate, into which the time between two forecast steps is cut if the rate changes


class LinearDynamics:
    """du/dτ = −A u − δ (u − u₀) − b, for the whitened residual u.

    The last two terms are weight decay: the optimizer's, and any penalty in ``loss`` beside the kernel's terms.
    """

    def __init__(self, kernel: PreconditionedKernel, loss: Tensor) -> None:
        if not (kernel.residual.isfinite().all() and kernel.residual.any()):
            raise NotApplicableError("the loss's gradient is zero or not finite")
        self._kernel = kernel
        self._pairs = lanczos(kernel, kernel.residual, LANCZOS_STEPS, kernel.precision)
        self._start = self._pairs.coefficients(kernel.residual)
        self._decay, self._pull = 0.0, torch.zeros_like(self._start)
        penalty = kernel.penalty_gradient(loss)
        if penalty is not None or any(torch.is_tensor(one.decay) or one.decay for one in kernel.rules):
            penalty = penalty or [torch.zeros_like(one.parameter) for one in kernel.rules]
            parts = zip(kernel.rules, penalty, strict=True)
            pull = kernel.push_forward([one.decay * one.parameter + one.scale * part for one, part in parts])
            whole = kernel.push_forward([one.parameter for one in kernel.rules])
            # One rate stands for all the weights' decay. It is exact where they share it.
            self._decay = float(pull.norm() / whole.norm().clamp_min(1e-300))
            self._pull = self._pairs.coefficients(pull)

    def resolves(self, times: Tensor) -> Tensor:
        """Whether each of ``times`` is too short for the modes that the Krylov space lacks to have moved."""
        return (times * self._pairs.values[0] < 0.1) | self._pairs.complete

    def flow(self, times: Tensor, plain_times: Tensor) -> Iterator[Tensor]:
        """The change of u, (n,), under gradient flow after each of ``times`` (S,), which are sums of learning rates.

        Weight decay acts for ``plain_times`` (S,), since it does not speed up when the kernel grows.
        """
        for time, plain_time in zip(times.tolist(), plain_times.tolist(), strict=True):
            exponent = (self._pairs.values * time + self._decay * plain_time).clamp_min(1e-300)
            force = self._pairs.values * time * self._start + self._pull * plain_time
            yield self._pairs.combine(force * torch.expm1(-exponent) / exponent)

    def descend(self, momentum: Momentum, rates: Rates, steps: list[int]) -> Iterator[Tensor]:
        """The change of u, (n,), at each of ``steps`` under SGD's own updates, which is exact for a linear model."""
        rules, values = self._kernel.rules, self._pairs.values
        # For each mode, the state is the change of u, the momentum buffer and the constant 1.
        state = values.new_zeros(len(values), 3, 1)
        state[:, 2] = 1
        if momentum.momentum:
            buffers = [torch.zeros_like(one.parameter) if one.velocity is None else one.velocity for one in rules]
            state[:, 1, 0] = self._pairs.coefficients(self._kernel.push_forward(buffers))
        position, buffer, one = torch.eye(3, dtype=values.dtype).expand(len(values), 3, 3).unbind(1)
        gradient = (values + self._decay)[:, None] * position + (values * self._start + self._pull)[:, None] * one
        if momentum.momentum:
            buffer = momentum.momentum * buffer + (1 - momentum.dampening) * gradient
            gradient = gradient + momentum.momentum * buffer if momentum.nesterov else buffer
        for start, stop in pairwise([rates.step, *steps]):
            for count, rate in rates.pieces(start, stop, _PIECES):
                update = torch.stack([position - rate / momentum.gain * gradient, buffer, one], dim=1)
                state = torch.linalg.matrix_power(update, count) @ state
            yield self._pairs.combine(state[:, 0, 0])
