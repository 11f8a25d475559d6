"""Weights that let the rows whose fate is known stand for those that were censored.

References
----------
Robins and Rotnitzky (1992), "Recovery of information and adjustment for dependent censoring using
surrogate markers", in AIDS Epidemiology: Methodological Issues.
Candès, Lei and Ren (2023), "Conformalized survival analysis", Journal of the Royal Statistical
Society B 85.
"""

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.survival.likelihoods import PartialLikelihood
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.linalg.newton import PenalisedPoint, newton
from conformal_stats.core.rows import Rows

# Follow-up ends at this quantile of the observed times. Later, too few are left to weigh.
_FOLLOWED_SHARE = 0.9
# The prior precision of each whitened coefficient of the censoring, which few rows may inform.
_PRECISION = 4.0


def follow_up(events: Floats, y: Floats) -> float:
    """The time τ up to which the rows speak. It is infinite if none is censored."""
    if events.all():
        return np.inf
    return float(np.quantile(y, _FOLLOWED_SHARE))


def censoring_weights(rows: Rows, y: Floats, tau: float, masses: Floats) -> Floats:
    """Pass the `masses` of the rows censored before τ to the others. Their total is kept.

    An event before τ is weighted by one over its chance of being uncensored so long. The rows
    that reach τ share the rest.
    """
    reached = y >= tau
    lost = (rows.roles["events"] == 0) & ~reached
    if not lost.any() or lost.all():
        return masses
    weights = np.where(lost, 0.0, masses / _chances_uncensored(rows, np.minimum(y, tau), lost))
    rest = masses.sum() - weights[~reached].sum()
    if reached.any() and rest >= masses[reached].sum():
        weights[reached] *= rest / weights[reached].sum()
        return weights
    # The events would take more than was lost, so all gains shrink alike.
    gains = np.where(lost, 0.0, weights - masses + 1e-12)
    return np.where(lost, 0.0, masses + gains * masses[lost].sum() / gains.sum())


def _chances_uncensored(rows: Rows, times: Floats, lost: Floats) -> Floats:
    """Just before each row's time, by a Cox model on the fit's own design."""
    x = np.column_stack([np.ones(len(times)), rows.x, rows.plus_offset(np.zeros(len(times)))])
    z = find_basis(x).whiten(x)[:, 1:]
    # An event comes before any censoring at the same time.
    times = np.where(lost, times, np.nextafter(times, -np.inf))
    problem = PartialLikelihood(z, times, lost.astype(float), np.zeros(len(times)))
    point, _ = newton(PenalisedPoint(problem, _PRECISION, problem.start()), 1e-6)
    steps, hazards = problem.baseline(point.parameters)
    baseline = np.append(0.0, hazards)[steps.searchsorted(times, "right")]
    # No row stands for more than all of them.
    return np.maximum(np.exp(-baseline * np.exp(z @ point.parameters)), 1 / len(times))
