"""The column of times, as users hold it: dates, periods, durations, numbers or text."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.data.columns import normalise, to_numbers
from conformal_stats.data.days import as_datetimes, period_starts
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.errors import ConformalError

# Ways to write a period as text: a pattern, what to make of it, and the format of that.
_WRITTEN = [
    (r"^(\d{4})[ -]?[Qq]([1-4])$", lambda found: f"{found[1]} {3 * int(found[2]) - 2}", "%Y %m"),
    (r"^[Qq]([1-4])[ -]?(\d{4})$", lambda found: f"{found[2]} {3 * int(found[1]) - 2}", "%Y %m"),
    (r"^(\d{4})[ -]?M(\d\d?)$", r"\1 \2", "%Y %m"),
    (r"^(\d{4})[ -]([A-Za-z]{3})[a-z]*$", r"\1 \2", "%Y %b"),
    (r"^([A-Za-z]{3})[a-z]*[ -](\d{4})$", r"\2 \1", "%Y %b"),
    (r"^(\d{4})[ -]?W(\d\d?)$", r"\1 \2 1", "%G %V %u"),
]


def as_dates(values: Any) -> pd.DatetimeIndex | None:
    """Return an array of dates or periods as dates, and None for any other array."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Index(np.asarray(values))
    if values.dtype.kind == "M":
        return as_datetimes(values)
    if values.dtype.kind != "O":
        return None
    held = pd.api.types.infer_dtype(values, skipna=True)
    if held == "period":
        return period_starts(pd.PeriodIndex(values))
    if held in ("date", "datetime", "datetime64"):
        return as_datetimes(values)
    return None


def is_text(values: Any) -> bool:
    if values.dtype.kind in "fiubmM" or isinstance(values.dtype, pd.PeriodDtype):
        return False
    return pd.api.types.infer_dtype(np.asarray(values)) == "string"


def as_times(values: Any, name: Hashable) -> pd.Index:
    """Read an array as dates, durations or floats."""
    dates = as_dates(values)
    if dates is not None:
        return dates
    if values.dtype.kind == "m":
        return pd.TimedeltaIndex(values)
    if is_text(values):
        return _parse(values, name)
    return pd.Index(to_numbers(normalise(values, name), name))


def read_times(frame: pd.DataFrame, name: Hashable) -> pd.Index:
    """Read the column that `time` names."""
    if name not in frame.columns and name in frame.index.names:
        raise ConformalError(
            f"time={name!r} names the index, and must name a column. Use data.reset_index()."
        )
    times = as_times(column_values(frame, name), name)
    if times.dtype.kind == "f" and np.isinf(times).any():
        raise ConformalError(
            f"time={name!r} is infinite in {name_rows(frame.index, np.isinf(times))}. "
            "Correct the values, or leave out such rows."
        )
    return times


def _parse(texts: Any, name: Hashable) -> pd.DatetimeIndex:
    """Read text as dates. A period stands for its first day."""
    codes, distinct = pd.factorize(np.asarray(texts, dtype=object))
    distinct = pd.Index(distinct, dtype=object).str.strip()
    layout = "ISO8601"
    for pattern, replacement, its_layout in _WRITTEN:
        if distinct.str.match(pattern).all():
            distinct = distinct.str.replace(pattern, replacement, regex=True)
            layout = its_layout
            break
    try:
        dates = pd.DatetimeIndex(pd.to_datetime(distinct, format=layout))
    except ValueError as error:
        raise ConformalError(
            f"time={name!r} holds text that is not dates such as 2020-01-31, 1987 Jan or 1981 Q1, "
            "in one time zone and within pandas' range of years. Convert it, with "
            "pandas.to_datetime or pandas.to_numeric."
        ) from error
    return dates.take(codes, allow_fill=True, fill_value=pd.NaT)


def kind_of(times: pd.Index) -> str:
    """Name what some times are. Only those of one kind can be compared."""
    if isinstance(times, pd.DatetimeIndex):
        return "dates without a time zone" if times.tz is None else "dates with a time zone"
    return "durations" if isinstance(times, pd.TimedeltaIndex) else "numbers"


def show_time(time: Any) -> str:
    """A time as a reader would write it."""
    if isinstance(time, pd.Timestamp):
        return str(time).removesuffix(" 00:00:00")
    return str(time) if isinstance(time, pd.Timedelta) else f"{time:.12g}"


def refuse_dates_as_digits(times: pd.Index, name: Hashable) -> None:
    """Refuse numbers such as 202012 and 202101, whose gap is not the time between them."""
    if kind_of(times) != "numbers":
        return
    distinct = np.unique(times)
    for decimals in (0, 1, 2):
        digits = np.round(distinct * 10**decimals)
        is_whole = np.abs(digits - distinct * 10**decimals).max() < 1e-6
        if is_whole and _spells_dates(digits, decimals):
            raise ConformalError(
                f"time={name!r} holds dates written as numbers, such as {distinct[0]:.14g}, whose "
                "gaps are not the times between them. Convert them, as with "
                f'pandas.to_datetime(data[{name!r}], format="%Y%m"), or write them as text such '
                "as 2019-12, 2019 Q4 or 2019 W52."
            )


def _spells_dates(digits: Any, decimals: int) -> bool:
    """Whether sorted whole numbers are years, each followed by a place in the calendar."""
    places = len(f"{digits[0]:.0f}") - 4
    if places < 1 or decimals not in (0, places):
        return False
    years, rest = np.divmod(digits, 10.0**places)
    if years[0] < 1700 or years[-1] >= 2200:
        return False
    if places <= 3:
        # Quarters, months or weeks, and days of the year.
        is_place = rest.min() >= 1 and rest.max() <= (4, 53, 366)[places - 1]
        return bool(is_place and years[0] < years[-1] and np.ptp(rest) > 0)
    if places > 10 or places % 2 or digits[0] // 100 == digits[-1] // 100:
        return False
    texts = pd.Index(digits.astype(np.int64)).astype(str)
    layout = "%Y%m%d%H%M%S"[: 2 + places]
    return not pd.to_datetime(texts, format=layout, errors="coerce").hasnans
