"""The Python state that can be reached from a module or a dataset, noted so that it can be put back in place.

Nothing is copied deeply, so closures, aliases and hooks go on referring to the objects that they always did.
"""

import dis
import io
import multiprocessing.queues
import queue
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lfp_lightning.core.internals import BUFFERS, FORWARD_HOOKS, PARAMETERS, SUBMODULES, TRAINER
from lfp_lightning.core.randomness import GENERATOR_TYPES, Generator, restorer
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
_SHARED_STATE = (list, dict, set, deque, Tensor, np.ndarray, *GENERATOR_TYPES, *_STREAMS)
_CALLS = ("__call__", "__getitem__", "__getitems__")
_MODULE_INTERNALS = frozenset({*vars(nn.Module()), TRAINER.name})


@cache
def _method_for(kind: type) -> Callable[["Snapshot", Any], Iterable[object]] | None:
    if issubclass(kind, ModuleType | random.SystemRandom) or _LEFT_ALONE & {c.__name__ for c in kind.__mro__}:
        return None
    methods: list[tuple[Any, Callable]] = [
        (type, Snapshot._class),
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


@cache
def _is_users(module: str) -> bool:
    """Whether that is the user's own code. A library's globals are its caches and registries, which must last."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and module.partition(".")[0] not in (*sys.stdlib_module_names, "lfp_lightning")


@cache
def _globals_of(code: CodeType) -> dict[str, bool]:
    """The global names that the code uses, in its comprehensions and inner functions too, and whether it sets each."""
    uses = [(use.argval, use.opname == "STORE_GLOBAL") for use in dis.get_instructions(code) if "GLOBAL" in use.opname]
    uses += [use for inner in code.co_consts if isinstance(inner, CodeType) for use in _globals_of(inner).items()]
    return dict(sorted(uses))


class Snapshot:
    """The attributes, containers, closures, small arrays and generators below ``roots``.

    An object's class counts if it is the user's own, and so do the global variables that its methods name.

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

    def __init__(self, *roots: object, hooks: bool = True) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Generator] = []
        self.streams: list[object] = []
        self._dicts: list[tuple[dict, dict]] = []
        self._collections: list[tuple[list | set | deque, list]] = []
        self._restorers: list[Callable[[], object]] = []
        # Globals and class attributes, one by one: the namespace, the way to write to it, the name and the value.
        self._variables: list[tuple[Mapping[str, object], Callable[[str, object], None], str, object]] = []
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

    def substitute(self, replacements: Mapping[int, object]) -> None:
        """Put ``replacements[id(item)]`` wherever a dict or list held ``item``, under each of its names."""
        for mapping, saved in self._dicts if replacements else ():
            if not replacements.keys().isdisjoint(map(id, saved.values())):
                for key, item in saved.items():
                    if id(item) in replacements:
                        mapping[key] = replacements[id(item)]
        for collection, items in self._collections if replacements else ():
            if isinstance(collection, list) and not replacements.keys().isdisjoint(map(id, items)):
                collection[:] = [replacements.get(id(item), item) for item in items]
        for _, assign, name, value in self._variables:
            if id(value) in replacements:
                assign(name, replacements[id(value)])

    def restore(self) -> None:
        """Put back whatever has changed."""
        for namespace, assign, name, value in self._variables:
            if namespace.get(name) is not value:
                assign(name, value)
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

    def _tensor(self, tensor: Tensor) -> Iterable[object]:
        self.tensors.append(tensor)
        return ()

    def _module(self, module: nn.Module) -> Iterable[object]:
        self.modules.append(module)
        state = vars(module)
        self._dicts.append((state, dict(state)))
        parts = [state[name] for name in state.keys() - _MODULE_INTERNALS if type(state[name]) not in ATOMS]
        for kind in (PARAMETERS, BUFFERS, SUBMODULES):
            registry = kind.of(module)
            if isinstance(registry, dict):  # a scripted module's are views of its compiled object
                self._dicts.append((registry, dict(registry)))
            parts += registry.values()
        parts += type(module).__mro__
        if self._hooks:
            parts += [hook for kind in FORWARD_HOOKS for hook in kind.of(module).values()]
        return parts

    def _dict(self, mapping: dict) -> Iterable[object]:
        self._dicts.append((mapping, dict(mapping)))
        return mapping.values() if len(mapping) <= _LONGEST_SEARCHED else ()

    def _collection(self, collection: list | set | deque) -> Iterable[object]:
        items = list(collection)
        self._collections.append((collection, items))
        return items if len(items) <= _LONGEST_SEARCHED else ()

    def _array(self, array: np.ndarray) -> Iterable[object]:
        if array.size <= _LARGEST_COPIED_ARRAY and array.flags.writeable:
            self._restorers.append(partial(np.copyto, array, array.copy()))
        return ()

    def _generator(self, generator: Generator) -> Iterable[object]:
        self.generators.append(generator)
        self._restorers.append(restorer(generator))
        return ()

    def _stream(self, stream: object) -> Iterable[object]:
        self.streams.append(stream)
        return ()

    def _function(self, function: FunctionType) -> Iterable[object]:
        if str(function.__module__).partition(".")[0] in ("torch", "lfp_lightning", "wandb"):
            return ()
        parts: list[object] = list(function.__closure__ or ())
        namespace = function.__globals__
        for name, is_set in _globals_of(function.__code__).items():
            value = namespace.get(name)
            if name in namespace and (
                (is_set and _is_users(str(function.__module__))) or isinstance(value, _SHARED_STATE)
            ):
                self._variables.append((namespace, namespace.__setitem__, name, value))
                parts.append(value)
            elif isinstance(value, FunctionType) and _is_users(str(value.__module__)):
                parts.append(value)
        return parts

    def _class(self, kind: type) -> Iterable[object]:
        if not _is_users(kind.__module__):
            return ()
        members = {name: value for name, value in vars(kind).items() if name[:2] != "__" or name in _CALLS}
        for name, value in members.items():
            if type(value) in ATOMS or isinstance(value, _SHARED_STATE):
                self._variables.append((vars(kind), partial(setattr, kind), name, value))
        return [value for value in members.values() if isinstance(value, (FunctionType, *_SHARED_STATE))]

    def _cell(self, cell: CellType) -> Iterable[object]:
        try:
            contents = cell.cell_contents
        except ValueError:  # a variable that has no value yet
            return ()
        self._restorers.append(partial(setattr, cell, "cell_contents", contents))
        return [contents]

    def _object(self, item: object) -> Iterable[object]:
        state = getattr(item, "__dict__", None)
        if not isinstance(state, dict) or any(isinstance(value, _THREADING) for value in state.values()):
            return ()
        self._dicts.append((state, dict(state)))
        return [item.param_groups] if isinstance(item, torch.optim.Optimizer) else [*state.values(), type(item)]


def _identical(one: Collection, other: Collection) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))
