"""The chain of layers that a user has listed."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor, nn

from lfp_lightning.core.errors import UsageError
from lfp_lightning.measure.jacobians.chain import Layer, LayerChain, apply_layer, as_dense
from lfp_lightning.measure.jacobians.nudging import close, nudge, refuse_mixed_rows, row_axis, same_noise
from lfp_lightning.measure.jacobians.precision import Precision


def listed_chain(layers: list[Layer], x: Tensor) -> LayerChain:
    if not all(callable(layer) for layer in layers):
        raise UsageError("layers must be modules or functions, each from one tensor to the next.")
    notes = []
    if layers and not x.is_floating_point():
        x, layers = apply_layer(layers[0], x), layers[1:]
        notes.append("The inputs are integers, so growth is measured from the first layer's output on.")
    modules = nn.ModuleList(dict.fromkeys(layer for layer in layers if isinstance(layer, nn.Module))).modules()
    chain = LayerChain(x, layers, notes=notes, castable=not any(isinstance(m, torch.jit.ScriptModule) for m in modules))
    if not x.is_floating_point():
        raise UsageError("Integer inputs have no Jacobian. The first of the layers must embed them.")
    if len(x) > 1 and not all(as_dense(layer) for layer in layers):
        with Precision(torch.promote_types(x.dtype, torch.float32)):
            state, nudged = x, nudge(x)
            for name, layer in zip(chain.names, layers, strict=True):
                try:
                    with same_noise(x):
                        output = apply_layer(layer, state)
                except RuntimeError as error:
                    raise UsageError(
                        f"Layer {name} cannot take a state of shape {tuple(state.shape)}: {error}. Each layer must "
                        "take the output of the one before it, and the first must take the inputs."
                    ) from error
                nudged = apply_layer(layer, nudged)
                if row_axis(output, nudged, len(x)) != 0:
                    refuse_mixed_rows(partial(apply_layer, layer), state)
                state = output
    return chain


@dataclass
class InnerLayers:
    """Listed layers of ``model``, starting from the state that reaches the first of them in ``bind(x)``.

    Where that function cannot run on the inputs or never calls that layer, the inputs themselves are the first state.
    """

    layers: list[Layer]
    bind: Callable[[Tensor], Callable[[Tensor], Tensor]]
    model: nn.Module

    def layer_chain(self, x: Tensor) -> LayerChain:
        entering, leaving = self._states(x)
        start = x if entering is None else entering
        chain = listed_chain(self.layers, start)
        names: dict[object, str] = {module: name for name, module in self.model.named_modules()}
        chain.names = [
            names.get(layer) or index if isinstance(layer, nn.Module) else index
            for layer, index in zip(chain.layers, chain.names, strict=True)
        ]
        if entering is not None and leaving is not None:
            composed = reduce(lambda state, layer: apply_layer(layer, state), self.layers, start)
            if not close(composed, leaving):
                chain.notes.append(
                    "Applied in turn, the listed layers do not compute what the model does with them, so the "
                    "exponents are the list's own. Include the activations and skip connections, or leave `layers` out."
                )
        return chain

    def _states(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """What first enters the first layer, and what last leaves the last one."""
        seen: dict[str, Tensor] = {}

        def enter(_: nn.Module, arguments: tuple) -> None:
            if arguments and isinstance(arguments[0], Tensor):
                seen.setdefault("entering", arguments[0].clone())

        def leave(_: nn.Module, __: tuple, output: Tensor | tuple) -> None:
            if isinstance(state := output[0] if isinstance(output, tuple) else output, Tensor):
                seen["leaving"] = state.clone()

        if self.layers and isinstance(self.layers[0], nn.Module):
            with ExitStack() as hooks:
                hooks.enter_context(self.layers[0].register_forward_pre_hook(enter))
                if isinstance(self.layers[-1], nn.Module):
                    hooks.enter_context(self.layers[-1].register_forward_hook(leave))
                with suppress(ValueError, RuntimeError):
                    self.bind(x)(x.clone())
        return seen.get("entering"), seen.get("leaving")
