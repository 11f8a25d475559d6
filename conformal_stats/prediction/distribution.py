"""Predictive distributions, one for each new row."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.blocks import members
from conformal_stats.core.forecast import Forecast, Ranks
from conformal_stats.core.ranks import as_fraction, miscoverage
from conformal_stats.data.values import as_numbers, per_row
from conformal_stats.display import curves
from conformal_stats.errors import ConformalError, check_choice, public
from conformal_stats.model.cases import Cases
from conformal_stats.model.source import HasSource, source_of
from conformal_stats.prediction import grids
from conformal_stats.prediction.intervals import set_columns, warned_bounds
from conformal_stats.storage import Stored

_ALTERNATIVES = {"two-sided": Ranks.pv, "greater": Ranks.q_minus, "less": Ranks.less}
_MOST_PANELS = 12


class PredictiveDistribution(Stored, kind="distribution"):
    """One conformal predictive distribution for each new row. Made by `fit.distribution`.

    Wherever a method takes `y`, give a number or one number per row, and get a Series on the
    rows' index. ``dist[i]`` and ``dist[i:j]`` pick rows by position.

    Examples
    --------
    >>> data = pd.DataFrame({"y": [1, 2, 3, 4, 5, 6, 7, 8, 9]})
    >>> dist = cs.conformal("y ~ 1", data).distribution(data.head(1))
    >>> dist.q_plus(3).item(), dist.q_minus(3).item(), dist.pv(3).item()
    (0.2, 0.4, 0.8)
    """

    def __init__(self, predictor: HasSource, cases: Cases) -> None:
        self._predictor = predictor
        self._source = source_of(predictor)
        self._fitted = self._source.fitted
        self._cases = cases

    @cached_property
    def _forecast(self) -> Forecast:
        return self._source.forecast(self._cases)

    def __len__(self) -> int:
        return len(self._cases.index)

    def __getitem__(self, rows: Any) -> "PredictiveDistribution":
        if isinstance(rows, int | np.integer | slice):
            picked = range(len(self))[rows]
            positions = np.array(picked, dtype=np.intp, ndmin=1)
        else:
            positions = np.arange(len(self))[np.asarray(rows)]
        return PredictiveDistribution(self._predictor, self._cases.take(positions))

    def __iter__(self) -> Iterator["PredictiveDistribution"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        fitted, rows = self._fitted, f"{len(self):,} row{'s' * (len(self) != 1)}"
        basis = f"{fitted.method.name} on {len(fitted.calibration.scores):,} scores"
        return f"<PredictiveDistribution of {fitted.response}: {rows}, {basis}>"

    def _numbers(self, values: Any, argument: str) -> Floats:
        """One number for each complete row."""
        if pd.api.types.is_list_like(values):
            values = per_row(values, self._cases.index, argument)[self._cases.complete]
        labels = self._fitted.design.labels
        numbers = as_numbers(values, argument, labels if argument == "y" else None)
        return np.broadcast_to(numbers, len(self._cases.rows))

    def _ask(self, question: Callable[[Ranks], Floats], y: Any, name: str) -> pd.Series:
        y = self._numbers(y, "y")
        rows, answers = np.flatnonzero(~np.isnan(y)), np.full(len(y), np.nan)
        answers[rows] = question(self._forecast.ranks(rows, y[rows]))
        return self._cases.series(answers, name)

    def q_minus(self, y: Any) -> pd.Series:
        """The lower predictive distribution Q⁻, which is the larger of the two numbers.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series
            (atoms at or below y, plus 1)/(m + 1).

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1, 2]}).q_minus([2, 2.5]).tolist()
        [0.6, 0.6]
        """
        return self._ask(Ranks.q_minus, y, "q_minus")

    def q(self, y: Any) -> pd.Series:
        """The predictive distribution Q, which lies between Q⁺ and Q⁻.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series
            The share of atoms below y, with ties counted half.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1, 2]}).q([2, 2.5]).tolist()
        [0.375, 0.5]
        """
        return self._ask(Ranks.q, y, "q")

    def q_plus(self, y: Any) -> pd.Series:
        """The upper predictive distribution Q⁺, which is the smaller of the two numbers.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series
            (atoms below y)/(m + 1).

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1, 2]}).q_plus([2, 2.5]).tolist()
        [0.2, 0.4]
        """
        return self._ask(Ranks.q_plus, y, "q_plus")

    def pv(self, y: Any) -> pd.Series:
        """The predictive curve. The equal-tailed interval is where it exceeds 1 − level.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series
            min(1, 2 min(Q⁻, 1 − Q⁺)).

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1, 2]}).pv([0, 2.5]).tolist()
        [0.4, 1.0]
        """
        return self._ask(Ranks.pv, y, "pv")

    def pvalue(self, y: Any, alternative: str = "two-sided") -> pd.Series:
        """Test that the new response is `y`.

        With jackknife+ and cv+, the type I error of a test at α is bounded by about 2α.

        Parameters
        ----------
        y : float or array_like
        alternative : {"two-sided", "greater", "less"}, default "two-sided"
            What the response is, if not `y`. These give PV, Q⁻ and 1 − Q⁺.

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).pvalue(0, alternative="greater").item()
        0.2
        """
        question = _ALTERNATIVES[check_choice("alternative", alternative, _ALTERNATIVES)]
        return self._ask(question, y, "pvalue")

    def cdf(self, y: Any) -> pd.Series:
        """The distribution function of the atoms, each moved to the nearest possible response.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).cdf(3).item()
        0.75
        """
        return self._ask(Ranks.cdf, y, "cdf")

    def quantile(self, p: Any) -> pd.Series:
        """The ⌈pm⌉-th of the m atoms, moved to the nearest possible response.

        Parameters
        ----------
        p : float or array_like
            A probability from 0 to 1, or one per row.

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]}, "poisson")
        >>> fit.distribution({"id": [1]}).quantile(0.75).item()
        3.0
        """
        probabilities = self._numbers(p, "p")
        if not ((probabilities >= 0) & (probabilities <= 1)).all():
            raise ConformalError("`p` must be a probability from 0 to 1, such as 0.5.")
        if np.isscalar(p):
            probability = as_fraction(float(p))  # type: ignore[arg-type]
            return self._cases.series(self._forecast.quantile(probability), "quantile")
        distinct, codes = np.unique(probabilities, return_inverse=True)
        values, positions = np.empty(len(codes)), np.flatnonzero(self._cases.complete)
        for code, rows in members(codes):
            forecast = self._source.forecast(self._cases.take(positions[rows]))
            values[rows] = forecast.quantile(as_fraction(distinct[code]))
        return self._cases.series(values, "quantile")

    def median(self) -> pd.Series:
        """The quantile at 0.5.

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 9]}, "poisson")
        >>> fit.distribution({"id": [1]}).median().item()
        2.0
        """
        return self._cases.series(self._forecast.quantile(Fraction(1, 2)), "median")

    def crps(self, y: Any) -> pd.Series:
        """The continuous ranked probability score of `cdf` at the observed `y`. Less is better.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]}, "poisson")
        >>> fit.distribution({"id": [1]}).crps(2).item()
        0.375
        """
        return self._cases.series(self._forecast.crps(self._numbers(y, "y")), "crps")

    @public
    def interval(self, level: float = 0.95, interval: str | None = None) -> pd.DataFrame:
        """The same bounds as `predict` gives.

        Parameters
        ----------
        level : float, default 0.95
        interval : {"equal-tailed", "symmetric", "lower-bound", "upper-bound"}, optional

        Returns
        -------
        DataFrame
            `lower` and `upper`, with `size` and `labels` where the family has them.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": range(1, 20)})
        >>> fit.distribution({"id": [1]}).interval(level=0.8)
           lower  upper
        0    2.0   18.0
        """
        alpha = miscoverage(level)
        bounds = warned_bounds(self._fitted.reader, self._forecast, self._cases, alpha, interval)
        return self._cases.table(set_columns(self._fitted.reader, bounds))

    def curve(self, y: Any = None) -> pd.DataFrame:
        """Tabulate the envelope and the predictive curve over a grid.

        Parameters
        ----------
        y : array_like, optional
            One grid for all rows. By default each row gets one that spans its distribution.

        Returns
        -------
        DataFrame
            `row` (the index label), `y`, `q_minus`, `q`, `q_plus` and `pv`.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).curve([1, 2.5])
           row    y  q_minus      q  q_plus   pv
        0    0  1.0      0.4  0.125     0.0  0.8
        1    0  2.5      0.6  0.500     0.4  1.0
        """
        cases = self._cases
        if y is None:
            grids.check_size(len(self), 1 if self._fitted.family.discrete else grids.POINTS)
            positions, values = grids.spanning(self._forecast, cases)
        else:
            grids.check_size(len(self), np.size(y))
            grid = np.ravel(as_numbers(y, "y", self._fitted.design.labels))
            positions, values = np.repeat(np.arange(len(self)), len(grid)), np.tile(grid, len(self))
        known = cases.complete[positions] & ~np.isnan(values)
        rows = (np.cumsum(cases.complete) - 1)[positions[known]]
        ranks = self._forecast.ranks(rows, values[known])
        columns = {"row": cases.index.to_flat_index()[positions], "y": values}
        for name in ("q_minus", "q", "q_plus", "pv"):
            columns[name] = np.full(len(values), np.nan)
            columns[name][known] = getattr(ranks, name)()
        return pd.DataFrame(columns, copy=False)

    def _drawn(self, alpha: Fraction | None) -> curves.Curve:
        """A single row, ready to draw, with its set {PV > α} if asked."""
        forecast, fitted = self._forecast, self._fitted
        if len(self._cases.rows) == 0:
            raise ConformalError(f"Row {self._cases.index[0]} lacks a predictor, so has no curve.")
        ends = [np.nan, np.nan]
        if alpha is not None:
            bounds = warned_bounds(fitted.reader, forecast, self._cases, alpha, "equal-tailed")
            ends = [bounds.lower[0], bounds.upper[0]]
        y = grids.spanning(forecast, self._cases, points=800, holding=ends)[1]
        ranks = forecast.ranks(np.zeros(len(y), dtype=np.intp), y)
        return curves.Curve(
            y,
            ranks.pv(),
            fitted.family.discrete,
            ends[0],
            ends[1],
            forecast.quantile(Fraction(1, 2))[0],
            (ranks.q_minus(), ranks.q(), ranks.q_plus()),
            fitted.response,
            fitted.design.labels,
        )

    @public
    def plot(self, kind: str = "pv", level: float = 0.95, ax: Any = None) -> Any:
        """Draw each row's predictive curve or envelope, with the equal-tailed set marked.

        Parameters
        ----------
        kind : {"pv", "envelope"}, default "pv"
            The predictive curve, a bar chart for counts; or Q⁻, Q and Q⁺.
        level : float, default 0.95
        ax : Axes or array of Axes, optional
            One for each row.

        Returns
        -------
        Axes, or an array of them for up to 12 rows

        Examples
        --------
        >>> data = cs.designs.linear.draw(200, seed=1)
        >>> cs.conformal("y ~ z + w", data).distribution(data)[0].plot("envelope").get_xlabel()
        'y'
        """
        check_choice("kind", kind, curves.KINDS)
        if not 0 < len(self) <= _MOST_PANELS:
            raise ConformalError(
                f"plot() draws 1 to {_MOST_PANELS} rows, and this has {len(self):,}. "
                "Pick some, as with dist[0] or dist[:6]."
            )
        drawn = [row._drawn(miscoverage(level)) for row in self]
        return curves.draw_rows(drawn, list(self._cases.index), kind, level, ax)

    def _state(self) -> dict[str, Any]:
        return {"source": self._predictor, "cases": self._cases.state()}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "PredictiveDistribution":
        return cls(state["source"], Cases.from_state(state["cases"]))
