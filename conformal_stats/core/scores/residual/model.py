"""The mean at x, and the unit in which a residual counts there."""

from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import Model
from conformal_stats.core.scores.residual.spread import Spread


@dataclass(frozen=True, eq=False)
class ResidualModel(Model):
    """Scores a response as (y − mean)/unit."""

    uses_variance: bool
    uses_weights: bool
    spread: Spread | None = None
    # The least mean that a count's variance is taken at.
    floor: float | None = None
    # Whether the unit holds the variance of unknown random effects.
    has_effects: bool = False

    @property
    def has_fixed_unit(self) -> bool:
        return not (self.uses_variance or self.has_effects) and self.spread is None

    def with_spread(self, spread: Spread | None) -> "ResidualModel":
        return replace(self, spread=spread)

    def floored(self, mean: Floats) -> Floats:
        return mean if self.floor is None else np.maximum(mean, self.floor)

    def variance(self, mean: Floats, dispersion: Floats | None = None) -> Floats:
        return self.fit.family.variance(self.floored(mean), dispersion)

    def unit(self, rows: Rows, mean: Floats, dispersion: Floats | None = None) -> Floats:
        if self.uses_variance:
            unit = np.sqrt(self.variance(mean, dispersion))
        else:
            unit = np.broadcast_to(1.0, len(rows))
        if self.uses_weights and rows.weights is not None:
            unit = unit / np.sqrt(rows.weights)
        if self.has_effects and (effects := self.fit.effect_variance(rows)) is not None:
            unit = np.sqrt(unit**2 + effects / self.fit.scale)
        if self.spread is not None:
            unit = unit * self.spread.at(spread_rows(rows))
        return unit

    def locate(self, rows: Rows) -> LocationScale:
        mean = self.fit.mean(rows)
        return LocationScale(mean, self.unit(rows, mean))


def spread_rows(rows: Rows) -> Rows:
    """The rows as the formula of `scale` sees them."""
    return Rows(rows.roles["spread_x"], rows.roles.get("spread_offset"))
