"""Means, contrasts and slopes: set some variables in every row, and average the model's means."""

import math
from collections.abc import Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.ranks import miscoverage
from conformal_stats.core.request import is_nested
from conformal_stats.core.rows import Rows
from conformal_stats.data.columns import to_levels, to_numbers
from conformal_stats.data.frames import as_frame, column_values
from conformal_stats.data.levels import UnseenLevelError, bare_array
from conformal_stats.display.tables import PlottedTable
from conformal_stats.errors import (
    ConformalError,
    did_you_mean,
    held_warnings,
    listing,
    public,
    warn,
)
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.formula.variables import InputTable
from conformal_stats.inference.averages import Averages, LogTimeOrHazard, MeanModel
from conformal_stats.inference.contrasts import contrasts_of
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import assemble

# --------------------------------------------------------------------------------------------------
# The values to which variables are set, and the rows over which means are averaged.

# A number with more values than this is set to its quartiles, unless the user names others.
_MOST_VALUES = 12
_MOST_GRID_ROWS = 10**6
_MOST_LINES = 50_000
_CELLS_AT_ONCE = 2**20
# The step of a difference quotient, as a share of the variable's spread.
_STEP = 1e-5

# Numbers and times as floats, and all else as categories.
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


class Averager:
    """Averages one fit's means. Its rows are read once."""

    def __init__(self, fitted: FittedCall) -> None:
        self.fitted = fitted
        self.design = design = fitted.design
        self.model = MeanModel.of(fitted)
        self.frame = fitted.frame.loc[fitted.cases.complete, list(design.predictors)]
        groups = {name for each in design.groupings for name in each.columns}
        self.factors = set(groups)
        in_terms: set[Hashable] = set()
        for variable in design.coder.variables:
            expression = variable.expression
            self.factors.update(expression.columns[each] for each in expression.uses.as_labels)
            in_terms.update(() if expression.is_random_effect else variable.columns)
        self.factors.update(name for name, each in design.inputs.items() if not each.is_numeric)
        self.only_groups = groups - in_terms
        self._scales: dict[Hashable, tuple[float, float]] = {}
        self.fitted_rows = self._population_of(self.frame, fitted.cases.rows)

    def _read(self, values: Any, name: Hashable) -> Any:
        if name not in self.factors:
            return self.design.inputs[name].read(values)
        levels = to_levels(values, name)
        return levels.used().categorical()

    def _read_new(self, values: Any, name: Hashable) -> Any:
        """Read values that the user gave, and refuse a level that was not fitted."""
        column = self._read(values, name)
        if name in self.factors:
            try:
                to_levels(column, name).matched(self._levels(name).tolist(), str(name))
            except UnseenLevelError as error:
                raise ConformalError(error.fault) from None
        return column

    def _levels(self, name: Hashable) -> pd.Index:
        return self.fitted_rows.columns[name].categories

    def _population_of(self, frame: pd.DataFrame, rows: Rows) -> Population:
        """A row counts by its trials and its survey weight."""
        weights = np.ones(len(frame)) * rows.roles.get("trials", 1) * rows.roles.get("sampling", 1)
        columns = {name: self._read(column_values(frame, name), name) for name in frame}
        return Population(columns, weights / weights.sum())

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
            return pd.Index(self._levels(name).tolist(), tupleize_cols=False)
        numbers = self.fitted_rows.columns[name]
        distinct, firsts = np.unique(numbers, return_index=True)
        if len(distinct) > _MOST_VALUES:
            quartiles = np.quantile(numbers, [0.25, 0.5, 0.75], method="inverted_cdf")
            firsts = firsts[np.unique(distinct.searchsorted(quartiles))]
        return pd.Index(self.frame[name].iloc[firsts].tolist())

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

    def _outer_groups(self, name: Hashable, levels: pd.Categorical) -> Columns:
        """A room stays in its own school."""
        fitted = self.fitted_rows.columns
        firsts = np.unique(fitted[name].codes, return_index=True)[1]
        places = firsts[self._levels(name).get_indexer(levels.categories)[levels.codes]]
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
                axes[name] = column.unique()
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
        for name in ("trials", "sampling"):
            role = self.fitted.reader.roles.get(name)
            if role is not None and set(role.columns) <= set(frame.columns):
                weights *= role.read(frame).values
        return {name: self._read_new(column_values(frame, name), name) for name in names}, weights

    def _table(self, columns: Columns, count: int) -> InputTable:
        factors = {name: columns[name] for name in columns if name in self.factors}
        table = InputTable(pd.DataFrame(factors, pd.RangeIndex(count)), self.design.inputs)
        for name in columns.keys() - self.factors:
            table.assume(name, columns[name])
        return table

    def _numbers(self, columns: Columns, name: Hashable) -> Floats:
        column = columns[name]
        return to_numbers(to_levels(column, name), name) if name in self.factors else column

    def average(
        self, settings: Settings, population: Population, slope_in: Any = None, step: float = _STEP
    ) -> Averages:
        """Average the mean over the population at each setting, or its derivative in a variable."""
        from scipy import sparse

        size = len(population.weights)
        total = len(settings) * size
        signs = np.array([1.0] if slope_in is None else [1.0, -1.0])
        batch = max(_CELLS_AT_ONCE // self.model.cells_per_row, 5000) // len(signs)
        averages = None
        for start in range(0, total, batch):
            # The two rows of a difference are neighbours, so that they cancel before any sum grows.
            places = np.arange(start, min(start + batch, total)).repeat(len(signs))
            lines, picks = np.divmod(places, size)
            columns = {name: column[picks] for name, column in population.columns.items()}
            columns |= {name: column[lines] for name, column in settings.columns.items()}
            table = self._table(columns, len(places))
            weights = population.weights[picks]
            if slope_in is not None:
                numbers = self._numbers(columns, slope_in)
                steps = step * self._reach(slope_in, numbers) * np.tile(signs, len(places) // 2)
                # A step that is a whole number of the value's last digits is taken exactly.
                steps = np.copysign((np.abs(numbers) + np.abs(steps)) - np.abs(numbers), steps)
                table.assume(slope_in, numbers + steps)
                weights = np.nan_to_num(weights / (2 * steps))
            starts = lines.searchsorted(np.arange(len(settings) + 1))
            matrix = sparse.csr_array(
                (weights, np.arange(len(places)), starts), (len(settings), len(places))
            )
            # A step past a spline's last knot is nothing to warn of.
            with nullcontext() if slope_in is None else held_warnings():
                rows = self._rows(table, settings)
            part = self.model.average(rows, matrix)
            averages = part if averages is None else averages + part
        assert averages is not None
        return averages

    def _reach(self, name: Hashable, numbers: Floats) -> Floats:
        """The scale of a step: the variable's spread, or less near 0, where log(x) is steep."""
        if name not in self._scales:
            fitted = self._numbers(self.fitted_rows.columns, name)
            spread = float(np.nanstd(fitted)) or 1.0
            least = np.min(np.abs(fitted), where=np.abs(fitted) > 0, initial=spread)
            self._scales[name] = max(least, 1e-4 * spread), spread
        return np.clip(np.abs(numbers), *self._scales[name])

    def _rows(self, table: InputTable, settings: Settings) -> Rows:
        """Code the rows. A random effect is unknown, unless its grouping is named."""
        with np.errstate(all="ignore"):
            try:
                coded = self.design.coder.code(table, "nan")
            except ConformalError as error:
                raise UndefinedError(str(error).partition(" in row")[0]) from None
        if not coded.complete.all():
            raise UndefinedError("A term has no value")
        rows = Rows(coded.matrix, coded.offset, roles=coded.roles)
        if not self.design.groupings:
            return rows
        is_named = [settings.columns.keys() >= set(each.columns) for each in self.design.groupings]
        return rows.with_roles(levels=np.where(is_named, rows.roles["levels"], -1))

    def slope(self, name: Hashable, settings: Settings, population: Population) -> Averages:
        """The average derivative in a variable. It is blank where the mean has none."""
        try:
            averages = self.average(settings, population, name)
        except UndefinedError as error:
            warn(f"The slope in {name!r} is NaN. {error.fault} just beside the value of some row.")
            blank = self.average(settings, population)
            return blank.blanked(np.ones(len(blank.values), bool))
        variables = self.design.coder.variables
        if all(each.expression.code is None for each in variables if name in each.columns):
            return averages
        # At a jump, half the step gives twice the quotient.
        finer = self.average(settings, population, name, _STEP / 2)
        sizes = np.abs(averages.values) + self.model.errors(averages).std_errors
        jumps = np.abs(finer.values - averages.values) > 1e-3 * sizes
        if jumps.any():
            warn(
                f"The slope in {name!r} is NaN, since the mean jumps at the value of some rows. "
                "Compare values of it with contrasts()."
            )
        return averages.blanked(jumps)


def _all_combinations(sizes: list[int], most: int, names: Iterable[Hashable]) -> Ints:
    """A line of positions for each variable."""
    count = math.prod(sizes)
    if count > most:
        raise ConformalError(
            f"The values of {listing(list(names))} have {count:,} combinations, and the limit is "
            f"{most:,}. Name fewer values, or leave out `over`."
        )
    return np.indices(sizes).reshape(len(sizes), count)


# --------------------------------------------------------------------------------------------------
# The tables.


def _index(levels: list[tuple[Hashable, Any]], model: MeanModel) -> pd.Index:
    """All combinations of some named values, and last of any labels."""
    if model.labels is not None:
        levels = [*levels, ("label", model.labels)]
    levels = levels or [(None, ["all"])]
    names = [name for name, _ in levels]
    values = [pd.Index(each, tupleize_cols=False) for _, each in levels]
    if len(levels) == 1:
        return values[0].rename(names[0])
    picks = np.indices([len(each) for each in values]).reshape(len(values), -1)
    # With the levels in their own order, pandas finds lines without warning of unsorted ones.
    return pd.MultiIndex(values, picks, names=names)


def _mean_limits(
    fitted: FittedCall, newdata: Any, levels: dict[str, Fraction], units: Units, unseen: str
) -> pd.DataFrame:
    model = MeanModel.of(fitted)
    if isinstance(model, LogTimeOrHazard) and model.is_cox:
        raise ConformalError(
            'interval="confidence" does not combine with the cox family, whose baseline has no '
            'standard error here. Use contrasts() for hazard ratios, or family="weibull".'
        )
    cases = fitted.cases
    if newdata is not None:
        # A mean needs none of the columns that only set the spread.
        frame = as_frame(newdata, "newdata")
        roles = [role for name, role in fitted.reader.roles.items() if name == "exposure"]
        readings = {role: role.read_new(frame) for role in roles}
        cases = assemble(
            frame.index, fitted.design.code(frame, unseen), {}, readings, fitted.family
        )
    cases = fitted.estimability.checked(cases, unseen)
    columns = {}
    for name, found in model.row_columns(cases.rows, levels, units).items():
        values = np.full((len(cases.index), model.lines_per_row), np.nan)
        values[cases.complete] = found
        columns[name] = values.ravel()
    index = cases.index.view()
    if model.labels is not None:
        keys = index.repeat(len(model.labels)).to_frame(index=False)
        arrays = [column for _, column in keys.items()] + [model.labels * len(index)]
        index = pd.MultiIndex.from_arrays(arrays, names=[*index.names, "label"])
    table = pd.DataFrame({"fit": columns["estimate"]} | columns, index)
    if len(levels) > 1:
        return table
    return PlottedTable.of("means", table, 1 - float(*levels.values()), model.shown_name(units))


class Means(CanPredict):
    """What the model says of means. Like the coefficients' tests, this assumes that it is right."""

    @public
    def means(
        self,
        variables: Any = None,
        *,
        over: Any = None,
        level: float = 0.95,
        back_transform: bool = False,
    ) -> PlottedTable:
        """Set some variables in every fitted row, and average the predicted means.

        Random effects are averaged out, unless their grouping is named. An exposure is set to 1.
        A survival fit averages the logs of its median times or, for Cox, of its hazard ratios.

        Parameters
        ----------
        variables : str, list or dict, optional
            As in ``"g"``, ``["a", "b"]`` or ``{"dose": [1, 2]}``. A number without values takes
            each of its own, or its quartiles if it has more than twelve.
        over : "balanced" or DataFrame, optional
            Average over other rows. "balanced" is emmeans' grid: levels count alike, and numbers
            are at their means, unless they are two-valued or in ``factor()``.
        level : float, default 0.95
        back_transform : bool, default False
            Carry each mean and its limits back to the response's column. Under a log, that gives
            a geometric mean.

        Returns
        -------
        PlottedTable
            `estimate`, `std_error`, `lower` and `upper`, by the variables' values and any label.

        References
        ----------
        Searle, Speed and Milliken (1980), "Population marginal means in the linear model: an
        alternative to least squares means", The American Statistician 34.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> fit.means({"z": [0, 1]}).round(2)
           estimate  std_error  lower  upper
        z
        0     -1.11       0.07  -1.25  -0.97
        1      1.24       0.15   0.94   1.54
        """
        alpha = miscoverage(level)
        units = Units.of(self._fitted, back_transform)
        averager = Averager(self._fitted)
        model = averager.model
        settings = averager.settings(averager.named_values(variables))
        averages = model.estimable(averager.average(settings, averager.population(over, settings)))
        columns = model.mean_columns(averages, {"": alpha}, units)
        table = pd.DataFrame(columns, _index(list(settings.values.items()), model))
        return PlottedTable.of("means", table, level, model.shown_name(units))

    @public
    def contrasts(
        self,
        variables: Any,
        by: Any = None,
        *,
        kind: str | Mapping[Hashable, Any] = "pairwise",
        ratio: bool = False,
        adjust: bool = True,
        over: Any = None,
        level: float = 0.95,
        back_transform: bool = False,
    ) -> PlottedTable:
        """Compare the `means` of some variables, with limits and p-values that hold all at once.

        Parameters
        ----------
        variables, over, level, back_transform
            As in `means`.
        by : str, list or dict, optional
            Compare again with these variables set to each of their values.
        kind : {"pairwise", "reference", "consecutive"} or dict, default "pairwise"
            All pairs, each level against the first, or each against the one before. A dict names
            weights, as in ``{"trend": [-1, 0, 1]}`` or ``{"ends": {"low": -1, "high": 1}}``.
        ratio : bool, default False
            Give ratios of means, so risk ratios and not odds ratios. A survival fit always gives
            ratios, of hazards or of times.
        adjust : bool, default True
            Hold the level for all lines of one value of `by` together, by their largest t. That
            is Tukey's method for balanced pairs, and Dunnett's against a reference.

        Returns
        -------
        PlottedTable
            `estimate`, `std_error`, `lower`, `upper` and `pvalue`. The later level comes first.

        References
        ----------
        Hothorn, Bretz and Westfall (2008), "Simultaneous inference in general parametric models",
        Biometrical Journal 50.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> fit.contrasts({"z": [0, 1, 2]}, kind="reference").round(2)
                  estimate  std_error  lower  upper  pvalue
        contrast
        1 - 0         2.35       0.13   2.10   2.60     0.0
        2 - 0         4.70       0.26   4.19   5.21     0.0
        """
        from scipy import sparse

        alpha = float(miscoverage(level))
        units = Units.of(self._fitted, back_transform)
        averager = Averager(self._fitted)
        model = averager.model
        compared = averager.named_values(variables)
        held = averager.named_values(by)
        if both := [name for name in compared if name in held]:
            raise ConformalError(f"{listing(both)} cannot be both compared and in `by`.")
        settings = averager.settings(held | compared)
        is_ratio = ratio or model.is_log
        names, weights = contrasts_of(kind, compared, "/" if is_ratio else "-")
        means = averager.average(settings, averager.population(over, settings))
        families = len(settings) // weights.shape[1]
        weights = sparse.kron(weights, sparse.eye_array(model.lines_per_row), format="csr")
        weights = sparse.csr_array(sparse.kron(sparse.eye_array(families), weights, format="csr"))
        weights.eliminate_zeros()
        contrasts = model.estimable(model.to_compare(means, units, ratio=ratio).combined(weights))
        family_size = weights.shape[0] // families if adjust else 1
        columns = model.test_columns(contrasts, alpha, family_size, are_logs=is_ratio)
        table = pd.DataFrame(columns, _index([*held.items(), ("contrast", names)], model))
        quantity = f"{model.shown_name(units)}: {'ratio' if is_ratio else 'difference'}"
        return PlottedTable.of("ratios" if is_ratio else "contrasts", table, level, quantity)

    @public
    def slopes(
        self, variables: Any = None, by: Any = None, *, over: Any = None, level: float = 0.95
    ) -> PlottedTable:
        """Average the derivative of the mean in a predictor, through every term that holds it.

        For a survival fit, it is that of the log hazard or of the log time. A date counts in days.

        Parameters
        ----------
        variables : str or list, optional
            By default, every numeric predictor.
        by : str, list or dict, optional
            Average again with these variables set to each of their values.
        over, level
            As in `means`.

        Returns
        -------
        PlottedTable
            `estimate`, `std_error`, `lower`, `upper` and `pvalue`. Each line stands alone.

        References
        ----------
        Arel-Bundock, Greifer and Heiss (2024), "How to interpret statistical models using
        marginaleffects for R and Python", Journal of Statistical Software 111.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z * w", cs.designs.linear.draw(200, seed=1))
        >>> fit.slopes().round(2)
                  estimate  std_error  lower  upper  pvalue
        variable
        z             2.35       0.13   2.10   2.60     0.0
        w             1.63       0.13   1.37   1.88     0.0
        """
        alpha = float(miscoverage(level))
        averager = Averager(self._fitted)
        model = averager.model
        names = averager.sloped(variables)
        settings = averager.settings(averager.named_values(by))
        population = averager.population(over, settings)
        parts = [
            model.test_columns(model.estimable(averager.slope(name, settings, population)), alpha)
            for name in names
        ]
        columns = {
            column: np.hstack([part[column].reshape(len(settings), -1) for part in parts]).ravel()
            for column in parts[0]
        }
        table = pd.DataFrame(
            columns, _index([*settings.values.items(), ("variable", names)], model)
        )
        quantity = f"{'log ' if model.is_log else ''}{model.name}: slope"
        return PlottedTable.of("contrasts", table, level, quantity)

    def _predict_means(
        self, newdata: Any, levels: dict[str, Fraction], units: Units, unseen: str
    ) -> pd.DataFrame:
        self._fitted.check_question("means")
        return _mean_limits(self._fitted, newdata, levels, units, unseen)
