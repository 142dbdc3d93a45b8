"""The tensors inside anyone's batch, arguments or output: nested containers, dataclasses and other objects."""

import copy
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

T = TypeVar("T")
ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_SHARED = (nn.Module, type, ModuleType, FunctionType, MethodType)
_DEPTH = 8


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
        return ()
    state: Any = object.__getstate__(value)  # a pair where there are slots
    return [item for part in (state if isinstance(state, tuple) else [state]) if part for item in part.values()]


def _leaves(value: object, found: dict[int, object], depth: int = 0) -> dict[int, object]:
    if isinstance(value, (Tensor, *_SHARED)):
        found[id(value)] = value
    elif type(value) not in ATOMS and depth < _DEPTH:
        for part in _parts(value):
            _leaves(part, found, depth + 1)
    return found


def tensors_in(value: object) -> list[Tensor]:
    """Each tensor in ``value`` once, in a repeatable order. Modules are not looked into."""
    return [leaf for leaf in _leaves(value, {}).values() if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], value: T) -> T:
    """A copy of ``value`` with ``function`` applied once to each tensor.

    >>> import torch
    >>> map_tensors(torch.neg, {"x": [torch.ones(1)], "name": "a"})
    {'x': [tensor([-1.])], 'name': 'a'}
    """
    memo = {key: function(leaf) if isinstance(leaf, Tensor) else leaf for key, leaf in _leaves(value, {}).items()}

    def rebuilt(part: Any) -> Any:
        if id(part) in memo or type(part) in ATOMS:
            return memo.get(id(part), part)
        if type(part) in (list, tuple):
            return type(part)(map(rebuilt, part))
        if type(part) is dict:
            return {key: rebuilt(item) for key, item in part.items()}
        return part.copy() if isinstance(part, np.ndarray) else copy.deepcopy(part, memo)

    return rebuilt(value)


def with_tensors(value: T, replacements: Mapping[int, Tensor]) -> T:
    """A fresh copy of ``value`` in which the tensors at these positions of :func:`tensors_in` are replaced."""
    by_identity = {id(tensor): replacements[at] for at, tensor in enumerate(tensors_in(value)) if at in replacements}
    return map_tensors(lambda tensor: by_identity[id(tensor)] if id(tensor) in by_identity else _fresh(tensor), value)


def fresh(value: T) -> T:
    """A copy that a training step may write into."""
    return map_tensors(_fresh, value)


def _fresh(tensor: Tensor) -> Tensor:
    copied = tensor.detach().clone()
    return copied.requires_grad_() if tensor.requires_grad else copied


def plain(tensor: Tensor) -> Tensor:
    """``tensor`` without its subclass, whose own indexing may need labels that a slice has lost."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
