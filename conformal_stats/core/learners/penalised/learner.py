"""The learner behind `s(x)`, `(1 | g)` and `penalty="ridge"`: a GLM with quadratic penalties."""

from collections.abc import Iterable

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.penalised.design import RIDGE, PenalisedRows, penalised_rows
from conformal_stats.core.learners.penalised.fit import PenalisedFit, fit_penalised
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows
from conformal_stats.workers import in_parallel


@LEARNERS.register
class Penalised(Learner):
    """Each fit chooses its own strengths by REML, and takes nothing from a fit to more rows."""

    name = "penalised"
    arguments = ("penalty",)
    penalty = RIDGE
    takes_penalised_terms = True

    @classmethod
    def claims(cls, request: Request) -> bool:
        if request.has("learner"):
            return False
        return (
            request.get("penalty") == RIDGE if request.has("penalty") else bool(request.penalties)
        )

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> PenalisedFit:
        return self._fit(penalised_rows(rows, self.request.penalties), y)

    def leave_out(
        self, fit: PenalisedFit, rows: Rows, y: Floats, groups: Ints
    ) -> Iterable[PenalisedFit]:
        data = penalised_rows(rows, self.request.penalties)
        jobs = [(data, y, groups, key) for key in np.unique(groups).tolist()]
        return in_parallel(self._fit_to_others, jobs, self.request.get("n_jobs", 1))

    def _fit_to_others(
        self, data: PenalisedRows, y: Floats, groups: Ints, key: int
    ) -> PenalisedFit:
        others = np.flatnonzero(groups != key)
        return self._fit(data.take(others), y[others])

    def _fit(self, data: PenalisedRows, y: Floats) -> PenalisedFit:
        return fit_penalised(data, y, self.family, has_ridge=self.request.has("penalty"))

    def cautions(self, fit: PenalisedFit, response: str) -> list[str]:
        if fit.converged:
            return []
        return [
            f"The penalised {self.family.name} fit of {response!r} did not converge, as when the "
            "terms separate the responses. The intervals hold, but may be wide: try fewer terms, "
            "or the default link."
        ]

    def describe(self) -> str:
        kind = "ridge" if self.request.has("penalty") else "penalised"
        return f"{kind} regression, with strengths chosen by REML"
