"""Calling anyone's model on a tensor of inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.structures import plain
from lfp_lightning.core.unpacking import output_tensor
from lfp_lightning.core.write_guard import keeping_graphs

Forward = Callable[[Any, Tensor], object]

# With more, the activations of a small convolutional network are too large for the allocator to reuse.
ROWS_PER_CALL = 128


def overrides(instance: object, method: str) -> bool:
    """Whether ``method`` is the user's own, rather than the default of Lightning or torch."""
    owner = next((cls for cls in type(instance).__mro__ if method in vars(cls)), None)
    frameworks = ("pytorch_lightning.core", "lightning.pytorch.core", "torch.nn.modules.module")
    return method in vars(instance) or (owner is not None and not owner.__module__.startswith(frameworks))


def like_model(x: Tensor, model: nn.Module) -> Tensor:
    """``x`` on the device of the model's weights, and in their dtype unless it holds integers."""
    weight = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), None)
    if weight is None:
        return x
    return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)


def device_of(model: nn.Module) -> torch.device:
    return like_model(torch.empty(0), model).device


def _only_network(model: nn.Module) -> nn.Module:
    """What stands in for a missing ``forward``: the one submodule that holds every parameter."""
    holders = {name: child for name, child in model.named_children() if any(True for _ in child.parameters())}
    if len(holders) == 1 and not any(True for _ in model.parameters(recurse=False)):
        (network,) = holders.values()
        if overrides(network, "forward"):
            return network
    raise NotApplicableError(
        f"{type(model).__name__} has no forward method, and its parameters are not in one callable submodule "
        f"(found {list(holders)}). Pass forward=lambda model, x: ..."
    )


def _default_forward(model: nn.Module, x: Tensor) -> object:
    return (model if overrides(model, "forward") else _only_network(model))(x)


def call_model(model: nn.Module, x: Tensor, forward: Forward | None = None) -> Tensor:
    """The model's output for ``x`` (n, ...), as one tensor with a row for each input.

    The model gets a copy of ``x``, since it may write into it. One that differentiates its own output is given the
    gradients that it needs.
    """
    x, forward = like_model(x, model), forward or _default_forward
    with keeping_graphs():
        try:
            output = plain(output_tensor(forward(model, x.clone())))
        except RuntimeError as error:
            if torch.is_grad_enabled() or "require grad" not in str(error):
                raise
            with torch.enable_grad():
                output = plain(output_tensor(forward(model, x.clone())))
    output = output if torch.is_grad_enabled() or not output.requires_grad else output.detach()
    if len(x) == 1 and output.shape[:1] != (1,):
        return output[None]  # the model squeezed its output, and a lone row with it
    if output.shape[:1] != x.shape[:1]:
        raise NotApplicableError(
            f"The model gave an output of shape {tuple(output.shape)} for {len(x)} inputs. "
            "Pass forward=lambda model, x: ..., giving one row for each input."
        )
    return output
