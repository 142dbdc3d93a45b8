"""A network as a dynamical system: a first state, and layers that each map one state to the next."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.internals import FORWARD_HOOKS

Layer = Callable[[Tensor], object]  # a tensor, or a tuple that starts with one

WHOLE_MODEL = "whole model"
_ELEMENTWISE = (
    nn.ELU,
    nn.GELU,
    nn.Hardtanh,
    nn.Identity,
    nn.LeakyReLU,
    nn.ReLU,
    nn.Sigmoid,
    nn.SiLU,
    nn.Softplus,
    nn.Tanh,
)


@dataclass
class LayerChain:
    """The states h₀ = ``start`` and hₗ = ``layers[l − 1](hₗ₋₁)``, each with one row per input.

    Attributes:
        start: The first state, of shape ``(n, ...)``.
        layers: Modules or functions, each from one tensor to the next.
        names: One label per layer; by default its index.
        weights: The weight matrices and convolution kernels; by default those of the layers that are modules.
        notes: What a reader should know about how the layers were chosen.
        castable: False where the layers run code whose precision cannot be changed from outside.
    """

    start: Tensor
    layers: Sequence[Layer]
    names: Sequence[str] = ()
    weights: Sequence[Tensor] = ()
    notes: list[str] = field(default_factory=list)
    castable: bool = True

    def __post_init__(self) -> None:
        self.layers = list(self.layers)
        if not self.layers:
            raise UsageError("There are no layers to measure. Pass at least one.")
        self.names = list(self.names) or [str(index) for index in range(len(self.layers))]
        self.weights = list(self.weights) or weights_of(self.layers)


class OffersLayers(Protocol):
    """A model that says itself which of its layers make up the dynamical system."""

    def layer_chain(self, x: Tensor) -> LayerChain:
        """The chain that the inputs ``x`` pass through."""


@dataclass
class Dense:
    """A dense layer h ↦ σ(W h + b), with σ acting on each unit alone, whose Jacobian is known in closed form."""

    weight: Tensor
    bias: Tensor | None
    activation: Callable[[Tensor], Tensor]

    def __call__(self, state: Tensor) -> Tensor:
        return self.activation(F.linear(state, *self.parameters_in(state.dtype)))

    def parameters_in(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        if self.weight.dtype == dtype:
            return self.weight, self.bias
        return self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype)


def _is_altered(module: nn.Module) -> bool:
    return any(hooks.of(module) for hooks in FORWARD_HOOKS) or "forward" in vars(module)


def as_dense(layer: Layer) -> Dense | None:
    """The layer as a :class:`Dense`, if it is exactly that: no subclass, hook or patch that might change it."""
    dense = _dense_module(layer) if isinstance(layer, nn.Module) else layer
    if isinstance(dense, Dense) and {type(dense.weight), type(dense.bias)} <= {Tensor, nn.Parameter, NoneType}:
        return dense
    return None


def _dense_module(layer: nn.Module) -> Dense | None:
    linear, *rest = list(layer) if type(layer) is nn.Sequential and len(layer) else [layer]
    activation = rest[0] if rest else nn.Identity()
    if len(rest) > 1 or type(linear) is not nn.Linear or type(activation) not in _ELEMENTWISE:
        return None
    if any(map(_is_altered, [layer, linear, activation])):
        return None
    return Dense(linear.weight, linear.bias, torch.tanh if type(activation) is nn.Tanh else activation)


def weights_of(layers: Iterable[object]) -> list[Tensor]:
    """Each matrix or kernel of the modules among ``layers``, once."""
    owned = (
        [layer.weight] if isinstance(layer, Dense) else layer.parameters() if isinstance(layer, nn.Module) else ()
        for layer in layers
    )
    return list(dict.fromkeys(weight for parameters in owned for weight in parameters if weight.ndim > 1))


def apply_layer(layer: Layer, state: Tensor) -> Tensor:
    """The next state. The layer gets a copy, since it may work in place; of several outputs the first is the state."""
    output = layer(state.clone())
    output = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(output, Tensor):
        raise UsageError(f"A layer must return a tensor, and one returned {type(output).__name__}.")
    if output.shape[:1] != state.shape[:1]:
        raise UsageError(
            f"A layer must keep one row per input on its first axis, and one turned shape {tuple(state.shape)} into "
            f"{tuple(output.shape)}."
        )
    return output
