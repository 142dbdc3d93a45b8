"""The benchmark's networks. The last of each problem was not used to set the diagnosis's thresholds."""

import math
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn

from lfp_lightning.models import CoordinateNet
from lfp_lightning.models.coordinate_net import Sine

LOOKBACK, HORIZON = 72, 48


def perceptron(widths: list[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    layers = [part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), activation())]
    return nn.Sequential(*layers[:-1])


def scaled_perceptron(scale: float, activation: Callable[[], nn.Module]) -> nn.Sequential:
    """From one input, with the first layer's weights and biases uniform on ±``scale``."""
    network = perceptron([1, 32, 32, 1], activation)
    for weights in network[0].parameters():
        nn.init.uniform_(weights, -scale, scale)
    return network


class FilterNet(nn.Module):
    """A multiplicative filter network: each layer is multiplied by sines of the input, of frequency up to ``scale``."""

    def __init__(self, scale: float, width: int = 64) -> None:
        super().__init__()
        self.filters = nn.ModuleList(nn.Linear(2, width) for _ in range(3))
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head = nn.Linear(width, 1)
        for name, weights in self.filters.named_parameters():
            bound = scale / 3 if name.endswith("weight") else math.pi
            nn.init.uniform_(weights, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.filters[0](x).sin()
        for layer, wave in zip(self.layers, self.filters[1:], strict=True):
            hidden = layer(hidden) * wave(x).sin()
        return self.head(hidden)


class BackcastNet(nn.Module):
    """Blocks that each explain part of the past and add to the forecast, as N-BEATS's do."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(perceptron([LOOKBACK, 96, 96, LOOKBACK + HORIZON], nn.ReLU) for _ in range(2))

    def forward(self, past: Tensor) -> Tensor:
        forecast = past.new_zeros(len(past), HORIZON)
        for block in self.blocks:
            backcast, part = block(past).split([LOOKBACK, HORIZON], dim=1)
            past, forecast = past - backcast, forecast + part
        return forecast


def at_resolution(network: nn.Module, share: float) -> nn.Module:
    """The network with its forecast averaged down to ``share`` of its steps, and interpolated back up."""
    if share >= 1:
        return network
    coarse = [nn.AdaptiveAvgPool1d(round(share * HORIZON)), nn.Upsample(HORIZON, mode="linear")]
    return nn.Sequential(network, nn.Unflatten(1, (1, HORIZON)), *coarse, nn.Flatten())


def convolutional() -> nn.Sequential:
    stem = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*stem, perceptron([16 * 36, 64, 10], nn.ReLU))


# Each takes a scale. Those of the image networks are matched, so that one number means about the same bandwidth.
NETWORKS: dict[str, dict[str, Callable[[float], nn.Module]]] = {
    "image": {
        "siren": lambda scale: CoordinateNet(scale=scale, hidden=[64, 64]).layers,
        "fourier": lambda scale: CoordinateNet(kind="fourier", scale=scale / 12, hidden=[64, 64]).layers,
        "filter": FilterNet,
    },
    "pinn": {
        "tanh": lambda scale: scaled_perceptron(scale, nn.Tanh),
        "sine": lambda scale: scaled_perceptron(scale, lambda: Sine(1.0)),
    },
    "series": {
        "mlp": lambda scale: at_resolution(perceptron([LOOKBACK, 128, 128, HORIZON], nn.ReLU), scale),
        "backcast": lambda scale: at_resolution(BackcastNet(), scale),
    },
    "digits": {
        "mlp": lambda scale: perceptron([64, 128, 128, 10], nn.ReLU),
        "conv": lambda scale: convolutional(),
    },
}
