"""Some rows with their distributions, in the units that the user asked for."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.distribution.numbers import Bounds, Distribution
from conformal_stats.data.values import per_row, positions_in
from conformal_stats.display.curves import Curve, MarkedSet
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.source import Source
from conformal_stats.prediction import grids
from conformal_stats.prediction.intervals import label_members, reported_bounds
from conformal_stats.prediction.masses import is_ordered
from conformal_stats.prediction.units import Units
from conformal_stats.reading.cases import Cases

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
        if self.held_out is None:
            return self.source.distribution(self.cases)
        fitted = self.source.fitted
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

    def grids(self, points: int = grids.POINTS, holding: Any = ()) -> tuple[Ints, Floats]:
        """For each row, values that span its distribution, with the row's position."""
        if self.units.labels is not None:
            return grids.shared(len(self.cases.index), np.arange(float(len(self.units.labels))))
        positions, values = grids.spanning(self.distribution, self.cases, points, holding)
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
