"""The state behind a module or a dataset, saved just before code gets at it and put back afterwards.

An object's attributes are not looked into until they are asked for, which ``__getattribute__`` of its class reports for
as long as a snapshot is open. So what is merely held costs nothing, and what is used is saved whatever its size.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from types import FrameType
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from lfp_lightning.core.bytecode import glances_in
from lfp_lightning.core.effects import is_the_models
from lfp_lightning.core.internals import BUFFERS, GLOBAL_HOOKS, GRADIENT_HOOKS, MODULE_STATE, TRAINER, unrecorded
from lfp_lightning.core.patching import Patches
from lfp_lightning.core.randomness import seed_late
from lfp_lightning.core.reach import AT_ONCE, Parts, Reach, method_for, users_classes
from lfp_lightning.core.structures import ATOMS
from lfp_lightning.core.write_guard import WriteGuard, undo_all

# Through these, code gets at all of an object's attributes, or at all of a dict's values.
_WHOLE = frozenset({"__dict__", "__getstate__", "__reduce_ex__"})
_WHOLE_DICT = frozenset({"values", "items", "get", "pop", "popitem", "setdefault", "copy"})
_BOOKKEEPERS = ("torch.nn.modules.module", "lfp_lightning.", "functools")  # whose use of `__dict__` takes nothing out
_gradient_hooks = attrgetter(*(kind.name for kind in GRADIENT_HOOKS))
_INDEXED = (list, tuple, dict, np.ndarray, np.memmap)


class _Thread(threading.local):
    innermost: "Snapshot | None" = None


_here = _Thread()


def _reporting(real: Callable) -> Callable:
    def report(item: object, name: str) -> object:
        snapshot = _here.innermost
        if snapshot is None or name not in snapshot.awaited:
            return real(item, name)
        return snapshot.fetch(item, name, real, sys._getframe(1))

    return report


def _passing(real: Callable) -> Callable:
    return lambda item: real(item)


class _Glance:
    """Takes the place of a container for the one instruction that indexes it, so that only the item is reached."""

    def __init__(self, snapshot: "Snapshot", container: Any, indices: int) -> None:
        self._snapshot, self._container, self._indices = snapshot, container, indices

    def __getitem__(self, key: object) -> object:
        item, container = self._container[key], self._container
        if self._indices > 1 and type(item) in _INDEXED:
            return _Glance(self._snapshot, item, self._indices - 1)
        if isinstance(key, slice) and isinstance(container, list | tuple):
            return type(item)(map(self._snapshot.reached, item))
        if isinstance(item, np.void):  # a row of a structured array can be written into
            self._snapshot.reached(container)
        is_copy = isinstance(container, np.ndarray) and not container.dtype.hasobject
        return item if is_copy and not np.may_share_memory(item, container) else self._snapshot.reached(item)


class Snapshot(Reach):
    """A context after which all that was done to ``roots``, and to whatever code reached from them, is undone.

    Enter its ``guard`` inside it. No weight has a gradient there, and hooks on gradients are off. Of nested snapshots
    the innermost does the saving.

    Args:
        roots: Modules, datasets or any other objects.
        guard: The mode that guards their tensors, if it has more to do than that.
        hooks: False leaves what forward hooks remember to an enclosing snapshot, so that a caller's own can report.
        outputs: Whether files, loggers and sockets get stand-ins.
        read_only: Whether arrays are locked and not copied, so that writing into one raises.

    Attributes:
        modules: Those that have been reached, among them all that are registered in a root.
        generators: Likewise the random number generators.
        awaited: The names of attributes that may not have been saved yet.
    """

    def __init__(
        self,
        *roots: object,
        guard: WriteGuard | None = None,
        hooks: bool = True,
        outputs: bool = True,
        read_only: bool = False,
    ) -> None:
        self._outer = outer = _here.innermost
        super().__init__(hooks=hooks or outer is None, outputs=outputs)
        self.guard, self._roots, self._read_only = guard or WriteGuard(), roots, read_only
        self.awaited: set[str] = set(outer.awaited if outer else _WHOLE)
        self._chain: list[Snapshot] = [*outer._chain, self] if outer else [self]
        self._patches: Patches = outer._patches if outer else Patches()
        self._waiting: dict[int, dict[str, object]] = {}
        self._replacements: dict[int, object] = {}
        self._visitors: list[Callable[[nn.Module], None]] = []
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._locked: list[np.ndarray] = []

    def __enter__(self) -> Self:
        try:
            for name in GRADIENT_HOOKS:
                name.of(Tensor)
            for root in self._roots:
                for name in MODULE_STATE if isinstance(root, nn.Module) else ():
                    name.of(root)
            self._reach([*self._roots, *(hooks for kind in GLOBAL_HOOKS if self._hooks and (hooks := kind.of(nn)))])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        _here.innermost = None
        try:
            self._journal.restore()
            undo_all(self._undo)
            for array in sorted(self._locked, key=lambda array: not array.flags.owndata):
                array.flags.writeable = True
            if self._gradients:
                with unrecorded():
                    for weight, gradient in self._gradients:
                        weight.grad = gradient
                        for hooks in filter(None, _gradient_hooks(weight)):
                            if id(hooks) not in self._seen:  # the step has registered its first
                                hooks.clear()
        finally:
            _here.innermost = self._outer
            self._chain.clear()  # or the copies, and the guard's graph, would last until a garbage collection
            if self._outer is None:
                self._patches.remove()
            else:
                self._outer.guard.excused |= self.guard.excused

    def substitute(self, replacements: dict[int, Any]) -> None:
        """Put ``replacements[id(item)]`` wherever ``item`` was held, also in places that are reached only later."""
        self._replacements |= replacements
        if replacements:
            outer = [snapshot._replacements for snapshot in self._chain[:-1]]
            self._journal.replace(set(replacements).union(*outer), self._replaced)

    def visit_modules(self, visitor: Callable[[nn.Module], None]) -> None:
        """Call ``visitor`` on each module, also on those that are reached only later."""
        self._visitors.append(visitor)
        for module in self.modules:
            visitor(module)

    def reached(self, item: object) -> object:
        """Save ``item``, and give what code may use in its place."""
        if type(item) not in ATOMS and id(item) not in self._seen:
            self._reach([item])
        return self._replaced(item)

    def fetch(self, item: object, name: str, real: Callable, caller: FrameType) -> object:
        """An attribute that ``caller`` asks for, once what it leads to has been saved."""
        if name == "__dict__" and str(caller.f_globals.get("__name__")).startswith(_BOOKKEEPERS):
            return real(item, name)
        if id(item) not in self._waiting and any(id(item) in outer._waiting for outer in self._chain):
            self._reach([item])
        if name not in self._names:
            self._reach(self._meet([name]))
        waiting = self._waiting.get(id(item), {})
        is_dict = issubclass(type(item), dict)
        if name in _WHOLE or "__getattribute__" in self._names or (is_dict and name in _WHOLE_DICT):
            self._reach(list(waiting.values()))
            self._journal.replace(self._stand_ins.keys(), self._replaced)
        if name not in waiting or (name == TRAINER.name and not is_the_models()):
            return real(item, name)
        held = waiting[name]
        if type(held) in _INDEXED and not is_dict and id(held) not in self._seen:
            indices = glances_in(caller.f_code).get((caller.f_lasti, name))
            if indices is not None and real(item, name) is held:
                return _Glance(self, held, indices) if indices else held
        replacement, value = self.reached(held), real(item, name)
        return replacement if value is held else value

    def _replaced(self, item: object) -> object:
        for snapshot in self._chain:
            item = snapshot._replacements.get(id(item), item)
        return self._stand_ins.get(id(item), item)

    def _reach(self, items: Parts) -> None:
        _here.innermost = None  # our own looks are not the model's
        try:
            marks, namespaces = self._journal.marks(), len(self._namespaces)
            modules, tensors, generators = len(self.modules), len(self.tensors), len(self.generators)
            with unrecorded():
                self._walk(items)
                self._guard(self.tensors[tensors:], self.modules[modules:])
                if ids := set(self._stand_ins).union(*(snapshot._replacements for snapshot in self._chain)):
                    self._journal.replace(ids, self._replaced, marks)
            self.awaited.update(n for owner in self._namespaces[namespaces:] for n in vars(owner) if n[:2] != "__")
            for index, generator in enumerate(self.generators[generators:], generators):
                seed_late(generator, index)
            for visitor in self._visitors:
                for module in self.modules[modules:]:
                    visitor(module)
        finally:
            _here.innermost = self

    def _guard(self, tensors: list[Tensor], modules: Iterable[nn.Module]) -> None:
        others = []
        for tensor in tensors:
            if not (tensor.requires_grad and tensor.is_leaf):
                others.append(tensor)
                continue
            self._gradients.append((tensor, tensor.grad))
            tensor.grad = None
            for hooks in filter(None, _gradient_hooks(tensor)):
                self._seen[id(hooks)] = self._journal.note_dict(hooks)
                hooks.clear()
        self.guard.add(tensors, others)
        # No mode sees inside TorchScript, or an extension's own kernel for running statistics.
        for tensor in self.guard.checked if self._has_scripts else ():
            self.guard.save(tensor)
        for module in modules:
            for name, buffer in BUFFERS.of(module).items() if module.training else ():
                if name.startswith("running_") and buffer is not None and not module.__module__.startswith("torch."):
                    self.guard.save(buffer)

    def _defer(self, item: object, attributes: dict[str, object]) -> Parts:
        now, waiting, kind = [], {}, type(item)
        for name, value in attributes.items():
            if type(value) in ATOMS:
                continue
            if method_for(type(value)) in AT_ONCE:  # type: ignore[arg-type]
                now.append(value)
            else:
                waiting[name] = value
        if waiting or users_classes(kind):  # type: ignore[arg-type]
            try:
                self._patches.wrap(kind, "__getattribute__", _reporting)
            except TypeError:  # a class written in C
                return attributes.values()
            if kind.__name__ == "AttributeDict" and issubclass(kind, dict):
                self._patches.wrap(kind, "__getitem__", _reporting)
                self._patches.wrap(kind, "__iter__", _passing)  # `**` would otherwise go around __getitem__
                self.awaited |= _WHOLE_DICT
            self._waiting[id(item)] = waiting
            self.awaited.update(waiting)
        return now

    def _keep(self, array: np.ndarray) -> None:
        if self._read_only:
            with suppress(ValueError):  # An array over a tensor's memory could not be unlocked again.
                array.flags.writeable = True
                array.flags.writeable = False
                self.guard.saves_borrowed_memory = True  # torch writes into an array whatever its flags
                self._locked.append(array)
                return
        self.guard.save_array(array)
