"""Borrowing the random number generators without the training run noticing."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def restorer(generator: Generator | ModuleType) -> Callable[[], object]:
    """A function that puts ``generator`` back into its present state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random) or generator is random:
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())  # type: ignore[arg-type]


def _seed(generator: Generator | ModuleType, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


@contextmanager
def borrowed_randomness(
    seed: int | None = None, device: torch.device | None = None, private: Iterable[Generator] = ()
) -> Iterator[None]:
    """Put torch's, numpy's and Python's generators back afterwards, with the device's and any ``private`` ones.

    With a ``seed`` they all start from it, so that the work inside is repeatable. Without one it sees the numbers that
    the run is about to see.
    """
    # Not torch.manual_seed, which would also reseed the devices that are not restored.
    generators = (torch.default_generator, np.random, random, *private)
    restorers = [restorer(generator) for generator in generators]
    backend = None if device is None or device.type == "cpu" else torch.get_device_module(device)
    if backend is not None:
        restorers.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    try:
        if seed is not None:
            for index, generator in enumerate(generators):
                _seed(generator, seed + (index << 20) * (index > 2))  # private generators must not agree
            if backend is not None:
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        for restore in restorers:
            restore()
