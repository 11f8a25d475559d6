"""The arguments of `conformal`: their defaults, and which of them combine."""

from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np

from conformal_stats.core.families.family import Family, resolve_family
from conformal_stats.core.learners.estimators import own_estimator
from conformal_stats.core.methods.base import METHODS
from conformal_stats.core.scores.model import SCORES
from conformal_stats.errors import ConformalError, check_choice, did_you_mean


def resolve_seed(seed: Any) -> int:
    """A seed that can be shown and used again: the user's, or one drawn without global state."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**31))
    if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
        raise ConformalError(
            f"seed={seed!r} is not valid. Give a whole number from 0 up, or a numpy Generator."
        )
    return int(seed)


def check_jobs(n_jobs: Any) -> None:
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ConformalError(
            f"n_jobs={n_jobs!r} is not valid. Give a number of workers, or -1 for all cores."
        )


def check_column_name(argument: str, name: Any) -> None:
    if not isinstance(name, str | Integral | None):
        raise ConformalError(
            f"`{argument}` must be the name of one column, and not a {type(name).__name__}. "
            "Put the values in a column of the data, and pass its name."
        )


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments as given. `method` and `score` stay None where the default was taken."""

    formula: str
    family: Family
    method: str | None = None
    score: str | None = None
    calibration: Any = None
    folds: Any = None
    seed: Any = None
    exposure: Hashable | None = None
    weights: Hashable | None = None
    scale: str | None = None
    by: Hashable | None = None
    learner: Any = None
    n_jobs: int = 1

    @property
    def chosen_method(self) -> str:
        if self.method is not None:
            return check_choice("method", self.method, METHODS)
        refits = self.learner is not None or self.scale is not None or self.score == "cqr"
        return "cv+" if refits else "jackknife+"

    @property
    def chosen_score(self) -> str:
        if self.score is not None:
            return check_choice("score", self.score, SCORES)
        return "residual" if self.family.is_binomial else "pearson"

    @property
    def is_random(self) -> bool:
        given = self.calibration if self.chosen_method == "split" else self.folds
        drawn = self.chosen_method in ("split", "cv+") and (given is None or np.isscalar(given))
        return drawn or self.learner is not None

    def unusable(self) -> dict[str, str]:
        """The given arguments that this method has no use for, and what would use them."""
        method, wrong = self.chosen_method, {}
        if self.calibration is not None and method != "split":
            wrong["calibration"] = 'method="split"'
        if self.folds is not None and method != "cv+":
            wrong["folds"] = 'method="cv+"'
        refits = method == "cv+" or (method == "jackknife+" and self.learner is not None)
        if self.n_jobs != 1 and not refits:
            wrong["n_jobs"] = 'methods that refit: "cv+", or "jackknife+" with a learner'
        return wrong

    def checked(self) -> "Call":
        """Refuse what does not combine, and settle the seed and the learner."""
        method, score, family = self.chosen_method, self.chosen_score, self.family
        check_jobs(self.n_jobs)
        for name, use in self.unusable().items():
            raise ConformalError(
                f"method={method!r} cannot use `{name}`, which is for {use}. "
                "Leave it out, or change the method."
            )
        for name in ("exposure", "weights", "by"):
            check_column_name(name, getattr(self, name))
        learner = None if self.learner is None else own_estimator(self.learner, "learner")
        refused = {
            "`scale`": self.scale is not None and method in ("full", "jackknife+"),
            'score="cqr"': score == "cqr" and method in ("full", "jackknife+"),
            "`learner`": self.learner is not None and method == "full",
            f"the {family.name} family with the {family.link} link": method == "full"
            and not family.is_least_squares,
        }
        for name in (name for name, is_refused in refused.items() if is_refused):
            raise ConformalError(
                f'method="{method}" does not combine with {name}. Use method="cv+" or "split".'
            )
        if self.exposure is not None and family.link != "Log":
            raise ConformalError(
                f"`exposure` needs the log link, and this {family.name} family has the "
                f"{family.link} link. Put offset(...) in the formula instead."
            )
        if self.weights is not None and family.is_binomial:
            raise ConformalError(
                "`weights` does not combine with the binomial family, whose response is one "
                "trial per row. Give each trial a row of its own."
            )
        seed = resolve_seed(self.seed) if self.is_random or self.seed is not None else None
        return replace(self, seed=seed, learner=learner)

    def refuse_cqr(self, asked: str) -> None:
        if self.score == "cqr":
            raise ConformalError(
                f'score="cqr" gives symmetric intervals only, and does not combine with {asked}. '
                "For a spread that varies with x, use `scale` with the default score."
            )

    def updated(self, arguments: dict[str, Any]) -> "Call":
        """Change some arguments, and drop inherited ones that the method no longer uses."""
        defaults = {field.name: field.default for field in fields(self)}
        for name in arguments.keys() - defaults.keys():
            hint = did_you_mean(name, [*defaults, "data"])
            raise ConformalError(f"`{name}` is not an argument of conformal().{hint}")
        if "family" in arguments:
            arguments = arguments | {"family": resolve_family(arguments["family"])}
        call = replace(self, **arguments)
        stale: dict[str, Any] = {n: defaults[n] for n in call.unusable() if n not in arguments}
        return replace(call, **stale)
