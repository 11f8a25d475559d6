"""Where a response falls in a predictive distribution: the envelope, the curve and p-values."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.errors import check_choice
from conformal_stats.prediction import grids
from conformal_stats.prediction.masses import is_ordered
from conformal_stats.prediction.predicted_rows import PredictedRows

# The method of the ranks that answers each alternative.
_ALTERNATIVES = {"two-sided": "pv", "greater": "q_minus", "less": "less"}


class Envelope:
    """The questions that a predictive distribution answers by counting atoms."""

    _predicted: PredictedRows

    def _ask(self, question: str, y: Any) -> pd.Series:
        y = self._predicted.responses(y)
        rows = np.flatnonzero(~np.isnan(y))
        answers = np.full(len(y), np.nan)
        answers[rows] = getattr(self._predicted.ranks(rows, y[rows]), question)()
        return self._predicted.cases.series(answers, question)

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
        return self._ask("q_minus", y)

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
        return self._ask("q", y)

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
        return self._ask("q_plus", y)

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
        return self._ask("pv", y)

    def pvalue(self, y: Any, alternative: str = "two-sided") -> pd.Series:
        """Test that the new response is `y`.

        With jackknife+ and cv+, the type I error of a test at α is bounded by about 2α. To test
        fitted rows, ask `fit.distribution()` without rows, which holds each out.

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
        return self._ask(question, y).rename("pvalue")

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
        return self._ask("cdf", y)

    def survival(self, t: Any) -> pd.Series:
        """The chance of exceeding t, which is 1 − `cdf`.

        For censored times it rests on the model's guess past the follow-up that the summary gives.

        Parameters
        ----------
        t : float or array_like
            One time, or one for each row.

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).survival(3).item()
        0.25
        """
        return (1 - self.cdf(t)).rename("survival")

    def curve(self, y: Any = None) -> pd.DataFrame:
        """Tabulate the envelope and the predictive curve over a grid.

        Parameters
        ----------
        y : array_like, optional
            One grid for all rows. By default each row gets one that spans its distribution.

        Returns
        -------
        DataFrame
            `row` (the index label), `y`, `q_minus`, `q`, `q_plus` and `pv`. Labels without an
            order have `pv` alone.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).curve([1, 2.5])
           row    y  q_minus      q  q_plus   pv
        0    0  1.0      0.4  0.125     0.0  0.8
        1    0  2.5      0.6  0.500     0.4  1.0
        """
        predicted = self._predicted
        cases = predicted.cases
        if y is None:
            positions, values = predicted.grids()
        else:
            positions, values = grids.shared(len(cases.index), np.ravel(predicted.units.read(y)))
        known = cases.complete[positions] & ~np.isnan(values)
        place_among_complete = np.cumsum(cases.complete) - 1
        ranks = predicted.ranks(place_among_complete[positions[known]], values[known])
        columns = {
            "row": cases.index.to_flat_index()[positions],
            "y": predicted.units.named(values),
        }
        questions = (
            ("q_minus", "q", "q_plus", "pv") if is_ordered(predicted.distribution) else ("pv",)
        )
        for question in questions:
            columns[question] = np.full(len(values), np.nan)
            columns[question][known] = getattr(ranks, question)()
        return pd.DataFrame(columns, copy=False)
