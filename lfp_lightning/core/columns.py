"""A history packed by columns, since ``torch.save`` pays for every object and a long run has hundreds of thousands."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_LARGEST_SMALL_VALUE = 64  # numbers; a larger value is a snapshot
_PER_DOUBLING = 8
_LATEST = 2  # A resumed run drops the reading that closed the earlier one, and goes on from the one before.
_NUMBERS = {"float": torch.float64, "int": torch.int64, "bool": torch.bool}


class Packer:
    """A packer of a growing history into columns. Each call packs only the new readings, so costs about the same.

    Args:
        thin: Keep a key's snapshots only in the first 16 readings, in 8 of each later doubling, and in the last two.
            The rule depends on a reading's position alone, so thinning a thinned history loses nothing more.
    """

    def __init__(self, *, thin: bool) -> None:
        self._thin = thin
        self._start()

    def _start(self) -> None:
        self._columns: dict[Hashable, _Column] = {}
        self._stretches: dict[str, int] = {}
        self._count = 0
        self._last: object = None

    def pack(self, history: Sequence[Mapping[str, object]]) -> list[dict[str, Any]]:
        """The columns of ``history``: one for each key and each type or shape that its values have."""
        if self._count > len(history) or (self._count and history[self._count - 1] is not self._last):
            self._start()
        settled = max(self._count, len(history) - _LATEST) if self._thin else len(history)
        for row in range(self._count, settled):
            for key, value in history[row].items():
                if not self._thin or self._is_kept(row, key, value):
                    _add(self._columns, row, key, value)
            self._count, self._last = row + 1, history[row]
        latest: dict[Hashable, _Column] = {}
        for row in range(settled, len(history)):
            for key, value in history[row].items():
                _add(latest, row, key, value)
        return [column.state() for column in (*self._columns.values(), *latest.values())]

    def _is_kept(self, row: int, key: str, value: object) -> bool:
        if _size(value) <= _LARGEST_SMALL_VALUE:
            return True
        shift = max(0, row.bit_length() - _PER_DOUBLING.bit_length())
        stretch, previous = row >> shift << shift, self._stretches.get(key)
        self._stretches[key] = stretch
        return stretch != previous


def unpack(columns: Sequence[Mapping[str, Any]], length: int) -> list[dict[str, Any]]:
    """The ``length`` readings that :meth:`Packer.pack` made these columns of."""
    history: list[dict[str, Any]] = [{} for _ in range(length)]
    for column in columns:
        kind, values = column["kind"], column["values"]
        if kind == "text":
            values = [column["texts"][index] for index in values.tolist()]
        elif kind != "object":
            values = values.cpu() if kind == "tensor" else values.tolist()
        for row, value in zip(column["rows"].tolist(), values, strict=True):
            history[row][column["key"]] = value
    return history


class _Column:
    def __init__(self, key: str, kind: str) -> None:
        self._key, self._kind = key, kind
        self._rows = torch.empty(0, dtype=torch.int32)
        self._values: Any = [] if kind == "object" else None
        self._texts: dict[str | None, int] = {}
        self.new: list[tuple[int, object]] = []

    def state(self) -> dict[str, Any]:
        if self.new:
            rows, values = zip(*self.new, strict=True)
            self._rows = torch.cat([self._rows, torch.tensor(rows, dtype=torch.int32)])
            self._values, self.new = self._extended(values), []
        texts = {"texts": list(self._texts)} if self._kind == "text" else {}
        return {"key": self._key, "kind": self._kind, "rows": self._rows, "values": self._values, **texts}

    def _extended(self, values: Sequence[Any]) -> Any:
        if self._kind == "object":
            return [*self._values, *values]
        if self._kind == "text":
            packed = torch.tensor(
                [self._texts.setdefault(text, len(self._texts)) for text in values], dtype=torch.int32
            )
        else:
            packed = (
                torch.stack([*values]) if self._kind == "tensor" else torch.tensor(values, dtype=_NUMBERS[self._kind])
            )
        return packed if self._values is None else torch.cat([self._values, packed])


def _add(columns: dict[Hashable, _Column], row: int, key: str, value: object) -> None:
    kind, form = _kind(value)
    if (key, kind, form) not in columns:
        columns[key, kind, form] = _Column(key, kind)
    columns[key, kind, form].new.append((row, value))


def _kind(value: object) -> tuple[str, Hashable]:
    if isinstance(value, Tensor):
        return "tensor", (value.shape, value.dtype, value.device)
    if value is None or isinstance(value, str):
        return "text", None
    kind = type(value).__name__
    return kind if kind in _NUMBERS and not (isinstance(value, int) and abs(value) >= 2**63) else "object", None


def _size(value: object) -> int:
    if isinstance(value, Tensor):
        return value.numel()
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 1
