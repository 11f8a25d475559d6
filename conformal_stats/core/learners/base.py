"""What a learner is, the default one, and how any learner takes weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import in_parallel
from conformal_stats.choices import Registry
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.glm import LinearFit, fit_linear
from conformal_stats.core.learners.leave_out import LeaveOneOut, fits_without, leave_one_out
from conformal_stats.core.request import Part, Request, strongest
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, check_choice, held_warnings, listing

# --------------------------------------------------------------------------------------------------
# What a learner is: something that fits a mean, with all rows or without a group of them.

# A fit is known by the number of the group that it leaves out. This one saw all fitting rows.
MAIN = -1

LEARNERS: Registry[type["Learner"]] = Registry("learner")


@dataclass(frozen=True, eq=False)
class Learner(Part, ABC):
    """A way to fit the mean. A subclass needs only `claims` and `fit`.

    `trained` holds what `saved` returned, by key, when a stored fit is being loaded.
    """

    request: Request
    trained: Mapping[int, Any] = field(default_factory=dict)

    # Whether `moves` gives every leave-one-out fit without refitting.
    has_moves: ClassVar[bool] = False
    # Whether its fits maximise a likelihood, so that terms are tested by their deviance.
    is_likelihood: ClassVar[bool] = False
    # The word for which `penalty=` chooses it, if any.
    penalty: ClassVar[str | None] = None
    # Whether it can fit a formula that has smooths or random effects.
    takes_penalised_terms: ClassVar[bool] = False

    @classmethod
    def claims(cls, request: Request) -> bool:
        """Whether it serves this call."""
        return cls.is_chosen(request)

    def check(self) -> None:
        """Raise if it does not combine with the rest of the call."""
        if self.request.penalties and not self.takes_penalised_terms:
            terms = listing([penalty.name for penalty in self.request.penalties])
            raise ConformalError(
                f"The {self.name} learner has no penalised terms, such as {terms}. "
                "Use ns(x, df=4) for a curve, and `cluster` for groups."
            )

    @abstractmethod
    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> Fit:
        """Fit the mean to these rows."""

    def leave_out(self, fit: Any, rows: Rows, y: Floats, groups: Ints) -> Iterable[Fit]:
        """Fit without each group in turn, in the order of their numbers. `fit` saw all rows."""
        jobs = [(fit, rows, y, groups, key) for key in np.unique(groups).tolist()]
        return in_parallel(self._fit_without, jobs, self.request.get("n_jobs", 1))

    def _fit_without(self, fit: Fit, rows: Rows, y: Floats, groups: Ints, key: int) -> Fit:
        others = np.flatnonzero(groups != key)
        with held_warnings():
            return self.refit(fit, rows.take(others), y[others], key)

    def refit(self, fit: Any, rows: Rows, y: Floats, key: int) -> Fit:
        """Fit to some of the rows that `fit` saw, which may serve as a starting point."""
        return self.fit(rows, y, key)

    def moves(self, fit: Any, rows: Rows, y: Floats) -> LeaveOneOut:
        """The fit without each row, or without its cluster, as a move away from `fit`."""
        raise NotImplementedError

    @property
    def family(self) -> Family:
        return self.request.family

    @property
    def is_regularised(self) -> bool:
        """Whether it also predicts along directions in which the fitted rows never vary."""
        return self.request.has("learner") or self.request.has("penalty")

    def afresh(self, family: Family | None = None) -> Self:
        """The same learner for other rows or responses, and perhaps with another family."""
        request = replace(self.request, family=family or self.family)
        return replace(self, request=request, trained={})

    def saved(self, fit: Any) -> Any:
        """What must be stored of a fit, since it cannot be learned again exactly, or None."""
        return None

    def cautions(self, fit: Any, response: str) -> list[str]:
        """What the user should be warned of in a fit."""
        return []

    def describe(self) -> str | None:
        """A line for summaries, unless the family says it all."""
        return None


def learner_for(request: Request) -> type[Learner]:
    """The kind of learner that serves a call."""
    if request.has("penalty"):
        words = [kind.penalty for kind in LEARNERS.values() if kind.penalty is not None]
        check_choice("penalty", request.get("penalty"), words)
    return strongest([kind for kind in LEARNERS.values() if kind.claims(request)])


# --------------------------------------------------------------------------------------------------
# The default learner: least squares, or the family's GLM.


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


# --------------------------------------------------------------------------------------------------
# Trials and survey weights, both of which any learner takes as the weights of its rows.


@LEARNERS.register
class WeightedLearner(Learner):
    """Hands weighted rows to the learner that the call would otherwise have."""

    name = "weighted"
    precedence = 4

    @classmethod
    def claims(cls, request: Request) -> bool:
        has_trials = request.has("trials") and "trials" in request.family.arguments
        return has_trials or request.has("sampling")

    @cached_property
    def inner(self) -> Learner:
        given = self.request.arguments
        arguments = {name: given[name] for name in given if name not in ("trials", "sampling")}
        request = replace(self.request, arguments=arguments)
        return learner_for(request)(request, self.trained)

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.inner.arguments

    @property
    def default_method(self) -> str | None:  # type: ignore[override]
        return self.inner.default_method

    @property
    def has_moves(self) -> bool:  # type: ignore[override]
        return self.inner.has_moves

    @property
    def is_likelihood(self) -> bool:  # type: ignore[override]
        return self.inner.is_likelihood

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.inner.is_random

    def check(self) -> None:
        self.inner.check()

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> Fit:
        return self.inner.fit(*self.family.as_glm(rows, y), key)

    def refit(self, fit: Any, rows: Rows, y: Floats, key: int) -> Fit:
        return self.inner.refit(fit, *self.family.as_glm(rows, y), key)

    def leave_out(self, fit: Any, rows: Rows, y: Floats, groups: Ints) -> Iterable[Fit]:
        return self.inner.leave_out(fit, *self.family.as_glm(rows, y), groups)

    def moves(self, fit: Any, rows: Rows, y: Floats) -> LeaveOneOut:
        return self.inner.moves(fit, *self.family.as_glm(rows, y))

    def saved(self, fit: Any) -> Any:
        return self.inner.saved(fit)

    def cautions(self, fit: Any, response: str) -> list[str]:
        return self.inner.cautions(fit, response)

    def describe(self) -> str | None:
        return self.inner.describe()
