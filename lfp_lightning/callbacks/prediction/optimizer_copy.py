"""A second optimizer that does to the twin's weights what the run's does to the network's."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from lfp_lightning.core import internals
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.structures import map_tensors
from lfp_lightning.record import State

_PARAMETERS = ("params", "param_names")


def _nested(optimizer: Any) -> list[Any]:
    """The optimizer and those that it wraps, each once."""
    found = {id(optimizer): optimizer}
    for value in vars(optimizer).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if hasattr(item, "param_groups") and hasattr(item, "step") and item is not optimizer:
                found |= {id(inner): inner for inner in _nested(item)}
    return list(found.values())


def _copied(optimizer: Any, counterparts: dict[int, Tensor]) -> Any:
    """``deepcopy`` alone would lose a subclass's attributes, and keep wrappers of ``step`` that call the original."""
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        return _unsharded(optimizer, counterparts)
    originals, hooks = _nested(optimizer), internals.optimizer_hooks()
    memo: dict[int, Any] = counterparts | {id(original): object.__new__(type(original)) for original in originals}
    for original in originals:
        for name, value in vars(original).items():
            if name in hooks:
                setattr(memo[id(original)], name, OrderedDict())
            elif name != "step":
                vars(memo[id(original)])[name] = copy.deepcopy(value, memo)
    return memo[id(optimizer)]


def _unsharded(optimizer: Any, counterparts: dict[int, Tensor]) -> Any:
    """The optimizer that ZeRO shards. Each rank steps the whole twin, so that it never has to wait for another."""
    groups = [group | {"params": [counterparts[id(p)] for p in group["params"]]} for group in optimizer.param_groups]
    return type(optimizer.optim)(groups, **internals.ZERO_DEFAULTS.of(optimizer))


class OptimizerCopy:
    """Takes over what schedulers and hooks set in the groups, and leaves what the optimizer itself counts there.

    Args:
        followed: The run's optimizer, between two steps.
        counterparts: The twin's weight for the ``id`` of each of the network's.

    Attributes:
        optimizer: The copy.
    """

    def __init__(self, followed: Any, counterparts: dict[int, Tensor]) -> None:
        self.followed, self._counterparts = followed, counterparts
        try:
            self.optimizer = _copied(followed, counterparts)
        except (TypeError, RuntimeError, copy.Error) as error:
            raise NotApplicableError(
                f"The twin needs a copy of the optimizer, which cannot be copied ({error})."
            ) from error
        self.note_settings()

    def note_settings(self) -> None:
        """Call this after the followed optimizer's step. Whatever differs before its next was set from outside."""
        self._settings = [{key: _stamp(value) for key, value in group.items()} for group in self.followed.param_groups]

    def take_over_settings(self) -> None:
        for index, group in enumerate(self.followed.param_groups):
            noted = self._settings[index] if index < len(self._settings) else {}
            changed = {
                key: map_tensors(Tensor.clone, value)
                for key, value in group.items()
                if key not in _PARAMETERS
                and (key not in noted or noted[key][0] is not value or noted[key][1] != _stamp(value)[1])
            }
            if index < len(self.optimizer.param_groups):
                self.optimizer.param_groups[index].update(changed)
            else:
                self.optimizer.add_param_group(
                    changed | {"params": [self._counterparts[id(p)] for p in group["params"]]}
                )

    def step(self) -> None:
        # A gradient scaler tells a fused optimizer to skip the step. The twin's gradients are not scaled.
        found_inf = getattr(self.followed, "found_inf", None)
        vars(self.optimizer).update({} if found_inf is None else {"found_inf": found_inf, "grad_scale": None})
        with torch.enable_grad():  # as Lightning calls it
            self.optimizer.step()

    def state(self) -> State:
        state = self.optimizer.state_dict()
        groups = [{k: v for k, v in group.items() if k not in _PARAMETERS} for group in state["param_groups"]]
        numbers = [{k: v for k, v in group.items() if isinstance(v, int | float | Tensor)} for group in groups]
        return {"optimizer": state["state"], "groups": numbers}

    def load(self, state: State) -> None:
        # A second `fit` builds a new optimizer, and then the twin's starts afresh too.
        if getattr(self.followed, "optim", self.followed).state:
            loaded = self.optimizer.state_dict() | {"state": copy.deepcopy(state["optimizer"])}
            for group, numbers in zip(loaded["param_groups"], state.get("groups", ()), strict=False):
                group.update(
                    {key: value for key, value in numbers.items() if key not in ("lr", "momentum", "weight_decay")}
                )
            self.optimizer.load_state_dict(loaded)


def _stamp(value: object) -> tuple[object, int]:
    """What tells a changed setting without a wait for the device."""
    return value, internals.VERSION.of(value) if isinstance(value, Tensor) else 0
