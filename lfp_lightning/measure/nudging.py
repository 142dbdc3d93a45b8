"""Tell where the inputs lie in a tensor, and whether they stay apart, by moving one of them and watching the rest."""

from typing import Any

import torch
from torch import Tensor

MIXED_ROWS = (
    "The output for one input depends on the other inputs of its batch, so an input has no exponents of its own. "
    "The usual causes are BatchNorm without running statistics and a first axis that is not the batch."
)


def nudge(state: Tensor) -> Tensor:
    """A copy in which the first input alone has moved, by an uneven factor that no normalisation undoes."""
    nudged = state.clone()
    nudged[0] *= 0.8 + 0.2 * torch.arange(1, state[0].numel() + 1, device=state.device).cos().view_as(state[0])
    return nudged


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
    first, second = first.double().nan_to_num(0, 0, 0), second.double().nan_to_num(0, 0, 0)
    return bool((first - second).norm() <= 1e-5 * first.norm())


def same_noise(x: Tensor) -> Any:
    """Whatever runs next draws the same random numbers as the code inside this context."""
    return torch.random.fork_rng([] if x.device.type == "cpu" else [x.device], device_type=x.device.type)
