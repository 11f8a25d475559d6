"""Weights that let the rows whose fate is known stand for those that were censored.

References
----------
Robins and Finkelstein (2000), "Correcting for noncompliance and dependent censoring in an AIDS
clinical trial with inverse probability of censoring weighted log-rank tests", Biometrics 56.
Candès, Lei and Ren (2023), "Conformalized survival analysis", Journal of the Royal Statistical
Society B 85.
"""

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Mask, Picks
from conformal_stats.core.learners.survival.likelihoods import PartialLikelihood
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.linalg.newton import PenalisedPoint, newton
from conformal_stats.core.rows import Rows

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
