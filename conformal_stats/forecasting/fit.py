"""The fit that users hold where the call has `time`."""

from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.ranks import miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.display.summary import Summary
from conformal_stats.errors import ConformalError, public
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.source import describe_call, describe_guarantee
from conformal_stats.forecasting.summary import backtest_blocks, evaluate_backtest, plot_fan
from conformal_stats.forecasting.timeline import (
    ForecastSource,
    Timeline,
    backtest,
    beside_keys,
    check_steps,
)
from conformal_stats.forecasting.totals import WHY_FORECASTS_ARE_UNBOUNDED, forecast_totals
from conformal_stats.inference.figures import model_blocks
from conformal_stats.prediction.evaluation import Evaluation, Question
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import Cases
from conformal_stats.regression.fit import BaseFit


class ForecastFit(BaseFit):
    """A fit with `time`, which forecasts later rows. Made by `conformal`, and immutable.

    Its intervals are calibrated on the errors of its own past forecasts, which `backtest` shows.
    `predict`, `distribution`, `evaluate` and `total` take future rows.

    Examples
    --------
    >>> from statsmodels.datasets import nile
    >>> cs.conformal("volume ~ 1", nile.load_pandas().data, time="year")
    <ForecastFit volume ~ 1: gaussian, rolling, 100 rows>
    """

    _source_type = ForecastSource
    _why_totals_are_unbounded = WHY_FORECASTS_ARE_UNBOUNDED

    @classmethod
    def _serves(cls, fitted: FittedCall) -> bool:
        return fitted.call.time is not None

    @public
    def summary(self, level: float = 0.95) -> Summary:
        """Report the call, the coefficients, and how the past forecasts fared.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        Summary
            With the tables `coefficients`, `figures`, and the backtest's `coverage`.

        Examples
        --------
        >>> data = cs.designs.linear.draw(300, seed=1).assign(day=range(300))
        >>> "Guarantee" in str(cs.conformal("y ~ z + w", data, time="day").summary())
        True
        """
        fitted = self._fitted
        alpha = miscoverage(level)
        opening = describe_call(fitted) | {"Guarantee": describe_guarantee(fitted, alpha)}
        record = backtest_blocks(Timeline.of(fitted), alpha)
        return Summary("Conformal fit", [opening, *model_blocks(fitted), *record])

    @public
    def plot(
        self,
        x: Hashable | None = None,
        levels: Sequence[float] = (0.5, 0.8, 0.95),
        ax: Any = None,
        *,
        at: None = None,
        back_transform: bool = False,
    ) -> Any:
        """Draw each series, with a fan of nested intervals for its next steps.

        If other predictors leave the future unknown, the fan is that of the last fitted steps.

        Parameters
        ----------
        x : str, optional
            The column of times, which is the only one that it can be.
        levels : sequence of float, default (0.5, 0.8, 0.95)
        ax : Axes, optional
        at : None
            Refused: give future rows to `plot_forecast`.
        back_transform : bool, default False
            As in `predict`.

        Returns
        -------
        Axes or array of Axes

        Examples
        --------
        >>> from statsmodels.datasets import nile
        >>> cs.conformal("volume ~ 1", nile.load_pandas().data, time="year").plot().get_xlabel()
        'year'
        """
        if at is not None:
            self._fitted.check_question("at=")
        time = self._fitted.call.time
        if x is not None and not (isinstance(x, Hashable) and x == time):
            raise ConformalError(
                f"A fit with `time` is plotted along {time!r} alone. Leave out `x`, "
                "or give future rows to fit.plot_forecast()."
            )
        return plot_fan(self, None, levels, back_transform, ax)

    @public
    def forecast(
        self,
        steps: int,
        level: float | Sequence[float] = 0.95,
        interval: str | None = None,
        *,
        back_transform: bool = False,
    ) -> pd.DataFrame:
        """Forecast the next steps of each series.

        The fit may read nothing else but its series and lags that are known or
        can be forecast. For a fit with other predictors, give future rows to `predict`.

        Parameters
        ----------
        steps : int
            How many times to forecast. They skip the days and hours that the data always has.
        level : float or sequence of float, default 0.95
        interval : str, optional
        back_transform : bool, default False
            All three as in `predict`.

        Returns
        -------
        DataFrame
            The columns of series and time, and then those of `predict`.

        References
        ----------
        West, M. and Harrison, J. (1997). Bayesian Forecasting and Dynamic Models, 2nd edition.
        Springer.

        Examples
        --------
        >>> from statsmodels.datasets import nile
        >>> fit = cs.conformal("volume ~ 1", nile.load_pandas().data, time="year")
        >>> fit.forecast(2).round()
             year    fit  lower   upper  horizon
        0  1971.0  799.0  527.0  1069.0        1
        1  1972.0  803.0  516.0  1089.0        2
        """
        rows = Timeline.of(self._fitted).next_rows(check_steps(steps, "steps"))
        return beside_keys(rows, self.predict(rows, level, interval, back_transform=back_transform))

    @public
    def backtest(
        self, horizon: int = 1, level: float = 0.95, *, back_transform: bool = False
    ) -> PlottedTable:
        """Forecast past rows, each from what was known `horizon` steps before it.

        The first few rows of each series, which had too little past, are
        left out.

        Parameters
        ----------
        horizon : int, default 1
        level : float, default 0.95
            The level of the equal-tailed intervals.
        back_transform : bool, default False
            As in `predict`.

        Returns
        -------
        PlottedTable
            In order of series and `time`: any columns of series, `time`, the `observed` response,
            `fit`, `lower`, `upper`, `covered`, and `horizon`, which is longer than was asked after
            a gap. Its `plot()` draws the intervals, the misses and the recent coverage.

        Examples
        --------
        >>> data = cs.designs.linear.draw(300, seed=1).assign(day=range(300))
        >>> past = cs.conformal("y ~ z + w", data, time="day").backtest(horizon=2, level=0.9)
        >>> list(past.columns)
        ['time', 'observed', 'fit', 'lower', 'upper', 'covered', 'horizon']
        >>> round(float(past["covered"].mean()), 1)
        0.9
        """
        timeline = Timeline.of(self._fitted)
        units = Units.of(self._fitted, back_transform)
        return backtest(timeline, check_steps(horizon, "horizon"), miscoverage(level), units)

    @public
    def plot_forecast(
        self,
        newdata: Any,
        levels: Sequence[float] = (0.5, 0.8, 0.95),
        ax: Any = None,
        *,
        back_transform: bool = False,
    ) -> Any:
        """Draw the recent past, and a fan of nested intervals for future rows.

        Where time is the only predictor, `plot()` needs no rows.

        Parameters
        ----------
        newdata : DataFrame
            The future rows, with their predictors.
        levels : sequence of float, default (0.5, 0.8, 0.95)
        ax : Axes, optional
        back_transform : bool, default False
            As in `predict`.

        Returns
        -------
        Axes or array of Axes
            One for each series in `newdata`, up to 12.

        Examples
        --------
        >>> data = cs.designs.linear.draw(300, seed=1).assign(day=range(300))
        >>> fit = cs.conformal("y ~ z + w", data[:290], time="day")
        >>> fit.plot_forecast(data[290:]).get_xlabel()
        'day'
        """
        return plot_fan(self, as_frame(newdata, "newdata"), levels, back_transform, ax)

    def _evaluate_backtest(self, question: Question, horizon: int) -> Evaluation:
        return evaluate_backtest(Timeline.of(self._fitted), question, horizon)

    def _total_lines(
        self,
        frame: pd.DataFrame,
        cases: Cases,
        groups: Ints,
        by: Hashable | None,
        alpha: Fraction,
        units: Units,
        seed: int,
    ) -> Floats:
        return np.column_stack(forecast_totals(self._source, cases, groups, alpha, units, seed))
