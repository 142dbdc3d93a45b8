"""Run a model in another floating-point precision without touching its parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CASTS = (Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)


def map_leaves(function: Callable[[object], object], value: Any) -> Any:
    """Apply ``function`` to everything inside nested plain lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


class Precision(TorchFunctionMode):
    """A context in which every torch operation takes and returns ``dtype`` in place of other floating-point types.

    Example:
        >>> with Precision(torch.float64):
        ...     torch.nn.Linear(2, 2).bfloat16()(torch.ones(2)).dtype
        torch.float64
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        args, kwargs = map_leaves(self._cast, (args, kwargs or {}))
        if func in _CASTS and args[0].is_floating_point():
            return args[0]
        result = func(*args, **kwargs)
        return self._cast(result) if isinstance(result, Tensor) else result

    def _cast(self, value: object) -> object:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self.dtype)
        if isinstance(value, Tensor) and value.is_complex():
            return value.to(self.dtype.to_complex())
        return self.dtype if isinstance(value, torch.dtype) and value.is_floating_point else value
