"""How far an f-divergence of ρ can move the probability of an event."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.blocks import blocks
from conformal_stats.core.forecast import Forecast
from conformal_stats.errors import ConformalError, check_choice

DIVERGENCES: dict[str, Callable[[Floats], Floats]] = {
    "kl": lambda t: t * np.log(t),
    "tv": lambda t: np.abs(t - 1) / 2,
    "chi2": lambda t: (t - 1) ** 2,
}
_TINY = 1e-150


def bisect(
    holds: Callable[[Floats], Mask], good: Floats | float, bad: Floats | float, steps: int = 56
) -> tuple[Floats, Floats]:
    """Narrow, elementwise, a point where a monotone condition holds and one where it fails."""
    inside, outside = np.asarray(good, dtype=float), np.asarray(bad, dtype=float)
    for _ in range(steps):
        middle = (inside + outside) / 2
        held = holds(middle)
        inside, outside = np.where(held, middle, inside), np.where(held, outside, middle)
    return inside, outside


@dataclass(frozen=True)
class Ball:
    """The laws of the response within `rho` of the source's, in the divergence given by `f`."""

    f: Callable[[Floats], Floats]
    rho: float

    @classmethod
    def of(cls, divergence: Any, rho: Any) -> "Ball":
        if isinstance(rho, bool) or not isinstance(rho, Real) or not float(rho) >= 0:
            raise ConformalError(
                f"rho={rho!r} is not valid. Give a number from 0 up, such as 0.01."
            )
        if callable(divergence):
            return cls(_checked(divergence), float(rho))
        return cls(DIVERGENCES[check_choice("divergence", divergence, DIVERGENCES)], float(rho))

    def distance(self, target: Floats | float, source: Floats | float) -> Floats:
        """The divergence between two coins, given their chances."""
        heads, tails = np.maximum(source, _TINY), np.maximum(1 - source, _TINY)
        with np.errstate(over="ignore"):
            first = heads * self.f(np.maximum(target / heads, _TINY))
            return first + tails * self.f(np.maximum((1 - target) / tails, _TINY))

    def working_alpha(self, alpha: Fraction) -> Fraction | float:
        """1 − g⁻¹(1 − α): the largest chance in the source that cannot grow past α."""
        if self.rho == 0:
            return alpha
        chance = float(alpha)
        return float(bisect(lambda p: self.distance(chance, p) <= self.rho, chance, 0.0)[1])

    def worst_chance(self, chances: Floats) -> Floats:
        """1 − g(1 − p): how large each chance in the source can be in the target."""
        if self.rho == 0:
            return chances
        worst = np.empty(len(chances))
        for block in blocks(len(chances), 8, "Inflating p-values"):
            p = chances[block]
            worst[block] = bisect(lambda q, p=p: self.distance(q, p) <= self.rho, p, 1.0)[1]  # type: ignore[misc]
        return worst


def _checked(function: Callable[[Any], Any]) -> Callable[[Floats], Floats]:
    grid = np.linspace(0.05, 5, 100)
    try:
        function(grid)
    except (TypeError, ValueError):
        function = np.vectorize(function, otypes=[float])
    values = np.asarray(function(np.append(grid, 1.0)), dtype=float)
    convex = values.shape == (101,) and (np.diff(values[:-1], 2) >= -1e-9).all()
    if not (convex and abs(values[-1]) <= 1e-12):
        raise ConformalError(
            "A function given as `divergence` must be convex with f(1) = 0, "
            "such as lambda t: (t - 1) ** 2."
        )
    return function


@dataclass(eq=False)
class RobustForecast(Forecast):
    """A forecast that holds for every law in a ball."""

    ball: Ball = Ball(DIVERGENCES["kl"], 0.0)

    def working_alpha(self, alpha: Fraction) -> Fraction | float:
        return self.ball.working_alpha(alpha)

    def adjusted(self, pvalues: Floats) -> Floats:
        return self.ball.worst_chance(pvalues)
