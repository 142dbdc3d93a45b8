import math
import random
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from lfp_lightning.core.periods import period_text
from lfp_lightning.data import TableData


def series(cells, header="when,y", **options):
    Path("data.csv").write_text(header + "\n" + "".join(f'"{cell}",{row % 3}\n' for row, cell in enumerate(cells)))
    return TableData("data.csv", test_fraction=0, **options)


def counts(data):
    return data.points()[0].flatten().tolist()


DAYS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d. %m. %Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y"),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y", "%Y-%m-%d 00:00:00"),
]


@pytest.mark.parametrize("spelling", DAYS)
def test_days_read_the_same_in_every_spelling(spelling):
    rng = random.Random(spelling)
    start = date(rng.randrange(1960, 2015), 12, 30)
    offsets = [0, *sorted(rng.sample(range(1, 3000), 40))]
    data = series([(start + timedelta(days)).strftime(spelling) for days in offsets])
    assert (counts(data), str(data.time_axes["when"]), data.time_unit) == (offsets, f"days since {start}", 86400)


@pytest.mark.parametrize(
    "spelling", ["%Y-%m", "%m/%Y", "%m.%Y", "%Y.%m", "%Y%m", "%b %Y", "%B %Y", "%b-%y", "%Y-%b", "%YM%m", "%Y-%m-15"]
)
def test_months_are_evenly_spaced_across_1969(spelling):
    data = series([date(1967 + m // 12, m % 12 + 1, 1).strftime(spelling) for m in range(40)])
    assert counts(data) == list(range(40))
    assert str(data.time_axes["when"]).startswith("months since 1967-01-")


@pytest.mark.parametrize(
    ("cells", "expected", "axis"),
    [
        ("2024-01-31|2024-02-29|2024-03-31", [0, 1, 2], "months since 2024-01-31"),
        ("1700-01-01|1701-01-01|1703-01-01", [0, 1, 3], "years since 1700-01-01"),
        ("2023Q4|2024-Q1|Q3 2024", [0, 3, 9], "months since 2023-10-01"),
        ("2020-W52|2020-W53|2021-W01", [0, 7, 14], "days since 2020-12-21"),
        ("March 1st, 2024|Feb. 28th, 2024|Sept 2nd, 2024", [2, 0, 187], "days since 2024-02-28"),
        ("2024-03-31T01:00+01:00|2024-03-31T03:00+02:00|2024-03-31T02:00Z", [0, 1, 2], "hours since 2024-03-31"),
        (
            "2024-03-01 00:00-03:30|2024-03-01 04:30Z|2024-03-01 11:00+0530",
            [0, 1, 2],
            "hours since 2024-03-01 03:30:00",
        ),
        ("1/31/2024 11:30 PM|2/1/2024 12:00 AM|2/1/2024 12:30 AM", [0, 30, 60], "minutes since 2024-01-31 23:30:00"),
        ("9:15:00.5|9:15:01|9:15:02,5", [0, 0.5, 2], "seconds since 09:15:00.500000"),
    ],
)
def test_other_spellings_and_their_units(cells, expected, axis):
    data = series(cells.split("|"))
    assert (counts(data), str(data.time_axes["when"])) == (expected, axis)


def test_a_day_and_month_that_could_be_swapped_are_refused_until_a_format_settles_them():
    cells = [f"01/{month:02}/2024" for month in range(1, 6)]
    doubt = "line 3.*'01/02/2024', a date whose day and month could be swapped.*01 February 2024 or 02 January 2024"
    with pytest.raises(ValueError, match=doubt + ".*date_format='%d/%m/%Y'"):
        series(cells)
    assert series(cells, date_format="%d/%m/%Y").time_axes["when"].unit == "month"
    assert series(cells, date_format="%m/%d/%Y").time_axes["when"].unit == "day"
    assert series([f"{cell} 12:00" for cell in cells], date_format="%d/%m/%Y").time_axes["when"].unit == "month"


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        ("2024-01-31|2024-02-30|2024-03-01", {}, "line 3.*'2024-02-30', which is no date like the others"),
        ("31/01/2024|01/31/2024|30/01/2024", {}, "line 3.*no date like the others"),
        ("2024-01-01 10:00|2024-01-01 25:00", {}, "line 3.*no time of day"),
        ("13-01-14|14-01-15", {}, "day and year could be swapped"),
        ("2024-01-31|NaT|2024-03-01", {}, "line 3.*has no value"),
        ("2024-01-31|2024-03-01", {"date_format": "%Q"}, "date_format='%Q' is wrong"),
    ],
)
def test_a_bad_date_is_named(cells, options, message):
    with pytest.raises(ValueError, match=message):
        series(cells.split("|"), **options)


def test_numbers_stay_numbers_unless_a_format_says_otherwise():
    assert counts(series([1990, 1991, 1993])) == [1990, 1991, 1993]
    assert series([200001, 200002, 200003], standardize=True).time_unit is None
    assert counts(series([1990, 1991, 1993], date_format="%Y")) == [0, 1, 3]


@pytest.mark.parametrize(
    "text",
    [
        "day,time,y\n2024-01-31,23:00,1\n2024-02-01,00:00,2\n2024-02-01,02:00,4\n",
        "y,day\n1,2024-01-31 23:00\n2,2024-02-01 00:00\n4,2024-02-01 02:00\n",
        ",y\n2024-01-31 23:00,1\n2024-02-01 00:00,2\n2024-02-01 02:00,4\n",
        "Unnamed: 0,y\n2024-01-31 23:00,1\n2024-02-01 00:00,2\n2024-02-01 02:00,4\n",
        "2024-01-31 23:00,1\n2024-02-01 00:00,2\n2024-02-01 02:00,4\n",
    ],
)
def test_time_is_the_input_wherever_it_stands(text):
    Path("data.csv").write_text(text)
    x, y = TableData("data.csv", test_fraction=0).points()
    assert (x.tolist(), y.tolist()) == ([[0], [1], [3]], [[1], [2], [4]])


def test_counts_turn_back_into_their_times():
    rng = random.Random(0)
    times = [datetime(2024, 1, 1) + timedelta(minutes=15 * k) for k in sorted(rng.sample(range(500), 300))]
    data = series([time.isoformat() for time in times])
    assert data.time_axes["when"].texts(np.array(counts(data))) == [time.isoformat() for time in times]


def test_a_period_is_the_same_whether_or_not_the_input_is_standardized():
    data = series([date(2020, 1, 1) + timedelta(day) for day in range(70)], standardize=True)
    week = counts(data)[7] - counts(data)[0]
    assert period_text(2 * math.pi / week, data.time_unit) == "7 days"
