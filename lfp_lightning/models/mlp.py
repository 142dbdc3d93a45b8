"""A plain multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from torch import Tensor, nn

from lfp_lightning.core.errors import UsageError
from lfp_lightning.models.base import SupervisedModule

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "gelu": nn.GELU}


class MLP(SupervisedModule):
    """A multilayer perceptron, by default the 10-500-100-1 network of the parity experiment.

    With two hidden layers it is f(x) = W₃ σ(W₂ σ(W₁x + b₁) + b₂) + b₃.

    Args:
        in_features: The number of inputs. Images are flattened.
        hidden: The width of each hidden layer; none gives a linear model.
        activation: σ.
        **kwargs: The outputs, task and optimizer, as in :class:`SupervisedModule`.

    Example:
        >>> import torch
        >>> MLP(3, hidden=[8], out_features=2)(torch.zeros(5, 3)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        in_features: int = 10,
        *,
        hidden: Sequence[int] = (500, 100),
        activation: Literal["relu", "tanh", "sigmoid", "gelu"] = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        widths = [in_features, *hidden]
        if min(widths) < 1:
            raise UsageError(f"in_features and every hidden width must be at least 1, and they are {widths}.")
        if activation not in _ACTIVATIONS:
            raise UsageError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}.")
        self.layers = nn.Sequential(nn.Flatten())
        for fan_in, fan_out in pairwise(widths):
            self.layers.extend([nn.Linear(fan_in, fan_out), _ACTIVATIONS[activation]()])
        self.layers.append(nn.Linear(widths[-1], self.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)
