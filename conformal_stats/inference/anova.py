"""What each term is worth: its test, and what leaving it out costs on held-out rows."""

from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.blocks import progress
from conformal_stats.core.distribution import Distribution, Observed
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.rows import Rows
from conformal_stats.display.tables import PlottedTable
from conformal_stats.errors import ConformalError, held_warnings
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.procedure import settle
from conformal_stats.formula import FormulaDesign, Term, update_formula
from conformal_stats.inference.converted import reported_estimates
from conformal_stats.inference.estimates import Estimates, Test
from conformal_stats.prediction.evaluation import mean_with_error
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.predicting import residuals_of
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import learn_reader

# --------------------------------------------------------------------------------------------------
# Tests of terms, and of one fit within another.

# The roles that a likelihood depends on.
_OF_RESPONSE = ("trials", "sampling", "events")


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
    return _table(fitted, hypotheses, as_drop1=kind is None)


def nested_anova(first: FittedCall, second: FittedCall) -> pd.DataFrame:
    """Test the smaller of two fits against the larger."""
    smaller, larger = sorted([first, second], key=lambda each: find_basis(each.fitting.rows.x).rank)
    for fitted in (smaller, larger):
        reported_estimates(fitted, "`anova`")
    small = smaller.fitting.rows
    large = larger.fitting.rows
    is_same_problem = (
        smaller.family == larger.family
        and smaller.call.cluster == larger.call.cluster
        and np.array_equal(smaller.fitting.y, larger.fitting.y)
        and np.array_equal(small.weights, large.weights)  # type: ignore[arg-type]
        and all(np.array_equal(small.roles.get(key), large.roles.get(key)) for key in _OF_RESPONSE)  # type: ignore[arg-type]
    )
    if not is_same_problem:
        raise ConformalError(
            "The fits differ in their family, response, weights, clusters or fitting rows, so one "
            "cannot be tested within the other. Make the second with update(), on rows that are "
            "complete in both, or use cs.compare()."
        )
    if _penalised_terms(smaller) != _penalised_terms(larger):
        raise ConformalError(
            "The fits differ in their smooths, ridge or random terms, which have no test here. Use "
            "cs.compare(), or importance() of the larger."
        )
    zero = np.zeros(len(large))
    offset = small.plus_offset(zero) - large.plus_offset(zero)
    rank = find_basis(large.x).rank
    if find_basis(np.column_stack([large.x, small.x, offset])).rank > rank:
        raise ConformalError(
            f"{smaller.formula!r} is not nested in {larger.formula!r}, so there is no test. "
            "Use cs.compare()."
        )
    name = f"{smaller.formula} against {larger.formula}"
    if not _needs_wald(larger):
        learner = smaller.learner.afresh(larger.fit.family)
        test = _deviance_test(larger, _deviance(learner, small, larger), _own_deviance(larger))
        return _frame({name: test})
    if offset.any() or not set(smaller.design.names) <= set(larger.design.names):
        raise ConformalError(
            "These fits get a Wald test, for which the larger formula must hold each term of the "
            "smaller as it is. Add the further terms with update()."
        )
    added = ~np.isin(larger.design.names, smaller.design.names)
    return _table(larger, {name: Hypothesis(added, np.zeros_like(added))})


def _penalised_terms(fitted: FittedCall) -> set[str]:
    return {penalty.name for penalty in fitted.reader.penalties}


def _needs_wald(fitted: FittedCall) -> bool:
    """A robust covariance has no likelihood, and a penalised fit's is not at its maximum."""
    return reported_estimates(fitted, "`anova`").is_robust or not fitted.learner.is_likelihood


def _table(
    fitted: FittedCall, hypotheses: dict[str, Hypothesis], *, as_drop1: bool = False
) -> pd.DataFrame:
    estimates = reported_estimates(fitted, "`anova`")
    if _needs_wald(fitted):
        return _frame({name: _wald_test(estimates, each) for name, each in hypotheses.items()})
    rows = fitted.fitting.rows
    # As in R, a negative binomial's dispersion is held at that of the full model.
    learner = fitted.learner.afresh(fitted.fit.family)

    @cache
    def without(dropped: tuple[bool, ...]) -> _Deviance:
        if not any(dropped):
            return _own_deviance(fitted)
        return _deviance(learner, replace(rows, matrix=rows.x[:, ~np.array(dropped)]), fitted)

    tests = {}
    for name, (tested, absent) in hypotheses.items():
        pair = without(tuple(tested | absent)), without(tuple(absent))
        tests[name] = _deviance_test(fitted, *pair, as_drop1=as_drop1)
    return _frame(tests)


def _frame(tests: dict[str, Test]) -> pd.DataFrame:
    index = pd.Index(list(tests), name="term")
    return pd.DataFrame(list(tests.values()), index, Test._fields).astype({"df": int})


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


def _deviance_test(
    fitted: FittedCall, smaller: _Deviance, larger: _Deviance, *, as_drop1: bool = False
) -> Test:
    """The fall in deviance over the dispersion that the coefficients' own tests use."""
    estimates = reported_estimates(fitted, "`anova`")
    scale = estimates.scale
    if as_drop1 and fitted.family.has_free_scale and fitted.call.inference is None and scale > 0:
        # R's `drop1` alone estimates the dispersion by the deviance.
        scale = larger.value / residuals_of(fitted).df
    fall = max(smaller.value - larger.value, 0.0)
    df = round(larger.freedom - smaller.freedom)
    assert not callable(estimates.degrees)
    return Test.of(fall / scale if scale > 0 else np.nan, df, estimates.degrees)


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

    fitted.check_question("`importance`")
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
    predicted = observed.capped(distribution.atoms.centre)
    errors = np.abs(units.measured(observed.y) - units.measured(predicted))
    if not fitted.family.is_ordered:
        errors = np.minimum(errors, 1.0)
    bounds = warned_bounds(fitted, distribution, fitted.scored, alpha)
    return errors, units.bounds(observed.judged(bounds)).widths
