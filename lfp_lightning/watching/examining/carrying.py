"""Whether a loop clears its gradients between steps, seen in its own backward passes."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

_ENOUGH_UPDATES, _MOST_PASSES = 3, 256


class CarryCheck:
    """Looks at one weight as each of the first backward passes begins, until one after an update finds it clear.

    Gradients may gather for as long as the weight stands still, so only the first pass after it has moved counts.

    Attributes:
        carried: How many of those in a row found the gradient still there; 0 until there are enough to be sure.
    """

    def __init__(self) -> None:
        self.carried = 0
        self._hook: RemovableHandle | None = None
        self._passes: list[tuple[Tensor, Tensor]] = []  # the weight's sum, and whether it had a gradient
        self._is_over = False

    def look(self, weights: Iterable[Tensor]) -> None:
        """Judge the passes so far. Call it after a step, outside any reading."""
        if self._is_over:
            return
        if self._hook is None:
            weight = next((one for one in weights if one.grad is not None and not one.grad.is_sparse), None)
            self._is_over = weight is None
            if weight is not None:
                self._hook = weight.register_hook(unserializable_hook(lambda _: self._note(weight)))
            return
        found = [bool(had) for (before, _), (now, had) in pairwise(self._passes) if before != now]
        if not all(found) or len(found) >= _ENOUGH_UPDATES or len(self._passes) >= _MOST_PASSES:
            self.carried = len(found) * (all(found) and len(found) >= _ENOUGH_UPDATES)
            self.release()

    def _note(self, weight: Tensor) -> None:
        """Note the weight as a backward pass reaches it. The host does not wait for the device here."""
        if len(self._passes) < _MOST_PASSES:
            had = torch.zeros((), dtype=torch.bool) if weight.grad is None else weight.grad.any()
            self._passes.append((weight.detach().sum(), had))

    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._passes, self._is_over = None, [], True
