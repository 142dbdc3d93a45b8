"""What one run of a step did: the operations that may be part of its loss, its calls of modules, and what it logged."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.structures import fresh, tensors_in
from lfp_lightning.core.write_guard import WriteGuard
from lfp_lightning.observing.tape import Function, Tape

Arguments = tuple[tuple[object, ...], dict[str, object]]

# What lies below one of these is the network, and not its loss.
_CONVOLUTIONS = {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
_LAYERS = {"linear", "addmm", "embedding", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_LAYERS |= {f"{kind}_norm" for kind in ("batch", "layer", "group", "instance")} | _CONVOLUTIONS
_VIEWS = {getattr(Tensor, name).__get__ for name in ("T", "mT", "real", "imag", "data")}
_METADATA = {"size", "dim", "numel", "len", "item", "is_floating_point", "is_complex", "set", "requires_grad_"}


class EndOfStep(BaseException):
    """The signal that ends a replay early. It is no Exception, so that a step's own ``except`` lets it through."""

    def __init__(self, value: object = None) -> None:
        self.value = value


@dataclass(eq=False)
class Call:
    """One call of a module that has trainable weights.

    Attributes:
        arguments: ``(args, kwargs)`` as they were before the call; empty for a call inside another.
        inputs: The tensors that were really passed.
        span: The orders of the operations that were noted during the call.
        inner: The calls that it made.
    """

    name: str
    arguments: Arguments
    inputs: list[Tensor]
    span: range
    output: object = None
    inner: list["Call"] = field(default_factory=list)


class Log(dict[str, object]):
    """What a step passes to ``log`` and ``log_dict``."""

    def listen_to(self, model: nn.Module) -> None:
        """Stand in for a LightningModule's ``log`` and ``log_dict``, until the enclosing rehearsal ends."""
        if hasattr(model, "log_dict"):
            vars(model).update(log=self.log, log_dict=self.log_dict)

    def log(self, name: str, value: object, *_: object, **__: object) -> None:
        self[name] = value

    def log_dict(self, dictionary: Mapping[str, object], *_: object, **__: object) -> None:
        self.update(dictionary.items())


class StepGuard(WriteGuard):
    """A guard that ends a step under manual optimisation at its first backward pass, before any weight can move."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._is_manual = not getattr(model, "automatic_optimization", True)

    def run(self, func: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if self._is_manual and func in (Tensor.backward, torch.autograd.backward):
            raise EndOfStep(tensors_in(args)[0])
        return func(*args, **kwargs)


class Recorder(StepGuard):
    """A guard that records a step's operations, its calls of modules and what it logs.

    Args:
        owners: As in :class:`Tape`.
        insists: Whether to keep gradients on where the step turns them off.

    Attributes:
        tape: The operations that follow the network's last layers.
        calls: The outermost calls of modules, in order.
        outputs: The graph nodes of what any recorded module returned.
        logged: What the step passed to ``log`` and ``log_dict``.
        differentiates: Whether the step took a derivative itself, as a PINN does.
    """

    def __init__(self, model: nn.Module, *, owners: bool = False, insists: bool = False) -> None:
        super().__init__(model)
        self._insists = insists
        self.tape = Tape(owners=owners)
        self.calls: list[Call] = []
        self.outputs: set[Node | None] = set()
        self.logged = Log()
        self.differentiates = False
        self._open: list[Call] = []

    def record_calls(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        """Wrap each ``forward``, which also sees the calls that go around ``__call__``. The caller undoes this."""
        for name, module in modules:
            vars(module)["forward"] = partial(self._call, name, module.forward)

    def _call(self, name: str, forward: Function, /, *args: object, **kwargs: object) -> object:
        with unrecorded():
            inputs = tensors_in((args, kwargs))
        arguments = ((), {}) if self._open else fresh((args, kwargs))
        call = Call(name, arguments, inputs, range(self.tape.count, sys.maxsize))
        (self._open[-1].inner if self._open else self.calls).append(call)
        self._open.append(call)
        try:
            call.output = forward(*args, **kwargs)
        finally:
            self._open.pop()
        call.span = range(call.span.start, self.tape.count)
        with unrecorded():
            self.outputs.update(tensor.grad_fn for tensor in tensors_in(call.output))
        return call.output

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func in _VIEWS:
            return self.tape.run("transpose", func, args, {})
        return super().__torch_function__(func, types, args, kwargs)

    def run(self, func: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        name = getattr(func, "__name__", "")
        name = name[2:-2] if name[:2] == "__" else name
        if self._insists and name.endswith("set_grad_enabled"):
            return func(True)
        if name in _METADATA or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        if name in ("grad", "backward"):
            self.differentiates |= name == "grad" or not self._is_manual
            return super().run(func, args, kwargs)
        if name in _LAYERS and not (name in _CONVOLUTIONS and _is_filter(args, kwargs)):
            with unrecorded():
                for tensor in args[:2]:
                    if isinstance(tensor, Tensor):
                        self.tape.forget(tensor)
            return func(*args, **kwargs)
        return self.tape.run(name, func, args, kwargs)


def _is_filter(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a convolution's kernel is fixed, as a structural similarity's window is."""
    kernel = args[1] if len(args) > 1 else kwargs.get("weight")
    return isinstance(kernel, Tensor) and not isinstance(kernel, nn.Parameter) and not kernel.requires_grad
