"""The activation functions of the deep narrow networks, by name."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn

from lfp_lightning.core.errors import UsageError

ActivationName = Literal["tanh", "hardtanh", "relu", "sigmoid", "linear"]
Activation = ActivationName | Callable[[Tensor], Tensor]

_MODULES = {"tanh": nn.Tanh, "hardtanh": nn.Hardtanh, "relu": nn.ReLU, "sigmoid": nn.Sigmoid, "linear": nn.Identity}


def activation_module(name: str) -> nn.Module:
    if name not in _MODULES:
        raise UsageError(f"activation must be one of {', '.join(_MODULES)}, not {name!r}.")
    return _MODULES[name]()


def activation_function(activation: Activation) -> Callable[[Tensor], Tensor]:
    return activation_module(activation) if isinstance(activation, str) else activation
