"""A fitted regression of censored times, with any smooths or ridge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.families.survival import Survival
from conformal_stats.core.laws.times import TimeLaw, TimeMap
from conformal_stats.core.learners.fit import Coefficients, Fit, Information
from conformal_stats.core.learners.penalised.design import MixedDesign, mixed_design
from conformal_stats.core.learners.survival.likelihoods import (
    AcceleratedLikelihood,
    PartialLikelihood,
    TimeLikelihood,
)
from conformal_stats.core.linalg.newton import PenalisedPoint, newton
from conformal_stats.core.penalties import Penalty, Smooth
from conformal_stats.core.rows import Rows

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
        return Information(whole.root[tested], whole.by_row, tested)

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
