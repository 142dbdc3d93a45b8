"""Copy on write for a model's tensors: a forward pass may clamp a weight or update an average in place."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lfp_lightning.core.internals import IS_VIEW, unrecorded

_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
}
_WRITERS = {"__set__", "__setitem__", *_IN_PLACE_OPERATORS}
_keeping_graphs = ContextVar("keeping_graphs", default=False)


@contextmanager
def keeping_graphs() -> Iterator[None]:
    """Keep the graph of a derivative that a model takes itself, which it may ask for only in training."""
    token = _keeping_graphs.set(True)
    try:
        yield
    finally:
        _keeping_graphs.reset(token)


def _written(name: str, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """The tensor, or the list of them, that an operation writes into."""
    if (name[-1:] == "_" and name[:2] != "__") or name in _WRITERS or kwargs.get("inplace"):
        return args[0] if args else next(iter(kwargs.values()), None)
    if kwargs.get("max_norm") is not None:  # an embedding rescales the rows that it looks up
        return args[1]
    return kwargs.get("out")


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.untyped_storage().data_ptr() or None
    except RuntimeError:  # sparse, sharded and batched tensors have no storage of their own
        return None


class WriteGuard(TorchFunctionMode):
    """Saves each of ``tensors`` just before something writes into it, and puts it back on exit.

    A subclass that has more to do with each operation overrides :meth:`run`, which is cheaper than a second mode.

    Attributes:
        written: The guarded tensors whose storage was written into.
    """

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.tensors = tensors
        self.written: list[Tensor] = []
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._headers: dict[int, tuple[Tensor, Tensor, bool, bool]] = {}

    def run(self, func: Callable, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Carry out one operation."""
        return func(*args, **kwargs)

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args, **kwargs)
        if (targets := _written(name, args, kwargs)) is not None:
            for target in targets if isinstance(targets, list | tuple) else [targets]:
                if isinstance(target, Tensor):
                    self._before_write(target, values=name not in ("__set__", "requires_grad_"))
        elif name == "grad" and _keeping_graphs.get():
            kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        return self.run(func, args, kwargs)

    @cached_property
    def _by_address(self) -> dict[int | None, list[Tensor]]:
        tensors = defaultdict(list)
        with unrecorded():
            for tensor in self.tensors:
                tensors[_address(tensor)].append(tensor)
        return tensors

    def _before_write(self, target: Tensor, *, values: bool) -> None:
        address = _address(target)
        for tensor in self._by_address.get(address, ()):
            if id(tensor) not in self._headers and (address is not None or tensor is target):
                self._headers[id(tensor)] = (tensor, tensor.detach(), tensor.requires_grad, tensor.is_leaf)
            if values and address is not None:
                self.written.append(tensor)
                self.save(tensor)

    def save(self, tensor: Tensor) -> None:
        """Save the values now, for a tensor that kernels update without saying so."""
        if (address := _address(tensor)) is not None and address not in self._storages:
            storage = tensor.untyped_storage()
            self._storages[address] = (storage, storage.clone())

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        with unrecorded():
            for storage, saved in self._storages.values():
                if storage.nbytes() != saved.nbytes():
                    storage.resize_(saved.nbytes())
                storage.copy_(saved)
            for tensor, data, requires_grad, is_leaf in self._headers.values():
                if is_leaf and not tensor.is_leaf and not IS_VIEW.of(tensor)():
                    tensor.detach_()  # or the run's next backward pass would go through the reading's graph
                if tensor.is_leaf and _address(data) is not None:
                    tensor.data = data
                if tensor.is_leaf and tensor.requires_grad != requires_grad:
                    tensor.requires_grad = requires_grad
