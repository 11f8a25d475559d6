"""The data and a fit's bands along one predictor, with the others held fixed."""

from collections.abc import Hashable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.core.penalties import is_nested
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import chances_of
from conformal_stats.display import bands
from conformal_stats.errors import held_warnings
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.prediction.intervals import label_members, warned_bounds
from conformal_stats.prediction.units import Units
from conformal_stats.reading.cases import Cases
from conformal_stats.regression.axis import (
    Axis,
    factor_axis,
    numeric_axis,
    row_axis,
    sorted_axis,
)
from conformal_stats.regression.typical import (
    chosen_predictor,
    describe_values,
    held_values,
    read_with,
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
    frame = fitted.frame.loc[fitted.cases.complete, fitted.reader.predictors]
    axis, held = _axis(fitted, frame, chosen_predictor(fitted, x), at)
    grid = read_with(fitted, held, axis.values)
    shown = np.arange(len(frame))[thinned(len(frame), _MOST_POINTS)]
    y = fitted.y[shown]
    if held:
        shown, y = _moved_points(fitted, frame[axis.values.columns], held, min(alphas))
    scene = bands.Scene(
        x_name=axis.name,
        y_name=units.name,
        grid=axis.grid,
        levels=axis.levels,
        x=axis.places[shown],
        y=units.measured(y),
        caption=f"Points are moved to {describe_values(held)}" if held else None,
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


def _axis(
    fitted: Fitted, frame: pd.DataFrame, x: Hashable | None, at: Mapping[Hashable, Any] | None
) -> tuple[Axis, dict[Hashable, Any]]:
    """The axis, and the values at which all predictors that do not move along it are held."""
    place = _grouping_named(fitted, x)
    if place is None:
        if x is None:
            axis = row_axis(len(frame))
        else:
            axis = (numeric_axis if x in fitted.reader.numeric_predictors else factor_axis)(
                frame, x
            )
        return axis, held_values(fitted, frame, list(axis.values), at)
    groupings = fitted.design.groupings
    levels = fitted.cases.rows.roles["levels"].T
    # A room stays in its own school.
    outer = [
        each
        for each, codes in zip(groupings, levels, strict=True)
        if is_nested(levels[place], codes)
    ]
    moving = list(dict.fromkeys(name for each in outer for name in each.columns))
    held = held_values(fitted, frame, moving, at)
    present, firsts, codes = np.unique(levels[place], return_index=True, return_inverse=True)
    values = frame[moving].iloc[firsts]
    cases = read_with(fitted, held, values)
    fit = cases.expand(fitted.calibration.model.locate(cases.rows).fit)
    grouping = groupings[place]
    return sorted_axis(grouping.name, codes, grouping.index[present], values, fit), held


def _grouping_named(fitted: Fitted, x: Hashable | None) -> int | None:
    """The place of the grouping that `x` names, as "b" names a:b unless it is one itself."""
    groupings = fitted.design.groupings
    if x in fitted.reader.numeric_predictors or fitted.family.fit_is_label:
        return None
    places = [place for place, each in enumerate(groupings) if x in (each.name, each.columns[-1])]
    return min(places, key=lambda place: len(groupings[place].columns), default=None)


def _by_label(cases: Cases, values: Floats) -> Floats:
    return np.column_stack([cases.expand(column) for column in values.T])


def _moved_points(
    fitted: Fitted,
    moving: pd.DataFrame,
    held: dict[Hashable, Any],
    alpha: Fraction,
) -> tuple[Ints, Floats]:
    """Some calibration rows, and the responses that would be as unusual at the held values."""
    scored = fitted.calibration.scored
    picks = np.arange(len(scored))[thinned(len(scored), _MOST_POINTS)]
    with held_warnings():
        cases = read_with(fitted, held, moving.iloc[scored[picks]])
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
