"""The centre of a fit's errors, and their spread on each side of it, as functions of the row.

Three ridge regressions on the same features give the centre, the log spread and the skew. Each
kind of feature has a prior variance of its own, which the data revise by empirical Bayes. So
features that explain nothing are shrunk away, and even errors keep an even spread.
"""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks
from conformal_stats.core.penalties import Recoding
from conformal_stats.core.scores.auto.features import Kind, ShapeFeatures, learn_features
from conformal_stats.matrices import weighted_gram

# More rows than this sharpen nothing, so a sample stands in for them.
MOST_ROWS = 20_000

# The prior standard deviation of a coefficient, for a kind with `_USUAL_COUNT` features.
_CENTRE_PRIOR = {
    Kind.CONSTANT: 10.0,
    Kind.MEAN: 0.3,
    Kind.COLUMN: 0.05,
    Kind.BUMP: 0.3,
    Kind.SQUARE: 0.055,
    Kind.PRODUCT: 0.05,
}
_SPREAD_PRIOR = {
    Kind.CONSTANT: 10.0,
    Kind.MEAN: 0.1,
    Kind.COLUMN: 0.12,
    Kind.BUMP: 0.1,
    Kind.SQUARE: 0.04,
}
_SKEW_PRIOR = {Kind.CONSTANT: 0.1, Kind.MEAN: 0.05, Kind.COLUMN: 0.06}
_USUAL_COUNT = 6
# With this many rows the prior variances are halved: among few rows, noise costs more.
_CAUTIOUS_ROWS = 400
# The degrees of freedom that a prior variance is worth, beside those that the data give it.
_PRIOR_WEIGHT = 0.6

_ROUNDS = 2
# Errors beyond this many spreads lose weight in the centre, as in Huber's estimate.
_HUBER = 2.0
# No error counts as more than this many spreads in the gamma regressions.
_LARGEST_RATIO = 5.0
_LARGEST_LOG_STEP = 1.5
_LARGEST_LEVERAGE = 0.9
# With more rows than this for each feature, leverages are too small to matter.
_ROWS_PER_FEATURE = 100
_LEAST_DISPERSION = 0.3
_LEAST_SIZE = 1e-3
# The spread's range leaves out this many rows at each end. A spread that is too small costs more,
# since the scores that it inflates widen every interval.
_NARROWEST_ROWS = 15
_WIDEST_ROWS = 3


@dataclass(frozen=True, eq=False)
class ErrorShape:
    """Where the errors of some rows lie: a centre, and the mean distance on each side of it."""

    centre: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False)
class ShapeModel:
    """A fitted map from rows to their `ErrorShape`.

    The rows of `coefficients` give the centre, the log spread and the skew, in multiples of
    `typical`. The log spread stays within a range that enough fitting rows support.
    """

    features: ShapeFeatures
    coefficients: Floats
    typical: float
    least_log_spread: float
    most_log_spread: float

    def at(self, x: Floats, mean: Floats) -> ErrorShape:
        values = np.empty((3, len(mean)))
        for block in blocks(len(mean), self.coefficients.shape[1]):
            values[:, block] = self.coefficients @ self.features.at(x[block], mean[block])
        centre, log_spread, skew = values
        log_spread = np.clip(log_spread, self.least_log_spread, self.most_log_spread)
        return ErrorShape(
            centre=self.typical * centre,
            lower=self.typical * np.exp(log_spread - skew),
            upper=self.typical * np.exp(log_spread + skew),
        )


class AdaptiveRidge:
    """A ridge regression on the leading kinds of feature, which learns each kind's variance."""

    def __init__(self, features: Floats, kinds: Ints, prior: dict[Kind, float]) -> None:
        self.kinds = kinds[kinds <= max(prior)]
        self.features = features[: len(self.kinds)]
        rows = features.shape[1]
        counts = np.maximum(np.bincount(self.kinds), 1)
        deviations = np.array([prior[Kind(kind)] for kind in range(len(counts))])
        caution = rows / (rows + _CAUTIOUS_ROWS)
        self.prior_variances = caution * deviations**2 * np.sqrt(_USUAL_COUNT / counts)
        self.variances = self.prior_variances
        self.coefficients = np.zeros(len(self.kinds))
        self.covariance = np.diag(self.variances[self.kinds])

    def fitted(self) -> Floats:
        return self.coefficients @ self.features

    def solve(self, information: Floats, target: Floats) -> None:
        """Solve normal equations under the prior, revise its variances, and solve again."""
        self._solve_once(information, target)
        freedom = 1 - self.covariance.diagonal() / self.variances[self.kinds]
        squares = np.bincount(self.kinds, self.coefficients**2)
        squares += _PRIOR_WEIGHT * self.prior_variances
        self.variances = squares / (np.bincount(self.kinds, freedom) + _PRIOR_WEIGHT)
        self._solve_once(information, target)

    def _solve_once(self, information: Floats, target: Floats) -> None:
        self.covariance = np.linalg.inv(information + np.diag(1 / self.variances[self.kinds]))
        self.coefficients = self.covariance @ target


def sample_rows(count: int) -> Ints | slice:
    """The positions of at most `MOST_ROWS` rows, which depend on their count alone."""
    if count <= MOST_ROWS:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(count, MOST_ROWS, replace=False))


def fit_shape(
    x: Floats, mean: Floats, errors: Floats, recoding: Recoding | None = None
) -> ShapeModel:
    """Learn the shape of `errors` from the design and the fitted mean of their rows."""
    typical = float(np.abs(errors).mean()) or 1.0
    errors = errors / typical
    features = learn_features(x, mean, np.minimum(np.abs(errors), _LARGEST_RATIO), recoding)
    values = features.at(x, mean)
    # Centred features leave the level to the constant, which is hardly shrunk.
    averages = values.mean(axis=1)
    averages[Kind.CONSTANT] = 0.0
    values -= averages[:, None]

    centre = AdaptiveRidge(values, features.kinds, _CENTRE_PRIOR)
    spread = AdaptiveRidge(values, features.kinds, _SPREAD_PRIOR)
    skew = AdaptiveRidge(values, features.kinds, _SKEW_PRIOR)
    gram = spread.features @ spread.features.T

    residuals = errors - np.median(errors)
    log_spread = _fit_log_size(spread, gram, np.abs(residuals))
    for _ in range(_ROUNDS):
        residuals = _fit_centre(centre, errors, residuals, np.exp(log_spread))
        log_spread = _fit_log_size(spread, gram, np.abs(residuals))
    sides = np.where(residuals < 0, -1.0, 1.0)
    _fit_log_size(skew, gram, np.abs(residuals) / np.exp(log_spread), sides)

    coefficients = np.zeros((3, len(values)))
    for row, regression in zip(coefficients, (centre, spread, skew), strict=True):
        row[: len(regression.kinds)] = regression.coefficients
    coefficients[:, Kind.CONSTANT] -= coefficients @ averages
    share_below = min(_NARROWEST_ROWS / len(errors), 0.25)
    share_above = min(_WIDEST_ROWS / len(errors), 0.1)
    least, most = np.quantile(log_spread, [share_below, 1 - share_above])
    return ShapeModel(
        features=features,
        coefficients=coefficients,
        typical=typical,
        least_log_spread=float(least),
        most_log_spread=float(most),
    )


def _fit_centre(centre: AdaptiveRidge, errors: Floats, residuals: Floats, spread: Floats) -> Floats:
    """Take one robust, weighted step for the centre, and return its deleted residuals."""
    ratios = np.maximum(np.abs(residuals) / spread, _LEAST_SIZE)
    weights = np.minimum(1.0, _HUBER / ratios)
    dispersion = np.mean(weights * ratios**2)
    precisions = weights / (dispersion * spread**2)
    features = centre.features
    centre.solve(weighted_gram(features.T, precisions), features @ (precisions * errors))
    residuals = errors - centre.fitted()
    if len(errors) > _ROWS_PER_FEATURE * len(features):
        return residuals
    # A row's own residual is too small, by its leverage.
    leverage = precisions * np.einsum("ij,ij->j", centre.covariance @ features, features)
    return residuals / (1 - np.minimum(leverage, _LARGEST_LEVERAGE))


def _fit_log_size(
    regression: AdaptiveRidge, gram: Floats, sizes: Floats, sides: Floats | float = 1.0
) -> Floats:
    """Take two scoring steps of a gamma regression, whose log mean is `sides` times the fit."""
    count = len(regression.kinds)
    gram = gram[:count, :count]
    sizes = np.maximum(sizes, _LEAST_SIZE)
    fitted = regression.fitted()
    for _ in range(2):
        gradient = np.minimum(sizes * np.exp(-sides * fitted), _LARGEST_RATIO) - 1
        dispersion = max(float(np.mean(gradient**2)), _LEAST_DISPERSION)
        before = regression.coefficients
        target = regression.features @ (sides * gradient) + gram @ before
        regression.solve(gram / dispersion, target / dispersion)
        step = regression.fitted() - fitted
        share = _LARGEST_LOG_STEP / max(np.abs(step).max(), _LARGEST_LOG_STEP)
        regression.coefficients = before + share * (regression.coefficients - before)
        fitted = fitted + share * step
    return fitted
