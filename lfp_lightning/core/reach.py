"""How each kind of object is saved, and which other objects code can get at through it."""

import array
import ctypes
import gc
import io
import mmap
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from itertools import compress, filterfalse
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lfp_lightning.core import effects
from lfp_lightning.core.bytecode import names_in
from lfp_lightning.core.internals import BACKWARD_HOOKS, BUFFERS, FORWARD_HOOKS, PARAMETERS, SCRIPT_STATE, SUBMODULES
from lfp_lightning.core.journal import Journal
from lfp_lightning.core.patching import is_users, read
from lfp_lightning.core.randomness import Generator, is_global, restorer
from lfp_lightning.core.stand_ins import TRACKERS, if_shared, stand_in_for, withheld_stream
from lfp_lightning.core.structures import ATOMS

Parts = Iterable[object]

_TORCHS_OWN = vars(nn.Module())
_REGISTRIES = [name for name, value in _TORCHS_OWN.items() if isinstance(value, dict | set)]
_FORWARD_HOOKS, _BACKWARD_HOOKS = ({kind.name for kind in kinds} for kinds in (FORWARD_HOOKS, BACKWARD_HOOKS))
_OF_WEIGHTS = {PARAMETERS.name, BUFFERS.name, SUBMODULES.name}
_MAKING = {"__init__", "__new__", "__post_init__", "__init_subclass__"}
# The reading itself, the run's wiring, and what is diverted as a whole.
_LEFT_ALONE: tuple[str, ...]
_LEFT_ALONE = ("lfp_lightning.", "torch._dynamo", "torch._inductor", "torch.distributed.fsdp", "torch.overrides")
_LEFT_ALONE += ("torch.utils.tensorboard", "logging.", "enum.", *(f"{name}." for name in TRACKERS))
_TRAINED = ("lfp_lightning.models", "lfp_lightning.data")


class Reach:
    """The things that have been saved so far. A subclass decides when an object's attributes are.

    Args:
        hooks: Whether what the modules' forward hooks remember is saved.
        outputs: Whether files, loggers and sockets get stand-ins. Iterators and queues always do.
    """

    def __init__(self, *, hooks: bool, outputs: bool) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Generator] = []
        self._hooks, self._outputs, self._journal = hooks, outputs, Journal()
        self._seen: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        self._stand_ins: dict[int, object] = {}
        self._frozen: list[tuple[object, Collection[object], Callable[..., object]]] = []
        self._has_scripts = False
        # The user's classes and Python modules. A member is reached once code that was reached spells its name.
        self._namespaces: list[type | ModuleType] = []
        self._names: set[str] = set()
        self._stored: set[str] = set()

    def _defer(self, item: object, attributes: dict[str, object]) -> Parts:
        """The attributes of ``item`` that must be reached now. The others may wait until they are asked for."""
        raise NotImplementedError

    def _keep(self, array: np.ndarray) -> None:
        raise NotImplementedError

    def _walk(self, items: Parts) -> None:
        waiting, seen = [items], self._seen
        while waiting:
            for item in waiting.pop():
                if (method := method_for(type(item))) is not None and id(item) not in seen:  # type: ignore[arg-type]
                    seen[id(item)] = item
                    if parts := method(self, item):
                        waiting.append(parts)
        while self._frozen:  # A tuple or a partial that holds a stand-in has to be made anew.
            item, parts, make = self._frozen.pop()
            if self._stand_ins and not self._stand_ins.keys().isdisjoint(map(id, parts)):
                self._stand_ins[id(item)] = make(*(self._stand_ins.get(id(part), part) for part in parts))

    def _tensor(self, tensor: Tensor) -> Parts:
        self.tensors.append(tensor)
        if attributes := vars(tensor):
            return _unless_atoms(self._journal.note_dict(attributes).values())
        self._journal.empty.append(attributes)
        return ()

    def _module(self, module: nn.Module) -> Parts:
        self.modules.append(module)
        state = self._journal.note_dict(object.__getattribute__(module, "__dict__"))
        registries = [*map(state.get, _REGISTRIES)]
        parts: list[object] = []
        self._journal.empty += filterfalse(None, registries)
        for name in compress(_REGISTRIES, registries):
            registry = state[name]
            if name in _OF_WEIGHTS and type(registry) is dict:
                parts += self._journal.note_dict(registry).values()
                continue
            if isinstance(registry, set):
                self._journal.note_collection(registry)
                continue
            # A scripted module's are views of its compiled object.
            entries = self._journal.note_dict(registry) if isinstance(registry, dict) else dict(registry.items())
            if name in _BACKWARD_HOOKS:
                registry.clear()
            elif name in _FORWARD_HOOKS:
                for key, hook in entries.items():
                    if str(getattr(hook, "__module__", "")).partition(".")[0] in TRACKERS:
                        del registry[key]  # it changes no value, and counts its calls where we cannot see
            if self._hooks or name not in _FORWARD_HOOKS:
                parts += entries.values()
        if issubclass(type(module), torch.jit.RecursiveScriptModule):
            self._has_scripts = True
            for name in SCRIPT_STATE.of(module)():  # they are in its compiled object, and are read as copies
                parts.append(value := getattr(module, name))
                self._undo.append(partial(setattr, module, name, value))
        if users_classes(type(module)) or not _is_plain(state):  # type: ignore[arg-type]
            parts += self._with_class(module, {name: state[name] for name in state.keys() - _TORCHS_OWN.keys()})
        return parts

    def _object(self, item: object) -> Parts:
        kind: Any = type(item)
        if (make := stand_in_for(kind, outputs=self._outputs)) and (stand_in := make(item)) is not None:
            self._stand_ins[id(item)] = stand_in
            return ()
        if issubclass(kind, io.IOBase):
            return self._file(item)  # type: ignore[arg-type]
        if _is_left_alone(kind):
            return ()
        state = object.__getattribute__(item, "__dict__") if kind.__dictoffset__ else {}
        if shared := if_shared(item, list(state.values())):
            self._stand_ins[id(item)] = shared
            return ()
        attributes = dict(self._journal.note_dict(state)) if kind.__dictoffset__ else {}
        attributes |= {
            name: self._journal.note_variable(item, name) for name in _descriptors(kind, MemberDescriptorType)
        }
        return [*self._with_class(item, attributes), *self._fields(item)]

    def _fields(self, item: object) -> Parts:
        """What an extension's object holds, such as a table's columns. Its own code gets at them unseen."""
        names = _descriptors(type(item), GetSetDescriptorType)  # type: ignore[arg-type]
        held = {id(part) for part in gc.get_referents(item) if not isinstance(part, type)} if names else ()
        fields = []
        for name in names if held else ():
            with suppress(Exception):  # some are computed
                fields += [self._journal.note_variable(item, name)] if id(read(item, name)) in held else []
        return fields

    def _with_class(self, item: object, attributes: dict[str, object]) -> Parts:
        parts = [*self._defer(item, attributes)]
        for kind in users_classes(type(item)):  # type: ignore[arg-type]
            if kind not in self._namespaces:
                parts += self._namespace(kind, special=True)
        return parts

    def _file(self, file: io.IOBase) -> Parts:
        try:
            self._undo += [] if file.closed else [partial(_rewind, file, file.tell())]
        except OSError:  # a pipe, or text that is being iterated
            self._stand_ins |= {} if file.writable() else {id(file): withheld_stream(file)}
        return ()

    def _dict(self, mapping: dict) -> Parts:
        saved = self._journal.note_dict(mapping)
        if type(mapping).__name__ == "AttributeDict" and "lightning" in type(mapping).__module__:
            return self._defer(mapping, saved)  # hyperparameters, where a list of files lies beside the rate
        parts = [*_unless_atoms(saved), *_unless_atoms(saved.values()), getattr(type(mapping), "__missing__", None)]
        return parts if type(mapping) is dict else [*parts, *self._object(mapping)]

    def _collection(self, collection: list | set | deque) -> Parts:
        items = _unless_atoms(self._journal.note_collection(collection))
        if type(collection) is set:  # Its order depends on its past, which cannot be put back.
            self._stand_ins[id(collection)] = set(collection)
        return items if type(collection) in (list, set, deque) else [*items, *self._object(collection)]

    def _tuple(self, items: tuple | frozenset) -> Parts:
        if parts := _unless_atoms(items):
            make: Callable = getattr(items, "_make", None) or type(items)
            self._frozen.append((items, items, lambda *new: make(new)))
        return [*parts, *users_classes(type(items))]  # type: ignore[arg-type]

    def _bytes(self, items: bytearray | array.array) -> Parts:
        self._undo.append(partial(items.__setitem__, slice(None), items[:]))  # type: ignore[arg-type,misc]
        return ()

    def _array(self, array: np.ndarray) -> Parts:
        if array.flags.writeable:
            self._keep(array)
        parts = _unless_atoms(array.ravel().tolist()) if array.dtype.hasobject else ()
        return [*parts, *getattr(array, "__dict__", {}).values()]

    def _generator(self, generator: Generator) -> Parts:
        if is_global(generator):
            return ()
        self.generators.append(generator)
        self._undo.append(restorer(generator))
        return [generator.bit_generator] if isinstance(generator, np.random.Generator) else ()

    def _bits(self, bits: np.random.BitGenerator) -> Parts:
        self._undo += [] if is_global(bits) else [partial(setattr, bits, "state", bits.state)]
        return [bits.seed_seq]

    def _seeds(self, seeds: np.random.SeedSequence) -> Parts:
        self._undo.append(partial(seeds.__init__, **seeds.state))  # type: ignore[misc]  # it counts what it spawned
        return ()

    def _method(self, method: MethodType) -> Parts:
        if stand_in := effects.diverted(method):
            self._stand_ins[id(method)] = stand_in
        self._frozen.append((method, [method.__self__], lambda owner: partial(_call_method, owner, method.__name__)))
        return [method.__self__, getattr(method, "__func__", None)]

    def _partial(self, call: partial) -> Parts:
        names, parts = list(call.keywords), [*call.keywords.values(), call.func, *call.args]

        def make(*new: Any) -> partial:
            return partial(new[len(names)], *new[len(names) + 1 :], **dict(zip(names, new, strict=False)))

        self._frozen.append((call, parts, make))
        return parts

    def _cached(self, function: Any) -> Parts:
        if is_users(str(function.__module__)) and not function.cache_info().currsize:
            self._undo.append(function.cache_clear)
        return [function.__wrapped__]

    def _context(self, variable: ContextVar) -> Parts:
        with suppress(LookupError):
            self._undo.append(partial(variable.reset, variable.set(variable.get())))
        return [variable.get(None)]

    def _script(self, _: object) -> Parts:
        self._has_scripts = True
        return ()

    def _function(self, function: FunctionType) -> Parts:
        space = function.__globals__
        module = str(space.get("__name__"))
        if module.partition(".")[0] in ("torch", "lfp_lightning", *TRACKERS):
            return [vars(function).get(name) for name in ("__wrapped__", "unpatched")]
        parts: list[object] = [*(function.__closure__ or ())]
        if not is_users(module):
            return parts
        note, names = self._journal.note_variable, names_in(function.__code__)
        parts += [vars(function), function.__kwdefaults__, function.__defaults__ and note(function, "__defaults__")]
        parts += [note(space, n) for n in names.variables if n in names.stored or type(space.get(n)) not in ATOMS]
        return [*parts, *map(sys.modules.get, names.imports), *self._meet(names.attributes, names.stored)]

    def _class(self, kind: type) -> Parts:
        parts: list[object] = []
        for base in users_classes(kind):
            parts += [] if base in self._namespaces else self._namespace(base, special=True)
            parts += [vars(base).get(name) for name in _MAKING]
        return parts

    def _namespace(self, owner: type | ModuleType, *, special: bool = False) -> Parts:
        if not special and not is_users(str(vars(owner).get("__name__"))):
            return ()
        self._namespaces.append(owner)
        # Python calls special methods with no look at the object.
        called = [v for n, v in vars(owner).items() if n[:2] == "__" and n not in _MAKING and type(v) is FunctionType]
        return [*(called if special else ()), *self._members(owner, self._names)]

    def _meet(self, names: Collection[str], stored: Collection[str] = ()) -> Parts:
        new = {*names} - self._names | {*stored} - self._stored
        self._names.update(names)
        self._stored.update(stored)
        return [value for owner in self._namespaces for value in self._members(owner, new)] if new else ()

    def _members(self, owner: type | ModuleType, names: set[str]) -> Parts:
        members = vars(owner)
        held = names & members.keys() | names & self._stored
        return [self._journal.note_variable(owner, name) for name in held if name[:2] != "__"]


# Saving these costs no more than waiting for them would.
AT_ONCE: set[object] = {None, Reach._tensor, Reach._generator}


@cache
def method_for(kind: type) -> Callable[[Reach, Any], Parts] | None:
    """How an object of that class is saved. None if it cannot change, and leads nowhere."""
    methods: list[tuple[Any, Callable | None]] = [
        ((*ATOMS, np.generic, np.dtype, torch.Size, torch.dtype, torch.device, random.SystemRandom, range), None),
        (type, Reach._class),
        (Tensor, Reach._tensor),
        (nn.Module, Reach._module),
        (dict, Reach._dict),
        (list | set | deque, Reach._collection),
        (tuple | frozenset, Reach._tuple),
        (bytearray | array.array, Reach._bytes),
        (np.ndarray, Reach._array),
        ((memoryview, mmap.mmap, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__), _as_array),
        (Generator, Reach._generator),
        (np.random.BitGenerator, Reach._bits),
        (np.random.SeedSequence, Reach._seeds),
        (FunctionType, Reach._function),
        (ModuleType, Reach._namespace),
        (CellType, lambda reach, cell: [reach._journal.note_variable(cell, "cell_contents")]),
        (MethodType | BuiltinMethodType | MethodWrapperType, Reach._method),
        (partial, Reach._partial),
        (type(lru_cache(len)), Reach._cached),
        (torch.jit.ScriptFunction, Reach._script),
        (staticmethod | classmethod, lambda _, method: [method.__func__]),
        (property, lambda _, attribute: [attribute.fget, attribute.fset]),
        (MappingProxyType, lambda _, mapping: list(mapping.values())),
        (threading.local, lambda _, local: [vars(local)]),
        (ContextVar, Reach._context),
        (weakref.ref, lambda _, reference: [reference()]),
        (weakref.ProxyTypes, lambda _, proxy: _behind(proxy)),
    ]
    return None if kind is object else next((m for kinds, m in methods if issubclass(kind, kinds)), Reach._object)


@cache
def users_classes(kind: type) -> list[type]:
    return [] if _is_left_alone(kind) else [base for base in kind.__mro__ if is_users(str(base.__module__))]


@cache
def _is_left_alone(kind: type) -> bool:
    modules = [f"{base.__module__}." for base in kind.__mro__]
    is_wiring = any(module.startswith(_LEFT_ALONE) and not module.startswith(_TRAINED) for module in modules)
    return is_wiring and not issubclass(kind, nn.Module)


@cache
def _descriptors(kind: type, sort: type) -> list[str]:
    """The names of a class's slots, or of an extension's fields."""
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) or sort is GetSetDescriptorType]
    bases = [base for base in bases if str(base.__module__).partition(".")[0] not in ("builtins", "torch")]
    return [name for base in bases for name, one in vars(base).items() if type(one) is sort and name[:2] != "__"]


def _is_plain(state: dict[str, object]) -> bool:
    """Whether a module's own attributes are all settings, such as a kernel's size, which lead nowhere.

    A long tuple would take long to look through, so it waits like any other attribute.
    """
    for name, value in state.items():
        if type(value) in ATOMS or name in _TORCHS_OWN:
            continue
        if type(value) is not tuple or len(value) > 8 or not ATOMS.issuperset(map(type, value)):
            return False
    return True


def _unless_atoms(items: Collection[object]) -> Collection[object]:
    return () if ATOMS.issuperset(map(type, items)) else items


def _as_array(_: Reach, data: memoryview) -> Parts:
    with suppress(ValueError):  # it is closed
        return [np.asarray(data) if isinstance(data, memoryview) else np.frombuffer(data, np.uint8)]
    return ()


def _behind(proxy: object) -> Parts:
    with suppress(ReferenceError, AttributeError):
        return [proxy.__repr__.__self__]  # type: ignore[attr-defined]
    return ()


def _call_method(owner: object, name: str, /, *args: object, **kwargs: object) -> object:
    return getattr(owner, name)(*args, **kwargs)


def _rewind(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)
