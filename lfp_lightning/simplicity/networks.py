"""Many random networks of one architecture, held and evaluated together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.theory.gaussian_process import WideKernels, wide_kernels
from lfp_lightning.theory.nonlinearities import ActivationName, activation_module

Seed = int | torch.Generator


@dataclass(frozen=True)
class NetworkPrior:
    """A Gaussian prior over networks of one architecture.

    The layers are hₗ = σ(gainₗ Wₗ hₗ₋₁ / √fan-in + bias_stdₗ bₗ), with every entry of W and b standard normal.

    Attributes:
        widths: The sizes of the input, of each hidden layer and of the output.
        activation: σ.
        gain: One value, or one for each layer.
        bias_std: Likewise.
        activate_output: Whether the last layer has σ too.
        linear_layers: How many of the first layers have no σ: the prologue of Theorem 3.

    Example:
        >>> networks = NetworkPrior([2, 8, 8, 1], activation="tanh").sample(1000)
        >>> networks(torch.ones(5, 2)).shape
        torch.Size([1000, 5, 1])
    """

    widths: Sequence[int]
    _: KW_ONLY
    activation: ActivationName = "relu"
    gain: float | Sequence[float] = 1.0
    bias_std: float | Sequence[float] = 0.0
    activate_output: bool = False
    linear_layers: int = 0

    def __post_init__(self) -> None:
        if len(self.widths) < 2 or min(self.widths) < 1:
            raise UsageError(f"widths must list the input's size and at least one layer's, not {list(self.widths)}.")
        if len(self.gains) != self.depth or len(self.bias_stds) != self.depth:
            raise UsageError(f"gain and bias_std must each be one number, or one for each of the {self.depth} layers.")
        activation_module(self.activation)

    @property
    def depth(self) -> int:
        return len(self.widths) - 1

    @cached_property
    def gains(self) -> list[float]:
        return self._per_layer(self.gain)

    @cached_property
    def bias_stds(self) -> list[float]:
        return self._per_layer(self.bias_std)

    @cached_property
    def layer_sizes(self) -> list[int]:
        """The number of parameters in each layer. One whose ``bias_std`` is 0 has no biases."""
        shapes = zip(pairwise(self.widths), self.bias_stds, strict=True)
        return [(fan_in + bool(bias_std)) * fan_out for (fan_in, fan_out), bias_std in shapes]

    def sample(self, count: int, *, seed: Seed = 0, dtype: torch.dtype = torch.float32) -> "Networks":
        """Independent networks, on the CPU, or on the device of a generator given as ``seed``."""
        generator = as_generator(seed, torch.device("cpu"))
        shape = (count, sum(self.layer_sizes))
        return Networks(self, torch.randn(shape, generator=generator, dtype=dtype, device=generator.device))

    def kernels(self, x: Tensor) -> WideKernels:
        """The kernels of this architecture as its hidden layers grow infinitely wide."""
        if self.activate_output or self.linear_layers:
            raise UsageError("The wide limit needs a linear readout and no linear prologue.")
        return wide_kernels(x, self.gains, self.bias_stds, self.activation)

    def _per_layer(self, value: float | Sequence[float]) -> list[float]:
        values = torch.as_tensor(value, dtype=torch.float64)
        return values.tolist() if values.ndim else [values.item()] * self.depth


@dataclass(frozen=True)
class Networks:
    """Networks of one prior. ``parameters``, of shape ``(count, P)``, holds each layer's W and then b, unscaled."""

    prior: NetworkPrior
    parameters: Tensor

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, index: int | slice | Tensor) -> "Networks":
        return Networks(self.prior, self.parameters[index].reshape(-1, self.parameters.shape[1]))

    def __call__(self, x: Tensor) -> Tensor:
        """Every network's output on the inputs ``(s, d)``, of shape ``(count, s, outputs)``."""
        for state in self.states(x):
            output = state
        return output

    def states(self, x: Tensor) -> Iterator[Tensor]:
        """Each layer's output in turn, of shape ``(count, s, width)``."""
        if x.ndim != 2 or x.shape[1] != self.prior.widths[0]:
            raise UsageError(f"x must have shape (s, {self.prior.widths[0]}), and has {tuple(x.shape)}.")
        state = x.to(self.parameters).expand(len(self), -1, -1)
        for layer in self.layers():
            yield (state := layer(state))

    def layers(self, activated: bool = True) -> list[Callable[[Tensor], Tensor]]:
        """Functions of states ``(count, s, width)``, one row per network, as :func:`lyapunov_exponents` takes them."""
        prior, function = self.prior, activation_module(self.prior.activation)
        nonlinear = range(prior.linear_layers, prior.depth - (not prior.activate_output)) if activated else ()
        return [
            partial(self._apply, index, own, function if index in nonlinear else None)
            for index, own in enumerate(self.parameters.split(prior.layer_sizes, dim=1))
        ]

    def _apply(self, index: int, own: Tensor, function: Callable[[Tensor], Tensor] | None, state: Tensor) -> Tensor:
        fan_in, fan_out = self.prior.widths[index : index + 2]
        weight, bias = own.split([fan_in * fan_out, own.shape[1] - fan_in * fan_out], dim=1)
        state = state * (self.prior.gains[index] / math.sqrt(fan_in))
        weight = weight.unflatten(1, (fan_in, fan_out))
        # A batched matrix product has a fixed cost per network, which dwarfs the arithmetic of a thin layer.
        if fan_in == 1:
            state = state * weight
        elif fan_out == 1:
            state = (state * weight.mT).sum(2, keepdim=True)
        else:
            state = state @ weight
        if bias.shape[1]:
            state = state.add(bias[:, None], alpha=self.prior.bias_stds[index])
        return function(state) if function else state


def as_generator(seed: Seed, device: torch.device) -> torch.Generator:
    return seed if isinstance(seed, torch.Generator) else torch.Generator(device).manual_seed(seed)
