"""Training on standardised inputs and targets, in a module that keeps the user's units."""

import copy
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lfp_lightning.cures.cure import Cure
from lfp_lightning.cures.plain import users_module

AFFINE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
Statistics = dict[str, list[list[float]]]  # by a layer's name: the mean and the deviation of each of its channels


def channel_axis(layer: nn.Module) -> int:
    return -1 if isinstance(layer, nn.Linear | nn.RNNBase) else 1


def affine_names(layer: nn.Module) -> tuple[str, str]:
    """The names of the matrix and the bias that meet the layer's input."""
    return ("weight_ih_l0", "bias_ih_l0") if isinstance(layer, nn.RNNBase) else ("weight", "bias")


def can_shift(layer: nn.Module, *, inputs: bool) -> bool:
    """Whether the layer's bias can take up a mean. A padding's zeros would not move with the input."""
    padding = getattr(layer, "padding", ()) if inputs else ()
    return getattr(layer, affine_names(layer)[1], None) is not None and (padding == "valid" or not any(padding))


def _along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    return values.to(like).reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


@dataclass(eq=False, repr=False)
class Standardise(Cure):
    """Standardises what the layers in ``inputs`` are given, and lets those in ``targets`` learn standardised values.

    Hooks do that in training, since the optimizer must see the standardised weights. In checkpoints and at the end
    they are folded into the weights, so that the module is again just what its class makes.
    """

    inputs: Statistics
    targets: Statistics

    def __post_init__(self) -> None:
        what = " and ".join(name for name in ("inputs", "targets") if getattr(self, name))
        self.name = f"standardised {what}"
        self.change = f"Standardise the {what}: subtract the training set's mean, and divide by its deviation."
        self._hooks: list[RemovableHandle] = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        module = users_module(pl_module)
        if trainer.ckpt_path:
            self._fold(module, module.state_dict(), undo=True)
        for name, values in self.inputs.items():
            self._hooks.append(module.get_submodule(name).register_forward_pre_hook(_Units(values, module).before))
        for name, values in self.targets.items():
            self._hooks.append(module.get_submodule(name).register_forward_hook(_Units(values, module).after))

    def to_users_units(self, module: nn.Module, state: dict[str, Tensor]) -> None:
        if self._hooks:
            prefix = "" if (own := users_module(module)) is module else "net."
            self._fold(own, {key.removeprefix(prefix): tensor for key, tensor in state.items()})

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["state_dict"] = copy.deepcopy(checkpoint["state_dict"])
        self.to_users_units(pl_module, checkpoint["state_dict"])

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.to_users_units(pl_module, pl_module.state_dict())
        while self._hooks:
            self._hooks.pop().remove()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    @torch.no_grad()
    def _fold(self, module: nn.Module, state: dict[str, Tensor], *, undo: bool = False) -> None:
        """Take the tensors of ``state`` from the standardised units to the user's, in place."""
        sides = [(axis, *one) for axis, side in ((1, self.inputs), (0, self.targets)) for one in side.items()]
        for axis, name, values in reversed(sides) if undo else sides:
            keys = (f"{name}.{key}".lstrip(".") for key in affine_names(module.get_submodule(name)))
            weight, bias = map(state.get, keys)
            assert weight is not None
            mean, deviation = torch.tensor(values, dtype=torch.float64)
            mean, deviation = (-mean / deviation, 1 / deviation) if undo else (mean, deviation)
            if axis:
                weight /= _along(deviation, 1, weight)
                shift = -(weight * _along(mean, 1, weight)).flatten(1).sum(1)
            else:
                weight *= _along(deviation, 0, weight)
                shift = mean if bias is None else bias * (deviation.to(bias) - 1) + mean.to(bias)
            if bias is not None:
                bias += shift


class _Units:
    def __init__(self, values: list[list[float]], module: nn.Module) -> None:
        self._mean, self._deviation = torch.tensor(values, dtype=torch.float64).to(next(module.parameters()))
        self._variance = float(self._deviation.square().mean())

    def before(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, axis = inputs[0], channel_axis(layer)
        return (x - _along(self._mean, axis, x)) / _along(self._deviation, axis, x), *inputs[1:]

    def after(self, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if output.requires_grad:  # The loss stays in the user's units, and its gradient must not.
            output.register_hook(lambda gradient: gradient if gradient is None else gradient / self._variance)
        axis = channel_axis(layer)
        return output * _along(self._deviation, axis, output) + _along(self._mean, axis, output)
