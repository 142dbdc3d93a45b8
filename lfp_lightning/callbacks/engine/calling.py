"""Calling anyone's model on a tensor of inputs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lfp_lightning.callbacks.engine.compatibility import overrides
from lfp_lightning.callbacks.probe import like_model
from lfp_lightning.core.unpacking import output_tensor

Forward = Callable[[Any, Tensor], Any]


class CallError(ValueError, RuntimeError):
    """The model refused the probe. Still a RuntimeError, for measurements that catch torch's and try another way."""


def _only_network(model: nn.Module) -> nn.Module:
    """What stands in for a missing ``forward``: the one submodule that holds every parameter."""
    holders = {name: child for name, child in model.named_children() if any(True for _ in child.parameters())}
    if len(holders) == 1 and not any(True for _ in model.parameters(recurse=False)):
        (network,) = holders.values()
        if overrides(network, "forward"):
            return network
    raise ValueError(
        f"{type(model).__name__} has no forward method, and its parameters are not in one callable submodule "
        f"(found {list(holders)}). Pass forward=lambda model, x: ..."
    )


def call_model(model: nn.Module, x: Tensor, forward: Forward | None) -> Tensor:
    """The model's output for ``x``, as one tensor with a row for each input."""
    x = like_model(x, model)
    if forward is not None:
        output = output_tensor(forward(model, x))
    else:
        output = output_tensor((model if overrides(model, "forward") else _only_network(model))(x))
    if len(x) == 1 and output.shape[:1] != (1,):
        return output[None]  # the model squeezed its output, and a lone row with it
    if output.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"The model gave an output of shape {tuple(output.shape)} for {len(x)} inputs. "
            "Pass forward=lambda model, x: ..., giving one row for each input."
        )
    return output
