"""The arguments of `conformal`, as they were given, and what their formulas can see."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import Family, resolve_family
from conformal_stats.core.learners.estimators import own_estimator
from conformal_stats.data.frames import as_frame, function_values, per_row, positions_in
from conformal_stats.errors import ConformalError, check_choice, did_you_mean
from conformal_stats.formula import has_censored_response, inherited_scope, means_all_columns
from conformal_stats.reading.roles import ROLES, SIDE_FORMULAS, check_column_name

# --------------------------------------------------------------------------------------------------
# The arguments of `conformal`, as they were given.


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
    cov_type: str | None = None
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
        if self.cov_type is not None:
            check_choice("cov_type", self.cov_type, ("HC0", "HC1", "HC2", "HC3"))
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
        changes_errors = arguments.keys() & {"family", "cluster", "sampling", "cov_type"}
        inference = None if changes_errors else self.inference
        return replace(self, inference=inference, **arguments)


# The optional arguments, with their defaults.
OPTIONS: dict[str, Any] = {
    field.name: field.default
    for field in fields(Call)
    if field.name not in ("formula", "family", "inference")
}


# --------------------------------------------------------------------------------------------------
# The arguments that divide the rows, `calibration` and `folds`, in each form that users give.


def own_calibration(calibration: Any, index: pd.Index) -> Any:
    """Check `calibration`, and copy what the caller could change later."""
    if _is_table(calibration):
        return as_frame(calibration, "calibration").copy()
    if pd.api.types.is_list_like(calibration):
        mask = per_row(calibration, index, "calibration")
        if pd.api.types.infer_dtype(mask, skipna=False) != "boolean":
            raise ConformalError(
                "A mask given as `calibration` must hold only True and False. "
                "To name rows, use data.index.isin(labels)."
            )
        return mask.astype(bool)
    is_share = isinstance(calibration, Real) and 0 < float(calibration) < 1
    if calibration is not None and not is_share:
        raise ConformalError(
            f"calibration={calibration!r} is not valid. Give a share between 0 and 1, a boolean "
            "mask over the rows of `data`, or a DataFrame."
        )
    return calibration


def _is_table(calibration: Any) -> bool:
    if isinstance(calibration, list):
        return len(calibration) > 0 and isinstance(calibration[0], dict)
    return isinstance(calibration, dict) or hasattr(calibration, "columns")


def own_folds(folds: Any, index: pd.Index) -> Any:
    """Check `folds`, and turn labels into codes, with −1 for a missing one."""
    if pd.api.types.is_list_like(folds):
        codes, _ = pd.factorize(per_row(folds, index, "folds"))
        return codes
    if folds is not None and not (isinstance(folds, Integral) and int(folds) >= 2):
        raise ConformalError(
            f"folds={folds!r} is not valid. Give a number from 2 up, or one fold label per row."
        )
    return folds


def carried_over(value: Any, old: pd.Index, new: pd.Index, argument: str) -> Any:
    """Move values that were given row by row to the same rows of other data."""
    if not isinstance(value, np.ndarray) or old.equals(new):
        return value
    positions = positions_in(old, new)
    if (positions < 0).any():
        raise ConformalError(
            f"`{argument}` was given row by row, and the new data has other rows. "
            f"Give it again, or {argument}=None."
        )
    return value[positions]


# --------------------------------------------------------------------------------------------------
# What formulas and functions can see when they are given to a fit that already exists.


@dataclass(frozen=True, eq=False)
class FitScope:
    """The `constants` that a fit's formulas froze, and the columns that its pickle `lost`."""

    constants: dict[str, Any]
    lost: tuple[Any, ...] = ()

    def for_formulas(self, *formulas: object, update: object = None) -> Mapping[str, Any]:
        """The names for formulas typed now: the caller's, but frozen ones for all else.

        A dot in the `update` stands for the fit's terms, and in the `formulas` for all columns.
        """
        texts = [formula for formula in formulas if isinstance(formula, str)]
        text = " ".join([*texts, update if isinstance(update, str) else ""])
        for name in self.lost:
            is_named = re.search(rf"(?<![\w.]){re.escape(str(name))}(?![\w.(])", text)
            if is_named or any(map(means_all_columns, texts)):
                raise _lost_column(name)
        return inherited_scope(self.constants, text)

    def check_columns(self, names: Iterable[Any]) -> None:
        for name in names:
            if isinstance(name, str) and name in self.lost:
                raise _lost_column(name)

    def evaluate(self, function: Any, frame: pd.DataFrame, argument: str) -> Floats:
        """Call a user's function of a DataFrame, on a copy that it is free to change."""
        try:
            values = function(frame.copy())
        except (KeyError, AttributeError) as error:
            name = getattr(error, "name", None) or error.args[0]
            if name in self.lost and name not in frame.columns:
                raise _lost_column(name) from error
            raise
        return function_values(values, frame, argument)


def _lost_column(name: object) -> ConformalError:
    return ConformalError(
        f"This fit was loaded from a pickle, which holds only the columns that it uses, and "
        f"not {name!r}. Give it the whole data again, with fit.update(data=...)."
    )
