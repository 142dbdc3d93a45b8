"""Batches cut from tensors in memory, the same on any number of ranks."""

import signal
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

Batch = tuple[Tensor, Tensor]


class Points(TensorDataset):
    """Inputs and targets that a loader indexes a whole batch at a time, so that nothing is collated."""

    whole_batches = True

    def __getitem__(self, rows: Tensor | slice | int) -> tuple[Tensor, ...]:
        if isinstance(rows, slice) and rows == slice(0, len(self), 1):
            return self.tensors  # The same objects every time, by which a diagnostic knows a repeated full batch.
        return tuple(tensor[rows].contiguous() for tensor in self.tensors)


class BatchShards(DistributedSampler):
    """This rank's rows of each batch: every row goes to exactly one rank, and every rank has a share of every batch.

    It is a ``DistributedSampler`` so that Lightning leaves it in place. Lightning's own would pad with duplicates, and
    would hand each rank different repeats of a full batch instead of different points.

    Args:
        points: The data.
        batch_size: Rows per batch, over all ranks together.
        repeats: Passes over the points in one epoch.
        seed: Fixes the shuffled order of each epoch; None keeps the points in order.
        rank: This process's rank.
        world_size: The number of ranks.
    """

    def __init__(
        self, points: Points, batch_size: int, *, repeats: int, seed: int | None, rank: int, world_size: int
    ) -> None:
        super().__init__(points, world_size, rank, shuffle=seed is not None, seed=seed or 0)
        self.repeats = repeats
        self.size = len(points)
        edges = [*range(0, self.size, batch_size), self.size]
        if len(edges) > 2 and edges[-1] - edges[-2] < world_size:
            del edges[-2]  # Too few rows are left to give one to each rank, so they join the batch before.
        self.shards = [slice(start + rank, stop, world_size) for start, stop in pairwise(edges)]
        self.resume_at: dict[int, int] = {}

    def __len__(self) -> int:
        return self.repeats * len(self.shards)

    def __iter__(self) -> Iterator[Tensor | slice]:
        return islice(self._epoch_rows(), self.first_batch, None)

    @property
    def first_batch(self) -> int:
        """Where this epoch starts: 0, unless a run is resumed in the middle of it."""
        return self.resume_at.get(self.epoch, 0) % len(self)

    def _epoch_rows(self) -> Iterator[Tensor | slice]:
        generator = torch.Generator().manual_seed(hash((self.seed, self.epoch)))
        for _ in range(self.repeats):
            if self.shuffle and len(self.shards) > 1:
                order = torch.randperm(self.size, generator=generator)
                yield from (order[shard] for shard in self.shards)
            else:
                yield from self.shards


class BatchLoader(DataLoader):
    """A loader that leaves the global random state alone and can resume in the middle of an epoch."""

    sampler: BatchShards

    def __init__(self, dataset: Points, sampler: BatchShards, **kwargs: Any) -> None:
        options = {"batch_size": None, "collate_fn": tuple, "generator": torch.Generator(), **kwargs}
        super().__init__(dataset, sampler=sampler, **options)
        self._served = 0

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # Counted here, since workers that prefetch take the sampler ahead of training.
        self._served = self.sampler.first_batch
        batches = super().__iter__()
        self.sampler.resume_at.pop(self.sampler.epoch, None)
        for batch in batches:
            self._served += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.sampler.epoch, "served": self._served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.sampler.resume_at = {state["epoch"]: state["served"]}


def prefetching_options() -> dict[str, object]:
    """The loader's options for a GPU: a worker gathers the next batches, which are pinned so that no copy waits."""
    return {
        "num_workers": 1,
        "prefetch_factor": 4,
        "persistent_workers": True,
        "pin_memory": True,
        "worker_init_fn": _leave_ctrl_c,
    }


def _leave_ctrl_c(worker: int) -> None:
    """Make a worker ignore Ctrl-C. The terminal sends it there too, and the run needs batches until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
