"""Rolling forecasts: refit as time passes, and rank a forecast among the past ones."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.learners.plain import Glm
from conformal_stats.core.maps import LocationScale, ScoreMap
from conformal_stats.core.methods.base import METHODS, Method
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.request import BY_FORMULA, Request
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.sequential.errors import Origins, TrackRecord, carry_over
from conformal_stats.core.sequential.models import (
    LeastSquaresModels,
    OriginModels,
    RefittedModels,
    Schedule,
)
from conformal_stats.errors import ConformalError

# The most past forecasts, over all horizons, that are kept rather than worked out again.
_MOST_KEPT = 2 * 10**6


@dataclass(frozen=True, eq=False)
class Carried(ScoreMap):
    """A map whose scores are those of `plain`, less what was `carried` over."""

    plain: ScoreMap
    carried: Floats

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.plain.is_discrete

    def response(self, scores: Floats | float) -> Floats:
        return self.plain.response(scores + self.carried)

    def threshold(self, y: Floats | float) -> Floats:
        return self.plain.threshold(y) - self.carried

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return self.plain.score(y, draws) - self.carried


def with_carried(plain: ScoreMap, carried: Floats) -> ScoreMap:
    """Move a map, so that its prediction is the response that scores `carried`."""
    fit = plain.response(carried)
    if isinstance(plain, LocationScale):
        return LocationScale(fit, plain.unit)
    return Carried(fit, plain, carried)


class RollingCalibration(Calibration):
    """The forecasts that were made from each past origin, at any horizon.

    The scored rows are those that were forecast one step ahead. `order` puts the rows in order of
    time, and origins and records count rows in that order.
    """

    def learn(self, like: Self | None) -> None:
        times = self.rows.roles["times"]
        self.order = _time_order(times, self.rows, self.y)
        self.ordered = Sample(self.rows.take(self.order), self.y[self.order])
        schedule = Schedule.of(self.learner, self.score)
        fewest_rows = max(2 * self.rows.x.shape[1], schedule.fewest_rows)
        if schedule.skips_own_time:
            fewest_rows = max(fewest_rows, np.sum(times == times.min()) + 1)
            self.fitting = np.flatnonzero(times < times.max())
        self.origins = Origins.among(times[self.order], fewest_rows)

        sample = self.sample()
        self.fits = {MAIN: self.learner.fit(sample.rows, sample.y)}
        self.models = {MAIN: self.model_of(self.fit)}
        self.past = self._past_models(schedule)
        self.fits |= self.past.fits
        self.record = lru_cache(maxsize=max(_MOST_KEPT // len(times), 2))(self._record)
        self.scored = self.order[self.record(1).rows]
        self.held = self.past_maps(1, np.arange(len(self.scored)))

    def sample(self, key: int = MAIN) -> Sample:
        if len(self.fitting) == len(self.y):
            return Sample(self.rows, self.y)
        # An estimator may depend on the order of its rows.
        seen = slice(len(self.fitting))
        return Sample(self.ordered.rows.take(seen), self.ordered.y[seen])

    def _past_models(self, schedule: Schedule) -> OriginModels:
        rows = self.ordered.rows
        y = self.ordered.y
        learner = self.learner
        is_least_squares = isinstance(learner, Glm) and learner.family.is_least_squares
        if is_least_squares and self.model.has_fixed_unit:
            return LeastSquaresModels(self.model, rows, y, self.origins)
        seen = schedule.rows_seen(self.origins)
        return RefittedModels(self.learner, self.score, self.model, rows, y, self.origins, seen)

    @cached_property
    def _draws(self) -> Floats | None:
        return self.score.draws(self.ordered.rows, self.ordered.y)

    @cached_property
    def _own_errors(self) -> Floats:
        """The mean score at each origin under its own model. A draw would only add noise here."""
        made_at, positions = self.origins.pairs(0)
        scores = self.past.locate(0, made_at, positions).score(self.ordered.y[positions])
        return np.bincount(made_at, scores) / np.bincount(made_at)

    def _record(self, horizon: int) -> TrackRecord:
        made_at, positions = self.origins.pairs(horizon)
        draws = None if self._draws is None else self._draws[positions]
        errors = self.past.locate(horizon, made_at, positions).score(
            self.ordered.y[positions], draws
        )
        return carry_over(self.origins, horizon, self._own_errors, errors)

    def past_maps(self, horizon: int, picks: Ints) -> ScoreMap:
        """The maps of some of the past forecasts at a horizon."""
        record = self.record(horizon)
        plain = self.past.locate(horizon, record.origins[picks], record.rows[picks])
        return with_carried(plain, record.carried[picks])

    @cached_property
    def scores(self) -> Floats:
        return self.record(1).scores

    def horizons(self, new: Rows) -> Ints:
        return (new.roles["times"] - self.origins.steps[-1]).astype(np.int64)

    def atoms(self, new: Rows) -> Atoms:
        plain = self.model.locate(new)
        horizons = self.horizons(new)

        def make(horizon: int, picks: Ints) -> Atoms:
            record = self.record(horizon)
            moved = with_carried(plain[picks], np.full(len(picks), record.carried_now))
            return FixedAtoms(moved, Pool(np.arange(len(record)), record.scores))

        # Many horizons of a long series are worked out again when asked, to save memory.
        keep = len(np.unique(horizons)) * len(self.y) <= 5 * _MOST_KEPT
        return GroupedAtoms(horizons, make, keep=keep)

    def atoms_among(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
        raise ConformalError("A fit with `time` ranks each forecast among those at its horizon.")

    def held_out(self, picks: Picks = EVERY_ROW) -> Atoms:
        raise ConformalError(
            "A fit with `time` needs `newdata`, with rows that lie in the future. "
            "For its forecasts of past rows, use fit.backtest()."
        )

    @property
    def units_name(self) -> str:
        return "past forecasts at the same horizon"

    def extra_columns(self, rows: Rows | None) -> dict[str, Floats]:
        return {} if rows is None else {"horizon": self.horizons(rows)}


def _time_order(times: Floats, rows: Rows, y: Floats) -> Ints:
    """Sort by time. Rows that share one go by their values, so that their order has no effect."""
    order = np.argsort(times, kind="stable")
    if (np.diff(times[order]) > 0).all():
        return order
    return np.lexsort((y, *rows.x.T, times))


@METHODS.register
class Rolling(Method):
    """Rolling forecasts. `time` names the column that puts the rows in order."""

    name = "rolling"
    arguments = ("time",)

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.has("time")

    def check(self) -> None:
        request = self.request
        if not request.has("time"):
            raise ConformalError(
                f'method="{self.name}" needs `time`, the column of dates or numbers that puts the '
                "rows in order. Give it, or change the method."
            )
        if request.family.has_labels:
            raise _refusal(f"the labels of the {request.family.name} family")
        if self.score.depends_on_level:
            raise _refusal('score="cqr"', "For a spread that varies with x, use `scale`.")
        if request.has("by") or request.has(BY_FORMULA):
            raise _refusal("`by`", "Fit each group's series on its own.")
        if request.has("cluster"):
            raise _refusal("`cluster`", "Rows may share a time, so a panel needs only `time`.")
        for grouping in request.groupings:
            raise _refusal(f"the random intercept {grouping.name}", "Use an ordinary factor.")

    def check_question(self, asked: str) -> None:
        raise _refusal(asked, "To see how the forecasts have fared, use fit.backtest().")

    def calibrate(self, rows: Rows, y: Floats, partition: Ints | None) -> Calibration:
        return RollingCalibration(self.learner, self.score, rows, y, partition)

    def guarantee(self, alpha: float, independent: int) -> str:
        return (
            "None, since the future need not be like the past. Each interval holds the share of "
            "the past errors at its horizon that the level asks for. Judge it by the backtest."
        )

    def details(self, calibration: Calibration) -> list[str]:
        assert isinstance(calibration, RollingCalibration)
        count = len(calibration.origins)
        return ["1 origin" if count == 1 else f"{count:,} origins"]


@METHODS.register
class Adaptive(Rolling):
    """Rolling forecasts, at a level that a rule adapts to the past misses."""

    name = "aci"

    @classmethod
    def claims(cls, request: Request) -> bool:
        return False

    def guarantee(self, alpha: float, independent: int) -> str:
        return (
            "None for any one forecast. Over the first T steps of the backtest, the "
            f"equal-tailed forecasts one step ahead miss at most {alpha / 2:.4g} T + 6 times on "
            "each side, whatever the series does, if each time has one row. The price is that a "
            "bound can be infinite."
        )


def _refusal(what: str, remedy: str = "Leave out one of them.") -> ConformalError:
    return ConformalError(f"`time` does not combine with {what}. {remedy}")
