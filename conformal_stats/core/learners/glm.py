"""Least squares and generalised linear models, with the textbook's errors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.fit import Coefficients, Fit, Information, RowInformation
from conformal_stats.core.learners.likelihood import (
    NEGLIGIBLE,
    Likelihood,
    best_coordinates,
    maximise,
)
from conformal_stats.core.linalg.basis import Basis, find_basis
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError
from conformal_stats.matrices import as_array, weighted_gram

# --------------------------------------------------------------------------------------------------
# Call statsmodels without its warnings, and without silencing any other thread.

_is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)


class _MatchesWhenQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_quiet.get()


class _Silenced(Warning, metaclass=_MatchesWhenQuiet):
    """A category that holds every warning inside `quietly`, and none elsewhere."""


@contextmanager
def quietly() -> Iterator[None]:
    """Silence Python's and numpy's warnings in this thread alone.

    `warnings.catch_warnings` swaps the filters of the whole process, and threads that overlap
    restore each other's. The rule used here matches nothing in another thread, and is taken
    back at the end. Import statsmodels first, as that puts its own rules in front.
    """
    rule = ("ignore", None, _Silenced, None, 0)
    filters = warnings.filters
    assert isinstance(filters, list)
    filters.insert(0, rule)
    token = _is_quiet.set(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _is_quiet.reset(token)
        # Another thread may have reset the filters meanwhile.
        with suppress(ValueError):
            filters.remove(rule)


# --------------------------------------------------------------------------------------------------
# Fit a linear model by least squares, or a GLM by statsmodels.

# The typical change in η below which Newton's steps no longer need damping.
_NEAR_ENOUGH = 0.01
# statsmodels makes several dense copies of a design, so Newton's steps alone fit a larger one.
_MOST_CELLS_COPIED = 4 * 10**6


@dataclass(frozen=True, eq=False)
class LinearFit(Fit):
    """A fitted GLM: coordinates in a basis of its design.

    `family` holds the dispersion. `rows_at_edge` counts the rows whose means have run to the edge
    of the support, if some coefficient is infinite in theory.
    """

    basis: Basis = field()
    coordinates: Floats
    family: Family
    converged: bool = True
    rows_at_edge: int = 0

    def eta(self, rows: Rows) -> Floats:
        return rows.plus_offset(self.basis.combine(rows.matrix, self.coordinates))

    def mean(self, rows: Rows) -> Floats:
        return self.family.mean(self.eta(rows))

    @cached_property
    def magnitude(self) -> float:  # type: ignore[override]
        return float(np.abs(self.basis.transform @ self.coordinates) @ self.basis.spread)

    def has_no_mean(self, rows: Rows) -> Mask:
        family = self.family
        if family.is_least_squares or not family.has_power_link or family.link_object.power > 0:
            return super().has_no_mean(rows)
        return self.eta(rows) <= 0

    @property
    def coefficients(self) -> Coefficients:
        return Coefficients(self.basis.to_coefficients() @ self.coordinates, self.basis.kept)

    def information(self, rows: Rows, y: Floats) -> Information:
        """Fisher's, as in R."""
        rows, y = self.family.as_glm(rows, y)
        z = self.basis.cheapest_z(rows.matrix)
        problem = Likelihood(replace(rows, matrix=z), y, self.family)
        eta = problem.eta(self.coordinates)
        weights = problem.expected_curvature(eta)

        def by_row() -> RowInformation:
            roots = as_array(z) * np.sqrt(weights)[:, None]
            return RowInformation(as_array(z) * problem.gradients(eta)[:, None], roots[:, None])

        return Information.of(weighted_gram(z, weights), self.basis.to_coefficients(), by_row)


def fit_linear(rows: Rows, y: Floats, family: Family, near: Floats | None = None) -> LinearFit:
    """Fit a GLM. `near` is the linear predictor of a similar fit, to be updated instead."""
    basis = find_basis(rows.matrix, rows.weights)
    if family.is_least_squares:
        return LinearFit(basis, _least_squares(basis, rows, y), family)

    problem = Likelihood(replace(rows, matrix=basis.cheapest_z(rows.matrix)), y, family)
    if near is None:
        problem, start = _starting_point(problem)
        start = _statsmodels_solution(problem, start)
    else:
        start = _coordinates_of(problem, near)
    solution = maximise(problem, start)
    eta = problem.eta(solution.coordinates)
    at_edge = problem.at_edge(eta)
    # Under some links a mean can reach the edge, where Newton's steps shrink without an optimum.
    is_stuck = family.discrete and (np.abs(family.slope(eta[at_edge])) > 1e-5).any()
    # An amount's information depends on its units, so there the edge itself is the evidence.
    is_separated = at_edge.any() and (not family.discrete or _has_no_information(problem, eta))
    return LinearFit(
        basis=basis,
        coordinates=solution.coordinates,
        family=family.held_at(solution.dispersion),
        converged=solution.converged and not is_stuck,
        rows_at_edge=int(at_edge.sum()) if is_separated else 0,
    )


def _least_squares(basis: Basis, rows: Rows, y: Floats) -> Floats:
    """The basis has already factorised the problem. A second pass removes its rounding."""
    target = y if rows.offset is None else y - rows.offset
    coordinates = basis.project(rows.matrix, rows.weighted(target))
    residuals = target - basis.combine(rows.matrix, coordinates)
    return coordinates + basis.project(rows.matrix, rows.weighted(residuals))


def _has_no_information(problem: Likelihood, eta: Floats) -> bool:
    """Whether only the nudge keeps some combination of the coefficients finite."""
    information = problem.gram(problem.expected_curvature(eta))
    total_weight = problem.rows.weighted(np.ones(len(eta))).sum()
    return bool((np.linalg.eigvalsh(information / total_weight) < NEGLIGIBLE).any())


def _coordinates_of(problem: Likelihood, eta: Floats, weights: Floats | None = None) -> Floats:
    """Regress a linear predictor on the design, which is orthonormal under its own weights."""
    rows = problem.rows
    if rows.offset is not None:
        eta = eta - rows.offset
    if weights is None:
        return rows.weighted(eta) @ rows.matrix / rows.weighted(np.ones(len(eta))).sum()
    return np.linalg.lstsq(problem.gram(weights), (weights * eta) @ rows.matrix, rcond=-1)[0]


def _starting_point(problem: Likelihood) -> tuple[Likelihood, Floats]:
    """Coordinates from which undamped steps are safe, and the problem with a dispersion to suit."""
    start, _ = best_coordinates(problem, _first_guess(problem), tolerance=_NEAR_ENOUGH)
    if not problem.family.learns_dispersion:
        return problem, start
    dispersion = problem.dispersion_score.maximise(problem.family.mean(problem.eta(start)))
    return replace(problem, family=replace(problem.family, dispersion=dispersion)), start


def _first_guess(problem: Likelihood) -> Floats:
    """One reweighted least squares step, or the constant fit where that step goes astray."""
    family = problem.family
    y = problem.response
    average = np.full(len(y), y.mean())
    with np.errstate(all="ignore"):
        eta = family.link_object((y + average) / 2)
        weights = problem.expected_curvature(eta)
        guess = _valid_coordinates(problem, eta + problem.gradients(eta) / weights, weights)
        if guess is None:
            eta = family.link_object(average)
            guess = _valid_coordinates(problem, eta, problem.expected_curvature(eta))
    if guess is None:
        raise ConformalError(
            f"The {family.link} link gives no valid {family.name} fit to start from. "
            "Use the family's default link."
        )
    return guess


def _valid_coordinates(problem: Likelihood, eta: Floats, weights: Floats) -> Floats | None:
    """The weighted fit to a linear predictor, unless it gives some row an impossible mean."""
    if not np.isfinite(eta * weights).all():
        return None
    coordinates = _coordinates_of(problem, eta, weights)
    return coordinates if np.isfinite(problem.loss(coordinates)) else None


def _statsmodels_solution(problem: Likelihood, start: Floats) -> Floats:
    """Let statsmodels fit. Its Newton steps are undamped, so keep `start` if they diverge."""
    from statsmodels.genmod.generalized_linear_model import GLM

    rows = problem.rows
    if rows.width == 0 or len(rows) * rows.width > _MOST_CELLS_COPIED:
        return start
    with quietly():
        model = GLM(
            problem.response,
            as_array(problem.z),
            family=problem.family.to_statsmodels(),
            offset=rows.offset,
            var_weights=rows.weights,
            hasconst=False,
        )
        try:
            found = model.fit(
                start, method="newton", maxiter=10, full_output=False, skip_hessian=True
            ).params
        except (np.linalg.LinAlgError, ValueError):
            return start
        return found if problem.loss(found) <= problem.loss(start) else start


# --------------------------------------------------------------------------------------------------
# What the textbook says of a fitted mean's errors: their scale, and prediction intervals.


@dataclass(frozen=True, eq=False)
class Residuals:
    """A fit with its `dispersion`: Pearson's statistic over the residual degrees of freedom."""

    fit: Fit
    dispersion: float
    # The rows that count as observations, which one without trials does not.
    count: int
    # Whether the residuals are nothing but rounding.
    is_perfect: bool = False

    @classmethod
    def of(cls, fit: Fit, rows: Rows, y: Floats) -> "Residuals":
        """Measure those of the rows that the fit saw."""
        family = fit.family
        if not family.has_variance:
            return cls(fit, np.nan, len(y))
        rows, y = family.as_glm(rows, y)
        mean = fit.mean(rows)
        count = len(y) if rows.weights is None else int(np.count_nonzero(rows.weights))
        pearson = float(rows.weighted((y - mean) ** 2 / family.variance(mean)).sum())
        size = np.abs(y).max() + (fit.magnitude if family.is_least_squares else 0.0)
        dispersion = pearson / (count - fit.freedom) if count > fit.freedom else np.nan
        if family.has_free_scale and fit.effect_variance(rows.take(slice(1))) is not None:
            # A mixed fit averages the statistic over its effects.
            dispersion = fit.scale
        return cls(
            fit=fit,
            dispersion=dispersion,
            count=count,
            is_perfect=not family.discrete and bool(np.abs(y - mean).max() <= 1e-14 * size),
        )

    @property
    def df(self) -> float:
        return self.count - self.fit.freedom

    def predictive_quantiles(self, rows: Rows, probabilities: list[float]) -> list[Floats]:
        """From the exact t law for least squares, and else from the family's law at the fit."""
        from scipy import stats

        family = self.fit.family
        mean = self.fit.mean(rows)
        if "trials" in rows.roles:
            law = stats.binom(rows.roles["trials"], np.clip(mean, 0, 1))
            return [np.maximum(law.ppf(each), 0) for each in probabilities]
        scale = 1.0 if family.discrete else self.dispersion
        noise = 1.0 if rows.weights is None else 1 / rows.weights
        basis = self.fit.basis
        if basis is None or not family.is_least_squares:
            return [family.quantile(each, mean, scale * noise) for each in probabilities]
        # A positive spread keeps an infinite quantile defined.
        spread = np.sqrt(scale * (noise + basis.leverages(basis.whiten(rows.matrix)))) + 1e-300
        return [mean + spread * each for each in stats.t.ppf(probabilities, self.df)]
