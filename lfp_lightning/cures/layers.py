"""Which layers begin and end a network that we have never seen, and the statistics of what passes through them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfp_lightning.core.structures import plain, tensors_in
from lfp_lightning.cures.plain import users_module
from lfp_lightning.cures.standardise import AFFINE, Statistics, affine_names, can_shift, channel_axis
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.replaying import run_step, stepping
from lfp_lightning.observing.term import Term

_PRODUCTS = ("linear", "mm", "matmul", "conv", "einsum", "lstm", "gru", "rnn", "embed")
_ACTIVATIONS = (nn.Softmax, nn.Sigmoid, nn.Tanh, nn.ReLU)
_COLUMNS = 32  # up to which each has its own scale. More are taken for pixels or times, which share one.


@dataclass
class Layers:
    """The layers and tensors that cures act on, by their names in the user's module.

    Attributes:
        first: The first matrix that a forward pass uses, and those of the layers that are given the same input.
        inputs: The statistics of what those layers are given, if they can be standardised.
        targets: Those of the targets, for a layer whose output is the prediction.
        repairs: The layers that each kind of ``Repair`` would change.
    """

    first: list[str] = field(default_factory=list)
    inputs: Statistics = field(default_factory=dict)
    targets: Statistics = field(default_factory=dict)
    repairs: dict[str, list[str]] = field(default_factory=dict)


class _Call(NamedTuple):
    name: str
    layer: nn.Module
    x: Tensor
    output: Tensor


class _FirstMatrix(TorchFunctionMode):
    """Notes which matrix is used first. It may be a buffer or a plain attribute, as Fourier features are."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.name: str | None = None
        self._known = {
            id(tensor): (f"{path}.{name}".lstrip("."), tensor)
            for path, part in module.named_modules()
            for name, tensor in (*vars(part).items(), *part.named_parameters("", False), *part.named_buffers("", False))
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim > 1
        }

    def __torch_function__(self, func: Callable, types: object, args: Sequence = (), kwargs: Any = None) -> object:
        result, operation = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        used = [self._known[id(tensor)] for tensor in tensors_in(list(args)) if id(tensor) in self._known]
        if used and self.name is None:
            name, matrix = used[0]
            if any(word in operation for word in _PRODUCTS):
                self.name = "" if "embed" in operation else name  # An embedding's table has no frequency scale.
            elif isinstance(result, Tensor) and result.numel() == matrix.numel():
                self._known[id(result)] = name, result  # transposed, cast or times 2π
        return result


def layers_of(model: nn.Module, observation: Observation) -> Layers:
    """The model's ``Layers``, from steps on the observation's batches. Call it in ``guarded``."""
    module, found = users_module(model), Layers()
    first, inputs, calls = _FirstMatrix(module), list[Tensor](), list[_Call]()
    for batch in observation.batches:
        calls = _calls(model, batch, first)
        entry = next((call for call in calls if call.name == (first.name or ".").rpartition(".")[0]), None)
        inputs += [] if entry is None else [_channels(entry.x, entry.layer)]
    found.first = [first.name] if first.name else []
    if inputs and entry is not None:
        entries = {call.name: call.layer for call in calls if _is_affine(call) and torch.equal(call.x, entry.x)}
        found.first += [f"{name}.{affine_names(layer)[0]}" for name, layer in entries.items() if name != entry.name]
        if not any(getattr(layer, "groups", 1) > 1 for layer in entries.values()):
            found.inputs = {name: _statistics(torch.cat(inputs), layer, True) for name, layer in entries.items()}
    if calls and observation.main is not None and not observation.differentiates:
        last, terms = calls[-1], [step.terms[0].map(Tensor.detach) for step in observation.steps(model) if step.terms]
        if isinstance(last.layer, AFFINE) and len(observation.shares) == 1 and _predicts(last, terms[-1]):
            targets = [_channels(term.target.reshape(-1, *last.output.shape[1:]), last.layer) for term in terms]
            found.targets = {last.name: _statistics(torch.cat(targets), last.layer, False)}
    found.repairs = _repairs(module, calls)
    return found


def _calls(model: nn.Module, batch: object, first: _FirstMatrix) -> list[_Call]:
    calls: list[_Call] = []

    def note(name: str, layer: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        if inputs and isinstance(inputs[0], Tensor):  # The copies outlast an activation that works in place.
            x, result = (plain(tensor.detach()).cpu().clone() for tensor in (inputs[0], tensors_in(output)[0]))
            if calls and calls[-1].x.shape != calls[0].x.shape and len(calls) > 8:  # Only the two ends are needed.
                calls[-1] = calls[-1]._replace(x=x.new_empty(0), output=x.new_empty(0))
            calls.append(_Call(name, layer, x, result))

    watched = (*AFFINE, nn.RNNBase, *_ACTIVATIONS)
    layers = {name: layer for name, layer in users_module(model).named_modules() if isinstance(layer, watched)}
    hooks = [layer.register_forward_hook(partial(note, name)) for name, layer in layers.items()]
    try:
        with stepping(model, None, 0), first:
            run_step(model, batch)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def _is_affine(call: _Call) -> bool:
    return not isinstance(call.layer, _ACTIVATIONS) and not getattr(call.layer, "bidirectional", False)


def _predicts(call: _Call, term: Term) -> bool:
    """Whether the layer's output is itself what a regression compares with its targets."""
    if term.class_axis is not None or term.is_residual or term.mask is not None:
        return False
    return torch.equal(call.output.flatten(), plain(term.prediction).cpu().flatten().to(call.output.dtype))


def _channels(values: Tensor, layer: nn.Module) -> Tensor:
    """A layer's inputs or outputs as (n, channels)."""
    return plain(values).cpu().movedim(channel_axis(layer), -1).flatten(0, -2).double()


def _statistics(values: Tensor, layer: nn.Module, inputs: bool) -> list[list[float]]:
    mean = values.mean(0) * can_shift(layer, inputs=inputs)
    deviation = (values - mean).square().mean(0).sqrt()
    if len(deviation) > _COLUMNS:
        deviation = deviation.square().mean().sqrt().expand_as(deviation)
    return [mean.tolist(), deviation.where(deviation > 0, 1).tolist()]


def _drops(layer: nn.Module) -> bool:
    return "Dropout" in type(layer).__name__ and bool(vars(layer).get("p"))


def _repairs(module: nn.Module, calls: list[_Call]) -> dict[str, list[str]]:
    named = dict(module.named_modules())
    last = [call for call in calls[-1:] if sum(other.layer is call.layer for other in calls) <= 1]
    found = {
        "no last activation": [call.name for call in last if isinstance(call.layer, _ACTIVATIONS)],
        "sigmoid output": [call.name for call in last if isinstance(call.layer, nn.Softmax)],
        "squeezed output": [call.name for call in last if call.output.shape[1:] == (1,)],
        "less dropout": [name for name, layer in named.items() if _drops(layer)],
        "default initialisation": [name for name, layer in named.items() if isinstance(layer, AFFINE)],
        "SiLU activations": [name for name, layer in named.items() if isinstance(layer, nn.ReLU | nn.LeakyReLU)],
    }
    return {how: names for how, names in found.items() if names}
