"""Reading some rows' distributions: their masses, envelopes, p-values and survival curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Picks
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.base import PooledAtoms
from conformal_stats.core.distribution import Bounds, Distribution
from conformal_stats.core.scores.labels import LabelDistribution
from conformal_stats.data.frames import per_row, positions_in
from conformal_stats.display.curves import Curve, MarkedSet, draw_survival
from conformal_stats.errors import ConformalError, check_choice
from conformal_stats.fitting.source import Source
from conformal_stats.prediction.intervals import label_members, reported_bounds
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import Cases

# --------------------------------------------------------------------------------------------------
# Values of the response at which to read a distribution.

GRID_POINTS = 201
MOST_CELLS = 10**8
_COLUMNS_OF_A_CURVE = 6


def check_size(rows: int, points: float) -> None:
    """Refuse a table of curves that would be too large."""
    if rows * points * _COLUMNS_OF_A_CURVE > MOST_CELLS:
        raise ConformalError(
            f"A curve of {rows:,} rows at {points:,.0f} values would have more than "
            f"{MOST_CELLS:,} cells. Take fewer rows, as with dist[:100], or a shorter grid `y`."
        )


def shared_grid(rows: int, grid: Floats) -> tuple[Ints, Floats]:
    """The same grid for each row, as positions and values."""
    check_size(rows, len(grid))
    return np.repeat(np.arange(rows), len(grid)), np.tile(grid, rows)


def spanning_grid(
    distribution: Distribution,
    cases: Cases,
    points: int = GRID_POINTS,
    holding: Sequence[float] = (),
) -> tuple[Ints, Floats]:
    """A grid for each row, as positions among all rows and values. Counts get whole numbers."""
    rows = len(cases.index)
    check_size(rows, 1 if distribution.support.discrete else points)
    low, high = map(cases.expand, _bulk(distribution, holding))
    step = (high - low) / (points - 1)
    counts = np.full(rows, points)
    if distribution.support.discrete:
        low = np.floor(low)
        step = np.maximum(np.ceil(step), 1)
        counts = np.nan_to_num(np.ceil((np.ceil(high) - low) / step)).astype(np.intp) + 1
    counts[~cases.complete] = 1
    check_size(rows, counts.sum() / max(rows, 1))
    positions = np.repeat(np.arange(rows), counts)
    starts = counts.cumsum() - counts
    steps_taken = np.arange(len(positions)) - starts[positions]
    return positions, low[positions] + step[positions] * steps_taken


def _bulk(distribution: Distribution, holding: Sequence[float]) -> tuple[Floats, Floats]:
    """A range that holds 99% of each distribution and some further values, with room to spare."""
    support = distribution.support
    centre = distribution.atoms.centre
    low = distribution.quantile(Fraction(1, 200))
    high = distribution.quantile(Fraction(199, 200))
    low = np.where(np.isnan(low), centre, low)
    high = np.where(np.isnan(high), centre, high)
    for value in filter(np.isfinite, holding):
        low = np.minimum(low, value)
        high = np.maximum(high, value)
    is_a_point = high - low <= 100 * support.tolerance(high, centre)
    room = np.where(is_a_point, 0.5, 0.08 * (high - low))
    return support.clip(low - room), support.clip(high + room)


# --------------------------------------------------------------------------------------------------
# The probabilities of a distribution's values, and draws from it.


def is_ordered(distribution: Distribution) -> bool:
    """Whether the response has quantiles and a distribution function."""
    return not isinstance(distribution, LabelDistribution) or distribution.is_ordered


def whole_range(distribution: Distribution) -> tuple[Floats, Floats]:
    """The least and the largest value of each row's discrete distribution."""
    least = distribution.quantile(Fraction(0))
    largest = distribution.quantile(Fraction(1))
    return np.nan_to_num(least), np.nan_to_num(largest)


def probabilities_at(distribution: Distribution, rows: Ints, values: Floats) -> Floats:
    """The probabilities of a line of consecutive whole numbers for each row.

    No row may have mass below its first value.
    """
    if isinstance(distribution, LabelDistribution):
        return distribution.shares[rows]
    ranks = distribution.ranks(np.repeat(rows, values.shape[1]), values.ravel())
    return np.diff(ranks.cdf().reshape(values.shape), axis=1, prepend=0)


def draw_from(distribution: Distribution, uniforms: Floats) -> Floats:
    """Draw from each row's distribution, once for each uniform number in its line."""
    if isinstance(distribution, LabelDistribution) and not distribution.is_ordered:
        mass_at_or_below = distribution.shares.cumsum(axis=1)
        # Rows without atoms have NaN for their total.
        sought = uniforms * mass_at_or_below[:, -1:]
        # A draw's code is the number of labels whose cumulative share it has passed.
        codes = sum(column[:, None] <= sought for column in mass_at_or_below.T)
        return np.where(np.isnan(sought), np.nan, codes)
    draws = np.full(uniforms.shape, np.nan)

    def draw_atoms(atoms: PooledAtoms, picks: Picks) -> float:
        rows = np.arange(len(draws))[picks]
        places = np.arange(0 if atoms.is_empty else len(rows))
        for block in blocks(len(places), 16 * uniforms.shape[1], "Drawing"):
            drawn = atoms.drawn(places[block], uniforms[rows[block]])
            support = distribution.support[rows[block], None]
            draws[rows[block]] = support.nearest(drawn, atoms.centre[block, None])
        return 0.0

    distribution.atoms.by_pool(draw_atoms)
    return draws


# --------------------------------------------------------------------------------------------------
# Some rows with their distributions, in the units that the user asked for.

_PLOTTED_POINTS = 800


@dataclass(frozen=True, eq=False)
class PredictedRows:
    """Some rows, with the `source` of their distributions and the `units` of all answers."""

    source: Source
    cases: Cases
    units: Units
    # If they are calibration rows, each held out: the place of each among those, or −1.
    held_out: Ints | None = None

    @cached_property
    def distribution(self) -> Distribution:
        fitted = self.source.fitted
        if self.cases.rows.width != len(fitted.design.names):
            raise ConformalError(
                "This distribution was stored when its fit's seasons had other levels, and it "
                "holds no times. Ask the fit for it again."
            )
        if self.held_out is None:
            return self.source.distribution(self.cases)
        picks = self.held_out[self.cases.complete]
        return fitted.calibration.distribution(None, fitted.rule, held_out=picks)

    def take(self, positions: Ints) -> "PredictedRows":
        held_out = None if self.held_out is None else self.held_out[positions]
        return PredictedRows(self.source, self.cases.take(positions), self.units, held_out)

    def of_complete_rows(self, values: Any, argument: str) -> Any:
        """Reduce one value per row to those of the complete rows. A single value stays as it is."""
        if not pd.api.types.is_list_like(values):
            return values
        if self.held_out is not None and isinstance(values, pd.Series):
            # The calibration rows may be some of the data's, or copies of them.
            positions = positions_in(values.index, self.cases.index)
            values = values.iloc[positions] if (positions >= 0).all() else values
        return per_row(values, self.cases.index, argument)[self.cases.complete]

    def responses(self, y: Any) -> Floats:
        """A response for each complete row, from one for all rows or one for each."""
        numbers = self.units.read(self.of_complete_rows(y, "y"))
        return np.broadcast_to(numbers, len(self.cases.rows))

    def ranks(self, rows: Ints, y: Floats) -> Any:
        return self.units.ranks(self.distribution, rows, y)

    def bounds(self, alpha: Fraction, interval: str | None) -> Bounds:
        """Intervals on the model's scale."""
        kind = self.units.kind(interval)
        return reported_bounds(self.source.fitted, self.distribution, self.cases, alpha, kind)

    def grids(self, points: int = GRID_POINTS, holding: Any = ()) -> tuple[Ints, Floats]:
        """For each row, values that span its distribution, with the row's position."""
        if self.units.labels is not None:
            return shared_grid(len(self.cases.index), np.arange(float(len(self.units.labels))))
        positions, values = spanning_grid(self.distribution, self.cases, points, holding)
        return positions, self.units.measured(values)

    def curve(self, alpha: Fraction | None) -> Curve:
        """The distribution of a single row, ready to draw, with its set at α if that is given."""
        if len(self.cases.rows) == 0:
            raise ConformalError(f"Row {self.cases.index[0]} lacks a predictor, so has no curve.")
        distribution = self.distribution
        bounds = None
        holding = []
        if alpha is not None:
            # Unnamed, the usual kind can fall back where the rows are too few for it.
            is_usual = distribution.curve_kind == distribution.usual_kind
            bounds = self.bounds(alpha, None if is_usual else distribution.curve_kind)
            holding = [bounds.lower[0], bounds.upper[0]]
        y = self.grids(_PLOTTED_POINTS, holding)[1]
        y = np.unique(y[np.isfinite(y)])
        ranks = self.ranks(np.zeros(len(y), dtype=np.intp), y)
        envelope = None
        centre = distribution.atoms.centre
        if is_ordered(distribution):
            envelope = (ranks.q_minus(), ranks.q(), ranks.q_plus())
            centre = distribution.quantile(Fraction(1, 2))
        return Curve(
            y=y,
            pv=ranks.pv(),
            discrete=distribution.support.discrete,
            centre=self.units.measured(centre)[0],
            marked=None if bounds is None else self._marked(bounds, y),
            envelope=envelope,
            response=self.units.name,
            labels=self.units.labels,
        )

    def _marked(self, bounds: Bounds, y: Floats) -> MarkedSet:
        bounds = self.units.bounds(bounds)
        labels = self.units.labels
        name = "set"
        if bounds.fell_back[0]:
            name = "symmetric set"
        elif self.distribution.curve_kind != self.distribution.usual_kind:
            # Here `predict` gives another set by default.
            name = "equal-tailed set"
        holds = bounds.covers(y) if labels is None else label_members(bounds, len(labels))[0]
        return MarkedSet(bounds.lower[0], bounds.upper[0], holds, name)


# --------------------------------------------------------------------------------------------------
# Where a response falls in a predictive distribution: the envelope, the curve and p-values.

# The method of the ranks that answers each alternative.
_ALTERNATIVES = {"two-sided": "pv", "greater": "q_minus", "less": "pvalue_less"}


class Envelope:
    """The questions that a predictive distribution answers by counting atoms."""

    _predicted: PredictedRows

    def _ask(self, question: str, y: Any) -> pd.Series:
        y = self._predicted.responses(y)
        rows = np.flatnonzero(~np.isnan(y))
        answers = np.full(len(y), np.nan)
        answers[rows] = getattr(self._predicted.ranks(rows, y[rows]), question)()
        return self._predicted.cases.series(answers, question)

    def q_minus(self, y: Any) -> pd.Series:
        """The lower predictive distribution Q⁻, which is the larger of the two numbers.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series
            (atoms at or below y, plus 1)/(m + 1).

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1, 2]}).q_minus([2, 2.5]).tolist()
        [0.6, 0.6]
        """
        return self._ask("q_minus", y)

    def q(self, y: Any) -> pd.Series:
        """The predictive distribution Q, which lies between Q⁺ and Q⁻.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series
            The share of atoms below y, with ties counted half.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1, 2]}).q([2, 2.5]).tolist()
        [0.375, 0.5]
        """
        return self._ask("q", y)

    def q_plus(self, y: Any) -> pd.Series:
        """The upper predictive distribution Q⁺, which is the smaller of the two numbers.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series
            (atoms below y)/(m + 1).

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1, 2]}).q_plus([2, 2.5]).tolist()
        [0.2, 0.4]
        """
        return self._ask("q_plus", y)

    def pv(self, y: Any) -> pd.Series:
        """The predictive curve. The equal-tailed interval is where it exceeds 1 − level.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series
            min(1, 2 min(Q⁻, 1 − Q⁺)).

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1, 2]}).pv([0, 2.5]).tolist()
        [0.4, 1.0]
        """
        return self._ask("pv", y)

    def pvalue(self, y: Any, alternative: str = "two-sided") -> pd.Series:
        """Test that the new response is `y`.

        With jackknife+ and cv+, the type I error of a test at α is bounded by about 2α. To test
        fitted rows, ask `fit.distribution()` without rows, which holds each out.

        Parameters
        ----------
        y : float or array_like
        alternative : {"two-sided", "greater", "less"}, default "two-sided"
            What the response is, if not `y`. These give PV, Q⁻ and 1 − Q⁺.

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).pvalue(0, alternative="greater").item()
        0.2
        """
        question = _ALTERNATIVES[check_choice("alternative", alternative, _ALTERNATIVES)]
        return self._ask(question, y).rename("pvalue")

    def cdf(self, y: Any) -> pd.Series:
        """The distribution function of the atoms, each moved to the nearest possible response.

        Parameters
        ----------
        y : float or array_like

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).cdf(3).item()
        0.75
        """
        return self._ask("cdf", y)

    def survival(self, t: Any) -> pd.Series:
        """The chance of exceeding t, which is 1 − `cdf`.

        For censored times it rests on the model's guess past the follow-up that the summary gives.

        Parameters
        ----------
        t : float or array_like
            One time, or one for each row.

        Returns
        -------
        Series

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).survival(3).item()
        0.25
        """
        return (1 - self.cdf(t)).rename("survival")

    def curve(self, y: Any = None) -> pd.DataFrame:
        """Tabulate the envelope and the predictive curve over a grid.

        Parameters
        ----------
        y : array_like, optional
            One grid for all rows. By default each row gets one that spans its distribution.

        Returns
        -------
        DataFrame
            `row` (the index label), `y`, `q_minus`, `q`, `q_plus` and `pv`. Labels without an
            order have `pv` alone.

        Examples
        --------
        >>> fit = cs.conformal("y ~ 1", {"y": [1, 2, 3, 4]})
        >>> fit.distribution({"id": [1]}).curve([1, 2.5])
           row    y  q_minus      q  q_plus   pv
        0    0  1.0      0.4  0.125     0.0  0.8
        1    0  2.5      0.6  0.500     0.4  1.0
        """
        predicted = self._predicted
        cases = predicted.cases
        if y is None:
            positions, values = predicted.grids()
        else:
            positions, values = shared_grid(len(cases.index), np.ravel(predicted.units.read(y)))
        known = cases.complete[positions] & ~np.isnan(values)
        place_among_complete = np.cumsum(cases.complete) - 1
        ranks = predicted.ranks(place_among_complete[positions[known]], values[known])
        columns = {
            "row": cases.index.to_flat_index()[positions],
            "y": predicted.units.named(values),
        }
        questions = (
            ("q_minus", "q", "q_plus", "pv") if is_ordered(predicted.distribution) else ("pv",)
        )
        for question in questions:
            columns[question] = np.full(len(values), np.nan)
            columns[question][known] = getattr(ranks, question)()
        return pd.DataFrame(columns, copy=False)


# --------------------------------------------------------------------------------------------------
# Survival curves of some rows, as far as their follow-up goes.

_POINTS = 200


def survival_curves(predicted: PredictedRows) -> tuple[Floats, Floats]:
    """A grid of times, and each complete row's chance of exceeding them."""
    distribution = predicted.distribution
    count = len(predicted.cases.rows)
    if count == 0 or predicted.units.labels is not None:
        raise ConformalError("Survival curves need a complete row, and numbers as the response.")
    end = distribution.follow_up
    if end == np.inf:
        end = np.nanmax(predicted.units.quantile(distribution, Fraction(99, 100)))
    times = np.linspace(0, end, _POINTS)
    ranks = predicted.ranks(np.repeat(np.arange(count), _POINTS), np.tile(times, count))
    return times, 1 - ranks.cdf().reshape(count, _POINTS)


def plot_survival(
    predicted: PredictedRows, levels: list[float], ax: Any, caption: str | None = None
) -> Any:
    """Draw a curve for each row, named by its label."""
    times, chances = survival_curves(predicted)
    names = [name if isinstance(name, str) else f"row {name}" for name in predicted.cases.labels]
    curves = list(zip(names, chances, strict=True))
    return draw_survival(times, curves, predicted.units.name, levels, caption, ax)
