"""Choosing the learner, score, method and rule of a call, each from its registry."""

from dataclasses import dataclass, replace

from conformal_stats.core.learners.base import learner_for
from conformal_stats.core.methods.base import METHODS, Method
from conformal_stats.core.request import Request
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.core.scores.base import SCALES, SCORES, Plan, Score
from conformal_stats.errors import ConformalError, listing

_PLAIN_METHOD = "jackknife+"
_METHOD_WITH_FOLDS = "cv+"


@dataclass(frozen=True, eq=False)
class Procedure:
    """The parts that answer a call."""

    method: Method
    rule: type[FitRule]

    @property
    def plan(self) -> Plan:
        return self.method.plan

    @property
    def is_random(self) -> bool:
        return self.method.is_random or self.plan.learner.is_random or self.plan.score.is_random

    @property
    def arguments(self) -> set[str]:
        """The arguments that some part of it uses."""
        parts = (self.method, self.rule, self.plan.learner, self.plan.score)
        family = self.plan.learner.family
        return {"method", "score", *family.arguments}.union(*(part.arguments for part in parts))

    def with_plan(self, plan: Plan) -> "Procedure":
        return replace(self, method=replace(self.method, plan=plan))

    def check(self) -> None:
        self.method.check()
        self.rule.check(self.method)

    def refusal_of(self, argument: str) -> ConformalError:
        """The error for an argument that no part uses."""
        method = self.method
        users = [
            name
            for name, kind in METHODS.items()
            if argument in kind(method.request, self.plan).arguments
        ]
        if not users:
            family = self.plan.learner.family
            return ConformalError(
                f"`{argument}` does not combine with the {family.name} family, the "
                f"{self.plan.score.name} score and this learner. Leave it out."
            )
        return ConformalError(
            f"method={method.name!r} cannot use `{argument}`, which is for "
            f"method={listing(users, 'or')}. Leave it out, or change the method."
        )


def choose(request: Request) -> Procedure:
    """The procedure that a call names, with defaults for the rest. It is not yet checked."""
    plan = Plan(learner_for(request)(request), _score(request))
    named = METHODS.named(request.get("method"))(request, plan) if request.has("method") else None
    rule = next(kind for kind in reversed(RULES.values()) if kind.claims(request, plan, named))
    return Procedure(named or _default_method(request, plan, rule)(request, plan), rule)


def _score(request: Request) -> Score:
    score = SCORES.named(request.get("score", request.family.default_score))(request)
    scale = request.get("scale")
    return SCALES[scale](score) if isinstance(scale, str) and scale in SCALES else score


def _default_method(request: Request, plan: Plan, rule: type[FitRule]) -> type[Method]:
    for method in METHODS.values():
        if method.claims(request):
            return method
    for part in (rule, plan.score, plan.learner):
        if part.default_method is not None:
            return METHODS[part.default_method]
    is_cheap = plan.learner.has_moves and plan.score.follows_moves
    return METHODS[_PLAIN_METHOD if is_cheap else _METHOD_WITH_FOLDS]
