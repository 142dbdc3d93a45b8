"""A record of the torch operations that lead from a model's input to its output, which can be replayed in pieces.

Recording a real call, rather than reading the module tree, sees functional activations, reshapes, skip connections and
the branches that Python took. Shapes and masks are recorded as they were, so a tape serves only its own batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.measure.jacobians.precision import map_leaves

# Where the tape begins: at the input, or, for integer inputs, at their embedding or first floating-point form.
Source = Literal["input", "embedding", "floating"]


@dataclass(frozen=True)
class Slot:
    """A placeholder for a value that depends on the source, which is slot 0."""

    index: int


@dataclass
class Operation:
    function: Callable[..., object]
    arguments: tuple[Sequence, dict[str, object]]
    reads: list[int]
    writes: list[int]
    parameters: list[nn.Parameter]
    overwrites: list[int]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").strip("_")

    def replay(self, values: dict[int, Tensor]) -> None:
        # On a copy: the model may overwrite values that it never differentiates, and a replay is differentiated.
        values.update({slot: values[slot].clone() for slot in self.overwrites})
        args, kwargs = map_leaves(lambda leaf: values[leaf.index] if isinstance(leaf, Slot) else leaf, self.arguments)
        values.update(zip(self.writes, _tensors(self.function(*args, **kwargs)), strict=True))


class Tape(TorchFunctionMode):
    """A record of one call of ``forward(x)``. ``replacement`` takes the place of the source's own value.

    Attributes:
        start: The value at the source, or None if the call never reached it.
        output: What the call returned.
        operations: Those that the output needs, in order. Empty if they cannot be replayed.
    """

    def __init__(
        self, forward: Callable[[Tensor], object], x: Tensor, source: Source, replacement: Tensor | None = None
    ) -> None:
        super().__init__()
        self.start: Tensor | None = None
        self.operations: list[Operation] = []
        self._source, self._replacement = source, replacement
        self._slots = WeakTensorKeyDictionary()
        self._slot_count = 0
        self._made_from = WeakTensorKeyDictionary()  # parameters, for constants such as a transposed weight
        self._from_integers = WeakTensorKeyDictionary()
        self._replayable = True
        x = x.clone()
        if source == "input":
            x = self._begin(x)
        else:
            self._from_integers[x] = True
        with self:
            output = forward(x)
        if not isinstance(output, Tensor):
            raise NotApplicableError(
                f"The model returned {type(output).__name__}. Pass a forward that returns one tensor."
            )
        self.output = output
        self.output_slot: int | None = self._slots.get(output)
        self.operations = self._needed() if self._replayable else []

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        arguments = (args, kwargs or {})
        result = func(*args, **arguments[1])
        outputs = _tensors(result)
        if not outputs:
            return result
        inputs = _tensors(arguments)
        reads = [self._slots[tensor] for tensor in inputs if tensor in self._slots]
        constants = [tensor for tensor in inputs if tensor not in self._slots]
        origins = ([c] if isinstance(c, nn.Parameter) else self._made_from.get(c, ()) for c in constants)
        parameters = list(dict.fromkeys(parameter for origin in origins for parameter in origin))
        if reads:
            # A replay must never write into a tensor that is not its own, which may be one of the model's buffers.
            self._replayable &= not any(output is constant for output in outputs for constant in constants)
            recorded = map_leaves(self._as_slot, arguments)
            overwrites = [self._slots[output] for output in outputs if output in self._slots]
            # `detach` hides a dependence without removing it, as after a frozen backbone.
            function = Tensor.clone if func is Tensor.detach else func
            writes = [self._track(output) for output in outputs]
            self.operations.append(Operation(function, recorded, reads, writes, parameters, overwrites))
            return result
        if self.start is None and any(tensor in self._from_integers for tensor in inputs):
            embeds = "embedding" in getattr(func, "__name__", "")
            if isinstance(result, Tensor) and result.is_floating_point() and (embeds or self._source == "floating"):
                return self._begin(result)
            self._from_integers.update((output, True) for output in outputs)
        self._made_from.update((output, parameters) for output in outputs)
        return result

    def _begin(self, value: Tensor) -> Tensor:
        self.start = value if self._replacement is None else self._replacement
        tracked = self.start.clone()
        self._track(tracked)
        return tracked

    def _track(self, tensor: Tensor) -> int:
        self._slots[tensor] = self._slot_count
        self._slot_count += 1
        return self._slot_count - 1

    def _as_slot(self, leaf: object) -> object:
        return Slot(self._slots[leaf]) if isinstance(leaf, Tensor) and leaf in self._slots else leaf

    def _needed(self) -> list[Operation]:
        wanted, needed = {self.output_slot}, []
        for operation in reversed(self.operations):
            if wanted.intersection(operation.writes):
                wanted.update(operation.reads)
                needed.append(operation)
        return needed[::-1]


@dataclass
class Segment:
    """Consecutive operations as a function from slot ``first`` to slot ``last``.

    The inputs lie along ``first_axis`` and ``last_axis`` of those two values, and along axis 0 for the caller.
    """

    operations: list[Operation]
    first: int
    last: int
    first_axis: int = 0
    last_axis: int = 0

    def __call__(self, state: Tensor) -> Tensor:
        values = {self.first: state.movedim(0, self.first_axis).contiguous() if self.first_axis else state}
        for operation in self.operations:
            operation.replay(values)
        return values[self.last].movedim(self.last_axis, 0)


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in _tensors(item)]
