"""Borrowing the random number generators without the training run noticing."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SEARCH_DEPTH = 6
# Longer containers hold data, not transforms or submodules.
_LONGEST_SEARCHED = 256


def generators_in(owner: object) -> list[Any]:
    """The private generators that a dataset, its transforms or a module keep among their attributes."""
    found, seen, level = [], set(), [owner]
    for _ in range(_SEARCH_DEPTH):
        below: list[Any] = []
        for item in level:
            if id(item) in seen or isinstance(item, torch.Tensor | type | ModuleType):
                continue
            seen.add(id(item))
            if isinstance(item, _GENERATOR_TYPES):
                found += [] if isinstance(item, random.SystemRandom) else [item]
            elif isinstance(item, list | tuple | dict):
                if len(item) <= _LONGEST_SEARCHED:
                    below += item.values() if isinstance(item, dict) else item
            else:
                below += (value for name, value in getattr(item, "__dict__", {}).items() if name != "_trainer")
                below += item.modules() if item is owner and isinstance(item, torch.nn.Module) else ()
        level = below
    return found


def _restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


@contextmanager
def borrowed_randomness(
    seed: int | None = None, device: torch.device | None = None, private: Iterable[Any] = ()
) -> Iterator[None]:
    """Put torch's, numpy's and Python's generators back afterwards, with the device's and any ``private`` ones.

    With a ``seed`` the global generators start from it, so that the work inside is repeatable. Without one it sees
    the numbers that the run is about to see.
    """
    restorers = [_restorer(generator) for generator in (torch.default_generator, np.random, random, *private)]
    backend = None if device is None or device.type == "cpu" else torch.get_device_module(device)
    if backend is not None:
        restorers.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    try:
        if seed is not None:
            # Not torch.manual_seed, which would also reseed the devices that are not restored.
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)  # noqa: NPY002 - users' transforms draw from the legacy generator
            random.seed(seed)
            if backend is not None:
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        for restore in restorers:
            restore()
