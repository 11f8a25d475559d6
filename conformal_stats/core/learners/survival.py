"""Regression for censored times: accelerated failure times, and Cox's proportional hazards."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Mask, Picks
from conformal_stats.core.families.standard import Survival
from conformal_stats.core.laws.times import (
    Accelerated,
    LogTimeErrors,
    ProportionalHazards,
    TimeLaw,
    TimeMap,
    rounding_of,
)
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.fit import Coefficients, Fit, Information, RowInformation
from conformal_stats.core.learners.penalised.design import MixedDesign, mixed_design
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.linalg.newton import PenalisedPoint, Slope, newton
from conformal_stats.core.request import Penalty, Request, Ridge, Smooth
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError
from conformal_stats.matrices import weighted_gram

# --------------------------------------------------------------------------------------------------
# The log likelihoods of censored times, on a well-scaled design. Both are concave.
#
# References
# ----------
# Cox (1972), "Regression models and life-tables", Journal of the Royal Statistical Society B 34.
# Efron (1977), "The efficiency of Cox's likelihood function for censored data", Journal of the
# American Statistical Association 72.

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
        self._times = times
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
        return Accelerated(
            self.errors, 1 / parameters[-1], rounding_of(self._times[self.events == 1])
        )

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
        return ProportionalHazards(*self.baseline(parameters), np.bincount(self._sets.ties))

    @staticmethod
    def coordinates(parameters: Floats) -> tuple[Floats, Floats]:
        return parameters, np.eye(len(parameters))


# --------------------------------------------------------------------------------------------------
# Weights that let the rows whose fate is known stand for those that were censored.
#
# References
# ----------
# Robins and Finkelstein (2000), "Correcting for noncompliance and dependent censoring in an AIDS
# clinical trial with inverse probability of censoring weighted log-rank tests", Biometrics 56.
# Candès, Lei and Ren (2023), "Conformalized survival analysis", Journal of the Royal Statistical
# Society B 85.

# Follow-up ends at this quantile of the observed times. Later, too few are left to weigh.
_FOLLOWED_SHARE = 0.9
# The prior precision of each whitened coefficient of the censoring, which few rows may inform.
_PRECISION = 4.0
# Rows that are less likely than one in this to be followed so long stand for no more.
_MOST_WEIGHT = 25.0


def follow_up(events: Floats, y: Floats) -> float:
    """The time τ up to which the rows speak. It is infinite if none is censored."""
    if events.all():
        return np.inf
    return float(np.quantile(y, _FOLLOWED_SHARE))


def weights_of_outcomes(rows: Rows, y: Floats, tau: float) -> Floats | None:
    """Weights for a mean of what happened before τ, or None if no row was lost by then.

    An event is weighted by one over its chance of being uncensored so long. The rows that reach τ
    share the rest.
    """
    reached = y >= tau
    lost = (rows.roles["events"] == 0) & ~reached
    if not lost.any():
        return None
    times = np.minimum(y, tau)
    weights = np.where(lost, 0.0, Censoring(rows, times, lost).weights(times))
    rest = max(len(y) - weights[~reached].sum(), reached.sum())
    weights[reached] *= rest / (weights[reached].sum() or 1.0)
    return weights


class Censoring:
    """A Cox model, on the fit's own design, of the times at which some rows were `lost`."""

    def __init__(self, rows: Rows, times: Floats, lost: Mask) -> None:
        x = np.column_stack([np.ones(len(times)), rows.x, rows.plus_offset(np.zeros(len(times)))])
        z = find_basis(x).whiten(x)[:, 1:]
        # An event comes before any censoring at the same time.
        times = np.where(lost, times, np.nextafter(times, -np.inf))
        problem = PartialLikelihood(z, times, lost.astype(float), np.zeros(len(times)))
        point, _ = newton(PenalisedPoint(problem, _PRECISION, problem.start()), 1e-6)
        self._steps, hazards = problem.baseline(point.parameters)
        self._hazards = np.append(0.0, hazards)
        self._risks = np.exp(z @ point.parameters)

    def weights(self, times: Floats, picks: Picks = EVERY_ROW) -> Floats:
        """For some of its rows, one over the chance of being uncensored just before a time."""
        hazards = self._hazards[self._steps.searchsorted(times)] * self._risks[picks]
        return np.exp(np.minimum(hazards, np.log(_MOST_WEIGHT)))


# --------------------------------------------------------------------------------------------------
# A fitted regression of censored times, with any smooths or ridge.

# This ridge keeps the coefficient of a level without events finite, and no other fit notices.
_RIDGE = 1e-9
# With less information than this in some direction, only that ridge keeps the fit finite.
_SEPARATED = 1e-5
# Strengths are updated until no degrees of freedom change by more than this.
_SETTLED_FREEDOM = 1e-3
_MOST_UPDATES = 100
_STRENGTHS = (1e-10, 1e6)


@dataclass(frozen=True, eq=False, kw_only=True)
class SurvivalFit(Fit):
    """η is (x − centre) @ slopes. `parameters` are the likelihood's own, and have `precisions`."""

    family: Survival
    centre: Floats
    transform: Floats
    slopes: Floats
    law: TimeLaw
    parameters: Floats
    precisions: Floats
    # The coordinates of each penalised term, and the share of each that the rows determine.
    owners: dict[str, Ints]
    shares: Floats
    smoothed_columns: list[int]
    converged: bool
    is_separated: bool

    @classmethod
    def learn(cls, rows: Rows, y: Floats, family: Survival, penalties: Sequence[Penalty]) -> Self:
        events = rows.roles["events"]
        design = mixed_design(rows, penalties, np.full(len(y), events.mean()))
        # The baseline hazard takes the place of the first coordinate, which is the intercept's.
        first = int(family.has_baseline_hazard)
        problem = _likelihood(family, design.z[:, first:], rows, y)
        point, converged = _maximum(problem, design, first)
        smooths = [each for each in penalties if isinstance(each, Smooth)]
        width = design.z.shape[1] - first
        transform = design.transform[:, first:]
        return cls(
            family=family,
            centre=design.centre,
            transform=transform,
            slopes=transform @ problem.coordinates(point.parameters)[0][:width],
            law=problem.law(point.parameters),
            parameters=point.parameters,
            precisions=point.precisions,
            owners={name: own - first for name, own in design.owners.items()},
            shares=_shares(point),
            smoothed_columns=[column for each in smooths for column in each.columns],
            converged=converged,
            is_separated=bool((np.linalg.eigvalsh(point.information) < _SEPARATED).any()),
        )

    def locate(self, rows: Rows) -> TimeMap:
        return TimeMap.of(self.law, rows.plus_offset((rows.x - self.centre) @ self.slopes))

    def mean(self, rows: Rows) -> Floats:
        """The median time."""
        return self.locate(rows).fit

    @property
    def _has_scale(self) -> bool:
        return not self.family.has_baseline_hazard

    @property
    def _columns(self) -> Ints:
        """Those that have coefficients, and then −1 for any scale."""
        kept = np.flatnonzero(self.transform.any(axis=1))
        return np.append(kept, -1) if self._has_scale else kept[kept > 0]

    @property
    def _to_coefficients(self) -> Floats:
        """From η's coordinates, and the log of any scale."""
        matrix = self.transform.copy()
        matrix[:1] -= self.centre @ self.transform
        if self._has_scale:
            matrix = np.pad(matrix, (0, 1))
            matrix[-1, -1] = 1.0
        return matrix[self._columns]

    @property
    def coefficients(self) -> Coefficients:
        coordinates = self.parameters
        if self._has_scale:
            coordinates = AcceleratedLikelihood.coordinates(self.parameters)[0]
        return Coefficients(self._to_coefficients @ coordinates, self._columns)

    def coefficient_names(self, columns: Sequence[str], labels: Any) -> list[Any]:
        return [columns[column] if column >= 0 else "Log(scale)" for column in self._columns]

    def explain_coefficients(self, labels: Any) -> str:
        if self._has_scale:
            meaning = "log time ratios, as in R's survreg: a positive one means a later event"
        else:
            meaning = "log hazard ratios, as in R's coxph: a positive one means an earlier event"
        return f"The coefficients are {meaning}. conf_int(exp=True) gives the ratios."

    @property
    def freedom(self) -> float:
        return float(self.shares.sum()) if self.owners else len(self.parameters)

    @property
    def freedom_by_penalty(self) -> Mapping[str, float]:
        return {name: float(self.shares[own].sum()) for name, own in self.owners.items()}

    def _problem(self, rows: Rows, y: Floats) -> TimeLikelihood:
        return _likelihood(self.family, (rows.x - self.centre) @ self.transform, rows, y)

    def information(self, rows: Rows, y: Floats) -> Information:
        problem = self._problem(rows, y)
        point = PenalisedPoint(problem, self.precisions, self.parameters)
        jacobian = self._to_coefficients @ problem.coordinates(self.parameters)[1]
        whole = Information.of(point.information, jacobian, lambda: problem.by_row(self.parameters))
        # As in a GLM, the coefficients of a smooth have no tests.
        tested = np.flatnonzero(~np.isin(self._columns, self.smoothed_columns))
        return Information(whole.root, whole.by_row, tested)

    def log_likelihood(self, rows: Rows, y: Floats) -> float:
        return self._problem(rows, y).slope(self.parameters).value

    def deviance(self, rows: Rows, y: Floats) -> float:
        return -2 * self.log_likelihood(rows, y)


def _likelihood(family: Survival, z: Floats, rows: Rows, y: Floats) -> TimeLikelihood:
    offset = rows.plus_offset(np.zeros(len(y)))
    if family.errors is None:
        return PartialLikelihood(z, y, rows.roles["events"], offset)
    return AcceleratedLikelihood(z, y, rows.roles["events"], offset, family.errors)


def _shares(point: PenalisedPoint) -> Floats:
    """Each parameter's effective degree of freedom."""
    return 1 - point.precisions * np.linalg.inv(point.information).diagonal()


def _maximum(
    problem: TimeLikelihood, design: MixedDesign, first: int
) -> tuple[PenalisedPoint, bool]:
    """Maximise in turn the penalised likelihood, and Laplace's marginal one of the strengths.

    References
    ----------
    Wood and Fasiolo (2017), "A generalized Fellner-Schall method for smoothing parameter
    optimization", Biometrics 73.
    """
    parameters = problem.start()
    roughness = np.zeros((len(design.roughness), len(parameters)))
    roughness[:, : design.z.shape[1] - first] = design.roughness[:, first:]
    strengths = design.middling
    before = np.full(len(parameters), np.inf)
    for _ in range(_MOST_UPDATES):
        precisions = strengths @ roughness + _RIDGE
        point, converged = newton(PenalisedPoint(problem, precisions, parameters))
        parameters = point.parameters
        if len(strengths) == 0:
            break
        shares = _shares(point)
        if np.abs(shares - before).sum() < _SETTLED_FREEDOM:
            break
        before = shares
        growth = (roughness @ (shares / precisions)) / (roughness @ parameters**2 + 1e-300)
        strengths = np.clip(strengths * growth, *_STRENGTHS)
    return point, converged


# --------------------------------------------------------------------------------------------------
# The learner of every survival family.


@LEARNERS.register
class SurvivalLearner(Learner):
    name = "survival"
    arguments = ("penalty",)
    takes_penalised_terms = True
    precedence = 2

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.family.is_censored and request.get("penalty", Ridge.name) == Ridge.name

    @property
    def is_likelihood(self) -> bool:  # type: ignore[override]
        return not self.request.penalties

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> SurvivalFit:
        family = self.family
        assert isinstance(family, Survival)
        if not rows.roles["events"].any():
            raise ConformalError(
                "The events are so few that some rows to fit on have none. Add rows with events."
            )
        return SurvivalFit.learn(rows, y, family, self.request.penalties)

    def cautions(self, fit: SurvivalFit, response: str) -> list[str]:
        if fit.converged and not fit.is_separated:
            return []
        fault = f"The {self.family.name} fit of {response!r} did not converge"
        if fit.is_separated:
            fault = (
                f"Some coefficients of {response!r} are infinite in theory, as with a level that "
                "has no event"
            )
        return [f"{fault}. The bounds hold, but not the tests: merge rare levels, or drop a term."]

    def describe(self) -> str | None:
        if not self.request.penalties:
            return None
        return "penalised regression, with strengths chosen by marginal likelihood"
