"""Conformalised quantile regression: two fitted quantiles, their score, and the widened band."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Picks
from conformal_stats.blocks import members, progress
from conformal_stats.choices import Choice
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.folds import fold_atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.estimators import (
    final_predictor,
    parameters_of,
    predict_mean,
    train,
)
from conformal_stats.core.learners.glm import quietly
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.maps import LocationScale, ScoreMap, interleaved
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.ranks import BOTH_SIDES, Side, Sign, Tail
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.core.scores.base import SCORES
from conformal_stats.core.scores.residual import Residual, ResidualModel

# --------------------------------------------------------------------------------------------------
# Conditional quantiles, for conformalised quantile regression.


def quantile_learner(estimator: Any, probability: float) -> Any:
    """A copy of `estimator` set to learn a quantile, or None if it cannot learn one."""
    final = final_predictor(estimator)
    settings = _quantile_settings(parameters_of(final.estimator), probability)
    if not settings:
        return None
    from sklearn.base import clone

    copy = clone(estimator)
    copy.set_params(**{final.prefix + name: value for name, value in settings.items()})
    return copy


def quantile_fitter(estimator: Any) -> str:
    """Name what fits the quantiles, for a summary."""
    if quantile_learner(estimator, 0.5) is None:
        return "linear quantile regression"
    return type(final_predictor(estimator).estimator).__name__


def _quantile_settings(parameters: dict[str, Any], probability: float) -> dict[str, Any]:
    """The parameters that aim an estimator at a quantile, as each library spells them."""
    # scikit-learn
    if "quantile" in parameters and "loss" in parameters:
        return {"quantile": probability, "loss": "quantile"}
    if "quantile" in parameters:
        return {"quantile": probability}
    if parameters.get("loss") == "quantile" and "alpha" in parameters:
        return {"alpha": probability}
    # LightGBM
    if parameters.get("objective") == "quantile":
        return {"alpha": probability}
    # XGBoost
    if parameters.get("objective") == "reg:quantileerror":
        return {"quantile_alpha": probability}
    # CatBoost, which has two names for its loss
    return {
        name: f"Quantile:alpha={probability}"
        for name in ("loss_function", "objective")
        if str(parameters.get(name)).startswith("Quantile")
    }


def fit_quantile(
    x: Floats, y: Floats, probability: float, estimator: Any, seed: int
) -> Callable[[Floats], Floats]:
    """Fit one quantile of y, by `estimator` if it can and else by statsmodels' QuantReg."""
    learner = quantile_learner(estimator, probability)
    if learner is not None:
        trained = train(learner, x, y, None, seed)
        return lambda new: predict_mean(trained, new, binary=False)

    from statsmodels.regression.quantile_regression import QuantReg

    basis = find_basis(x)
    # QuantReg's tolerances are absolute.
    size = float(np.abs(y).mean()) or 1.0
    z = basis.whiten(x)
    y = y / size
    with quietly():
        rough = QuantReg(y, z, hasconst=False).fit(probability, vcov="iid", p_tol=1e-3).params
    coordinates = size * _finish(z, y, probability, rough)
    return lambda new: basis.combine(new, coordinates)


def _finish(z: Floats, y: Floats, probability: float, rough: Floats) -> Floats:
    """Reach the exact optimum, which QuantReg's reweighting nears slowly and may stall before.

    Only the rows near the rough fit enter a linear programme. The others keep their side, and
    if one turns out to change it, more rows enter.
    """
    from scipy.optimize import linprog

    residuals = y - z @ rough
    nearest = np.argsort(np.abs(residuals))
    count = int(np.sqrt(z.size)) + 20
    while True:
        free = nearest[:count]
        # The slope of the pinball loss at each row that keeps its side.
        slopes = probability - (residuals < 0)
        slopes[free] = 0.0
        bounds = (probability - 1, probability)
        dual = linprog(-y[free], A_eq=z[free].T, b_eq=-slopes @ z, bounds=bounds)
        if dual.success:
            exact = -dual.eqlin.marginals
            if (slopes * (y - z @ exact) >= -1e-9).all():
                return exact
        if count >= len(y):
            return rough
        count *= 3


# --------------------------------------------------------------------------------------------------
# The score of conformalised quantile regression: how far y lies outside two fitted quantiles.
#
# References
# ----------
# Romano, Patterson and Candès (2019), "Conformalized quantile regression", Advances in Neural
# Information Processing Systems 32.


@dataclass(frozen=True, eq=False)
class FittedQuantile:
    """A conditional quantile of the response, learned on top of a model of its mean.

    Unless `is_direct`, the mean and the unit carry the link, offset, learner and weights into it.
    """

    model: ResidualModel
    is_direct: bool
    predict: Callable[[Floats], Floats]

    def locate(self, rows: Rows) -> LocationScale:
        x, base = _features(self.model, rows, is_direct=self.is_direct)
        if len(rows) == 0:
            return base
        return LocationScale(base.fit + self.predict(x), base.unit)


def _features(model: ResidualModel, rows: Rows, *, is_direct: bool) -> tuple[Floats, LocationScale]:
    """What a quantile is regressed on, and what is first taken from the response."""
    located = model.locate(rows)
    if is_direct:
        return rows.x, LocationScale(np.zeros(len(rows)), located.unit)
    return np.column_stack([rows.x, located.fit, located.unit]), located


@SCORES.register
class QuantileRegression(Residual):
    """The score of cqr. Its quantiles depend on the level, so they wait until one is asked for."""

    name = "cqr"
    uses_weights = True

    @property
    def follows_moves(self) -> bool:
        return False

    def details(self) -> list[str]:
        return [f"quantiles by {quantile_fitter(self.request.get('learner'))}"]

    def quantile(self, model: ResidualModel, sample: Sample, probability: float) -> FittedQuantile:
        estimator = self.request.get("learner")
        has_quantiles = quantile_learner(estimator, probability) is not None
        is_direct = has_quantiles and sample.rows.offset is None and not self.request.groupings
        x, base = _features(model, sample.rows, is_direct=is_direct)
        predict = fit_quantile(x, sample.y - base.fit, probability, estimator, self.request.seed)
        return FittedQuantile(model, is_direct, predict)


# --------------------------------------------------------------------------------------------------
# The rule of conformalised quantile regression: widen two fitted quantiles by one cutoff.
#
# References
# ----------
# Romano, Patterson and Candès (2019), "Conformalized quantile regression", Advances in Neural
# Information Processing Systems 32.


class QuantileBand:
    """The fitted α/2 and 1 − α/2 quantiles of each fold, and the scores max(lo − y, y − hi)."""

    def __init__(self, calibration: Calibration, alpha: Fraction) -> None:
        self.calibration = calibration
        self.folds = calibration.scored_by
        self.quantiles: dict[Side, dict[int, FittedQuantile]] = {side: {} for side in BOTH_SIDES}
        folds = dict(members(self.folds))
        for fold in progress(folds, len(folds), "Fitting quantiles"):
            self._fit(fold, alpha)

        scored = [calibration.rows.take(calibration.scored[inside]) for inside in folds.values()]
        self.held: dict[Side, ScoreMap] = {}
        for side, quantiles in self.quantiles.items():
            maps = [quantiles[fold].locate(rows) for fold, rows in zip(folds, scored, strict=True)]
            self.held[side] = interleaved(maps, list(folds.values()))
        y = calibration.y[calibration.scored]
        self.scores = np.maximum(-self.held[Side.LOWER].score(y), self.held[Side.UPPER].score(y))
        slack = 1 + np.abs(self.scores)
        self.pools = {
            side: calibration.pool_of(side * self.scores).with_slack(slack) for side in BOTH_SIDES
        }

    def _fit(self, fold: int, alpha: Fraction) -> None:
        score = self.calibration.score
        model = self.calibration.models[fold]
        assert isinstance(score, QuantileRegression)
        assert isinstance(model, ResidualModel)
        sample = self.calibration.sample(fold)
        self.quantiles[Side.LOWER][fold] = score.quantile(model, sample, float(alpha / 2))
        self.quantiles[Side.UPPER][fold] = score.quantile(model, sample, float(1 - alpha / 2))

    def atoms(self, new: Rows | None, side: Side) -> Atoms:
        """The atoms of one end: at new rows, or else at the calibration rows themselves."""
        if new is None:
            return self.calibration.held_out_around(self.held[side], self.pools[side])

        def locate(fold: int, rows: Rows) -> ScoreMap:
            return self.quantiles[side][fold].locate(rows)

        def make(picks: Picks, pool: Pool) -> Atoms:
            rows = new.take(picks)
            own = self.calibration.own_masses(rows)
            return fold_atoms(locate(int(self.folds[0]), rows), pool, self.folds, locate, rows, own)

        return self.calibration.within_groups(new.groups, self.pools[side], make)


@RULES.register
class BandRule(FitRule):
    """Ranks the scores of a band of fitted quantiles, which is fitted anew for each level."""

    name = "quantile band"
    chosen_by = (Choice.CQR,)
    precedence = 1
    kinds = ("symmetric",)
    about_fit = True
    intervals_only = (
        'score="cqr" gives symmetric intervals only, and does not combine with {asked}. '
        "For a spread that varies with x, use `scale` with the default score."
    )

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration)
        self._bands: dict[Fraction, QuantileBand] = {}

    def band(self, alpha: Fraction) -> QuantileBand:
        if alpha not in self._bands:
            self._bands[alpha] = QuantileBand(self.calibration, alpha)
        return self._bands[alpha]

    def scores(self, alpha: Fraction) -> Floats:
        return self.band(alpha).scores

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        assert isinstance(tail, Fraction)
        return self.band(tail).atoms(rows, side).bound(tail, side)
