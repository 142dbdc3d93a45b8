"""Working together across DDP processes, so that an error on one of them never leaves the others waiting."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.structures import map_tensors
from lfp_lightning.record import Cause

Rows = TypeVar("Rows", Tensor, dict[str, Tensor])
T = TypeVar("T")
_CAUSES = {
    UsageError: Cause.USAGE,
    NotApplicableError: Cause.NOT_APPLICABLE,
    FloatingPointError: Cause.DIVERGED,
    torch.OutOfMemoryError: Cause.OUT_OF_MEMORY,
    MemoryError: Cause.OUT_OF_MEMORY,
}


class RankError(RuntimeError):
    """Another rank failed."""

    def __init__(self, message: str, cause: Cause = Cause.ERROR) -> None:
        super().__init__(message)
        self.cause = cause


def cause_of(error: Exception) -> Cause:
    """The kind of an error. It is the same on every rank, so that all decide alike."""
    if isinstance(error, RankError):
        return error.cause
    return next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), Cause.ERROR)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, RankError) else f"{type(error).__name__}: {error}"


class Ranks:
    """The processes of a run. With one, nothing is sent.

    Inside :meth:`together` every collective is the same one, a gather of (error, value). A rank that fails joins the
    others' next gather, whichever it is, with its error, and all leave the block at once.

    Args:
        sharded: Whether a forward pass is a collective, so that every rank must make the same ones.
    """

    def __init__(self, rank: int = 0, size: int = 1, *, sharded: bool = False) -> None:
        self.rank, self.size, self._sharded = rank, size, sharded

    def gather(self, value: object = None, error: Exception | None = None) -> list[Any]:
        if self.size == 1:
            return [value]
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, (error and (describe(error), cause_of(error)), _on_the_cpu(value)))
        for rank, (failure, _) in enumerate(gathered):
            if failure is not None and error is None:
                raise RankError(f"rank {rank} failed with {failure[0]}", failure[1])
        return [value for _, value in gathered]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Either every rank completes the block, or every rank raises."""
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            self.gather(error=error)
            raise
        self.gather()

    def from_first(self, value: T) -> T:
        """Rank 0's ``value``; on several ranks its tensors arrive on the CPU."""
        if self.size == 1:
            return value
        # Pickled before the gather, so that no rank can fail between the two collectives.
        message = [pickle.dumps(_on_the_cpu(value)) if self.rank == 0 else b""]
        self.gather()
        dist.broadcast_object_list(message, src=0)
        return pickle.loads(message[0])

    def map_rows(self, function: Callable[[Tensor, int], Rows], x: Tensor) -> Rows:
        """Apply ``function(rows, offset)`` to a share of ``x`` on each rank, with no padding, and join the results."""
        if self.size == 1 or self._sharded:
            return function(x, 0)
        start, stop = (len(x) * rank // self.size for rank in (self.rank, self.rank + 1))
        shares = self.gather(function(x[start:stop], start) if stop > start else None)
        parts: list[Any] = [share for share in shares if share is not None]
        if isinstance(parts[0], dict):
            return {key: torch.cat([part[key] for part in parts]).to(x.device) for key in parts[0]}  # type: ignore[return-value]
        return torch.cat(parts).to(x.device)  # type: ignore[return-value]

    def adopt_first_buffers(self, model: nn.Module) -> None:
        """Overwrite the model's buffers with rank 0's, since BatchNorm's statistics differ between ranks."""
        if self.size > 1:
            first = self.from_first(dict(model.named_buffers()))
            for name, buffer in model.named_buffers():
                if name in first and first[name].shape == buffer.shape:
                    buffer.copy_(first[name])

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over ranks, with one reduction per dtype and no wait for the device."""
        if self.size == 1:
            return
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        for group in by_dtype.values():
            flat = torch.cat([tensor.flatten() for tensor in group]).div_(self.size)
            dist.all_reduce(flat)
            for tensor, mean in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(mean.view(tensor.shape))


def _on_the_cpu(value: object) -> object:
    return map_tensors(Tensor.cpu, value)
