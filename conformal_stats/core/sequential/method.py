"""Rolling forecasts: follow each series as time passes, and rank a forecast among the past ones.

References
----------
West and Harrison (1997), Bayesian Forecasting and Dynamic Models, Springer.
"""

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.methods.base import METHODS, Method
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.request import BY_FORMULA, Request
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.calibration import RollingCalibration
from conformal_stats.errors import ConformalError


@METHODS.register
class Rolling(Method):
    """Rolling forecasts. `time` names the column that puts the rows in order."""

    name = "rolling"
    arguments = ("time", "series", "n_jobs")

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.has("time") or request.has("series")

    def check(self) -> None:
        request = self.request
        if not request.has("time"):
            needer = "`series`" if request.has("series") else f'method="{self.name}"'
            raise ConformalError(
                f"{needer} needs `time`, the column of dates or numbers that puts the rows in "
                f"order. Give it, or leave out {needer}."
            )
        if request.family.has_labels:
            raise _refusal(f"the labels of the {request.family.name} family")
        if self.score.depends_on_level:
            raise _refusal('score="cqr"', "For a spread that varies with x, use `scale`.")
        if request.has(BY_FORMULA):
            raise _refusal("`by` as a formula", "Name a column of groups.")
        if request.has("cluster"):
            raise _refusal("`cluster`", "For the units of a panel, use `series`.")

    def check_question(self, asked: str) -> None:
        raise _refusal(asked, "To see how the forecasts have fared, use fit.backtest().")

    def describe_score(self) -> str:
        """Every score is a place in the forecast's law, so `score` can only choose that law."""
        law = "the family's" if self.score.uses_working_law else "Student's"
        return f"scores by {law} law"

    def calibrate(self, rows: Rows, y: Floats, partition: Ints | None) -> Calibration:
        return RollingCalibration(self.learner, self.score, rows, y, partition)

    def guarantee(self, alpha: float, independent: int) -> str:
        return (
            "None, since the future need not be like the past. Each interval holds the share of "
            "the past errors that the level asks for. Judge it by the backtest."
        )


@METHODS.register
class Adaptive(Rolling):
    """Rolling forecasts, at a level that a rule adapts to the past misses."""

    name = "aci"

    @classmethod
    def claims(cls, request: Request) -> bool:
        return False

    def guarantee(self, alpha: float, independent: int) -> str:
        return (
            "None for any one forecast. Over the first T steps of the backtest, the "
            f"equal-tailed forecasts one step ahead miss at most {alpha / 2:.4g} T + 6 times on "
            "each side, whatever the series does, if each time has one row. The price is that a "
            "bound can be infinite."
        )


def _refusal(what: str, remedy: str = "Leave out one of them.") -> ConformalError:
    return ConformalError(f"`time` does not combine with {what}. {remedy}")
