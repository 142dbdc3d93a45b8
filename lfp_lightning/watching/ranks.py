"""Working together across DDP processes, so that nothing on one of them leaves the others waiting."""

import pickle
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lfp_lightning.core.errors import NotApplicableError, UsageError, is_out_of_memory
from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.structures import map_tensors
from lfp_lightning.record import Cause
from lfp_lightning.watching.channel import OPEN, Channel

Rows = TypeVar("Rows", Tensor, dict[str, Tensor])
T = TypeVar("T")
LONGEST_WAIT = 300.0  # seconds
_CAUSES = {UsageError: Cause.USAGE, NotApplicableError: Cause.NOT_APPLICABLE, FloatingPointError: Cause.DIVERGED}


class RankError(RuntimeError):
    """Another rank failed, went another way, or did not come."""

    def __init__(self, message: str, cause: Cause = Cause.ERROR) -> None:
        super().__init__(message)
        self.cause = cause


def cause_of(error: Exception) -> Cause:
    """The kind of an error. It is the same on every rank, so that all decide alike."""
    if isinstance(error, RankError):
        return error.cause
    if is_out_of_memory(error):
        return Cause.OUT_OF_MEMORY
    return next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), Cause.ERROR)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, RankError) else f"{type(error).__name__}: {error}"


class Ranks:
    """The processes of a run. With one, nothing is sent.

    Every exchange begins with the same message: where in the code this rank is, and whether it has failed. So a rank
    that fails or takes another branch meets the others wherever they are, and all leave :meth:`together` at once.
    If one does not come at all, the wait ends after ``seconds``, and every later exchange fails at once.

    Args:
        sharded: Whether a forward pass is a collective, so that every rank must make the same ones.

    Attributes:
        lost: Why the other ranks can no longer be reached, if so.
    """

    def __init__(self, rank: int = 0, size: int = 1, *, sharded: bool = False, seconds: float = LONGEST_WAIT) -> None:
        self.rank, self.size, self.sharded, self._seconds = rank, size, sharded, seconds
        self.lost: str | None = None
        self._left: RankError | None = None  # what ended the present block, even if someone has caught it
        self._depth = 0

    @property
    def are_together(self) -> bool:
        """Whether every rank is on this path, as in a reading."""
        return self.size == 1 or self._depth > 0

    @contextmanager
    def _talking(self) -> Iterator[Channel]:
        try:
            if self.lost is None:
                with unrecorded():
                    if dist.group.WORLD not in OPEN:
                        OPEN[dist.group.WORLD] = Channel(self.rank, self.size, self._seconds)
                    yield OPEN[dist.group.WORLD]
                return
        except (RuntimeError, NotApplicableError) as error:
            OPEN.pop(dist.group.WORLD, None)
            self.lost = (
                f"Another rank did not come to a reading within {self._seconds:.0f} s, or could not be reached "
                f"({str(error).strip()[:200]}). Give every rank the same diagnostics"
            )
        raise RankError(self.lost, Cause.NOT_APPLICABLE)

    def _meet(self, place: int, message: bytes = b"", error: Exception | None = None) -> list[int]:
        """The length of each rank's message. RankError if another has failed, or is elsewhere."""
        if self._left is not None:
            raise self._left
        place = place if self._depth else -place
        failure = b"" if error is None else pickle.dumps((describe(error), cause_of(error)))
        with self._talking() as channel:
            places, failed, lengths = zip(*channel.numbers([place, len(failure), len(message)]), strict=True)
            failures: list[Any] = channel.objects(failure, list(failed))
        if len(set(places)) > 1 and min(places) < 0:  # One is outside any block, so they cannot fall in step again.
            self.lost = "The ranks came to different readings. Give every rank the same diagnostics"
            raise RankError(self.lost, Cause.NOT_APPLICABLE)
        rank = next((rank for rank, length in enumerate(failed) if length), None)
        if rank is not None:
            theirs = RankError(f"rank {rank} failed with {failures[rank][0]}", failures[rank][1])
        elif len(set(places)) > 1:
            theirs = RankError("the ranks went different ways in a reading, as if their models or steps differed")
        else:
            return list(lengths)
        self._left = theirs if self._depth else None
        raise theirs

    @contextmanager
    def together(self) -> Iterator[None]:
        """Either every rank completes the block, or every rank raises, and for the same cause."""
        if self.size == 1:
            yield
            return
        self._depth += 1
        try:
            yield
            self._meet(0)
        except Exception as error:
            try:
                self._meet(0, error=error)
            except RankError as first:
                if cause_of(first) is not cause_of(error):
                    raise first from error
            raise
        finally:
            self._depth -= 1
            self._left = self._left if self._depth else None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A block in which this process is the only one, unless the model is sharded."""
        before = self.rank, self.size
        self.rank, self.size = before if self.sharded else (0, 1)
        try:
            yield
        finally:
            self.rank, self.size = before

    def gather(self, value: T) -> list[T]:
        """Every rank's ``value``; on several ranks its tensors arrive on the CPU."""
        if self.size == 1:
            return [value]
        lengths = self._meet(_place(), message := pickle.dumps(map_tensors(Tensor.cpu, value)))
        with self._talking() as channel:
            return channel.objects(message, lengths)  # type: ignore[return-value]

    def from_first(self, value: T) -> T:
        """Rank 0's ``value``, likewise."""
        if self.size == 1:
            return value
        length = self._meet(_place(), message := b"" if self.rank else pickle.dumps(map_tensors(Tensor.cpu, value)))[0]
        with self._talking() as channel:
            return channel.first_object(message, length)  # type: ignore[return-value]

    def agreed(self, value: T) -> T:
        """The same outside a reading, where nothing may be raised. If rank 0 is lost, the next reading will say so."""
        with suppress(RankError):
            return self.from_first(value)
        return value

    def map_rows(self, function: Callable[[Tensor, int], Rows], x: Tensor) -> Rows:
        """Apply ``function(rows, offset)`` to a share of ``x`` on each rank, with no padding, and join the results."""
        if self.size == 1 or self.sharded:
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
        """Replace each tensor by its mean over ranks, with one reduction per dtype and no wait for the device.

        Those on an accelerator go through the run's own group, since two of NCCL's at once can deadlock, and its
        timeout ends the process. So a rank must go on calling this for as long as another may.
        """
        if self.size == 1:
            return
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        for group in by_dtype.values():
            flat = torch.cat([tensor.flatten() for tensor in group]).div_(self.size)
            if flat.is_cpu:
                with self._talking() as channel:
                    channel.add_up(flat)
            else:
                dist.all_reduce(flat)
            for tensor, mean in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(mean.view(tensor.shape))


def _place() -> int:
    """A number for the last few calls that led here."""
    frames = (sys._getframe(depth) for depth in (2, 3))
    return 1 + zlib.crc32(" ".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in frames).encode())
