"""From whatever a plain loop trains on to a loader that can be sampled."""

from collections.abc import Mapping, Sequence, Sized

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lfp_lightning.core import internals
from lfp_lightning.core.calling import ROWS_PER_CALL
from lfp_lightning.core.errors import UsageError

# Tensors are taken for one full batch. The loop may cut them into small ones unseen, so no call gets more than this.
_MOST_ROWS = 4096


def as_loader(split: str, data: object, batch_size: int | None) -> DataLoader | None:
    """A loader whose batches are what the user's ``loss`` takes.

    Args:
        split: The argument's name, for an error.
        data: A loader, a dataset, a list of batches, or tensors: one, or a tuple, list or dict of them.
        batch_size: The rows of the loop's own batches, for tensors and datasets.
    """
    data = data if (wrapped := internals.FABRIC_LOADER.find(data)) is None else wrapped
    if data is None or isinstance(data, DataLoader):
        return data
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size or ROWS_PER_CALL, sampler=_any_order(data))
    parts = [*data.values()] if isinstance(data, Mapping) else data if isinstance(data, tuple | list) else [data]
    if not parts or not (isinstance(data, Mapping | tuple | list) or _is_array(data)):
        raise UsageError(
            f"{split} must be a DataLoader, a dataset, tensors such as (x, y), or a list of batches, not "
            f"{'an empty' if not parts else 'a'} {type(data).__name__}. For a generator, pass a few of its batches."
        )
    if not all(map(_is_array, parts)):
        return of_batches(data if isinstance(data, list) else [data])
    rows = _Rows(data, [torch.as_tensor(part) for part in parts])
    if len({tensor.shape[:1] for tensor in rows.parts}) > 1 or not rows.parts[0].ndim:
        return of_batches([rows.shaped(rows.parts)])  # such as a PINN's interior and boundary points
    return DataLoader(
        rows, batch_size or min(len(rows), _MOST_ROWS) or 1, sampler=_any_order(rows), collate_fn=_unchanged
    )


def _any_order(data: Dataset) -> range | None:
    """A sampler that does not claim, as a sequential one would, to know the order of the loop's own batches."""
    return range(len(data)) if isinstance(data, Sized) and not isinstance(data, IterableDataset) else None


def of_batches(batches: Sequence[object]) -> DataLoader:
    """A loader of exactly these."""
    return DataLoader(batches, batch_size=None, collate_fn=_unchanged)  # type: ignore[arg-type]


def holds_tensors(loader: DataLoader) -> bool:
    """Whether the user gave tensors, and no loader."""
    return isinstance(loader.dataset, _Rows)


class _Rows(Dataset):
    """Tensors with a row for each point, whose batches have the structure that they were given in."""

    def __init__(self, given: object, parts: list[Tensor]) -> None:
        self._keys = list(given) if isinstance(given, Mapping) else None
        self._kind, self.parts = type(given) if isinstance(given, tuple | list) else None, parts

    def shaped(self, parts: list[Tensor]) -> object:
        if self._keys is not None:
            return dict(zip(self._keys, parts, strict=True))
        return parts[0] if self._kind is None else getattr(self._kind, "_make", self._kind)(parts)

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, rows: int | list[int]) -> object:
        return self.shaped([part.detach()[rows].clone().requires_grad_(part.requires_grad) for part in self.parts])

    __getitems__ = __getitem__


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not hasattr(value, "columns")


def _unchanged(batch: object) -> object:
    return batch
