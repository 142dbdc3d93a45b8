"""A repeatable sample of a run's data, drawn without touching its loaders or its random numbers."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, TensorDataset, default_collate

from lfp_lightning.core.calling import ROWS_PER_CALL
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.internals import WRAPPED_SAMPLER
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.snapshot import Snapshot
from lfp_lightning.core.stand_ins import WithheldError
from lfp_lightning.core.structures import T, fresh
from lfp_lightning.core.unpacking import Unpack, split_batch

_VALUES_PER_BATCH = 1 << 14


def seeded_rows(total: int, size: int | None) -> Tensor:
    """``size`` of ``total`` row numbers, sorted, and the same on every call; all of them where there are no more."""
    if size is None or size >= total:
        return torch.arange(total)
    return torch.from_numpy(np.random.default_rng(0).choice(total, size, replace=False)).sort().values


def _dataset(source: object) -> Any:
    return source.dataset if isinstance(source, DataLoader) else source


def _indices(source: object) -> Sequence[int] | None:
    """The dataset indices that ``source`` serves over all ranks, or None for a stream."""
    dataset = _dataset(source)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return None
    sampler = getattr(source, "sampler", None)
    for holder in (getattr(source, "batch_sampler", None), sampler):
        sampler = getattr(holder, "sampler", sampler)
    if type(sampler).__name__ == "DistributedSamplerWrapper" and "lightning" in type(sampler).__module__:
        sampler = WRAPPED_SAMPLER.of(sampler)
    chosen = sampler if isinstance(sampler, list | range) else getattr(sampler, "indices", None)
    # A sampler over a subset is how many scripts split one dataset into training and validation.
    return range(len(dataset)) if chosen is None else np.unique(np.asarray(chosen)).tolist()


def _holds_tensors(source: object) -> bool:
    """Whether batches can be cut straight from the dataset's ``tensors``."""
    dataset, collate = _dataset(source), getattr(source, "collate_fn", default_collate)
    return getattr(dataset, "whole_batches", False) or (type(dataset) is TensorDataset and collate is default_collate)


def count_items(source: object) -> int | None:
    """How many items a loader or dataset holds, or None for a stream. An item may be a whole batch."""
    if getattr(_dataset(source), "whole_batches", False):
        return len(_dataset(source).tensors[0])
    if parts := _parts(source):
        return None if is_stream(source) else max(count_items(part) or 0 for part in parts)
    return None if (indices := _indices(source)) is None else len(indices)


def count_rows(source: object) -> int | None:
    """How many points a loader or dataset holds, or None where only reading it would tell."""
    return None if _parts(source) or (_serves_batches(source) and not _holds_tensors(source)) else count_items(source)


def is_stream(source: object) -> bool:
    """Whether the data can only be read in order, or reading it takes from a queue or an iterator."""
    if parts := _parts(source):
        return any(map(is_stream, parts))
    if _indices(source) is None:
        return True
    try:
        _borrowing(source, lambda: list(_draw(source, 1, 1)))
    except Exception as error:  # any other is for the draw itself to report
        return isinstance(error, WithheldError)
    return False


def _parts(source: object) -> list[DataLoader]:
    """The loaders in a list or dict of loaders."""
    parts = list(source.values() if isinstance(source, Mapping) else source if isinstance(source, list | tuple) else ())
    return parts if parts and isinstance(parts[0], DataLoader) else []


def _serves_batches(source: object) -> bool:
    if isinstance(source, DataLoader):
        return source.batch_sampler is None and not hasattr(source.sampler, "batch_size")
    return not isinstance(source, IterableDataset) and _indices(source) is None


def batch_size_of(source: object) -> int | None:
    """The items in one of the source's batches, or None where a sampler of the user's own decides that."""
    if parts := _parts(source):
        sizes = [batch_size_of(part) for part in parts]
        return None if None in sizes else max(filter(None, sizes))
    if getattr(_dataset(source), "whole_batches", False):
        return max(ROWS_PER_CALL, _VALUES_PER_BATCH // _dataset(source).tensors[0].shape[1:].numel())
    if not isinstance(source, DataLoader):
        return ROWS_PER_CALL
    if _serves_batches(source):
        return 1
    return getattr(source.sampler if source.batch_sampler is None else source.batch_sampler, "batch_size", None)


class LoaderFacts(NamedTuple):
    """What can be known of a loader, or of None, without reading it. A stream has no ``items``."""

    has_any: bool
    items: int
    is_stream: bool
    batch_size: int | None

    @classmethod
    def of(cls, loader: Any) -> "LoaderFacts":
        items = 0 if loader is None else count_items(loader)
        try:
            has_any = bool(len(loader) if items is None else items)
        except (TypeError, NotImplementedError):  # a stream of unknown length
            has_any = True
        except ValueError:  # a wrapper of no loaders at all
            has_any = False
        return cls(True, items or 0, is_stream(loader), batch_size_of(loader)) if has_any else cls(False, 0, True, None)


def _stream(dataset: Iterable[object]) -> Iterator[object]:
    try:
        return iter(copy.deepcopy(dataset))
    except TypeError as error:
        raise NotApplicableError(
            f"The data is a stream that cannot be copied ({error}), so reading from it would use it up. "
            "Pass the points themselves, as (x, y)."
        ) from error


def _draw(source: object, size: int | None, per_batch: int | None, mixed: bool = False) -> Iterator[object]:
    dataset, indices = _dataset(source), _indices(source)
    collate: Callable = getattr(source, "collate_fn", default_collate)
    if parts := _parts(source):
        drawn = [
            list(_draw(part, size, per_batch and min(per_batch, batch_size_of(part) or per_batch), mixed))
            for part in parts
        ]
        for batches in islice(zip(*map(cycle, drawn), strict=False), max(map(len, drawn))):
            yield dict(zip(source, batches, strict=True)) if isinstance(source, Mapping) else list(batches)
    elif _holds_tensors(source):
        served = torch.as_tensor(indices) if isinstance(indices, list) and type(dataset) is TensorDataset else None
        for rows in _grouped(
            seeded_rows(len(dataset.tensors[0] if served is None else served), size), per_batch, mixed
        ):
            yield [tensor[rows if served is None else served[rows]] for tensor in dataset.tensors]
    elif _serves_batches(source):
        items = _stream(dataset) if indices is None else (dataset[i] for i in seeded_rows(len(indices), size).tolist())
        yield from map(collate, items) if isinstance(source, DataLoader) else items
    elif indices is None:
        if points := list(islice(_stream(dataset), size)):
            yield collate(points)
    else:
        fetch = getattr(dataset, "__getitems__", None)
        for rows in _grouped(seeded_rows(len(indices), size), per_batch, mixed):
            chosen = [indices[row] for row in rows.tolist()]
            if isinstance(source, DataLoader) and source.batch_sampler is None:
                yield collate(dataset[chosen])
            else:
                yield collate(fetch(chosen) if fetch else [dataset[index] for index in chosen])


def _grouped(rows: Tensor, per_batch: int | None, mixed: bool) -> list[Tensor]:
    if mixed and len(rows) > (per_batch or len(rows)):
        rows = rows[np.random.default_rng(0).permutation(len(rows))]
    groups = list(rows.split(per_batch or len(rows))) if len(rows) else []
    if len(groups) > 1 and len(groups[-1]) == 1 < len(groups[0]):  # a step that squeezes would lose a lone row's axis
        groups[-2:] = [torch.cat(groups[-2:])]
    return groups


def _borrowing(source: object, work: Callable[[], T], *, read_only: bool = True) -> T:
    """The result of ``work()``, with random transforms drawn from fixed seeds and the dataset put back afterwards.

    Its arrays may be most of the memory, so they are copied only if it fails with them locked.
    """
    snapshot = Snapshot(source, outputs=False, read_only=read_only)
    try:
        with snapshot, snapshot.guard, borrowed_randomness(0, private=snapshot.generators), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return work()
    except Exception:
        if not snapshot.guard.saves_borrowed_memory:
            raise
    return _borrowing(source, work, read_only=False)


def sample_batches(
    source: object, size: int | None, *, whole: bool = False, mixed: bool = False, most: int | None = None
) -> list[Any]:
    """``size`` items, or all, as batches in the loader's own structure and size; with ``whole``, as one if it can be.

    Items are chosen by index from the whole dataset, whatever the loader's shuffling or sharding. They come in its
    order, or with ``mixed`` in a fixed random one, unless the loader itself serves them in order. A batch has at
    ``most`` that many items.
    """
    per_batch = None if whole else min(filter(None, [batch_size_of(source), most]), default=None)
    mixed &= not isinstance(getattr(source, "sampler", None), SequentialSampler)
    return _borrowing(source, lambda: [fresh(one) for one in islice(_draw(source, size, per_batch, mixed), size)])


def sample(
    source: object, size: int | None = None, unpack: Unpack | None = None, *, transfer: Unpack | None = None
) -> tuple[Tensor, Tensor | None]:
    """``size`` points of a loader or dataset as ``(x, y)``, or all of them; ``y`` is None where there are no labels.

    They are collated as one batch, so that every row is padded alike. A stream gives its first points, read from a
    copy. ``transfer`` is applied to each batch before it is unpacked.

    >>> sample(TensorDataset(torch.arange(100.0), torch.zeros(100)), 5)[0].shape
    torch.Size([5])
    """
    if size is None and count_items(source) is None:
        raise UsageError("The data is a stream with no known end. Pass the points themselves, as (x, y).")

    def joined() -> tuple[Tensor, Tensor | None]:
        batches = _draw(source, size, None)
        return join_batches(batches if transfer is None else map(transfer, map(fresh, batches)), size, unpack)

    return _borrowing(source, joined)


def join_batches(batches: Iterable[object], size: int | None, unpack: Unpack | None) -> tuple[Tensor, Tensor | None]:
    """``size`` of the points in these batches as ``(x, y)``. No more batches are taken than that needs."""
    xs: list[Tensor] = []
    ys: list[Tensor] = []
    for batch in batches:
        x, y = split_batch(batch, unpack)
        if xs and (x.shape[1:] != xs[0].shape[1:] or torch.equal(x, xs[0])):
            break  # padded to another length, or the same full batch again
        xs.append(x.detach())
        ys += [] if y is None else [y.detach()]
        if size is not None and sum(map(len, xs)) >= size:
            break
    if not xs:
        raise UsageError("The data holds no points. Check the dataset, or pass probe=(x, y).")
    rows = seeded_rows(sum(map(len, xs)), size)
    return torch.cat(xs)[rows], torch.cat(ys)[rows] if ys else None
