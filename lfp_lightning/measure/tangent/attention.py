"""Attention that has forward-mode derivatives, and yet drops what the run's fused kernel drops.

A fused kernel draws its dropout mask inside itself, so torch's plain kernel would drop other weights from the same
seed. The mask does not depend on the values, so it can be read off the fused kernel: with equal scores and columns of
the identity for values, the output is not zero exactly where a weight is kept.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_attend = F.scaled_dot_product_attention
_float16_run = ContextVar("float16_run", default=False)
_BACKENDS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


@contextmanager
def beside_float16() -> Iterator[None]:
    """Say that the run autocasts to float16 although the caller does not, since the kernel depends on the dtype."""
    token = _float16_run.set(True)
    try:
        yield
    finally:
        _float16_run.reset(token)


@contextmanager
def with_the_runs_masks() -> Iterator[None]:
    """A context in which attention drops the weights that the run's own kernel would drop.

    Enter it while the run's own kernels are still chosen, before ``differentiable``.
    """
    outer = F.scaled_dot_product_attention
    if outer is _attend:
        backends = [backend for backend, is_enabled in _BACKENDS.items() if is_enabled()]
        # Replaced by name, because a mode never sees the call that MultiheadAttention makes.
        F.scaled_dot_product_attention = partial(_attention, backends)  # type: ignore[assignment]
    try:
        yield
    finally:
        F.scaled_dot_product_attention = outer


def _attention(
    backends: list[SDPBackend], query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, **options: Any,
) -> Tensor:  # fmt: skip
    if not 0 < dropout_p < 1 or query.is_cpu or backends == [SDPBackend.MATH]:
        return _attend(query, key, value, attn_mask, dropout_p, is_causal, **options)
    kept = _kept(backends, query, key, value, attn_mask, dropout_p, is_causal, options)
    if options.get("enable_gqa"):
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = query @ key.mT * (options.get("scale") or 1 / math.sqrt(query.shape[-1]))
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(), -math.inf)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    attends = (scores > -math.inf).any(-1, keepdim=True)  # torch gives a wholly masked row no weights, and not NaN
    weights = scores.where(attends, 0.0).softmax(-1) * (kept & attends) / (1 - dropout_p)
    return weights.to(value.dtype) @ value


def _kept(
    backends: list[SDPBackend], query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float,
    is_causal: bool, options: dict[str, Any],
) -> Tensor:  # fmt: skip
    """Which weights the run's kernel keeps, (..., queries, keys). The generator moves on as by one call of it."""
    device, (keys, width) = query.device, value.shape[-2:]
    generator = torch.get_device_module(device)
    state, parts = generator.get_rng_state(device), []
    precision = torch.autocast(device.type, torch.float16) if _float16_run.get() else nullcontext()

    def blank(like: Tensor) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=device, requires_grad=like.requires_grad)

    if attn_mask is not None:
        attn_mask = ~blank(attn_mask) if attn_mask.dtype == torch.bool else blank(attn_mask)
    with sdpa_kernel(backends), precision:
        for first in range(0, keys, width):
            generator.set_rng_state(state, device)
            columns = torch.arange(keys, device=device)[:, None] == torch.arange(first, first + width, device=device)
            output = _attend(
                blank(query), blank(key), blank(value) + columns, attn_mask, dropout_p, is_causal, **options
            )
            parts.append(output > 0)
    return torch.cat(parts, -1)[..., :keys]
