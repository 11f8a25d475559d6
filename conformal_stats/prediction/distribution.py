"""Predictive distributions, one for each new row, and several of them in one picture."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks, members
from conformal_stats.core.distribution import Distribution
from conformal_stats.core.ranks import as_fraction, miscoverage
from conformal_stats.data.frames import as_numbers
from conformal_stats.display import curves
from conformal_stats.display.curves import Curve, MarkedSet, draw_overlay, draw_sets
from conformal_stats.errors import ConformalError, check_choice, check_count, public
from conformal_stats.fitting.source import HasSource, source_of
from conformal_stats.prediction.envelope import (
    MOST_CELLS,
    Envelope,
    PredictedRows,
    draw_from,
    plot_survival,
    probabilities_at,
    whole_range,
)
from conformal_stats.prediction.intervals import named_levels, set_columns
from conformal_stats.prediction.units import Units
from conformal_stats.reading.call import resolve_seed
from conformal_stats.reading.reader import Cases
from conformal_stats.storage import Stored

# --------------------------------------------------------------------------------------------------
# Predictive distributions, one for each new row.

_MOST_PANELS = 12


class PredictiveDistribution(Envelope, Stored, kind="distribution"):
    """One conformal predictive distribution for each new row. Made by `fit.distribution`.

    Wherever a method takes `y`, give a number or one number per row, and get a Series on the
    rows' index. ``dist[i]`` and ``dist[i:j]`` pick rows by position.

    Examples
    --------
    >>> data = pd.DataFrame({"y": [1, 2, 3, 4, 5, 6, 7, 8, 9]})
    >>> dist = cs.conformal("y ~ 1", data).distribution(data.head(1))
    >>> dist.q_plus(3).item(), dist.q_minus(3).item(), dist.pv(3).item()
    (0.2, 0.4, 0.8)
    """

    def __init__(
        self,
        fit: HasSource,
        cases: Cases,
        back_transform: bool = False,
        held_out: Ints | None = None,
    ) -> None:
        source = source_of(fit)
        self._fit = fit
        self._back_transform = back_transform
        units = Units.of(source.fitted, back_transform)
        self._predicted = PredictedRows(source, cases, units, held_out)

    @property
    def _distribution(self) -> Distribution:
        return self._predicted.distribution

    def __len__(self) -> int:
        return len(self._predicted.cases.index)

    def __getitem__(self, rows: Any) -> "PredictiveDistribution":
        if isinstance(rows, int | np.integer | slice):
            # A range picks these without listing every row.
            positions = np.array(range(len(self))[rows], dtype=np.intp, ndmin=1)
        elif np.size(rows) == 0:
            positions = np.arange(0)
        else:
            positions = np.arange(len(self))[np.asarray(rows)]
        taken = self._predicted.take(positions)
        return PredictiveDistribution(self._fit, taken.cases, self._back_transform, taken.held_out)

    def __iter__(self) -> Iterator["PredictiveDistribution"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        fitted = self._predicted.source.fitted
        rows = "1 row" if len(self) == 1 else f"{len(self):,} rows"
        basis = f"{fitted.method.name} on {len(fitted.calibration.scores):,} scores"
        return f"<PredictiveDistribution of {self._predicted.units.name}: {rows}, {basis}>"

    def quantile(self, p: Any) -> pd.Series | pd.DataFrame:
        """The ⌈pm⌉-th of the m atoms, moved to the nearest possible response.

        Parameters
        ----------
        p : float, sequence of float or Series
            A probability from 0 to 1, or several. A Series gives each row its own.

        Returns
        -------
        Series, or for a sequence a DataFrame with a column for each probability

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).quantile([0.25, 0.75]).round()
           0.25  0.75
        0   1.0   3.0
        """
        predicted = self._predicted
        if isinstance(p, pd.Series):
            probabilities = _probabilities(predicted.of_complete_rows(p, "p"))
            return predicted.cases.series(_quantile_by_row(predicted, probabilities), "quantile")
        columns = {
            each: predicted.units.quantile(self._distribution, as_fraction(each))
            for each in np.ravel(_probabilities(p)).tolist()
        }
        if np.ndim(p) == 0:
            return predicted.cases.series(columns.popitem()[1], "quantile")
        if not columns:
            raise ConformalError("`p` is empty. Give one or more probabilities, such as 0.5.")
        return predicted.cases.table(columns)

    def median(self) -> pd.Series:
        """The quantile at 0.5.

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 9]})
        >>> fit.distribution({"id": [1]}).median().round().item()
        2.0
        """
        medians = self._predicted.units.quantile(self._distribution, Fraction(1, 2))
        return self._predicted.cases.series(medians, "median")

    @public
    def mean(self) -> pd.Series:
        """The mean of the distribution, also in a back-transformed one's units.

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("log(y) ~ 1", {"y": [1, 2, 9]})
        >>> fit.distribution({"id": [1]}, back_transform=True).mean().round(2).item()
        4.0
        """
        predicted = self._predicted
        return predicted.cases.series(predicted.units.mean(self._distribution), "mean")

    def sample(self, size: int, seed: Any = None) -> pd.DataFrame:
        """Draw responses at random. Rows are drawn independently of each other.

        Parameters
        ----------
        size : int
            The number of draws for each row.
        seed : int or Generator, optional

        Returns
        -------
        DataFrame
            A row for each row, and a column for each draw.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).sample(5, seed=1).round()
        draw    0    1    2    3    4
        0     3.0  4.0  1.0  4.0  2.0
        """
        check_count("size", size)
        predicted = self._predicted
        self._check_columns(size, "draws")
        generator = np.random.default_rng(resolve_seed(seed))
        uniforms = generator.random((len(predicted.cases.rows), size))
        draws = predicted.units.shown(draw_from(self._distribution, uniforms))
        return self._frame(draws, pd.RangeIndex(size, name="draw"))

    def pmf(self) -> pd.DataFrame:
        """The probability of each value of a discrete response.

        Returns
        -------
        DataFrame
            A row for each row, and a column for each label or whole number that some row can take.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [0, 1, 1, 2]}, "poisson", score="residual")
        >>> fit.distribution({"id": [1]}).pmf()
        y     0    1     2
        0  0.25  0.5  0.25
        """
        predicted = self._predicted
        distribution = self._distribution
        labels = predicted.units.labels
        if not distribution.support.discrete:
            raise ConformalError(
                f"pmf() is for counts and labels, and {predicted.units.name!r} is continuous. "
                "Use cdf(), quantile() or sample()."
            )
        rows = np.arange(len(predicted.cases.rows))
        if labels is None:
            least, largest = whole_range(distribution)
            first = least.min() if len(rows) else 0.0
            last = largest.max(initial=first)
        else:
            first = 0.0
            last = len(labels) - 1.0
        self._check_columns(last - first + 1, "values")
        values = np.arange(first, last + 1)
        shares = np.empty((len(rows), len(values)))
        for block in blocks(*shares.shape, "Probabilities"):
            lines = np.tile(values, (len(rows[block]), 1))
            shares[block] = probabilities_at(distribution, rows[block], lines)
        names = values.astype(np.int64) if labels is None else list(labels)
        return self._frame(shares, pd.Index(names, name=predicted.units.name))

    def _check_columns(self, columns: float, noun: str) -> None:
        if len(self) * columns > MOST_CELLS:
            raise ConformalError(
                f"{len(self):,} rows by {columns:,.0f} {noun} are more than the limit of "
                f"{MOST_CELLS:,} cells. Take fewer rows at a time, as with dist[:1000]."
            )

    def _frame(self, values: Any, columns: pd.Index) -> pd.DataFrame:
        """A matrix over the complete rows, as a table over all rows."""
        cases = self._predicted.cases
        table = pd.DataFrame(values, np.flatnonzero(cases.complete), columns, copy=False)
        return table.reindex(range(len(self))).set_axis(cases.index.view())

    def crps(self, y: Any) -> pd.Series:
        """The continuous ranked probability score of `cdf` at the observed `y`. Less is better.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).crps(2).round(3).item()
        0.375
        """
        predicted = self._predicted
        scores = predicted.units.crps(self._distribution, predicted.responses(y))
        return predicted.cases.series(scores, "crps")

    @public
    def interval(
        self, level: float | Sequence[float] = 0.95, interval: str | None = None
    ) -> pd.DataFrame:
        """The same bounds as `predict` gives.

        Parameters
        ----------
        level : float or sequence of float, default 0.95
        interval : {"equal-tailed", "symmetric", "lower-bound", "upper-bound"}, optional

        Returns
        -------
        DataFrame
            `lower` and `upper`, with `size` and `labels` where the family has them.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": range(1, 20)})
        >>> fit.distribution({"id": [1]}).interval(level=0.8)
           lower  upper
        0    2.0   18.0
        """
        predicted = self._predicted
        columns: dict[str, Floats] = {}
        for ending, alpha in named_levels(level).items():
            columns |= set_columns(predicted.bounds(alpha, interval), predicted.units, ending)
        return predicted.cases.table(columns)

    @public
    def plot(self, kind: str | None = None, level: float = 0.95, ax: Any = None) -> Any:
        """Draw each row's predictive curve or envelope, with its set at `level` marked.

        Parameters
        ----------
        kind : {"pv", "envelope", "survival"}, optional
            The predictive curve, a bar chart for counts; Q⁻, Q and Q⁺; or all rows' survival curves
            in one panel. The default is "pv", or "survival" for a survival fit.
        level : float, default 0.95
        ax : Axes or array of Axes, optional
            One for each row.

        Returns
        -------
        Axes, or an array of them for up to 12 rows

        Examples
        --------
        >>> data = cs.designs.linear.draw(200, seed=1)
        >>> cs.conformal("y ~ z + w", data).distribution(data)[0].plot("envelope").get_xlabel()
        'y'
        """
        predicted = self._predicted
        if kind is None:
            kind = "survival" if predicted.source.fitted.family.is_censored else "pv"
        check_choice("kind", kind, [*curves.PLOTS, "survival"])
        if not 0 < len(self) <= _MOST_PANELS:
            raise ConformalError(
                f"plot() draws 1 to {_MOST_PANELS} rows, and this has {len(self):,}. "
                "Pick some, as with dist[0] or dist[:6]."
            )
        if kind == "survival":
            return plot_survival(predicted, [float(1 - miscoverage(level))], ax)
        drawn = [predicted_rows_of(row).curve(miscoverage(level)) for row in self]
        return curves.draw_rows(drawn, list(self._predicted.cases.index), kind, level, ax)

    def _state(self) -> dict[str, Any]:
        cases = self._predicted.cases.state()
        return {
            "source": self._fit,
            "cases": cases,
            "back_transform": self._back_transform,
            "held_out": self._predicted.held_out,
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "PredictiveDistribution":
        cases = Cases.from_state(state["cases"])
        return cls(state["source"], cases, state["back_transform"], state["held_out"])


def predicted_rows_of(distribution: PredictiveDistribution) -> PredictedRows:
    """What a distribution answers from, which users are not shown."""
    return distribution._predicted


def _probabilities(p: Any) -> Floats:
    probabilities = as_numbers(p, "p")
    if probabilities.ndim > 1 or not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise ConformalError("`p` must be a probability from 0 to 1, such as 0.5, or a list.")
    return probabilities


def _quantile_by_row(predicted: PredictedRows, probabilities: Floats) -> Any:
    """Ask each set of rows that share a probability."""
    distinct, codes = np.unique(probabilities, return_inverse=True)
    positions = np.flatnonzero(predicted.cases.complete)
    quantiles = predicted.units.shown(np.full(len(codes), np.nan))
    for code, rows in members(codes):
        distribution = predicted.take(positions[rows]).distribution
        quantiles[rows] = predicted.units.quantile(distribution, as_fraction(distinct[code]))
    return quantiles


# --------------------------------------------------------------------------------------------------
# Several distributions in one picture: ours, and frozen ones from scipy.


@public
def plot_curves(distributions: Mapping[Any, Any], ax: Any = None) -> Any:
    """Overlay predictive curves, or confidence curves.

    Parameters
    ----------
    distributions : dict
        Maps each name to a `PredictiveDistribution` of one row, or to a frozen scipy
        distribution, such as an oracle or a confidence distribution.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> design = cs.designs.linear
    >>> fit, new = cs.conformal("y ~ z", design.draw(200, seed=1)), design.draw(1, seed=2)
    >>> ax = cs.plot_curves({"y ~ z": fit.distribution(new), "oracle": design.oracle(new)})
    >>> len(ax.lines)
    2
    """
    return draw_overlay(_curves(distributions, None), ax)


@public
def plot_intervals(distributions: Mapping[Any, Any], level: float = 0.95, ax: Any = None) -> Any:
    """Stack the equal-tailed sets of several distributions.

    Parameters
    ----------
    distributions : dict
        As in `plot_curves`.
    level : float, default 0.95
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> design = cs.designs.linear
    >>> fit, new = cs.conformal("y ~ z", design.draw(200, seed=1)), design.draw(1, seed=2)
    >>> ax = cs.plot_intervals({"y ~ z": fit.distribution(new), "oracle": design.oracle(new)})
    >>> ax.get_title()
    '95% sets, with their medians'
    """
    return draw_sets(_curves(distributions, miscoverage(level)), level, ax)


def _curves(distributions: Mapping[Any, Any], alpha: Fraction | None) -> dict[Any, Curve]:
    if not isinstance(distributions, Mapping) or not distributions:
        raise ConformalError('`distributions` must be a dict of names, such as {"mine": dist[0]}.')
    curves = {}
    for name, each in distributions.items():
        if isinstance(each, PredictiveDistribution) and len(each) == 1:
            curves[name] = predicted_rows_of(each).curve(alpha)
        elif hasattr(each, "ppf") and np.size(each.ppf(0.5)) == 1:
            curves[name] = _scipy_curve(each, alpha)
        else:
            raise ConformalError(
                f"{name!r} must be one distribution: a single row, such as dist[0], or a frozen "
                "scipy distribution."
            )
    return curves


def _scipy_curve(law: Any, alpha: Fraction | None) -> Curve:
    def quantile(probability: Fraction | float) -> float:
        return float(np.ravel(law.ppf(float(probability)))[0])

    discrete = hasattr(law, "pmf")
    low = quantile(0.0005)
    high = quantile(0.9995)
    median = quantile(0.5)
    if discrete:
        y = np.arange(low, high + 1, np.ceil((high - low + 1) / 800))
        at_or_above = law.sf(y - 1)
    else:
        y = np.sort(np.append(np.linspace(low, high, 600), median))
        at_or_above = law.sf(y)
    pv = np.minimum(1, 2 * np.minimum(law.cdf(y), at_or_above))
    marked = None
    if alpha is not None:
        lower = quantile(alpha / 2)
        upper = quantile(1 - alpha / 2)
        marked = MarkedSet(lower, upper, holds=(lower <= y) & (y <= upper))
    return Curve(y=y, pv=pv, discrete=discrete, centre=median, marked=marked)
