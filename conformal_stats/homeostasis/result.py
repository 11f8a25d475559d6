"""Why a wrong model's intervals still cover, or are about to stop."""

from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import EVERY_ROW, Floats, Mask, Picks, thinned
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import Complement, chances_of
from conformal_stats.core.scores.residual import ResidualModel
from conformal_stats.display.checks import draw_cancellation, draw_chances
from conformal_stats.display.summary import Summary, percent
from conformal_stats.errors import ConformalError, held_warnings, listing, warn
from conformal_stats.fitting.fitted import FittedCall, restore_fitted
from conformal_stats.homeostasis.bias_and_shift import Noiseless
from conformal_stats.homeostasis.checks import (
    FEWEST_ROWS,
    Check,
    Comparison,
    Drawn,
    Findings,
    LeftOut,
    ObservedCoverage,
    Unfitted,
    check_errors,
    check_model,
    check_response,
    compare_covariates,
    effective_rows,
    refuse_new_levels,
    shared_variables,
    verdict,
    warn_if_inestimable,
)
from conformal_stats.homeostasis.misses import FEWEST_MISSES, Foreseen, foresee
from conformal_stats.homeostasis.reference import (
    Regressors,
    chances_of_intervals,
    chances_of_sets,
    learn_reference,
    omitted_columns,
)
from conformal_stats.homeostasis.summary import (
    Remedy,
    checks_table,
    summarise,
    try_reweighting,
    wants_reweighting,
)
from conformal_stats.prediction.audit import Audit, Judged, related_columns, survey_weights
from conformal_stats.prediction.dependence import Number, ScoreTest, fitted_variable
from conformal_stats.prediction.evaluation import clusters_in
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.reading.reader import Cases
from conformal_stats.shift.balance import SIZE, Variables, encode
from conformal_stats.storage import Stored

# --------------------------------------------------------------------------------------------------
# The diagnostic, worked out for one fit, one reference and some new rows.

# Enough new rows to compare two mean widths.
_WIDTH_ROWS = 20_000
# Enough fitted rows to show any change of spread that matters.
_ERROR_ROWS = 50_000
# The checks of the model need this many rows beyond the reference's degrees of freedom.
_SPARE_ROWS = 5


class Diagnosis:
    """The work behind a `Homeostasis`. Without `frame`, the new rows are the fitted ones.

    `old` and `new` are the fitted and the new rows that the reference can read too, as the fit
    reads them, and `cases` labels the new ones. `new_for_reference` is the reference's reading.
    """

    def __init__(
        self, fitted: FittedCall, frame: pd.DataFrame | None, reference: Any, alpha: Fraction
    ) -> None:
        self.fitted = fitted
        self.family = fitted.family
        self.alpha = alpha
        self.has_new = frame is not None
        self.frame = fitted.frame if frame is None else frame
        cases = fitted.cases if frame is None else fitted.reader.read(frame)
        refuse_new_levels(cases.rows)
        if self.has_new:
            warn_if_inestimable(fitted, cases)
        self.related = related_columns(fitted, self.frame, SIZE)
        self.is_given = reference is not None
        self.omitted = [] if self.is_given else omitted_columns(fitted, self.frame, self.related)
        with held_warnings() as messages:
            self.reference = learn_reference(fitted, reference, self.omitted)
            its_cases = self.reference.cases if frame is None else self.reference.read(frame, cases)
        # The default reference is ours, so its troubles are not the user's.
        if self.is_given:
            for message in messages:
                warn(message)
        refuse_new_levels(its_cases.rows)
        self.new_for_reference = its_cases.rows
        self.cases = cases.narrowed(its_cases.complete)
        self.new = self.cases.rows
        self.old = fitted.cases.narrowed(self.reference.cases.complete).rows
        self.old_positions = np.flatnonzero(self.reference.cases.complete)
        self.new_positions = np.flatnonzero(self.cases.complete)
        self.variables = self._encode_variables()
        new_rows = (self.frame, self.new_positions)
        self.shared = shared_variables(fitted, new_rows, self.variables.names)
        distribution = fitted.distribution(self.new)
        self.support = distribution.support
        self.bounds = warned_bounds(fitted, distribution, self.cases, alpha)
        # For several labels, these are the probabilities of each.
        self.old_means = self._means(self.reference.rows)
        self.new_means = self._means(self.new_for_reference)
        self.draws = fitted.score.draws(self.old, self.reference.y)

    def _encode_variables(self) -> Variables:
        fitted = self.fitted
        unseen = [name for name in fitted.scope.lost if name in self.frame.columns]
        if unseen:
            warn(
                f"This fit was loaded from a pickle, which lacks {listing(unseen)}, so a shift "
                "there goes unseen. Give it the whole data again, with fit.update(data=...)."
            )
        named = [*fitted.reader.predictors, *(self.reference.variables or [])]
        names = list(dict.fromkeys([*named, *self.related]))
        old = (fitted.frame, self.old_positions)
        new = (self.frame, self.new_positions)
        return encode(fitted.reader, names, old, new)

    def _means(self, rows: Rows) -> Floats:
        return self.family.expected(self.reference.fit.mean(rows), rows)

    @property
    def _old_regressors(self) -> Regressors:
        values = self.variables.values[: len(self.old)]
        return Regressors(values, self.variables.numeric, self.old_means)

    @property
    def _new_regressors(self) -> Regressors:
        values = self.variables.values[len(self.old) :]
        return Regressors(values, self.variables.numeric, self.new_means)

    @cached_property
    def _errors(self) -> Floats:
        """The reference's errors at the fitted rows, under the fit's score."""
        reference = self.reference
        if self.draws is not None:
            return reference.model.locate(reference.rows).score(reference.y, self.draws)
        model = self.fitted.calibration.model
        residuals = reference.y - self.old_means
        if isinstance(model, ResidualModel):
            return residuals / model.unit(self.old, self.old_means)
        located = model.locate(self.old)
        return located.score(located.fit + residuals)

    @cached_property
    def _audit(self) -> Audit:
        bounds = self.fitted.distribution(None).interval(self.alpha, None)
        return Audit(Judged.held_out(self.fitted), bounds, self.alpha)

    @cached_property
    def _misses(self) -> int | None:
        return None if self.is_given else int(np.count_nonzero(~self._audit.covered))

    @cached_property
    def foreseen(self) -> Foreseen:
        """The record of misses speaks, unless a reference is given or the record is too thin."""
        if self._misses is None or self._misses < FEWEST_MISSES or len(self.new) == 0:
            return Foreseen(self._chances_by_reference())
        return foresee(self._audit, self.shared, self.new, self.bounds)

    def _chances_by_reference(self) -> Floats:
        reference = self.reference
        if self.family.has_labels:
            return chances_of_sets(chances_of(reference.fit, self.new_for_reference), self.bounds)
        if self.draws is None:
            errors = reference.pearson(reference.rows).score(reference.y)
            score_map: ScoreMap = reference.pearson(self.new_for_reference)
        else:
            errors = self._errors
            score_map = reference.model.locate(self.new_for_reference)
        # Residuals are smaller than errors, by the degrees of freedom spent.
        growth = np.sqrt(len(errors) / max(len(errors) - reference.freedom, 1))
        return chances_of_intervals(
            growth * errors,
            old=self._old_regressors,
            new=self._new_regressors,
            score_map=score_map,
            bounds=self.bounds,
            support=self.support,
        )

    @cached_property
    def _old_drawn(self) -> Drawn:
        weights = survey_weights(self.old)
        effective = effective_rows(len(self.old), self.old.clusters, weights)
        return Drawn(len(self.old), weights, effective)

    def _new_drawn(self, chosen: Mask) -> Drawn:
        """Some of the new rows, with the independent rows that they are worth."""
        count = int(chosen.sum())
        weights = survey_weights(self.new)
        if weights is not None:
            weights = weights[chosen] + 1e-100
        column = self.fitted.call.cluster
        if column is None or count == 0:
            return Drawn(count, weights, effective_rows(count, None, weights))
        if column not in self.frame.columns:
            # Take them to be clustered as the fitted rows were.
            share = self._old_drawn.effective / len(self.old)
            return Drawn(count, weights, max(count * share, 1.0))
        clusters = clusters_in(self.frame, column, self.new_positions[chosen])
        return Drawn(count, weights, effective_rows(count, clusters, weights))

    def _compare_covariates(self) -> Comparison:
        if not self.has_new:
            return Comparison(Check(), [])
        new = self._new_drawn(np.ones(len(self.new), dtype=bool))
        return compare_covariates(self.variables, self._old_drawn, new, self.old.clusters)

    def _check_model(self) -> dict[str, Check]:
        """The checks `model` and `errors`, which stay unrun where the rows are too few."""
        # A label's law follows from its probabilities, so its place in that law needs no check.
        has_errors = not self.family.has_labels or self.draws is None
        checks = {"model": Check()}
        if has_errors:
            checks["errors"] = Check()
        rows_needed = self.reference.freedom + _SPARE_ROWS
        if self._old_drawn.effective < FEWEST_ROWS or len(self.old) < rows_needed:
            return checks
        checks["model"] = check_model(self.fitted, self.reference, self.old)
        if has_errors:
            checks["errors"] = self._check_errors()
        return checks

    def _check_errors(self) -> Check:
        named = self.shared[: len(self.variables.names)]
        if not self.fitted.rule.has_distribution:
            # Such a rule learns each row's width, so what counts is y's place in its interval.
            rows = self.fitted.calibration.scored
            variables = [each.take(rows) for each in named]
            variables.append(fitted_variable(self.fitted, self._audit.judged.rows))
            return check_errors(self._audit.judged.test, variables)
        picks = thinned(len(self.old), _ERROR_ROWS)
        old = self.old.take(picks)
        rows = np.flatnonzero(self.reference.kept)[picks]
        variables = [each.take(rows) for each in named]
        variables.append(Number.rounded("mean", self.old_means[picks]))
        test = ScoreTest(
            self._errors[picks],
            clusters=old.clusters,
            weights=survey_weights(old),
            groups=old.groups,
        )
        return check_errors(test, variables)

    @cached_property
    def _new_responses(self) -> Floats:
        """The responses of the new rows, which need have none. NaN where one is unknown."""
        design = self.fitted.design
        if self.has_new and set(design.response_columns) <= set(self.frame.columns):
            try:
                return design.response(self.frame)[self.cases.complete]
            except ConformalError as error:
                warn(f"The new responses are not checked, since they cannot be read. {error}")
        return np.full(len(self.new), np.nan)

    def _observe(self) -> ObservedCoverage:
        known = ~np.isnan(self._new_responses)
        if not known.any():
            return ObservedCoverage(0, 0)
        covered = self.bounds.covers(np.where(known, self._new_responses, 0.0))[known]
        new = self._new_drawn(known)
        return ObservedCoverage(
            float(np.average(covered, weights=new.weights)) * new.rows, new.rows
        )

    def _check_response(self, observed: ObservedCoverage) -> Check:
        known = ~np.isnan(self._new_responses)
        new = self._new_drawn(known)
        expected = float(np.average(self.foreseen.chances[known], weights=new.weights))
        owed = min(float(1 - self.alpha), expected)
        scored_share = len(self.fitted.calibration.scored) / len(self.fitted.y)
        old_effective = self._old_drawn.effective * scored_share
        return check_response(observed.coverage, owed, new.effective, old_effective)

    def _unnamed_variables(self) -> list[str]:
        if self.reference.variables is None:
            return []
        named = {*self.fitted.reader.predictors, *self.reference.variables}
        return [str(name) for name in self.variables.names if name not in named]

    def _mean_widths(self) -> tuple[float, float]:
        """The mean width of the fit's intervals and of the reference's, on the same new rows."""
        if len(self.new) == 0:
            return np.nan, np.nan
        sample = thinned(len(self.new), _WIDTH_ROWS)
        calibration = self.reference.calibration
        rule = self.fitted.procedure.rule(calibration)
        distribution = calibration.distribution(self.new_for_reference.take(sample), rule)
        of_reference = distribution.interval(self.alpha, None)
        return float(self.bounds.widths[sample].mean()), float(of_reference.widths.mean())

    @property
    def _is_even(self) -> bool:
        """Whether a right model's errors can be free of x.

        A discrete response's cannot, unless each is given a place in its law.
        """
        if not self.family.discrete:
            return True
        ranks_by_chance = isinstance(self.fitted.calibration.held, Complement)
        return self.draws is not None and not ranks_by_chance and not self.fitted.reader.is_by_class

    def findings(self) -> Findings:
        """Run the checks, and reach the verdict."""
        reference = self.reference
        comparison = self._compare_covariates()
        checks = {"covariates": comparison.check} | self._check_model()
        observed = self._observe()
        if observed.known:
            checks["response"] = self._check_response(observed)
        width, reference_width = self._mean_widths()
        noise = np.nan if self.family.fit_is_label else np.std(reference.y - self.old_means)
        return Findings(
            level=float(1 - self.alpha),
            has_new=self.has_new,
            reference=reference.name,
            reference_given=self.is_given,
            verdict=verdict(checks, is_even=self._is_even, reference_given=self.is_given),
            checks=checks,
            variables=[str(name) for name in self.variables.names],
            unnamed=self._unnamed_variables(),
            moved=comparison.moved,
            unfitted=Unfitted.among(self.shared, len(self.fitted.y)),
            omitted=[str(each.name) for each in self.omitted],
            misses=self._misses,
            limits=self.foreseen.limits,
            width=width,
            reference_width=reference_width,
            observed=observed,
            left_out=LeftOut(int((~reference.kept).sum()), int((~self.cases.complete).sum())),
            noise=float(noise),
        )


# --------------------------------------------------------------------------------------------------
# The result that users hold.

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
        chances=work.foreseen.chances,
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
        the row's interval covers. Several labels have only `coverage`.
        """
        return self._cases.table(self._columns)

    @property
    def expected_coverage(self) -> float:
        """The mean of the rows' chances of coverage. It needs no new responses.

        It comes from the record of held-out misses, or from a `reference` if one is given.
        """
        if len(self._chances) == 0:
            return np.nan
        return float(np.average(self._chances, weights=survey_weights(self._cases.rows)))

    @property
    def expected_limits(self) -> tuple[float, float]:
        """95% limits for the share of the new rows that will be covered.

        They are NaN if a `reference` is given, or if under 10 held-out rows were missed.
        """
        return self._findings.limits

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
            expected=self.expected_coverage,
            rows=len(self._chances),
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
