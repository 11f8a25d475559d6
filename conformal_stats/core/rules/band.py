"""The rule of conformalised quantile regression: widen two fitted quantiles by one cutoff.

References
----------
Romano, Patterson and Candès (2019), "Conformalized quantile regression", Advances in Neural
Information Processing Systems 32.
"""

from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Picks
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.folds import fold_atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.maps import ScoreMap, interleaved
from conformal_stats.core.methods.base import Method
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.ranks import BOTH_SIDES, Side, Sign, Tail
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.core.scores.base import Score
from conformal_stats.core.scores.cqr import FittedQuantile, QuantileRegression
from conformal_stats.core.scores.residual.model import ResidualModel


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

    @classmethod
    def claims(cls, request: Request, score: Score, named: Method | None) -> bool:
        return isinstance(score, QuantileRegression)

    def band(self, alpha: Fraction) -> QuantileBand:
        if alpha not in self._bands:
            self._bands[alpha] = QuantileBand(self.calibration, alpha)
        return self._bands[alpha]

    def scores(self, alpha: Fraction) -> Floats:
        return self.band(alpha).scores

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        assert isinstance(tail, Fraction)
        return self.band(tail).atoms(rows, side).bound(tail, side)
