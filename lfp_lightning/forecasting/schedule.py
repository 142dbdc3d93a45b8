"""A scheduler's future, from a copy of it that drives no optimizer."""

import copy
import dis
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lfp_lightning.core.errors import NotApplicableError

_WRITES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR")
_MOST_TICKS, _MOST_UPDATES = 200_000, 4_000_000
_OPEN_ENDED = 20  # times the step: how far ahead the rates are needed if the run has no planned end
_ARITHMETIC = ("math", "numpy", "bisect", "_bisect")


def present_rates(optimizer: torch.optim.Optimizer) -> Tensor:
    """Each parameter group's learning rate, (G,), in float64. A group that has none counts as 1."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return torch.tensor([1.0 if rate is None else float(rate) for rate in rates], dtype=torch.float64)


class FutureRates:
    """The learning rates to come. A schedule is run ahead once, and again only if the run departs from it."""

    def __init__(self) -> None:
        self._first_tick, self._last_tick, self._rates = 0, -1, torch.empty(0, 0)

    def __call__(self, scheduler: object, period: int, present: Tensor, step: int, end: int | None) -> Tensor:
        """Each parameter group's rate for the next update and those after it, (T, G). The last row holds from there.

        Args:
            scheduler: It steps once in ``period`` updates.
            period: See there.
            present: The rates now, (G,).
            step: The updates so far.
            end: Those that are planned.
        """
        last = min(_OPEN_ENDED * step if end is None else end, step + min(_MOST_UPDATES, period * _MOST_TICKS))
        ticks = torch.arange(step, last + 1) // period
        first, final = int(ticks[0]), int(ticks[-1])
        if final > self._last_tick or not torch.equal(self._at(ticks[:1])[0], present):
            self._rates = scheduled_rates(scheduler, final - first)
            self._first_tick, self._last_tick = first, final
        return self._at(ticks)

    def _at(self, ticks: Tensor) -> Tensor:
        return self._rates[(ticks - self._first_tick).clamp(0, len(self._rates) - 1)]


def scheduled_rates(scheduler: object, count: int) -> Tensor:
    """Each group's rate now and after each of up to ``count`` more steps of ``scheduler``, (steps + 1, G).

    Raises:
        NotApplicableError: If those depend on the run, or if stepping a copy might change something that the run uses.
    """
    name = type(scheduler).__name__
    if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
        raise NotApplicableError(f"{name} does not follow from the step alone")
    optimizer = scheduler.optimizer
    if not _is_self_contained(scheduler, {id(optimizer)}):
        raise NotApplicableError(f"{name} uses objects outside itself, so it cannot be run ahead")
    groups = [{k: copy.deepcopy(v) for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    stand_in = SimpleNamespace(param_groups=groups, defaults=dict(optimizer.defaults), step=None)
    ahead = copy.deepcopy(scheduler, {id(optimizer): stand_in})
    rates = [[float(group["lr"]) for group in groups]]
    # A schedule may refuse to go past its last step, and its last rate then holds.
    with warnings.catch_warnings(), suppress(ValueError, IndexError, ArithmeticError):
        warnings.simplefilter("ignore")
        for _ in range(count):
            ahead.step()
            rates.append([float(group["lr"]) for group in groups])
    return torch.tensor(rates, dtype=torch.float64).clamp_min(0)


def _is_self_contained(value: object, seen: set[int]) -> bool:
    """Whether ``value`` is plain data, or a scheduler or function that reaches only such data and writes to none."""
    if id(value) in seen or value is None or isinstance(value, Number | str | Tensor):
        return True
    seen.add(id(value))
    if isinstance(value, LRScheduler | dict | list | tuple):
        parts = vars(value) if isinstance(value, LRScheduler) else value
        return all(_is_self_contained(part, seen) for part in (parts.values() if isinstance(parts, dict) else parts))
    if isinstance(value, partial):
        return all(_is_self_contained(part, seen) for part in (value.func, *value.args, *value.keywords.values()))
    if isinstance(value, ModuleType | BuiltinFunctionType):
        return getattr(value, "__module__", value.__name__) in _ARITHMETIC
    if not isinstance(value, FunctionType) or any(one.opname in _WRITES for one in dis.get_instructions(value)):
        return False
    # A copy shares a function's surroundings, so a list there could be appended to.
    return all(not isinstance(part, list | dict) and _is_self_contained(part, seen) for part in _surroundings(value))


def _surroundings(function: FunctionType) -> Iterator[object]:
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield from function.__defaults__ or ()
    names = (one.argval for one in dis.get_instructions(function) if one.opname == "LOAD_GLOBAL")
    yield from (function.__globals__[name] for name in names if name in function.__globals__)
