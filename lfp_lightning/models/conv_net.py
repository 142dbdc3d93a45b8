"""The small convolutional network of the CIFAR-10 experiment."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from lfp_lightning.core.errors import UsageError
from lfp_lightning.models.base import SupervisedModule


class _Pixels(nn.Module):
    """Standardise images, and store them with channels innermost, where convolution and pooling are fastest."""

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, x: Tensor) -> Tensor:
        # `contiguous(memory_format=...)` does the same, but not under vmap.
        return ((x - self.mean) / self.std).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


class ConvNet(SupervisedModule):
    """A small convolutional network, f(x) = W flatten(B₂(B₁(x))) + b.

    Each block B is a 3×3 convolution, 2×2 max-pooling and a ReLU.

    Args:
        input_shape: ``(channels, height, width)`` of one image.
        channels: The output channels of each block.
        pixel_mean: Subtracted from every input first. The default suits photographs scaled to [0, 1].
        pixel_std: What the result is divided by.
        **kwargs: The outputs, task and optimizer, as in :class:`SupervisedModule`.

    Example:
        >>> import torch
        >>> ConvNet(out_features=10, task="classification")(torch.zeros(5, 3, 32, 32)).shape
        torch.Size([5, 10])
    """

    def __init__(
        self,
        input_shape: Sequence[int] = (3, 32, 32),
        *,
        channels: Sequence[int] = (32, 64),
        pixel_mean: float = 0.5,
        pixel_std: float = 0.25,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        if len(input_shape) != 3:
            raise UsageError(
                f"ConvNet needs images of shape (channels, height, width), and the inputs have shape "
                f"{tuple(input_shape)}. Use MLP, DeepNarrowNet or TwoLayerNet for these."
            )
        if not channels or min(channels) < 1:
            raise UsageError(f"channels must list at least one positive count, not {list(channels)}.")
        if not pixel_std > 0:
            raise UsageError(f"pixel_std must be positive, not {pixel_std}.")
        colours, height, width = input_shape
        shrink = 2 ** len(channels)
        if min(height, width) < shrink:
            raise UsageError(
                f"ConvNet halves its images {len(channels)} times, so they must be at least {shrink} × {shrink}, and "
                f"they are {height} × {width}. List fewer channels, or use MLP."
            )
        self.layers = nn.Sequential(_Pixels(pixel_mean, pixel_std))
        for fan_in, fan_out in pairwise([colours, *channels]):
            # Pooling commutes with ReLU, and leaves it a quarter of the work.
            self.layers.extend([nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()])
        features = channels[-1] * (height // shrink) * (width // shrink)
        self.layers.extend([nn.Flatten(), nn.Linear(features, self.out_features)])

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)
