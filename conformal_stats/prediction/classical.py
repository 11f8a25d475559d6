"""The textbook prediction interval, to set beside the conformal one."""

from fractions import Fraction

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.glm.classical import Residuals
from conformal_stats.core.ranks import INTERVALS, Side
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.prediction.remembering import once_per_fit


@once_per_fit
def residuals_of(fitted: Fitted) -> Residuals:
    return Residuals.of(fitted.fit, fitted.fitting.rows, fitted.fitting.y)


def check_has_classical(fitted: Fitted) -> None:
    if fitted.call.learner is not None:
        raise ConformalError(
            "classical=True needs a GLM, and this fit has a `learner`. "
            "Use fit.update(learner=None), or look at the estimator in fit.model."
        )
    if fitted.fit.coefficients is None:
        raise ConformalError(
            f"classical=True needs coefficients, and {fitted.fit.lack_of_coefficients}."
        )
    if not fitted.is_linear:
        raise ConformalError(
            "classical=True needs a plain GLM, without a penalty and with at most two labels."
        )


def classical_ends(
    fitted: Fitted, rows: Rows, alpha: Fraction, interval: str | None
) -> tuple[Floats, Floats]:
    """The lower and upper end. A symmetric interval gets the equal-tailed one."""
    sides = INTERVALS[interval or "equal-tailed"].sides
    tail = float(alpha) / len(sides)
    below = tail if Side.LOWER in sides else 0.0
    above = tail if Side.UPPER in sides else 0.0
    lower, upper = residuals_of(fitted).predictive_quantiles(rows, [below, 1 - above])
    return lower, upper
