"""What every way of splitting a signal into bands provides, and the octaves that they share."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

# Every edge is this times a power of two, whatever the data, so that two runs can differ only in their first and last
# band. The octaves then centre on 1, 2, 4, ... cycles across [−1, 1], and no usual grid has a frequency on an edge.
_AN_EDGE = 0.7 * math.pi


def edge_below(frequency: float) -> float:
    """The highest band edge that is not above ``frequency``."""
    return _AN_EDGE * 2.0 ** math.floor(math.log2(frequency / _AN_EDGE))


def octave_edges(lowest: float, highest: float, corner: float = 0.0) -> Tensor:
    """The edges of the octaves from ``lowest`` to ``highest``, the last widened to hold a grid's ``corner``."""
    first = edge_below(lowest)
    # A sliver of an octave at the top joins the band below it.
    last = max(edge_below(highest / 1.1), first)
    edges = first * 2.0 ** torch.arange(round(math.log2(last / first)) + 2, dtype=torch.float64)
    edges[-1] = last * max(2.0, math.floor(4 * max(highest, corner) / last + 1) / 4)
    return edges


class Energies(NamedTuple):
    """Mean squares of S signals.

    Attributes:
        bands: In each band, (S, B). Sampling noise has been subtracted, so an empty band may be slightly negative.
        noise: The standard deviation that sampling leaves in ``bands``, (S, B). Zero on a whole grid or cube.
        trend: Of the mean and the tilt, which belong to no band, (S,).
    """

    bands: Tensor
    noise: Tensor
    trend: Tensor


class Splitter(ABC):
    """Splits signals on P fixed points into B bands.

    Attributes:
        name: ``"grid"``, ``"scattered"``, ``"walsh"``, ``"filter"`` or ``"none"``.
        edges: (B + 1,).
        work: How many numbers one signal needs while it is split, so that a caller can bound memory.
        leakage: The share of a band's energy that may show in the next one because the domain's ends are estimated.
        squared_distances: Between the points, (P, P), or those of a sample of them, if they were needed.
    """

    name: str
    edges: Tensor
    work: int
    leakage: float = 0.0
    squared_distances: Tensor | None = None

    @abstractmethod
    def __call__(self, signals: Tensor, mask: Tensor | None = None) -> Energies:
        """The energies of ``signals`` (S, P), in float64. They are zero outside ``mask`` (S, P), if there is one."""


def centre(signals: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """``signals`` (S, P) less their means over ``mask``, and those means, (S,)."""
    if mask is None:
        mean = signals.mean(1)
        return signals - mean[:, None], mean
    mean = signals.sum(1) / mask.sum(1).clamp(min=1)
    return (signals - mean[:, None]) * mask, mean


class NoBands(Splitter):
    """A splitter with no bands, for points too few to have a spectrum, such as the two ends of an interval."""

    name = "none"
    work = 1

    def __init__(self) -> None:
        self.edges = torch.zeros(1, dtype=torch.float64)

    def __call__(self, signals: Tensor, mask: Tensor | None = None) -> Energies:
        return Energies(signals[:, :0], signals[:, :0], (signals - centre(signals, mask)[0]).square().mean(1))
