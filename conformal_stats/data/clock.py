"""The clock by which seasons, lags and horizons count steps, and the calendars that it knows."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.data.times import (
    DAY,
    HOUR,
    WEEK,
    Dial,
    Wall,
    kind_of,
    local_dial,
    seconds_since,
    show_time,
    steady_dial,
)
from conformal_stats.errors import ConformalError

_MONTH = 365.25 / 12 * DAY
_SECONDS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": 60, "second": 1}
_A_MONDAY = np.datetime64("1970-01-05", "s")

# --------------------------------------------------------------------------------------------------
# Calendars. Each counts its own ticks: seconds, months, or the times at which it is open.

# A time of the week is closed if gaps at random would leave it empty with less than this chance.
_CHANCE = 0.01
# So many dates without a weekend among them are working days.
_DAYS_TO_TELL = 15
# Monthly dates wander by a few days when they fall on working days.
_DAYS_ADRIFT = 6


class Calendar(ABC):
    @abstractmethod
    def count(self, wall: Wall) -> Floats:
        """The ticks up to each time."""

    @abstractmethod
    def later(self, wall: Wall, ticks: Floats) -> Wall:
        """The time that is so many ticks after each."""

    @abstractmethod
    def show(self, step: float) -> str:
        """A step of so many ticks, in words."""


@dataclass(frozen=True, eq=False)
class Even(Calendar):
    """Time that never stops. It counts seconds from the `first` time, or the numbers' own units."""

    first: Wall

    def count(self, wall: Wall) -> Floats:
        return wall - self.first if wall.dtype.kind == "f" else seconds_since(self.first, wall)

    def later(self, wall: Wall, ticks: Floats) -> Wall:
        if wall.dtype.kind == "f":
            return wall + ticks
        # Nanoseconds end in the year 2262.
        unit, size = ("ns", 1e9) if 0 < np.abs(ticks).max(initial=0) < 1e-3 else ("us", 1e6)
        lengths = np.round(ticks * size).astype(f"m8[{unit}]")
        return wall.astype(f"{wall.dtype.kind}8[{unit}]") + lengths

    def show(self, step: float) -> str:
        return f"{step:.6g}" if self.first.dtype.kind == "f" else _in_words(step, _SECONDS)


@dataclass(frozen=True, eq=False)
class OpeningTimes(Calendar):
    """The same `slots` in every week, in seconds from Monday: working days, hours or shifts."""

    slots: Ints

    @classmethod
    def candidates(cls, wall: Wall, gap: float) -> list["OpeningTimes"]:
        """The same hours on each open day, which few rows tell, and each day with its own."""
        seconds = np.unique(nearest(seconds_since(_A_MONDAY, wall)))
        dates = np.unique(seconds // DAY)
        days = _open_slots(dates, 7)
        if days is None:
            has_weekend = len(dates) < _DAYS_TO_TELL or (dates % 7).max() > 4
            days = np.arange(7 if has_weekend else 5)
        hours = _open_slots(seconds, DAY)
        if hours is None and gap > 0.8 * DAY:
            hours = nearest(np.median(seconds % DAY))
        alike = None if hours is None else np.add.outer(DAY * days, hours).ravel()
        # Days seldom differ, so that takes more evidence.
        unlike = _open_slots(seconds, WEEK, _CHANCE**2)
        found = [slots for slots in (alike, unlike) if slots is not None]
        return [cls(slots) for slots in found if _is_uneven(slots, WEEK)]

    @cached_property
    def times_of_day(self) -> Ints:
        return np.unique(self.slots % DAY)

    def count(self, wall: Wall) -> Floats:
        return _count_slots(seconds_since(_A_MONDAY, wall), self.slots, WEEK)

    def later(self, wall: Wall, ticks: Floats) -> Wall:
        weeks, slot = np.divmod(nearest(self.count(wall) + ticks), len(self.slots))
        return (_A_MONDAY + WEEK * weeks + self.slots[slot]).astype("M8[us]")

    def show(self, step: float) -> str:
        tick = DAY if len(self.times_of_day) == 1 else np.diff(self.slots).min()
        return f"{_in_words(step * tick, _SECONDS)}, skipping times of the week that never occur"


class DayOfMonth(NamedTuple):
    """The first of some `weekdays` from a `day` on, or the last up to it.

    The third Friday rolls forward from day 15, and the last working day backward from day 31.
    """

    day: int
    weekdays: tuple[bool, ...] = (True,) * 7
    roll: Any = "forward"

    def dates(self, months: Wall) -> Wall:
        return np.busday_offset(_on_day(months, self.day), 0, self.roll, self.weekdays)


@dataclass(frozen=True, eq=False)
class Months(Calendar):
    """Some `slots` of the year's months, each begun `turn` days late, and the usual time in one."""

    slots: Ints
    turn: int
    day: DayOfMonth
    time_of_day: np.timedelta64
    # Whether the series of a panel fall on different days.
    keeps_days: bool

    @classmethod
    def candidates(
        cls, wall: Wall, cells: "CalendarCells", *, is_centred: bool
    ) -> Iterator["Months"]:
        """If `is_centred`, a date belongs to the nearest usual day, in whichever month that is."""
        dates = wall.astype("M8[D]")
        usual = int(_commonest(_days_of_month(dates)))
        turn = usual - 16 if is_centred else 0
        months = (dates - turn).astype("M8[M]")
        gaps = cells.gaps(months.astype(float))
        is_near = np.abs(cells.gaps(dates.astype(float)) - gaps * _MONTH / DAY) < _DAYS_ADRIFT - 1
        if is_near.mean() < 2 / 3 and np.mean(gaps == _commonest(gaps)) < _MOSTLY:
            return
        day = _best_day(dates, months, usual)
        is_adrift = np.abs((dates - day.dates(months)).astype(float)) > _DAYS_ADRIFT
        adrift = np.bincount(cells.tracks, is_adrift[cells.codes])
        keeps_days = bool((2 * adrift > np.bincount(cells.tracks)).any())
        all_year = cls(np.arange(12), turn, day, _commonest(wall - dates), keeps_days)
        yield all_year
        slots = _open_slots(np.unique(months).astype(np.int64), 12)
        if slots is not None and _is_uneven(slots, 12):
            yield replace(all_year, slots=slots)

    def months(self, wall: Wall) -> Ints:
        """The month of each time, counted from the year 0."""
        return (wall.astype("M8[D]") - self.turn).astype("M8[M]").astype(np.int64) + 12 * 1970

    def count(self, wall: Wall) -> Floats:
        return _count_slots(self.months(wall), self.slots, 12)

    def later(self, wall: Wall, ticks: Floats) -> Wall:
        years, slot = np.divmod(nearest(self.count(wall) + ticks), len(self.slots))
        months = (12 * (years - 1970) + self.slots[slot]).astype("M8[M]")
        dates = self.day.dates(months)
        if self.keeps_days:
            own = _on_day(months, _days_of_month(wall.astype("M8[D]"), end=31))
            dates = np.where(np.abs((own - dates).astype(float)) > _DAYS_ADRIFT, own, dates)
        return dates + self.time_of_day.astype("m8[us]")

    def show(self, step: float) -> str:
        skipped = ", skipping those that never occur" if len(self.slots) < 12 else ""
        return _in_words(step, {"year": 12, "month": 1}) + skipped


@dataclass(frozen=True, eq=False)
class PartsOfMonths(Calendar):
    """Two or three `days` of every month, such as the 1st and the 15th. Day 31 is the last."""

    days: Ints
    time_of_day: np.timedelta64

    @classmethod
    def candidates(cls, wall: Wall) -> list["PartsOfMonths"]:
        dates = wall.astype("M8[D]")
        counts = np.bincount(_days_of_month(dates, end=31), minlength=32)
        days = np.argsort(-counts, kind="stable")
        return [
            cls(np.sort(days[:parts]), _commonest(wall - dates))
            for parts in (2, 3)
            if counts[days[:parts]].sum() > len(dates) / 2 and counts[days[parts - 1]] > 1
        ]

    def count(self, wall: Wall) -> Floats:
        days = _days_of_month(wall.astype("M8[D]"), end=31)
        return _count_slots(31 * wall.astype("M8[M]").astype(float) + days - 1, self.days - 1, 31)

    def later(self, wall: Wall, ticks: Floats) -> Wall:
        months, part = np.divmod(nearest(self.count(wall) + ticks), len(self.days))
        return _on_day(months.astype("M8[M]"), self.days[part]) + self.time_of_day.astype("m8[us]")

    def show(self, step: float) -> str:
        return f"{step:.6g}/{len(self.days)} month"


def nearest(counts: Floats) -> Ints:
    """Round halves up, since rounding them to even would join neighbours."""
    return np.floor(np.clip(counts, -_MOST_STEPS, _MOST_STEPS) + 0.5).astype(np.int64)


def _commonest(values: Any) -> Any:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()]


def _in_words(step: float, units: dict[str, int]) -> str:
    unit = next((name for name, size in units.items() if step % size == 0), list(units)[-1])
    count = step / units[unit]
    return f"1 {unit}" if count == 1 else f"{count:.6g} {unit}s"


def _count_slots(times: Floats, slots: Ints, cycle: int) -> Floats:
    """Count the slots of all cycles up to each time. One between two slots gets a fraction."""
    cycles, rest = np.divmod(times, cycle)
    edges = np.r_[slots[-1] - cycle, slots, slots[0] + cycle]
    return cycles * len(slots) + np.interp(rest, edges, np.arange(-1, len(slots) + 1))


def _is_uneven(slots: Ints, cycle: int) -> bool:
    return bool(np.ptp(np.diff(slots, append=slots[0] + cycle)))


def _open_slots(times: Ints, cycle: int, most_chance: float = _CHANCE) -> Ints | None:
    """The places in a cycle at which sorted times recur, or None if there are too few to tell."""
    slots, counts = np.unique(times % cycle, return_counts=True)
    usual = np.median(np.repeat(counts, counts))
    is_stray = (counts <= max(1, usual / 50)) & (4 * counts <= usual)
    slots = slots[~is_stray]
    cycles = (times[-1] - times[0]) / cycle
    if cycles < 2:
        return None
    possible = np.ptp(_count_slots(times[[0, -1]], slots, cycle)) + 1
    missed = max(1 - counts[~is_stray].sum() / (possible + 1), 0)
    # The binomial chance that an open slot is seen never, or once if one was dropped for that.
    chance = cycles * missed ** (cycles - 1) if is_stray.any() else missed**cycles
    return slots if len(slots) * chance < most_chance else None


def _days_of_month(dates: Wall, end: int | None = None) -> Ints:
    """The day of each date's month, or `end` for its last day."""
    months = dates.astype("M8[M]")
    days = (dates - months).astype(np.int64) + 1
    return days if end is None else np.where((dates + 1).astype("M8[M]") > months, end, days)


def _on_day(months: Wall, day: Ints | int) -> Wall:
    """A day of each month, or its last if it is too short."""
    return np.minimum(months.astype("M8[D]") + day, (months + 1).astype("M8[D]")) - 1


def _best_day(dates: Wall, months: Wall, usual: int) -> DayOfMonth:
    """The simplest rule of those that give the most dates, if that is over half of them."""
    counts = np.bincount((dates - _A_MONDAY.astype("M8[D]")).astype(np.int64) % 7, minlength=7)
    week = np.arange(7)
    weekdays = (week < 7, week < 5, 10 * counts > counts.max(), week == counts.argmax())
    hits = {}
    for each, day, roll in product(weekdays, (31, usual, 1, 8, 15, 22), ("forward", "backward")):
        rule = DayOfMonth(day, tuple(each.tolist()), roll)
        hits[rule] = np.count_nonzero(rule.dates(months) == dates)
        if hits[rule] == len(dates):
            break
    best = max(hits, key=hits.__getitem__)
    return best if 2 * hits[best] > len(dates) else DayOfMonth(usual)


# --------------------------------------------------------------------------------------------------
# The clock: the calendar under which the most gaps are one step.

# Gaps between rounded fractions, as in 1949.08 and 1949.17, differ by up to this share.
_ROUNDED_GAP = 0.2
# Beyond this, neighbouring steps are the same float.
_MOST_STEPS = 2.0**52
# Times keep to a calendar if this share of them do, of at least so many.
_MOSTLY = 0.8
_FEWEST_TO_ROUND = 8
# Where within a step the times fall is told by so many of the last.
_RECENT = 25
# What numbers may count: days as in Excel or in R, or seconds as in Unix, with their likely range.
_EPOCHS = (("1899-12-30", DAY, 10_000, 1e5), ("1970", DAY, -1e5, 1e5), ("1970", 1, 1e8, 1e10))


class CalendarCells(NamedTuple):
    """Each track's times in order, as codes of the distinct ones."""

    tracks: Ints
    codes: Ints

    @property
    def follows(self) -> Mask:
        """Whether each cell but the first is in the track of the one before."""
        return np.diff(self.tracks) == 0

    def gaps(self, values: Floats) -> Floats:
        """The gaps within tracks, from a value for each distinct time."""
        return np.diff(values[self.codes])[self.follows]


@dataclass(frozen=True, eq=False)
class Clock:
    """The distinct fitted `times` in order, and a `step` of so many ticks from an `origin`.

    A fitted time that is out of place is moved by its `delay`, in steps, to when it was due. One
    that is extra to the calendar lies a small `excess` from there, and so is a step of its own.
    """

    name: Hashable
    times: pd.Index
    dial: Dial
    calendar: Calendar
    origin: float
    step: float
    delay: Floats
    excess: Floats

    @classmethod
    def learn(cls, times: pd.Index, name: Hashable, tracks: Ints | None = None) -> "Clock":
        """Learn from some times, of which only those in one track are compared."""
        codes, distinct = pd.factorize(times, sort=True)
        tracks = np.zeros(len(codes), dtype=np.intp) if tracks is None else tracks
        places = np.unique(tracks[codes >= 0] * len(distinct) + codes[codes >= 0])
        cells = CalendarCells(*np.divmod(places, max(len(distinct), 1)))
        if not cells.follows.any():
            raise ConformalError(
                f"time={name!r} needs at least two distinct times in a series, among the complete "
                "rows. Add rows, or leave out `time`."
            )
        merits = {}
        for dial, calendar in _calendars(distinct, cells):
            for clock, merit in _clocks(name, distinct, dial, calendar, cells):
                if min(merit) == 1:
                    return clock
                merits[clock] = merit
        return max(merits, key=merits.__getitem__)

    def _of_fitted(self, values: Floats, times: pd.Index) -> Floats:
        """The value of each time that was fitted, and 0 for any other."""
        if not values.any():
            return np.zeros(len(times))
        return np.append(values, 0.0)[self.times.get_indexer(times)]

    def positions(self, times: pd.Index) -> Floats:
        """How many steps after the first fitted time each is, not rounded. NaN if it is missing."""
        positions = np.full(len(times), np.nan)
        known = ~times.isna()
        if known.any():
            times = self.comparable(times if known.all() else times[known])
            counted = (self.calendar.count(self.dial.read(times)) - self.origin) / self.step
            positions[known] = counted + self._of_fitted(self.excess - self.delay, times)
        return positions

    def comparable(self, times: pd.Index) -> pd.Index:
        """Check that times are of the fitted kind, and put them in the fitted zone."""
        if kind_of(times) != kind_of(self.times):
            raise ConformalError(
                f"time={self.name!r} held {kind_of(self.times)} in the fit, and holds "
                f"{kind_of(times)} here. Give times like {show_time(self.times[-1])}."
            )
        zone = getattr(self.times, "tz", None)
        return times if zone is None else times.tz_convert(zone)

    def after(self, times: pd.Index, steps: Ints) -> pd.Index:
        """The time that is so many steps after each."""
        ticks = self.step * (steps - self._of_fitted(self.delay, times))
        return self.dial.write(self.calendar.later(self.dial.read(times), ticks), times)

    def as_due(self, times: pd.Index) -> pd.Index:
        """The times, with any fitted one that is out of place moved to its step."""
        delay = self._of_fitted(np.where(self.excess == 0, self.delay, 0), times)
        if not delay.any():
            return times
        return times.where(delay == 0, self.after(times, np.zeros(len(times), dtype=np.int64)))

    def show_step(self) -> str:
        """The step in words, such as "3 months"."""
        is_foreign = isinstance(self.dial.zone, str)
        zone = f" by the time of {self.dial.zone}" if is_foreign else ""
        return self.calendar.show(self.step) + zone


def _calendars(times: pd.Index, cells: CalendarCells) -> Iterator[tuple[Dial, Calendar]]:
    """The calendars that sorted times may keep to, with those first that win a tie."""
    if not isinstance(times, pd.DatetimeIndex):
        wall = times.to_numpy()
        yield Dial(), Even(wall[0])
        if wall.dtype.kind == "f" and (wall % 1 == 0).all():
            for epoch, seconds, least, most in _EPOCHS:
                if least <= wall[0] and wall[-1] <= most:
                    dial = Dial(None, np.datetime64(epoch, "us"), seconds)
                    yield from product([dial], _uneven_calendars(dial.read(times), cells))
        return
    steady = steady_dial(times)
    wall = steady.read(times)
    gaps = cells.gaps(seconds_since(wall[0], wall))
    gap = _round_length(np.median(gaps))
    # Hours go on through a change of the clocks, whereas shifts and days keep the local time.
    if gap < 4 * WEEK and (gap <= HOUR or max(gap, DAY) % min(gap, DAY)):
        yield steady, Even(wall[0])
        # Closed times would make a longer gap in every week.
        if gap <= HOUR and np.mean(gaps > 1.5 * gap) < gap / WEEK / 2:
            return
    local = local_dial(times)
    wall = local.read(times)
    if HOUR < gap < 4 * WEEK:
        yield local, Even(wall[0])
    for calendar in _uneven_calendars(wall, cells):
        yield local, calendar
    if gap >= 4 * WEEK:
        yield local, Even(wall[0])


def _uneven_calendars(wall: Wall, cells: CalendarCells) -> Iterator[Calendar]:
    gap = np.median(cells.gaps(seconds_since(wall[0], wall)))
    if gap > 4 * WEEK - DAY:
        yield from Months.candidates(wall, cells, is_centred=False)
        yield from Months.candidates(wall, cells, is_centred=True)
    elif gap >= 1:
        yield from OpeningTimes.candidates(wall, gap)
        yield from PartsOfMonths.candidates(wall) if gap > DAY else ()


class Merit(NamedTuple):
    """The shares of gaps that are one step and whole steps, and of times that are as due."""

    single: float
    whole: float
    punctual: float


def _clocks(
    name: Hashable, times: pd.Index, dial: Dial, calendar: Calendar, cells: CalendarCells
) -> Iterator[tuple[Clock, Merit]]:
    """A calendar's clock with the times as they are, and then with each at its nearest step."""
    wall = dial.read(times)
    counts = calendar.count(wall)
    is_even = isinstance(calendar, Even)
    gaps = cells.gaps(counts)
    if not is_even and np.mean(gaps > 0) < 0.9:
        return
    step = _commonest_gap(gaps[gaps > 0] if gaps.any() else np.ones(1))
    if np.ptp(counts) / step > _MOST_STEPS:
        raise ConformalError(
            f"time={name!r} spans too many of its commonest gap to count. Round the times."
        )

    def clock_at(origin: float, step: float, due: Floats) -> Iterator[tuple[Clock, Merit]]:
        counted = (counts - origin) / step
        due, excess = _one_time_a_step(due, counted, wall, calendar, step, cells)
        delay = counted - due
        steps = cells.gaps(due)
        is_punctual = np.abs(delay) < 1e-6
        if isinstance(calendar, Months):
            is_punctual &= calendar.later(wall, 0 * delay).astype("M8[D]") == wall.astype("M8[D]")
        single, whole = (np.abs(steps - each) < 1e-6 for each in (1, np.round(steps)))
        merit = Merit(single.mean(), whole.mean(), is_punctual.mean())
        # Numbers are no dates, unless the calendar gives them to the day.
        if dial.epoch is None or merit.punctual >= _MOSTLY:
            origin += due[0] * step
            yield Clock(name, times, dial, calendar, origin, step, delay, excess), merit

    if is_even or (counts % 1 == 0).all():
        yield from clock_at(counts[0], step, (counts - counts[0]) / step)
        if wall.dtype.kind == "f" or not (gaps % step).any():
            return
    if is_even and len(counts) < _FEWEST_TO_ROUND:
        return
    if np.mean(gaps == step) < 0.5:
        step = _round_length(np.median(gaps)) if is_even else max(round(np.median(gaps)), 1)
    recent = counts[-_RECENT:] if is_even else np.round(counts[-_RECENT:])
    apart = np.subtract.outer(recent, recent) / step
    origin = recent[np.abs(apart - np.round(apart)).sum(axis=1).argmin()]
    counted = (counts - origin) / step
    due = np.floor(counted + 0.5)
    if np.mean(np.abs(counted - due) <= 0.25) >= _MOSTLY and np.mean(cells.gaps(due) > 0) >= 0.9:
        # A last time between two steps leaves the next one in the future.
        due[-1] = np.floor(counted[-1] + 0.3)
        yield from clock_at(origin, step, due)


def _one_time_a_step(
    due: Floats, counted: Floats, wall: Wall, calendar: Calendar, step: float, cells: CalendarCells
) -> tuple[Floats, Floats]:
    """Where a track has several times at one step, leave it to the nearest.

    Each other one goes to the step beside it if that is empty, and otherwise gets an excess.
    """
    excess = np.zeros(len(due))
    if cells.gaps(due).all():
        return due, excess
    follows = np.r_[False, cells.follows, False]
    steps = due[cells.codes]
    distances = np.abs((calendar.later(wall, (due - counted) * step) - wall).astype(float))
    groups = np.cumsum(~follows[:-1] | (np.diff(steps, prepend=0) != 0)) - 1
    order = np.lexsort((distances[cells.codes], groups))
    keepers = order[np.diff(groups[order], prepend=-1) > 0][groups]
    side = np.sign(np.arange(len(steps)) - keepers)
    is_free = (side != 0) & follows[:-1] & follows[1:]
    is_free &= (np.roll(steps, 1) < steps + side) & (steps + side < np.roll(steps, -1))
    is_extra = (side != 0) & ~is_free
    due = due.copy()
    due[cells.codes[is_free]] = (steps + side)[is_free]
    places = (np.arange(len(steps)) - keepers) / (100 * np.bincount(groups).max())
    excess[cells.codes[is_extra]] = places[is_extra]
    return due, excess


def _commonest_gap(gaps: Floats) -> float:
    """The commonest gap, or the middle one of several that are equally common."""
    sizes = np.round(np.log(gaps), 6)
    _, first, counts = np.unique(sizes, return_index=True, return_counts=True)
    commonest = first[counts == counts.max()]
    gap = gaps[commonest[(len(commonest) - 1) // 2]]
    if gap == round(gap):
        return float(gap)
    return float(gaps[np.abs(gaps - gap) <= _ROUNDED_GAP * gap].mean())


def _round_length(seconds: float) -> float:
    """A length as a whole number of the largest unit that comes within 5% of it."""
    lengths = (size * round(seconds / size) for size in _SECONDS.values())
    return float(next((each for each in lengths if abs(each / seconds - 1) < 0.05), seconds))


def whole_steps(gaps: Floats) -> Ints:
    """Round gaps to whole steps. One of any length is at least a step, unless it is rounding."""
    return np.where(gaps > 1e-9, np.maximum(nearest(gaps), 1), 0)


def steps_in_tracks(positions: Floats, tracks: Ints) -> Ints:
    """Count the steps from each track's first position. Gap by gap, so that no errors add up."""
    order = np.lexsort((positions, tracks))
    is_first = np.diff(tracks[order], prepend=-1) != 0
    counted = np.cumsum(whole_steps(np.diff(positions[order], prepend=0.0)) * ~is_first)
    steps = np.empty(len(order), dtype=np.int64)
    steps[order] = counted - np.maximum.accumulate(counted * is_first)
    return steps
