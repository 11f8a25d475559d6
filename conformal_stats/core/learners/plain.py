"""The default learner: least squares, or the family's GLM."""

from dataclasses import replace

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.glm.fit import LinearFit, fit_linear
from conformal_stats.core.learners.leave_out.moves import LeaveOneOut, fits_without, leave_one_out
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows


@LEARNERS.register
class Glm(Learner):
    name = "glm"
    has_moves = True
    is_likelihood = True
    # It serves every call that no other learner claims.
    precedence = -1

    @classmethod
    def claims(cls, request: Request) -> bool:
        return True

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> LinearFit:
        return fit_linear(rows, y, self.family)

    def refit(self, fit: LinearFit, rows: Rows, y: Floats, key: int) -> LinearFit:
        if self.family.is_least_squares:
            return self.fit(rows, y)
        start = replace(self.family, dispersion=fit.family.dispersion)
        return fit_linear(rows, y, start, near=fit.eta(rows))

    def leave_out(self, fit: LinearFit, rows: Rows, y: Floats, groups: Ints) -> list[LinearFit]:
        return fits_without(fit, rows, y, self.family, groups)

    def moves(self, fit: LinearFit, rows: Rows, y: Floats) -> LeaveOneOut:
        return leave_one_out(fit, rows, y, self.family, rows.clusters)

    def cautions(self, fit: LinearFit, response: str) -> list[str]:
        if fit.rows_at_edge:
            return [
                f"The fitted mean of {response!r} runs to the edge of its range in "
                f"{fit.rows_at_edge:,} rows, as with {self.family.cause_of_edge}. The intervals "
                "hold, but some coefficients are infinite in theory: merge rare levels, or drop "
                "a term."
            ]
        if not fit.converged:
            return [
                f"The {self.family.name} fit of {response!r} did not converge. The intervals may "
                "be wide, and the coefficients are unreliable: try the default link, or fewer "
                "terms."
            ]
        return []
