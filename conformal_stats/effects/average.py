"""Mean effects, by augmented inverse propensity weighting.

The mean of an arm's outcome in a population is its mean prediction there, plus the mean of the
arm's residuals r under normalised weights. For a linear model that is Σ cᵢyᵢ over the arm, where cᵢ
is row i's weight plus its share in correcting the imbalance that remains. A GLM is linearised.

The error is about a sum of one term for each unit, its influence, which has three parts:
cᵢrᵢ/√(1 − hᵢ), for the leverage h; the unit's share of the mean prediction; and what it does to a
logistic propensity. Limits are Student's, or for rare events come from each arm's score limits.

References
----------
Robins, Rotnitzky and Zhao (1994), "Estimation of regression coefficients when some regressors are
not always observed", Journal of the American Statistical Association 89.
Newcombe (1998), "Interval estimation for the difference between independent proportions",
Statistics in Medicine 17.
Donner and Zou (2012), "Closed-form confidence intervals for functions of the normal mean and
standard deviation", Statistical Methods in Medical Research 21.
"""

import re
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import progress
from conformal_stats.core.learners.glm import LinearFit
from conformal_stats.core.linalg.basis import NEAR_ONE
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.effects.arms import (
    CONTROL,
    DIVISIONS,
    EVERYONE,
    FOLDS,
    POPULATIONS,
    TREATED,
    Arms,
    ClassifiedPropensity,
    Linearised,
    LogisticPropensity,
    belongs,
    density_ratios,
    odds_against,
)
from conformal_stats.errors import ConformalError
from conformal_stats.shift.odds import truncated

# With fewer effective events than this, or non-events, the residuals understate the variance.
_FEW_EVENTS = 10
# Cross-fitting is repeated until its own noise is under this share of a standard error.
_STEADY = 0.15
_MOST_DIVISIONS = 40
# A response of several columns has no way back to them, so only its text shows such a curve.
_LOG_OR_ROOT = re.compile(r"\b(log\w*|sqrt)\(")

# --------------------------------------------------------------------------------------------------
# The mean of each potential outcome.


def _steady_means(arms: Arms, arm: int) -> Floats:
    """A flexible fit's means, cross-fitted again and again until the folds hardly matter."""
    rng = np.random.default_rng([arms.method.request.seed, arm])
    inside = arms.rows_of[arm]
    # The mean outcome in the other arm's population is the least steady.
    weights = arms.weights(arm, POPULATIONS[1 - arm]).values
    weights = weights / weights.sum()
    total = np.zeros(len(arms.y))
    estimates = []
    for count in progress(range(1, _MOST_DIVISIONS + 1), _MOST_DIVISIONS, "Cross-fitting"):
        means = _cross_fitted_means(arms, arm, rng.permutation(len(inside)) % FOLDS)
        total += means
        estimates.append(means[arms.rows_of[1 - arm]].mean() - weights @ means[inside])
        std_error = np.linalg.norm(weights * (arms.y - total / count)[inside])
        if count >= DIVISIONS and np.std(estimates, ddof=1) / count**0.5 <= _STEADY * std_error:
            break
    return total / count


def _cross_fitted_means(arms: Arms, arm: int, folds: Ints) -> Floats:
    """For each unit, the average over the fits that did not see it."""
    calibration = arms.calibrations[arm]
    rows = arms.units.cases.rows
    fits = calibration.learner.afresh().leave_out(
        calibration.fit, calibration.rows, calibration.y, folds
    )
    by_fold = np.array([fit.mean(rows) for fit in fits])
    means = by_fold.mean(axis=0)
    means[arms.rows_of[arm]] = by_fold[folds, arms.rows_of[arm]]
    return arms.family.expected(means, rows)


class Mean(NamedTuple):
    """An arm's mean outcome in a population, with each unit's `influence` on it."""

    value: float
    influence: Floats
    # What each of the arm's rows would add to the variance, if all had the arm's own.
    variances: Floats
    # For a discrete outcome: the effective number of rows, and the most that the mean can be.
    size: float
    ceiling: float

    @property
    def events(self) -> float:
        """The effective number of events, or of non-events if those are fewer."""
        return self.size * min(self.value, self.ceiling - self.value)

    def score_limits(self, z: float) -> tuple[float, float]:
        """The roots of (value − μ)² = z² μ (1 − μ/ceiling)/size: Wilson's, or the Poisson's."""
        k = z**2 / self.size
        centre = self.value + k / 2
        margin = np.sqrt(k * self.value * (1 - self.value / self.ceiling) + k**2 / 4)
        shrinkage = 1 + k / self.ceiling
        return max(centre - margin, 0.0) / shrinkage, (centre + margin) / shrinkage


class PotentialOutcome:
    """The outcome under one arm, as its fit predicts it for every unit of the study."""

    def __init__(self, arms: Arms, arm: int) -> None:
        self.arms = arms
        self.arm = arm
        self.inside = inside = arms.rows_of[arm]
        rows = arms.units.cases.rows
        family = arms.family
        fit = arms.calibrations[arm].fit
        self.outcome: Linearised | None = None
        leverages = np.zeros(len(inside))
        if isinstance(fit, LinearFit):
            self.means = arms.means(rows, arm)
            eta = fit.eta(rows)
            self.slopes = family.expected(family.slope(eta), rows)
            # A row's score is its residual times its gain.
            self.gains = family.slope(eta) / fit.family.variance(family.mean(eta))
            information = (arms.treated == arm) * self.gains * self.slopes
            self.outcome = Linearised(fit.basis.whiten(rows.matrix), information)
            leverages = self.outcome.leverages[inside]
        else:
            stored = arms.drawn.setdefault("means", {})
            if arm not in stored:
                stored[arm] = _steady_means(arms, arm)
            self.means = stored[arm]
        self.residuals = arms.y[inside] - self.means[inside]
        # A row that is fitted exactly, as alone in its level, shows nothing of its noise.
        self.is_exact = leverages > 1 - NEAR_ONE
        self.inflation = 1 / np.sqrt(np.where(self.is_exact, 1.0, 1 - leverages))
        errors = (self.residuals * self.inflation)[~self.is_exact]
        self.variance = float(np.mean(errors**2)) if len(errors) else np.nan
        # Each row's greatest possible outcome, and 1 where there is none.
        self.trials = family.expected(np.ones(len(rows)), rows)

    def among(self, population: str) -> Mean:
        arms = self.arms
        inside = self.inside
        shares = belongs(arms.treated, population).astype(float)
        shares /= shares.sum()
        ratios = density_ratios(arms.propensity.odds[inside], self.arm, population)
        if isinstance(arms.propensity, ClassifiedPropensity):
            ratios = truncated(ratios)
        weights = ratios / ratios.sum()
        predicted = shares @ self.means
        correction = weights @ self.residuals

        c = weights
        if self.outcome is not None:
            imbalance = shares.copy()
            imbalance[inside] -= weights
            c = weights + (self.gains * self.outcome.moves(imbalance * self.slopes))[inside]
        errors = np.where(self.is_exact, np.sqrt(self.variance), self.residuals * self.inflation)
        influence = shares * (self.means - predicted)
        influence[inside] += c * errors - weights * correction
        if isinstance(arms.propensity, LogisticPropensity) and population != POPULATIONS[self.arm]:
            influence += self._through(
                arms.propensity, (self.residuals - correction) / ratios.sum()
            )

        value = float(predicted + correction)
        variances = c**2 * self.variance
        if not arms.family.discrete:
            return Mean(value, influence, variances, size=np.nan, ceiling=np.inf)
        trials = shares @ self.trials
        ceiling = arms.family.highest * trials
        size = trials / (self._dispersion() * (c**2 @ self.trials[inside]))
        value = float(np.clip(value, 0.0, ceiling if arms.y[inside].any() else 0.0))
        return Mean(value, influence, variances, size, ceiling)

    def _through(self, propensity: LogisticPropensity, gains: Floats) -> Floats:
        """Each unit's influence by way of the propensity. `gains` is the gradient in the ratios.

        Where the outcome's model is wrong, this takes out much of the residuals' noise.
        """
        sign = -1 if self.arm == TREATED else 1
        gradient = np.zeros(len(propensity.odds))
        gradient[self.inside] = gains * sign * odds_against(propensity.odds[self.inside], self.arm)
        # A row's own part of the gradient is left out, or its residual would seem to cancel itself.
        # That is only for the slopes: normalised weights hardly depend on the intercept.
        linearised = propensity.linearised
        own = (linearised.own_moves - 1 / linearised.information.sum()) * gradient
        return propensity.scores * (linearised.moves(gradient) - own)

    def _dispersion(self) -> float:
        """The variance of a count over the Poisson's or the binomial's, if that is over 1."""
        family = self.arms.family
        if family.has_labels:
            return 1.0
        means = self.means[self.inside]
        ceilings = family.highest * np.maximum(self.trials[self.inside], 1)
        return max(self.variance / (np.mean(means * (1 - means / ceilings)) + 1e-300), 1.0)


# --------------------------------------------------------------------------------------------------
# Their difference or ratio, with its limits.


class Effect(NamedTuple):
    estimate: float
    std_error: float
    lower: float
    upper: float


def average_table(arms: Arms, alpha: Fraction, *, ratio: bool) -> PlottedTable:
    """The mean effects, with what they are in the corner and on the axis of their plot."""
    corner = arms.describe_contrast("/" if ratio else "-")
    quantity = f"{arms.response} ({corner})"
    if ratio and (unit := _unit_of_log(arms)):
        assert arms.design.back_transform is not None
        table = average_effects(arms, alpha)
        ends = np.sort(np.exp(table[["lower", "upper"]].to_numpy() / unit), axis=1)
        estimate = np.exp(table["estimate"] / unit)
        std_error = estimate * table["std_error"] / abs(unit)
        table = pd.DataFrame(
            np.column_stack([estimate, std_error, ends]), table.index, table.columns
        )
        corner += ", geometric means"
        quantity = f"{arms.design.back_transform.column} ({corner})"
    else:
        table = average_effects(arms, alpha, ratio=ratio)
    kind = "ratios" if ratio else "contrasts"
    return PlottedTable.of(kind, table.rename_axis(columns=corner), float(1 - alpha), quantity)


def _unit_of_log(arms: Arms) -> float | None:
    """The b of a response a + b log(y). None for one whose own means have a telling ratio."""
    if arms.design.response_is_column or arms.family.discrete:
        return None
    if arms.design.back_transform is not None:
        with np.errstate(invalid="ignore"):
            steps = np.diff(arms.design.back_transform.forward([1, 2, 4, 8]))
        if np.isfinite(steps).all() and steps.all():
            if np.allclose(steps / steps[0], [1, 1, 1], rtol=1e-9, atol=0):
                return float(steps[0] / np.log(2))
            if np.allclose(steps / steps[0], [1, 2, 4], rtol=1e-9, atol=0):
                return None
    elif not _LOG_OR_ROOT.search(arms.response):
        return None
    raise ConformalError(
        f"ratio=True would divide means of {arms.response}, which is no ratio of outcomes. Put "
        "the outcome in one column, and make the response that column, for a ratio of means, or "
        "its plain log, for one of geometric means."
    )


def average_effects(arms: Arms, alpha: Fraction, *, ratio: bool = False) -> pd.DataFrame:
    """The mean effect in each population."""
    with_treatment = PotentialOutcome(arms, TREATED)
    without = PotentialOutcome(arms, CONTROL)
    populations = [EVERYONE, POPULATIONS[TREATED], POPULATIONS[CONTROL]]
    lines = []
    for population in populations:
        treated = with_treatment.among(population)
        control = without.among(population)
        if arms.family.discrete and min(treated.events, control.events) < _FEW_EVENTS:
            compare = _ratio_of_rare if ratio else _difference_of_rare
        else:
            compare = _ratio if ratio else _difference
        lines.append(compare(treated, control, float(alpha)))
    return pd.DataFrame(lines, populations)


def _student(variances: Floats, alpha: float) -> float:
    """The quantile of t on (Σ v)²/Σ v² degrees of freedom, as by Satterthwaite."""
    from scipy.special import stdtrit

    shares = (variances + 1e-300) / (variances + 1e-300).sum()
    return float(stdtrit(1 / (shares @ shares), 1 - alpha / 2))


def _difference(treated: Mean, control: Mean, alpha: float) -> Effect:
    estimate = treated.value - control.value
    std_error = float(np.linalg.norm(treated.influence - control.influence))
    margin = std_error * _student(np.append(treated.variances, control.variances), alpha)
    return Effect(estimate, std_error, estimate - margin, estimate + margin)


def _ratio(treated: Mean, control: Mean, alpha: float) -> Effect:
    """The difference of the logs, carried back."""
    if min(treated.value, control.value) <= 0:
        raise ConformalError(
            f"ratio=True needs positive means, and the arms have {treated.value:.4g} and "
            f"{control.value:.4g}. Leave it out, for differences."
        )

    def logged(mean: Mean) -> Mean:
        return mean._replace(
            value=np.log(mean.value),
            influence=mean.influence / mean.value,
            variances=mean.variances / mean.value**2,
        )

    of_logs = _difference(logged(treated), logged(control), alpha)
    with np.errstate(over="ignore"):
        estimate, lower, upper = np.exp([of_logs.estimate, of_logs.lower, of_logs.upper])
    return Effect(estimate, estimate * of_logs.std_error, lower, upper)


def _difference_of_rare(treated: Mean, control: Mean, alpha: float) -> Effect:
    """Newcombe's limits, and the standard error that their width implies."""
    from scipy.special import ndtri

    z = ndtri(1 - alpha / 2)
    least_treated, most_treated = treated.score_limits(z)
    least_control, most_control = control.score_limits(z)
    estimate = treated.value - control.value
    below = np.hypot(treated.value - least_treated, most_control - control.value)
    above = np.hypot(most_treated - treated.value, control.value - least_control)
    return Effect(estimate, (below + above) / (2 * z), estimate - below, estimate + above)


def _ratio_of_rare(treated: Mean, control: Mean, alpha: float) -> Effect:
    """MOVER's limits, and the standard error that their width implies on the log scale."""
    from scipy.special import ndtri

    z = ndtri(1 - alpha / 2)

    def least_ratio(top: Mean, bottom: Mean) -> float:
        """The R at which Newcombe's lower limit of top − R · bottom is 0."""
        if top.value == 0:
            return 0.0
        least = top.score_limits(z)[0]
        most = bottom.score_limits(z)[1]
        of_top = least * (2 * top.value - least)
        of_bottom = most * (2 * bottom.value - most)
        product = top.value * bottom.value
        return of_top / (product + np.sqrt(product**2 - of_top * of_bottom))

    # An arm without events gives a ratio of 0 or ∞, which has no standard error.
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = np.divide(treated.value, control.value)
        lower = least_ratio(treated, control)
        upper = np.divide(1, least_ratio(control, treated))
        std_error = estimate * np.log(upper / lower) / (2 * z)
    return Effect(estimate, std_error if 0 < estimate < np.inf else np.nan, lower, upper)
