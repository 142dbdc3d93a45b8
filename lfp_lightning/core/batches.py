"""A repeatable sample of a run's data, drawn without touching its loaders or its random numbers."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from lfp_lightning.core.randomness import borrowed_randomness, generators_in
from lfp_lightning.core.unpacking import Unpack, split_batch


def seeded_rows(total: int, size: int | None) -> Tensor:
    """``size`` of ``total`` row numbers, sorted, and the same on every call; all of them where there are no more."""
    if size is None or size >= total:
        return torch.arange(total)
    return torch.from_numpy(np.random.default_rng(0).choice(total, size, replace=False)).sort().values


def _dataset(source: Any) -> Any:
    return source.dataset if isinstance(source, DataLoader) else source


def _indices(source: Any) -> Sequence[int] | None:
    """The dataset indices that ``source`` serves over all ranks, or None for a stream."""
    dataset = _dataset(source)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return None
    sampler = getattr(source, "sampler", None)
    for holder in (getattr(source, "batch_sampler", None), sampler):
        sampler = getattr(holder, "sampler", sampler)
    # Under DDP, Lightning hides a custom sampler inside a wrapper's dataset.
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    chosen = sampler if isinstance(sampler, list | range) else getattr(sampler, "indices", None)
    # A sampler over a subset is how many scripts split one dataset into training and validation.
    return range(len(dataset)) if chosen is None else np.unique(np.asarray(chosen)).tolist()


def count_rows(source: Any) -> int | None:
    """How many points a loader or dataset holds, or None where only reading it would tell."""
    if getattr(_dataset(source), "whole_batches", False):
        return len(_dataset(source).tensors[0])
    indices = None if _parts(source) or _serves_batches(source) else _indices(source)
    return None if indices is None else len(indices)


def is_stream(source: Any) -> bool:
    """Whether the data can only be read in order, and may never end."""
    return any(map(is_stream, _parts(source))) if _parts(source) else _indices(source) is None


def _parts(source: Any) -> list[Any]:
    """The loaders in a list or dict of loaders."""
    parts = list(source.values() if isinstance(source, Mapping) else source if isinstance(source, list | tuple) else ())
    return parts if parts and isinstance(parts[0], DataLoader) else []


def _serves_batches(source: Any) -> bool:
    if isinstance(source, DataLoader):
        return source.batch_sampler is None and not hasattr(source.sampler, "batch_size")
    return not isinstance(source, IterableDataset) and _indices(source) is None


def _stream(dataset: Iterable[Any]) -> Iterator[Any]:
    try:
        return iter(copy.deepcopy(dataset))
    except TypeError as error:
        raise ValueError(
            f"The data is a stream that cannot be copied ({error}), so reading from it would take batches away from "
            "training. Pass probe=(x, y)."
        ) from error


def _draw(source: Any, size: int | None) -> Iterator[Any]:
    dataset, indices = _dataset(source), _indices(source)
    collate = getattr(source, "collate_fn", default_collate)
    if parts := _parts(source):
        for batches in zip(*(_draw(part, size) for part in parts), strict=False):
            yield dict(zip(source, batches, strict=True)) if isinstance(source, Mapping) else list(batches)
    elif getattr(dataset, "whole_batches", False) or (type(dataset) is TensorDataset and collate is default_collate):
        served = torch.as_tensor(indices) if isinstance(indices, list) and type(dataset) is TensorDataset else None
        rows = seeded_rows(len(dataset.tensors[0] if served is None else served), size)
        yield [tensor[rows if served is None else served[rows]] for tensor in dataset.tensors]
    elif _serves_batches(source):
        items = _stream(dataset) if indices is None else (dataset[i] for i in seeded_rows(len(indices), size).tolist())
        yield from map(collate, items) if isinstance(source, DataLoader) else items
    elif indices is None:
        if points := list(islice(_stream(dataset), size)):
            yield collate(points)
    elif indices:
        chosen = [indices[row] for row in seeded_rows(len(indices), size).tolist()]
        if isinstance(source, DataLoader) and source.batch_sampler is None:
            yield collate(dataset[chosen])
        else:
            # One batch for the whole sample, so that a collate function pads every row alike.
            fetch = getattr(dataset, "__getitems__", None)
            yield collate(fetch(chosen) if fetch else [dataset[index] for index in chosen])


def sample_batch(source: Any, size: int, transfer: Unpack) -> Any:
    """The points that :func:`sample` would give, as one batch in the loader's own structure.

    A source that serves ready-made batches gives one of those.
    """
    with borrowed_randomness(0, private=generators_in(source)):
        return transfer(next(_draw(source, size)))


def sample(
    source: Any, size: int | None = None, unpack: Unpack | None = None, *, transfer: Unpack | None = None
) -> tuple[Tensor, Tensor | None]:
    """``size`` points of a loader or dataset as ``(x, y)``, or all of them; ``y`` is None where there are no labels.

    Rows are chosen by index from the whole dataset, whatever the loader's shuffling or sharding. A stream gives its
    first points, read from a copy. A dataset with ``whole_batches = True`` is read through its ``tensors``.
    ``transfer`` is applied to each batch before it is unpacked.

    >>> sample(TensorDataset(torch.arange(100.0), torch.zeros(100)), 5)[0].shape
    torch.Size([5])
    """
    if size is None and is_stream(source):
        raise ValueError("The data is a stream with no known end. Pass the points themselves, as (x, y).")
    xs: list[Tensor] = []
    ys: list[Tensor] = []
    with borrowed_randomness(0, private=generators_in(source)):
        for batch in _draw(source, size):
            x, y = split_batch(batch if transfer is None else transfer(batch), unpack)
            if xs and torch.equal(x, xs[0]):
                break  # the same full batch, served again
            xs.append(x.detach())
            ys += [] if y is None else [y.detach()]
            if size is not None and sum(map(len, xs)) >= size:
                break
    if not xs:
        raise ValueError("The data holds no points. Check the dataset, or pass probe=(x, y).")
    if len({x.shape[1:] for x in xs}) > 1:
        raise ValueError("The inputs differ in shape from batch to batch. Pass probe=(x, y), padded to one shape.")
    rows = seeded_rows(sum(map(len, xs)), size)
    return torch.cat(xs)[rows], torch.cat(ys)[rows] if ys else None
