"""The data and a fit's bands along one predictor, with the others held at typical values."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.core.request import is_nested
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import chances_of
from conformal_stats.data.columns import read_column, read_labels, to_numbers
from conformal_stats.display.bands import (
    LevelCurves,
    MeanBand,
    Scene,
    draw_bands,
    draw_label_sets,
)
from conformal_stats.display.summary import number
from conformal_stats.errors import ConformalError, did_you_mean, held_warnings, listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.inference.averages import MeanModel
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
    names = [_level_name(each) for each in labels[order]]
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


def chosen_predictor(
    fitted: FittedCall, x: Hashable | None, by: Hashable | None = None
) -> Hashable | None:
    """The predictor that the user named, or else the formula's first numeric one but `by`."""
    if x is not None:
        if not any(x == each.name for each in fitted.design.groupings if len(each.columns) > 1):
            _check_predictor(fitted, x, f"x={x!r}")
        return x
    numeric = fitted.reader.numeric_predictors
    in_terms = [name for term in fitted.design.terms for name in term.predictors]
    preferred = [name for name in in_terms if name in numeric]
    return next(
        (name for name in preferred + in_terms + fitted.reader.predictors if name != by), None
    )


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
_MOST_PANELS = 24
# A number with more values than this gets a panel at each quartile.
_MOST_VALUES = 6


class PlotPanel(NamedTuple):
    """The value at which `by` is held, and the rows that belong there."""

    title: str | None
    at: dict[Hashable, Any]
    has_row: Mask


def panels_of(fitted: FittedCall, by: Hashable, x: Hashable | None, at: Any) -> list[PlotPanel]:
    """One for each level of `by`. A row belongs to the nearest quartile of a number."""
    _check_predictor(fitted, by, f"by={by!r}")
    if by == x or (isinstance(at, Mapping) and by in at):
        raise ConformalError(f"by={by!r} cannot also be `x`, or be held by `at`.")
    frame = fitted.frame.loc[fitted.cases.complete, [by]]
    if by in fitted.reader.numeric_predictors and frame[by].nunique() > _MOST_VALUES:
        ranks = pd.Series(numeric_axis(frame, by).places).rank(pct=True).to_numpy()
        rows = pd.unique(np.abs(ranks[:, None] - [0.25, 0.5, 0.75]).argmin(axis=0))
        codes = np.abs(ranks[:, None] - ranks[rows]).argmin(axis=1)
        values = frame[by].iloc[rows]
    else:
        axis = factor_axis(frame, by)
        codes = axis.places
        values = axis.values[by]
    if len(values) > _MOST_PANELS:
        raise ConformalError(
            f"by={by!r} has {len(values):,} levels, and the limit is {_MOST_PANELS} panels. "
            "Choose one of them with `at`."
        )
    return [
        PlotPanel(describe_values({by: value}), {by: value}, codes == code)
        for code, value in enumerate(values)
    ]


@dataclass(frozen=True, eq=False)
class Along:
    """A fit along an `axis`, with the other predictors at their `held` values."""

    fitted: FittedCall
    frame: pd.DataFrame
    axis: Axis
    held: dict[Hashable, Any]
    alphas: list[Fraction]
    units: Units
    confidence: bool

    def within(self, panel: PlotPanel) -> "Along":
        """The same over the range of a number that the panel's own rows have."""
        if panel.title is None or self.axis.levels is not None or self.axis.values.shape[1] != 1:
            return self
        (name,) = self.axis.values
        if name not in self.fitted.reader.numeric_predictors:
            return self
        own = numeric_axis(self.frame[panel.has_row], name)
        if own.name != self.axis.name or own.grid[0] == own.grid[-1]:
            return self
        return replace(self, axis=own._replace(places=self.axis.places))

    def with_sets(self, panel: PlotPanel) -> Scene:
        """The panel with the fit's own intervals or sets."""
        fitted, units = self.fitted, self.units
        grid = read_with(fitted, self.held | panel.at, self.axis.values)
        distribution = fitted.distribution(grid.rows)
        sets: dict[float, Any] = {}
        for alpha in self.alphas:
            bounds = units.bounds(warned_bounds(fitted, distribution, grid, alpha))
            sets[float(1 - alpha)] = (
                (grid.expand(bounds.lower), grid.expand(bounds.upper))
                if units.labels is None
                else _by_label(grid, label_members(bounds, len(units.labels)))
            )
        if units.labels is None:
            fit = grid.expand(units.measured(distribution.atoms.centre))
        else:
            fit = _by_label(grid, chances_of(fitted.fit, grid.rows))
        scene, _ = self._points(panel, list(self.axis.values), fit)
        band = self._means(grid)[1] if self.confidence else None
        return replace(scene, sets=sets, mean_band=band)

    def with_levels(self, panel: PlotPanel, place: int) -> Scene:
        """The panel with the population's curve, and those of the levels of one grouping."""
        fitted = self.fitted
        grid = read_with(fitted, self.held | panel.at, self.axis.values)
        fit, band = self._means(_at_levels(grid, None))
        moving = [*self.axis.values, *(name for name in self.held if _is_group(fitted, name))]
        scene, shown = self._points(panel, moving, fit[:, 0])
        own = read_with(fitted, self.held | panel.at, self.frame[moving].iloc[shown])
        curves = LevelCurves(
            names=[_level_name(label) for label in fitted.design.groupings[place].index],
            codes=fitted.cases.rows.roles["levels"][shown, place],
            fit=self._means(_at_levels(own, place))[0][:, 0],
        )
        band = MeanBand(band.level, band.lower.ravel(), band.upper.ravel())
        return replace(scene, curves=curves, mean_band=band if self.confidence else None)

    def _means(self, cases: Cases) -> tuple[Floats, MeanBand]:
        """The model's means of some rows, and their limits at the highest level."""
        fitted = self.fitted
        model = MeanModel.of(fitted)
        columns = model.row_columns(cases.rows, {"": min(self.alphas)}, self.units)
        trials = cases.rows.roles.get("trials", np.ones(1))[:, None]
        found = [
            _by_label(cases, columns[name] * trials) for name in ("estimate", "lower", "upper")
        ]
        if model.labels is not None:
            # A label that no fitting row has keeps its lane.
            every = list(fitted.design.labels)
            found = [
                pd.DataFrame(each, None, model.labels).reindex(columns=every) for each in found
            ]
        means, lower, upper = map(np.asarray, found)
        if self.units.labels is None:
            lower, upper = lower.ravel(), upper.ravel()
        return means, MeanBand(float(1 - min(self.alphas)), lower, upper)

    def _points(self, panel: PlotPanel, moving: list[Hashable], fit: Floats) -> tuple[Scene, Ints]:
        """A scene with the panel's points, and their rows. Only the `moving` columns vary."""
        held = {name: value for name, value in self.held.items() if name not in moving}
        shown = np.flatnonzero(panel.has_row)
        is_in_place = all(
            (self.frame[name].iloc[shown] == at).all() for name, at in panel.at.items()
        )
        shown = shown[thinned(len(shown), _MOST_POINTS)]
        y = self.fitted.y[shown]
        if held or not is_in_place:
            shown, y = _moved_points(
                self.fitted, self.frame[moving], held | panel.at, min(self.alphas), panel.has_row
            )
        caption = f"Points are moved to {describe_values(held)}" if held else None
        scene = Scene(
            x_name=self.axis.name,
            y_name=self.units.name,
            grid=self.axis.grid,
            levels=self.axis.levels,
            x=self.axis.places[shown],
            y=self.units.measured(y),
            fit=fit,
            title=panel.title,
            caption=caption,
        )
        return scene, shown


def plot_along(
    fitted: FittedCall,
    x: Hashable | None,
    alphas: list[Fraction],
    at: Mapping[Hashable, Any] | None,
    units: Units,
    ax: Any,
    *,
    by: Hashable | None = None,
    confidence: bool = False,
) -> Any:
    """Draw bands at each α along `x`, with the other predictors at `at` or at typical values."""
    frame = fitted.frame.loc[fitted.cases.complete, fitted.reader.predictors]
    x = chosen_predictor(fitted, x, by)
    axis, held = _axis(fitted, frame, x, at)
    panels = [PlotPanel(None, {}, np.ones(len(frame), bool))]
    is_mixed = fitted.design.groupings and fitted.fit.coefficients is not None
    shows_levels = by is not None and is_mixed and not _is_group(fitted, x)
    grouping = _grouping_named(fitted, by) if shows_levels and _is_group(fitted, by) else None
    if by is not None and grouping is None:
        panels = panels_of(fitted, by, x, at)
        held.pop(by, None)
    along = Along(fitted, frame, axis, held, alphas, units, confidence)
    if shows_levels:
        scenes = [along.within(each).with_levels(each, grouping or 0) for each in panels]
        return draw_bands(scenes, ax)
    scenes = [along.within(each).with_sets(each) for each in panels]
    if units.labels is None:
        return draw_bands(scenes, ax)
    return draw_label_sets(scenes, units.labels, ax)


def _is_group(fitted: FittedCall, name: Hashable) -> bool:
    """Whether a name is a grouping, or a column that serves only as part of one."""
    if name in fitted.reader.fixed_labels or name in fitted.reader.numeric_predictors:
        return False
    return any(name in (each.name, *each.columns) for each in fitted.design.groupings)


def _at_levels(cases: Cases, place: int | None) -> Cases:
    """Keep the rows' levels of one grouping and of those that it lies in. Others become new."""
    levels = cases.rows.roles["levels"]
    is_kept = [place is not None and is_nested(levels[:, place], each) for each in levels.T]
    return replace(cases, rows=cases.rows.with_roles(levels=np.where(is_kept, levels, -1)))


def _level_name(label: Any) -> str:
    return ":".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _axis(
    fitted: FittedCall, frame: pd.DataFrame, x: Hashable | None, at: Mapping[Hashable, Any] | None
) -> tuple[Axis, dict[Hashable, Any]]:
    """The axis, and the values at which all predictors that do not move along it are held."""
    place = _grouping_named(fitted, x)
    if place is None:
        held = held_values(fitted, frame, [] if x is None else [x], at)
        if x is None:
            return row_axis(len(frame)), held
        is_number = x in fitted.reader.numeric_predictors and not _has_only_levels(fitted, frame, x)
        return (numeric_axis if is_number else factor_axis)(frame, x), held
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


def _has_only_levels(fitted: FittedCall, frame: pd.DataFrame, x: Hashable) -> bool:
    """Whether a number also makes a factor that has no level between the number's own values."""
    coders = [design.coder for design in fitted.reader.designs]
    if not any(x in coder.variables[place].columns for coder in coders for place in coder.levels):
        return False
    grid = numeric_axis(frame, x).values[x]
    rows = frame.iloc[np.zeros(len(grid), np.intp)].reset_index(drop=True)
    rows[x] = grid.array
    with held_warnings():
        return not fitted.reader.read(rows, unseen="nan").complete.all()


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
    among: Mask,
) -> tuple[Ints, Floats]:
    """Some calibration rows, and the responses that would be as unusual at the held values."""
    scored = fitted.calibration.scored
    picks = np.flatnonzero(among[scored])
    picks = picks[thinned(len(picks), _MOST_POINTS)]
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
