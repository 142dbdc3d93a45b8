"""Forward-mode rules where torch has none, or a slow one.

torch's rule for a convolution also convolves the zero tangent of the input images, and its rule for pooling copies
channels-last tensors. On a small ConvNet those two are a third of a linearised step.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.overrides import TorchFunctionMode


class TangentRules(TorchFunctionMode):
    """The faster rules give tangents that cannot be differentiated, so they are left out when that is needed."""

    def __init__(self, *, differentiable: bool) -> None:
        super().__init__()
        self._differentiable = differentiable

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._weight_norm:
            direction, length, dim = args
            return direction * (length / torch.norm_except_dim(direction, 2, dim))
        if self._differentiable:
            return func(*args, **kwargs)
        if func in (F.conv1d, F.conv2d, F.conv3d) and len(args) >= 3:
            return _convolution(func, *args, **kwargs)
        if func is F.max_pool2d and args and args[0].ndim == 4 and args[0].stride(1) == 1:
            return _channels_last_max_pool(*args, **kwargs)
        return func(*args, **kwargs)


def _convolution(
    convolve: Callable, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    (x_value, dx), (weight_value, dweight) = unpack_dual(x), unpack_dual(weight)
    if dweight is None:
        return convolve(x, weight, bias, *args, **kwargs)
    bias_value, dbias = (None, None) if bias is None else unpack_dual(bias)
    value = convolve(x_value, weight_value, bias_value, *args, **kwargs)
    with torch.no_grad():
        tangent = convolve(x_value, dweight, dbias, *args, **kwargs)
        if dx is not None:
            tangent += convolve(dx, weight_value, None, *args, **kwargs)
    return make_dual(value, tangent)


def _channels_last_max_pool(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x_value, dx = unpack_dual(x)
    value, winners = F.max_pool2d_with_indices(x_value, *args, **kwargs)
    if dx is None:
        return value
    pixels, index = (tensor.permute(0, 2, 3, 1).flatten(1, 2) for tensor in (dx.detach(), winners))
    return make_dual(value, pixels.gather(1, index).unflatten(1, value.shape[2:]).permute(0, 3, 1, 2))
