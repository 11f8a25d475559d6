"""What the calls of one expression learn from the fitted rows, and then apply to any rows."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Picks
from conformal_stats.data.columns import is_clean
from conformal_stats.data.levels import Levels, as_levels
from conformal_stats.formula.functions import factors, time
from conformal_stats.formula.functions.known import KNOWN, LEARNERS
from conformal_stats.formula.functions.operators import OPERATORS, number
from conformal_stats.formula.functions.transforms import Transform, from_patsy
from conformal_stats.formula.limits import check_smooth_columns


class Memory:
    """Knots, centres, statistics and levels, each by the site of the call that made it."""

    def __init__(self, *, is_stored: bool = False) -> None:
        # A fit that is being loaded was accepted under the limits of its day.
        self._is_stored = is_stored
        self.transforms: dict[int, Transform] = {}
        self._statistics: dict[int, Any] = {}
        self._levels: dict[int, Any] = {}
        # The number of fitted rows, while statistics are being learned from them.
        self.fitted_rows: int | None = None

    @property
    def has_learned_numbers(self) -> bool:
        return bool(self.transforms or self._statistics)

    def namespace(self) -> dict[str, Any]:
        """Return the names that rewritten code calls."""
        return {**OPERATORS, "_call_": self._call, "_statistic_": self._statistic}

    def _statistic(self, site: int, compute: Callable[[], Any]) -> Any:
        """Compute a part of the expression, unless it is a statistic of the fitted rows."""
        if site in self._statistics:
            return self._statistics[site]
        value = compute()
        if self.fitted_rows is not None and _sums_up(value, self.fitted_rows):
            self._statistics[site] = value
        return value

    def _call(self, site: int, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if function is factors.factor:
            options["remember"] = functools.partial(_remember, self._levels, site)
        elif any(function is each for each in (factors.cut, time.season, time.fourier)):
            options["remember"] = functools.partial(_remember, self._statistics, site)
        elif _patsy_state(function) or any(function is each for each in LEARNERS.values()):
            return self._transform(site, function, arguments, options)
        return function(*arguments, **options)

    def _by(self, site: int, by: Any) -> tuple[Floats, dict[int, Any] | None]:
        """A smooth's `by` as numbers, or as codes with the levels that get a curve."""
        if not isinstance(by, Levels) and np.asarray(by).dtype.kind in "fiu":
            return by, None
        found = as_levels(by)
        fitted = _remember(self._levels, site, lambda: found.used()[:0])
        codes = found.matched(fitted.labels).codes
        # As in mgcv, the first level of an ordered factor has no curve of its own.
        levels = dict(list(enumerate(fitted.labels))[fitted.ordered :])
        return np.where(codes < 0, np.nan, codes), levels

    def _transform(
        self, site: int, learner: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Apply a transform, which learns at its first call, from the rows that are finite."""
        if not arguments:
            raise TypeError("its first argument must be the variable, without a name")
        count = _count_variables(learner, arguments)
        given = list(arguments[:count])
        is_smooth = learner in (KNOWN["s"], KNOWN["te"])
        if is_smooth and isinstance(options.get("k"), Real) and not self._is_stored:
            # Before the basis is built, which alone would take long.
            check_smooth_columns(options["k"] ** count - 1)
        if is_smooth and "by" in options:
            by, options["levels"] = self._by(site, options.pop("by"))
            given.append(by)
        variables = [np.asarray(number(value), float) for value in given]
        settings = list(arguments[count:])
        rows = len(variables[0])
        finite: Picks = slice(None)
        if not all(map(is_clean, variables)):
            finite = np.flatnonzero(np.isfinite(np.column_stack(variables)).all(axis=1))
            if not len(finite):
                return np.full(rows, np.nan)
            variables = [variable[finite] for variable in variables]
        if site not in self.transforms:
            if _patsy_state(learner):
                transform = from_patsy(_patsy_state(learner), variables, settings, options)
            else:
                transform = learner(*variables, *settings, **options)
            self.transforms[site] = transform
        result = scatter(np.asarray(self.transforms[site](*variables)), finite, rows)
        # One column must not broadcast against a Series into a square.
        return pd.Series(result.ravel()) if result.size == rows else result


def _patsy_state(function: Any) -> Any:
    """Return the class behind one of patsy's stateful transforms, or None."""
    return getattr(function, "__patsy_stateful_transform__", None)


def _count_variables(learner: Any, arguments: tuple[Any, ...]) -> int:
    """Count the leading arguments that are variables. The others are settings."""
    if learner is KNOWN["te"]:
        return len(arguments)
    if learner is KNOWN["poly"]:
        return max(sum(np.ndim(argument) > 0 for argument in arguments), 1)
    return 1


def _sums_up(value: Any, rows: int) -> bool:
    """Tell whether a value is one number or label, or a few such as quantiles."""
    if isinstance(value, np.ndarray | pd.Series):
        return value.ndim == 0 or (value.ndim == 1 and len(value) != rows)
    return bool(pd.api.types.is_scalar(value))


def _remember(memory: dict[int, Any], site: int, compute: Callable[[], Any]) -> Any:
    if site not in memory:
        memory[site] = compute()
    return memory[site]


def scatter(values: Floats, rows: Picks, count: int) -> Floats:
    """Put values in their rows, and NaN in the others. A slice stands for all rows."""
    if isinstance(rows, slice):
        return values
    spread = np.full((count, *values.shape[1:]), np.nan)
    spread[rows] = values
    return spread
