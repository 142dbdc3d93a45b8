"""Attributes of other people's classes, modules and objects that are replaced for a while."""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from types import FunctionType, ModuleType, WrapperDescriptorType
from typing import Any

ABSENT = object()


@cache
def is_users(module: str) -> bool:
    """Whether a module is the user's own code. A library's globals are its caches and registries, which must last."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and module.partition(".")[0] not in (*sys.stdlib_module_names, "lfp_lightning")


def read(owner: object, name: str) -> object:
    """What a namespace, a class, a slot or a cell itself holds, or ``ABSENT``. None of the owner's code is run."""
    if isinstance(owner, type | ModuleType):
        return vars(owner).get(name, ABSENT)
    try:
        return owner.get(name, ABSENT) if type(owner) is dict else object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return ABSENT


def write(owner: object, name: str, value: object) -> None:
    """Set what :func:`read` reads, or delete it for ``ABSENT``."""
    if type(owner) is dict:
        owner.pop(name) if value is ABSENT else owner.update({name: value})
    elif isinstance(owner, type):
        # A metaclass written in C, as pybind11's is, cannot be passed over.
        kinds: Any = type(owner).__mro__
        meta = next(kind for kind in kinds if isinstance(vars(kind).get("__setattr__"), WrapperDescriptorType))
        meta.__delattr__(owner, name) if value is ABSENT else meta.__setattr__(owner, name, value)
    else:
        object.__delattr__(owner, name) if value is ABSENT else object.__setattr__(owner, name, value)


@lru_cache(maxsize=512)
def _wrapper(wrapping: Callable[[Callable], Callable], function: Callable) -> Callable:
    vars(wrapper := wrapping(function))["unpatched"] = function
    return wrapper


class Patches:
    """Wrappers around functions and methods. Other threads call them too, so each must be able to pass a call on."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, str], tuple[object, Callable]] = {}
        self.wrappers: dict[int, Callable] = {}  # by the id of what they wrap

    def wrap(self, owner: object, name: str, wrapping: Callable[[Callable], Callable]) -> None:
        """Replace a function of ``owner`` by ``wrapping(function)``, once. TypeError for a class written in C."""
        if (owner, name) not in self._made:
            function = getattr(owner, name)
            function = getattr(function, "unpatched", function)  # a base class may have been wrapped already
            make = _wrapper if isinstance(function, FunctionType) else _wrapper.__wrapped__  # Others may have no hash.
            earlier, wrapper = read(owner, name), make(wrapping, function)
            write(owner, name, wrapper)
            self._made[owner, name], self.wrappers[id(function)] = (earlier, wrapper), wrapper

    def remove(self) -> None:
        for (owner, name), (earlier, wrapper) in self._made.items():
            if read(owner, name) is wrapper:
                write(owner, name, earlier)
