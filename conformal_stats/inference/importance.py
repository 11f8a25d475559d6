"""What leaving out each term costs on held-out rows, with no model assumed.

References
----------
Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive inference for
regression", Journal of the American Statistical Association 113.
"""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.blocks import progress
from conformal_stats.core.distribution.numbers import Distribution, Observed
from conformal_stats.errors import ConformalError, held_warnings
from conformal_stats.fitting.choosing import settle
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.formula import Term, update_formula
from conformal_stats.inference.anova import containing
from conformal_stats.prediction.averages import mean_with_error
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.tables import PlottedTable
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import learn_reader


def importance(fitted: Fitted, alpha: Fraction, units: Units) -> PlottedTable:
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


def _without(fitted: Fitted, term: Term) -> Distribution:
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
    fitted: Fitted, distribution: Distribution, observed: Observed, alpha: Fraction, units: Units
) -> tuple[Floats, Floats]:
    """Each calibration row's absolute error and width. Labels without an order lie 1 apart."""
    predicted = observed.capped(distribution.atoms.centre)
    errors = np.abs(units.measured(observed.y) - units.measured(predicted))
    if not fitted.family.is_ordered:
        errors = np.minimum(errors, 1.0)
    bounds = warned_bounds(fitted, distribution, fitted.scored, alpha)
    return errors, units.bounds(observed.judged(bounds)).widths
