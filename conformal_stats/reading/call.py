"""The arguments of `conformal`, as they were given."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

import conformal_stats.reading.counts  # noqa: F401
from conformal_stats.core.families.family import Family
from conformal_stats.core.families.resolve import resolve_family
from conformal_stats.core.learners.estimators.fit import own_estimator
from conformal_stats.errors import ConformalError, did_you_mean
from conformal_stats.formula import has_censored_response
from conformal_stats.reading.roles import ROLES, SIDE_FORMULAS, check_column_name


def resolve_seed(seed: Any) -> int:
    """A seed that can be shown and used again: the user's, or one drawn without global state."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**31))
    if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
        raise ConformalError(
            f"seed={seed!r} is not valid. Give a whole number from 0 up, or a numpy Generator."
        )
    return int(seed)


def default_family(formula: Any) -> str:
    return "weibull" if isinstance(formula, str) and has_censored_response(formula) else "gaussian"


def check_jobs(n_jobs: Any) -> None:
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ConformalError(
            f"n_jobs={n_jobs!r} is not valid. Give a number of workers, or -1 for all cores."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """A call of `conformal` without its data. An argument stays None where it was left out."""

    formula: str
    family: Family
    method: str | None = None
    score: str | None = None
    calibration: Any = None
    folds: Any = None
    seed: Any = None
    exposure: Hashable | None = None
    weights: Hashable | None = None
    frequency: Hashable | None = None
    sampling: Hashable | None = None
    trials: Hashable | None = None
    bounds: Any = None
    scale: str | None = None
    by: Hashable | None = None
    penalty: str | None = None
    cluster: Hashable | None = None
    time: Hashable | None = None
    series: Any = None
    learner: Any = None
    n_jobs: int = 1
    # No argument: the options with which statsmodels fits, if the call came from its result.
    inference: Mapping[str, Any] | None = None

    @cached_property
    def given(self) -> dict[str, Any]:
        """The optional arguments that were given, but for the seed."""
        values = {name: getattr(self, name) for name in OPTIONS if name != "seed"}
        if self.n_jobs == 1:
            del values["n_jobs"]
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def side_formulas(self) -> dict[str, str]:
        """The arguments that were given as one-sided formulas."""
        given = self.given
        return {
            name: given[name]
            for name, side in SIDE_FORMULAS.items()
            if name in given and side.is_formula(given[name])
        }

    @property
    def columns(self) -> dict[str, Hashable]:
        """The arguments that name a column."""
        given = self.given
        formulas = self.side_formulas
        return {name: given[name] for name in ROLES if name in given and name not in formulas}

    def checked(self) -> "Call":
        """Refuse arguments of the wrong kind, and part the seed and learner from the caller's."""
        check_jobs(self.n_jobs)
        for argument, column in self.columns.items():
            check_column_name(argument, column)
            ROLES[argument].check(self.family)
        if self.frequency is not None and self.sampling is not None:
            raise ConformalError(
                "`frequency` does not combine with `sampling`. Give one row for each respondent."
            )
        return replace(
            self,
            seed=None if self.seed is None else resolve_seed(self.seed),
            learner=None if self.learner is None else own_estimator(self.learner, "learner"),
        )

    def updated(self, arguments: dict[str, Any]) -> "Call":
        """The call with some arguments changed."""
        known = ["formula", "family", *OPTIONS]
        for name in arguments.keys() - set(known):
            hint = did_you_mean(name, [*known, "data"])
            raise ConformalError(f"`{name}` is not an argument of conformal().{hint}")
        is_newly_censored = "formula" in arguments and not self.family.is_censored
        if is_newly_censored and has_censored_response(arguments["formula"]):
            arguments = {"family": default_family(arguments["formula"])} | arguments
        if "family" in arguments:
            arguments = arguments | {"family": resolve_family(arguments["family"])}
        inference = None if arguments.keys() & {"family", "cluster", "sampling"} else self.inference
        return replace(self, inference=inference, **arguments)


# The optional arguments, with their defaults.
OPTIONS: dict[str, Any] = {
    field.name: field.default
    for field in fields(Call)
    if field.name not in ("formula", "family", "inference")
}
