"""Why a wrong model's intervals still cover, or are about to stop."""

from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.display.diagnostics import draw_cancellation
from conformal_stats.display.summary import Summary, percent
from conformal_stats.errors import ConformalError
from conformal_stats.homeostasis.cancellation import without_noise
from conformal_stats.homeostasis.diagnosis import Diagnosis
from conformal_stats.homeostasis.summary import summarise
from conformal_stats.model.cases import Cases
from conformal_stats.model.fitted import Fitted, restore_fitted
from conformal_stats.storage import Stored


def diagnose(
    fitted: Fitted, frame: pd.DataFrame | None, reference: Any, alpha: Fraction
) -> "Homeostasis":
    work = Diagnosis(fitted, frame, reference, alpha)
    outcomes = work.run_checks()
    checks = {name: (c.statistic, c.pvalue, c.passed) for name, c in outcomes.items()}
    facts = work.facts(outcomes) | {"checks": checks}
    truth = work.reference.kept, work.old_truth.mean
    result = Homeostasis(fitted, work.cases, work.columns(), facts, truth)
    result._noiseless = work.noiseless
    return result


class Homeostasis(Stored, kind="homeostasis"):
    """The breakdown of a fit's error into bias and shift. Made by `fit.homeostasis`.

    A wrong model misses the true mean of a new row by its *bias*. Each calibration row's score
    carries that row's own miss back as a *shift*. Coverage survives while −bias looks like one
    more shift.

    Examples
    --------
    >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1))
    >>> fit.homeostasis(cs.designs.linear.draw(300, seed=2), reference="y ~ z + w")
    <Homeostasis: no shift detected; expected coverage 96.1% at level 95%>
    """

    def __init__(
        self,
        fitted: Fitted,
        cases: Cases,
        columns: dict[str, Floats],
        facts: dict[str, Any],
        truth: tuple[Mask, Floats],
    ) -> None:
        self._fitted, self._cases, self._columns = fitted, cases, columns
        self._facts, self._truth = facts, truth

    @cached_property
    def _noiseless(self) -> Calibration:
        return without_noise(self._fitted.calibration, *self._truth)

    def __repr__(self) -> str:
        expected = percent(self.expected_coverage, 3) if len(self._cases.rows) else "unknown"
        coverage = f"{expected} at level {percent(self._facts['level'])}"
        return f"<Homeostasis: {self.verdict}; expected coverage {coverage}>"

    @property
    def table(self) -> pd.DataFrame:
        """For each new row: `bias`, the mean `shift`, their sum `net`, and two more.

        `percentile` is the mid-rank of −bias among the shifts, and `coverage` the chance that
        the row's interval covers if the reference is right.
        """
        return self._cases.table(self._columns)

    @property
    def expected_coverage(self) -> float:
        """The mean of the rows' chances of coverage. It needs no new responses."""
        chances = self._columns["coverage"]
        return float(chances.mean()) if len(chances) else np.nan

    @property
    def widening(self) -> float:
        """The mean width of the fit's intervals over that of the reference's."""
        with np.errstate(all="ignore"):
            return float(np.divide(self._facts["width"], self._facts["reference_width"]))

    @property
    def checks(self) -> pd.DataFrame:
        """The tests of `covariates`, `model` and `errors`: `statistic`, `pvalue` and `passed`.

        A test that could not be run has NaN, and has not passed.
        """
        columns = ["statistic", "pvalue", "passed"]
        return pd.DataFrame.from_dict(self._facts["checks"], "index", columns=columns)

    @property
    def verdict(self) -> str:
        """One of "no shift detected", "right model", "unprotected" and "undetermined"."""
        return str(self._facts["verdict"])

    def shifts(self, i: int) -> pd.Series:
        """The shift of every calibration row, for one new row.

        Parameters
        ----------
        i : int
            The new row's position.

        Returns
        -------
        Series
            Indexed by calibration row. With `by`, only the rows of the same group count.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1))
        >>> result = fit.homeostasis(reference="y ~ z + w")
        >>> bool(np.isclose(result.shifts(0).mean(), result.table["shift"].iloc[0]))
        True
        """
        rows = self._cases.take(np.array([range(len(self._cases.index))[i]])).rows
        method = self._noiseless
        labels = self._fitted.cases.labels[self._truth[0]][method.scored]
        if len(rows) == 0:
            return pd.Series(np.nan, labels, name="shift")
        if rows.groups is not None:
            labels = labels[method.groups == rows.groups[0]]
        atoms = method.atoms(rows)
        shifts = atoms.matrix(np.array([0]))[0] - atoms.centre[0] if len(labels) else np.empty(0)
        return pd.Series(shifts, labels, name="shift")

    def summary(self) -> Summary:
        """Give the breakdown in words and numbers, with what to do next.

        Returns
        -------
        Summary
            With the tables `breakdown` and `checks`.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1))
        >>> list(fit.homeostasis(reference="y ~ z + w").summary().breakdown.index)
        ['bias', 'shift', 'net', 'percentile', 'coverage']
        """
        return summarise(self._fitted, self._facts, self.table.dropna(), self.checks, self.widening)

    def plot(self, ax: Any = None) -> Any:
        """Draw −bias over the new rows against the shifts, and the coverage that follows.

        Parameters
        ----------
        ax : pair of Axes, optional

        Returns
        -------
        array of two Axes

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1))
        >>> len(fit.homeostasis(reference="y ~ z + w").plot())
        2
        """
        facts, table = self._facts, self.table.dropna(subset="bias")
        if table.empty:
            raise ConformalError("There is nothing to plot, since no new row is complete.")
        response = self._fitted.response
        return draw_cancellation(
            table, facts["shifts"], response, facts["level"], facts["noise"], ax
        )

    def _state(self) -> dict[str, Any]:
        parts = {"columns": self._columns, "facts": self._facts, "truth": self._truth}
        return {"fit": self._fitted.state(), "cases": self._cases.state(), **parts}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "Homeostasis":
        fitted, cases = restore_fitted(state["fit"]), Cases.from_state(state["cases"])
        return cls(fitted, cases, state["columns"], state["facts"], state["truth"])
