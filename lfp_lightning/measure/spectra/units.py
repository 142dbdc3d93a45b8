"""Frequencies in the units that a user thinks in: a period in steps, cycles per image, a degree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from lfp_lightning.core.periods import period_text

Kind = Literal["period", "cycles", "radians", "degree"]
# An octave's round frequency lies this far above its lower edge.
_TO_CENTRE = 1 / 0.7


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.2g}"


@dataclass(frozen=True)
class Unit:
    """How to name frequencies, which are stored in radians per input unit or per element.

    Attributes:
        kind: A period in steps, cycles across the domain, radians as they are, or a Walsh degree.
        length: The domain's longest side, in the unit of the frequencies.
        domain: What the cycles are counted across.
        seconds: Where the only input is time, the seconds in one unit of it. Text then gives periods.

    >>> series = Unit("period", 48.0)
    >>> series.span(0.275, 0.55), series.keys([0.275, 0.55, 1.1])
    ('periods of 11 to 23 steps', ['period_16', 'period_8'])
    >>> Unit("cycles", 2.0, "image").up_to(35.2)
    'up to 11 cycles per image'
    """

    kind: Kind = "radians"
    length: float = 1.0
    domain: str = "image"
    seconds: float | None = None

    def value(self, frequency: float) -> float:
        """``frequency`` in this unit. A period is kept between two steps and the series' length."""
        if self.kind == "period":
            return min(max(2 * math.pi / frequency, 2.0), self.length) if frequency else self.length
        return frequency * self.length / (2 * math.pi) if self.kind == "cycles" else frequency

    def name(self, frequency: float) -> str:
        """One frequency, as a noun."""
        if self.seconds:
            return f"a period of {period_text(frequency, self.seconds)}"
        figure = _figure(self.value(frequency))
        return {
            "period": f"a period of {figure} steps",
            "cycles": f"{figure} cycle{'s' * (figure != '1')} per {self.domain}",
            "radians": f"frequency {figure}",
            "degree": f"degree {figure}",
        }[self.kind]

    def span(self, low: float, high: float) -> str:
        """The frequencies between two band edges, as a noun."""
        if self.kind == "degree":
            first, last = math.ceil(low), math.floor(high)
            return f"degree {first}" if first == last else f"degrees {first} to {last}"
        if self.seconds:
            return f"periods of {period_text(high, self.seconds)} to {period_text(low, self.seconds)}"
        ends = " to ".join(map(_figure, sorted([self.value(low), self.value(high)])))
        return {
            "period": f"periods of {ends} steps",
            "cycles": f"{ends} cycles per {self.domain}",
            "radians": f"frequencies {ends}",
        }[self.kind]

    def up_to(self, edge: float) -> str:
        """Everything below a band edge."""
        if self.kind == "degree":
            return f"up to degree {math.floor(edge)}"
        return f"{'down' if self.kind == 'period' or self.seconds else 'up'} to {self.name(edge)}"

    def labels(self, edges: Sequence[float]) -> list[str]:
        """The name of each band."""
        return [self.span(low, high) for low, high in pairwise(edges)]

    def keys(self, edges: Sequence[float]) -> list[str]:
        """A short name for each band, the same in every run on this domain, in characters that any logger accepts."""
        if self.kind == "degree":
            return [f"degree_{math.ceil(low)}" for low in edges[:-1]]
        centres = [low * _TO_CENTRE for low in edges[:-1]]
        if self.kind == "period":
            return [f"period_{_figure(2 * math.pi / centre).replace(',', '')}" for centre in centres]
        prefix = "cycles_" if self.kind == "cycles" else ""
        return [prefix + _figure(self.value(centre)).replace(",", "") for centre in centres]
