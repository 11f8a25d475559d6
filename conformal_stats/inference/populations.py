"""The rows over which means are averaged, with some variables set or moved in each."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Picks
from conformal_stats.core.request import is_nested
from conformal_stats.core.rows import Rows
from conformal_stats.data.columns import missing_in, to_levels, to_numbers
from conformal_stats.data.frames import as_frame, column_values
from conformal_stats.data.levels import Levels, UnseenLevelError, bare_array
from conformal_stats.errors import (
    ConformalError,
    did_you_mean,
    held_warnings,
    listing,
    warn,
)
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.formula.coding import Layout
from conformal_stats.formula.design import Coded, Coder
from conformal_stats.formula.variables import InputTable
from conformal_stats.inference.averages import (
    Averages,
    ChainRule,
    LinkedMean,
    MeanModel,
    Tangent,
    scaled,
)

# A number with more values than this is set to its quartiles, unless the user names others.
_MOST_VALUES = 12
_MOST_GRID_ROWS = 10**6
_MOST_LINES = 50_000
_CELLS_AT_ONCE = 2**18
_LEAST_BATCH = 5000
# The step of a difference quotient, as a share of the variable's spread.
_STEP = 1e-4
# Near 0 that spread gives way to the value itself, down to this share of it.
_LEAST_SCALE = 1e-5
# In an average, a row counts by the product of these.
_SIZES = ("trials", "exposure", "sampling")

# Numbers and times as floats, and all else as codes of the fitted levels.
Columns = dict[Hashable, Any]


class UndefinedError(ConformalError):
    """Some term of the formula has no finite value in a row that was made up."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} at some of the values that were named. Name others.")
        self.fault = fault


@dataclass(frozen=True, eq=False)
class Settings:
    """All combinations of the values of some variables, with the first changing slowest."""

    values: dict[Hashable, pd.Index]
    columns: Columns

    def __len__(self) -> int:
        return math.prod(map(len, self.values.values()))


@dataclass(frozen=True, eq=False)
class Population:
    """Some rows, with weights that add up to 1."""

    columns: Columns
    weights: Floats


class PopulationBatch(NamedTuple):
    """Some rows, and their sparse weights, which have a line for each setting."""

    table: InputTable
    weights: Any


class Averager:
    """Averages one fit's means. Its rows are read once."""

    def __init__(self, fitted: FittedCall) -> None:
        self.fitted = fitted
        self.design = design = fitted.design
        self.model = MeanModel.of(fitted)
        groups = {name for each in design.groupings for name in each.columns}
        self._as_labels = set(groups)
        in_terms: set[Hashable] = set()
        for variable in design.coder.variables:
            expression = variable.expression
            self._as_labels.update(expression.columns[each] for each in expression.uses.as_labels)
            in_terms.update(() if expression.is_random_effect else variable.columns)
        self.factors = self._as_labels.union(
            name for name, each in design.inputs.items() if not each.is_numeric
        )
        self.only_groups = groups - in_terms
        self._spreads: dict[Hashable, float] = {}
        self.fitted_rows = self._fitted_rows()

    def _read(self, values: Any, name: Hashable) -> Any:
        if name not in self.factors:
            return self.design.inputs[name].read(values)
        return to_levels(values, name).used()

    def _read_new(self, values: Any, name: Hashable) -> Any:
        """Read values that the user gave, and refuse a level that was not fitted."""
        column = self._read(values, name)
        if name in self.factors:
            try:
                return column.matched(self.fitted_rows.columns[name].labels, str(name))
            except UnseenLevelError as error:
                raise ConformalError(error.fault) from None
        return column

    def _fitted_rows(self) -> Population:
        rows = self.fitted.cases.rows
        weights = np.ones(len(rows)) * math.prod(rows.roles.get(name, 1) for name in _SIZES)
        columns = {name: self._read(self._column(name), name) for name in self.design.predictors}
        return Population(columns, weights / weights.sum())

    def _column(self, name: Hashable) -> Any:
        """The fitted rows' values, as the user gave them."""
        values = column_values(self.fitted.frame, name)
        complete = self.fitted.cases.complete
        return values if complete.all() else values[complete]

    def check_variable(self, name: Any) -> None:
        predictors = self.design.predictors
        if isinstance(name, Hashable) and name in predictors:
            return
        known = [*self.fitted.frame.columns, *self.fitted.scope.lost]
        if isinstance(name, Hashable) and name in known:
            fault = f"The formula does not use {name!r} as a predictor."
        else:
            fault = f"The data has no variable {name!r}.{did_you_mean(name, predictors)}"
        raise ConformalError(
            f"{fault} Its predictors are {listing(predictors, most=10) or 'none'}."
        )

    def sloped(self, variables: Any) -> list[Hashable]:
        """The variables that were named for slopes, or else all that have one."""
        coder = self.design.coder
        numeric = {
            name
            for place, variable in enumerate(coder.variables)
            for name in variable.expression.columns.values()
            if place not in coder.levels and name in self.design.inputs
            if self.design.inputs[name].is_numeric
        }
        for variable in coder.variables:
            expression = variable.expression
            numeric -= {expression.columns[each] for each in expression.uses.as_labels}
        names = [name for name in self.design.numeric_predictors if name in numeric]
        if isinstance(variables, Mapping):
            raise ConformalError("slopes() takes names. To set values, give the dict as `by`.")
        if variables is not None:
            names = list(variables) if pd.api.types.is_list_like(variables) else [variables]
        for name in names:
            self.check_variable(name)
            if name not in numeric:
                raise ConformalError(
                    f"{name!r} enters the formula as a factor, so it has no slope. "
                    f"Use fit.contrasts({name!r})."
                )
        if not names:
            raise ConformalError("There is no numeric predictor, and so no slope. Use contrasts().")
        return names

    def named_values(self, variables: Any) -> dict[Hashable, pd.Index]:
        """The values of a name, of a list of names, or of a dict from names to values."""
        if not pd.api.types.is_list_like(variables):
            variables = [] if variables is None else [variables]
        given = variables if isinstance(variables, Mapping) else {}
        found = {}
        for name in variables:
            self.check_variable(name)
            values = given.get(name)
            if values is None:
                found[name] = self._usual_values(name)
                continue
            values = pd.Index(list(values) if pd.api.types.is_list_like(values) else [values])
            if values.empty or values.hasnans or not values.is_unique:
                raise ConformalError(
                    f"The values of {name!r} must be distinct and not missing, and are "
                    f"{listing(values.tolist()) or 'none'}."
                )
            found[name] = values
        return found

    def _usual_values(self, name: Hashable) -> pd.Index:
        if name in self.factors:
            return pd.Index(self._in_order(name), tupleize_cols=False)
        numbers = self.fitted_rows.columns[name]
        distinct, firsts = np.unique(numbers, return_index=True)
        # A formula can fill gaps itself.
        firsts = firsts[~np.isnan(distinct)]
        numbers = numbers[~np.isnan(numbers)]
        if len(firsts) > _MOST_VALUES:
            quartiles = np.quantile(numbers, [0.25, 0.5, 0.75], method="inverted_cdf")
            firsts = firsts[np.unique(distinct.searchsorted(quartiles))]
        return pd.Index(pd.Series(self._column(name)[firsts]).tolist())

    def _in_order(self, name: Hashable) -> list[Any]:
        """A factor's levels, in any order that the formula gives them, as by relevel()."""
        labels = self.fitted_rows.columns[name].labels
        coder = self.design.coder
        for place, coded in coder.levels.items():
            variable = coder.variables[place]
            if variable.columns == (name,) and set(coded) == set(labels):
                return sorted(
                    labels, key={each: rank for rank, each in enumerate(coded)}.__getitem__
                )
        return labels

    def settings(self, values: dict[Hashable, pd.Index]) -> Settings:
        picks = _all_combinations([len(each) for each in values.values()], _MOST_LINES, values)
        columns = {
            name: self._read_new(bare_array(pd.Series(each)), name)[own]
            for (name, each), own in zip(values.items(), picks, strict=True)
        }
        for name in self.only_groups.intersection(values):
            columns = self._outer_groups(name, columns[name]) | columns
            own = [each for each in self.design.groupings if name in each.columns]
            if not any(columns.keys() >= set(each.columns) for each in own):
                raise ConformalError(
                    f"{name!r} has effects only within the grouping {own[0].name!r}. Name all of "
                    f"its columns, as in {list(own[0].columns)}."
                )
        return Settings(values, columns)

    def _outer_groups(self, name: Hashable, levels: Levels) -> Columns:
        """A room stays in its own school."""
        fitted = self.fitted_rows.columns
        firsts = np.unique(fitted[name].codes, return_index=True)[1]
        places = firsts[levels.codes]
        return {
            outer: fitted[outer][places]
            for outer in self.only_groups
            if is_nested(fitted[name].codes.astype(np.intp), fitted[outer].codes)
        }

    def population(self, over: Any, settings: Settings) -> Population:
        if over is None:
            return self.fitted_rows
        free = [name for name in self.design.predictors if name not in settings.columns]
        free = [name for name in free if name not in self.only_groups]
        if isinstance(over, str):
            if over != "balanced":
                raise ConformalError(f'over={over!r} is not known. Use "balanced", or a DataFrame.')
            columns, weights = self._balanced(free)
        else:
            columns, weights = self._given(self.fitted.written_out(as_frame(over, "over")), free)
        # Every other variable is set or averaged out, so any fitted value will do.
        first = np.zeros(len(weights), np.intp)
        rest = {name: column[first] for name, column in self.fitted_rows.columns.items()}
        population = Population(rest | columns, weights)
        usable = weights > 0
        if not isinstance(over, str):
            table = self._table(population.columns, len(weights))
            with np.errstate(all="ignore"):
                is_complete = self.design.coder.code(table, "error").complete & ~np.isnan(weights)
            usable &= is_complete
            if not usable.any():
                raise ConformalError("`over` has no row with all of the predictors.")
            if not is_complete.all():
                warn(
                    f"`over` has gaps in {np.sum(~is_complete):,} of its rows, which are left out."
                )
        kept = {name: column[usable] for name, column in population.columns.items()}
        return Population(kept, weights[usable] / weights[usable].sum())

    def _balanced(self, names: list[Hashable]) -> tuple[Columns, Floats]:
        """All combinations of levels. A number stays at its mean, unless it has two values."""
        axes = {}
        for name in names:
            column = self.fitted_rows.columns[name]
            if name in self.factors:
                axes[name] = replace(column, codes=np.arange(len(column.labels)))
            else:
                ends = np.unique([np.nanmin(column), np.nanmax(column)])
                is_two_valued = np.isin(column, ends).all()
                axes[name] = ends if is_two_valued else np.nanmean(column, keepdims=True)
        picks = _all_combinations([len(each) for each in axes.values()], _MOST_GRID_ROWS, axes)
        columns = {name: axes[name][own] for name, own in zip(axes, picks, strict=True)}
        return columns, np.ones(picks.shape[1])

    def _given(self, frame: pd.DataFrame, names: list[Hashable]) -> tuple[Columns, Floats]:
        if absent := [name for name in names if name not in frame.columns]:
            raise ConformalError(f"`over` lacks {listing(absent)}, which the formula uses.")
        weights = np.ones(len(frame))
        for name in _SIZES:
            role = self.fitted.reader.roles.get(name)
            if role is not None and set(role.columns) <= set(frame.columns):
                weights *= role.read(frame).values
        return {name: self._read_new(column_values(frame, name), name) for name in names}, weights

    def _table(self, columns: Columns, count: int) -> InputTable:
        """A formula reads the frame itself only for factor() and for groups."""
        frame = {name: columns[name].categorical() for name in self._as_labels}
        table = InputTable(pd.DataFrame(frame, pd.RangeIndex(count)), self.design.inputs)
        for name, fitted in self.design.inputs.items():
            if name in columns:
                values = columns[name]
                table.assume(name, to_numbers(values, name) if fitted.is_numeric else values)
        return table

    def _batches(self, settings: Settings, population: Population) -> Iterator[PopulationBatch]:
        """Go through all rows at the first setting, then all at the second, and so on."""
        from scipy import sparse

        size = len(population.weights)
        total = len(settings) * size
        most = max(_CELLS_AT_ONCE // self.model.cells_per_row, _LEAST_BATCH)
        for start in range(0, total, most):
            count = min(most, total - start)
            starts = np.clip(size * np.arange(len(settings) + 1) - start, 0, count)
            lines = np.arange(len(settings)).repeat(np.diff(starts))
            picks: Picks = slice(start % size, start % size + count)
            if lines[0] != lines[-1]:
                picks = np.arange(start, start + count) - size * lines
            columns = {name: column[picks] for name, column in population.columns.items()}
            columns |= {name: column[lines] for name, column in settings.columns.items()}
            entries = population.weights[picks], np.arange(count), starts
            yield PopulationBatch(
                self._table(columns, count), sparse.csr_array(entries, (len(settings), count))
            )

    def _rows(self, table: InputTable, settings: Settings) -> Rows:
        """Code the rows. A random effect is unknown, unless its grouping is named."""
        coded = _code(self.design.coder, table)
        rows = Rows(coded.matrix, coded.offset, roles=coded.roles)
        if not self.design.groupings:
            return rows
        return rows.with_roles(levels=np.where(self._are_named(settings), rows.roles["levels"], -1))

    def _are_named(self, settings: Settings) -> list[bool]:
        return [settings.columns.keys() >= set(each.columns) for each in self.design.groupings]

    def average(self, settings: Settings, population: Population) -> Averages:
        """Average the mean over the population, at each setting."""
        batches = self._batches(settings, population)
        parts = (self.model.average(self._rows(table, settings), each) for table, each in batches)
        return reduce(add, parts)

    def slopes(
        self, names: list[Hashable], settings: Settings, population: Population
    ) -> list[Averages]:
        """The average derivative in each variable. It is blank where the mean has none."""
        slopes = self._derivatives(names, settings, population, _STEP)
        computed = [name for name in names if self._is_computed(name)]
        # At a jump, half the step gives twice the quotient.
        for name, finer in self._derivatives(computed, settings, population, _STEP / 2).items():
            sizes = np.abs(finer.values) + self.model.errors(finer).std_errors
            jumps = np.abs(finer.values - slopes[name].values) > 1e-3 * sizes
            if jumps.any():
                warn(
                    f"The slope in {name!r} is NaN, since the mean jumps at the value of some "
                    "rows. Compare values of it with contrasts()."
                )
            slopes[name] = slopes[name].blanked(jumps)
        return [slopes[name] for name in names]

    def _is_computed(self, name: Hashable) -> bool:
        variables = self.design.coder.variables
        return any(each.expression.code for each in variables if name in each.columns)

    def _derivatives(
        self, names: list[Hashable], settings: Settings, population: Population, step: float
    ) -> dict[Hashable, Averages]:
        model = self.model
        # Where the mean rests on the design through η alone, only a variable's own terms are coded.
        has_effects = any(self._are_named(settings)) or (
            self.design.groupings and not model.is_linear
        )
        has_aliases = self.fitted.estimability.aliases is not None
        is_direct = isinstance(model, LinkedMean) and not has_effects and not has_aliases
        found: dict[Hashable, Averages] = {}
        for table, weights in self._batches(settings, population) if names else ():
            rows = self._rows(table, settings)
            chain = ChainRule(model, rows, weights) if is_direct else None
            for name in dict.fromkeys(names):
                try:
                    if chain is None:
                        part = self._quotient(PopulationBatch(table, weights), settings, name, step)
                    else:
                        part = chain.along(self._tangent(table, name, step))
                except UndefinedError as error:
                    warn(
                        f"The slope in {name!r} is NaN. {error.fault} just beside some row's value."
                    )
                    part = model.average(rows, weights).blanked(True)
                found[name] = found[name] + part if name in found else part
        return found

    def _quotient(
        self, batch: PopulationBatch, settings: Settings, name: Hashable, step: float
    ) -> Averages:
        """The central difference quotient of the average mean."""
        numbers, steps = self._steps(batch.table, name, step)
        parts = []
        for signed in (steps, -steps):
            with _moved(batch.table, name, numbers + signed):
                rows = self._rows(batch.table, settings)
            parts.append(self.model.average(rows, scaled(batch.weights, 1 / (2 * signed))))
        return parts[0] + parts[1]

    def _tangent(self, table: InputTable, name: Hashable, step: float) -> Tangent:
        coder, columns = _terms_with(self.design.coder, name)
        if not self._is_computed(name):
            # Those columns are multiples of the variable.
            with _moved(table, name, np.ones(table.count)):
                return Tangent(columns, _code(coder, table).x, 0.0)
        numbers, steps = self._steps(table, name, step)
        with _moved(table, name, numbers + steps):
            above = _code(coder, table)
        with _moved(table, name, numbers - steps):
            below = _code(coder, table)
        offset = 0.0 if below.offset is None else (above.offset - below.offset) / (2 * steps)
        return Tangent(columns, (above.x - below.x) / (2 * steps[:, None]), offset)

    def _steps(self, table: InputTable, name: Hashable, step: float) -> tuple[Floats, Floats]:
        """A variable's values, and a share of its spread or, near 0, of the value itself.

        That keeps log(x) defined, and its quotient near its derivative.
        """
        if name not in self._spreads:
            fitted = to_numbers(self.fitted_rows.columns[name], name)
            self._spreads[name] = float(np.nanstd(fitted)) or 1.0
        spread = self._spreads[name]
        least = _LEAST_SCALE * spread if self._is_computed(name) else spread
        numbers = to_numbers(table.values(name), name)
        sizes = np.nan_to_num(np.abs(numbers))
        # A step that is a whole number of the value's last digits is taken exactly.
        return numbers, (sizes + step * np.clip(sizes, least, spread)) - sizes


def _code(coder: Coder, table: InputTable) -> Coded:
    with np.errstate(all="ignore"):
        try:
            coded = coder.code(table, "nan")
        except ConformalError as error:
            # The rows are made up, so their labels would only mislead.
            raise UndefinedError(str(error).partition(" in row")[0]) from None
    if not coded.complete.all():
        gaps = [
            each.label for each in coder.variables if missing_in(each.evaluate(table).values).any()
        ]
        raise UndefinedError(f"There is no value of {listing(gaps)}")
    return coded


@contextmanager
def _moved(table: InputTable, name: Hashable, numbers: Floats) -> Iterator[None]:
    """Give a variable other values for a while. A step past a spline's end is not warned of."""
    before = table.values(name)
    table.assume(name, numbers)
    try:
        with held_warnings():
            yield
    finally:
        table.assume(name, before)


def _terms_with(coder: Coder, name: Hashable) -> tuple[Coder, Ints]:
    """A coder of the offsets and of the columns that hold a variable, with their places."""
    blocks = [
        block
        for block in coder.layout.blocks
        if any(name in coder.variables[part.variable].columns for part in block.parts)
    ]
    count = len(coder.variables)
    used = sorted({part.variable for block in blocks for part in block.parts})
    used += range(count - coder.offsets, count)
    columns: list[int] = []
    moved = []
    for block in blocks:
        start = len(columns)
        columns += range(block.start, block.stop)
        parts = tuple(part._replace(variable=used.index(part.variable)) for part in block.parts)
        moved.append(replace(block, start=start, stop=len(columns), parts=parts))
    variables = [coder.variables[place] for place in used]
    levels = {new: coder.levels[old] for new, old in enumerate(used) if old in coder.levels}
    return Coder(variables, coder.offsets, levels, Layout(moved, []), []), np.array(
        columns, np.intp
    )


def _all_combinations(sizes: list[int], most: int, names: Iterable[Hashable]) -> Ints:
    """A line of positions for each variable."""
    count = math.prod(sizes)
    if count > most:
        raise ConformalError(
            f"The values of {listing(list(names))} have {count:,} combinations, and the limit is "
            f"{most:,}. Name fewer values, or leave out `over`."
        )
    return np.indices(sizes).reshape(len(sizes), count)
