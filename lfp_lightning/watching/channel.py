"""A line between the ranks that is ours alone, on which no wait is endless."""

import pickle
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lfp_lightning.core import internals


class Channel:
    """A gloo group on the host. Torch does not know of it, so the run's own groups are numbered as without us.

    Every method raises RuntimeError if another rank does not come within ``seconds``. The line is then dead for all.
    """

    def __init__(self, rank: int, size: int, seconds: float) -> None:
        store = internals.DEFAULT_STORE.of()()
        attempt = store.add(f"lfp_lightning/attempts/{rank}", 1)
        own = dist.PrefixStore(f"lfp_lightning/{attempt}", store)
        # Connecting would wait for as long as the run's store does, and this does not.
        own.set(f"here/{rank}", "1")
        own.wait([f"here/{other}" for other in range(size)], timedelta(seconds=seconds))
        self._group: Any = dist.ProcessGroupGloo(own, rank, size, timedelta(seconds=seconds))
        self._size = size

    def numbers(self, own: list[int]) -> list[list[int]]:
        """Every rank's numbers. All must give as many."""
        return [part.tolist() for part in self._gathered(torch.tensor(own, device="cpu"))]

    def objects(self, own: bytes, lengths: list[int]) -> list[object]:
        """Every rank's pickle, whose ``lengths`` are known, loaded. None stands for an empty one."""
        if not any(lengths):
            return [None] * self._size
        parts = self._gathered(_as_tensor(own.ljust(max(lengths))))
        return [_loaded(part[:length]) if length else None for part, length in zip(parts, lengths, strict=True)]

    def first_object(self, own: bytes, length: int) -> object:
        """Rank 0's pickle of that length, loaded. A gather would take its size once for each rank."""
        self._group.broadcast(message := _as_tensor(own.ljust(length)), 0).wait()
        return _loaded(message)

    def add_up(self, values: Tensor) -> None:
        self._group.allreduce([values]).wait()

    def _gathered(self, own: Tensor) -> list[Tensor]:
        self._group.allgather([parts := [torch.empty_like(own) for _ in range(self._size)]], [own]).wait()
        return parts


def _as_tensor(message: bytes) -> Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8)


def _loaded(message: Tensor) -> object:
    return pickle.loads(message.numpy().tobytes())


# One for each default group, and for as long: a rank that hung up first could cut another's last message short.
OPEN: WeakKeyDictionary[object, Channel] = WeakKeyDictionary()
