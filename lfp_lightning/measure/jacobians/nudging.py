"""Tell where the inputs lie in a tensor, and whether they stay apart, by moving one of them and watching the rest."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from lfp_lightning.core.devices import in_float64
from lfp_lightning.core.errors import NotApplicableError


def refuse_mixed_rows(function: Callable[[Tensor], Tensor], state: Tensor) -> None:
    """Raise if other rows' outputs depend on the first row. Unlike a nudge, a derivative is not misled by noise."""
    state = state.detach().clone().requires_grad_()
    with torch.enable_grad():
        output = function(state.clone())
        if len(output) == len(state):
            if not output.requires_grad:
                return
            others = output[1:].flatten()
            (gradient,) = torch.autograd.grad(others, state, _uneven(others), materialize_grads=True)
            if not gradient[0].nan_to_num().any():
                return
    raise NotApplicableError(
        "The output for one input depends on the other inputs of its batch, so an input has no exponents of its own. "
        "The usual causes are BatchNorm without running statistics and a first axis that is not the batch."
    )


def nudge(state: Tensor) -> Tensor:
    """A copy in which the first input alone has moved, by an uneven factor that no normalisation undoes."""
    nudged = state.clone()
    nudged[0] *= _uneven(state[0])
    return nudged


def _uneven(like: Tensor) -> Tensor:
    return (0.8 + 0.2 * torch.arange(1, like.numel() + 1, device=like.device).cos()).view(like.shape).to(like.dtype)


def row_axis(value: Tensor, nudged: Tensor, n: int) -> int | None:
    """The first axis of length ``n`` along which nudging the first input has left the other entries alone."""
    if value.shape == nudged.shape:
        for axis, size in enumerate(value.shape):
            if size == n and close(value.narrow(axis, 1, n - 1), nudged.narrow(axis, 1, n - 1)):
                return axis
    return None


def close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if torch.equal(first, second):
        return True
    first, second = in_float64(first).nan_to_num(0, 0, 0), in_float64(second).nan_to_num(0, 0, 0)
    return bool((first - second).norm() <= 1e-5 * first.norm())


def same_noise(x: Tensor) -> AbstractContextManager[None]:
    """A context after which the same random numbers are drawn again as inside it."""
    return torch.random.fork_rng([] if x.device.type == "cpu" else [x.device], device_type=x.device.type)
