"""Dates and times in their usual spellings. A column is read in one spelling, and only if no other fits it too."""

import re
from collections.abc import Iterable
from datetime import date, datetime

import numpy as np
import pandas as pd

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.tables.cells import DATE, CellError
from lfp_lightning.data.tables.time_axis import MIDNIGHT

_SAMPLE = 50
_YEAR = r"(1[7-9]|2[01])\d\d"
_MONTH = r"(0[1-9]|1[0-2])"
# 20240131, 202401, 2024.01 and 01.2024, which would pass for numbers with a jump at each new year.
_IN_DIGITS = re.compile(rf"{_YEAR}{_MONTH}(0[1-9]|[12]\d|3[01])|{_YEAR}\.?{_MONTH}|{_MONTH}\.{_YEAR}")
_CLOCK = (
    r"(?i)^(?P<day>.*?)(?:(?:^|[T_]|,? +)(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]\.?m\.?)? ?(?:Z|UTC|GMT)?(?:(?P<zone_hour>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_REWRITES = (
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
    (r"(?<=\d)(st|nd|rd|th)\b", ""),
    (r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?", r"\1"),
    (r"^q([1-4])[- ]?(\d{4})$", r"\2q\1"),
    (r"^(\d{4})[- ]?q([1-4])$", lambda match: f"{match[1]}-{3 * int(match[2]) - 2}"),
    (r"^(\d{4})[- ]?m(\d\d?)$", r"\1-\2"),
    (r"^(\d{4})-?w(\d\d)$", r"\1-w\2-1"),
    (r"(?<=\d)[.,] +", lambda match: "." if "." in match[0] else " "),
)
# Spellings of one group are rivals: a column that fits two of them is in doubt. The first group that fits is taken.
_GROUPS = (
    *(
        [spelling.replace(" ", separator)]
        for spelling in ("%Y %m %d", "%Y %m", "%m %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%b %Y", "%Y %b", "%d %b %y")
        for separator in "-/. "
    ),
    *([spelling] for spelling in ("%d.%m.%Y", "%d.%m.%y", "%d.%b %Y", "%b-%y", "%b %d %y", "%G-w%V-%u")),
    *([spelling] for spelling in ("%Y%m", "%Y%m%d")),
    *([f"%d{s}%m{s}%Y", f"%m{s}%d{s}%Y"] for s in "/-"),
    ["%d/%m/%y", "%m/%d/%y"],
    ["%d-%m-%y", "%m-%d-%y", "%y-%m-%d"],
    *([spelling] for spelling in ("%m.%d.%Y", "%y/%m/%d")),
)
_FUTURE_YEARS = 10


def dates_in_digits(cells: Iterable[str]) -> bool:
    """Whether cells that look like numbers are all dates."""
    cells = list(cells)
    if not cells or not all(map(_IN_DIGITS.fullmatch, cells)):
        return False
    # Twelve values in a row, such as 200001 to 200012, are as likely to be a count.
    return len(cells[0]) == 8 or len({cell[-4:] if cell[2] == "." else cell[:4] for cell in cells}) > 1


def read_times(text: pd.Series, date_format: str | None) -> tuple[np.ndarray, bool] | None:
    """A column's times (n,), in UTC where it gives zones, and whether they have dates. None if it holds no times.

    Raises:
        CellError: For a cell that is no date like the others, and for dates that read two ways.
    """
    if date_format is not None and (times := _in_given_format(text, date_format)) is not None:
        return times, any(code in date_format for code in ("%Y", "%y", "%m", "%b", "%B", "%d", "%j", "%G"))
    sample = text.iloc[:_SAMPLE]
    if 2 * sum(bool(DATE.fullmatch(cell)) for cell in sample) <= len(sample) and not dates_in_digits(text):
        return None
    parts = text.str.extract(_CLOCK)
    days = parts["day"].fillna("?")
    if not (days != "").any():
        return MIDNIGHT + _clock(parts, dated=False), False
    dates = _dates(days.drop_duplicates(), date_format)
    if dates is None:
        return None
    rows, distinct = days.factorize()
    return np.array([dates[day] for day in distinct], "M8[us]")[rows] + _clock(parts, dated=True), True


def _in_given_format(text: pd.Series, date_format: str) -> np.ndarray | None:
    try:
        times = pd.to_datetime(text, format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise UsageError(f"date_format={date_format!r} is wrong ({error}). Write it like '%d/%m/%Y'.") from error
    if times.isna().mean() > 0.5:
        return None
    if times.isna().any():
        raise CellError(times.isna().idxmax(), f"which is no date of the form {date_format}. Mend or delete that row.")
    return times.dt.tz_localize(None).to_numpy("M8[us]")


def _clock(parts: pd.DataFrame, *, dated: bool) -> np.ndarray:
    """The time since midnight. Without a date the hours may pass 24, as in a stopwatch's column."""
    hour, minute, second, zone_hour, zone_minute = (
        parts[name].fillna("0").str.replace(",", ".").to_numpy(float)
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    half = parts["half"].fillna("").str.lower().str[:1].to_numpy(str)
    if (wrong := hour > np.where(half != "", 12, 24 if dated else np.inf)).any():
        raise CellError(parts.index[wrong.argmax()], "which is no time of day. Mend or delete that row.")
    hour = np.where(half != "", hour % 12 + 12 * (half == "p"), hour)
    minutes = 60 * (hour - zone_hour) + minute - np.copysign(zone_minute, zone_hour)
    return np.round((60 * minutes + second) * 1e6).astype("m8[us]")


def _dates(days: pd.Series, date_format: str | None) -> dict[str, date] | None:
    """The date that each distinct cell stands for; None if the first are in no spelling that is known."""
    tidy = [_tidied(day) for day in days]
    # A given format that names the date alone also settles a column whose cells have a time after the date.
    groups = [[date_format], *_GROUPS] if date_format else _GROUPS
    readings: dict[str, list[date | None]] = {}
    for group in groups:
        likely = [form for form in group if any(_parse(day, form) for day in tidy[:: max(1, len(tidy) // _SAMPLE)])]
        readings |= {form: [_parse(day, form) for day in tidy] for form in likely}
        if fitting := [form for form in likely if all(readings[form])]:
            break
    else:
        if not readings:
            return None
        closest = min(readings.values(), key=lambda dates: dates.count(None))
        raise CellError(days.index[closest.index(None)], "which is no date like the others. Mend or delete that row.")
    first = fitting[0]
    for rival in fitting[1:]:
        for line, one, other in zip(days.index, readings[first], readings[rival], strict=True):
            if one != other:
                raise CellError(
                    line,
                    f"a date whose day and {'year' if rival.startswith('%y') else 'month'} could be swapped: it is "
                    f"{one:%d %B %Y} or {other:%d %B %Y}, and no row shows which. Pass date_format={first!r} for the "
                    f"first, or {rival!r}.",
                )
    dates = [day for day in readings[first] if day]
    return dict(zip(days, _with_centuries(dates) if "%y" in first else dates, strict=True))


def _tidied(day: str) -> str:
    day = day.lower()
    for pattern, replacement in _REWRITES:
        day = re.sub(pattern, replacement, day)  # type: ignore[call-overload]
    return day


def _parse(day: str, spelling: str) -> date | None:
    try:
        return datetime.strptime(day, spelling).date()
    except ValueError:
        return None


def _with_centuries(dates: list[date]) -> list[date]:
    """Two-digit years as the shortest stretch that holds them all. A fixed pivot would cut a series at 1969."""
    years = np.unique([day.year % 100 for day in dates])
    last = int(years[np.diff(years, append=years[0] + 100).argmax()])
    end = 2000 + last if 2000 + last <= date.today().year + _FUTURE_YEARS else 1900 + last
    return [day.replace(year=end - (last - day.year) % 100) for day in dates]
