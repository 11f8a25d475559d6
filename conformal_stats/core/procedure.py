"""Choosing the learner, score, method and rule of a call, each from its registry."""

from dataclasses import dataclass, replace
from typing import Any

import conformal_stats.core.sequential  # noqa: F401
from conformal_stats.core.learners.base import Learner, learner_for
from conformal_stats.core.methods.base import METHODS, Method
from conformal_stats.core.request import Request, strongest
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.core.scores.base import SCALES, SCORES, Score
from conformal_stats.errors import ConformalError, listing

_PLAIN_METHOD = "jackknife+"
_METHOD_WITH_FOLDS = "cv+"


@dataclass(frozen=True, eq=False)
class Procedure:
    """The parts that answer a call. The method holds the learner and the score."""

    method: Method
    rule: type[FitRule]

    @property
    def is_random(self) -> bool:
        method = self.method
        return method.is_random or method.learner.is_random or method.score.is_random

    @property
    def arguments(self) -> set[str]:
        """The arguments that some part of it uses."""
        method = self.method
        parts = (method, self.rule, method.learner, method.score, method.request.family)
        return {"method", "score"}.union(*(part.arguments for part in parts))

    def with_trained(self, trained: dict[int, Any]) -> "Procedure":
        """The same, with the estimators that a stored fit holds."""
        learner = replace(self.method.learner, trained=trained)
        return replace(self, method=replace(self.method, learner=learner))

    def check(self) -> None:
        self.method.learner.check()
        self.method.check()
        self.rule.check(self.method)

    def refusal_of(self, argument: str) -> ConformalError:
        """The error for an argument that no part uses."""
        method = self.method
        users = [
            name
            for name, kind in METHODS.items()
            if argument in kind(method.request, method.learner, method.score).arguments
        ]
        if not users:
            return ConformalError(
                f"`{argument}` does not combine with the {method.request.family.name} family, the "
                f"{method.score.name} score and this learner. Leave it out."
            )
        return ConformalError(
            f"method={method.name!r} cannot use `{argument}`, which is for "
            f"method={listing(users, 'or')}. Leave it out, or change the method."
        )


def choose(request: Request) -> Procedure:
    """The procedure that a call names, with defaults for the rest. It is not yet checked."""
    learner = learner_for(request)(request)
    score = _score(request)
    named = None
    if request.has("method"):
        named = METHODS.named(request.get("method"))(request, learner, score)
    rules = [rule for rule in RULES.values() if rule.claims(request, score, named)]
    rule = strongest(rules) if rules else FitRule
    method = named or _default_method(learner, score, rule)(request, learner, score)
    return Procedure(method, rule)


def _score(request: Request) -> Score:
    score = SCORES.named(request.get("score", request.family.default_score))(request)
    scale = request.get("scale")
    return SCALES[scale](score) if isinstance(scale, str) and scale in SCALES else score


def _default_method(learner: Learner, score: Score, rule: type[FitRule]) -> type[Method]:
    methods = [method for method in METHODS.values() if method.claims(learner.request)]
    if methods:
        return strongest(methods)
    for part in (rule, score, learner):
        if part.default_method is not None:
            return METHODS[part.default_method]
    is_cheap = learner.has_moves and score.follows_moves
    return METHODS[_PLAIN_METHOD if is_cheap else _METHOD_WITH_FOLDS]
