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

    def locate(self, rows: Rows) -> Law:
        dispersion: Floats | float = self.dispersion
        if self.trend is not None:
            dispersion = dispersion * self.trend.at(spread_rows(rows))
        law = self.fit.family.working_law(self.fit.mean(rows), rows)
        return replace(law, dispersion=dispersion, floor=self.floor)
