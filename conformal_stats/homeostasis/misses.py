"""The record of misses: where held-out rows were missed, and so what new rows can expect.

It needs no reference, and no law of the errors. Its features come from every column that the fitted
and the new rows share.

1. Misses are rare, and the scores hold far more. So a ridge model of their centre and spread makes
   a first guess at each row's chance of a miss below, and of a miss above.
2. For each side, a ridge logistic regression of the real misses corrects that guess.
3. A new row's coverage is 1 less its two chances. The limits come from the posterior of their
   mean, and from the noise of the new rows' own count.
"""

from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, Picks, row_products
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.pool import rank_among
from conformal_stats.core.distribution import Bounds
from conformal_stats.core.linalg.newton import PenalisedPoint, Slope, newton
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import chances_of, held_out_chances
from conformal_stats.homeostasis.reference import chances_of_sets, score_limits
from conformal_stats.prediction.audit import Audit, survey_weights
from conformal_stats.prediction.dependence import (
    Factor,
    Number,
    Variable,
    fit_shows_errors,
    fitted_variable,
)
from conformal_stats.prediction.evaluation import mean_with_error

# --------------------------------------------------------------------------------------------------
# The features of the regressions.

_DEGREES = np.arange(1, 5)
# Legendre's polynomials times √(2k + 1) have variance 1. Over k, they favour the smooth shapes.
_DEGREE_SCALES = np.sqrt(2 * _DEGREES + 1) / _DEGREES
# A number is followed for this many standard deviations.
_REACH = 4.0


class MissFeatures:
    """Some variables and the fitted value as columns, centred on their first `old_rows`.

    A number enters as it is, and through polynomials in its rank among all rows. A factor enters by
    its common levels, so one that only the new rows have keeps its prior variance.
    """

    def __init__(self, variables: list[Variable], fit: Variable | None, old_rows: int) -> None:
        variables = variables if fit is None else [*variables, fit]
        self._fit = fit if isinstance(fit, Number) else None
        self._factors = [each for each in variables if isinstance(each, Factor)]
        self._numbers = [each for each in variables if isinstance(each, Number)]
        self._straight = [_standardised(each.values, old_rows) for each in self._numbers]
        old = self._uncentred(slice(old_rows), old_rows)
        self._means = old.mean(axis=0)
        self.old = old - self._means
        self.is_straight = np.arange(old.shape[1]) >= old.shape[1] - len(self._numbers)

    def _uncentred(self, picks: Picks, rows: int) -> Floats:
        lines = [np.empty((0, rows))]
        lines += [factor.codes[picks] == factor.common[:, None] for factor in self._factors]
        if self._numbers:
            u = np.array([number.features[0, picks] for number in self._numbers])
            polynomials = np.polynomial.legendre.legvander(u, len(_DEGREES))
            lines += [polynomials[..., k] * _DEGREE_SCALES[k - 1] for k in _DEGREES]
            lines += [line[picks] for number in self._numbers for line in number.features[2:]]
            if self._fit is not None:
                # Under a link, a number's effect on the scores grows with the mean.
                lines += [values[picks] * self._fit.features[0, picks] for values in self._straight]
            lines += [values[picks] for values in self._straight]
        return np.vstack(lines).T

    def at(self, picks: Ints) -> Floats:
        return self._uncentred(picks, len(picks)) - self._means


def _standardised(values: Floats, old_rows: int) -> Floats:
    """Standard deviations from the old rows' mean. A missing or infinite value counts as 0."""
    is_known = np.isfinite(values)
    if not is_known[:old_rows].any():
        return np.zeros(len(values))
    deviations = np.where(is_known, values - values[:old_rows][is_known[:old_rows]].mean(), 0.0)
    deviations[np.abs(deviations) <= 1e-12 * np.abs(values)] = 0.0
    return np.clip(deviations / (deviations.std() + 1e-300), -_REACH, _REACH)


def _posterior_shares(log_evidence: Floats) -> Floats:
    shares = np.exp(log_evidence - log_evidence.max())
    return shares / shares.sum()


def _design_effect(values: Floats, clusters: Ints | None) -> float:
    """How many rows are worth one independent row, as a cluster's values are alike."""
    if clusters is None:
        return 1.0
    _, clustered = mean_with_error(values, clusters, np.ones(len(values)))
    return float(np.fmax(clustered**2 * len(values) / (values.var() + 1e-300), 1.0))


# --------------------------------------------------------------------------------------------------
# Step 1: a first guess at the chances of a miss, from the scores.

_PENALTIES = np.geomspace(1, 1e6, 25)[:, None]
# This share of the scores at each end is winsorised.
_EXTREME = 0.005
_STRAIGHT_SCALE = 30.0
_SCORING_STEPS = 4
# The spread stays within this many powers of e of its mean.
_LOG_SPREAD_REACH = 3.0


class RidgeFit(NamedTuple):
    """A linear fit, and its value at each fitted row when that row is `held_out`."""

    intercept: float
    slopes: Floats
    held_out: Floats
    log_evidence: float

    def at(self, x: Floats) -> Floats:
        return self.intercept + x @ self.slopes


class BayesianRidge:
    """Least squares on centred columns, averaged over the penalty by its marginal likelihood.

    `scales` widen the prior of some columns.
    """

    def __init__(self, x: Floats, independent_rows: float, scales: Floats) -> None:
        eigenvalues, directions = np.linalg.eigh(x.T @ x * np.outer(scales, scales))
        self._directions = scales[:, None] * directions
        self._components = x @ self._directions
        self._squares = self._components**2
        # These have a line for each penalty.
        self._shrinkages = 1 / (eigenvalues + _PENALTIES)
        self._log_volumes = np.log(_PENALTIES * self._shrinkages).sum(axis=1)
        self._independent_rows = independent_rows

    def fit(self, y: Floats) -> RidgeFit:
        deviations = y - y.mean()
        products = deviations @ self._components
        unexplained = deviations @ deviations - self._shrinkages @ products**2 + 1e-300
        log_evidence = (self._log_volumes - self._independent_rows * np.log(unexplained)) / 2
        shrinkage = _posterior_shares(log_evidence) @ self._shrinkages
        coordinates = shrinkage * products
        residuals = deviations - self._components @ coordinates
        leverages = 1 / len(y) + self._squares @ shrinkage
        held_out = y - residuals / np.maximum(1 - leverages, 1e-3)
        return RidgeFit(y.mean(), self._directions @ coordinates, held_out, log_evidence.max())


class ScoreTrend:
    """score = centre(x) + spread(x) · noise, where the noise has the law of the held-out rows'."""

    def __init__(self, features: MissFeatures, scores: Floats, clusters: Ints | None) -> None:
        x = features.old
        tamed = scores.clip(*np.quantile(scores, [_EXTREME, 1 - _EXTREME], method="nearest"))
        rows = len(scores) / _design_effect(tamed, clusters)
        ridge = BayesianRidge(x, rows, np.ones(x.shape[1]))
        # An omitted variable often acts in a straight line, which can be followed far beyond the
        # fitted rows. So a second prior favours that shape, and the evidence chooses.
        straight = BayesianRidge(x, rows, np.where(features.is_straight, _STRAIGHT_SCALE, 1.0))
        self._centre = max(ridge.fit(tamed), straight.fit(tamed), key=lambda fit: fit.log_evidence)
        sizes = np.abs(tamed - self._centre.held_out)
        self._unit = sizes.mean() + 1e-300
        # Fisher's scoring, for a gamma regression of the errors' sizes with the log link.
        log_spread = np.zeros(len(sizes))
        for _ in range(_SCORING_STEPS):
            self._log_spread = ridge.fit(log_spread + sizes / self._spread(log_spread) - 1)
            log_spread = self._log_spread.at(x)
        self._noise = np.sort(self.standardised(scores))

    def _spread(self, log_spread: Floats) -> Floats:
        return self._unit * np.exp(log_spread.clip(-_LOG_SPREAD_REACH, _LOG_SPREAD_REACH))

    def standardised(self, scores: Floats, x: Floats | None = None) -> Floats:
        """The noise that gives these scores: at new rows, or else at the held-out ones."""
        if x is None:
            return (scores - self._centre.held_out) / self._spread(self._log_spread.held_out)
        return (scores - self._centre.at(x)) / self._spread(self._log_spread.at(x))

    def chances(self, limits: Floats, x: Floats | None = None) -> Floats:
        """The chances of a score under the lower line of `limits`, and over the upper line."""
        lower, upper = self.standardised(limits, x)
        rows = len(self._noise)
        beyond = np.array([rank_among(self._noise, lower), rows - rank_among(self._noise, upper)])
        return np.where(np.isinf(limits), 0.0, (beyond + 0.5) / (rows + 1))


# --------------------------------------------------------------------------------------------------
# Step 2: a ridge logistic regression of the misses on one side, with the guess as its offset.

# The prior standard deviations: of the intercept, of a change in the guess's slope from 1, and of
# the features. The last are averaged over. Their least allows for what the fit has evened out among
# its own rows, and not among new ones.
_INTERCEPT_SD = 2.0
_GUESS_SD = 0.15
_FEATURE_SDS = np.array([0.07, 0.15, 0.35, 0.8])
# A penalty whose log evidence is this far under the best ends the search.
_HOPELESS = 4.0


class Misses:
    """Some rows, and the `guess` at their chance of a miss on one side, which is `tail` in all."""

    def __init__(self, features: Floats, guess: Floats, tail: float) -> None:
        from scipy.special import logit

        self.offset = logit(guess.clip(1e-9, 1 - 1e-9))
        excess = np.clip(self.offset - logit(tail), -10, 10)
        self.x = np.vstack([np.ones(len(guess)), excess, features.T]).T

    def chances(self, coefficients: Floats) -> Floats:
        from scipy.special import expit

        return expit(coefficients @ self.x.T + self.offset)


class RecordOfMisses(NamedTuple):
    """The likelihood of which `rows` were `missed`."""

    rows: Misses
    missed: Mask
    weights: Floats

    @property
    def size(self) -> int:
        return len(self.missed)

    def slope(self, parameters: Floats) -> Slope:
        errors = self.missed - self.rows.chances(parameters)
        log_likelihood = self.weights @ np.log(np.maximum(1 - np.abs(errors), 1e-300))
        return Slope(float(log_likelihood), (self.weights * errors) @ self.rows.x)

    def information(self, parameters: Floats) -> Floats:
        chances = self.rows.chances(parameters)
        roots = self.rows.x * np.sqrt(self.weights * chances * (1 - chances))[:, None]
        return roots.T @ roots


class Posterior:
    """Laplace's approximation of the coefficients, under each penalty."""

    def __init__(self, record: RecordOfMisses) -> None:
        mode = np.zeros(record.rows.x.shape[1])
        points = []
        log_evidence = []
        for sd in _FEATURE_SDS:
            sds = np.array([_INTERCEPT_SD, _GUESS_SD, *[sd] * (len(mode) - 2)])
            point, _ = newton(PenalisedPoint(record, sds**-2, mode), tolerance=5e-3)
            mode = point.parameters
            points.append(point)
            log_determinant = np.linalg.slogdet(point.information)[1]
            log_evidence.append(-point.loss - np.log(sds).sum() - log_determinant / 2)
            if log_evidence[-1] < max(log_evidence) - _HOPELESS:
                break
        self._shares = _posterior_shares(np.array(log_evidence))
        self._modes = np.array([point.parameters for point in points])
        self._informations = np.array([point.information for point in points])
        self.coefficients = self._shares @ self._modes

    def variance_of_mean(self, rows: Misses, weights: Floats) -> float:
        """That of the rows' mean chance: within each penalty by the delta method, and between."""
        weights = weights / weights.sum()
        chances = rows.chances(self._modes)
        gradients = (chances * (1 - chances) * weights) @ rows.x
        moves = np.linalg.solve(self._informations, gradients[..., None])[..., 0]
        means = chances @ weights
        between = (means - self._shares @ means) ** 2
        return float(self._shares @ (row_products(gradients, moves) + between))


# --------------------------------------------------------------------------------------------------
# The coverage that the record foresees.

# With fewer misses than this, the record is too thin.
FEWEST_MISSES = 10
# More rows, or more variables, would add little but time.
_MOST_ROWS = 20_000
_MOST_VARIABLES = 60
# The share of the new rows that may lack a variable which the fitted rows all have.
_NEW_GAPS = 0.02
# What the features cannot express moves the log odds of a miss by about this much, on real tables.
_UNSEEN_SD = 0.15


class Foreseen(NamedTuple):
    """Each new row's chance of coverage, and the 95% limits of the share that will be covered."""

    chances: Floats
    limits: tuple[float, float] = (np.nan, np.nan)


def foresee(audit: Audit, variables: list[Variable], new: Rows, bounds: Bounds) -> Foreseen:
    """Learn from the held-out rows of an audit. `variables` hold the fitted rows, then the new."""
    fitted = audit.fitted
    old = _sample(len(audit.covered))
    judged = audit.judged.take(old)
    picks = np.append(fitted.calibration.scored[old], len(fitted.y) + np.arange(len(new)))
    variables = [variable.take(picks) for variable in variables[:_MOST_VARIABLES]]
    variables = [variable for variable in variables if not _has_new_gaps(variable, len(old))]
    fit = None if fit_shows_errors(fitted) else fitted_variable(fitted, judged.rows, new)
    features = MissFeatures(variables, fit, len(old))
    guess = LabelGuess if fitted.family.has_labels else ScoreGuess
    guesses = guess(audit, old, features, new, bounds)
    tail = audit.alpha / len(guesses.missed)

    def new_misses(rows: Ints) -> list[Misses]:
        x = features.at(len(old) + rows)
        return [Misses(x, chances, tail) for chances in guesses.at(rows, x)]

    design_effect = _design_effect(audit.covered[old], judged.clusters)
    weights = _as_counts(judged.weights, len(old)) / design_effect
    posteriors = [
        Posterior(RecordOfMisses(Misses(features.old, chances, tail), missed, weights))
        for chances, missed in zip(guesses.held_out, guesses.missed, strict=True)
    ]

    chances = np.ones(len(new))
    for block in blocks(len(chances), features.old.shape[1]):
        sides = new_misses(np.arange(block.start, block.stop))
        for posterior, side in zip(posteriors, sides, strict=True):
            chances[block] -= side.chances(posterior.coefficients)
    chances = np.maximum(chances, 0.0)
    new_weights = _as_counts(survey_weights(new), len(chances)) / design_effect
    sample = _sample(len(chances))
    variance = sum(
        posterior.variance_of_mean(side, new_weights[sample])
        for posterior, side in zip(posteriors, new_misses(sample), strict=True)
    )
    coverage = float(np.average(chances, weights=new_weights))
    return Foreseen(chances, _limits(coverage, variance, new_weights.sum()))


class ScoreGuess:
    """Which `old` rows were `missed`, below and above, and the score model's chances of that."""

    def __init__(
        self, audit: Audit, old: Ints, features: MissFeatures, new: Rows, bounds: Bounds
    ) -> None:
        calibration = audit.fitted.calibration
        judged = audit.judged
        self.missed = np.array([judged.y < audit.bounds.lower, judged.y > audit.bounds.upper])[
            :, old
        ]
        clusters = None if judged.clusters is None else judged.clusters[old]
        self._model = ScoreTrend(features, calibration.scores[old], clusters)
        limits = score_limits(calibration.held, audit.bounds, calibration.support(None))
        self.held_out = self._model.chances(limits[:, old])
        located = calibration.model.locate(new)
        self._limits = score_limits(located, bounds, calibration.support(new))

    def at(self, rows: Ints, x: Floats) -> Floats:
        return self._model.chances(self._limits[:, rows], x)


class LabelGuess:
    """The same for sets of labels, which have one side. The guess is the fit's own probability."""

    def __init__(
        self, audit: Audit, old: Ints, features: MissFeatures, new: Rows, bounds: Bounds
    ) -> None:
        fitted = audit.fitted
        self.missed = ~audit.covered[None, old]
        covers = chances_of_sets(held_out_chances(fitted.calibration), audit.bounds)
        self.held_out = 1 - covers[None, old]
        self._new = 1 - chances_of_sets(chances_of(fitted.fit, new), bounds)

    def at(self, rows: Ints, x: Floats) -> Floats:
        return self._new[None, rows]


def _has_new_gaps(variable: Variable, old_rows: int) -> bool:
    """Whether the new rows lack it far more often. Such gaps would pass for typical values."""
    old, new = np.split(variable.is_missing, [old_rows])
    return bool(new.mean() > 2 * old.mean() + _NEW_GAPS)


def _sample(rows: int) -> Ints:
    if rows <= _MOST_ROWS:
        return np.arange(rows)
    # Evenly spaced rows could fall in step with a panel's order.
    return np.sort(np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False))


def _as_counts(weights: Floats | None, rows: int) -> Floats:
    """Survey weights, scaled so that they add up to the rows that they are worth (Kish 1965)."""
    return np.ones(rows) if weights is None else weights * weights.sum() / (weights @ weights)


def _limits(coverage: float, variance: float, rows: float) -> tuple[float, float]:
    """Those of the share covered among some `rows`, whose mean chance has this `variance`.

    They are Jeffreys' limits, for the number of rows that would have as much variance in all.
    """
    from scipy.special import betaincinv

    of_one_row = coverage * (1 - coverage) + 1e-12
    size = of_one_row / (variance + (_UNSEEN_SD * of_one_row) ** 2 + of_one_row / rows)
    ends = betaincinv(size * coverage + 0.5, size * (1 - coverage) + 0.5, [0.025, 0.975])
    # A share of these rows is a multiple of one over their number.
    lower, upper = np.minimum(np.rint(ends * rows) / rows, 1.0)
    return min(float(lower), coverage), max(float(upper), coverage)
