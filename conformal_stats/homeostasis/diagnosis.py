"""The homeostasis diagnostic, worked out for one fit, one reference and some new rows."""

from dataclasses import dataclass, field, fields
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask, row_products, thinned
from conformal_stats.core.atoms.pool import rank_among
from conformal_stats.core.distribution import Bounds, Rule
from conformal_stats.core.families.family import Support
from conformal_stats.core.maps import LocationScale, ScoreMap
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import Complement, chances_of
from conformal_stats.core.scores.residual import ResidualModel
from conformal_stats.data.columns import read_labels
from conformal_stats.errors import ConformalError, held_warnings, listing, warn
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.homeostasis.checks import (
    FEWEST_ROWS,
    Check,
    Comparison,
    Regressors,
    check_model,
    check_response,
    check_spread,
    compare_covariates,
    constant_until_now,
    effective_rows,
    model_spread,
)
from conformal_stats.homeostasis.reference import learn_reference
from conformal_stats.prediction.intervals import label_members, warned_bounds
from conformal_stats.reading.reader import Cases
from conformal_stats.shift.balance import SIZE, Variables, encode, telling_columns

# --------------------------------------------------------------------------------------------------
# The chance that a response falls in its interval, if the reference is right.

# A working law has a spread of its own. Plain residuals get one on weaker evidence.
_SIZE_FOR_RESIDUALS = 0.05


def chances_of_intervals(
    errors: Floats,
    *,
    old: Regressors,
    new: Regressors,
    score_map: ScoreMap,
    bounds: Bounds,
    support: Support,
) -> Floats:
    """The share of the `errors`, rescaled for each new row, that would land in its interval."""
    size = _SIZE_FOR_RESIDUALS if isinstance(score_map, LocationScale) else SIZE
    spread_at = model_spread(errors, old, size)
    noise = np.sort(errors / spread_at(old))
    spread = spread_at(new)
    # Noise that would leave the support lands on its edge, and a count owns half a unit each way.
    has_floor = bounds.lower > support.lowest
    has_ceiling = bounds.upper < support.highest
    lower = np.where(has_floor, bounds.lower, score_map.fit)
    upper = np.where(has_ceiling, bounds.upper, score_map.fit)
    if support.discrete:
        lower = lower - 0.5
        upper = upper + 0.5
    else:
        upper = np.nextafter(upper, np.inf)
    lowest_score = np.where(has_floor, score_map.threshold(lower), -np.inf)
    highest_score = np.where(has_ceiling, score_map.threshold(upper), np.inf)
    count_below = rank_among(noise, lowest_score / spread)
    count_at_or_below = rank_among(noise, highest_score / spread, inclusive=True)
    return (count_at_or_below - count_below) / len(noise)


def chances_of_sets(probabilities: Floats, bounds: Bounds) -> Floats:
    """The total probability of the labels in each row's set."""
    members = label_members(bounds, probabilities.shape[1])
    return row_products(probabilities, members)


# --------------------------------------------------------------------------------------------------
# What the diagnostic found, as plain values, and the verdict that follows from its checks.

RESPONSE_SHIFTED = "response shifted"
UNDETERMINED = "undetermined"
NO_SHIFT = "no shift detected"
UNPROTECTED = "unprotected"
RIGHT_MODEL = "right model"


class ObservedCoverage(NamedTuple):
    """How many new rows are `covered`, of those whose response is `known`."""

    covered: int
    known: int

    @property
    def coverage(self) -> float:
        return self.covered / self.known


class LeftOut(NamedTuple):
    """How many rows lack a value that the fit or the reference needs."""

    fitted: int
    new: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Findings:
    """All that the summary and the plot show, beside the table."""

    level: float
    has_new: bool
    reference: str
    reference_given: bool
    verdict: str
    # By name. A check that has no meaning for the fit or the rows is absent.
    checks: dict[str, Check]
    # The variables that were compared, and those of them that neither formula has.
    variables: list[str]
    unnamed: list[str]
    # Each entry is a variable, or a pair whose link moved.
    moved: list[list[str]]
    # Columns that had one value in the fitted rows, and have others in the new ones.
    constant: list[str] = field(default_factory=list)
    width: float
    reference_width: float
    observed: ObservedCoverage
    left_out: LeftOut
    # The standard deviation of the responses about the reference.
    noise: float

    @property
    def widening(self) -> float:
        with np.errstate(all="ignore"):
            return float(np.divide(self.width, self.reference_width))

    def failed(self, check: str) -> bool:
        return check in self.checks and self.checks[check].failed

    def state(self) -> dict[str, Any]:
        return vars(self) | {
            "checks": {name: tuple(check) for name, check in self.checks.items()},
            "observed": tuple(self.observed),
            "left_out": tuple(self.left_out),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Findings":
        """Rebuild stored findings."""
        # States of format 1 lack some entries, and hold others that are worked out again.
        values = {each.name: state[each.name] for each in fields(cls) if each.name in state}
        values["checks"] = {name: Check(*check[:2]) for name, check in state["checks"].items()}
        values["observed"] = ObservedCoverage(*state["observed"])
        values["left_out"] = LeftOut(*state["left_out"])
        return cls(**values)


def verdict(checks: dict[str, Check], *, is_even: bool, reference_given: bool) -> str:
    """What protects coverage, by the first rule that applies.

    `is_even` says whether, under the fit's score, a right model's errors can be free of x.
    """
    if "response" in checks and checks["response"].failed:
        return RESPONSE_SHIFTED
    if not checks["covariates"].was_run:
        return UNDETERMINED
    if checks["covariates"].passed:
        return NO_SHIFT
    of_the_model = [checks[name] for name in ("model", "errors") if name in checks]
    if not is_even or any(check.failed for check in of_the_model):
        return UNPROTECTED
    if reference_given and all(check.passed for check in of_the_model):
        return RIGHT_MODEL
    return UNDETERMINED


# --------------------------------------------------------------------------------------------------
# The homeostasis diagnostic, worked out for one fit, one reference and some new rows.
#
# References
# ----------
# Xie and Zheng (2022), "Homeostasis phenomenon in conformal prediction and predictive distribution
# functions", International Journal of Approximate Reasoning 141.

# Enough new rows to compare two mean widths.
_WIDTH_ROWS = 20_000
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
        fitted.rule.require_distribution("`homeostasis`")
        fitted.check_question("`homeostasis`")
        self.fitted = fitted
        self.family = fitted.family
        self.alpha = alpha
        self.has_new = frame is not None
        self.frame = fitted.frame if frame is None else frame
        cases = fitted.cases if frame is None else fitted.reader.read(frame)
        _refuse_new_levels(cases.rows)
        if self.has_new:
            _warn_if_inestimable(fitted, cases)
        with held_warnings() as messages:
            self.reference = learn_reference(fitted, reference)
            its_cases = self.reference.cases if frame is None else self.reference.read(frame, cases)
        # The default reference is ours, so its troubles are not the user's.
        if self.reference.is_given:
            for message in messages:
                warn(message)
        _refuse_new_levels(its_cases.rows)
        self.new_for_reference = its_cases.rows
        self.cases = cases.narrowed(its_cases.complete)
        self.new = self.cases.rows
        self.old = fitted.cases.narrowed(self.reference.cases.complete).rows
        self.old_positions = np.flatnonzero(self.reference.cases.complete)
        self.new_positions = np.flatnonzero(self.cases.complete)
        self.variables = self._encode_variables()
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
        names = telling_columns(fitted, self.frame, self.reference.variables or [])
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
    def chances(self) -> Floats:
        """Each new row's chance of being covered, if the reference is right."""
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
    def _old_effective(self) -> float:
        return effective_rows(len(self.old), self.old.clusters)

    def _new_effective(self, chosen: Mask) -> float:
        """How many independent rows some of the new ones are worth."""
        count = int(chosen.sum())
        column = self.fitted.call.cluster
        if column is None:
            return count
        if column not in self.frame.columns:
            # Take them to be clustered as the fitted rows were.
            return max(count * self._old_effective / len(self.old), 1.0)
        codes = read_labels(self.frame, column).codes[self.new_positions[chosen]]
        return effective_rows(count, codes.astype(np.intp) + 1)

    def _compare_covariates(self) -> Comparison:
        if not self.has_new:
            return Comparison(Check(), [])
        new_effective = self._new_effective(np.ones(len(self.new), dtype=bool))
        return compare_covariates(self.variables, len(self.old), self.old.clusters, new_effective)

    def _check_model(self) -> dict[str, Check]:
        """The checks `model` and `errors`, which stay unrun where the rows are too few."""
        # A label's law follows from its probabilities, so its place in that law needs no check.
        has_errors = not self.family.has_labels or self.draws is None
        checks = {"model": Check()}
        if has_errors:
            checks["errors"] = Check()
        rows_needed = self.reference.freedom + _SPARE_ROWS
        if self._old_effective < FEWEST_ROWS or len(self.old) < rows_needed:
            return checks
        checks["model"] = check_model(self.fitted, self.reference, self.old)
        if has_errors:
            checks["errors"] = check_spread(self._errors, self._old_regressors, self.old.clusters)
        return checks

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
        covered = self.bounds.covers(np.where(known, self._new_responses, 0.0)) & known
        return ObservedCoverage(int(covered.sum()), int(known.sum()))

    def _check_response(self, observed: ObservedCoverage) -> Check:
        known = ~np.isnan(self._new_responses)
        owed = min(float(1 - self.alpha), float(self.chances[known].mean()))
        scored_share = len(self.fitted.calibration.scored) / len(self.fitted.y)
        return check_response(
            observed.coverage, owed, self._new_effective(known), self._old_effective * scored_share
        )

    def _constant_columns(self) -> list[str]:
        if not self.has_new:
            return []
        old = self.fitted.frame
        responses = self.fitted.design.response_columns
        shared = [name for name in old.columns if name in self.frame and name not in responses]
        return constant_until_now(shared, old, self.old_positions, self.frame, self.new_positions)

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
        distribution = self.reference.calibration.distribution(
            self.new_for_reference.take(sample), Rule()
        )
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
            reference_given=reference.is_given,
            verdict=verdict(checks, is_even=self._is_even, reference_given=reference.is_given),
            checks=checks,
            variables=[str(name) for name in self.variables.names],
            unnamed=self._unnamed_variables(),
            moved=comparison.moved,
            constant=self._constant_columns(),
            width=width,
            reference_width=reference_width,
            observed=observed,
            left_out=LeftOut(int((~reference.kept).sum()), int((~self.cases.complete).sum())),
            noise=float(noise),
        )


def _refuse_new_levels(rows: Rows) -> None:
    if "levels" in rows.roles and (rows.roles["levels"] < 0).any():
        raise ConformalError(
            "`homeostasis` cannot judge rows at new levels of a random term, whose effects no "
            "reference knows. Leave those rows out, or fit with `cluster` in place of that term."
        )


def _warn_if_inestimable(fitted: FittedCall, cases: Cases) -> None:
    """Warn of rows that `predict` would refuse. They stay, since they are the ones that moved."""
    count = len(cases.rows) - len(fitted.estimability.checked(cases, unseen="nan").rows)
    if count:
        warn(
            f"The fit cannot estimate the mean of {count:,} of the new rows, so their figures are "
            "arbitrary. fit.predict(new) names the cause."
        )
