"""The step's call of the network, kept so that it can be made again on other inputs."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.structures import plain, tensors_in, with_tensors
from lfp_lightning.observing import graph
from lfp_lightning.observing.modes import Mode
from lfp_lightning.observing.recording import Arguments, Call, EndOfStep, Recorder
from lfp_lightning.observing.rehearsal import rehearsal


@dataclass(frozen=True)
class Route:
    """The calls that lead to one prediction, in one replay.

    Attributes:
        first: The outermost call that takes the input.
        position: Which of the tensors in its arguments is the input.
        last: The call that gives the output; the same, unless the step chains several modules.
        output: Which of the tensors that it returned is the output.
    """

    first: Call
    position: int
    last: Call
    output: int

    @property
    def x(self) -> Tensor:
        return plain(tensors_in(self.first.arguments)[self.position].detach())

    @property
    def result(self) -> Tensor:
        return plain(tensors_in(self.last.output)[self.output])

    def coordinates(self, target: Tensor) -> Tensor:
        """The input, together with any other coordinates that were passed beside it, as in ``net(x, t)``."""
        x = self.x
        others = [plain(t.detach()) for t in tensors_in(self.first.arguments) if t.shape[:1] == x.shape[:1]]
        columns = [t for t in others if t.is_floating_point() and t.ndim <= 2 and _informs(t, target)]
        if x.ndim > 2 or not x.is_floating_point() or len(columns) < 2:
            return x
        return torch.cat([column.reshape(len(x), -1) for column in columns], dim=1)


def _equal(one: Tensor, other: Tensor | None) -> bool:
    return other is not None and one.numel() == other.numel() and bool((one.flatten() == other.flatten()).all())


def _informs(tensor: Tensor, target: Tensor | None) -> bool:
    """Whether an argument is data, rather than a mask or the labels."""
    is_labels = _equal(tensor, target) or (not tensor.is_floating_point() and bool((tensor < 0).any()))
    return not is_labels and not bool(((tensor == 0) | (tensor == 1)).all())


def find_route(model: nn.Module, recorder: Recorder, node: Node | None, target: Tensor | None) -> Route | None:
    """The calls behind the prediction, or the loss, at ``node``. None if no module gave a tensor of rows to it."""
    calls = recorder.calls
    if len(calls) > 1:
        below = {other for other in graph.ancestors([node]) if not hasattr(other, "variable")}
        calls = [call for call in calls if not below.isdisjoint(graph.ancestors(_nodes(call.output)))] or calls
    if not calls:
        return None
    first = last = calls[0]
    for call in calls[1:]:
        if not set(_nodes(last.output)).isdisjoint(graph.ancestors(_nodes(call.inputs))):
            last = call
    while not (outputs := {t.grad_fn: i for i, t in enumerate(tensors_in(last.output)) if t.ndim and t.grad_fn}):
        if not last.inner:
            return None
        last = last.inner[-1]  # it returned its loss alone
    nearest = (outputs[other] for other in graph.ancestors([node]) if other in outputs)
    output = next(nearest, next(iter(outputs.values())))  # a derivative of the output need not pass through it
    position = _input_position(model.get_submodule(first.name), first, tensors_in(last.output)[output], target)
    return None if position is None else Route(first, position, last, output)


def _nodes(value: object) -> list[Node]:
    return [tensor.grad_fn for tensor in tensors_in(value) if tensor.grad_fn is not None]


def _input_position(module: nn.Module, call: Call, output: Tensor, target: Tensor | None) -> int | None:
    tensors = tensors_in(call.arguments)
    if len(tensors) == 1:
        return 0 if tensors[0].shape[:1] == output.shape[:1] else None
    args, kwargs = call.arguments
    try:
        names = list(inspect.signature(module.forward).parameters)
    except ValueError:  # a scripted module
        names = []
    ordered = tensors_in([args, *(kwargs[name] for name in names if name in kwargs), kwargs])
    rows = [tensor for tensor in ordered if tensor.shape[:1] == output.shape[:1]]
    best = max(rows, key=lambda t: (_informs(plain(t), target), t.numel() > len(t)), default=None)
    if best is None or (best is not ordered[0] and _equal(plain(best), target)):
        return None
    return next(position for position, tensor in enumerate(tensors) if tensor is best)


def _occurrence(calls: Sequence[Call], wanted: Call) -> int:
    """How many calls of the same module came before ``wanted``."""

    def flattened(some: Sequence[Call]) -> list[Call]:
        return [each for call in some for each in (call, *flattened(call.inner))]

    return [call for call in flattened(calls) if call.name == wanted.name].index(wanted)


@dataclass(frozen=True)
class NetworkCall:
    """A function from inputs to the network's output, with the step's other arguments carried along.

    Attributes:
        first: The name of the module that takes the input, and which of its calls in the step this is.
        last: Likewise for the output.
        arguments: ``(args, kwargs)`` in the first batch.
        per_row: By position among their tensors, those that have a row for each input, over the whole probe.
        position: The input's position.
        output: The output's position among the tensors that are returned.
        step: The step on its first batch, which makes the call itself where calling one module does not repeat it.
        item_axes: The leading axes that hold the points of a single item, as for a whole image of coordinates.
        whole_only: Whether the rows affect each other, as a graph's nodes do, so that they cannot be called in parts.
        mode: The modules that the call takes out of eval mode.
    """

    first: tuple[str, int]
    last: tuple[str, int]
    arguments: Arguments
    per_row: dict[int, Tensor]
    position: int
    output: int
    step: Callable[[nn.Module], object] | None = field(default=None, repr=False)
    item_axes: int = 1
    whole_only: bool = False
    mode: Mode = field(default_factory=Mode)

    @classmethod
    def of(cls, route: Route, recorder: Recorder) -> "NetworkCall":
        tensors = [plain(tensor.detach()) for tensor in tensors_in(route.first.arguments)]
        per_row = {at: tensor for at, tensor in enumerate(tensors) if tensor.shape[:1] == route.x.shape[:1]}
        first, last = ((call.name, _occurrence(recorder.calls, call)) for call in (route.first, route.last))
        return cls(first, last, route.first.arguments, per_row, route.position, route.output)

    @property
    def x(self) -> Tensor:
        return self.per_row[self.position]

    def joins(self, other: "NetworkCall") -> bool:
        """Whether another batch's call differs from this one only in its rows."""
        mine, theirs = (tensors_in(call.arguments) for call in (self, other))
        if (self.first, self.per_row.keys(), len(mine)) != (other.first, other.per_row.keys(), len(theirs)):
            return False
        return all(
            a.shape[1:] == b.shape[1:] if at in self.per_row else torch.equal(plain(a), plain(b))
            for at, (a, b) in enumerate(zip(mine, theirs, strict=True))
        )

    def with_rows(self, function: Callable[[int, Tensor], Tensor]) -> "NetworkCall":
        return replace(self, per_row={at: function(at, tensor) for at, tensor in self.per_row.items()})

    def bound(self, x: Tensor) -> Callable[[nn.Module, Tensor], Tensor]:
        """``(model, x) -> output`` with the other arguments of the probe's rows that are nearest to these."""
        if self.whole_only and x.shape != self.x.shape:
            raise NotApplicableError(
                "The network's output for one input depends on the others in its batch, as in a graph, so the inputs "
                "cannot be read one by one. Nothing needs to change if the other diagnostics are enough."
            )
        others = {at: tensor for at, tensor in self.per_row.items() if at != self.position}
        if others:
            rows = self._rows_of(x)
            others = {at: tensor[rows].to(x.device) for at, tensor in others.items()}
        return lambda model, inputs: self._call(model, others | {self.position: inputs})

    def _rows_of(self, x: Tensor) -> Tensor | slice:
        known = self.x
        if x.shape[1:] != known.shape[1:]:
            raise NotApplicableError(
                f"The step's other arguments fit inputs like {tuple(known.shape)}, not {tuple(x.shape)}."
            )
        if x.untyped_storage().data_ptr() == known.untyped_storage().data_ptr() and x.stride() == known.stride():
            start = (x.storage_offset() - known.storage_offset()) // known.stride(0)
            return slice(start, start + len(x))
        with unrecorded():  # a tape must not take the arguments for functions of the input
            given, known = (tensor.detach().reshape(len(tensor), -1).float() for tensor in (x, known.to(x.device)))
            distances = torch.cdist(given, known, compute_mode="donot_use_mm_for_euclid_dist")
            if len(given) == len(known) and (distances.diagonal() <= distances.amin(1)).float().mean() > 0.5:
                return slice(None)
            return distances.argmin(1).to(self.x.device)

    def _call(self, model: nn.Module, rows: dict[int, Tensor]) -> Tensor:
        templates, count = tensors_in(self.arguments), len(rows[self.position])
        shape = (1, count, *[1] * (self.item_axes - 2)) if self.item_axes > 1 else (count,)
        shaped = {at: t if self.item_axes == 1 else t.reshape(*shape, *t.shape[1:]) for at, t in rows.items()}
        given = {at: _like(t if at == self.position else t.clone(), templates[at]) for at, t in shaped.items()}
        args, kwargs = with_tensors(self.arguments, given)
        with self.mode.applied(model):
            if self.step is None:
                returned = model.get_submodule(self.first[0])(*args, **kwargs)
            else:
                returned = self._through_the_step(model, self.step, (args, kwargs))
        output = plain(tensors_in(returned)[self.output])
        return output if self.item_axes == 1 else output.reshape(count, *output.shape[self.item_axes :])

    def _through_the_step(self, model: nn.Module, step: Callable[[nn.Module], object], arguments: Arguments) -> object:
        """Run the step with the first call's arguments replaced, and end it when the last call returns."""
        returned, (args, kwargs) = [], arguments

        def wrap(name: str) -> None:
            module, counted = model.get_submodule(name), iter(range(1 << 30))
            forward = module.forward

            def wrapped(*own_args: object, **own_kwargs: object) -> object:
                this = (name, next(counted))
                output = forward(*args, **kwargs) if this == self.first else forward(*own_args, **own_kwargs)
                if this == self.last:
                    returned.append(output)
                    raise EndOfStep
                return output

            vars(module)["forward"] = wrapped

        with rehearsal(model, hooks=False):
            for name in {self.first[0], self.last[0]}:
                wrap(name)
            step(model)
        return returned[0]


def _like(tensor: Tensor, template: Tensor) -> Tensor:
    """``tensor`` in the class of the step's own argument, with attributes such as a LabelTensor's labels."""
    if type(template) in (Tensor, nn.Parameter):
        return tensor
    converted = tensor.as_subclass(type(template))
    vars(converted).update(vars(template))
    return converted
