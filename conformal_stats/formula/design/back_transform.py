"""The way from a transformed response, such as `log(price / 1000)`, back to its column.

The response's code is run once on a stand-in for the column, which notes each operation that is
applied to it. So the chain may be written with R's functions, numpy's, or the caller's own.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from conformal_stats.arrays import Floats
from conformal_stats.formula.design.variables import Computed

_Function = Callable[[Floats], Floats]


@dataclass(frozen=True)
class _Step:
    """A function that is strictly monotone from `low` to `high`, and its inverse."""

    function: _Function
    undo: _Function
    low: float = -np.inf
    high: float = np.inf
    increasing: bool = True

    def forward(self, values: Floats) -> Floats:
        beyond = np.inf if self.increasing else -np.inf
        # Adding zero turns −0 into 0, whose reciprocal has the right sign.
        result = np.where(values > self.high, beyond, self.function(values + 0.0))
        return np.where(values < self.low, -beyond, result)

    def inverse(self, values: Floats) -> Floats:
        least, most = np.sort(self.function(np.array([self.low, self.high])))
        return self.undo(np.clip(values, least, most) + 0.0)


@dataclass(frozen=True)
class BackTransform:
    """A response that is a monotone function of one column."""

    column: Hashable
    _steps: tuple[_Step, ...]

    @property
    def increasing(self) -> bool:
        """Whether larger responses mean larger values of the column. If not, bounds swap."""
        reversals = sum(not step.increasing for step in self._steps)
        return reversals % 2 == 0

    def forward(self, values: Any) -> Floats:
        """Map the column to the model's scale. Values outside the domain go to the ends."""
        result = np.asarray(values, float)
        with np.errstate(all="ignore"):
            for step in self._steps:
                result = step.forward(result)
        return result

    def inverse(self, values: Any) -> Floats:
        """Map the model's scale to the column. What no value gives goes to the domain's edge."""
        result = np.asarray(values, float)
        with np.errstate(all="ignore"):
            for step in reversed(self._steps):
                result = step.inverse(result)
        return result


class Extremes(NamedTuple):
    """The least and the largest fitted value of the response's column, and their responses."""

    variable: Computed
    column: Floats
    y: Floats


def find_back_transform(extremes: Extremes) -> BackTransform | None:
    """Return the chain by which the response is computed from its one column, if it is monotone."""
    variable = extremes.variable
    (identifier,) = variable.expression.columns
    try:
        with np.errstate(all="ignore"):
            chain = variable.run({identifier: _Chain((), extremes.column)})
    except Exception:
        # Whatever needs the real values, such as a comparison, is no monotone chain.
        return None
    if not isinstance(chain, _Chain) or not np.allclose(chain.ends, extremes.y):
        return None
    return BackTransform(variable.columns[0], chain.steps)


class _Chain(NDArrayOperatorsMixin):
    """Stands in for the column: the steps so far, and where they take its least and largest."""

    def __init__(self, steps: tuple[_Step, ...], ends: Floats) -> None:
        self.steps = steps
        self.ends = ends

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "_Chain":
        if method != "__call__" or options:
            raise TypeError("not a plain call")
        if len(operands) == 1:
            return self._apply(ufunc)
        left, right = operands
        if left is self and isinstance(right, Real):
            return self._with_number_after(ufunc, float(right))
        if right is self and isinstance(left, Real):
            return self._with_number_before(ufunc, float(left))
        raise TypeError("the column is used twice")

    def __array__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("the values are needed")

    def _then(self, step: _Step) -> "_Chain":
        if self.ends.min() < step.low or self.ends.max() > step.high:
            raise TypeError("not monotone over the fitted values")
        return _Chain((*self.steps, step), step.forward(self.ends))

    def _apply(self, ufunc: Any) -> "_Chain":
        name = ufunc.__name__
        if name in _POWERS:
            return self._power(_POWERS[name])
        if name == "negative":
            return self._times(-1.0)
        return self._then(_increasing_steps()[name])

    def _with_number_after(self, ufunc: Any, number: float) -> "_Chain":
        if ufunc is np.add:
            return self._plus(number)
        if ufunc is np.subtract:
            return self._plus(-number)
        if ufunc is np.multiply:
            return self._times(number)
        if ufunc is np.divide and number != 0:
            step = _Step(lambda x: x / number, lambda x: x * number, increasing=number > 0)
            return self._then(step)
        if ufunc in (np.power, np.float_power):
            return self._power(number)
        raise TypeError("not monotone")

    def _with_number_before(self, ufunc: Any, number: float) -> "_Chain":
        if ufunc is np.subtract:
            return self._times(-1.0)._plus(number)
        if ufunc is np.divide:
            return self._power(-1.0)._times(number)
        if ufunc in (np.power, np.float_power):
            return self._times(np.log(number))._apply(np.exp)
        return self._with_number_after(ufunc, number)

    def _plus(self, number: float) -> "_Chain":
        return self._then(_Step(lambda x: x + number, lambda x: x - number))

    def _times(self, number: float) -> "_Chain":
        if number == 0 or not np.isfinite(number):
            raise TypeError("not monotone")
        return self._then(_Step(lambda x: x * number, lambda x: x / number, increasing=number > 0))

    def _power(self, exponent: float) -> "_Chain":
        """Raise to a power, on the side of zero on which the fitted values lie."""
        is_odd = exponent % 2 == 1
        if is_odd and exponent > 0:
            return self._then(
                _Step(lambda x: x**exponent, lambda x: np.sign(x) * np.abs(x) ** (1 / exponent))
            )
        if self.ends.min() < 0 and self.ends.max() <= 0:
            mirrored = self._times(-1.0)._power(exponent)
            return mirrored._times(-1.0) if is_odd else mirrored
        root = 1 / exponent
        step = _Step(lambda x: x**exponent, lambda x: x**root, low=0, increasing=exponent > 0)
        return self._then(step)


_POWERS = {"positive": 1.0, "sqrt": 0.5, "square": 2.0, "reciprocal": -1.0}


@functools.cache
def _increasing_steps() -> dict[str, _Step]:
    """Return the increasing functions of numpy and scipy that can be undone, by their names."""
    from scipy import special

    steps = [
        _Step(np.log, np.exp, low=0),
        _Step(np.log2, np.exp2, low=0),
        _Step(np.log10, lambda x: np.power(10.0, x), low=0),
        _Step(np.log1p, np.expm1, low=-1),
        _Step(np.exp, np.log),
        _Step(np.exp2, np.log2),
        _Step(np.expm1, np.log1p),
        _Step(np.cbrt, lambda x: x**3),
        _Step(np.arcsin, np.sin, low=-1, high=1),
        _Step(np.arcsinh, np.sinh),
        _Step(np.arctanh, np.tanh, low=-1, high=1),
        _Step(np.tanh, np.arctanh),
        _Step(special.logit, special.expit, low=0, high=1),
        _Step(special.expit, special.logit),
        _Step(special.ndtri, special.ndtr, low=0, high=1),
        _Step(special.ndtr, special.ndtri),
    ]
    return {step.function.__name__: step for step in steps}
