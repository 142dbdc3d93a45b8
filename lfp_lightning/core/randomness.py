"""Borrowing the random number generators without the training run noticing."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
_private_seed: ContextVar[int | None] = ContextVar("private_seed", default=None)


def restorer(generator: Generator | ModuleType) -> Callable[[], object]:
    """A function that puts ``generator`` back into its present state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random) or generator is random:
        return partial(generator.setstate, generator.getstate())
    if generator is np.random and isinstance(state := np.random.get_state(), tuple):  # noqa: NPY002
        return partial(np.random.set_state, (state[0], state[1].tolist(), *state[2:]))  # a list is read much faster
    return partial(generator.set_state, generator.get_state())  # type: ignore[arg-type]


def is_global(generator: object) -> bool:
    """Whether a generator is a global one, which :func:`borrowed_randomness` always puts back.

    A function that was imported by name leads to such a generator.
    """
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    defaults = [torch.default_generator, *torch.cuda.default_generators, bits]
    owners = [getattr(function, "__self__", None) for function in (random.random, np.random.rand)]
    return any(generator is one for one in (*defaults, *owners))


def _seed(generator: Generator | ModuleType, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def seed_late(generator: Generator, index: int) -> None:
    """Seed a private generator as the present :func:`borrowed_randomness` does those that it was given."""
    if (seed := _private_seed.get()) is not None:
        _seed(generator, seed + (index + 3 << 20))  # private generators must not agree


@contextmanager
def borrowed_randomness(
    seed: int | None = None, device: torch.device | None = None, private: Sequence[Generator] | None = None
) -> Iterator[None]:
    """Put torch's, numpy's and Python's generators back afterwards, with the device's and any ``private`` ones.

    With a ``seed`` they all start from it, so that the work inside is repeatable. Without one it sees the numbers that
    the run is about to see.
    """
    # Not torch.manual_seed, which would also reseed the devices that are not restored.
    generators = (torch.default_generator, np.random, random)
    restorers = [restorer(generator) for generator in (*generators, *(private or ()))]
    backend = None if device is None or device.type == "cpu" else torch.get_device_module(device)
    if backend is not None:
        restorers.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    if private is not None:
        restorers.append(partial(_private_seed.reset, _private_seed.set(seed)))
    try:
        if seed is not None:
            for generator in generators:
                _seed(generator, seed)
            for index, own in enumerate(private or ()):
                seed_late(own, index)
            if backend is not None:
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        for restore in restorers:
            restore()
