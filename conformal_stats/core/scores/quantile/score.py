"""The quantile score: a response's place in a working law, as a normal score.

References
----------
Chernozhukov, Wüthrich and Zhu (2021), "Distributional conformal prediction", Proceedings of the
National Academy of Sciences 118.
Dunn and Smyth (1996), "Randomized quantile residuals", Journal of Computational and Graphical
Statistics 5.
"""

from dataclasses import dataclass, replace

from conformal_stats.arrays import Floats
from conformal_stats.core.laws.base import Moments
from conformal_stats.core.laws.floor import floor_of_means
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.leave_out.moves import LeaveOneOut
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import SCORES, MovedScores, Score
from conformal_stats.core.scores.labels import label_score, scores_labels
from conformal_stats.core.scores.quantile.atoms import MovedQuantiles
from conformal_stats.core.scores.quantile.dispersion import common_dispersion, fit_trend
from conformal_stats.core.scores.quantile.model import QuantileModel
from conformal_stats.core.scores.quantile.moves import LeftOutLaws
from conformal_stats.core.scores.quantile.two_parts import learn_two_parts
from conformal_stats.core.scores.residual.model import spread_rows
from conformal_stats.core.scores.residual.score import Pearson, Residual
from conformal_stats.core.scores.survival import TimeScore


@dataclass(frozen=True, eq=False)
class Quantile(Score):
    """The score of a family that has a `working_law`."""

    name = "quantile"
    uses_working_law = True
    needs_draws = True

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("scale",) if self.request.family.has_dispersion else ()

    @property
    def follows_moves(self) -> bool:
        return self.needs_folds is None

    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> QuantileModel:
        rows = sample.rows
        if not fit.family.has_dispersion:
            return QuantileModel(fit, float(floor_of_means(rows.width, len(rows))))
        return self.learn_around(fit, fit.mean(rows), rows, sample.y)

    def learn_around(self, fit: Fit, mean: Floats, rows: Rows, y: Floats) -> QuantileModel:
        """Learn the working law from some means of the fitting rows."""
        family = fit.family
        model = QuantileModel(fit, float(floor_of_means(rows.width, len(rows))))
        moments = model.law_at(mean, rows).moments(y)
        dispersion = family.dispersion if family.fits_dispersion else common_dispersion(moments)
        return self._with_trend(replace(model, dispersion=dispersion), moments, rows)

    def _with_trend(self, model: QuantileModel, moments: Moments, rows: Rows) -> QuantileModel:
        if not self.request.has("scale") or "spread_x" not in rows.roles:
            return model
        return replace(model, trend=fit_trend(spread_rows(rows), moments, model.dispersion))

    def follow(
        self, model: QuantileModel, moves: LeaveOneOut, rows: Rows, y: Floats
    ) -> MovedScores:
        return MovedQuantiles(LeftOutLaws(model, moves, rows, y))


class TwoPartQuantile(Quantile):
    """That of amounts with zeros. Each fit learns its own law, so none follows from a move."""

    @property
    def follows_moves(self) -> bool:
        return False

    def learn_around(self, fit: Fit, mean: Floats, rows: Rows, y: Floats) -> QuantileModel:
        model = learn_two_parts(fit, mean, rows, y)
        return self._with_trend(model, model.law_at(mean, rows).moments(y), rows)


def quantile_score(request: Request) -> Score:
    """The score that serves a call for the quantile score."""
    family = request.family
    if scores_labels(request):
        return label_score(request, Quantile.name)
    if family.is_censored:
        return TimeScore(request)
    if not family.has_working_law:
        # In a continuous law of one shape, places are in the order of Pearson's scores.
        return Pearson(request)
    if request.has("scale") and not family.has_dispersion and not request.has("score"):
        return Residual(request)
    return Quantile(request) if family.discrete else TwoPartQuantile(request)


def residual_score(request: Request) -> Score:
    """A label's residual is one less its fitted probability."""
    return label_score(request, Residual.name) if scores_labels(request) else Residual(request)


SCORES[Quantile.name] = quantile_score
SCORES[Residual.name] = residual_score
