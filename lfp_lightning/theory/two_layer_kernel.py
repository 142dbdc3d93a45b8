"""Eq. 8 and its relatives: the kernel that an infinitely wide two-layer network trains by."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.theory.kernel import Kernel, as_points, magnitudes_of, require_positive
from lfp_lightning.theory.products import LineProduct, Product
from lfp_lightning.theory.relu_average import (
    Moments,
    gaussian_bias_block,
    gaussian_bias_nodes,
    uniform_bias_block,
    uniform_bias_terms,
)
from lfp_lightning.theory.smooth_average import SIGMOIDALS, radius_rule, smooth_block, smooth_line_gamma, smooth_terms

Activation = Literal["relu", "tanh", "sigmoid"]
Magnitudes = Literal["fixed", "gaussian"]
Biases = Literal["uniform", "gaussian"]

_MIN_ENTRIES_FOR_PREFIX_SUMS = 2**18
_MAX_QUADRATURE_TERMS = 1e11  # a minute or two on one core
_COST_OF_A_GAUSSIAN_NODE = 20  # in terms of the smooth quadrature


@dataclass(frozen=True)
class TwoLayerKernel(Kernel):
    """The tangent kernel of the two-layer network of Eq. 5, at infinite width.

    It is ``K(x, x′) = ⟨∇f(x)·∇f(x′)⟩`` for one neuron ``f = a σ(w·x + ‖w‖ c)`` at initialisation, with its absolute
    time scale, in any input dimension. For ReLU with uniform biases it is a closed form; the other cases use
    quadratures that are good to about 10⁻⁷.

    Args:
        a_scale: The root mean square of a.
        w_scale: The root mean square of r = ‖w‖. Directions are uniform on the sphere.
        bias_range: c is uniform on ``[−bias_range, bias_range]``, or has this standard deviation if Gaussian.
        activation: σ.
        magnitudes: Whether |a| and r are fixed, or a and w are Gaussian.
        biases: The distribution of c.
        rotation: Keep the term that comes from the rotation of w, which Eq. 8 drops. It is zero on a line.

    Example:
        >>> kernel = TwoLayerKernel(a_scale=1.0, w_scale=1.0, bias_range=2.0)
        >>> round(kernel(torch.tensor([0.3]), torch.tensor([-0.5])).item(), 4)
        1.6047
    """

    a_scale: float
    w_scale: float
    bias_range: float
    _: KW_ONLY
    activation: Activation = "relu"
    magnitudes: Magnitudes = "fixed"
    biases: Biases = "uniform"
    rotation: bool = True

    def __post_init__(self) -> None:
        require_positive(a_scale=self.a_scale, w_scale=self.w_scale, bias_range=self.bias_range)
        for name, choices in (("activation", Activation), ("magnitudes", Magnitudes), ("biases", Biases)):
            if getattr(self, name) not in get_args(choices):
                raise UsageError(f"{name} must be one of {get_args(choices)}, but is {getattr(self, name)!r}.")

    @property
    def _closed_form(self) -> bool:
        return self.activation == "relu" and self.biases == "uniform"

    @property
    def _moments(self) -> Moments:
        a2, r2 = self.a_scale**2, self.w_scale**2
        return Moments(cubic=a2 + r2, linear=a2 * r2, rotation=a2 if self.rotation else 0.0)

    def _radii(self, dimension: int) -> list[tuple[float, float]]:
        return radius_rule(self.w_scale, self.magnitudes == "gaussian", dimension)

    def check_inputs(self, x: Tensor) -> None:
        super().check_inputs(x)
        reach = float(as_points(x).norm(dim=1).max())
        if self._closed_form and reach > self.bias_range * (1 + 1e-6):
            raise NotApplicableError(
                f"The closed-form kernel needs bias_range ≥ max ‖x‖, but bias_range is {self.bias_range:g} and the "
                f"inputs reach {reach:.4g}. Centre and scale the inputs, or raise bias_range."
            )

    def check_cost(self, x: Tensor, x2: Tensor) -> None:
        if self._closed_form:
            return
        points = torch.cat([as_points(x), as_points(x2)])
        reach, d = float(points.norm(dim=1).max()), points.shape[1]
        if self.activation == "relu":
            terms = _COST_OF_A_GAUSSIAN_NODE * math.prod(gaussian_bias_nodes(reach, d, self.bias_range))
        else:
            shape = SIGMOIDALS[self.activation]
            terms = smooth_terms(shape, self._radii(d), reach, d, self.bias_range, self.biases == "gaussian")
        # Each point's own features cost as much as some hundred pairs.
        if (total := terms * (len(x) + 100) * (len(x2) + 100)) > _MAX_QUADRATURE_TERMS:
            raise NotApplicableError(
                f"The kernel for {self.activation} with {self.biases} biases is a quadrature, which would sum "
                f"{total:.1e} terms on these points, and the limit is {_MAX_QUADRATURE_TERMS:.0e}. Use fewer points, "
                "a smaller w_scale, or ReLU with uniform biases."
            )

    def block(self, x: Tensor, x2: Tensor) -> Tensor:
        if self.activation == "relu":
            average = uniform_bias_block if self._closed_form else gaussian_bias_block
            return average(x, x2, self._moments, self.bias_range)
        return smooth_block(
            x,
            x2,
            SIGMOIDALS[self.activation],
            self._radii(x.shape[1]),
            a_scale=self.a_scale,
            bias_range=self.bias_range,
            gaussian_bias=self.biases == "gaussian",
            rotation=self.rotation,
        )

    def product(self, x: Tensor, centres: Tensor) -> Product:
        if self._closed_form and as_points(x).shape[1] == 1 and len(x) * len(centres) >= _MIN_ENTRIES_FOR_PREFIX_SUMS:
            x, centres = self._checked(x, centres)
            return LineProduct(x, centres, **uniform_bias_terms(self._moments, self.bias_range, 1))
        return super().product(x, centres)

    def gamma(self, frequencies: Tensor, in_features: int = 1) -> Tensor:
        """Eq. 8 with its constant factor for ReLU, and its exponential counterpart for tanh and sigmoid.

        As in the paper, this is the limit of widely spread biases, and leaves out the rotation term.
        """
        xi, d = magnitudes_of(frequencies), in_features
        if self.activation == "relu":
            line = self._moments.cubic / xi**4 + self._moments.linear / xi**2
        else:
            line = smooth_line_gamma(xi, SIGMOIDALS[self.activation], self._radii(d), self.a_scale)
        density = 1 / (self.bias_range * (2 if self.biases == "uniform" else math.sqrt(2 * math.pi)))
        # A neuron's spectrum lies on the line through w, and those lines spread over a sphere of radius ‖ξ‖.
        spread = (d - 1) * math.log(2 * math.pi) + math.lgamma(d / 2) - d / 2 * math.log(math.pi)
        return density * line * torch.exp(spread - torch.xlogy(d - 1, xi))
