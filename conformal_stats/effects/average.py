"""Mean effects, by augmented inverse propensity weighting with cross-fitted models.

An estimate's error is about the sum of one term for each unit, its influence. Where one of the two
models is wrong, the noise in the other no longer cancels, so a GLM's is counted in that term.

References
----------
Robins, Rotnitzky and Zhao (1994), "Estimation of regression coefficients when some regressors are
not always observed", Journal of the American Statistical Association 89.
"""

from fractions import Fraction
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.glm import LinearFit
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.effects.arms import (
    CONTROL,
    EVERYONE,
    HALVES,
    POPULATIONS,
    TREATED,
    Arms,
    belongs,
    density_ratios,
    ratio_slopes,
)
from conformal_stats.matrices import weighted_gram
from conformal_stats.shift.odds import PENALTY, BoundedFeatures

# A combination of coefficients with less than this share of the most information is not estimated.
_NO_INFORMATION = 1e-8


class Estimate(NamedTuple):
    """An estimate, and each unit's influence on it."""

    value: float
    influence: Floats


class FitInfluence:
    """How the noise in a GLM's fit reaches an estimate that is computed from it.

    `z` is its design, well scaled. Each row has a `score`, the derivative of its log likelihood in
    its linear predictor, and an `information` on that predictor.
    """

    def __init__(self, z: Floats, score: Floats, information: Floats, ridge: float = 0.0) -> None:
        self.z = z
        self.score = score
        matrix = weighted_gram(self.z, information) + ridge * np.eye(self.z.shape[1])
        self.inverse = np.linalg.pinv(matrix, _NO_INFORMATION, hermitian=True)

    def influence(self, gradient: Floats) -> Floats:
        """Each row's influence on an estimate that has this gradient in the linear predictors."""
        return self.score * (self.z @ (self.inverse @ (gradient @ self.z)))


class MeanOutcome:
    """The mean of the potential outcome under one arm, in any population."""

    def __init__(self, arms: Arms, arm: int, propensity: FitInfluence | None) -> None:
        self.arm = arm
        self.treated = arms.treated
        self.odds = arms.odds
        self.propensity = propensity
        self.in_arm = arms.treated == arm
        self.means = arms.means(arms.cases, arm)
        self.residuals = np.where(self.in_arm, arms.y - self.means, 0.0)
        self.outcome_fit: FitInfluence | None = None
        if isinstance(arms.fit(0, arm), LinearFit):
            self._describe_fit(arms)

    def _describe_fit(self, arms: Arms) -> None:
        """Find the derivative of each mean in its linear predictor, and the fit's own noise."""
        rows = arms.cases.rows
        fits = [cast(LinearFit, arms.fit(half, self.arm)) for half in HALVES]
        family = fits[0].family
        eta = np.choose(arms.halves, [fit.eta(rows) for fit in fits])
        slopes = family.slope(eta)
        self.slopes = family.expected(slopes, rows)
        gain = self.in_arm * slopes / family.variance(family.mean(eta))
        z = find_basis(rows.x).whiten(rows.x)
        self.outcome_fit = FitInfluence(z, gain * self.residuals, gain * self.slopes)

    def among(self, population: str) -> Estimate:
        """The mean prediction, corrected by the weighted mean of the arm's residuals."""
        shares = belongs(self.treated, population).astype(float)
        shares /= shares.sum()
        ratios = np.where(self.in_arm, density_ratios(self.odds, self.arm, population), 0.0)
        weights = ratios / ratios.sum()
        predicted = shares @ self.means
        correction = weights @ self.residuals
        deviations = np.where(self.in_arm, self.residuals - correction, 0.0)

        influence = shares * (self.means - predicted) + weights * deviations
        if self.outcome_fit is not None:
            influence += self.outcome_fit.influence((shares - weights) * self.slopes)
        if self.propensity is not None:
            slopes = ratio_slopes(self.odds, self.arm, population)
            influence += self.propensity.influence(slopes * deviations / ratios.sum())
        return Estimate(float(predicted + correction), influence)


def _propensity_influence(arms: Arms) -> FitInfluence | None:
    if not arms.propensity.is_logistic:
        return None
    features = arms.propensity.features
    z = BoundedFeatures.of(features.values).at(features.values)
    chances = arms.odds / (1 + arms.odds)
    # Each half's fit has the whole penalty.
    return FitInfluence(z, arms.treated - chances, chances * (1 - chances), ridge=2 * PENALTY)


def average_effects(arms: Arms, alpha: Fraction) -> pd.DataFrame:
    """The mean effect in each population, with its standard error and normal limits."""
    from scipy.special import ndtri

    propensity = _propensity_influence(arms)
    with_treatment = MeanOutcome(arms, TREATED, propensity)
    without = MeanOutcome(arms, CONTROL, propensity)
    lines = {}
    for population in (EVERYONE, POPULATIONS[TREATED], POPULATIONS[CONTROL]):
        treated = with_treatment.among(population)
        control = without.among(population)
        lines[population] = {
            "estimate": treated.value - control.value,
            "std_error": np.linalg.norm(treated.influence - control.influence),
        }
    table = pd.DataFrame.from_dict(lines, "index")
    margin = -ndtri(float(alpha) / 2) * table["std_error"]
    return table.assign(lower=table["estimate"] - margin, upper=table["estimate"] + margin)
