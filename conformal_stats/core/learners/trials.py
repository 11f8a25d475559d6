"""Successes out of trials, which any learner fits as proportions weighted by their trials."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner, learner_for
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.leave_out.moves import LeaveOneOut
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows


@LEARNERS.register
class TrialsLearner(Learner):
    """Hands proportions to the learner that the call would have without `trials`."""

    name = "trials"
    precedence = 2

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.has("trials") and "trials" in request.family.arguments

    @cached_property
    def inner(self) -> Learner:
        arguments = dict(self.request.arguments)
        del arguments["trials"]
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
