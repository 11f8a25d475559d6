"""The audit: along which variables the scores change, and where intervals cover least.

The test is that of `dependence`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, Picks, thinned
from conformal_stats.core.distribution import Bounds
from conformal_stats.core.rows import Rows
from conformal_stats.display.summary import percent
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.prediction.dependence import (
    FEWEST_IN_LEVEL,
    FEWEST_IN_PART,
    ChiSquared,
    Dependence,
    Factor,
    Number,
    ScoreTest,
    Variable,
    fit_shows_errors,
    fitted_variable,
    holm,
    read_variable,
)
from conformal_stats.prediction.evaluation import GroupCodes, GroupMeans

# --------------------------------------------------------------------------------------------------
# Labelled rows that the fit's intervals are judged on.


@dataclass(frozen=True, eq=False, kw_only=True)
class Judged:
    """Some `rows` with responses `y`, which stand at `positions` in `frame`."""

    fitted: FittedCall
    frame: pd.DataFrame
    positions: Ints
    rows: Rows
    y: Floats
    scores: Floats
    clusters: Ints | None
    weights: Floats | None
    is_new: bool = False
    inflation: float = 1.0

    @classmethod
    def held_out(cls, fitted: FittedCall) -> "Judged":
        rows = fitted.scored.rows
        return cls(
            fitted=fitted,
            frame=fitted.frame,
            positions=fitted.scored_positions,
            rows=rows,
            y=fitted.scored_y,
            scores=fitted.calibration.scores,
            clusters=rows.clusters,
            weights=rows.roles.get("sampling"),
        )

    def take(self, picks: Picks) -> "Judged":
        return replace(
            self,
            positions=self.positions[picks],
            rows=self.rows.take(picks),
            y=self.y[picks],
            scores=self.scores[picks],
            clusters=None if self.clusters is None else self.clusters[picks],
            weights=None if self.weights is None else self.weights[picks],
        )

    def variable(self, name: Any) -> Variable:
        return read_variable(self.fitted.reader, name, (self.frame, self.positions))

    @cached_property
    def test(self) -> ScoreTest:
        # Each group has cutoffs of its own, so only a score's place within its group matters.
        groups = self.y if self.fitted.reader.is_by_class else self.rows.groups
        return ScoreTest(self.scores, self.clusters, self.weights, groups, self.inflation)


def survey_weights(rows: Rows) -> Floats | None:
    """Those of new rows, if they have any. Beside rows that have one, the others weigh 0."""
    weights = rows.roles.get("sampling")
    return None if weights is None or np.isnan(weights).all() else np.nan_to_num(weights)


# Enough rows to show a relation that matters.
_SCREENING_ROWS = 20_000


def related_columns(fitted: FittedCall, new: pd.DataFrame, size: float) -> dict[Any, float]:
    """The shared columns that the fit omits and its scores depend on, with their p-values."""
    taken = set(fitted.reader.columns)
    names = [name for name in fitted.frame.columns if name not in taken and name in new]
    if not names:
        return {}
    judged = Judged.held_out(fitted).take(thinned(len(fitted.scored_y), _SCREENING_ROWS))
    glance = (new, np.arange(min(len(new), 200)))
    pvalues = {}
    for name in names:
        try:
            read_variable(fitted.reader, name, glance)
            pvalues[name] = judged.test.along(judged.variable(name)).both.pvalue
        except ConformalError:
            # Notes, lists and the like are no predictors, and the user did not name them.
            continue
    return {name: pvalue for name, pvalue in pvalues.items() if pvalue <= size}


# --------------------------------------------------------------------------------------------------
# The audit's lines, and their verdict.

_SIZE = 0.05
_CAUSE_SIZE = 0.02
# A large sample finds everything. So coverage is uneven only if some part is also missed this many
# times as often as the level allows, and more often than chance explains.
_EXCESS = 1.5
# A summary picks its line from this many rows, or from one row in this many if that is more.
_PICKING_ROWS = 4000
_PICKING_STEP = 50


def describe_pvalue(pvalue: float) -> str:
    return "p < 0.0001" if pvalue < 1e-4 else f"p = {pvalue:.2g}"


class Line(NamedTuple):
    """A variable's adjusted p-value, and its least covered part."""

    variable: str
    pvalue: float
    where: str
    n: int
    coverage: float
    coverage_lower: float
    coverage_upper: float
    uneven: bool
    # What moves along the variable: "centre", "spread", "centre and spread", or nothing.
    moves: str

    def adjusted(self, pvalue: float) -> "Line":
        line = self._replace(pvalue=float(pvalue))
        return line if pvalue <= _SIZE else line._replace(uneven=False, moves="")

    def describe(self) -> str:
        """The line as a summary says it."""
        pvalue = describe_pvalue(self.pvalue)
        part = f"{percent(self.coverage, 3)} in the {self.n:,} rows where it is {self.where}"
        if self.uneven:
            return (
                f"Coverage is uneven along {self.variable!r} ({pvalue}), where the scores change "
                f"in {self.moves}: it falls to {part}."
            )
        if self.moves:
            text = (
                f"The scores change in {self.moves} along {self.variable!r} ({pvalue}), but no "
                "part is plainly short."
            )
            is_full = percent(self.coverage, 3) == percent(1.0, 3)
            return text if is_full else f"{text} Coverage is least, at {part}."
        return f"The audit finds no predictor along which coverage is uneven ({pvalue})."


class Parts(NamedTuple):
    """A variable's parts, with the `codes` of the rows, and the coverage of each."""

    codes: Ints
    averages: GroupMeans
    coverage: Floats
    is_short: Mask


class Audit:
    """The audit of some judged rows, whose intervals are `bounds`."""

    def __init__(self, judged: Judged, bounds: Bounds, alpha: Fraction) -> None:
        self.fitted = judged.fitted
        self.alpha = float(alpha)
        self.bounds = bounds
        self.covered = bounds.covers(judged.y)
        if not self.fitted.rule.has_distribution:
            # The cutoffs differ from row to row, so the score is y's place in its interval.
            # That shows the sampling error of the fitted quantiles too, which is no fault.
            share = len(judged.y) / len(self.fitted.calibration.fitting)
            inflation = 1 + share * _quantile_variance(self.alpha / 2)
            judged = replace(judged, scores=_places(bounds, judged.y), inflation=inflation)
        self.judged = judged

    def lines(self, along: Iterable[Any] = ()) -> list[Line]:
        """A line for each predictor, the fitted value and each of `along`, the worst first."""
        tests = []
        lines = []
        # One variable at a time, since the features of many rows take much memory.
        for name in dict.fromkeys([*self._names, *along]):
            variable = self._variable(self.judged, name)
            tests.append(self._test(self.judged, name, variable))
            lines.append(self._line(variable, tests[-1]))
        pvalues = holm(tests)
        return [lines[k].adjusted(pvalues[k]) for k in _worst_first(tests)]

    def worst_line(self) -> Line | None:
        """The first uneven one of the `lines`, or else the first. Of many rows, some pick it."""
        names = self._names
        if not names:
            return None
        rows = len(self.judged.y)
        picks = thinned(rows, max(_PICKING_ROWS, rows // _PICKING_STEP))
        sample = self.judged.take(picks)
        variables = [self._variable(sample, name) for name in names]
        tests = [self._test(sample, *each) for each in zip(names, variables, strict=True)]
        order = _worst_first(tests)
        rejected = order[: np.count_nonzero(holm(tests) <= _SIZE)]
        covered = self.covered[picks]
        uneven = (k for k in rejected if self._parts(sample, covered, variables[k]).is_short.any())
        worst = next(uneven, order[0])
        variable = variables[worst]
        if len(sample.y) < rows:
            variable = self._variable(self.judged, names[worst])
            tests[worst] = self._test(self.judged, names[worst], variable)
        return self._line(variable, tests[worst]).adjusted(holm(tests)[worst])

    @property
    def _names(self) -> list[Any]:
        """The predictors, and None for the fitted value."""
        has_fit = self.judged.is_new or not fit_shows_errors(self.fitted)
        return [*self.fitted.reader.predictors, *[None] * has_fit]

    def _variable(self, judged: Judged, name: Any) -> Variable:
        return fitted_variable(self.fitted, judged.rows) if name is None else judged.variable(name)

    def _test(self, judged: Judged, name: Any, variable: Variable) -> Dependence:
        """Test along a variable, allowing for what the fit has learned of it."""
        fitted = self.fitted
        terms = [term for term in fitted.design.terms if name in term.predictors]
        if (name is not None and not terms) or not fitted.rule.has_distribution:
            return judged.test.along(variable)
        if not (judged.is_new or fitted.method.has_one_model):
            test = judged.test.along(variable)
            # A GLM has centred each of its levels, so a test of that would only cost power.
            is_alone = any(len(term.predictors) == 1 for term in terms)
            if isinstance(variable, Factor) and fitted.is_linear and is_alone:
                return test._replace(centre=ChiSquared(0.0, df=0))
            return test
        # Rows apart from the fitting ones also show the fit's sampling error, which is no fault.
        inflation = 1 + len(judged.y) / len(fitted.calibration.fitting)
        columns = sum(term.columns.stop - term.columns.start for term in terms)
        if isinstance(variable, Number) and fitted.is_linear and columns <= 1:
            # The error of a straight line is straight, so it leaves u² alone.
            is_straight = np.arange(len(variable.features)) == 0
            return judged.test.along(variable, np.where(is_straight, inflation, 1.0))
        return judged.test.along(variable, inflation)

    def _parts(self, judged: Judged, covered: Mask, variable: Variable) -> Parts:
        from scipy.special import betainc

        codes = variable.parts()
        groups = GroupCodes(codes, pd.Index(np.arange(codes.max() + 1)))
        averages = GroupMeans(len(codes), judged.clusters, groups, judged.weights)
        coverage = np.nan_to_num(averages.of(covered), nan=1.0)
        misses = (1 - coverage) * averages.effective
        # The binomial chance of at least so many misses.
        chance = betainc(misses + 1e-12, averages.effective - misses + 1, self.alpha)
        is_excessive = 1 - coverage >= _EXCESS * self.alpha - 1e-12
        is_short = (averages.rows >= FEWEST_IN_PART) & is_excessive & (chance < _SIZE)
        return Parts(codes, averages, coverage, is_short)

    def _line(self, variable: Variable, test: Dependence) -> Line:
        """The line of a variable, before its p-value is adjusted."""
        codes, averages, coverage, is_short = self._parts(self.judged, self.covered, variable)
        least = np.lexsort((coverage, averages.rows < FEWEST_IN_LEVEL, ~is_short))[0]
        columns = averages.columns(self.covered)
        return Line(
            variable=str(variable.name),
            pvalue=test.both.pvalue,
            where=variable.describe(codes == averages.names[least]),
            n=int(averages.rows[least]),
            coverage=float(coverage[least]),
            coverage_lower=float(columns["coverage_lower"][least]),
            coverage_upper=float(columns["coverage_upper"][least]),
            uneven=bool(is_short[least]),
            moves=self._moves(variable, test) if test.both.pvalue <= _SIZE else "",
        )

    def _moves(self, variable: Variable, test: Dependence) -> str:
        """What made a test reject."""
        if self.judged.test.size_along(variable).pvalue > _CAUSE_SIZE:
            return "centre"
        return "centre and spread" if test.centre.pvalue <= _CAUSE_SIZE else "spread"


def _quantile_variance(tail: float) -> float:
    """How many times a normal quantile's sampling variance is that of the mean."""
    from scipy.special import ndtri

    return float(2 * np.pi * np.exp(ndtri(tail) ** 2) * tail * (1 - tail))


_FARTHEST_PLACE = 1e9


def _places(bounds: Bounds, y: Floats) -> Floats:
    """Where each y lies in its interval, from −1/2 to 1/2. In an unbounded one, at 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        places = (y - (bounds.lower + bounds.upper) / 2) / bounds.widths
    # Outside an interval of no width, y is infinitely far.
    return np.nan_to_num(places, posinf=_FARTHEST_PLACE, neginf=-_FARTHEST_PLACE)


def _worst_first(tests: list[Dependence]) -> list[int]:
    # The statistic decides among p-values that have underflowed.
    keys = [(test.both.pvalue, -test.both.statistic) for test in tests]
    return sorted(range(len(tests)), key=keys.__getitem__)
