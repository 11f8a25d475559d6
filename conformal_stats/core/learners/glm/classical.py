"""What the textbook says of a fitted GLM's errors: their scale, and prediction intervals."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, row_products
from conformal_stats.core.learners.glm.fit import LinearFit
from conformal_stats.core.rows import Rows


@dataclass(frozen=True, eq=False)
class Inference:
    """A GLM with its `dispersion`: Pearson's statistic over the residual degrees of freedom."""

    fit: LinearFit
    dispersion: float
    residual_df: int
    # Whether the residuals are nothing but rounding.
    is_perfect: bool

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
        if not family.is_least_squares:
            return [family.quantile(each, mean, scale * noise) for each in probabilities]
        z = self.fit.basis.whiten(rows.matrix)
        leverage = row_products(z, z) / self.fit.basis.total_weight
        # A positive spread keeps an infinite quantile defined.
        spread = np.sqrt(scale * (noise + leverage)) + 1e-300
        return [mean + spread * each for each in stats.t.ppf(probabilities, self.residual_df)]


def infer(fit: LinearFit, rows: Rows, y: Floats) -> Inference:
    """Measure the residuals of the rows that a GLM was fitted to."""
    family = fit.family
    rows, y = family.as_glm(rows, y)
    mean = fit.mean(rows)
    informative = len(y) if rows.weights is None else np.count_nonzero(rows.weights)
    residual_df = int(informative) - fit.basis.rank
    pearson = rows.weighted((y - mean) ** 2 / family.variance(mean)).sum()
    size = np.abs(y).max() + (fit.magnitude if family.is_least_squares else 0.0)
    return Inference(
        fit=fit,
        dispersion=float(pearson / residual_df) if residual_df > 0 else np.nan,
        residual_df=residual_df,
        is_perfect=not family.discrete and bool(np.abs(y - mean).max() <= 1e-14 * size),
    )
