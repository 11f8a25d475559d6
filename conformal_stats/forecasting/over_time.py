"""The calls of a fit that concern time."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from conformal_stats.core.ranks import miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.display.tables import PlottedTable
from conformal_stats.errors import public
from conformal_stats.forecasting.summary import plot_fan
from conformal_stats.forecasting.timeline import Timeline, backtest, beside_keys, check_steps
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import Units
from conformal_stats.shift.monitor import monitor


class OverTime(CanPredict):
    """Backtests and fans for a fit with `time`, and a monitor for a fit without."""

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

        The fit needs `time`, and may read nothing else but its series and lags that are known or
        can be forecast. For a fit with other predictors, give future rows to `predict`.

        Parameters
        ----------
        steps : int
            How many times to forecast. Daily rows skip the days of the week that they always have.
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
        rows = Timeline.of(self._fitted, "`forecast`").next_rows(check_steps(steps, "steps"))
        return beside_keys(rows, self.predict(rows, level, interval, back_transform=back_transform))

    @public
    def backtest(
        self, horizon: int = 1, level: float = 0.95, *, back_transform: bool = False
    ) -> PlottedTable:
        """Forecast past rows, each from what was known `horizon` steps before it.

        The fit needs `time`. The first few rows of each series, which had too little past, are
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
        timeline = Timeline.of(self._fitted, "`backtest`")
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

        The fit needs `time`. Where time is the only predictor, `plot()` needs no rows.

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

    @public
    def monitor(self, labelled: Any, level: float = 0.99) -> PlottedTable:
        """Test, as each row arrives, whether the errors are still like the fit's.

        If they are, the chance that the alarm ever rings is at most 1 − `level`, however long
        the watch. For that, a fit by any method but split is repeated on a random half of its rows.

        Parameters
        ----------
        labelled : DataFrame
            All rows since the fit, with their responses, in their order of arrival. Incomplete
            ones are left out.
        level : float, default 0.99

        Returns
        -------
        PlottedTable
            Each row's `pvalue`, which is small for a large error; the `martingale`, which is the
            evidence so far; and `alarm`, which is true from the row at which that first reaches
            1/(1 − `level`). It has a `plot()`.

        References
        ----------
        Vovk, Petej, Nouretdinov, Ahlberg, Carlsson and Gammerman (2021), "Retrain or not retrain:
        conformal test martingales for change-point detection", Conformal and Probabilistic
        Prediction and Applications.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> new = cs.designs.linear.draw(300, seed=2)
        >>> bool(fit.monitor(new)["alarm"].any())
        False
        >>> bool(fit.monitor(new.assign(y=new["y"] + 2))["alarm"].any())
        True
        """
        return monitor(self._fitted, as_frame(labelled, "labelled"), miscoverage(level))
