"""Copy on write for a model's tensors: a forward pass may clamp a weight or update an average in place."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import IS_VIEW, TOP_MODE, VERSION, unrecorded

_OPERATORS = ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
_WRITERS = {"__setitem__", "all_reduce", "broadcast", *(f"__i{name}__" for name in _OPERATORS)}
_STATISTICS = ("batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant")
_keeping_graphs = ContextVar("keeping_graphs", default=False)


@contextmanager
def keeping_graphs() -> Iterator[None]:
    """Keep the graph of a derivative that a model takes itself, which it may ask for only in training."""
    token = _keeping_graphs.set(True)
    try:
        yield
    finally:
        _keeping_graphs.reset(token)


@cache
def _effect(name: str) -> str | None:
    """What an operation of that name may change besides its result, or None."""
    name = name.partition(".")[0]  # an operator's overload
    if name in ("__set__", "requires_grad_"):
        return "header"
    if name in _WRITERS or (name[-1:] == "_" and name[:2] != "__"):
        return "all" if name.startswith("_fused") else "first"
    if name in ("numpy", "__array__"):
        return "array"
    if name in ("data_ptr", "__dlpack__"):
        return "pointer"
    return "statistics" if any(kernel in name for kernel in _STATISTICS) else None


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.untyped_storage().data_ptr() or None
    except RuntimeError:  # sparse, sharded and batched tensors have no storage of their own
        return None


class WriteGuard(TorchFunctionMode):
    """Saves each of its tensors just before something writes into it, and puts it back on exit.

    A subclass that has more to do with each operation overrides :meth:`run`, which is cheaper than a second mode.

    Attributes:
        written: The guarded tensors whose storage was written into.
        checked: Those that are no weights, with their versions. A write that went around the mode raises on exit.
        excused: The addresses of what this guard, or one inside it, has saved.
        saves_borrowed_memory: Whether to save any tensor that is written into and lies in an array's memory.
    """

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.written: list[Tensor] = []
        self.checked: dict[Tensor, int] = {}
        self.excused: set[int | None] = {None}
        self.saves_borrowed_memory = False
        self._relieved: WriteGuard | None = None
        self._unindexed = list(tensors)
        self._by_address: dict[int | None, list[Tensor]] = defaultdict(list)
        self._saved: set[int] = set()
        self._undo: list[Callable[[], object]] = []
        self._headers: dict[int, tuple[Tensor, Tensor, bool, bool]] = {}

    def add(self, tensors: Sequence[Tensor], checked: Sequence[Tensor]) -> None:
        """Guard ``tensors`` too, and note the versions of those that are ``checked``."""
        self._unindexed += tensors
        self.checked |= {tensor: VERSION.of(tensor) for tensor in checked if not tensor.is_inference()}

    def __enter__(self) -> Self:
        # Each mode slows every operation, so this one does the work of a plain guard that it is entered in.
        if (top := TOP_MODE.find(torch)) and type(outer := top()) is WriteGuard:
            self._relieved = outer
            TorchFunctionMode.__exit__(outer, None, None, None)
        return super().__enter__()

    def run(self, func: Callable, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Carry out one operation."""
        return func(*args, **kwargs)

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args)
        effect, kwargs = _effect(name), kwargs or {}
        if kwargs:
            if kwargs.get("max_norm") is not None:  # an embedding rescales the rows that it looks up
                self._before_write(args[1:2])
            elif kwargs.get("out") is not None:
                self._before_write([kwargs["out"]])
            elif kwargs.get("inplace"):
                effect = "first"
            elif kwargs.get("training") is False and effect == "statistics":
                effect = None
        if effect in ("first", "header"):
            self._before_write(args[:1] or [*kwargs.values()][:1], values=effect == "first")
        elif effect == "all":
            self._before_write([*args, *kwargs.values()])
        elif effect is not None:
            return self._lend(effect, func, args, kwargs)
        elif name == "grad" and _keeping_graphs.get():
            kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        return self.run(func, args, kwargs)

    def _lend(self, effect: str, func: Callable, args: Sequence, kwargs: dict) -> object:
        """Carry out an operation that gives memory to code which may write into it without saying so."""
        with unrecorded():
            lent = [*args[1:], *kwargs.values()] if effect == "statistics" else args[:1]
            lent = [tensor for tensor in lent if isinstance(tensor, Tensor) and not tensor.requires_grad]
            lent = [tensor for tensor in lent if self._guarded_at(_address(tensor))]
            for tensor in lent if effect != "array" else ():
                self.save(tensor)
        result = self.run(func, args, kwargs)
        if lent and isinstance(result, np.ndarray):
            self.save_array(result)
        return result

    def _guarded_at(self, address: int | None) -> Sequence[Tensor]:
        while self._unindexed:
            tensor = self._unindexed.pop()
            self._by_address[_address(tensor)].append(tensor)
        own = self._by_address.get(address, [])
        return own if self._relieved is None else [*own, *self._relieved._guarded_at(address)]

    def _before_write(self, targets: Sequence[object], *, values: bool = True) -> None:
        with unrecorded():
            for target in targets:
                if isinstance(target, list | tuple):
                    self._before_write(target)
                elif isinstance(target, Tensor) and (target.is_leaf or IS_VIEW.of(target)() or target in self.checked):
                    self._save_sharers(target, values)

    def _save_sharers(self, target: Tensor, values: bool) -> None:
        address = _address(target)
        if self.saves_borrowed_memory and address is not None and not target.untyped_storage().resizable():
            self.save(target)
        for tensor in self._guarded_at(address):
            if address is None and (tensor is not target or nn.parameter.is_lazy(tensor)):
                continue
            if id(tensor) not in self._headers:
                self._headers[id(tensor)] = (tensor, tensor.detach(), tensor.requires_grad, tensor.is_leaf)
                if values and address is None:  # sparse, sharded or empty
                    self._undo.append(partial(_copy_back, tensor, tensor.detach().clone()))
            if values and address is not None:
                self.written.append(tensor)
                self.save(tensor)

    def save(self, tensor: Tensor) -> None:
        """Save the values now, for a tensor that kernels update without saying so."""
        if (address := _address(tensor)) is not None and address not in self._saved:
            self._saved.add(address)
            self.excused.add(address)
            self._undo.append(partial(_refill, tensor.untyped_storage(), tensor.untyped_storage().clone()))

    def save_array(self, array: np.ndarray) -> None:
        """Save an array's values now. It may share a tensor's memory, so the two are put back in one order."""
        self._undo.append(partial(_refill_array, np.asarray(array), np.array(array)))

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self._relieved is not None:
            TorchFunctionMode.__enter__(self._relieved)
        with unrecorded():
            moved = [tensor for tensor, version in self.checked.items() if VERSION.of(tensor) != version]
            unseen = [t for t in moved if id(t) not in self._headers and _address(t) not in self.excused]
            undo_all(self._undo)
            for tensor, data, requires_grad, is_leaf in self._headers.values():
                if is_leaf and not tensor.is_leaf and not IS_VIEW.of(tensor)():
                    tensor.detach_()  # or the run's next backward pass would go through the reading's graph
                if tensor.is_leaf and _address(data) is not None:
                    tensor.data = data
                if tensor.is_leaf and tensor.requires_grad != requires_grad:
                    tensor.requires_grad = requires_grad
        if unseen and error[0] is None:
            raise NotApplicableError(
                f"An extension or another thread wrote into the model's tensor of shape {tuple(unseen[0].shape)} "
                "during a reading, which cannot be undone. The run may differ from an unwatched one by that write"
            )


def undo_all(steps: list[Callable[[], object]]) -> None:
    """Run ``steps`` from the last to the first, and empty the list. One that fails does not stop the others."""
    with ExitStack() as stack:
        for step in steps:
            stack.callback(step)
        steps.clear()


def _refill_array(array: np.ndarray, saved: np.ndarray) -> None:
    if array.shape != saved.shape:
        array.resize(saved.shape, refcheck=False)
    np.copyto(array, saved)


def _refill(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


@torch.no_grad()
def _copy_back(tensor: Tensor, saved: Tensor) -> None:
    (tensor if tensor.shape == saved.shape else tensor.resize_(saved.shape)).copy_(saved)
