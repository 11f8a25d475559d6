"""What the textbook says of a fitted mean's errors: their scale, and prediction intervals."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.rows import Rows


@dataclass(frozen=True, eq=False)
class Residuals:
    """A fit with its `dispersion`: Pearson's statistic over the residual degrees of freedom."""

    fit: Fit
    dispersion: float
    # The rows that count as observations, which one without trials does not.
    count: int
    # Whether the residuals are nothing but rounding.
    is_perfect: bool = False

    @classmethod
    def of(cls, fit: Fit, rows: Rows, y: Floats) -> "Residuals":
        """Measure those of the rows that the fit saw."""
        family = fit.family
        if not family.has_variance:
            return cls(fit, np.nan, len(y))
        rows, y = family.as_glm(rows, y)
        mean = fit.mean(rows)
        count = len(y) if rows.weights is None else int(np.count_nonzero(rows.weights))
        pearson = float(rows.weighted((y - mean) ** 2 / family.variance(mean)).sum())
        size = np.abs(y).max() + (fit.magnitude if family.is_least_squares else 0.0)
        return cls(
            fit=fit,
            dispersion=pearson / (count - fit.freedom) if count > fit.freedom else np.nan,
            count=count,
            is_perfect=not family.discrete and bool(np.abs(y - mean).max() <= 1e-14 * size),
        )

    @property
    def df(self) -> float:
        return self.count - self.fit.freedom

    def predictive_quantiles(self, rows: Rows, probabilities: list[float]) -> list[Floats]:
        """From the exact t law for least squares, and else from the family's law at the fit."""
        from scipy import stats

        family = self.fit.family
        mean = self.fit.mean(rows)
        if "trials" in rows.roles:
            law = stats.binom(rows.roles["trials"], np.clip(mean, 0, 1))
            return [np.maximum(law.ppf(each), 0) for each in probabilities]
        scale = 1.0 if family.discrete else self.dispersion
        noise = 1.0 if rows.weights is None else 1 / rows.weights
        basis = self.fit.basis
        if basis is None or not family.is_least_squares:
            return [family.quantile(each, mean, scale * noise) for each in probabilities]
        # A positive spread keeps an infinite quantile defined.
        spread = np.sqrt(scale * (noise + basis.leverages(basis.whiten(rows.matrix)))) + 1e-300
        return [mean + spread * each for each in stats.t.ppf(probabilities, self.df)]
