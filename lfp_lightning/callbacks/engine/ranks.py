"""Working together across DDP processes, so that an error on one of them never leaves the others waiting."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn

Rows = TypeVar("Rows", Tensor, dict[str, Tensor])
_CPU = torch.device("cpu")


class RankError(RuntimeError):
    """Another rank failed."""


class Ranks:
    """The processes of a run. With one, nothing is sent.

    Inside :meth:`together` every collective is the same one, a gather of (error, value). A rank that fails joins the
    others' next gather, whichever it is, with its error, and all leave the block at once.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def gather(self, value: Any = None, error: str | None = None) -> list[Any]:
        if self.size == 1:
            return [value]
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, (error, move_data_to_device(value, _CPU)))
        for rank, (message, _) in enumerate(gathered):
            if message is not None and error is None:
                raise RankError(f"rank {rank} failed with {message}")
        return [value for _, value in gathered]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Either every rank completes the block, or every rank raises."""
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            self.gather(error=describe(error))
            raise
        self.gather()

    def from_first(self, value: Any) -> Any:
        """Rank 0's ``value``; on several ranks its tensors arrive on the CPU."""
        return self.gather(value if self.rank == 0 else None)[0]

    def map_rows(self, function: Callable[[Tensor, int], Rows], x: Tensor) -> Rows:
        """Apply ``function(rows, offset)`` to a share of ``x`` on each rank, with no padding, and join the results."""
        if self.size == 1:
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


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
