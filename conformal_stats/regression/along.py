"""The data and a fit's bands along one predictor, with the others held at typical values."""

from collections.abc import Hashable, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.core.request import is_nested
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import chances_of
from conformal_stats.data.columns import read_column, read_labels, to_numbers
from conformal_stats.display.bands import Scene, draw_bands, draw_label_sets
from conformal_stats.display.summary import number
from conformal_stats.errors import ConformalError, did_you_mean, held_warnings, listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.prediction.intervals import label_members, warned_bounds
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import Cases

# --------------------------------------------------------------------------------------------------
# A predictor as the horizontal axis of a plot.

_GRID = 200
_MOST_NAMES = 40
_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


class Axis(NamedTuple):
    """Where each row lies, and a `grid` of places with the `values` of some predictors there.

    `levels` name the places 0, 1, … of a factor.
    """

    name: str
    places: Any
    grid: Any
    values: pd.DataFrame
    levels: list[Any] | None = None


def row_axis(rows: int) -> Axis:
    """The axis of a fit that has no predictor."""
    ends = np.array([0, rows - 1])
    return Axis("row", np.arange(rows), ends, pd.DataFrame(index=ends))


def factor_axis(frame: pd.DataFrame, name: Hashable) -> Axis:
    labels = read_labels(frame, name)
    firsts = np.unique(labels.codes, return_index=True)[1]
    grid = np.arange(len(firsts))
    values = frame[[name]].iloc[firsts]
    return Axis(str(name), labels.codes, grid, values, list(labels.categories))


def sorted_axis(
    name: str, codes: Ints, labels: pd.Index, values: pd.DataFrame, fit: Floats
) -> Axis:
    """Put some levels in the order of their fit. Too many to name are drawn as a curve."""
    order = np.argsort(fit, kind="stable")
    places = np.argsort(order)[codes]
    grid = np.arange(len(order))
    if len(order) > _MOST_NAMES:
        title = f"{name}: {len(order):,} levels, in the order of their fit"
        return Axis(title, places + 1, grid + 1, values.iloc[order])
    names = [":".join(map(str, each)) if labels.nlevels > 1 else each for each in labels[order]]
    return Axis(name, places, grid, values.iloc[order], names)


def numeric_axis(frame: pd.DataFrame, name: Hashable) -> Axis:
    """Numbers get an even grid. Times get some of those that occur, which keeps their type."""
    column = frame[name]
    times = _times(column)
    if times is None:
        places = to_numbers(read_column(frame, name), str(name))
        grid = np.linspace(places.min(), places.max(), _GRID)
        return Axis(str(name), places, grid, pd.DataFrame({name: grid}))
    places, unit = times
    firsts = np.unique(places, return_index=True)[1]
    picked = np.unique(np.append(firsts[thinned(len(firsts), _GRID)], firsts[-1]))
    picked = picked[np.argsort(places[picked])]
    label = f"{name} ({unit})" if unit else str(name)
    return Axis(label, places, places[picked], frame[[name]].iloc[picked])


def _times(column: pd.Series) -> tuple[Any, str] | None:
    """Times as matplotlib can draw them, with their unit. None for plain numbers."""
    if pd.api.types.is_numeric_dtype(column):
        return None
    items = column.astype(object)
    kind = pd.api.types.infer_dtype(items)
    if kind == "period":
        return pd.PeriodIndex(items).to_timestamp().to_numpy(), ""
    if kind in ("date", "datetime", "datetime64"):
        # Drawn by the clock of the column's zone.
        zone = getattr(items.iloc[0], "tzinfo", None)
        instants = pd.DatetimeIndex(pd.to_datetime(items, utc=True))
        return instants.tz_convert(zone).tz_localize(None).to_numpy(), ""
    if kind == "time":
        hours = [each.hour + each.minute / 60 + each.second / 3600 for each in items]
        return np.array(hours), "hour of the day"
    if kind in ("timedelta", "timedelta64"):
        seconds = pd.TimedeltaIndex(items).total_seconds().to_numpy()
        reach = np.abs(seconds).max()
        unit = next((unit for unit, size in _SECONDS.items() if reach >= 3 * size), "seconds")
        return seconds / _SECONDS[unit], unit
    return None


def middle_value(frame: pd.DataFrame, name: Hashable) -> Any:
    """The median of a numeric predictor, as a value that occurs."""
    places = numeric_axis(frame, name).places
    middle = (len(places) - 1) // 2
    return frame[name].iloc[np.argpartition(places, middle)[middle]]


def commonest_value(frame: pd.DataFrame, name: Hashable) -> Any:
    codes = read_labels(frame, name).codes
    return frame[name].iloc[np.argmax(codes == np.bincount(codes).argmax())]


# --------------------------------------------------------------------------------------------------
# Rows in which some predictors move, while the others are held at typical values.


def chosen_predictor(fitted: FittedCall, x: Hashable | None) -> Hashable | None:
    """The predictor that the user named, or else the formula's first numeric one."""
    if x is not None:
        if not any(x == each.name for each in fitted.design.groupings if len(each.columns) > 1):
            _check_predictor(fitted, x, f"x={x!r}")
        return x
    numeric = fitted.reader.numeric_predictors
    in_terms = [name for term in fitted.design.terms for name in term.predictors]
    preferred = [name for name in in_terms if name in numeric]
    return next(iter(preferred + in_terms + fitted.reader.predictors), None)


def _check_predictor(fitted: FittedCall, name: Hashable, subject: str) -> None:
    predictors = fitted.reader.predictors
    if name not in predictors:
        hint = did_you_mean(name, predictors) or f" It has {listing(predictors) or 'none'}."
        raise ConformalError(f"{subject} is not a predictor of this fit.{hint}")


def held_values(
    fitted: FittedCall, frame: pd.DataFrame, moving: list[Any], at: Mapping[Hashable, Any] | None
) -> dict[Hashable, Any]:
    """A value for each other predictor: the user's, the median, or the commonest level."""
    at = {} if at is None else at
    if not isinstance(at, Mapping):
        raise ConformalError('`at` must map predictors to values, as in at={"age": 40}.')
    for name, value in at.items():
        _check_predictor(fitted, name, f"{name!r} in `at`")
        if name in moving:
            raise ConformalError(
                f"The plot runs along {name!r}, so `at` cannot hold it. Change `x`."
            )
        if pd.api.types.is_list_like(value) or pd.isna(value):
            raise ConformalError(f"`at` needs one value for {name!r}, and has {value!r}.")
    held = {}
    # Groups are those of one row, since the commonest of each may never occur together.
    groups = {name for each in fitted.design.groupings for name in each.columns}
    typical_row = 0
    if groups:
        finest = max(fitted.cases.rows.roles["levels"].T, key=np.max)
        typical_row = int(np.argmax(finest == np.bincount(finest).argmax()))
    for name in fitted.reader.predictors:
        if name in at:
            held[name] = at[name]
        elif name in groups.difference(moving, fitted.reader.numeric_predictors):
            held[name] = frame[name].iloc[typical_row]
        elif name not in moving:
            is_numeric = name in fitted.reader.numeric_predictors
            typical = middle_value if is_numeric else commonest_value
            held[name] = typical(frame, name)
    return held


def read_with(fitted: FittedCall, held: dict[Hashable, Any], values: pd.DataFrame) -> Cases:
    """Rows with these further values. One that the fit cannot estimate is incomplete."""
    columns = held | {name: column.array for name, column in values.items()}
    frame = pd.DataFrame(columns, index=range(len(values)))
    cases = fitted.read(frame, unseen="nan")
    # Where another predictor is tied to `x`, no curve along `x` alone can be estimated.
    return cases if len(cases.rows) > 1 else fitted.reader.read(frame)


def _as_text(value: Any) -> str:
    # Commas part the values of a caption, so numbers have none.
    return number(value).replace(",", "") if isinstance(value, Real) else str(value)


def describe_values(values: Mapping[Hashable, Any]) -> str:
    return ", ".join(f"{name}={_as_text(value)}" for name, value in values.items())


# --------------------------------------------------------------------------------------------------
# The data and a fit's bands along one predictor, with the others held fixed.

_MOST_POINTS = 5000


def plot_along(
    fitted: FittedCall,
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
    scene = Scene(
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
        return draw_bands(scene, grid.expand(units.measured(distribution.atoms.centre)), ends, ax)
    count = len(units.labels)
    members = {level: _by_label(grid, label_members(each, count)) for level, each in sets.items()}
    chances = _by_label(grid, chances_of(fitted.fit, grid.rows))
    return draw_label_sets(scene, units.labels, chances, members, ax)


def _axis(
    fitted: FittedCall, frame: pd.DataFrame, x: Hashable | None, at: Mapping[Hashable, Any] | None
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


def _grouping_named(fitted: FittedCall, x: Hashable | None) -> int | None:
    """The place of the grouping that `x` names, as "b" names a:b unless it is one itself."""
    groupings = fitted.design.groupings
    if x in fitted.reader.numeric_predictors or fitted.family.fit_is_label:
        return None
    places = [place for place, each in enumerate(groupings) if x in (each.name, each.columns[-1])]
    return min(places, key=lambda place: len(groupings[place].columns), default=None)


def _by_label(cases: Cases, values: Floats) -> Floats:
    return np.column_stack([cases.expand(column) for column in values.T])


def _moved_points(
    fitted: FittedCall,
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


def _with_the_same_score(fitted: FittedCall, picks: Ints, rows: Rows) -> Floats:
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


def _at_the_same_place(fitted: FittedCall, picks: Ints, rows: Rows, alpha: Fraction) -> Floats:
    """Without a distribution, a row keeps its place between the ends of its widest interval."""
    own = fitted.distribution(None).interval(alpha, None)
    moved = fitted.distribution(rows).interval(alpha, None)
    # Each whole number stands for the unit interval around it.
    half = 0.5 if own.discrete else 0.0
    with np.errstate(invalid="ignore", divide="ignore"):
        place = (fitted.scored_y - (own.lower - half)) / own.widths
        return moved.lower - half + place[picks] * moved.widths
