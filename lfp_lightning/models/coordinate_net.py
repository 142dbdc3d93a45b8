"""A network from coordinates to values, whose one scale sets how fine a detail it can learn."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lfp_lightning.core.errors import UsageError
from lfp_lightning.models.base import SupervisedModule

_DEFAULT_SCALES = {"siren": 30.0, "fourier": 3.0}
# A SIREN's later layers keep this factor whatever the first one's, so that `scale` does not change their learning rate.
_HIDDEN_OMEGA = 30.0


class Sine(nn.Module):
    """The activation sin(ω x)."""

    def __init__(self, omega: float) -> None:
        super().__init__()
        self.omega = omega

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(self.omega * x)


class FourierFeatures(nn.Module):
    """Random Fourier features (cos 2πBx, sin 2πBx), for a fixed B with ``count`` rows of N(0, σ²)."""

    frequencies: Tensor

    def __init__(self, in_features: int, count: int, sigma: float) -> None:
        super().__init__()
        self.register_buffer("frequencies", 2 * math.pi * sigma * torch.randn(in_features, count))

    def forward(self, x: Tensor) -> Tensor:
        phase = x @ self.frequencies
        return torch.cat([phase.cos(), phase.sin()], dim=-1)


class CoordinateNet(SupervisedModule):
    """A SIREN, or a ReLU network on random Fourier features, for inputs in about [−1, 1].

    Args:
        in_features: The number of coordinates.
        kind: ``"siren"`` or ``"fourier"``.
        scale: The SIREN's first-layer ω₀, by default 30; or the features' σ in cycles per input unit, by default 3.
            Too low a scale blurs, and too high a one invents detail between the training points.
        hidden: The width of each hidden layer. There are as many Fourier frequencies as the first has units.
        **kwargs: The outputs, task and optimizer, as in :class:`SupervisedModule`.

    Example:
        >>> CoordinateNet(2, hidden=[16, 16], out_features=3)(torch.zeros(5, 2)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self,
        in_features: int = 2,
        *,
        kind: Literal["siren", "fourier"] = "siren",
        scale: float | None = None,
        hidden: Sequence[int] = (128, 128, 128),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        if kind not in _DEFAULT_SCALES:
            raise UsageError(f"kind must be 'siren' or 'fourier', not {kind!r}.")
        self.scale = _DEFAULT_SCALES[kind] if scale is None else scale
        if not 0 < self.scale < math.inf:
            raise UsageError(f"scale must be a positive number, not {scale}.")
        if not hidden or min(in_features, *hidden) < 1:
            raise UsageError(
                f"There must be a hidden layer, and in_features and every width must be at least 1; they are "
                f"{in_features} and {list(hidden)}."
            )
        self.layers = nn.Sequential(nn.Flatten())
        if kind == "fourier":
            self.layers.append(FourierFeatures(in_features, hidden[0], self.scale))
            for fan_in, fan_out in pairwise([2 * hidden[0], *hidden]):
                self.layers.extend([nn.Linear(fan_in, fan_out), nn.ReLU()])
            self.layers.append(nn.Linear(hidden[-1], self.out_features))
        else:
            self.layers.extend([_uniform_layer(in_features, hidden[0], 1 / in_features), Sine(self.scale)])
            for fan_in, fan_out in pairwise([*hidden, self.out_features]):
                layer = _uniform_layer(fan_in, fan_out, math.sqrt(6 / fan_in) / _HIDDEN_OMEGA)
                self.layers.extend([layer, Sine(_HIDDEN_OMEGA)])
            del self.layers[-1]

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def _uniform_layer(fan_in: int, fan_out: int, bound: float) -> nn.Linear:
    layer = nn.Linear(fan_in, fan_out)
    nn.init.uniform_(layer.weight, -bound, bound)
    return layer
