"""Working laws of a time to an event. A time's score is its place in one, as a normal score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.core.maps import ScoreMap

# Keeps the exponential of a log time or a log hazard finite.
_LARGEST_LOG = 300.0
# Times are moved up by this share of the last event's, so that a time of 0 has a finite score.
_SHIFT = 1e-12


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


class TimeLaw(ABC):
    """All that a fit has learned of the times beside its linear predictor η."""

    @abstractmethod
    def score(self, times: Floats, eta: Floats) -> Floats: ...

    @abstractmethod
    def time(self, scores: Floats, eta: Floats) -> Floats: ...


@dataclass(frozen=True, eq=False)
class Accelerated(TimeLaw):
    """log T = η + scale · error."""

    errors: type[LogTimeErrors]
    scale: float

    def score(self, times: Floats, eta: Floats) -> Floats:
        return self.errors.score((np.log(np.maximum(times, 0)) - eta) / self.scale)

    def time(self, scores: Floats, eta: Floats) -> Floats:
        return _exp(eta + self.scale * self.errors.error(scores))


class ProportionalHazards(TimeLaw):
    """The cumulative hazard is exp(η) times a baseline, whose steps are joined by lines.

    After the last event the baseline goes on at its mean rate.
    """

    def __init__(self, times: Floats, hazards: Floats) -> None:
        self._shift = _SHIFT * (times[-1] or 1.0)
        far = np.exp(_LARGEST_LOG)
        times = times + self._shift
        self._times = np.concatenate([[0.0], times, times[-1:] * far])
        self._hazards = np.concatenate([[0.0], hazards, hazards[-1:] * far])

    def score(self, times: Floats, eta: Floats) -> Floats:
        baseline = np.interp(times + self._shift, self._times, self._hazards)
        return score_of_hazard(baseline * _exp(eta))

    def time(self, scores: Floats, eta: Floats) -> Floats:
        baseline = hazard_of_score(scores) * _exp(-eta)
        return np.interp(baseline, self._hazards, self._times) - self._shift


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
