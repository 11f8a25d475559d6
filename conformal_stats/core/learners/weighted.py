"""Trials and survey weights, both of which any learner takes as the weights of its rows."""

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
from conformal_stats.errors import ConformalError


@LEARNERS.register
class WeightedLearner(Learner):
    """Hands weighted rows to the learner that the call would otherwise have."""

    name = "weighted"
    precedence = 3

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
        if self.request.has("sampling") and self.request.groupings:
            raise ConformalError(
                "`sampling` does not combine with a random term such as (1 | g), which would need "
                "the weights of each stage. Use `cluster`."
            )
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
