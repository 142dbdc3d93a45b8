"""The Python state that can be reached from a module or a dataset, noted so that it can be put back in place.

Nothing is copied deeply, so closures, aliases and hooks go on referring to the objects that they always did.
"""

import io
import multiprocessing.queues
import queue
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lfp_lightning.core.randomness import GENERATOR_TYPES, restorer
from lfp_lightning.core.structures import ATOMS

_DEPTH = 6
# Longer containers hold data. Their entries are put back, but are not looked into.
_LONGEST_SEARCHED = 256
_LARGEST_COPIED_ARRAY = 1 << 16
_STREAMS = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
# Another thread may be at work in an object that holds one of these, and putting it back would undo that work.
_THREADING = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event, threading.Thread)
# By the names of their classes: the run itself, the modes of a reading that is under way, and what FSDP2 has gathered.
_LEFT_ALONE = {"Trainer", "Callback", "Logger", "TorchFunctionMode", "FSDPState"}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_trainer"})


@cache
def _method_for(kind: type) -> Callable[["Snapshot", Any], Iterable[Any]] | None:
    if issubclass(kind, type | ModuleType | random.SystemRandom) or _LEFT_ALONE & {c.__name__ for c in kind.__mro__}:
        return None
    methods: list[tuple[Any, Any]] = [
        (Tensor, Snapshot._tensor),
        (nn.Module, Snapshot._module),
        (dict, Snapshot._dict),
        (list | set | deque, Snapshot._collection),
        (tuple, lambda _, items: items[:_LONGEST_SEARCHED]),
        (np.ndarray, Snapshot._array),
        (GENERATOR_TYPES, Snapshot._generator),
        (_STREAMS, Snapshot._stream),
        (FunctionType, Snapshot._function),
        (CellType, Snapshot._cell),
        (MethodType, lambda _, method: [method.__self__]),
        (partial, lambda _, function: [function.func, function.args, function.keywords]),
    ]
    return next((method for kinds, method in methods if issubclass(kind, kinds)), Snapshot._object)


class Snapshot:
    """The attributes, containers, closures, small arrays and generators below ``roots``.

    Args:
        roots: Modules, datasets or any other objects.
        hooks: Whether what the modules' forward hooks remember is part of it.

    Attributes:
        modules: Every module that was found, registered or not.
        tensors: Likewise. Their values are not kept: that is the work of a ``WriteGuard``.
        generators: The random number generators.
        streams: Iterators, queues and files, which cannot be put back once they are used.
        containers: The dicts and lists, among them each object's ``__dict__``.
    """

    def __init__(self, *roots: Any, hooks: bool = True) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.streams: list[Any] = []
        self._dicts: list[tuple[dict, dict]] = []
        self._collections: list[tuple[Any, list]] = []
        self._restorers: list[Callable[[], object]] = []
        self._hooks = hooks
        seen: set[int] = set()
        waiting = deque((root, 0) for root in roots)
        while waiting:
            item, depth = waiting.popleft()
            if id(item) in seen or (method := _method_for(type(item))) is None:  # type: ignore[arg-type]
                continue
            seen.add(id(item))
            parts, depth = method(self, item), 0 if method is Snapshot._module else depth + 1
            if parts and depth <= _DEPTH:
                waiting.extend((part, depth) for part in parts if type(part) not in ATOMS)

    @property
    def reads_a_stream(self) -> bool:
        """Whether using the roots may take items from an iterator or a queue."""
        return any(not isinstance(stream, io.IOBase) for stream in self.streams)

    def substitute(self, replacements: dict[int, Any]) -> None:
        """Put ``replacements[id(item)]`` wherever a dict or list held ``item``, under each of its names."""
        for mapping, saved in self._dicts if replacements else ():
            if not replacements.keys().isdisjoint(map(id, saved.values())):
                for key, item in saved.items():
                    if id(item) in replacements:
                        mapping[key] = replacements[id(item)]
        for collection, items in self._collections if replacements else ():
            if isinstance(collection, list) and not replacements.keys().isdisjoint(map(id, items)):
                collection[:] = [replacements.get(id(item), item) for item in items]

    def restore(self) -> None:
        """Put back whatever has changed."""
        for mapping, saved in self._dicts:
            if not (_identical(mapping, saved) and _identical(mapping.values(), saved.values())):
                mapping.clear()
                for key, item in saved.items():
                    mapping[key] = item
        for collection, items in self._collections:
            if not _identical(collection, items):
                collection.clear()
                (collection.update if isinstance(collection, set) else collection.extend)(items)
        for restore in self._restorers:
            restore()

    def _tensor(self, tensor: Tensor) -> Iterable[Any]:
        self.tensors.append(tensor)
        return ()

    def _module(self, module: nn.Module) -> Iterable[Any]:
        self.modules.append(module)
        state = vars(module)
        self._dicts.append((state, dict(state)))
        parts = [state[name] for name in state.keys() - _MODULE_INTERNALS if type(state[name]) not in ATOMS]
        for name in _REGISTRIES:
            registry = state[name]
            if isinstance(registry, dict):  # a scripted module's are views of its compiled object
                self._dicts.append((registry, dict(registry)))
            parts += registry.values()
        if self._hooks:
            parts += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        return parts

    def _dict(self, mapping: dict) -> Iterable[Any]:
        self._dicts.append((mapping, dict(mapping)))
        return mapping.values() if len(mapping) <= _LONGEST_SEARCHED else ()

    def _collection(self, collection: Any) -> Iterable[Any]:
        items = list(collection)
        self._collections.append((collection, items))
        return items if len(items) <= _LONGEST_SEARCHED else ()

    def _array(self, array: np.ndarray) -> Iterable[Any]:
        if array.size <= _LARGEST_COPIED_ARRAY and array.flags.writeable:
            self._restorers.append(partial(np.copyto, array, array.copy()))
        return ()

    def _generator(self, generator: Any) -> Iterable[Any]:
        self.generators.append(generator)
        self._restorers.append(restorer(generator))
        return ()

    def _stream(self, stream: Any) -> Iterable[Any]:
        self.streams.append(stream)
        return ()

    def _function(self, function: FunctionType) -> Iterable[Any]:
        if str(function.__module__).partition(".")[0] in ("torch", "lfp_lightning", "wandb"):
            return ()
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        state = (value for value in named if isinstance(value, (list, dict, *GENERATOR_TYPES)))
        return [*(function.__closure__ or ()), *state]

    def _cell(self, cell: CellType) -> Iterable[Any]:
        try:
            contents = cell.cell_contents
        except ValueError:  # a variable that has no value yet
            return ()
        self._restorers.append(partial(setattr, cell, "cell_contents", contents))
        return [contents]

    def _object(self, item: Any) -> Iterable[Any]:
        state = getattr(item, "__dict__", None)
        if not isinstance(state, dict) or any(isinstance(value, _THREADING) for value in state.values()):
            return ()
        self._dicts.append((state, dict(state)))
        return [item.param_groups] if isinstance(item, torch.optim.Optimizer) else state.values()


def _identical(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))
