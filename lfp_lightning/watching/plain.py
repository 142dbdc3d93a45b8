"""Reducing values to tensors and primitives. One numpy scalar in a checkpoint would stop the user's own resume."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch

from lfp_lightning.core.errors import UsageError


def to_plain(value: object, where: str, *, unwrap_scalars: bool = False, exactly: bool = False) -> Any:
    """A detached copy on the CPU that loads under ``weights_only``. ``where`` names the value in an error.

    With ``exactly``, a value that would come back as another type is an error too.
    """
    if exactly and type(value) not in (torch.Tensor, dict, list, tuple, bool, int, float, str, type(None)):
        raise UsageError(f"{where} is a {type(value).__name__}, which a checkpoint would not give back.")
    if isinstance(value, np.generic | np.ndarray) and (value.ndim == 0 or value.dtype.kind not in "biufc"):
        value = value.tolist()
    if isinstance(value, np.ndarray | complex):
        value = torch.from_numpy(np.array(value))
    if isinstance(value, torch.Tensor):
        if unwrap_scalars and value.ndim == 0 and not value.is_complex():
            return value.item()
        return value.detach().as_subclass(torch.Tensor).to("cpu", copy=True)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {
            to_plain(key, where): to_plain(item, f"{where}[{key!r}]", unwrap_scalars=unwrap_scalars, exactly=exactly)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [to_plain(item, where, unwrap_scalars=unwrap_scalars, exactly=exactly) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, PathLike):
        return fspath(value)
    raise UsageError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold safely. "
        "Use numbers, strings, tensors or arrays, and lists or dicts of them."
    )
