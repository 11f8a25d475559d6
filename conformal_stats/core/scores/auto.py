"""The score behind `scale="auto"`: another score, with the shape of its errors learned."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks
from conformal_stats.core.laws.base import Law
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.estimators import CrossFit
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.maps import ScoreMap, TwoSided
from conformal_stats.core.request import Recoding
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import SCALES, Model, Score, draws_for
from conformal_stats.core.scores.quantile import Quantile
from conformal_stats.core.scores.residual import ResidualModel
from conformal_stats.core.scores.working_model import QuantileModel
from conformal_stats.matrices import weighted_gram

# --------------------------------------------------------------------------------------------------
# The functions of a row from which `scale="auto"` learns: its fitted mean and its columns.

# Of a wider design, only the columns that say most about the errors are used.
MOST_COLUMNS = 40
# Standardised values are cut here, so that no far-out row sets a slope or rides one.
_COLUMN_LIMIT = 2.5
_MEAN_LIMIT = 4.0
# The normal scores at which the fitted means' distribution is tabulated.
_NORMAL_SCORES = np.linspace(-2.5, 2.5, 21)
_BUMP_PLACES = np.linspace(-2.0, 2.0, 6)
_BUMP_WIDTH = 0.9
# What varies by less than this share of its size varies by rounding alone.
_CONSTANT_WITHIN = 1e-12


class Kind(IntEnum):
    """The kinds of feature, in the order in which they are stacked."""

    CONSTANT = 0
    MEAN = 1  # The standardised mean, and its square.
    COLUMN = 2
    BUMP = 3  # Bell curves along the normal score of the mean's rank.
    SQUARE = 4  # Of each column that takes more than two values.
    PRODUCT = 5  # Of each column with the mean.


@dataclass(frozen=True, eq=False)
class Standardiser:
    """The map of each row of a matrix to mean 0 and variance 1. A constant row maps to 0."""

    centre: Floats
    factor: Floats

    @classmethod
    def of(cls, values: Floats) -> "Standardiser":
        centre = values.mean(axis=-1, keepdims=True)
        deviation = values.std(axis=-1, keepdims=True)
        varies = deviation > _CONSTANT_WITHIN * np.abs(centre)
        return cls(centre, 1 / np.where(varies, deviation, np.inf))

    def apply(self, values: Floats, limit: float, out: Floats | None = None) -> Floats:
        standard = np.subtract(values, self.centre, out=out)
        standard *= self.factor
        return standard.clip(-limit, limit, out=standard)


@dataclass(frozen=True, eq=False)
class ShapeFeatures:
    """A map from rows to bounded features.

    `columns` are positions in the design, after any `recoding`, and `curved` positions among
    those. `knots` holds standardised means, and `normal_scores` the normal scores of their ranks.
    """

    recoding: Recoding | None
    columns: Ints
    curved: Ints
    column_scale: Standardiser
    mean_scale: Standardiser
    knots: Floats
    normal_scores: Floats

    @cached_property
    def kinds(self) -> Ints:
        """The `Kind` of each feature."""
        counts = {
            Kind.CONSTANT: 1,
            Kind.MEAN: 2,
            Kind.COLUMN: len(self.columns),
            Kind.BUMP: len(_BUMP_PLACES),
            Kind.SQUARE: len(self.curved),
            Kind.PRODUCT: len(self.columns),
        }
        return np.repeat(list(counts), list(counts.values()))

    def at(self, x: Floats, mean: Floats) -> Floats:
        """A matrix of features by rows."""
        values = np.empty((len(self.kinds), len(mean)))
        ends = np.searchsorted(self.kinds, list(Kind)[1:])
        constant, means, columns, bumps, squares, products = np.split(values, ends)
        standard_mean = self.mean_scale.apply(mean, _MEAN_LIMIT)
        constant[:] = 1.0
        means[0] = standard_mean
        means[1] = standard_mean**2 * 0.5**0.5
        self.column_scale.apply(_recoded(x, self.recoding).T[self.columns], _COLUMN_LIMIT, columns)
        if self.recoding is not None:
            columns *= np.sqrt(self.recoding.shares[self.columns, None])
        np.square(columns[self.curved], out=squares)
        np.multiply(columns, standard_mean, out=products)

        normal_score = np.interp(standard_mean, self.knots, self.normal_scores)
        np.subtract(normal_score / _BUMP_WIDTH, _BUMP_PLACES[:, None] / _BUMP_WIDTH, out=bumps)
        bumps *= -bumps
        np.exp(bumps, out=bumps)
        return values


def _recoded(x: Floats, recoding: Recoding | None) -> Floats:
    return x if recoding is None else x @ recoding.matrix


def learn_features(
    x: Floats, mean: Floats, sizes: Floats, recoding: Recoding | None
) -> ShapeFeatures:
    """Scale the features to some rows, whose errors have the absolute values `sizes`."""
    from scipy.special import ndtr

    x = _recoded(x, recoding)
    columns = _telling_columns(x, sizes)
    values = x.T[columns]
    rounding = 1e-9 * np.ptp(values, axis=1, keepdims=True)
    above_least = values > values.min(axis=1, keepdims=True) + rounding
    below_most = values < values.max(axis=1, keepdims=True) - rounding

    mean_scale = Standardiser.of(mean)
    ordered = np.sort(mean_scale.apply(mean, _MEAN_LIMIT))
    probabilities = (np.arange(len(mean)) + 0.5) / len(mean)
    quantiles = np.interp(ndtr(_NORMAL_SCORES), probabilities, ordered)
    # Means that are tied but for rounding must share a rank.
    knots, ties = np.unique(quantiles.round(6), return_inverse=True)
    return ShapeFeatures(
        recoding=recoding,
        columns=columns,
        curved=np.flatnonzero((above_least & below_most).any(axis=1)),
        column_scale=Standardiser.of(values),
        mean_scale=mean_scale,
        knots=knots,
        normal_scores=np.bincount(ties, _NORMAL_SCORES) / np.bincount(ties),
    )


def _telling_columns(x: Floats, sizes: Floats) -> Ints:
    """The columns that vary or, if they are many, those most correlated with `sizes`."""
    varying = np.flatnonzero((x != x[0]).any(axis=0))
    if len(varying) <= MOST_COLUMNS:
        return varying
    covariance = (sizes - sizes.mean()) @ x
    correlation = np.abs(covariance * Standardiser.of(x.T).factor[:, 0])[varying]
    return np.sort(varying[np.argsort(-correlation, kind="stable")[:MOST_COLUMNS]])


# --------------------------------------------------------------------------------------------------
# The centre of a fit's errors, and their spread on each side of it, as functions of the row.
#
# Three ridge regressions on the same features give the centre, the log spread and the skew. Each
# kind of feature has a prior variance of its own, which the data revise by empirical Bayes. So
# features that explain nothing are shrunk away, and even errors keep an even spread.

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


# --------------------------------------------------------------------------------------------------
# The score behind `scale="auto"`: another score, with the shape of its errors learned.
#
# References
# ----------
# Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive inference for
# regression", Journal of the American Statistical Association 113.

_LEAST_MEAN = 1e-30
# With more rows than this for each column, leverages are too small to matter.
_ROWS_PER_COLUMN = 100
_LARGEST_TELLING_LEVERAGE = 0.9


@dataclass(frozen=True, eq=False)
class ShapedResiduals(Model):
    """Scores a response by its distance from a learned centre, over the spread on its side."""

    plain: ResidualModel
    shape: ShapeModel

    def locate(self, rows: Rows) -> TwoSided:
        located = self.plain.locate(rows)
        shape = self.shape.at(rows.x, located.fit)
        return TwoSided(
            fit=located.fit,
            centre=located.response(shape.centre),
            lower_unit=located.unit * shape.lower,
            upper_unit=located.unit * shape.upper,
        )


@dataclass(frozen=True, eq=False)
class Reshaped(ScoreMap):
    """The place of a response in a working `law`, as a normal score that is scored again."""

    law: ScoreMap
    shape: TwoSided

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.law.is_discrete

    def response(self, scores: Floats | float) -> Floats:
        return self.law.response(self.shape.response(scores))

    def threshold(self, y: Floats | float) -> Floats:
        return self.shape.threshold(self.law.threshold(y))

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return self.shape.threshold(self.law.score(y, draws))


@dataclass(frozen=True, eq=False)
class ShapedQuantiles(Model):
    """Scores a response's normal score in the working law as `ShapedResiduals` scores an error.

    If the law is right, normal scores have one shape everywhere, and there is nothing to learn.
    """

    plain: QuantileModel
    shape: ShapeModel

    def locate(self, rows: Rows) -> Reshaped:
        law = self.plain.locate(rows)
        shape = self.shape.at(rows.x, _log_mean(law))
        of_normal_scores = TwoSided(
            fit=shape.centre, centre=shape.centre, lower_unit=shape.lower, upper_unit=shape.upper
        )
        return Reshaped(fit=law.fit, law=law, shape=of_normal_scores)


def _log_mean(law: Law) -> Floats:
    return np.log(np.maximum(law.mean, _LEAST_MEAN))


@dataclass(frozen=True, eq=False)
class Auto(Score):
    """The score `plain`, sharpened by what the fitting rows say of its errors."""

    plain: Score

    default_method = "cv+"

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.plain.name

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.plain.arguments

    @property
    def uses_variance(self) -> bool:  # type: ignore[override]
        return self.plain.uses_variance

    @property
    def uses_working_law(self) -> bool:  # type: ignore[override]
        return self.plain.uses_working_law

    def draws(self, rows: Rows, y: Floats) -> Floats | None:
        return self.plain.draws(rows, y)

    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> Model:
        plain = self.plain.learn(learner, fit, sample, key)
        picks = sample_rows(len(sample.y))
        rows = sample.rows.take(picks)
        mean = fit.held_out_means[picks] if isinstance(fit, CrossFit) else fit.mean(rows)
        y = sample.y[picks]
        if isinstance(plain, ResidualModel):
            errors = (y - mean) / plain.unit(rows, mean)
            return ShapedResiduals(fit, plain, _learn_shape(learner, rows, mean, errors))

        assert isinstance(plain, QuantileModel)
        if isinstance(fit, CrossFit):
            assert isinstance(self.plain, Quantile)
            plain = self.plain.learn_around(fit, mean, rows, y)
        law = plain.dispersed(plain.law_at(mean, rows), rows)
        # The draws that score the calibration rows must not also shape their model.
        errors = law.score(y, draws_for(rows, y, self.request.seed + 1))
        return ShapedQuantiles(fit, plain, _learn_shape(learner, rows, _log_mean(law), errors))


def _learn_shape(learner: Learner, rows: Rows, mean: Floats, errors: Floats) -> ShapeModel:
    """An unpenalised fit to few rows makes their errors too small, so those are studentised."""
    recoding = learner.request.recoding
    is_small = len(rows) < min(_ROWS_PER_COLUMN * rows.width, MOST_ROWS)
    if not (learner.has_moves and is_small):
        return fit_shape(rows.x, mean, errors, recoding)
    basis = find_basis(rows.x, rows.weights)
    leverage = basis.leverages(basis.whiten(rows.x), rows.weights)
    # A row that the fit passes through says nothing of a new row's error.
    is_telling = leverage < _LARGEST_TELLING_LEVERAGE
    if not is_telling.any():
        return fit_shape(rows.x, mean, errors, recoding)
    studentised = errors[is_telling] / np.sqrt(1 - leverage[is_telling])
    return fit_shape(rows.x[is_telling], mean[is_telling], studentised, recoding)


def sharpened(score: Score) -> Auto:
    """The score for `scale="auto"`."""
    return Auto(score.request, score)


SCALES["auto"] = sharpened
