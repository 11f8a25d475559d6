"""What the names in a formula mean, and what a fit keeps of the caller's objects.

A fit's `constants` are the scope in which its formula can be learned again. They hold a bare name
under that name, and everything else under a key with a colon, which no name has:

- `"settings: settings['cut']"` is the value of a part that uses no column, after its names;
- `"<order>: size"` is the order of a category, if a term needs levels that no row has;
- `"<sample>: ..."` is what a term with the caller's function gave for a sample of rows.
"""

import builtins
import copy
import inspect
import re
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, MappingView
from typing import Any

from conformal_stats.data.frames import unknown_column
from conformal_stats.errors import ConformalError, did_you_mean, user_frame
from conformal_stats.formula.functions.known import KNOWN, VALUES
from conformal_stats.formula.functions.memory import Memory
from conformal_stats.formula.syntax.expressions import Expression
from conformal_stats.formula.syntax.rewriting import Constant, Name

SAMPLE_KEY = "<sample>: "
ORDER_KEY = "<order>: "
# In the scope of a fit that is being loaded. Its terms passed the checks of their day.
# R's special terms for survival, with what serves in their place.
_INSTEAD = {
    "strata": "an ordinary factor, with `by` to calibrate each stratum on its own",
    "cluster": "the argument `cluster`",
    "frailty": "the argument `cluster`",
    "pspline": "s(x)",
}
ACCEPTED_KEY = "<accepted>"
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
