"""The learner behind `s(x)`, `(x | g)` and `penalty="ridge"`: a GLM with quadratic penalties."""

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.penalised.fit import PenalisedFit, fit_penalised
from conformal_stats.core.linalg.threads import one_blas_thread
from conformal_stats.core.penalties import Ridge
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows


@LEARNERS.register
class Penalised(Learner):
    """Each fit chooses its own variances by REML, and takes nothing from a fit to more rows."""

    name = "penalised"
    arguments = ("penalty",)
    penalty = Ridge.name
    takes_penalised_terms = True

    @classmethod
    def claims(cls, request: Request) -> bool:
        if request.has("learner"):
            return False
        if request.has("penalty"):
            return request.get("penalty") == cls.penalty
        return bool(request.penalties)

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> PenalisedFit:
        with one_blas_thread():
            return fit_penalised(rows, y, self.family, self.request.penalties)

    def cautions(self, fit: PenalisedFit, response: str) -> list[str]:
        if fit.converged:
            return []
        return [
            f"The penalised {self.family.name} fit of {response!r} did not converge, as when the "
            "terms separate the responses. The intervals hold, but may be wide: try fewer terms, "
            "or the default link."
        ]

    def describe(self) -> str:
        if self.request.groupings:
            return "mixed model, with variances chosen by REML"
        kind = "ridge" if self.request.has("penalty") else "penalised"
        return f"{kind} regression, with strengths chosen by REML"
