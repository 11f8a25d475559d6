"""The score behind `scale="auto"`: another score, with the shape of its errors learned."""

from dataclasses import dataclass

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.base import MAIN, Fit, Learner
from conformal_stats.core.learners.cross_fitted import CrossFit
from conformal_stats.core.maps import TwoSided
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.auto_shape import ShapeModel, fit_shape, sample_rows
from conformal_stats.core.scores.base import SCALES, Model, Score
from conformal_stats.core.scores.cqr import QuantileRegression
from conformal_stats.core.scores.residual_model import ResidualModel
from conformal_stats.errors import ConformalError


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
        assert isinstance(plain, ResidualModel)
        errors = (y - mean) / plain.unit(rows, mean)
        return ShapedResiduals(fit, plain, fit_shape(rows.x, mean, errors))


def sharpened(score: Score) -> Auto:
    if isinstance(score, QuantileRegression):
        raise ConformalError(
            'scale="auto" does not combine with score="cqr", which learns its own quantiles. '
            "Leave out one of them."
        )
    return Auto(score.request, score)


SCALES["auto"] = sharpened
