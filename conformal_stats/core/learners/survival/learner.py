"""The learner of every survival family."""

from conformal_stats.arrays import Floats
from conformal_stats.core.families.survival import Survival
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.survival.fit import SurvivalFit
from conformal_stats.core.penalties import Ridge
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError


@LEARNERS.register
class SurvivalLearner(Learner):
    name = "survival"
    arguments = ("penalty",)
    takes_penalised_terms = True
    precedence = 2

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.family.is_censored and request.get("penalty", Ridge.name) == Ridge.name

    @property
    def is_likelihood(self) -> bool:  # type: ignore[override]
        return not self.request.penalties

    def check(self) -> None:
        if self.request.groupings:
            raise ConformalError(
                f"The {self.family.name} family does not combine with a random term such as "
                "(1 | g), or frailty. Use `cluster`, or make the group an ordinary factor."
            )

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> SurvivalFit:
        family = self.family
        assert isinstance(family, Survival)
        if not rows.roles["events"].any():
            raise ConformalError(
                "The events are so few that some rows to fit on have none. Add rows with events."
            )
        if family.has_baseline_hazard and not (rows.width and (rows.x[:, 0] == 1).all()):
            raise ConformalError(
                "The cox family has a baseline hazard in place of the intercept, and cannot do "
                "without it. Leave `0 +` or `- 1` out of the formula."
            )
        return SurvivalFit.learn(rows, y, family, self.request.penalties)

    def cautions(self, fit: SurvivalFit, response: str) -> list[str]:
        if fit.converged and not fit.is_separated:
            return []
        fault = f"The {self.family.name} fit of {response!r} did not converge"
        if fit.is_separated:
            fault = (
                f"Some coefficients of {response!r} are infinite in theory, as with a level that "
                "has no event"
            )
        return [f"{fault}. The bounds hold, but not the tests: merge rare levels, or drop a term."]

    def describe(self) -> str | None:
        if not self.request.penalties:
            return None
        return "penalised regression, with strengths chosen by marginal likelihood"
