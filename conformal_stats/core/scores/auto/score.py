"""The score behind `scale="auto"`: another score, with the shape of its errors learned.

References
----------
Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive inference for
regression", Journal of the American Statistical Association 113.
"""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.laws.base import Law
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.estimators.cross_fitted import CrossFit
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.maps import ScoreMap, TwoSided
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.auto.shape import MOST_ROWS, ShapeModel, fit_shape, sample_rows
from conformal_stats.core.scores.base import SCALES, Model, Score
from conformal_stats.core.scores.draws import draws_for
from conformal_stats.core.scores.quantile.model import QuantileModel
from conformal_stats.core.scores.quantile.score import Quantile
from conformal_stats.core.scores.residual.model import ResidualModel
from conformal_stats.errors import ConformalError

_LEAST_MEAN = 1e-30
# With more rows than this for each column, leverages are too small to matter.
_ROWS_PER_COLUMN = 100
_LARGEST_LEVERAGE = 0.9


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

    @property
    def needs_folds(self) -> str:
        return 'scale="auto"'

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
    is_telling = leverage < _LARGEST_LEVERAGE
    if not is_telling.any():
        return fit_shape(rows.x, mean, errors, recoding)
    studentised = errors[is_telling] / np.sqrt(1 - leverage[is_telling])
    return fit_shape(rows.x[is_telling], mean[is_telling], studentised, recoding)


def sharpened(score: Score) -> Auto:
    """The score for `scale="auto"`, unless that does not suit the call."""
    if score.request.family.has_labels:
        raise ConformalError(
            'scale="auto" is for numbers: the spread of a label follows from its probabilities. '
            "To sharpen those, add terms or use a `learner`."
        )
    if score.depends_on_level:
        raise ConformalError(
            'scale="auto" does not combine with score="cqr", which learns its own quantiles. '
            "Leave out one of them."
        )
    return Auto(score.request, score)


SCALES["auto"] = sharpened
