"""Kernels for a chosen γ(ξ): power laws, exponential decay, or any function. Add them to mix them."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import scipy.special
import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.theory.kernel import Kernel, as_points, distances, magnitudes_of, require_positive

_MAX_WAVES = 2**20


@dataclass(frozen=True)
class PowerLawKernel(Kernel):
    """The kernel of the power law ``γ = (‖ξ‖² + cutoff²)^(−exponent / 2)``, in any dimension below the exponent.

    With no cutoff this is the polyharmonic kernel ``±δ^(exponent − d)``, whose limit on a line is the linear spline for
    exponent 2 and the natural cubic spline for 4. Its γ(0) is infinite, so it has a flow but no stable steps. With a
    cutoff it is a Matérn kernel.

    Example:
        >>> mixture = 2 * PowerLawKernel(4) + PowerLawKernel(2)
        >>> mixture.gamma(torch.tensor([1.0, 2.0])).tolist()
        [3.0, 0.375]
    """

    exponent: float
    _: KW_ONLY
    cutoff: float = 0.0

    def __post_init__(self) -> None:
        require_positive(exponent=self.exponent)
        if not 0 <= self.cutoff < math.inf:
            raise UsageError(f"cutoff must be a frequency from 0 up, but is {self.cutoff}.")

    def gamma(self, frequencies: Tensor, in_features: int = 1) -> Tensor:
        return (magnitudes_of(frequencies).square() + self.cutoff**2) ** (-self.exponent / 2)

    def null_degree(self, in_features: int) -> int:
        return -1 if self.cutoff else math.floor((self.exponent - in_features) / 2)

    def check_inputs(self, x: Tensor) -> None:
        super().check_inputs(x)
        if self.exponent <= (d := as_points(x).shape[1]):
            raise UsageError(
                f"γ must fall faster than 1/ξ^{d} in {d} dimensions for h to have values at points, but the exponent "
                f"is {self.exponent:g}. Raise it, or use GammaKernel, which has a highest frequency."
            )

    def block(self, x: Tensor, x2: Tensor) -> Tensor:
        d, delta = x.shape[1], distances(x, x2)
        order = (self.exponent - d) / 2
        scale = math.exp(-d / 2 * math.log(4 * math.pi) - math.lgamma(self.exponent / 2))
        if self.cutoff:
            z = self.cutoff * delta
            bessel = z.new_tensor(scipy.special.kv(order, z.cpu().numpy()))
            # At δ = 0 the Bessel function is infinite and the product tends to Γ(order).
            profile = torch.where(bessel.isinf(), math.gamma(order), 2 * (z / 2) ** order * bessel)
            return scale * self.cutoff ** (-2 * order) * profile
        power = (delta / 2) ** (2 * order)
        if order == int(order):
            return scale * 2 * (-1) ** int(order + 1) / math.factorial(int(order)) * torch.xlogy(power, delta)
        return scale * math.gamma(-order) * power


@dataclass(frozen=True)
class ExponentialKernel(Kernel):
    """The kernel of ``γ = exp(−decay·‖ξ‖)``, the fall-off of a smooth activation, in any dimension."""

    decay: float

    def __post_init__(self) -> None:
        require_positive(decay=self.decay)

    def gamma(self, frequencies: Tensor, in_features: int = 1) -> Tensor:
        return torch.exp(-self.decay * magnitudes_of(frequencies))

    def block(self, x: Tensor, x2: Tensor) -> Tensor:
        half = (x.shape[1] + 1) / 2
        squares = distances(x, x2).square_().add_(self.decay**2)
        return self.decay * torch.exp(math.lgamma(half) - half * torch.log(math.pi * squares))


@dataclass(frozen=True)
class GammaKernel(Kernel):
    """The kernel of any γ, even an increasing one, on a periodic box.

    It is ``K = Σ γ(‖ξ‖) cos ξ·(x − x′) / period^d``, over the waves that fit the box. The number of waves grows as
    ``(period · max_frequency / π)^d``, so this is for one to three dimensions.

    Args:
        function: γ, from a tensor of ‖ξ‖ to rates from 0 up. If it is infinite at 0, the mean is learned at once.
        period: The side of the box. Unless the data is periodic, take several times its extent.
        max_frequency: Waves with a larger ‖ξ‖ are left out.

    Example:
        >>> rising = GammaKernel(lambda xi: xi**2, period=2 * math.pi, max_frequency=2)
        >>> round(rising(torch.zeros(1)).item() * math.pi, 6)
        5.0
    """

    function: Callable[[Tensor], Tensor]
    _: KW_ONLY
    period: float
    max_frequency: float

    def __post_init__(self) -> None:
        require_positive(period=self.period, max_frequency=self.max_frequency)

    def gamma(self, frequencies: Tensor, in_features: int = 1) -> Tensor:
        xi = magnitudes_of(frequencies)
        rates = torch.as_tensor(self.function(xi), dtype=torch.float64, device=xi.device).expand_as(xi)
        wrong = ~(rates >= 0) | (rates.isinf() & (xi > 0))
        if bool(wrong.any()):
            raise UsageError(f"γ must be a finite rate from 0 up, but γ({xi[wrong][0]:g}) is {rates[wrong][0]:g}.")
        return rates * (xi <= self.max_frequency * (1 + 1e-12))

    def null_degree(self, in_features: int) -> int:
        return 0 if bool(self.gamma(torch.zeros(1)).isinf()) else -1

    def check_inputs(self, x: Tensor) -> None:
        super().check_inputs(x)
        points = as_points(x)
        if (extent := float((points.amax(0) - points.amin(0)).max())) > self.period * (1 + 1e-6):
            raise UsageError(
                f"The inputs span {extent:.4g}, and would wrap around the period {self.period:g}. Raise it."
            )
        if (waves := (2 * self._harmonics + 1) ** points.shape[1]) > _MAX_WAVES:
            raise NotApplicableError(
                f"This box holds {waves:.3g} waves in {points.shape[1]} dimensions, and the limit is {_MAX_WAVES:,}. "
                "Lower period or max_frequency, or use PowerLawKernel or ExponentialKernel, which need no box."
            )

    @property
    def _harmonics(self) -> int:
        return math.floor(self.max_frequency * self.period / (2 * math.pi) + 1e-9)

    def block(self, x: Tensor, x2: Tensor) -> Tensor:
        d = x.shape[1]
        axis = torch.arange(-self._harmonics, self._harmonics + 1).to(x) * (2 * math.pi / self.period)
        lattice = torch.cartesian_prod(*[axis] * d).reshape(-1, d)
        # ξ and −ξ add the same cosine, so half of the lattice counts twice. It starts at ξ = 0, which counts once.
        waves = lattice[len(lattice) // 2 :]
        rates = 2 * self.gamma(waves.norm(dim=1)).nan_to_num(posinf=0.0) / self.period**d
        rates[0] /= 2
        block = x.new_zeros(len(x), len(x2))
        chunk = max(1, 2**20 // (len(x) + len(x2)))
        for part, rate in zip(waves[rates > 0].split(chunk), rates[rates > 0].split(chunk), strict=True):
            phase, phase2 = (x - x[0]) @ part.T, (x2 - x[0]) @ part.T
            block.addmm_(phase.cos() * rate, phase2.cos().T).addmm_(phase.sin() * rate, phase2.sin().T)
        return block
