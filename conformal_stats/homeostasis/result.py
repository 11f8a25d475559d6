"""Why a wrong model's intervals still cover, or are about to stop."""

from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import EVERY_ROW, Floats, Mask, Picks, thinned
from conformal_stats.display.checks import draw_cancellation, draw_chances
from conformal_stats.display.summary import Summary, percent
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall, restore_fitted
from conformal_stats.homeostasis.bias_and_shift import Noiseless
from conformal_stats.homeostasis.diagnosis import Diagnosis, Findings
from conformal_stats.homeostasis.summary import (
    Remedy,
    checks_table,
    summarise,
    try_reweighting,
    wants_reweighting,
)
from conformal_stats.reading.reader import Cases
from conformal_stats.storage import Stored

# Enough rows for the three digits of a summary, and for a plot.
_SAMPLE_ROWS = 20_000


class Truth(NamedTuple):
    """The reference's `means` at those of the fit's rows that it `kept`."""

    kept: Mask
    means: Floats


class Known(NamedTuple):
    """The costly parts of a result, as they were stored."""

    columns: dict[str, Floats]
    remedy: Remedy | None


class Pending(NamedTuple):
    """What the costly parts follow from, when they are first asked for.

    `frame` is a copy of the new rows, where reweighting for them is to be tried.
    """

    means: Floats
    frame: pd.DataFrame | None


def diagnose(
    fitted: FittedCall, frame: pd.DataFrame | None, reference: Any, alpha: Fraction
) -> "Homeostasis":
    """Work out `ConformalFit.homeostasis`, but for the parts that can wait to be asked for."""
    work = Diagnosis(fitted, frame, reference, alpha)
    findings = work.findings()
    target = work.frame.copy() if wants_reweighting(findings) else None
    return Homeostasis(
        fitted,
        work.cases,
        findings,
        chances=work.chances,
        truth=Truth(work.reference.kept, work.old_means),
        rest=Pending(work.new_means, target),
    )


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
        fitted: FittedCall,
        cases: Cases,
        findings: Findings,
        *,
        chances: Floats,
        truth: Truth,
        rest: Known | Pending,
    ) -> None:
        self._fitted = fitted
        self._cases = cases
        self._findings = findings
        self._chances = chances
        self._truth = truth
        self._rest = rest
        self._has_mean = not fitted.family.fit_is_label

    def __repr__(self) -> str:
        expected = percent(self.expected_coverage, 3) if len(self._chances) else "unknown"
        level = percent(self._findings.level)
        return f"<Homeostasis: {self.verdict}; expected coverage {expected} at level {level}>"

    @cached_property
    def _noiseless(self) -> Noiseless:
        return Noiseless(self._fitted.calibration, self._truth.kept, self._truth.means)

    def _columns_at(self, picks: Picks) -> dict[str, Floats]:
        """The table's columns, for some of the complete rows."""
        if isinstance(self._rest, Known):
            return {name: values[picks] for name, values in self._rest.columns.items()}
        columns = {}
        if self._has_mean:
            rows = self._cases.rows.take(picks)
            columns = self._noiseless.columns(rows, self._rest.means[picks])
        return columns | {"coverage": self._chances[picks]}

    @cached_property
    def _columns(self) -> dict[str, Floats]:
        return self._columns_at(EVERY_ROW)

    @cached_property
    def _sample(self) -> pd.DataFrame:
        if len(self._chances) <= _SAMPLE_ROWS:
            return pd.DataFrame(self._columns)
        return pd.DataFrame(self._columns_at(thinned(len(self._chances), _SAMPLE_ROWS)))

    @cached_property
    def _remedy(self) -> Remedy | None:
        if isinstance(self._rest, Known):
            return self._rest.remedy
        if self._rest.frame is None:
            return None
        return try_reweighting(self._fitted, self._findings, self._rest.frame)

    @property
    def table(self) -> pd.DataFrame:
        """For each new row: `bias`, the mean `shift`, their sum `net`, and two more.

        `percentile` is the mid-rank of −bias among the shifts, and `coverage` the chance that
        the row's interval covers if the reference is right. Several labels have only `coverage`.
        """
        return self._cases.table(self._columns)

    @property
    def expected_coverage(self) -> float:
        """The mean of the rows' chances of coverage. It needs no new responses."""
        return float(self._chances.mean()) if len(self._chances) else np.nan

    @property
    def widening(self) -> float:
        """The mean width of the fit's intervals over that of the reference's."""
        return self._findings.widening

    @property
    def checks(self) -> pd.DataFrame:
        """The `statistic`, `pvalue` and `passed` of `covariates`, `model` and `errors`.

        With new responses there is also `response`, and labels may have no `errors`. A test that
        could not be run has NaN, and has not passed.
        """
        return checks_table(self._findings)

    @property
    def verdict(self) -> str:
        """What protects coverage, if anything does.

        It is "response shifted", "no shift detected", "right model", "unprotected" or
        "undetermined".
        """
        return self._findings.verdict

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
        if not self._has_mean:
            raise ConformalError("Labels have no mean, and so no shifts. Look at `table` instead.")
        position = range(len(self._cases.index))[i]
        row = self._cases.take(np.array([position])).rows
        calibration = self._noiseless.calibration
        labels = self._fitted.cases.labels[self._truth.kept][calibration.scored]
        if len(row) == 0:
            return pd.Series(np.nan, labels, name="shift")
        if row.groups is not None:
            labels = labels[calibration.groups == row.groups[0]]
        shifts = self._noiseless.shifts_at(row) if len(labels) else np.empty(0)
        return pd.Series(shifts, labels, name="shift")

    def summary(self) -> Summary:
        """Say what coverage to expect and why, with what to do next.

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
        return summarise(
            self._fitted,
            self._findings,
            chances=self._chances,
            sample=self._sample,
            misses=self._noiseless.own_misses() if self._has_mean else None,
            remedy=self._remedy,
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw −bias over the new rows against the shifts, and the coverage that follows.

        Parameters
        ----------
        ax : pair of Axes, optional
            For several labels there is one panel, of the rows' chances of coverage.

        Returns
        -------
        array of Axes

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1))
        >>> len(fit.homeostasis(reference="y ~ z + w").plot())
        2
        """
        if len(self._chances) == 0:
            raise ConformalError("There is nothing to plot, since no new row is complete.")
        findings = self._findings
        if not self._has_mean:
            return draw_chances(self._chances, findings.level, ax)
        misses = self._noiseless.own_misses()
        return draw_cancellation(
            self._sample,
            misses[thinned(len(misses), _SAMPLE_ROWS)],
            response=self._fitted.response,
            level=findings.level,
            noise=findings.noise,
            ax=ax,
        )

    def _state(self) -> dict[str, Any]:
        return {
            "fit": self._fitted.state(),
            "cases": self._cases.state(),
            "columns": self._columns,
            "facts": self._findings.state(),
            "truth": tuple(self._truth),
            "remedy": None if self._remedy is None else self._remedy.state(),
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "Homeostasis":
        remedy = Remedy.from_state(*state["remedy"]) if state.get("remedy") else None
        return cls(
            restore_fitted(state["fit"]),
            Cases.from_state(state["cases"]),
            Findings.from_state(state["facts"]),
            chances=state["columns"]["coverage"],
            truth=Truth(*state["truth"]),
            rest=Known(state["columns"], remedy),
        )
