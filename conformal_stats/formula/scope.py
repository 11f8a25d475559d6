"""What the names in a formula mean, and what a fit remembers of its calls and its caller."""

import builtins
import copy
import functools
import inspect
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, MappingView
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Picks
from conformal_stats.data.clock import Clock
from conformal_stats.data.columns import is_clean
from conformal_stats.data.frames import unknown_column
from conformal_stats.data.levels import Levels, as_levels
from conformal_stats.errors import ConformalError, did_you_mean, user_frame
from conformal_stats.formula.expressions import Constant, Expression, Name
from conformal_stats.formula.functions import OPERATORS, Transform, cut, factor, from_patsy, number
from conformal_stats.formula.known import KNOWN, LEARNERS, VALUES
from conformal_stats.formula.limits import check_smooth_columns
from conformal_stats.formula.seasons import clock_for, fourier, season
from conformal_stats.formula.smooths import check_basis

# --------------------------------------------------------------------------------------------------
# What the calls of one expression learn from the fitted rows, and then apply to any rows.


class Memory:
    """Knots, centres, statistics and levels, each by the site of the call that made it."""

    def __init__(self, *, is_stored: bool = False, clock: Clock | None = None) -> None:
        # A fit that is being loaded was accepted under the limits of its day.
        self._is_stored = is_stored
        # That of a fit with `time`.
        self._clock = clock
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
        if function is factor:
            options["remember"] = functools.partial(_remember, self._levels, site)
        elif function is cut:
            options["remember"] = functools.partial(_remember, self._statistics, site)
        elif function is season or function is fourier:
            options["clock_of"] = functools.partial(self._clock_of, site)
        elif _patsy_state(function) or any(function is each for each in LEARNERS.values()):
            return self._transform(site, function, arguments, options)
        return function(*arguments, **options)

    def _clock_of(self, site: int, times: pd.Index, name: Hashable) -> Clock:
        if site not in self._statistics:
            self._statistics[site] = clock_for(times, name, self._clock, self._is_stored)
        return self._statistics[site]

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
        if is_smooth:
            check_basis(options.get("bs", "cr"))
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


# --------------------------------------------------------------------------------------------------
# What the names in a formula mean, and what a fit keeps of the caller's objects.
#
# A fit's `constants` are the scope in which its formula can be learned again. They hold a bare name
# under that name, and everything else under a key with a colon, which no name has:
#
# - `"settings: settings['cut']"` is the value of a part that uses no column, after its names;
# - `"<order>: size"` is the order of a category, if a term needs levels that no row has;
# - `"<sample>: ..."` is what a term with the caller's function gave for a sample of rows.

SAMPLE_KEY = "<sample>: "
ORDER_KEY = "<order>: "
# In the scope of a fit that is being loaded. Its terms passed the checks of their day.
ACCEPTED_KEY = "<accepted>"
# In the scope of a fit with `time`, for its seasons.
CLOCK_KEY = "<clock>"
# R's special terms, with what serves in their place.
_INSTEAD = {
    "strata": "an ordinary factor, with `by` to calibrate each stratum on its own",
    "cluster": "the argument `cluster`",
    "frailty": "the argument `cluster`",
    "Error": "a random term, as (1 | g)",
    "pspline": "s(x)",
    "lo": "s(x)",
    "rcs": "ns(x, df=4)",
    "t2": "te(x, z)",
    "ti": "te(x, z), which holds the curves in x and in z too",
}
_LIBRARIES = {"numpy", "scipy", "pandas", "patsy", "sklearn", "statsmodels", "statistics"}
_STANDARD = {"builtins", "math", "datetime", "decimal", "fractions"}


def caller_scope() -> Mapping[str, Any]:
    """Return the names that the user's code can see."""
    frame, _ = user_frame()
    return ChainMap(frame.f_locals, frame.f_globals)


def inherited_scope(constants: Mapping[str, Any], typed: str) -> Mapping[str, Any]:
    """Return the scope of a new formula that builds on a fit's.

    A name means what it did in the fit, unless it is `typed` again and the caller has it.
    """
    caller = caller_scope()
    renewed = {word for word in re.findall(r"\w+", typed) if word in caller}
    inherited = {}
    for key, value in constants.items():
        names = key.partition(":")[0].split()
        if renewed.isdisjoint(names) and not key.startswith(SAMPLE_KEY):
            inherited[key] = value
    return ChainMap(inherited, caller)  # type: ignore[arg-type]


def _package_of(value: Any) -> str:
    if inspect.ismodule(value):
        module = value.__name__
    elif inspect.isroutine(value) or inspect.isclass(value):
        module = getattr(value, "__module__", None) or "builtins"
    else:
        module = type(value).__module__
    return str(module).partition(".")[0]


def holds_callers_code(value: Any) -> bool:
    """Tell whether a value is, or holds, a function or an object that the caller wrote."""
    if isinstance(value, dict):
        return any(map(holds_callers_code, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_callers_code, value))
    if value is KNOWN["np"] or _package_of(value) in _STANDARD:
        return False
    # A library's callable may wrap the caller's, as np.vectorize does.
    is_wrapper = callable(value) and hasattr(value, "pyfunc")
    return is_wrapper or _package_of(value) not in {*_LIBRARIES, "conformal_stats"}


def _is_ours(name: Name) -> bool:
    if name.text not in KNOWN:
        return False
    return name.is_called or inspect.isclass(KNOWN[name.text]) or name.text in ("np", "pd")


class Scope:
    """Looks up the names of one formula, and gathers the `constants` that its fit must keep."""

    def __init__(self, caller: Mapping[str, Any], columns: Iterable[Hashable]) -> None:
        self.caller = caller
        self.constants: dict[str, Any] = {}
        self._columns = columns

    def bind(self, expression: Expression) -> dict[str, Any]:
        """Return the value of each identifier in an expression's code that is not a column."""
        bound = {}
        for name in expression.uses.names:
            bound[name.identifier] = self._look_up(name, expression)
            if self._is_callers(name):
                bound[name.identifier] = self._keep(name.text, self.caller[name.text])
        for constant in expression.uses.constants:
            bound[constant.identifier] = self._constant(constant, expression)
        if not expression.columns:
            raise ConformalError(
                f"The term {expression.text!r} uses no column of the data, so new rows could not "
                "supply it. Add its values to the data, and name that column."
            )
        return bound

    def _is_callers(self, name: Name) -> bool:
        """Tell whether a name means the caller's object.

        Only their own function hides one of ours: a stray `C = 1` or an imported `log` does not.
        """
        if name.text not in self.caller:
            return False
        value = self.caller[name.text]
        if not _is_ours(name):
            return callable(value) or not name.is_called
        if callable(value) and name.text == "s":
            # Such as a spline of scipy's, for which `s` is a common name.
            return True
        return inspect.isfunction(value) and _package_of(value) not in _LIBRARIES

    def _look_up(self, name: Name, expression: Expression) -> Any:
        if self._is_callers(name):
            return self.caller[name.text]
        if _is_ours(name):
            return KNOWN[name.text]
        may_be_built_in = name.is_called or name.text in ("int", "float", "str", "bool")
        if may_be_built_in and name.text in vars(builtins):
            return vars(builtins)[name.text]
        if name.is_called and name.text in _INSTEAD:
            raise ConformalError(f"{name.text}() is not supported. Use {_INSTEAD[name.text]}.")
        if name.is_called:
            raise ConformalError(
                f"The function {name.text!r} in {expression.text!r} is not known."
                f"{did_you_mean(name.text, KNOWN)} Define it, or compute the term as a column."
            )
        if name.text not in VALUES:
            raise unknown_column(expression.spelling.get(name.text, name.text), self._columns)
        return VALUES[name.text]

    def _constant(self, constant: Constant, expression: Expression) -> Any:
        """Work out a part that uses no column, and keep its value if it came from the caller."""
        foreign = sorted({name.text for name in constant.names if not _is_ours(name)})
        key = f"{' '.join(foreign)}: {constant.source}"
        if key in self.caller:
            return self._keep(key, self.caller[key])
        namespace = Memory().namespace()
        for name in constant.names:
            namespace[name.identifier] = self._look_up(name, expression)
        try:
            value = eval(constant.code, namespace)
        except Exception as error:
            raise not_computable(expression.label, error) from error
        callers = [name.text for name in constant.names if self._is_callers(name)]
        if callers and not _is_closure(value):
            return self._keep(key, value)
        for text in callers:
            self._keep(text, self.caller[text])
        return value

    def _keep(self, key: str, value: Any) -> Any:
        if key not in self.constants:
            self.constants[key] = _frozen(key.split(": ", 1)[-1], value)
        return self.constants[key]


def not_computable(label: str, error: Exception) -> ConformalError:
    """Make the error for a term whose code has failed."""
    return ConformalError(f"The term {label!r} cannot be computed: {str(error).rstrip('.')}.")


def _is_closure(value: Any) -> bool:
    """Tell whether a value is a function that pickle cannot store, which must be made again."""
    return inspect.isfunction(value) and "<" in value.__qualname__


def _frozen(text: str, value: Any) -> Any:
    """Copy a constant, so that changing it later does not change the fit."""
    if inspect.ismodule(value) or callable(value):
        return value
    if isinstance(value, MappingView | zip | map):
        value = list(value)  # type: ignore[arg-type]
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise ConformalError(
            f"The formula uses {text!r}, which cannot be copied ({error}). "
            "Put the value it needs in a plain variable."
        ) from error
