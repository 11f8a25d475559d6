"""What a fit and a shifted fit both do: predict, give distributions, and be evaluated."""

from collections.abc import Hashable
from fractions import Fraction
from typing import Any

import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.forecast import Forecast
from conformal_stats.core.ranks import INTERVALS, miscoverage
from conformal_stats.data.columns import read_labels
from conformal_stats.data.frames import as_frame
from conformal_stats.errors import ConformalError, public, warn
from conformal_stats.model.cases import Cases
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.repeats import repeats
from conformal_stats.model.roles import check_column_name
from conformal_stats.model.source import HasSource
from conformal_stats.prediction.distribution import PredictiveDistribution
from conformal_stats.prediction.intervals import record, set_columns, warned_bounds


class Predictor(HasSource):
    def _frame(self, newdata: Any) -> pd.DataFrame:
        if newdata is not None:
            return as_frame(newdata, "newdata")
        if self._source.default_frame is None:
            raise ConformalError("`newdata` is needed here. Give a DataFrame with the predictors.")
        return self._source.default_frame

    def _subjects(self, newdata: Any) -> tuple[Cases, Forecast]:
        """The rows that `predict` speaks of."""
        if newdata is None and self._source.has_held_out:
            return self._fitted.scored, self._fitted.forecast(None)
        cases = self._source.read(self._frame(newdata))
        return cases, self._source.forecast(cases)

    @public
    def predict(
        self,
        newdata: Any = None,
        level: float = 0.95,
        interval: str | None = None,
        *,
        classical: bool = False,
        back_transform: bool = False,
    ) -> pd.DataFrame:
        """Predict each row, with an interval that covers its response at `level`.

        Parameters
        ----------
        newdata : DataFrame, optional
            The rows to predict. Without it, a fit gives held-out intervals for its calibration
            rows, and a shifted fit predicts its target.
        level : float, default 0.95
            The chance of covering.
        interval : {"equal-tailed", "symmetric", "lower-bound", "upper-bound"}, optional
            Equal-tailed by default. Symmetric for binomial and cqr, and, with a warning, where
            the calibration rows suffice only for that.
        classical : bool, default False
            Add the textbook interval: Student's for least squares, and otherwise quantiles of
            the family at the fitted mean.
        back_transform : bool, default False
            Undo a logarithm or square root of the response.

        Returns
        -------
        DataFrame
            One row per row, with `fit`, `lower` and `upper`; `size` for discrete families, and
            `labels` for binomial. A row that lacks a predictor is NaN.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.poisson.draw(500, seed=1), "poisson")
        >>> fit.predict({"z": [0.5, 1.5], "w": [1, 1.5]}, level=0.9).round(2)
            fit  lower  upper  size
        0  1.49    0.0    3.0   4.0
        1  7.46    4.0   12.0   9.0
        """
        fitted, alpha = self._fitted, miscoverage(level)
        if classical:
            fitted.linear("classical=True")
        cases, forecast = self._subjects(newdata)
        bounds = warned_bounds(fitted.reader, forecast, cases, alpha, interval)
        columns = {"fit": forecast.atoms.centre, **set_columns(fitted.reader, bounds)}
        if classical:
            ends = classical_ends(fitted, cases, alpha, interval)
            columns["classical_lower"], columns["classical_upper"] = ends
        if back_transform and not fitted.design.response_is_column:
            undo = fitted.design.back_transform
            if undo is None:
                raise ConformalError(
                    f"back_transform=True cannot undo {fitted.response!r}. It knows log, log1p, "
                    "log2, log10 and sqrt of a column; map other bounds back yourself."
                )
            for name in columns.keys() - {"size", "labels"}:
                columns[name] = undo(columns[name])
        return cases.table(columns | fitted.calibration.extra_columns(forecast.rows))

    @public
    def distribution(self, newdata: Any = None) -> PredictiveDistribution:
        """Give each row a whole predictive distribution.

        Parameters
        ----------
        newdata : DataFrame
            The rows to predict. A shifted fit takes its target by default.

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
        return PredictiveDistribution(self, self._source.read(self._frame(newdata)))

    @public
    def evaluate(
        self,
        newdata: Any = None,
        level: float = 0.95,
        interval: str | None = None,
        by: Hashable | None = None,
    ) -> pd.DataFrame:
        """Measure the intervals on new rows whose responses are known.

        Parameters
        ----------
        newdata : DataFrame
            Rows with predictors and responses. Incomplete ones are left out of `n`.
        level : float, default 0.95
            As in `predict`.
        interval : str, optional
            As in `predict`.
        by : str, optional
            A column of `newdata`, for one line per group.

        Returns
        -------
        DataFrame
            `n`; `coverage`, with its exact 95% limits `coverage_lower` and `coverage_upper`; and
            the means of `width` (the size, for discrete sets), `interval_score` and `crps`.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(500, seed=1))
        >>> new = cs.designs.linear.draw(1000, seed=2)
        >>> fit.evaluate(new, level=0.9)[["n", "coverage", "width", "crps"]].round(2)
                n  coverage  width  crps
        all  1000      0.91   3.44  0.57
        """
        fitted, alpha, frame = self._fitted, miscoverage(level), self._frame(newdata)
        check_column_name("by", by)
        cases, groups = self._source.read(frame), None
        if by is not None:
            labels = read_labels(frame, by)
            cases = cases.narrowed(labels.codes >= 0)
        cases, y = fitted.reader.read_labelled(frame, cases)
        if by is not None:
            groups = labels.codes[cases.complete], labels.categories.rename(by)
        if repeats(cases, y, fitted.cases, fitted.y):
            warn(
                "These are rows that the fit has seen, so the figures flatter it. Give new rows, "
                "or read the held-out coverage in summary()."
            )
        return measured(fitted, cases, self._source.forecast(cases), y, alpha, interval, groups)


def measured(
    fitted: Fitted,
    cases: Cases,
    forecast: Forecast,
    y: Floats,
    alpha: Fraction,
    interval: str | None = None,
    groups: Any = None,
) -> pd.DataFrame:
    """The table of `evaluate`."""
    bounds = warned_bounds(fitted.reader, forecast, cases, alpha, interval)
    crps = forecast.crps(y) if forecast.rule.has_distribution else None
    return record(bounds, y, alpha, crps, groups)


def classical_ends(
    fitted: Fitted, cases: Cases, alpha: Fraction, interval: str | None
) -> list[Floats]:
    sides = INTERVALS[interval or "equal-tailed"].sides
    tail = float(alpha) / len(sides)
    probabilities = [tail if -1 in sides else 0.0, 1 - tail if 1 in sides else 1.0]
    return fitted.inference.predictive_quantiles(cases.rows, probabilities)
