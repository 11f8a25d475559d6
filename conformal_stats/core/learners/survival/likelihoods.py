"""The log likelihoods of censored times, on a well-scaled design. Both are concave.

References
----------
Cox (1972), "Regression models and life-tables", Journal of the Royal Statistical Society B 34.
Efron (1977), "The efficiency of Cox's likelihood function for censored data", Journal of the
American Statistical Association 72.
"""

from abc import ABC, abstractmethod

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.laws.times import Accelerated, LogTimeErrors, ProportionalHazards, TimeLaw
from conformal_stats.core.learners.fit import RowInformation
from conformal_stats.core.linalg.newton import Slope
from conformal_stats.matrices import weighted_gram

# No row's risk is less than exp(−this) of the greatest, so that no risk set is empty.
_RISK_RANGE = 300.0


class TimeLikelihood(ABC):
    size: int

    @abstractmethod
    def start(self) -> Floats: ...

    @abstractmethod
    def slope(self, parameters: Floats) -> Slope: ...

    @abstractmethod
    def information(self, parameters: Floats) -> Floats:
        """The observed one."""

    @abstractmethod
    def by_row(self, parameters: Floats) -> RowInformation: ...

    @abstractmethod
    def law(self, parameters: Floats) -> TimeLaw: ...

    @staticmethod
    @abstractmethod
    def coordinates(parameters: Floats) -> tuple[Floats, Floats]:
        """Those of η, followed by any log of a scale; and their Jacobian."""


class AcceleratedLikelihood(TimeLikelihood):
    """The parameters are η's coordinates over the scale, and last one over the scale."""

    def __init__(
        self, z: Floats, times: Floats, events: Floats, offset: Floats, errors: type[LogTimeErrors]
    ) -> None:
        self.size = len(times)
        self.events = events
        self.errors = errors
        # A row's error is its line of this matrix times the parameters.
        self._lines = np.column_stack([-z, np.log(times) - offset])
        self._constant = -float(events @ np.log(times))

    def start(self) -> Floats:
        """From least squares, as if no time were censored."""
        gram = self._lines.T @ self._lines
        gram.flat[:: len(gram) + 1] += 1e-9
        direction = np.append(-np.linalg.solve(gram[:-1, :-1], gram[:-1, -1]), 1.0)
        errors = self._lines @ direction
        # No error starts so far out that its hazard swamps all the others.
        return direction / max(errors.std(), errors.max() / 3, 1e-6)

    def slope(self, parameters: Floats) -> Slope:
        terms = self.errors.terms(self._lines @ parameters, self.events)
        gradient = terms.slopes @ self._lines
        gradient[-1] += self.events.sum() / parameters[-1]
        value = terms.values.sum() + self.events.sum() * np.log(parameters[-1]) + self._constant
        return Slope(float(value), gradient)

    def information(self, parameters: Floats) -> Floats:
        terms = self.errors.terms(self._lines @ parameters, self.events)
        matrix = weighted_gram(self._lines, terms.curvatures)
        matrix[-1, -1] += self.events.sum() / parameters[-1] ** 2
        return matrix

    def by_row(self, parameters: Floats) -> RowInformation:
        terms = self.errors.terms(self._lines @ parameters, self.events)
        of_scale = np.zeros_like(self._lines)
        of_scale[:, -1] = self.events / parameters[-1]
        roots = np.stack([self._lines * np.sqrt(terms.curvatures)[:, None], of_scale], axis=1)
        return RowInformation(self._lines * terms.slopes[:, None] + of_scale, roots)

    def law(self, parameters: Floats) -> TimeLaw:
        return Accelerated(self.errors, 1 / parameters[-1])

    @staticmethod
    def coordinates(parameters: Floats) -> tuple[Floats, Floats]:
        scale = 1 / parameters[-1]
        jacobian = scale * np.eye(len(parameters))
        jacobian[:, -1] = -scale * np.append(scale * parameters[:-1], 1.0)
        return np.append(scale * parameters[:-1], np.log(scale)), jacobian


class RiskSets:
    """Who is at risk at each event, for rows in the order of their times.

    Of d events at one time, the k-th has k/d of the tied events taken out of its risk set.
    """

    def __init__(self, times: Floats, events: Floats) -> None:
        self.event_rows = np.flatnonzero(events)
        event_times = times[self.event_rows]
        is_first = np.diff(event_times, prepend=-np.inf) > 0
        self.times = event_times[is_first]
        # The first event at each of those times, and each event's time by its number.
        self.firsts = np.flatnonzero(is_first)
        self.ties = np.cumsum(is_first) - 1
        ranks = np.arange(len(event_times)) - self.firsts[self.ties]
        self.taken = ranks / np.bincount(self.ties)[self.ties]
        self._starts = times.searchsorted(self.times)
        # How many of the times each row lived to see.
        self._seen = np.repeat(
            np.arange(len(self.times) + 1), np.diff(self._starts, prepend=0, append=len(times))
        )

    def sums(self, values: Floats) -> Floats:
        """For each event, add up some values over its risk set. Rows run along the last axis."""
        between = np.add.reduceat(values, self._starts, axis=-1)
        at_risk = between[..., ::-1].cumsum(axis=-1)[..., ::-1]
        if len(self.times) == len(self.ties):
            return at_risk
        tied = self.at_each_time(values[..., self.event_rows])
        return at_risk[..., self.ties] - self.taken * tied[..., self.ties]

    def at_each_time(self, values: Floats) -> Floats:
        """Add up values of the events."""
        return np.add.reduceat(values, self.firsts, axis=-1)

    def exposures(self, values: Floats) -> Floats:
        """For each row, add up values of the events, as far as it was in their risk sets."""
        totals = np.insert(self.at_each_time(values).cumsum(axis=-1), 0, 0.0, axis=-1)
        found = totals[..., self._seen]
        found[..., self.event_rows] -= self.at_each_time(values * self.taken)[..., self.ties]
        return found


class PartialLikelihood(TimeLikelihood):
    """Cox's, in which the parameters are η's coordinates."""

    def __init__(self, z: Floats, times: Floats, events: Floats, offset: Floats) -> None:
        self.size = len(times)
        self._order: Ints = np.argsort(times)
        self._columns = z.T.take(self._order, axis=1)
        self._events = events[self._order]
        self._offset = offset[self._order]
        self._sets = RiskSets(times[self._order], self._events)

    def start(self) -> Floats:
        return np.zeros(len(self._columns))

    def _risks(self, parameters: Floats) -> tuple[Floats, Floats, float]:
        """Each row's risk and each risk set's, over the greatest; and the log of that."""
        eta = parameters @ self._columns + self._offset
        risks = np.exp(np.maximum(eta - eta.max(), -_RISK_RANGE))
        return risks, self._sets.sums(risks), eta.max()

    def slope(self, parameters: Floats) -> Slope:
        risks, totals, _ = self._risks(parameters)
        expected = risks * self._sets.exposures(1 / totals)
        value = np.log(risks[self._sets.event_rows] / totals).sum()
        return Slope(float(value), self._columns @ (self._events - expected))

    def information(self, parameters: Floats) -> Floats:
        risks, totals, _ = self._risks(parameters)
        expected = risks * self._sets.exposures(1 / totals)
        means = self._sets.sums(self._columns * risks) / totals
        return (self._columns * expected) @ self._columns.T - means @ means.T

    def by_row(self, parameters: Floats) -> RowInformation:
        """The score residuals. A row's information is about that of its expected events."""
        sets = self._sets
        risks, totals, _ = self._risks(parameters)
        expected = risks * sets.exposures(1 / totals)
        means = sets.sums(self._columns * risks) / totals
        pulls = self._columns * expected - risks * sets.exposures(means / totals)
        gradients = -pulls
        tied_means = sets.at_each_time(means) / np.bincount(sets.ties)
        gradients[:, sets.event_rows] += (
            self._columns[:, sets.event_rows] - tied_means[:, sets.ties]
        )
        roots = pulls / np.sqrt(expected + 1e-300)
        back = np.argsort(self._order)
        return RowInformation(gradients.T[back], roots.T[back, None])

    def baseline(self, parameters: Floats) -> tuple[Floats, Floats]:
        """The times of events, and the cumulative hazard at η = 0 just after each."""
        _, totals, largest = self._risks(parameters)
        hazards = self._sets.at_each_time(1 / totals).cumsum()
        return self._sets.times, hazards * np.exp(-min(largest, _RISK_RANGE))

    def law(self, parameters: Floats) -> TimeLaw:
        return ProportionalHazards(*self.baseline(parameters))

    @staticmethod
    def coordinates(parameters: Floats) -> tuple[Floats, Floats]:
        return parameters, np.eye(len(parameters))
