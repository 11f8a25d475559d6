"""Families for the time to an event, which may be censored on the right."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import FAMILIES, Family
from conformal_stats.core.families.support import Support
from conformal_stats.core.laws.times import ExtremeValue, LogTimeErrors, Normal
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError

_REFUSED = ("exposure", "weights", "sampling", "bounds", "scale", "learner", "time")
# A time goes to its score and back to within this share of itself.
_PRECISION = 1e-10


class Survival(Family):
    statsmodels_class = ""
    response_kind = "times"
    is_censored = True
    has_variance = False
    default_score = "quantile"
    scores = ("quantile",)
    # The law of the log time about its linear predictor, or None under proportional hazards.
    errors: ClassVar[type[LogTimeErrors] | None] = None

    @property
    def has_baseline_hazard(self) -> bool:
        """Whether it is Cox's, which has that in place of an intercept and a scale."""
        return self.errors is None

    def for_arguments(self, arguments: Mapping[str, Any]) -> Family:
        for argument in _REFUSED:
            if argument in arguments:
                raise ConformalError(
                    f"`{argument}` does not combine with the {self.name} family. Leave it out."
                )
        return super().for_arguments(arguments)

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        if not self.has_baseline_hazard:
            return y <= 0, 'positive times (family="cox" allows 0)'
        return y < 0, "times that are not negative"

    def support(self, magnitude: float, rows: Rows) -> Support:
        return replace(super().support(magnitude, rows), precision=_PRECISION)

    @property
    def has_free_scale(self) -> bool:
        return False


class Weibull(Survival):
    errors = ExtremeValue

    def describe(self, fitted: Family) -> str:
        return "weibull, accelerated failure times"


class Lognormal(Survival):
    errors = Normal

    def describe(self, fitted: Family) -> str:
        return "lognormal, accelerated failure times"


class Cox(Survival):
    def describe(self, fitted: Family) -> str:
        return "cox, proportional hazards with Efron's ties"


FAMILIES.register(Weibull(name="weibull"))
FAMILIES.register(Lognormal(name="lognormal"))
FAMILIES.register(Cox(name="cox"))
