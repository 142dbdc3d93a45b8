"""Units of time, and frequencies said as periods."""

import math

SECONDS_IN = {
    "second": 1.0,
    "minute": 60.0,
    "hour": 3600.0,
    "day": 86400.0,
    "month": 86400.0 * 365.25 / 12,
    "year": 86400.0 * 365.25,
}


def period_text(frequency: float, time_unit: float) -> str:
    """The period of a frequency, in the largest unit of which it spans at least two.

    Args:
        frequency: In radians per input unit.
        time_unit: The seconds in one input unit.

    Returns:
        The period to three digits, with its unit.

    >>> period_text(2 * math.pi / 12, SECONDS_IN["month"]), period_text(2 * math.pi / 168, SECONDS_IN["hour"])
    ('12 months', '7 days')
    """
    if not frequency:
        return "constant"
    seconds = 2 * math.pi / abs(frequency) * time_unit
    unit = next((name for name in reversed(SECONDS_IN) if seconds >= 1.995 * SECONDS_IN[name]), "second")
    count = f"{float(f'{seconds / SECONDS_IN[unit]:.3g}'):g}"
    return f"{count} {unit}{'' if count == '1' else 's'}"
