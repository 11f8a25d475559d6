"""The data and a fit's bands along one predictor, with the others held fixed."""

from collections.abc import Hashable, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import chances_of
from conformal_stats.display import bands
from conformal_stats.display.numbers import number
from conformal_stats.errors import ConformalError, did_you_mean, held_warnings, listing
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.prediction.intervals import label_members, warned_bounds
from conformal_stats.prediction.units import Units
from conformal_stats.reading.cases import Cases
from conformal_stats.regression.axis import (
    commonest_value,
    factor_axis,
    middle_value,
    numeric_axis,
    row_axis,
)

_MOST_POINTS = 5000


def plot_along(
    fitted: Fitted,
    x: Hashable | None,
    alphas: list[Fraction],
    at: Mapping[Hashable, Any] | None,
    units: Units,
    ax: Any,
) -> Any:
    """Draw bands at each α along `x`, with the other predictors at `at` or at typical values."""
    x = _chosen(fitted, x)
    frame = fitted.frame.loc[fitted.cases.complete, fitted.reader.predictors]
    held = _held_values(fitted, frame, x, at)
    if x is None:
        axis = row_axis(len(frame))
    elif x in fitted.reader.numeric_predictors:
        axis = numeric_axis(frame, x)
    else:
        axis = factor_axis(frame, x)

    grid = _read(fitted, held, x, axis.values)
    shown = np.arange(len(frame))[thinned(len(frame), _MOST_POINTS)]
    y = fitted.y[shown]
    if held:
        shown, y = _moved_points(fitted, frame, held, x, min(alphas))
    scene = bands.Scene(
        x_name=axis.name,
        y_name=units.name,
        grid=axis.grid,
        levels=axis.levels,
        x=axis.places[shown],
        y=units.measured(y),
        caption=_caption(held),
    )

    distribution = fitted.distribution(grid.rows)
    sets = {
        float(1 - alpha): units.bounds(warned_bounds(fitted, distribution, grid, alpha))
        for alpha in alphas
    }
    if units.labels is None:
        ends = {
            level: (grid.expand(bounds.lower), grid.expand(bounds.upper))
            for level, bounds in sets.items()
        }
        return bands.draw_bands(
            scene, grid.expand(units.measured(distribution.atoms.centre)), ends, ax
        )
    count = len(units.labels)
    members = {level: _by_label(grid, label_members(each, count)) for level, each in sets.items()}
    chances = _by_label(grid, chances_of(fitted.fit, grid.rows))
    return bands.draw_label_sets(scene, units.labels, chances, members, ax)


def _by_label(cases: Cases, values: Floats) -> Floats:
    return np.column_stack([cases.expand(column) for column in values.T])


def _chosen(fitted: Fitted, x: Hashable | None) -> Hashable | None:
    """The predictor that the user named, or else the formula's first numeric one."""
    if x is not None:
        _check_predictor(fitted, x, f"x={x!r}")
        return x
    numeric = fitted.reader.numeric_predictors
    in_terms = [name for term in fitted.design.terms for name in term.predictors]
    preferred = [name for name in in_terms if name in numeric]
    return next(iter(preferred + in_terms + fitted.reader.predictors), None)


def _check_predictor(fitted: Fitted, name: Hashable, subject: str) -> None:
    predictors = fitted.reader.predictors
    if name not in predictors:
        hint = did_you_mean(name, predictors) or f" It has {listing(predictors) or 'none'}."
        raise ConformalError(f"{subject} is not a predictor of this fit.{hint}")


def _held_values(
    fitted: Fitted, frame: pd.DataFrame, x: Hashable | None, at: Mapping[Hashable, Any] | None
) -> dict[Hashable, Any]:
    """A value for each predictor but `x`: the user's, the median, or the commonest level."""
    at = {} if at is None else at
    if not isinstance(at, Mapping):
        raise ConformalError('`at` must map predictors to values, as in at={"age": 40}.')
    for name, value in at.items():
        _check_predictor(fitted, name, f"{name!r} in `at`")
        if name == x:
            raise ConformalError(f"The plot runs along {x!r}, so `at` cannot hold it. Change `x`.")
        if pd.api.types.is_list_like(value) or pd.isna(value):
            raise ConformalError(f"`at` needs one value for {name!r}, and has {value!r}.")
    held = {}
    for name in fitted.reader.predictors:
        if name in at:
            held[name] = at[name]
        elif name != x:
            is_numeric = name in fitted.reader.numeric_predictors
            typical = middle_value if is_numeric else commonest_value
            held[name] = typical(frame, name)
    return held


def _read(fitted: Fitted, held: dict[Hashable, Any], x: Hashable | None, values: Any) -> Cases:
    """Rows with these values of `x`. One that the fit cannot estimate is incomplete."""
    columns = held if x is None else held | {x: values}
    frame = pd.DataFrame(columns, index=range(len(values)))
    cases = fitted.read(frame, unseen="nan")
    # Where another predictor is tied to `x`, no curve along `x` alone can be estimated.
    return cases if len(cases.rows) > 1 else fitted.reader.read(frame)


def _caption(held: dict[Hashable, Any]) -> str | None:
    if not held:
        return None
    values = ", ".join(f"{name}={_as_text(value)}" for name, value in held.items())
    return f"Points are moved to {values}"


def _as_text(value: Any) -> str:
    # Commas part the values of a caption, so numbers have none.
    return number(value).replace(",", "") if isinstance(value, Real) else str(value)


def _moved_points(
    fitted: Fitted,
    frame: pd.DataFrame,
    held: dict[Hashable, Any],
    x: Hashable | None,
    alpha: Fraction,
) -> tuple[Ints, Floats]:
    """Some calibration rows, and the responses that would be as unusual at the held values."""
    scored = fitted.calibration.scored
    picks = np.arange(len(scored))[thinned(len(scored), _MOST_POINTS)]
    values = picks if x is None else frame[x].iloc[scored[picks]].array
    with held_warnings():
        cases = _read(fitted, held, x, values)
        picks = picks[cases.complete]
        if fitted.rule.has_distribution:
            y = _with_the_same_score(fitted, picks, cases.rows)
        else:
            y = _at_the_same_place(fitted, picks, cases.rows, alpha)
    support = fitted.calibration.support(cases.rows)
    return scored[picks], support.nearest(y, y)


def _with_the_same_score(fitted: Fitted, picks: Ints, rows: Rows) -> Floats:
    calibration = fitted.calibration
    scores = calibration.scores[picks]
    if rows.groups is not None and calibration.groups is not None:
        # Each group has scores of its own, so a row keeps its rank among those.
        ranks = pd.Series(calibration.scores).groupby(calibration.groups)
        shares = ((ranks.rank() - 0.5) / ranks.transform("size")).to_numpy()[picks]
        for group in np.intersect1d(rows.groups, calibration.groups):
            theirs = calibration.scores[calibration.groups == group]
            moved = rows.groups == group
            scores[moved] = np.quantile(theirs, shares[moved], method="inverted_cdf")
    return calibration.model.locate(rows).response(scores)


def _at_the_same_place(fitted: Fitted, picks: Ints, rows: Rows, alpha: Fraction) -> Floats:
    """Without a distribution, a row keeps its place between the ends of its widest interval."""
    own = fitted.distribution(None).interval(alpha, None)
    moved = fitted.distribution(rows).interval(alpha, None)
    # Each whole number stands for the unit interval around it.
    half = 0.5 if own.discrete else 0.0
    with np.errstate(invalid="ignore", divide="ignore"):
        place = (fitted.scored_y - (own.lower - half)) / own.widths
        return moved.lower - half + place[picks] * moved.widths
