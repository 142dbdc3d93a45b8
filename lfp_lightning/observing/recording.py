"""What one run of a training step did: the operations that may be part of its loss, and its calls of modules."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.structures import fresh, tensors_in
from lfp_lightning.core.write_guard import WriteGuard
from lfp_lightning.observing.declaring import Link

Node = Any  # of the autograd graph
Site = tuple[str, int, int]

DISTANCES = {F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.gaussian_nll_loss}
LINKS: dict[Callable, Link] = {
    F.binary_cross_entropy: "identity",
    F.binary_cross_entropy_with_logits: "sigmoid",
    F.cross_entropy: "softmax",
    F.kl_div: "softmax",
    F.nll_loss: "softmax",
}
_SIGNS = {"add": -1, "radd": -1, "sub": 1, "rsub": 1, "subtract": 1}  # of the constant operand, as a target
_SIZES = {"square", "abs", "absolute", "norm", "linalg_norm", "linalg_vector_norm"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "squeeze", "unsqueeze", "contiguous"}
_RESHAPES |= {"float", "double", "to", "clone"}
_LAYERS = {"linear", "conv1d", "conv2d", "conv3d", "embedding"}
_MACHINERY = ("torch.", "lfp_lightning.observing", "lfp_lightning.measure", "lfp_lightning.callbacks")
_INTERESTING = {*_SIGNS, *_SIZES, *_RESHAPES, *_LAYERS, "pow", "mul", "getitem", "grad", "backward"}


class EndOfStep(BaseException):
    """Ends a replay early. It is no Exception, so that a step's own ``except`` lets it through."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


@dataclass(frozen=True, eq=False)
class Operation:
    """One that may compare a prediction with a target.

    Attributes:
        kind: One of torch's losses, a sum or difference of equal sizes, or a measure of size such as a square.
        operands: The prediction and the target, in either order for a difference; one tensor for a size.
        site: Where in the source it was called, which tells it from the others in any later step.
        sign: For a difference, what turns its constant operand into the target.
    """

    kind: Literal["loss", "difference", "size"]
    function: Callable
    operands: tuple[Tensor, ...]
    result: Tensor
    site: Site
    order: int
    sign: int = 1


@dataclass(eq=False)
class Call:
    """One call of a module that has trainable weights.

    Attributes:
        arguments: ``(args, kwargs)`` as they were before the call; None for a call inside another.
        inputs: The tensors that were really passed.
        span: The orders of the operations that were noted during the call.
        inner: The calls that it made.
    """

    name: str
    arguments: Any
    inputs: list[Tensor]
    span: range
    output: Any = None
    inner: list["Call"] = field(default_factory=list)


def call_site() -> Site:
    """The instruction, outside torch and this package's modes, that called the present operation."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__", "").startswith(_MACHINERY):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti


def loss_operands(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of one of torch's losses, with its input and target given by position."""
    named = [kwargs[name] for name in ("input", "target") if name in kwargs]
    return [*args, *named], {name: value for name, value in kwargs.items() if name not in ("input", "target")}


class StepGuard(WriteGuard):
    """Under manual optimisation, ends a step at its first backward pass, before any weight can move."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._is_manual = not getattr(model, "automatic_optimization", True)

    def run(self, func: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_manual and func in (Tensor.backward, torch.autograd.backward):
            raise EndOfStep(tensors_in(args)[0])
        return func(*args, **kwargs)


class Recorder(StepGuard):
    """Notes operations by the graph node of their result.

    Attributes:
        operations: Those that may be a term of the loss.
        reshapes: For a reshape or a choice of rows, its source and its index, if it has one.
        layers: The outputs of weighted layers. What lies below one is the network, and not its loss.
        calls: The outermost calls of modules, in order.
        outputs: What any recorded module returned.
        differentiates: Whether the step took a derivative itself, as a PINN does.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.operations: dict[Node, Operation] = {}
        self.reshapes: dict[Node, tuple[Tensor, Tensor | None]] = {}
        self.layers: set[Node] = set()
        self.calls: list[Call] = []
        self.outputs: set[Node] = set()
        self.differentiates = False
        self._open: list[Call] = []

    def record_calls(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        """Wrap each ``forward``, which also sees the calls that go around ``__call__``. The caller undoes this."""
        for name, module in modules:
            vars(module)["forward"] = partial(self._call, name, module.forward)

    def _call(self, name: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        with unrecorded():
            inputs = tensors_in((args, kwargs))
        first = len(self.operations)
        call = Call(name, None if self._open else fresh((args, kwargs)), inputs, range(first, sys.maxsize))
        (self._open[-1].inner if self._open else self.calls).append(call)
        self._open.append(call)
        try:
            call.output = forward(*args, **kwargs)
        finally:
            self._open.pop()
        call.span = range(first, len(self.operations))
        with unrecorded():
            self.outputs.update(tensor.grad_fn for tensor in tensors_in(call.output))
        return call.output

    def run(self, func: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        name = name[2:-2] if name[:2] == "__" else name
        if func in DISTANCES or func in LINKS:
            (prediction, target, *rest), kwargs = loss_operands(args, kwargs)
            # Through a view of its own, the gradient of this term can be told from that of any other.
            alias = prediction.view_as(prediction)
            self.reshapes[alias.grad_fn] = (prediction, None)
            result = func(alias, target, *rest, **kwargs)
            return self._noted(Operation("loss", func, (alias, target), result, call_site(), len(self.operations)))
        if name not in _INTERESTING:
            return func(*args, **kwargs)
        self.differentiates |= name in ("grad", "backward") and not (name == "backward" and self._is_manual)
        result = super().run(func, args, kwargs)
        if not (isinstance(result, Tensor) and args and result.grad_fn is not None):
            return result
        first, second = args[0], args[1] if len(args) > 1 else None
        if name in _LAYERS:
            self.layers.add(result.grad_fn)
        elif name in _RESHAPES or name == "getitem":
            if result is not first and (name != "getitem" or isinstance(second, Tensor)):
                self.reshapes[result.grad_fn] = (first, second if name == "getitem" else None)
        elif name in _SIGNS:
            pair = isinstance(first, Tensor) and isinstance(second, Tensor) and not kwargs
            if pair and first.numel() == args[1].numel() == result.numel() and result.ndim:
                order, sign = len(self.operations), _SIGNS[name]
                self._noted(Operation("difference", func, (first, args[1]), result, call_site(), order, sign))
        elif name in _SIZES or second is first or (name == "pow" and type(second) in (int, float) and second in (2, 4)):
            self._noted(Operation("size", func, (first,), result, call_site(), len(self.operations)))
        return result

    def _noted(self, operation: Operation) -> Tensor:
        if operation.result.grad_fn is not None:
            self.operations[operation.result.grad_fn] = operation
        return operation.result
