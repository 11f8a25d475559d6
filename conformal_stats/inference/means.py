"""Means, contrasts and slopes: set some variables in every row, and average the model's means."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, row_lengths
from conformal_stats.blocks import blocks, members
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.ranks import miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.errors import (
    ConformalError,
    check_choice,
    check_flags,
    did_you_mean,
    listing,
    public,
    warn,
)
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.inference.averages import Averages, LogTimeOrHazard, MeanModel
from conformal_stats.inference.populations import Averager
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import ColumnUnits, Units
from conformal_stats.reading.reader import assemble

# --------------------------------------------------------------------------------------------------
# The weights of each kind of contrast.

_MOST_PAIRS = 50_000


class ContrastWeights(NamedTuple):
    """Some named contrasts among `size` cells, as the `values` at some `lines` and `cells`."""

    names: list[Any]
    size: int
    lines: Ints
    cells: Ints
    values: Floats

    def repeated(self, families: int, labels: int) -> Any:
        """The sparse matrix that takes them within each family of cells, for each label."""
        from scipy import sparse

        family = np.arange(families)[:, None, None]
        label = np.arange(labels)[:, None]
        lines = (family * len(self.names) + self.lines) * labels + label
        cells = (family * self.size + self.cells) * labels + label
        values = np.tile(self.values, families * labels)
        shape = families * len(self.names) * labels, families * self.size * labels
        return sparse.csr_array((values, (lines.ravel(), cells.ravel())), shape)


def _contrasts_of(kind: Any, compared: dict[Hashable, pd.Index], sign: str) -> ContrastWeights:
    cells = list(product(*compared.values()))
    if len(cells) < 2:
        raise ConformalError('Contrasts need two or more values to compare, as in {"x": [1, 2]}.')
    if isinstance(kind, Mapping) and kind:
        keys = [cell if len(cell) > 1 else cell[0] for cell in cells]
        matrix = np.array([_own_weights(name, weights, keys) for name, weights in kind.items()])
        lines, places = matrix.nonzero()
        return ContrastWeights(list(kind), len(cells), lines, places, matrix[lines, places])
    if check_choice("kind", kind, ("pairwise", "reference", "consecutive")) != "pairwise":
        later = np.arange(1, len(cells))
        earlier = later - 1 if kind == "consecutive" else 0 * later
    elif math.comb(len(cells), 2) <= _MOST_PAIRS:
        earlier, later = np.triu_indices(len(cells), 1)
    else:
        raise ConformalError(
            f"{len(cells):,} values have more pairs than the limit of {_MOST_PAIRS:,}. "
            'Use kind="reference", or name fewer values.'
        )
    texts = [":".join(map(_as_text, cell)) for cell in cells]
    names = [f"{texts[b]} {sign} {texts[a]}" for a, b in zip(earlier, later, strict=True)]
    lines = np.tile(np.arange(len(names)), 2)
    signs = np.repeat([1.0, -1.0], len(names))
    return ContrastWeights(names, len(cells), lines, np.append(later, earlier), signs)


def _as_text(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")


def _own_weights(name: Hashable, weights: Any, keys: list[Any]) -> Floats:
    """Weights in the order of the levels, from a list or from a dict by level."""
    if isinstance(weights, pd.Series) and not isinstance(weights.index, pd.RangeIndex):
        weights = weights.to_dict()
    if isinstance(weights, Mapping):
        for level in weights.keys() - set(keys):
            raise ConformalError(
                f"The contrast {name!r} has {level!r}, which is not among the levels "
                f"{listing(keys, most=10)}.{did_you_mean(level, keys)}"
            )
        weights = [weights.get(key, 0) for key in keys]
    weights = list(weights) if pd.api.types.is_list_like(weights) else [weights]
    if len(weights) != len(keys):
        raise ConformalError(
            f"The contrast {name!r} needs {len(keys)} weights, for {listing(keys, most=10)}, and "
            f"has {len(weights)}."
        )
    if not all(isinstance(each, Real) and math.isfinite(each) for each in weights):
        raise ConformalError(f"The weights of the contrast {name!r} must be finite numbers.")
    return np.array(weights, float)


# --------------------------------------------------------------------------------------------------
# The law of the largest |t| of several lines.
#
# References
# ----------
# Hothorn, Bretz and Westfall (2008), "Simultaneous inference in general parametric models",
# Biometrical Journal 50.
# Genz and Bretz (2009), "Computation of multivariate normal and t probabilities", Springer.

_DIRECTIONS = 2**13
_BINS = 250
# With more lines or dimensions than these, Šidák's bound stands in.
_MOST_JOINT_LINES = 2000
_MOST_DIMENSIONS = 100


class LargestT:
    """The chance that any of some t statistics lies beyond ±t. Their covariance is root @ root.T.

    In d dimensions the statistics are r · (a · u), for each line's unit vector a, a uniform
    direction u, and a radius r whose r² / d has an F law. The radius is integrated exactly, and
    the direction over fixed points, so that no seed is involved. Without a `root`, the chance is
    Šidák's bound for `count` lines.

    That law gives all lines one estimated scale. Where `scales_differ`, as with clusters, it would
    be too narrow, so the lines keep their own t laws and are joined as normal ones are.
    """

    def __init__(self, count: int, root: Floats | None, *, scales_differ: bool) -> None:
        self.count = count
        self._scales_differ = scales_differ
        self._dimensions = 0
        if root is None or count < 2:
            return
        lines = root / row_lengths(root)[:, None]
        basis = find_basis(lines.T)
        if basis.rank > _MOST_DIMENSIONS:
            return
        self._dimensions = basis.rank
        # Axes that follow the lines in their order do not depend on how the design is coded.
        loadings = lines @ basis.whiten(lines.T) / np.sqrt(lines.shape[1])
        loadings *= _BINS * np.sign(loadings[basis.kept].diagonal())
        directions = _directions(self._dimensions)
        # The sizes |a · u| are tallied, for the largest line and for all.
        self._tallies = np.zeros((_BINS + 1, 2))
        for block in blocks(len(directions), count):
            places = (np.abs(loadings @ directions[block].T) + 0.5).astype(np.intp)
            self._tallies[:, 0] += np.bincount(places.max(axis=0), minlength=_BINS + 1)
            self._tallies[:, 1] += np.bincount(places.ravel(), minlength=_BINS + 1) / count

    def pvalues(self, t: Floats, df: Floats) -> Floats:
        from scipy.special import stdtr

        single = 2 * stdtr(df, -np.abs(t))
        if self._dimensions:
            return np.minimum(single * self._multiples(t, df), 1.0)
        with np.errstate(divide="ignore"):
            return -np.expm1(self.count * np.log1p(-single))

    def critical_values(self, alpha: float, df: Floats) -> Floats:
        """The t at which the chance is α."""
        from scipy.special import stdtrit

        df, places = np.unique(df, return_inverse=True)
        values = -stdtrit(df, np.expm1(np.log1p(-alpha) / max(self.count, 1)) / -2)
        # The multiple changes far more slowly than the chance does, so the secant rule is quick.
        before = gaps_before = None
        for _ in range(50 if self._dimensions else 0):
            gaps = -stdtrit(df, alpha / 2 / self._multiples(values, df)) - values
            steps = gaps
            if before is not None:
                changes = gaps_before - gaps
                steps = gaps * np.divide(
                    values - before, changes, np.ones(len(df)), where=changes != 0
                )
            before, gaps_before = values, gaps
            values = values + steps
            if not (np.abs(steps) > 1e-4).any():
                break
        return values[places]

    def _multiples(self, t: Floats, df: Floats) -> Floats:
        """The chance for the largest line, over that for one.

        Both are taken from the same points, so that most of their error cancels.
        """
        from scipy.special import chdtrc, fdtrc, ndtri, stdtr

        if self._scales_differ:
            t = ndtri(stdtr(df, -np.abs(t)))
        used = np.flatnonzero(self._tallies[:, 1])
        squares = (t[:, None] * _BINS / np.maximum(used, 0.25)) ** 2
        if self._scales_differ or np.isinf(df).all():
            tails = chdtrc(self._dimensions, squares)
        else:
            tails = fdtrc(
                self._dimensions, np.minimum(df, 1e7)[:, None], squares / self._dimensions
            )
        largest, each = (tails @ self._tallies[used]).T
        return np.divide(largest, each, out=np.full(len(t), float(self.count)), where=each > 0)


@lru_cache(maxsize=8)
def _directions(dimensions: int) -> Floats:
    """Points that are spread evenly over the unit sphere."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    cube = qmc.Sobol(dimensions, scramble=False).random(_DIRECTIONS) + 0.5 / _DIRECTIONS
    normals = ndtri(cube)
    return normals / row_lengths(normals)[:, None]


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


def _named_and_held(averager: Averager, variables: Any, by: Any) -> list[dict[Hashable, pd.Index]]:
    named, held = averager.named_values(variables), averager.named_values(by)
    if both := [name for name in named if name in held]:
        raise ConformalError(f"{listing(both)} cannot be both compared and in `by`.")
    return [named, held]


def _carried_slopes(model: MeanModel, means: Averages, slopes: Averages, units: Units) -> Averages:
    """A mean m is carried back to g(m), whose slope is g′(m) ṁ. Both m and ṁ are estimated."""
    step = 1e-4 * np.std(model.fitted.y)
    below, at, above = (
        model.carrying_slopes(replace(means, values=means.values + shift), units)
        for shift in (-step, 0, step)
    )
    through_mean = means.mapped(0 * at, slopes.values * (above - below) / (2 * step))
    return slopes.mapped(at * slopes.values, at) + through_mean


def _to_compare(model: MeanModel, means: Averages, units: Units, *, ratio: bool) -> Averages:
    """Put means on the scale on which contrasts are linear: for ratios, that of logs."""
    if model.is_log:
        return means
    means = model.without_edges(means)
    if isinstance(units, ColumnUnits):
        means = model.estimable(means)
        means = means.mapped(units.measured(means.values), model.carrying_slopes(means, units))
    elif (
        ratio and model.fitted.design.back_transform and not model.fitted.design.response_is_column
    ):
        warn(
            f"These are ratios of means of {units.name}. For ratios in the units of its "
            "column, add back_transform=True."
        )
    if not ratio:
        return means
    means = model.estimable(means)
    if (means.values <= 0).any():
        warn("Some ratios are NaN, since a mean is not positive. Leave out ratio=True.")
    values = np.where(means.values > 0, means.values, np.nan)
    return means.mapped(np.log(values), np.nan_to_num(1 / values))


def _test_columns(
    model: MeanModel, lines: Averages, alpha: float, family_size: int = 1, *, are_logs: bool = False
) -> dict[str, Floats]:
    """Limits, and tests of 0, that hold at once for each run of `family_size` lines."""
    errors = model.errors(lines)
    std_errors = np.where(np.isnan(lines.values), np.nan, errors.std_errors)
    tested = np.flatnonzero(std_errors > 0)
    root = model.joint_root(lines, errors) if 1 < family_size <= _MOST_JOINT_LINES else None
    margins = 0 * std_errors
    pvalues = np.full(len(margins), np.nan)
    for _, inside in members(tested // (family_size if family_size > 1 else len(margins))):
        own = tested[inside]
        own_root = None if root is None else root[own]
        count = min(len(own), family_size)
        law = LargestT(count, own_root, scales_differ=model.estimates.is_hotelling)
        margins[own] = law.critical_values(alpha, errors.df[own]) * std_errors[own]
        pvalues[own] = law.pvalues(lines.values[own] / std_errors[own], errors.df[own])
    with np.errstate(over="ignore"):
        shown = np.exp if are_logs else np.asarray
        return {
            "estimate": shown(lines.values),
            "std_error": std_errors * shown(lines.values) if are_logs else std_errors,
            "lower": shown(lines.values - margins),
            "upper": shown(lines.values + margins),
            "pvalue": pvalues,
        }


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
    quantity = model.shown_name(units, is_rate=False)
    return PlottedTable.of("means", table, 1 - float(*levels.values()), quantity)


class Means(CanPredict):
    """What the model says of means. Like the coefficients' tests, this assumes that it is right."""

    @public
    def means(
        self,
        variables: Any = None,
        by: Any = None,
        *,
        over: Any = None,
        level: float = 0.95,
        back_transform: bool = False,
    ) -> PlottedTable:
        """Set some variables in every fitted row, and average the predicted means.

        Random effects are averaged out, unless their grouping is named. An exposure is set to 1,
        and weights its row.
        A survival fit averages the logs of its median times or, for Cox, of its hazard ratios.

        Parameters
        ----------
        variables : str, list or dict, optional
            As in ``"g"``, ``["a", "b"]`` or ``{"dose": [1, 2]}``. A number without values takes
            each of its own, or its quartiles if it has more than twelve.
        by : str, list or dict, optional
            Further variables.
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
        named, held = _named_and_held(averager, variables, by)
        settings = averager.settings(named | held)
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
        alpha = float(miscoverage(level))
        check_flags(ratio=ratio, adjust=adjust)
        units = Units.of(self._fitted, back_transform)
        averager = Averager(self._fitted)
        model = averager.model
        compared, held = _named_and_held(averager, variables, by)
        settings = averager.settings(held | compared)
        is_ratio = ratio or model.is_log
        weights = _contrasts_of(kind, compared, "/" if is_ratio else "-")
        means = averager.average(settings, averager.population(over, settings))
        matrix = weights.repeated(len(settings) // weights.size, model.lines_per_row)
        contrasts = model.estimable(_to_compare(model, means, units, ratio=ratio).combined(matrix))
        family_size = len(weights.names) * model.lines_per_row if adjust else 1
        columns = _test_columns(model, contrasts, alpha, family_size, are_logs=is_ratio)
        table = pd.DataFrame(columns, _index([*held.items(), ("contrast", weights.names)], model))
        quantity = f"{model.shown_name(units)}: {'ratio' if is_ratio else 'difference'}"
        return PlottedTable.of("ratios" if is_ratio else "contrasts", table, level, quantity)

    @public
    def slopes(
        self,
        variables: Any = None,
        by: Any = None,
        *,
        over: Any = None,
        level: float = 0.95,
        back_transform: bool = False,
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
        back_transform : bool, default False
            Give the slope of the mean that `means` carries back.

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
        units = Units.of(self._fitted, back_transform)
        averager = Averager(self._fitted)
        model = averager.model
        names = averager.sloped(variables)
        settings = averager.settings(averager.named_values(by))
        population = averager.population(over, settings)
        slopes = [model.estimable(each) for each in averager.slopes(names, settings, population)]
        if isinstance(units, ColumnUnits):
            means = model.estimable(averager.average(settings, population))
            slopes = [_carried_slopes(model, means, each, units) for each in slopes]
        parts = [_test_columns(model, each, alpha) for each in slopes]
        columns = {
            column: np.hstack([part[column].reshape(len(settings), -1) for part in parts]).ravel()
            for column in parts[0]
        }
        table = pd.DataFrame(
            columns, _index([*settings.values.items(), ("variable", names)], model)
        )
        quantity = f"{'log ' if model.is_log else ''}{model.shown_name(units)}: slope"
        return PlottedTable.of("contrasts", table, level, quantity)

    def _predict_means(
        self, newdata: Any, levels: dict[str, Fraction], units: Units, unseen: str
    ) -> pd.DataFrame:
        self._fitted.check_question("means")
        return _mean_limits(self._fitted, newdata, levels, units, unseen)
