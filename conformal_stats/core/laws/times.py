"""Working laws of a time to an event. A time's score is its place in one, as a normal score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.core.laws.base import Jump, within
from conformal_stats.core.maps import ScoreMap

# Keeps the exponential of a log time or a log hazard finite.
_LARGEST_LOG = 300.0
# Cox's baseline is at least this share of its first step, so that a time of 0 has a finite score.
_LEAST_HAZARD = 1e-12


def _exp(values: Floats) -> Floats:
    return np.exp(np.clip(values, -_LARGEST_LOG, _LARGEST_LOG))


def score_of_hazard(hazard: Floats) -> Floats:
    """The normal score of a time at which the cumulative hazard is this."""
    from scipy.special import ndtri_exp

    return -ndtri_exp(-hazard)


def hazard_of_score(scores: Floats) -> Floats:
    from scipy.special import log_ndtr

    return -log_ndtr(-scores)


class Derivatives(NamedTuple):
    """Each row's log likelihood, its slope in the row's error, and minus its second derivative."""

    values: Floats
    slopes: Floats
    curvatures: Floats


class LogTimeErrors(ABC):
    """A standard law of the errors in log time."""

    @staticmethod
    @abstractmethod
    def terms(errors: Floats, events: Floats) -> Derivatives:
        """Of the density for an event, and of the chance of a greater error otherwise."""

    @staticmethod
    @abstractmethod
    def score(errors: Floats) -> Floats: ...

    @staticmethod
    @abstractmethod
    def error(scores: Floats) -> Floats: ...


class ExtremeValue(LogTimeErrors):
    """The law of the log of an exponential time. An error is the log of the cumulative hazard."""

    @staticmethod
    def terms(errors: Floats, events: Floats) -> Derivatives:
        hazards = _exp(errors)
        return Derivatives(events * errors - hazards, events - hazards, hazards)

    @staticmethod
    def score(errors: Floats) -> Floats:
        return np.where(errors == -np.inf, errors, score_of_hazard(_exp(errors)))

    @staticmethod
    def error(scores: Floats) -> Floats:
        return np.log(hazard_of_score(scores))


class Normal(LogTimeErrors):
    @staticmethod
    def terms(errors: Floats, events: Floats) -> Derivatives:
        log_density = -(errors**2 + np.log(2 * np.pi)) / 2
        log_survival = -hazard_of_score(errors)
        rates = np.exp(log_density - log_survival)
        is_event = events == 1
        return Derivatives(
            np.where(is_event, log_density, log_survival),
            -np.where(is_event, errors, rates),
            np.where(is_event, 1.0, np.clip(rates * (rates - errors), 0, 1)),
        )

    @staticmethod
    def score(errors: Floats) -> Floats:
        return errors

    @staticmethod
    def error(scores: Floats) -> Floats:
        return scores


class Steps:
    """A rising function of time, from 0 at 0, that jumps from its `feet` to its `tops` at `times`.

    Lines join the jumps, and after the last it goes on at its mean rate.
    """

    def __init__(self, times: Floats, feet: Floats, tops: Floats) -> None:
        far = min(np.exp(_LARGEST_LOG), 1e300 / max(times[-1], tops[-1], 1.0))
        is_knot = np.column_stack([np.ones(len(times), bool), feet < tops])
        self._times = np.append(np.column_stack([times, times])[is_knot], (times[-1] or 1.0) * far)
        self._values = np.append(np.column_stack([feet, tops])[is_knot], tops[-1] * far)
        # A jump is over by the next floating-point number.
        is_top = np.diff(self._times, prepend=-1.0) == 0
        self._distinct_times = np.where(is_top, np.nextafter(self._times, np.inf), self._times)

    def before(self, times: Floats) -> Floats:
        """Its values, at the foot of any jump."""
        return np.interp(times, self._distinct_times, self._values, right=np.inf)

    def inverse(self, values: Floats) -> Floats:
        return np.interp(values, self._values, self._times)


def _share_between(events: Ints) -> Floats:
    """How much of a time's step is spread over the gaps beside it, given its number of events.

    That is all for a single event. Tied ones show that the time itself has the mass. They leave
    a little, so that times in the gaps keep their order, on which the guarantee rests.
    """
    return np.maximum(events, 1.0) ** -3


class TimeLaw(ABC):
    """All that a fit has learned of the times beside its linear predictor η."""

    # Whether it was learned from tied events, and so jumps at their times.
    has_ties: bool

    @abstractmethod
    def score(self, times: Floats, eta: Floats) -> Floats:
        """The normal score of the chance of an earlier time."""

    @abstractmethod
    def time(self, scores: Floats, eta: Floats) -> Floats: ...


@dataclass(frozen=True, eq=False)
class Accelerated(TimeLaw):
    """log T = η + scale · error. Any `rounding` takes a recorded time to that T."""

    errors: type[LogTimeErrors]
    scale: float
    rounding: Steps | None

    @property
    def has_ties(self) -> bool:  # type: ignore[override]
        return self.rounding is not None

    def score(self, times: Floats, eta: Floats) -> Floats:
        times = times if self.rounding is None else self.rounding.before(times)
        return self.errors.score((np.log(np.maximum(times, 0)) - eta) / self.scale)

    def time(self, scores: Floats, eta: Floats) -> Floats:
        times = _exp(eta + self.scale * self.errors.error(scores))
        return times if self.rounding is None else self.rounding.inverse(times)


def rounding_of(event_times: Floats) -> Steps | None:
    """A tied time stands for all that are nearest to it. It is None if no time is tied."""
    times, events = np.unique(event_times, return_counts=True)
    if len(times) == len(event_times):
        return None
    gaps = np.diff(times, prepend=0.0)
    down = np.append(times[0], gaps[1:] / 2)
    up = np.append(gaps[1:], gaps[-1]) / 2
    between = _share_between(events)
    feet = np.where(events > 1, times - down + between * down, times)
    tops = times + (1 - between) * up
    return Steps(*(np.append(0.0, each) for each in (times, feet, tops)))


class ProportionalHazards(TimeLaw):
    """The cumulative hazard is exp(η) times a baseline.

    That has reached its `hazards` just after the `times`, at each of which are so many `events`.
    """

    def __init__(self, times: Floats, hazards: Floats, events: Ints) -> None:
        self.has_ties = bool(events.max() > 1)
        if times[0] > 0:
            times = np.append(0.0, times)
            hazards = np.append(_LEAST_HAZARD * hazards[0], hazards)
            events = np.append(0, events)
        earlier = np.append(0.0, hazards[:-1])
        feet = np.where(events > 1, earlier + _share_between(events) * (hazards - earlier), hazards)
        feet[0] = 0.0
        self._baseline = Steps(times, feet, hazards)

    def score(self, times: Floats, eta: Floats) -> Floats:
        return score_of_hazard(self._baseline.before(times) * _exp(eta))

    def time(self, scores: Floats, eta: Floats) -> Floats:
        return self._baseline.inverse(hazard_of_score(scores) * _exp(-eta))


@dataclass(frozen=True, eq=False)
class TimeMap(ScoreMap):
    """Each row has its `eta`, and the one of the `laws` that `which` names."""

    eta: Floats
    which: Ints
    laws: tuple[TimeLaw, ...]

    @classmethod
    def of(cls, law: TimeLaw, eta: Floats) -> Self:
        with np.errstate(all="ignore"):
            medians = law.time(np.zeros(1), eta)
        return cls(medians, eta, np.zeros(len(eta), dtype=np.intp), (law,))

    def response(self, scores: Floats | float) -> Floats:
        return self._by_law(lambda law: law.time, scores)

    def threshold(self, y: Floats | float) -> Floats:
        return self._by_law(lambda law: law.score, y)

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        """Where the law jumps at a time, its draw says how far up the jump its score lies."""
        below = self.threshold(y)
        if draws is None:
            return below
        at_or_below = self.threshold(np.nextafter(y, np.inf))
        with np.errstate(all="ignore"):
            return np.where(below < at_or_below, within(Jump(below, at_or_below), draws), below)

    def just_past(self, y: Floats) -> Floats | None:
        return np.nextafter(y, np.inf) if any(law.has_ties for law in self.laws) else None

    def _by_law(self, method_of: Callable[[TimeLaw], Callable], values: Floats | float) -> Floats:
        with np.errstate(all="ignore"):
            if self.which.size and self.which.min() == self.which.max():
                return method_of(self.laws[self.which.flat[0]])(np.asarray(values), self.eta)
            values, eta, which = np.broadcast_arrays(values, self.eta, self.which)
            found = np.empty(eta.shape)
            for place, picks in members(which.ravel()):
                found.flat[picks] = method_of(self.laws[place])(values.flat[picks], eta.flat[picks])
            return found

    @classmethod
    def joined(cls, records: Sequence[Self], lengths: Sequence[int], join: Callable) -> Self:
        laws = tuple(law for record in records for law in record.laws)
        starts = np.cumsum([0] + [len(record.laws) for record in records])
        renumbered = [
            replace(record, which=record.which + start, laws=laws)
            for record, start in zip(records, starts, strict=False)
        ]
        return super().joined(renumbered, lengths, join)
