"""What a fit and a shifted fit both do: predict, give distributions, and evaluate."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.distribution import Distribution, ToleranceRule
from conformal_stats.core.learners.glm import Residuals
from conformal_stats.core.ranks import INTERVALS, Side, miscoverage
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, check_choice, check_probability, public
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.fitting.gaps import GapSource, WithGaps, with_gaps
from conformal_stats.fitting.source import (
    HasSource,
    Source,
    check_unseen,
    distributions,
    frame_of,
    is_held_out,
)
from conformal_stats.prediction.distribution import PredictiveDistribution
from conformal_stats.prediction.evaluation import Question, evaluate
from conformal_stats.prediction.intervals import IntervalBuilder, named_levels, set_columns
from conformal_stats.prediction.units import Units
from conformal_stats.reading.roles import check_column_name

# --------------------------------------------------------------------------------------------------
# The textbook prediction interval, to set beside the conformal one.


@once_per_fit
def residuals_of(fitted: FittedCall) -> Residuals:
    return Residuals.of(fitted.fit, fitted.fitting.rows, fitted.fitting.y)


def check_has_classical(fitted: FittedCall) -> None:
    fitted.check_question("classical=")
    if not fitted.is_linear:
        raise ConformalError(
            "classical=True needs a plain GLM, without a penalty and with at most two labels."
        )


def classical_ends(
    fitted: FittedCall, rows: Rows, alpha: Fraction, interval: str | None
) -> tuple[Floats, Floats]:
    """The lower and upper end. A symmetric interval gets the equal-tailed one."""
    sides = INTERVALS[interval or "equal-tailed"].sides
    tail = float(alpha) / len(sides)
    below = tail if Side.LOWER in sides else 0.0
    above = tail if Side.UPPER in sides else 0.0
    lower, upper = residuals_of(fitted).predictive_quantiles(rows, [below, 1 - above])
    return lower, upper


# --------------------------------------------------------------------------------------------------
# `confidence`, which turns a prediction interval into a tolerance interval.


def check_confidence(source: Source, confidence: Any) -> None:
    """Refuse a fit whose calibration scores are not independent draws under one model."""
    check_probability("confidence", confidence)
    fitted = source.fitted
    fitted.check_question("confidence=")
    if not source.has_held_out:
        raise ConformalError(
            "`confidence` does not combine with a shifted fit, since the share that an interval "
            "holds then has no known law."
        )
    source.require_distribution("`confidence`")
    if not (fitted.method.has_one_model or fitted.learns_nothing):
        raise ConformalError(
            f'`confidence` needs method="split", and this fit is by {fitted.method.name}. '
            'Use fit.update(method="split", seed=1).'
        )


def with_confidence(source: Source, distribution: Distribution, confidence: float) -> Distribution:
    new_levels = source.fitted.new_levels
    rows = distribution.rows
    if new_levels is not None and rows is not None and new_levels.are_new(rows).any():
        raise ConformalError("`confidence` does not combine with a new level of a random term.")
    rule = ToleranceRule(confidence, distribution.atoms.count, distribution.rule.about_fit)
    return replace(distribution, rule=rule)


# --------------------------------------------------------------------------------------------------
# What a fit and a shifted fit both do: predict, give distributions, and be evaluated.

# A distribution has no level, but whether a pattern of gaps has rows enough depends on one.
_USUAL_ALPHA = Fraction(1, 20)


class CanPredict(HasSource):
    """A result that gives new rows intervals and distributions."""

    @public
    def predict(
        self,
        newdata: Any = None,
        level: float | Sequence[float] = 0.95,
        interval: str | None = None,
        *,
        confidence: float | None = None,
        classical: bool = False,
        back_transform: bool = False,
        unseen: str = "error",
        missing: str = "nan",
    ) -> pd.DataFrame:
        """Predict each row, with an interval that covers its response at `level`.

        Parameters
        ----------
        newdata : DataFrame, optional
            The rows to predict. Without it, a fit gives held-out intervals for its calibration
            rows, and a shifted fit predicts its target.
        level : float or sequence of float, default 0.95
            The chance of covering. Several levels give columns such as `lower_80` and `upper_80`.
        interval : {"equal-tailed", "symmetric", "lower-bound", "upper-bound", "confidence"}
            Equal-tailed by default. Symmetric for two labels and cqr, and, with a warning, where
            the calibration rows suffice only for that. A lower bound for a survival family.
            "confidence" gives the model's limits for each row's mean or probability instead, as
            in R, with the columns of `means`.
        confidence : float, optional
            Give a tolerance interval: with this confidence, it holds at least the share `level` of
            the population. It needs ``method="split"``.
        classical : bool, default False
            Add the textbook interval: Student's for least squares, and otherwise quantiles of
            the family at the fitted mean.
        back_transform : bool, default False
            Answer in the units of the response's column, for a response such as
            ``log(price / 1000)``. The intervals cover as before, but `fit` is then no mean: for
            that, use ``distribution(new, back_transform=True).mean()``.
        unseen : {"error", "nan"}, default "error"
            What to do with a row that has a level which was not fitted, or cannot be estimated.
        missing : {"nan", "refit"}, default "nan"
            With "refit", a row that lacks some predictors gets the interval of a fit without them.
            One that lacks its exposure, offset, weight or group stays NaN.

        Returns
        -------
        DataFrame
            One row per row, with `fit`, `lower` and `upper`; `size` for discrete families, and
            `labels` for those that have them. Labels without an order have no `lower` and
            `upper`.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(500, seed=1))
        >>> fit.predict({"z": [0, 1], "w": [0, 1]}, level=[0.8, 0.95]).round(1)
           fit  lower_80  upper_80  lower_95  upper_95
        0 -1.0      -2.3       0.4      -3.1       1.1
        1  3.1       1.8       4.5       1.1       5.2
        """
        fitted = self._fitted
        levels = named_levels(level)
        units = Units.of(fitted, back_transform)
        if interval is not None:
            check_choice("interval", interval, [*INTERVALS, "confidence"])
        if interval == "confidence":
            if classical or confidence is not None or missing != "nan":
                raise ConformalError(
                    'interval="confidence" does not combine with `classical`, `confidence` or '
                    "`missing`, which are about new responses. Set its level with `level`."
                )
            return self._predict_means(newdata, levels, units, check_unseen(unseen))
        kind = units.kind(interval)
        if classical:
            check_has_classical(fitted)
        if confidence is not None:
            check_confidence(self._source, confidence)
            if classical:
                raise ConformalError("classical=True does not combine with `confidence`.")
        source = self._source
        if missing != "nan":
            source = with_gaps(source, missing, min(levels.values()))
            if classical:
                raise ConformalError('classical=True does not combine with missing="refit".')
        builders = {
            ending: IntervalBuilder(fitted, alpha, kind) for ending, alpha in levels.items()
        }

        tables = []
        for cases, distribution in distributions(source, newdata, check_unseen(unseen)):
            if confidence is not None:
                distribution = with_confidence(self._source, distribution, confidence)
            columns = {"fit": units.shown(distribution.fit)}
            for ending, alpha in levels.items():
                bounds = builders[ending].report(distribution, cases)
                columns |= set_columns(bounds, units, ending)
                if classical:
                    lower, upper = units.ends(*classical_ends(fitted, cases.rows, alpha, kind))
                    columns[f"classical_lower{ending}"] = lower
                    columns[f"classical_upper{ending}"] = upper
            tables.append(
                cases.table(columns | fitted.calibration.extra_columns(distribution.rows))
            )
        for builder in builders.values():
            builder.warn()
        return tables[0] if len(tables) == 1 else pd.concat(tables)

    def _predict_means(
        self, newdata: Any, levels: dict[str, Fraction], units: Units, unseen: str
    ) -> pd.DataFrame:
        raise ConformalError(
            'interval="confidence" is for the means of a plain fit, and does not combine with a '
            "shift or with `time`. Leave it out."
        )

    @public
    def distribution(
        self,
        newdata: Any = None,
        *,
        back_transform: bool = False,
        unseen: str = "error",
        missing: str = "nan",
    ) -> PredictiveDistribution:
        """Give each row a whole predictive distribution.

        Parameters
        ----------
        newdata : DataFrame, optional
            The rows to predict. Without it, a shifted fit takes its target, and a fit its own
            calibration rows, each under a model that did not see it. Use that to screen fitted
            rows for outliers: given as `newdata`, they would be scored by fits that saw them.
        back_transform : bool, default False
            Ask and answer in the units of the response's column, as in `predict`.
        unseen : {"error", "nan"}, default "error"
        missing : {"nan", "refit"}, default "nan"
            Both as in `predict`, at its default level.

        Returns
        -------
        PredictiveDistribution

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> fit.distribution({"z": [0, 1], "w": [0, 1]}).median().round(2).tolist()
        [-0.99, 2.99]
        """
        self._source.require_distribution("`distribution`")
        source = with_gaps(self._source, missing, _USUAL_ALPHA)
        if is_held_out(source, newdata):
            cases = self._fitted.scored
            places = np.where(cases.complete, np.cumsum(cases.complete) - 1, -1)
            return PredictiveDistribution(self, cases, back_transform, places)
        frame = frame_of(source, newdata)
        cases = source.read(frame, check_unseen(unseen))
        fit = WithGaps(self, frame, source) if isinstance(source, GapSource) else self
        return PredictiveDistribution(fit, cases, back_transform)

    @public
    def evaluate(
        self,
        newdata: Any = None,
        level: float = 0.95,
        interval: str | None = None,
        by: Hashable | None = None,
        *,
        back_transform: bool = False,
        unseen: str = "error",
        missing: str = "nan",
    ) -> pd.DataFrame:
        """Measure the intervals on rows whose responses are known.

        Parameters
        ----------
        newdata : DataFrame, optional
            Rows with predictors and responses. Incomplete ones are left out of `n`. Without it,
            a fit is judged on its held-out calibration rows, whose overall coverage is near the
            level by construction.
        level : float, default 0.95
            As in `predict`.
        interval : str, optional
            As in `predict`.
        by : str, optional
            A column of the rows, for one line per group.
        back_transform : bool, default False
            Measure in the units of the response's column.
        unseen : {"error", "nan"}, default "error"
            With "nan", rows that cannot be predicted are left out of `n`.
        missing : {"nan", "refit"}, default "nan"
            As in `predict`.

        Returns
        -------
        DataFrame
            `n`; `coverage`, with its exact 95% limits `coverage_lower` and `coverage_upper`; and
            the means of `width` (the size, for discrete sets), `interval_score` and `crps`. If the
            fit has a `cluster` and the rows have that column, every cluster counts equally, and
            `clusters` gives their number. Rows count by their `frequency` or `sampling` weight, if
            they have it. Censored times are weighted, and judged up to the end of the follow-up.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(500, seed=1))
        >>> new = cs.designs.linear.draw(1000, seed=2)
        >>> fit.evaluate(new, level=0.9)[["n", "coverage", "width", "crps"]].round(2)
                n  coverage  width  crps
        all  1000      0.91   3.44  0.57
        """
        check_column_name("by", by)
        if is_held_out(self._source, newdata):
            self._fitted.scope.check_columns([by])
        question = Question(
            alpha=miscoverage(level),
            units=Units.of(self._fitted, back_transform),
            interval=interval,
            unseen=check_unseen(unseen),
        )
        source = with_gaps(self._source, missing, question.alpha)
        return evaluate(source, newdata, question).table(by)
