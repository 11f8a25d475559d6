"""Penalised least squares, with the strengths of its penalties chosen by REML."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.penalised.design import FREE, MixedDesign
from conformal_stats.matrices import weighted_gram

# Each coordinate is penalised by at least this share of its information, which keeps the
# equations solvable under separation, and where penalised terms repeat each other.
_LEAST_PENALTY = 1e-12
# How far a log strength may move from its start, in all and in one step.
_LOG_RANGE = 30.0
_LONGEST_STEP = 4.0
# The search ends once each penalty is this near to its degrees of freedom or, where those are
# many, within about this share of them.
_TOLERANCE = 1e-3
_MANY_DEGREES = 10
_MOST_STEPS = 200
_ACCELERATED_STEPS = 25
_MOST_ACCELERATION = 10.0
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class PenalisedSolution:
    """A penalised least squares fit.

    `log_strengths` and `freedom`, the effective degrees of freedom, have an entry per penalty.
    `root.T @ root` is the covariance of the dense coordinates, over the error variance.
    """

    coordinates: Floats
    log_strengths: Floats
    freedom: Floats
    error_variance: float
    root: Floats


class _Posterior(NamedTuple):
    """The solution of normal equations, with the diagonal of their inverse."""

    coordinates: Floats
    variances: Floats
    explained: float
    root: Floats


class NormalEquations:
    """The weighted least squares problem of regressing `target` on a design."""

    def __init__(self, design: MixedDesign, weights: Floats, target: Floats) -> None:
        z = design.z
        weighted = weights * target
        self.owners = design.owners
        self.penalty_count = len(design.names)
        self.residual_rows = len(z) - design.free_rank
        self.gram = weighted_gram(z, weights)
        self.sums = weighted @ z
        self.total = float(weighted @ target)
        self.dummy_weights = np.empty(0)
        self.dummy_sums = np.empty(0)
        self.cross = np.empty((z.shape[1], 0))
        if design.dummies is not None:
            sums = design.dummies.sums
            self.dummy_weights = sums(weights)
            self.dummy_sums = sums(weighted)
            crossed = [sums(weights * column) for column in z.T]
            self.cross = np.reshape(crossed, (z.shape[1], design.dummies.count))
        self.information = np.concatenate([self.gram.diagonal(), self.dummy_weights])
        self.least_penalties = _LEAST_PENALTY * self.information + _TINY

    def by_penalty(self, values: Floats) -> Floats:
        """Sum a value per coordinate within each penalty."""
        return np.bincount(self.owners, values, self.penalty_count + 1)[FREE + 1 :]

    def middling_strengths(self) -> Floats:
        """Log strengths that shrink a typical coordinate of each penalty by half."""
        is_informed = self.information > _TINY
        logs = np.log(np.where(is_informed, self.information, 1.0))
        return self.by_penalty(logs) / np.maximum(self.by_penalty(is_informed), 1)

    def solve(self, log_strengths: Floats) -> PenalisedSolution:
        """Solve at given strengths."""
        width = len(self.gram)
        penalties = (
            np.concatenate([[0.0], np.exp(log_strengths)])[self.owners] + self.least_penalties
        )
        matrix = self.gram.copy()
        matrix.flat[:: width + 1] += penalties[:width]
        if len(self.dummy_weights):
            part = self._solve_with_dummies(matrix, penalties[width:])
        else:
            part = _solve_dense(matrix, self.sums)
        freedom = self.by_penalty(1 - penalties * part.variances)
        squares = self.total - part.explained - penalties @ part.coordinates**2
        squares = max(squares, _LEAST_PENALTY * self.total, _TINY)
        error_variance = squares / max(self.residual_rows - freedom.sum(), _TOLERANCE)
        return PenalisedSolution(
            part.coordinates, log_strengths, freedom, error_variance, part.root
        )

    def _solve_with_dummies(self, matrix: Floats, dummy_penalties: Floats) -> _Posterior:
        """The dummies are orthogonal to each other, so they are cheap to eliminate."""
        variances = 1 / (self.dummy_weights + dummy_penalties)
        slopes = self.cross * variances
        alone = self.dummy_sums * variances
        dense = _solve_dense(matrix - slopes @ self.cross.T, self.sums - self.cross @ alone)
        variances += np.sum((dense.root @ slopes) ** 2, axis=0)
        return _Posterior(
            coordinates=np.concatenate([dense.coordinates, alone - dense.coordinates @ slopes]),
            variances=np.concatenate([dense.variances, variances]),
            explained=dense.explained + float(alone @ self.dummy_sums),
            root=dense.root,
        )


def _solve_dense(matrix: Floats, sums: Floats) -> _Posterior:
    from scipy.linalg.lapack import dtrtri

    factor = np.linalg.cholesky(matrix)
    root = dtrtri(factor.T, overwrite_c=True)[0].T if len(factor) else factor
    standardised = root @ sums
    return _Posterior(
        coordinates=standardised @ root,
        variances=np.einsum("ij,ij->j", root, root),
        explained=float(standardised @ standardised),
        root=root,
    )


def maximise_reml(
    equations: NormalEquations, start: Floats | None, dispersion: float | None
) -> PenalisedSolution:
    """Choose the strengths by the Fellner–Schall update (Wood and Fasiolo 2017).

    REML is highest where each penalty, over the dispersion, equals its effective degrees of
    freedom. A `dispersion` of None is estimated.
    """
    middle = equations.middling_strengths()
    log_strengths = middle if start is None else start
    last_update = np.zeros(len(middle))
    last_step = np.zeros(len(middle))
    for count in range(_MOST_STEPS):
        solution = equations.solve(log_strengths)
        penalties = np.exp(log_strengths) * equations.by_penalty(solution.coordinates**2)
        penalties /= dispersion or solution.error_variance
        allowed = _TOLERANCE * np.maximum(solution.freedom - _MANY_DEGREES, 1)
        is_unsettled = np.abs(solution.freedom - penalties) > allowed
        if not is_unsettled.any():
            break
        update = np.log(np.maximum(solution.freedom, _TINY)) - np.log(penalties + _TINY)
        step = update * is_unsettled
        if 0 < count < _ACCELERATED_STEPS:
            step *= _secant_acceleration(update, last_update, last_step)
        room = middle - log_strengths
        step = step.clip(-_LONGEST_STEP, _LONGEST_STEP).clip(room - _LOG_RANGE, room + _LOG_RANGE)
        if np.abs(step).max() < 1e-6:
            break
        log_strengths = log_strengths + step
        last_update = update
        last_step = step
    return solution


def _secant_acceleration(update: Floats, last_update: Floats, last_step: Floats) -> Floats:
    """The multiple of each update that the secant method would take: the plain one can crawl."""
    has_moved = last_step != 0
    slopes = (last_update - update) / np.where(has_moved, last_step, 1.0)
    return np.where(has_moved, 1 / slopes.clip(1 / _MOST_ACCELERATION, 2.0), 1.0)
