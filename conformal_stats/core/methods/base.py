"""The methods, in one table."""

from collections.abc import Callable
from dataclasses import dataclass

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.methods.cv import CrossValidation
from conformal_stats.core.methods.full import Full
from conformal_stats.core.methods.jackknife import Jackknife
from conformal_stats.core.methods.split import Split
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.model import Plan


@dataclass(frozen=True)
class Method:
    """A method's calibration, and its worst-case coverage from α and the calibration rows."""

    calibration: type[Calibration]
    guarantee: Callable[[float, int], float]


METHODS = {
    "jackknife+": Method(Jackknife, lambda alpha, _: 1 - 2 * alpha),
    "split": Method(Split, lambda alpha, _: 1 - alpha),
    "cv+": Method(CrossValidation, lambda alpha, n: 1 - 2 * alpha - (2 / n) ** 0.5),
    "full": Method(Full, lambda alpha, _: 1 - alpha),
}


def calibrate(
    method: str, plan: Plan, rows: Rows, y: Floats, partition: Ints | None
) -> Calibration:
    refits = method == "jackknife+" and plan.estimator is not None
    return METHODS["cv+" if refits else method].calibration(plan, rows, y, partition)
