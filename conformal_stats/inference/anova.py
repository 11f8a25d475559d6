"""What each term is worth: its test, and what leaving it out costs on held-out rows."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask, row_lengths, row_products
from conformal_stats.blocks import progress
from conformal_stats.core.distribution import Distribution, Observed
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.request import Grouping, Smooth
from conformal_stats.core.rows import Rows
from conformal_stats.data.frames import name_rows
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.errors import ConformalError, held_warnings, listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.procedure import settle
from conformal_stats.formula import FormulaDesign, Term, update_formula
from conformal_stats.inference.converted import all_reported_estimates, reported_estimates
from conformal_stats.inference.estimates import Estimates, Test, likelihood_of
from conformal_stats.prediction.evaluation import mean_with_error
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.predicting import residuals_of
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import learn_reader

# --------------------------------------------------------------------------------------------------
# Tests of terms, and of one fit within another.

# The roles that a likelihood depends on, and what users know them as.
_OF_RESPONSE = {"trials": "`trials`", "sampling": "`sampling`", "events": "status"}


class Hypothesis(NamedTuple):
    """That the `tested` columns have no effect, in the model without the `absent` ones."""

    tested: Mask
    absent: Mask


def containing(design: FormulaDesign, term: Term) -> list[Term]:
    """The interactions that hold a term."""
    return [other for other in design.terms if set(term.variables) < set(other.variables)]


def anova(fitted: FittedCall, kind: int | None) -> pd.DataFrame:
    """Test each term after the earlier ones (1), after all that do not hold it (2), or last."""
    if isinstance(kind, bool) or kind not in (None, 1, 2):
        raise ConformalError(
            f"type={kind!r} is not valid. Give 1 for R's anova, 2 for car's Anova, or none for "
            "R's drop1."
        )
    design = fitted.design
    terms = [term for term in design.terms if term.variables and not term.is_penalised]

    def columns_of(some: list[Term]) -> Mask:
        marks = np.zeros(len(design.names), dtype=bool)
        for term in some:
            marks[term.columns] = True
        return marks

    hypotheses = {}
    for place, term in enumerate(terms):
        absent = terms[place + 1 :] if kind == 1 else containing(design, term)
        if kind is not None or not absent:
            hypotheses[term.name] = Hypothesis(columns_of([term]), columns_of(absent))
    table = _table(fitted, hypotheses, as_drop1=kind is None)
    smooths = _smooth_tests(fitted)
    if not smooths:
        return table
    return pd.concat([table, Test.table(smooths)]) if hypotheses else Test.table(smooths)


def nested_anova(first: FittedCall, second: FittedCall) -> pd.DataFrame:
    """Test the smaller of two fits against the larger."""
    smaller, larger = sorted([first, second], key=_size)
    for fitted in (smaller, larger):
        reported_estimates(fitted, "`anova`")
    _check_same_rows(smaller, larger)
    _check_same_likelihood(smaller, larger)
    small = smaller.fitting.rows
    large = larger.fitting.rows
    if _smooths_and_ridge(smaller) != _smooths_and_ridge(larger):
        raise ConformalError(
            "The fits differ in their smooths or ridge, which have no such test. The larger's "
            "anova() tests each smooth, and cs.compare() judges their predictions."
        )
    zero = np.zeros(len(large))
    offset = small.plus_offset(zero) - large.plus_offset(zero)
    rank = find_basis(large.x).rank
    spans_more = find_basis(np.column_stack([large.x, small.x, offset])).rank > rank
    if spans_more or not _variances(smaller) <= _variances(larger):
        raise ConformalError(
            f"{smaller.formula!r} is not nested in {larger.formula!r}, so there is no test. "
            "Use cs.compare()."
        )
    name = f"{smaller.formula} against {larger.formula}"
    if _variances(smaller) != _variances(larger):
        return Test.table({name: _likelihood_ratio_test(smaller, larger)})
    if not _needs_wald(larger):
        learner = smaller.learner.afresh(larger.fit.family)
        pair = _deviance(learner, small, larger), _own_deviance(larger)
        return _deviance_tests(larger, {name: pair})
    if offset.any() or not set(smaller.design.names) <= set(larger.design.names):
        raise ConformalError(
            "These fits get a Wald test, for which the larger formula must hold each term of the "
            "smaller as it is. Add the further terms with update()."
        )
    added = ~np.isin(larger.design.names, smaller.design.names)
    return _table(larger, {name: Hypothesis(added, np.zeros_like(added))})


def _check_same_rows(first: FittedCall, second: FittedCall) -> None:
    """Name the rows that only one fit drops, and the columns whose gaps are the cause."""
    if np.array_equal(first.fitting.y, second.fitting.y):
        return
    if len(first.frame) != len(second.frame):
        raise ConformalError(
            f"The fits were given {len(first.frame):,} and {len(second.frame):,} rows, and a test "
            "needs the same ones. Make the second from the first, with update()."
        )
    is_lost = first.cases.complete != second.cases.complete
    if is_lost.any():
        gaps = {
            column: None
            for fitted in (first, second)
            for column in fitted.reader.columns
            if fitted.frame[column][is_lost].isna().any()
        }
        cause = f"gaps in {listing(list(gaps))}" if gaps else "a term that is missing there"
        remedy = f"data.dropna(subset={list(gaps)!r})" if gaps else "complete_rows"
        raise ConformalError(
            f"Only one of the fits drops {name_rows(first.frame.index, is_lost)}, for {cause}, and "
            f"a test needs the same rows. Fit both again with update(data={remedy})."
        )
    if not np.array_equal(first.fitting_positions, second.fitting_positions):
        raise ConformalError(
            "The fits set different rows aside for calibration, and a test needs the same ones. "
            "Give them one `method` and `seed`."
        )


def _check_same_likelihood(first: FittedCall, second: FittedCall) -> None:
    ours = first.fitting.rows
    theirs = second.fitting.rows
    are_same = {
        "family": first.family == second.family,
        "responses": np.array_equal(first.fitting.y, second.fitting.y),
        "`weights`": np.array_equal(ours.weights, theirs.weights),  # type: ignore[arg-type]
        "`cluster`": first.call.cluster == second.call.cluster,
    }
    for role, name in _OF_RESPONSE.items():
        are_same[name] = np.array_equal(ours.roles.get(role), theirs.roles.get(role))  # type: ignore[arg-type]
    for name, is_same in are_same.items():
        if not is_same:
            raise ConformalError(
                f"The fits differ in their {name}, so one cannot be tested within the other. Make "
                "the second from the first with update(), or use cs.compare()."
            )


def _size(fitted: FittedCall) -> tuple[int, int]:
    return find_basis(fitted.fitting.rows.x).rank, len(_variances(fitted))


def _smooths_and_ridge(fitted: FittedCall) -> set[str]:
    return {each.name for each in fitted.reader.penalties if not isinstance(each, Grouping)}


def _variances(fitted: FittedCall) -> set[tuple[frozenset[str], frozenset[str]]]:
    """The free variances and covariances of the random effects, each by its group and effects."""
    return {
        (frozenset(coder.name.split(":")), frozenset([first, second]))
        for coder in fitted.design.groupings
        for layout in coder.layouts.values()
        for first in layout.names
        for second in layout.names
    }


def _likelihood_ratio_test(smaller: FittedCall, larger: FittedCall) -> Test:
    """As in lme4. A variance of 0 is at the edge of its range, so the p-value errs high."""
    small = likelihood_of(smaller)
    large = likelihood_of(larger)
    if np.isnan(large.log):
        raise ConformalError(
            f"The test of a random term needs a likelihood, and this {larger.family.name} fit has "
            "none. Use cs.compare()."
        )
    df = int(np.subtract(_size(larger), _size(smaller)).sum())
    return Test.of(max(2 * (large.log - small.log), 0.0), df, np.inf)


def _needs_wald(fitted: FittedCall) -> bool:
    """A robust covariance has no likelihood, and a penalised fit's is not at its maximum."""
    return reported_estimates(fitted, "`anova`").is_robust or not fitted.learner.is_likelihood


def _table(
    fitted: FittedCall, hypotheses: dict[str, Hypothesis], *, as_drop1: bool = False
) -> pd.DataFrame:
    estimates = reported_estimates(fitted, "`anova`")
    if _needs_wald(fitted):
        return Test.table({name: _wald_test(estimates, each) for name, each in hypotheses.items()})
    rows = fitted.fitting.rows
    # As in R, a negative binomial's dispersion is held at that of the full model.
    learner = fitted.learner.afresh(fitted.fit.family)

    @cache
    def without(dropped: tuple[bool, ...]) -> _Deviance:
        if not any(dropped):
            return _own_deviance(fitted)
        return _deviance(learner, replace(rows, matrix=rows.x[:, ~np.array(dropped)]), fitted)

    pairs = {
        name: (without(tuple(tested | absent)), without(tuple(absent)))
        for name, (tested, absent) in hypotheses.items()
    }
    return _deviance_tests(fitted, pairs, as_drop1=as_drop1)


def _wald_test(estimates: Estimates, hypothesis: Hypothesis) -> Test:
    # The last entry serves the column −1, of a coefficient that multiplies none.
    return estimates.wald_test(*(np.append(each, False)[estimates.columns] for each in hypothesis))


class _Deviance(NamedTuple):
    value: float
    freedom: float


def _own_deviance(fitted: FittedCall) -> _Deviance:
    return _Deviance(fitted.fit.deviance(fitted.fitting.rows, fitted.fitting.y), fitted.fit.freedom)


def _deviance(learner: Learner, rows: Rows, fitted: FittedCall) -> _Deviance:
    with held_warnings():
        fit = learner.fit(rows, fitted.fitting.y)
    return _Deviance(fit.deviance(rows, fitted.fitting.y), fit.freedom)


def _deviance_tests(
    fitted: FittedCall, pairs: dict[str, tuple[_Deviance, _Deviance]], *, as_drop1: bool = False
) -> pd.DataFrame:
    """The fall in deviance over the dispersion that the coefficients' own tests use."""
    estimates = reported_estimates(fitted, "`anova`")
    scale = estimates.scale
    if as_drop1 and fitted.family.has_free_scale and fitted.call.inference is None and scale > 0:
        # R's `drop1` alone estimates the dispersion by the deviance.
        scale = _own_deviance(fitted).value / residuals_of(fitted).df
    assert not callable(estimates.degrees)
    tests = {}
    falls = []
    for name, (smaller, larger) in pairs.items():
        falls.append(max(smaller.value - larger.value, 0.0))
        df = round(larger.freedom - smaller.freedom)
        tests[name] = Test.of(falls[-1] / scale if scale > 0 else np.nan, df, estimates.degrees)
    table = Test.table(tests)
    return table.assign(sum_sq=falls) if fitted.family.is_least_squares else table


# --------------------------------------------------------------------------------------------------
# Tests that a smooth is 0.
#
# References
# ----------
# Wood (2013), "On p-values for smooth components of an extended generalized additive model",
# Biometrika 100.


def _smooth_tests(fitted: FittedCall) -> dict[str, Test]:
    smooths = [each for each in fitted.reader.penalties if isinstance(each, Smooth)]
    if not smooths:
        return {}
    estimates = all_reported_estimates(fitted, "`anova`")
    rows = fitted.fitting.rows
    information = fitted.fit.information(rows, fitted.fitting.y)
    if information is None or information.by_row is None:
        return {}
    # In these coordinates the information is I. This much is the rows', and the rest the penalty's.
    roots = information.by_row().roots.reshape(-1, estimates.model_root.shape[1])
    shares = roots.T @ roots
    # With F for the matrix of shrinkage, a smooth's rank is its part of the trace of 2F − F².
    lines = estimates.model_root / row_lengths(estimates.model_root)[:, None]
    ranks = row_products(lines @ (2 * shares - shares @ shares), np.linalg.pinv(lines, 1e-10).T)
    tests = {}
    for smooth in smooths:
        is_own = np.isin(estimates.columns, smooth.columns)
        values = rows.x[:, estimates.columns[is_own]]
        tests[smooth.name] = _smooth_test(estimates, is_own, values, ranks[is_own].sum(), shares)
    return tests


def _smooth_test(
    estimates: Estimates, is_own: Mask, columns: Floats, rank: float, shares: Floats
) -> Test:
    """Wald's, of the fitted curve along the `rank` directions in which it is least sure.

    Along the others the penalty has decided, and not the data. The last one counts in part.
    """
    if not (is_own.any() and estimates.scale > 0):
        return Test(rank)
    triangle = np.asarray(np.linalg.qr(columns, mode="r"))
    axes, sizes, contrasts = np.linalg.svd(triangle @ estimates.model_root[is_own], False)
    rank = min(max(round(rank, 3), 1), int(np.sum(sizes > 1e-7 * sizes[0])))
    count = math.ceil(rank)
    contrasts = contrasts[:count].T
    whitening = (axes[:, :count] / sizes[:count]).T @ triangle
    root = whitening @ estimates.root[is_own]
    covariance = root @ root.T
    if estimates.is_robust:
        # A sandwich holds the rows' part of the covariance alone.
        covariance += estimates.scale * (np.eye(count) - contrasts.T @ shares @ contrasts)
    if not np.linalg.eigvalsh(covariance)[0] > 1e-12 * covariance.trace():
        return Test(rank)
    curve = whitening @ estimates.values.to_numpy()[is_own]
    squares = np.linalg.solve(np.linalg.cholesky(covariance), curve) ** 2
    return estimates.refer(squares @ np.minimum(rank - np.arange(count), 1), rank, contrasts)


# --------------------------------------------------------------------------------------------------
# What leaving out each term costs on held-out rows, with no model assumed.
#
# References
# ----------
# Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive inference for
# regression", Journal of the American Statistical Association 113.


def importance(fitted: FittedCall, alpha: Fraction, units: Units) -> PlottedTable:
    """For each term: the rise in held-out absolute error, with limits, and that in width."""
    from scipy.special import ndtri

    terms = [term for term in fitted.design.terms if term.variables]
    if not terms:
        raise ConformalError(f"{fitted.formula!r} has no terms to leave out.")
    clusters = fitted.scored.rows.clusters
    z = ndtri(1 - float(alpha) / 2)
    whole = fitted.distribution(None)
    observed = whole.observed(fitted.scored.rows, fitted.scored_y)
    errors, widths = _losses(fitted, whole, observed, alpha, units)
    lines = {}
    for term in progress(terms, len(terms), "Leaving out terms"):
        with held_warnings():
            reduced = _without(fitted, term)
            reduced_errors, reduced_widths = _losses(fitted, reduced, observed, alpha, units)
        with np.errstate(invalid="ignore"):
            increase, std_error = mean_with_error(
                reduced_errors - errors, clusters, observed.weights
            )
            widening = mean_with_error(reduced_widths - widths, clusters, observed.weights)[0]
        lines[term.name] = {
            "increase": increase,
            "lower": increase - z * std_error,
            "upper": increase + z * std_error,
            "widening": widening,
        }
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("term")
    table = table.sort_values("increase", ascending=False, kind="stable")
    return PlottedTable.of("importance", table, float(1 - alpha))


def _without(fitted: FittedCall, term: Term) -> Distribution:
    """The held-out forecast without a term and its interactions, on the same rows and folds."""
    dropped = "".join(f" - {each.text}" for each in [term, *containing(fitted.design, term)])
    call = fitted.reader.expanded_call()
    formula = update_formula(call.formula, f". ~ .{dropped}")
    # The term may have chosen the default method, as a smooth does.
    call = replace(call, formula=formula, method=fitted.method.name)
    complete = fitted.cases.complete
    reader, cases, y = learn_reader(call, fitted.frame, fitted.reader.constants, usable=complete)
    _, procedure = settle(reader, complete)
    calibration = procedure.method.calibrate(cases.rows, y, fitted.calibration.partition)
    return calibration.distribution(None, procedure.rule(calibration))


def _losses(
    fitted: FittedCall,
    distribution: Distribution,
    observed: Observed,
    alpha: Fraction,
    units: Units,
) -> tuple[Floats, Floats]:
    """Each calibration row's absolute error and width. Labels without an order lie 1 apart."""
    predicted = observed.capped(distribution.fit)
    errors = np.abs(units.measured(observed.y) - units.measured(predicted))
    if not fitted.family.is_ordered:
        errors = np.minimum(errors, 1.0)
    bounds = warned_bounds(fitted, distribution, fitted.scored, alpha)
    return errors, units.bounds(observed.judged(bounds)).widths
