"""A column of times, as users hold it: dates, periods, durations, numbers or text."""

from collections.abc import Hashable
from datetime import UTC, timezone
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.data.columns import as_datetimes, normalise, period_starts, to_numbers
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
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d\d"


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
        raise _not_dates(distinct, name) from error
    return dates.take(codes, allow_fill=True, fill_value=pd.NaT)


def _not_dates(texts: pd.Index, name: Hashable) -> ConformalError:
    if texts.str.match(_YEAR_LAST).all():
        return ConformalError(
            f"time={name!r} holds dates such as {texts[0]!r}, in which either the day or the month "
            f"may come first. Convert them with pandas.to_datetime(data[{name!r}], dayfirst=True), "
            "or with dayfirst=False if it is the month."
        )
    return ConformalError(
        f"time={name!r} holds text that is not dates such as 2020-01-31, 1987 Jan or 1981 Q1, "
        "in one time zone and within pandas' range of years. Convert it, with "
        "pandas.to_datetime or pandas.to_numeric."
    )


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


# --------------------------------------------------------------------------------------------------
# Times as a clock on the wall shows them.

# An array of dates without a zone, durations or floats.
Wall = Any

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
_SECOND = np.timedelta64(1, "s")
# One zone for each of the usual rules of summer time.
_SUMMER_TIMES = ("Europe/London", "America/New_York", "Australia/Sydney")


def seconds_since(first: Wall, wall: Wall) -> Floats:
    """Whole seconds go apart from their fractions, since nanoseconds cannot hold every span."""
    whole, start = (each.astype(f"{wall.dtype.kind}8[s]") for each in (wall, first))
    return (whole - start) / _SECOND + ((wall - whole) / _SECOND - (first - start) / _SECOND)


class Dial(NamedTuple):
    """Reads dates in a `zone`, or numbers as so many `seconds` each from an `epoch`."""

    zone: Any = None
    epoch: np.datetime64 | None = None
    seconds: int = 1

    def read(self, times: pd.Index) -> Wall:
        if self.epoch is not None:
            seconds = np.clip(times.to_numpy() * self.seconds, -1e12, 1e12)
            return self.epoch + np.round(1e6 * seconds).astype("m8[us]")
        if self.zone is not None:
            times = times.tz_localize("UTC") if times.tz is None else times
            times = times.tz_convert(self.zone).tz_localize(None)
        return times.to_numpy()

    def write(self, wall: Wall, like: pd.Index) -> pd.Index:
        if self.epoch is not None:
            return pd.Index(seconds_since(self.epoch, wall) / self.seconds)
        if self.zone is None:
            return pd.Index(wall)
        is_summer = np.ones(len(wall), dtype=bool)
        times = pd.DatetimeIndex(wall).tz_localize(self.zone, is_summer, "shift_forward")
        return times.tz_convert(like.tz)


def steady_dial(dates: pd.DatetimeIndex) -> Dial:
    """The dates' own zone without its changes, or UTC if they are its midnights."""
    if dates.tz is None:
        return Dial()
    utc = Dial(UTC).read(dates)
    is_midnight = (utc == utc.astype("M8[D]")).all()
    return Dial(UTC if is_midnight else timezone(dates[0].utcoffset()))


def local_dial(dates: pd.DatetimeIndex) -> Dial:
    """The zone that has clearly the fewest times of day, or else the dates' own."""

    def times_of_day(dial: Dial) -> int:
        return len(pd.unique(dial.read(dates).astype("M8[s]").astype(np.int64) % DAY))

    own = Dial(dates.tz)
    count = times_of_day(own)
    if count == 1:
        return own
    others = [steady_dial(dates)]
    if str(dates.tz) in ("None", "UTC") and len(dates) >= 6 * count:
        # Local times are often stored in UTC.
        others = [Dial(zone) for zone in _SUMMER_TIMES]
    other = min(others, key=times_of_day)
    return other if times_of_day(other) <= 0.96 * count else own


# --------------------------------------------------------------------------------------------------
# Dates written as numbers, such as 202012 and 202101, whose gap is not the time between them.


def refuse_dates_as_digits(times: pd.Index, name: Hashable) -> None:
    if kind_of(times) != "numbers":
        return
    distinct = np.unique(times)
    for decimals in (0, 1, 2, 4):
        digits = np.round(distinct * 10**decimals)
        is_whole = np.abs(digits - distinct * 10**decimals).max() < 1e-6
        if not is_whole or digits[0] < 1 or digits[-1] >= 1e14:
            continue
        readers = (_year_first, _short_year_first, _year_last)
        layouts = [each for read in readers if (each := read(digits.astype(np.int64), decimals))]
        if layouts:
            # 210215 is more likely a day of 2021 than a week of 2102.
            layout = min(layouts, key=lambda each: "%V" in each)
            raise ConformalError(
                f"time={name!r} holds dates written as numbers, such as {distinct[0]:.14g}, whose "
                f"gaps are not the times between them. {_advice(layout, decimals, name)}"
            )


def _advice(layout: str, decimals: int, name: Hashable) -> str:
    if "%m" not in layout and "%j" not in layout:
        return "Write them as text, such as 2019 Q4 or 2019 W52."
    width = len(pd.Timestamp("2001").strftime(layout))
    texts = f'data[{name!r}].map("{{:0{width}.{decimals}f}}".format, na_action="ignore")'
    return f'Convert them, as with pandas.to_datetime({texts}, format="{layout}").'


def _are_dates(digits: Ints, layout: str) -> bool:
    texts = pd.Index(digits).astype(str).str.zfill(len(pd.Timestamp("2001").strftime(layout)))
    return not pd.to_datetime(texts, format=layout, errors="coerce").hasnans


def _year_first(digits: Ints, decimals: int) -> str | None:
    """The layout of sorted numbers such as 20194, 2019.12 or 20191231."""
    places = len(str(digits[0])) - 4
    if places < 1 or decimals not in (0, places):
        return None
    years, rest = np.divmod(digits, 10**places)
    if years[0] < 1700 or years[-1] >= 2200:
        return None
    year = "%Y." if decimals else "%Y"
    if places <= 3:
        if rest.min() < 1 or years[0] == years[-1] or np.ptp(rest) == 0:
            return None
        parts = {1: {"%q": 4}, 2: {"%m": 12, "%V": 53}, 3: {"%j": 366}}[places]
        return next((year + part for part, most in parts.items() if rest.max() <= most), None)
    if decimals or places % 2 or digits[0] // 100 == digits[-1] // 100:
        return None
    layout = "%Y%m%d%H%M%S"[: 2 + places]
    return layout if _are_dates(digits, layout) else None


def _short_year_first(digits: Ints, decimals: int) -> str | None:
    """The layout of sorted numbers such as 1712, 17.12 or 171231."""
    rest = digits % 100
    gaps = np.diff(digits)
    turns = np.diff(digits // 100) > 0
    if rest.min() < 1 or rest.max() > 31 or turns.all() or not turns.any():
        return None
    if digits[-1] < 10**4 and decimals in (0, 2) and rest.max() <= 12:
        # From 1712 to 1801 is one month, and from 1710 to 1801 is three.
        is_monthly = np.isin(gaps[turns] - 88, gaps[~turns]).any()
        return ("%y.%m" if decimals else "%y%m") if is_monthly else None
    is_daily = digits[0] > 10**4 and digits[-1] < 10**6 and not decimals
    return "%y%m%d" if is_daily and _are_dates(digits, "%y%m%d") else None


def _year_last(digits: Ints, decimals: int) -> str | None:
    """The layout of sorted numbers such as 122017, 12.2017 or 31122017."""
    first, years = np.divmod(digits, 10**4)
    # Round numbers, such as 1.2 and 2.2, end in a year by chance.
    if decimals not in (0, 4) or years.min() < 1900 or years.max() > 2100 or not (years % 10).any():
        return None
    if first[0] < 1 or first[0] == first[-1]:
        return None
    if first[-1] <= 12:
        return "%m.%Y" if decimals else "%m%Y"
    layouts = () if decimals else ("%d%m%Y", "%m%d%Y")
    return next((layout for layout in layouts if _are_dates(digits, layout)), None)
