"""A fitted mean, with the working law that was learned around it."""

from dataclasses import dataclass, replace

from conformal_stats.arrays import Floats
from conformal_stats.core.laws.base import Law
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import Model
from conformal_stats.core.scores.quantile.dispersion import DispersionTrend
from conformal_stats.core.scores.residual.model import spread_rows


@dataclass(frozen=True, eq=False)
class QuantileModel(Model):
    """`dispersion` is that of the working law, and `trend` its course along `scale`."""

    floor: Floats | float
    dispersion: float = 0.0
    trend: DispersionTrend | None = None

    def law_at(self, mean: Floats, rows: Rows) -> Law:
        """The law around any means, as yet with no dispersion."""
        return replace(self.fit.family.working_law(mean, rows), floor=self.floor)

    def locate(self, rows: Rows) -> Law:
        return self.dispersed(self.law_at(self.fit.mean(rows), rows), rows)

    def dispersed(self, law: Law, rows: Rows) -> Law:
        trend = 1.0 if self.trend is None else self.trend.at(spread_rows(rows))
        law = replace(law, dispersion=self.dispersion * trend)
        effects = self.fit.effect_variance(rows)
        return law if effects is None else law.widened(effects)
