"""The textbook prediction interval, to set beside the conformal one."""

from fractions import Fraction

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.glm.classical import Inference, infer
from conformal_stats.core.ranks import INTERVALS, Side
from conformal_stats.core.rows import Rows
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.prediction.remembering import once_per_fit


@once_per_fit
def inference_of(fitted: Fitted) -> Inference:
    """The scale and the residual degrees of freedom of a fit's GLM. Any other fit is an error."""
    sample = fitted.fitting
    return infer(fitted.linear("classical=True"), sample.rows, sample.y)


def classical_ends(
    fitted: Fitted, rows: Rows, alpha: Fraction, interval: str | None
) -> tuple[Floats, Floats]:
    """The lower and upper end. A symmetric interval gets the equal-tailed one."""
    sides = INTERVALS[interval or "equal-tailed"].sides
    tail = float(alpha) / len(sides)
    below = tail if Side.LOWER in sides else 0.0
    above = tail if Side.UPPER in sides else 0.0
    lower, upper = inference_of(fitted).predictive_quantiles(rows, [below, 1 - above])
    return lower, upper
