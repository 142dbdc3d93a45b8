"""Forward-mode (JVP) rules where torch has none, or a slow one.

torch's rules for a linear layer and a convolution also multiply tangents that are zero, those for the normalisations
take a dozen passes over the activations, and that for pooling copies channels-last tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from lfp_lightning.core.internals import WEIGHT_NORM
from lfp_lightning.measure.tangent.recurrent import RECURRENT_RULES


def _split(tensor: Tensor | None) -> tuple[Any, Tensor | None]:
    return (None, None) if tensor is None else unpack_dual(tensor)


def _affine(
    layer: Callable, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: object, **kw: object
) -> Tensor:
    (x, dx), (w, dw), (b, db) = _split(input), _split(weight), _split(bias)
    if dw is None and (dx is None or db is not None):
        return layer(input, weight, bias, *args, **kw)
    value = layer(x, w, b, *args, **kw)
    with torch.no_grad():
        parts = [
            layer(*part, *args, **kw)
            for part in ((x, dw, db), (dx, w, None))
            if part[0] is not None and part[1] is not None
        ]
        tangent = parts[0] if len(parts) == 1 else parts[0].add_(parts[1])
    return make_dual(value, tangent)


def _max_pool(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x, dx = unpack_dual(input)
    if dx is None or x.ndim != 4 or x.stride(1) != 1:
        return F.max_pool2d(input, *args, **kwargs)
    value, winners = F.max_pool2d_with_indices(x, *args, **kwargs)
    pixels, index = (tensor.permute(0, 2, 3, 1).flatten(1, 2) for tensor in (dx.detach(), winners))
    return make_dual(value, pixels.gather(1, index).unflatten(1, value.shape[2:]).permute(0, 3, 1, 2))


def _layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    (x, dx), (w, dw), (b, db) = _split(input), _split(weight), _split(bias)
    if dx is None or (w is not None and w.dtype != x.dtype) or torch.is_autocast_enabled(x.device.type):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    value, mean, scale = torch.native_layer_norm(x, normalized_shape, w, b, eps)
    with torch.no_grad():
        # The Jacobian of normalising is symmetric, so the fused backward kernel applies it.
        backward = torch.ops.aten.native_layer_norm_backward
        tangent = backward(dx, x, normalized_shape, mean, scale, None, None, [True, False, False])[0]
        tangent = tangent if w is None else tangent.mul_(w)
        tangent = tangent if dw is None else tangent.addcmul_((x - mean).mul_(scale), dw)
        tangent = tangent if db is None else tangent.add_(db)
    return make_dual(value, tangent)


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _dense_embedding(*args: Any, **kwargs: Any) -> Tensor:
    """``F.embedding`` with a dense gradient. A dual weight is a view, through which no sparse one passes."""
    kwargs["sparse"] = False
    return F.embedding(*args, **kwargs)


def batch_norm(
    tangents: Sequence[Tensor] | None, fast: bool, input: Tensor, running_mean: Tensor, running_var: Tensor,
    weight: Tensor | None = None, bias: Tensor | None = None, training: bool = False, momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    """``F.batch_norm``, whose running statistics have these ``tangents``.

    They are averages of activations, so they move with the weights to first order. Left at θ₀, they would open a gap
    in eval mode that the theory does not predict.
    """
    shape, (x, dx), (w, dw), (b, db) = (-1, *[1] * (input.ndim - 2)), _split(input), _split(weight), _split(bias)
    if not training:
        mean, variance = (running_mean, running_var)
        if tangents is not None:
            mean, variance = (
                make_dual(*pair) for pair in zip((mean.detach(), variance.detach()), tangents, strict=True)
            )
        gain = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * gain
        return torch.addcmul(shift.view(shape), input, gain.view(shape)).to(input.dtype)
    if dx is None:
        return F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    count, fast = x.numel() // x.shape[1], fast and (w is None or w.dtype == x.dtype)
    if fast:
        value, mean, scale = torch.native_batch_norm(x, w, b, running_mean, running_var, True, momentum, eps)
    else:
        value = F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    with torch.no_grad():
        if fast:
            # Symmetric again, and the kernel's sums for the weight and the bias are those that the statistics need.
            backward, ones = torch.ops.aten.native_batch_norm_backward, torch.ones_like(mean)
            tangent, along, total = backward(
                dx, x, ones if w is None else w, None, None, mean, scale, True, eps, [True] * 3
            )
            gain = torch.zeros_like(mean) if dw is None else dw * scale
            tangent.addcmul_(x, gain.view(shape)).add_(((0 if db is None else db) - mean * gain).view(shape))
            along = along / scale
        else:
            axes = [0, *range(2, x.ndim)]
            along, total = ((x - x.mean(axes, keepdim=True)) * dx).sum(axes), dx.sum(axes)
        for running, current in zip(tangents or (), (total / count, 2 * along / (count - 1)), strict=False):
            running += momentum * (current - running)
    return make_dual(value, tangent) if fast else value


EXACT_RULES: dict[Callable, Callable] = {
    F.embedding: _dense_embedding,
    WEIGHT_NORM.find(torch): _weight_norm,
    **RECURRENT_RULES,
}
# Their tangents cannot be differentiated, and are missing from a derivative that the model takes itself.
FAST_RULES: dict[Callable, Callable] = {
    **EXACT_RULES,
    **{layer: partial(_affine, layer) for layer in (F.linear, F.conv1d, F.conv2d, F.conv3d)},
    F.max_pool2d: _max_pool,
    F.layer_norm: _layer_norm,
}
