"""Find the layers of any model: cut its recorded forward pass wherever a single tensor carries everything."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.internals import COMPILED
from lfp_lightning.measure.jacobians.chain import WHOLE_MODEL, Dense, Layer, LayerChain, OffersLayers, weights_of
from lfp_lightning.measure.jacobians.listed_layers import listed_chain
from lfp_lightning.measure.jacobians.nudging import close, nudge, refuse_mixed_rows, row_axis, same_noise
from lfp_lightning.measure.jacobians.tape import Operation, Segment, Slot, Source, Tape

Network = nn.Module | Iterable[Layer] | OffersLayers | Callable[[Tensor], Tensor]

_APPLIES_WEIGHTS = re.compile(r"linear|^conv|matmul|mm$|^mv$|einsum|tensordot|^lstm|^gru|^rnn|attention")
_ELEMENTWISE = {"cos", "elu", "gelu", "hardtanh", "leaky_relu", "relu", "sigmoid", "silu", "sin", "softplus", "tanh"}


@dataclass
class FoundLayers:
    """The layers of ``model``, found anew for each batch. ``bind(x)`` gives the function that runs it on that batch."""

    bind: Callable[[Tensor], Callable[[Tensor], Tensor]]
    model: nn.Module

    def layer_chain(self, x: Tensor) -> LayerChain:
        return find_layers(self.bind(x), x, self.model)


def layer_chain(network: Network, x: Tensor) -> LayerChain:
    """The chain that ``x`` passes through: as the network offers it, as it is listed, or as it is found."""
    if (offer := getattr(network, "layer_chain", None)) is not None:
        return offer(x)
    if isinstance(network, nn.ModuleList) or (isinstance(network, Iterable) and not callable(network)):
        return listed_chain(list(network), x)
    if not callable(network):
        raise UsageError(f"The network must be a model, a function or a list of layers, not {type(network).__name__}.")
    return find_layers(network, x, network if isinstance(network, nn.Module) else None)


def find_layers(forward: Callable[[Tensor], Tensor], x: Tensor, model: nn.Module | None = None) -> LayerChain:
    """Split ``forward`` into layers, each one weighted block with the activation, normalisation and pooling after it.

    A skip connection keeps everything it spans in one layer. The split is kept only if it reproduces ``forward`` on an
    input that it was not recorded on; otherwise the whole function is the one layer, and its name says so.

    Args:
        forward: The function, in evaluation mode.
        x: At least two inputs, of shape ``(n, ...)``. The chain is valid for these alone.
        model: The module that holds the parameters, for the layers' names.

    Example:
        >>> model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 4))
        >>> find_layers(model, torch.ones(2, 1, 8), model).names
        ['0', '3']
    """
    sources: list[Source] = ["input"] if x.is_floating_point() else ["embedding", "floating"]
    for source in sources:
        with same_noise(x):
            tape = Tape(forward, x, source)
        if (start := tape.start) is not None:
            break
    else:
        raise NotApplicableError(
            f"The model never turns its {x.dtype} inputs into floating point, so it has no Jacobian."
        )

    def whole(state: Tensor) -> Tensor:
        return forward(state) if source == "input" else Tape(forward, x, source, state).output

    notes = {"embedding": ["The inputs are integers, so growth is measured from their embedding on."]}.get(source, [])
    with same_noise(x):
        nudged_output = whole(nudge(start))
    if row_axis(tape.output, nudged_output, len(x)) != 0:
        refuse_mixed_rows(whole, start)
        notes.append("The model's output varies from call to call, so each reading describes one draw.")
    if len(start) != len(x):
        raise NotApplicableError("The embedding's first axis is not the batch. Pass the layers and embedded inputs.")
    segments = _merge(_verified(tape, start, nudged_output))
    if len(segments) < 2 and (model is None or any(model.children())):
        notes.append(
            "The model has no sequence of layers that reproduces its forward pass, so its whole Jacobian counts as "
            "one layer. Pass `layers` to measure growth per layer."
        )
    if not segments:
        return LayerChain(start, [whole], [WHOLE_MODEL], weights_of([model]), notes, castable=False)
    names = {parameter: name for name, parameter in model.named_parameters()} if model is not None else {}
    weights = [_weights(segment.operations) for segment in segments]
    labels = [_common_module([names.get(weight, "") for weight in own]) or str(i) for i, own in enumerate(weights)]
    return LayerChain(
        start,
        [_simplified(segment) for segment in segments],
        labels if len(labels) > 1 else [WHOLE_MODEL],
        list(dict.fromkeys(weight for own in weights for weight in own)),
        notes,
    )


def _verified(tape: Tape, start: Tensor, nudged_output: Tensor) -> list[Segment]:
    """The shortest segments with one row per input at both ends, or none if they do not reproduce the model."""
    last_use = {slot: index for index, operation in enumerate(tape.operations) for slot in operation.reads}
    last_use[tape.output_slot or 0] = len(tape.operations)
    values, nudged = {0: start.clone()}, {0: nudge(start)}
    segments: list[Segment] = []
    pending = Segment([], 0, 0)
    try:
        with same_noise(start):
            for index, operation in enumerate(tape.operations):
                with same_noise(start):
                    operation.replay(values)
                operation.replay(nudged)
                for slot in {*operation.reads, *operation.writes}:
                    if last_use.get(slot, 0) <= index:
                        del values[slot], nudged[slot]
                pending.operations.append(operation)
                [(slot, value), *others] = values.items()
                axis = None if others or not value.is_floating_point() else row_axis(value, nudged[slot], len(start))
                if axis is not None:
                    segments.append(replace(pending, last=slot, last_axis=axis))
                    pending = Segment([], slot, slot, axis)
    except (RuntimeError, IndexError):  # The recording holds something that was true of the first input alone.
        return []
    reproduces = segments and not pending.operations and close(nudged[segments[-1].last], nudged_output)
    return segments if reproduces else []


def _merge(segments: list[Segment]) -> list[Segment]:
    """Join each segment that has no weights to the layer before it."""
    layers: list[Segment] = []
    weighted = False
    for segment in segments:
        has_weights = bool(_weights(segment.operations))
        if not layers or (weighted and has_weights):
            layers.append(segment)
        else:
            operations = layers[-1].operations + segment.operations
            layers[-1] = replace(layers[-1], operations=operations, last=segment.last, last_axis=segment.last_axis)
        weighted |= has_weights
    return layers


def _simplified(segment: Segment) -> Layer:
    linear, *rest = segment.operations
    args, kwargs = linear.arguments
    if linear.function is not F.linear or kwargs or linear.reads != [segment.first] or not isinstance(args[0], Slot):
        return segment
    if segment.first_axis or segment.last_axis or any(op.name not in _ELEMENTWISE for op in rest):
        return segment
    is_tanh = [operation.name for operation in rest] == ["tanh"]
    activation = torch.tanh if is_tanh else Segment(rest, linear.writes[0], segment.last)
    return Dense(args[1], args[2] if len(args) > 2 else None, activation)


def _weights(operations: list[Operation]) -> list[nn.Parameter]:
    return [p for op in operations if _APPLIES_WEIGHTS.search(op.name) for p in op.parameters if p.ndim > 1]


def _common_module(parameter_names: list[str]) -> str:
    paths = [[part for part in name.split(".")[:-1] if part != COMPILED.name] for name in parameter_names]
    common = []
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        common.append(parts[0])
    return ".".join(common)
