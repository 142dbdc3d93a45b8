"""Eqs. 1 to 3: the LFP model at any time, after any number of steps, and in the limit."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.theory.kernel import Kernel, as_points, as_targets, require_positive
from lfp_lightning.theory.modes import Modes, largest_stable_lr

MAX_POINTS = 16_384


def require_memory_for(size: int) -> None:
    """Refuse an eigendecomposition that is too large, before any work is done."""
    if size > MAX_POINTS:
        raise NotApplicableError(
            f"Diagonalising a kernel on {size:,} points would need about {40 * size**2 / 2**30:,.0f} GB, and the limit "
            f"is {MAX_POINTS:,} points. Use fewer, or step through training with KernelDescent."
        )


class LFPFlow:
    """The LFP flow ``∂ĥ/∂t = −γ(ξ) (ĥ_ρ − f̂*_ρ)``, solved exactly in the kernel's eigenbasis on the data.

    Time is in the units of gradient flow on the loss ``Σ ρᵢ ‖h(xᵢ) − yᵢ‖² / 2``, so one small step at rate lr lasts lr.
    Setting up costs O(n³) time and O(n²) memory, and then every time costs the same. Repeated inputs are fitted to the
    mean of their targets, as training fits them. Where γ(0) is infinite, the polynomials that cost no FP-energy are
    learned at once.

    Args:
        kernel: γ, as a kernel.
        x: Training inputs, ``(n, d)`` or ``(n,)``.
        y: Targets, ``(n, outputs)`` or ``(n,)``.
        initial: h_ini, a function that is called on points as they are given here; by default zero.
        weights: ρ at each point, normalised to sum to 1; by default equal. Quadrature weights give a smooth density.
        tolerance: The largest misfit, relative to the largest ``|y − h_ini|``, at which the limit is still given when
            rounding hides part of the kernel. The result is then the exact limit for targets that near to yours. With
            ``math.inf`` it is a least-squares fit.

    Example:
        >>> from lfp_lightning.theory.gamma_kernels import PowerLawKernel
        >>> flow = LFPFlow(PowerLawKernel(2), torch.tensor([0.0, 1.0, 3.0]), torch.tensor([0.0, 2.0, 0.0]))
        >>> flow.limit(torch.tensor([0.5, 2.5])).round(decimals=6).flatten().tolist()
        [1.0, 0.5]
    """

    def __init__(
        self,
        kernel: Kernel,
        x: Tensor,
        y: Tensor,
        *,
        initial: Callable[[Tensor], Tensor] | None = None,
        weights: Tensor | None = None,
        tolerance: float = 1e-5,
    ) -> None:
        points = as_points(x)
        kernel.check_inputs(points)
        self._kernel, self._initial, self._tolerance = kernel, initial, tolerance
        targets = as_targets(y, points)
        self._outputs = targets.shape[1]
        residual, density = targets - self._start(x), _density(weights, points)
        points, residual, density = points[density > 0], residual[density > 0], density[density > 0]

        self._x, group = points.unique(dim=0, return_inverse=True)
        require_memory_for(len(self._x))
        self._weights = density.new_zeros(len(self._x)).index_add_(0, group, density)
        share = (density / self._weights[group])[:, None]
        self._residual = residual.new_zeros(len(self._x), self._outputs).index_add_(0, group, share * residual)
        self._loss_of_repeats = float(density @ (residual - self._residual[group]).square().sum(1)) / 2

        self._degree = kernel.null_degree(points.shape[1])
        self._gram, self._free = kernel(self._x), self._polynomials(self._x) if self._degree >= 0 else None
        if self._free is not None and torch.linalg.matrix_rank(self._free) < self._free.shape[1]:
            raise UsageError(
                f"Polynomials of degree {self._degree} cost this kernel no energy, and the "
                "points do not determine one. Add points in general position, or give the power law a cutoff."
            )
        self._modes = Modes(self._gram, self._residual, self._weights, self._free)

    @property
    def rates(self) -> Tensor:
        """The decay rate of each mode of the residual, fastest first."""
        return self._modes.rates.flip(0)

    def max_lr(self, momentum: float = 0.0, nesterov: bool = False) -> float:
        """The learning rate at and above which full-batch descent no longer converges."""
        if self._free is not None:
            raise UsageError("No learning rate is stable while γ(0) is infinite. Give the power law a cutoff.")
        return largest_stable_lr(float(self.rates[0]), momentum, nesterov)

    def at(self, x: Tensor, time: float) -> Tensor:
        """``h(x, time)``, of shape ``(m, outputs)``."""
        return self._start(x) if time == 0 else self._evaluate(x, self._progress(time))

    def limit(self, x: Tensor) -> Tensor:
        """``h(x, ∞)``: the interpolant for which ``h − h_ini`` has the least FP-energy (Eq. 3)."""
        return self.at(x, math.inf)

    def after(self, x: Tensor, steps: int, lr: float, *, momentum: float = 0.0, nesterov: bool = False) -> Tensor:
        """``h(x)`` after full-batch steps of ``torch.optim.SGD`` at a constant rate, of shape ``(m, outputs)``."""
        require_positive(lr=lr)
        if steps < 0 or steps != int(steps):
            raise UsageError(f"steps must be a whole number from 0 up, but is {steps}.")
        if lr >= (largest := self.max_lr(momentum, nesterov)):
            raise UsageError(f"Descent diverges at lr={lr:g}. Take a rate below {largest:.4g}.")
        self._require_resolution(steps * lr / (1 - momentum))
        return self._evaluate(x, self._modes.descent(steps, lr, momentum, nesterov))

    def loss(self, time: float) -> float:
        """``R = Σ ρᵢ ‖h(xᵢ, time) − yᵢ‖² / 2`` (Eq. 2)."""
        return float(self._weights @ self._remaining(time).square().sum(1)) / 2 + self._loss_of_repeats

    def dissipation(self, frequencies: Tensor, time: float) -> Tensor:
        """``γ(ξ) ‖û_ρ(ξ)‖²`` at frequencies ``(K, d)`` or ``(K,)``, where u = h − y.

        Its integral over ``dξ / (2π)^d`` is ``−dR/dt``. Only for a uniform ρ is each value also the rate at which that
        one frequency's share of the loss falls.
        """
        xi = as_points(frequencies).to(self._x.device)
        if xi.shape[1] != self._x.shape[1]:
            raise UsageError(f"Frequencies must be vectors with the inputs' {self._x.shape[1]} components.")
        weighted, centred = self._weights[:, None] * self._remaining(time), self._x - self._x[0]
        phases = (part @ centred.T for part in xi.split(1024))
        power = torch.cat([((p.cos() @ weighted).square() + (p.sin() @ weighted).square()).sum(1) for p in phases])
        gamma = self._kernel.gamma(xi.norm(dim=1), xi.shape[1])
        if not bool(gamma.isfinite().all()):
            raise UsageError("γ is infinite at frequency 0, so the dissipation has no value there. Leave it out.")
        return gamma * power

    def energy(self, time: float = math.inf) -> float:
        """The FP-energy of ``h − h_ini``, ``∫ ‖ĥ − ĥ_ini‖² / γ dξ / (2π)^d``; by default in the limit."""
        return self._modes.energy(self._progress(time))

    def _start(self, x: Tensor) -> Tensor:
        points = as_points(x)
        if self._initial is None:
            return points.new_zeros(len(points), self._outputs)
        with torch.no_grad():
            start = as_targets(self._initial(x), points)
        if start.shape[1] != self._outputs:
            raise UsageError(f"initial gives {start.shape[1]} outputs, but the targets have {self._outputs}.")
        return start

    def _progress(self, time: float) -> Tensor:
        if not time >= 0:
            raise UsageError(f"time must be 0 or more, but is {time}.")
        self._require_resolution(time)
        return self._modes.flow(time)

    def _require_resolution(self, time: float) -> None:
        if self._modes.resolves(time):
            return
        misfit, scale = float(self._misfit(self._modes.limit()).abs().max()), float(self._residual.abs().max())
        if misfit > self._tolerance * scale:
            raise NotApplicableError(
                f"The limit cannot be resolved in float64: the kernel is nearly singular on these points, and the best "
                f"fit misses a target by {misfit:.2g}. The usual causes are near-duplicate inputs with different "
                "targets, and noisy targets on dense points. Merge or thin the points, ask for a finite time, or raise "
                "tolerance to accept a least-squares fit. On a line, linear_spline and cubic_spline are exact."
            )

    def _remaining(self, time: float) -> Tensor:
        """``y − h`` on the training points."""
        return self._residual if time == 0 else self._misfit(self._progress(time))

    def _misfit(self, progress: Tensor) -> Tensor:
        rest = self._residual - self._gram @ self._modes.alpha(progress)
        return rest if self._free is None else rest - self._free @ self._fit_polynomial(self._free, rest)

    def _fit_polynomial(self, basis: Tensor, values: Tensor) -> Tensor:
        root = self._weights.sqrt()[:, None]
        return torch.linalg.lstsq(root * basis, root * values).solution

    def _evaluate(self, x: Tensor, progress: Tensor) -> Tensor:
        points, alpha = as_points(x), self._modes.alpha(progress)
        output = self._start(x) + self._kernel.product(points, self._x)(alpha)
        if self._free is not None:
            output += self._polynomials(points) @ self._fit_polynomial(self._free, self._residual - self._gram @ alpha)
        return output

    def _polynomials(self, points: Tensor) -> Tensor:
        """The monomials of the kernel's null space, in coordinates centred on the data."""
        centre = self._x.mean(0)
        scaled = (points - centre) / (float((self._x - centre).abs().max()) or 1.0)
        powers = (itertools.combinations_with_replacement(range(points.shape[1]), k) for k in range(self._degree + 1))
        return torch.stack([scaled[:, list(axes)].prod(1) for axes in itertools.chain(*powers)], dim=1)


def _density(weights: Tensor | None, points: Tensor) -> Tensor:
    density = torch.ones_like(points[:, 0]) if weights is None else torch.as_tensor(weights).to(points).flatten()
    if len(density) != len(points) or not bool((density >= 0).all()) or not 0 < float(density.sum()) < math.inf:
        raise UsageError(f"weights must be {len(points)} finite numbers, none negative and not all zero.")
    return density / density.sum()
