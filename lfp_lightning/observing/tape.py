"""The operations between a network and its loss, kept so that they can be run again on other values."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from torch import Tensor, nn
from torch.distributions import Distribution

from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.structures import plain
from lfp_lightning.observing import graph

Site = tuple[str, int, int]  # a file, a line and an instruction
Function = Callable[..., Any]

SUMS = {"add": (1, 1), "radd": (1, 1), "sub": (1, -1), "subtract": (1, -1), "rsub": (-1, 1)}  # the operands' signs
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "squeeze", "unsqueeze", "contiguous"}
RESHAPES |= {"float", "double", "to", "type_as", "clone"}
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div", "itruediv": "div", "setitem": "setitem"}
_MACHINERY = ("torch.", "lfp_lightning.observing", "lfp_lightning.measure", "lfp_lightning.callbacks")


@dataclass(eq=False, slots=True)
class Operation:
    """One call of a torch function.

    Attributes:
        args: Its arguments, like ``kwargs``, with a :class:`Value` for each tensor. ``operands`` lists those.
        site: Where in the source it was called, which tells it from the others in any later step.
        writes: Whether it writes into its first operand.
        likelihood: The distribution and the observed values, if it is part of a ``log_prob``.
        owner: The innermost module whose method called it, if that was asked for.
    """

    name: str
    function: Function
    args: Sequence[object]
    kwargs: Mapping[str, object]
    operands: list["Value"]
    site: Site
    order: int
    writes: bool
    likelihood: tuple[Distribution, Tensor] | None
    owner: nn.Module | None

    def __call__(self, tensor_of: Callable[["Value"], Tensor]) -> Sequence[Tensor]:
        """The operation's results when each operand is replaced by ``tensor_of(operand)``."""
        args = [_swapped(item, Value, tensor_of) for item in self.args]
        kwargs = {key: _swapped(item, Value, tensor_of) for key, item in self.kwargs.items()}
        if self.writes and isinstance(args[0], Tensor):
            args[0] = args[0].clone()
        result = self.function(*args, **kwargs)
        return _results(args[0] if self.writes else result)


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of the step, and the operation that gave it as its result number ``index``, if that is known.

    Attributes:
        kind: Whether it is given, made of weights alone, or made of both. A :class:`Tail` sets that.
    """

    tensor: Tensor
    operation: Operation | None = None
    index: int = 0
    kind: Literal["data", "weights", "learned"] = "data"

    @property
    def name(self) -> str:
        return self.operation.name if self.operation else ""

    @property
    def operands(self) -> list["Value"]:
        return self.operation.operands if self.operation else []

    @property
    def learned_operands(self) -> list["Value"]:
        return [operand for operand in dict.fromkeys(self.operands) if operand.kind == "learned"]


def _swapped(item: object, kind: type, swap: Function) -> object:
    if isinstance(item, kind):
        return swap(item)
    if isinstance(item, list | tuple) and type(item) in (list, tuple):
        return type(item)([_swapped(part, kind, swap) for part in item])
    return item


def _results(result: object) -> Sequence[Tensor]:
    if isinstance(result, Tensor):
        return (result,)
    return result if isinstance(result, tuple | list) and all(isinstance(part, Tensor) for part in result) else ()


def _is_machinery(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__", "").startswith(_MACHINERY)


def _caller() -> tuple[Site, tuple[Distribution, Tensor] | None]:
    frame, likelihood = sys._getframe(1), None
    while True:
        if (code := frame.f_code).co_name == "log_prob" and code.co_argcount > 1:
            distribution, observed = (frame.f_locals.get(name) for name in code.co_varnames[:2])
            if isinstance(distribution, Distribution) and isinstance(observed, Tensor):
                likelihood = distribution, observed
        if frame.f_back is None or not _is_machinery(frame):
            return (code.co_filename, frame.f_lineno, frame.f_lasti), likelihood
        frame = frame.f_back


def call_site() -> Site:
    """The instruction, outside torch and this package's modes, that called the present operation."""
    return _caller()[0]


def calling_module() -> nn.Module | None:
    """The innermost module whose method is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            return owner
        frame = frame.f_back
    return None


def _key(tensor: Tensor) -> object:
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


class Tape:
    """A record of the operations on each tensor that has a gradient, or that was made of one.

    Args:
        owners: Whether to note the module that calls each, which is slow.
    """

    def __init__(self, *, owners: bool = False) -> None:
        self.count, self._owners = 0, owners
        self._values: dict[object, Value] = {}

    def find(self, tensor: Tensor) -> Value | None:
        found, node = self._values.get(_key(tensor)), tensor.grad_fn
        while found is None and node is not None and node.name() == "AliasBackward0":  # a change of subclass
            found, node = self._values.get(node.next_functions[0]), node.next_functions[0][0]
        return found

    def value(self, tensor: Tensor) -> Value:
        if (found := self.find(tensor)) is not None:
            return found
        if tensor.requires_grad:
            return self._values.setdefault(_key(tensor), Value(tensor))
        return Value(tensor if tensor.ndim else tensor.clone())  # a metric's count is reset after it was used

    def scalars(self) -> list[Value]:
        """The single numbers with a gradient, the latest first."""
        return [v for v in reversed(self._values.values()) if v.operation and v.tensor.grad_fn and not v.tensor.ndim]

    def forget(self, tensor: Tensor) -> None:
        """Let go of what led to a layer's input. That is the network, and its activations are large."""
        waiting = [tensor]
        while waiting:
            if (value := self._values.pop(_key(waiting.pop()), None)) is not None:
                waiting += [operand.tensor for operand in value.operands]

    def run(self, name: str, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Carry out one operation, and note it."""
        writes = bool(args) and (name in _IN_PLACE or name[-1:] == "_" or bool(kwargs.get("inplace")))
        if not writes and not _results(result := function(*args, **kwargs)):
            return result
        with unrecorded():
            operands: list[Value] = []

            def noted(tensor: Tensor) -> Value:
                operands.append(self.value(tensor))
                return operands[-1]

            noted_args = [_swapped(item, Tensor, noted) for item in args]
            noted_kwargs = {key: _swapped(item, Tensor, noted) for key, item in kwargs.items()}
            matters = any(operand.operation or operand.tensor.requires_grad for operand in operands)
            if writes and len(operands) == 1 and operands[0].operation is None:
                matters = False  # a layer's activation, which may as well be part of the layer
                self._values.pop(_key(operands[0].tensor), None)
            elif writes and matters:
                operands[0].tensor = operands[0].tensor.clone()
        if writes:
            result = function(*args, **kwargs)
        if matters:
            site, likelihood = _caller()
            name, owner = _IN_PLACE.get(name, name.rstrip("_")), calling_module() if self._owners else None
            operation = Operation(
                name, function, noted_args, noted_kwargs, operands, site, self.count, writes, likelihood, owner
            )
            self.count += 1
            with unrecorded():
                for index, tensor in enumerate(_results(args[0] if writes else result)):
                    if writes or all(tensor is not operand.tensor for operand in operands):
                        self._values[_key(tensor)] = Value(tensor, operation, index)
        return result


def below(roots: Iterable[Value]) -> list[Value]:
    """``roots`` and all that they were made of, each after its operands."""
    done: dict[Value, None] = {}
    waiting = [(root, False) for root in roots]
    while waiting:
        value, is_ready = waiting.pop()
        if is_ready:
            done[value] = None
        elif value not in done:
            waiting += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(done)


def on_host(value: Value) -> Tensor:
    return plain(value.tensor).detach().cpu()


class Tail:
    """The values from which a loss was computed, from the network's last layers on, each after its operands."""

    def __init__(self, loss: Value) -> None:
        self.loss, self.values = loss, below([loss])
        for value in self.values:
            value.kind = _kind(value)

    @property
    def signature(self) -> tuple[object, ...]:
        """A key that is equal for two steps that took the same way through the source."""
        return tuple((v.kind, v.tensor.ndim, v.operation and (v.name, v.operation.site[:2])) for v in self.values)

    def above(self, starts: Iterable[Value], held: Collection[Value] = ()) -> list[Value]:
        """The values that change with ``starts``, while those that are ``held`` do not."""
        changed, found = set(starts), []
        for value in self.values:
            if value not in changed and value not in held and not changed.isdisjoint(value.operands):
                changed.add(value)
                found.append(value)
        return found


def _kind(value: Value) -> Literal["data", "weights", "learned"]:
    tensor = value.tensor
    if not tensor.requires_grad:
        return "data"
    if isinstance(tensor, nn.Parameter):
        return "weights"
    if value.operation is None:
        return "learned" if graph.reaches_weights(tensor.grad_fn) else "data"  # a PINN's inputs have gradients too
    kinds = {operand.kind for operand in value.operands if operand.tensor.ndim or operand.kind != "data"}
    if "learned" in kinds or (kinds == {"data", "weights"} and value.name not in SUMS):
        return "learned"
    return "weights" if "weights" in kinds else "data"


def rerun(
    path: Sequence[Value],
    given: Mapping[Value, Tensor],
    amend: Callable[[Value, Tensor, Mapping[Value, Tensor]], Tensor] | None = None,
) -> dict[Value, Tensor]:
    """The values on ``path``, computed from those that are ``given``. ``amend`` may change each result.

    It is done on the host, where a value outside a function's domain raises. On a device it could end the process.
    """
    known = dict(given)
    for value in path:
        assert value.operation is not None
        result = plain(value.operation(lambda v: known[v] if v in known else on_host(v))[value.index]).cpu()
        result = result if value.tensor.requires_grad else result.detach()
        known[value] = result if amend is None else amend(value, result, known)
    return known
