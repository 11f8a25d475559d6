"""Checks of a fit to censored times: its concordance, and whether Cox's hazards are proportional.

References
----------
Harrell, Califf, Pryor, Lee and Rosati (1982), "Evaluating the yield of medical tests", Journal of
the American Medical Association 247.
Grambsch and Therneau (1994), "Proportional hazards tests and diagnostics based on weighted
residuals", Biometrika 81.
"""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.survival import RiskSets, SurvivalFit
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.inference.estimates import Test

# --------------------------------------------------------------------------------------------------
# Concordance.


def concordance(fitted: FittedCall) -> float:
    """Of the pairs in which one row is known to have its event first, the share that is foreseen.

    A tie in the predictions counts half. The pairs are counted by sorting, and never listed.
    """
    from scipy.stats import rankdata

    is_event = fitted.fitting.rows.roles["events"] > 0
    # A row that is censored at the time of an event has outlived it.
    times = 2 * rankdata(fitted.fitting.y, "dense") + ~is_event
    # Rounding error must not part equal rows.
    lateness = _linear_predictor(fitted).round(10)
    if fitted.fit.family.has_baseline_hazard:
        lateness = -lateness
    pairs = np.sum(len(times) - np.sort(times).searchsorted(times[is_event], side="right"))
    of_events = _net_agreement(times[is_event], lateness[is_event])
    of_censored = _net_agreement(times[~is_event], lateness[~is_event])
    # Of an event and a censored row, only pairs with the event first count. The others enter these
    # two sums with opposite signs, and so cancel.
    by_time = _net_agreement(times, lateness) - of_events - of_censored
    by_status = _net_agreement(~is_event, lateness)
    net = of_events + (by_time + by_status) / 2
    return float(0.5 + net / (2 * pairs)) if pairs else np.nan


def _net_agreement(first: Floats, second: Floats) -> float:
    """The pairs that both values order alike, less those that they order oppositely."""
    from scipy.stats import kendalltau

    untied = _untied_pairs(first) * _untied_pairs(second)
    return kendalltau(first, second).statistic * np.sqrt(untied) if untied else 0.0


def _untied_pairs(values: Floats) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (len(values) - counts)) / 2


def _linear_predictor(fitted: FittedCall) -> Floats:
    fit = fitted.fit
    assert isinstance(fit, SurvivalFit)
    rows = fitted.fitting.rows
    return rows.plus_offset((rows.x - fit.centre) @ fit.slopes)


# --------------------------------------------------------------------------------------------------
# The test of proportional hazards.

_ALL_TERMS = "all terms"


def has_test_of_hazards(fitted: FittedCall) -> bool:
    """Whether it is Cox's model with some slopes, and no penalty."""
    fit = fitted.fit
    is_cox = isinstance(fit, SurvivalFit) and fit.family.has_baseline_hazard
    return is_cox and fitted.learner.is_likelihood and fit.freedom > 0


def proportional_hazards(fitted: FittedCall) -> pd.DataFrame:
    """Score tests that γ is 0, where a coefficient is β + γ g(t), as in R's `cox.zph`.

    g is the Kaplan–Meier curve. With u for the score of γ, and I₀, I₁ and I₂ for the information
    weighted by 1, g and g², the statistic is uᵀ (I₂ − I₁ I₀⁻¹ I₁)⁻¹ u.
    """
    order = np.argsort(fitted.fitting.y)
    times = fitted.fitting.y[order]
    x = fitted.fitting.rows.x[order]
    basis = find_basis(x)
    # The baseline hazard takes the place of the intercept.
    z = basis.whiten(x)[:, 1:].T
    eta = _linear_predictor(fitted)[order]
    risks = np.exp(np.maximum(eta - eta.max(), -300))
    sets = RiskSets(times, fitted.fitting.rows.roles["events"][order])
    totals = sets.sums(risks)
    means = sets.sums(z * risks) / totals
    g = _kaplan_meier_before(sets, times)
    g -= g.mean()

    def information(weights: Floats) -> Floats:
        expected = risks * sets.exposures(weights / totals)
        return (z * expected) @ z.T - (means * weights) @ means.T

    score = (z[:, sets.event_rows] - means) @ g
    shared = information(g)
    variance = information(g**2) - shared @ np.linalg.pinv(information(g**0)) @ shared

    # Each kept column but the intercept, as a combination of those of z.
    columns = basis.kept[1:]
    directions = np.linalg.inv(basis.transform[columns, 1:])
    chosen = {
        term.name: (term.columns.start <= columns) & (columns < term.columns.stop)
        for term in fitted.design.terms
    }
    chosen[_ALL_TERMS] = np.ones(len(columns), dtype=bool)
    tests = {}
    for name, is_own in chosen.items():
        if is_own.any():
            span = np.linalg.qr(directions[:, is_own])[0]
            own = span.T @ score
            statistic = own @ np.linalg.pinv(span.T @ variance @ span) @ own
            tests[name] = Test.of(statistic, int(is_own.sum()), np.inf)
    return Test.table(tests).drop(columns="df_residual")


def _kaplan_meier_before(sets: RiskSets, times: Floats) -> Floats:
    """For each event, the chance of surviving to just before it."""
    at_risk = len(times) - times.searchsorted(sets.times)
    after = np.cumprod(1 - np.bincount(sets.ties) / at_risk)
    return np.append(1.0, after)[sets.ties]
