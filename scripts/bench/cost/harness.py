"""Timing a piece of work beside its peer, in one run.

A benchmark is a function ``(device) -> Comparison`` marked with :func:`benchmark`. It checks that both sides give the
same answer before it times them. ``python -m scripts.bench.cost`` runs each in a process of its own.
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Comparison:
    """Seconds for our side and for the peer, in alternating rounds, and the target for their ratio.

    Attributes:
        work: What is timed.
        beside: What it is compared with.
        at_most: The largest allowed ours / peer, or else ``faster``, the least allowed peer / ours. With neither, the
            ratio is only reported.
        memory_limit_mb: A limit on the peak memory of the benchmark's process.
        extra: Further measurements to print, such as the agreement or the set-up time.
        holds: Whether any further target of the row is met.
    """

    work: str
    beside: str
    ours: list[float]
    peer: list[float]
    at_most: float | None = None
    faster: float | None = None
    memory_limit_mb: float | None = None
    extra: dict[str, str] = field(default_factory=dict)
    holds: bool = True
    peak_mb: float = field(default_factory=lambda: peak_memory_mb())

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.peer, strict=True)
        return [peer / ours if self.faster else ours / peer for ours, peer in pairs]

    @property
    def passed(self) -> bool:
        ratio = statistics.median(self.ratios) if self.ratios else None
        return (
            self.holds
            and (self.at_most is None or (ratio is not None and ratio <= self.at_most))
            and (self.faster is None or (ratio is not None and ratio >= self.faster))
            and (self.memory_limit_mb is None or self.peak_mb < self.memory_limit_mb)
        )


def benchmark(function: Function) -> Function:
    """Mark ``function(device: str)``, which returns a Comparison or a list of them, as a row of the table.

    The runner looks for this decorator in the source, so that it can list the rows without importing torch.
    """
    return function


def peak_memory_mb() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def seconds(work: Callable[[], object], device: str = "cpu") -> float:
    """The wall-clock time of one call, waiting for the device before and after."""
    _wait_for(device)
    start = time.perf_counter()
    work()
    _wait_for(device)
    return time.perf_counter() - start


def alternate(
    ours: Callable[[], object], peer: Callable[[], object], rounds: int = 7, device: str = "cpu", warm_up: int = 1
) -> tuple[list[float], list[float]]:
    """Time both in turn after warming both up, so that a drift in the machine's speed hits them alike."""
    times = [(seconds(ours, device), seconds(peer, device)) for _ in range(warm_up + rounds)][warm_up:]
    return [pair[0] for pair in times], [pair[1] for pair in times]


def _wait_for(device: str) -> None:
    if device != "cpu":
        import torch

        torch.accelerator.synchronize(device)
