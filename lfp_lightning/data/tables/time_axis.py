"""Dates and times as a number that a network can take."""

from dataclasses import dataclass

import numpy as np

from lfp_lightning.core.periods import SECONDS_IN

_SECOND = np.timedelta64(1, "s")
MIDNIGHT = np.datetime64(0, "us")  # the day on which times without a date are placed


@dataclass(frozen=True)
class TimeAxis:
    """How a column of dates or times is counted: in ``unit`` since ``start``.

    Attributes:
        unit: ``"year"``, ``"month"``, ``"day"``, ``"hour"``, ``"minute"`` or ``"second"``.
        start: The earliest time of the column.
        dated: False for times of day.
    """

    unit: str
    start: np.datetime64
    dated: bool = True

    def texts(self, counts: np.ndarray) -> list[str]:
        """The times ``counts`` (n,) units after the start, in ISO 8601."""
        # In float32, and through a scaling, a whole count comes back a little off, which would name the day before.
        counts = np.where(np.abs(counts - counts.round()) < 1e-4, counts.round(), counts)
        if self.unit in ("month", "year"):
            months = counts * (12 if self.unit == "year" else 1)
            first = self.start.astype("M8[M]")
            whole = first + np.floor(months).astype("m8[M]")
            begin, end = whole.astype("M8[us]"), (whole + np.timedelta64(1, "M")).astype("M8[us]")
            times = begin + (end - begin) * (months % 1) + (self.start - first.astype("M8[us]"))
        else:
            times = self.start + np.round(counts * SECONDS_IN[self.unit] * 1e6).astype("m8[us]")
        texts = np.datetime_as_string(times, unit="us" if self.unit == "second" else "s").tolist()
        return [text if self.dated else text.partition("T")[2] for text in texts]

    def __str__(self) -> str:
        start = self.texts(np.zeros(1))[0].removesuffix(".000000").removesuffix("T00:00:00")
        return f"{self.unit}s since {start.replace('T', ' ')}"


def count_times(times: np.ndarray, *, dated: bool = True) -> tuple[np.ndarray, TimeAxis]:
    """``times`` (n,) as floats, in the largest unit that their usual spacing spans.

    Monthly and yearly series are counted by the calendar, so that they stay evenly spaced.
    """
    start = times.min()
    months = times.astype("M8[M]")
    since_first = times - months.astype("M8[us]")
    until_next = (months + np.timedelta64(1, "M")).astype("M8[us]") - times
    if dated and (len(np.unique(since_first)) == 1 or len(np.unique(until_next)) == 1):
        counts = (months - months.min()).astype(float)
        return (counts, TimeAxis("month", start)) if (counts % 12).any() else (counts / 12, TimeAxis("year", start))
    seconds = (times - start) / _SECOND
    gaps = np.diff(np.unique(seconds))
    spacing = np.median(gaps) if len(gaps) else 0.0
    unit = next((name for name in ("day", "hour", "minute") if spacing >= SECONDS_IN[name]), "second")
    return seconds / SECONDS_IN[unit], TimeAxis(unit, start, dated)
