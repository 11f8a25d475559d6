"""Weighted robust conformal prediction, the WRCP of Ai and Ren (2024).

The target's predictors have the density ratio w(x) to the source's. Given x, its response lies
within ρ of the source's, in an f-divergence. Calibration rows have the scores Sᵢ. With the numbers
of the paper's poster, the set at x is

    (1)  C(x) = {y : s(x, y) ≤ Quantile(g⁻¹(1 − α), Σ pᵢ δ(Sᵢ) + pₙ₊₁ δ(∞))},
    (2)  pᵢ = w(Xᵢ)/(Σ w(Xⱼ) + w(x)),  pₙ₊₁ = w(x)/(Σ w(Xⱼ) + w(x)),

where g(β) is the least chance, in the target, of an event that has chance β in the source:

    g(β) = inf{z : β f(z/β) + (1 − β) f((1 − z)/(1 − β)) ≤ ρ},  g⁻¹(τ) = sup{β : g(β) ≤ τ}.

The level g⁻¹(1 − α) is computed here, by `Ball.working_alpha`. The rest is the rank rule of any
fit, on atoms that have masses:

- `Weights`, in core/atoms/pool.py, holds the numerators of (2). It gives the pool the masses
  w(Xᵢ), whose sum is `total`, and the new row the mass `own` = w(x).
- `PooledAtoms.bound`, in core/atoms/base.py, is the quantile of (1). For `tail` = 1 − g⁻¹(1 − α),
  atoms of mass tail · (total + own) − own may lie beyond it. If that is negative, it is ∞.
- `Pool.score_past`, in core/atoms/pool.py, finds the score at that cumulative mass.

A symmetric interval is (1) with s = |score|. An equal-tailed one gives each end half of the tail.
With ρ = 0 this is weighted conformal prediction, and with w = 1 robust conformal prediction.

References
----------
Cauchois, Gupta, Ali and Duchi (2024), "Robust validation: confident predictions even when
distributions shift", Journal of the American Statistical Association 119.
Ai and Ren (2024), "Not all distributional shifts are equal: fine-grained robust conformal
inference", International Conference on Machine Learning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.blocks import blocks
from conformal_stats.core.distribution import Rule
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
    inside = np.asarray(good, dtype=float)
    outside = np.asarray(bad, dtype=float)
    for _ in range(steps):
        middle = (inside + outside) / 2
        held = holds(middle)
        inside = np.where(held, middle, inside)
        outside = np.where(held, outside, middle)
    return inside, outside


@dataclass(frozen=True)
class Ball:
    """The laws of the response within `rho` of the source's, in the divergence given by `f`.

    `divergence` is the name or the function that the user gave for it.
    """

    f: Callable[[Floats], Floats]
    rho: float
    divergence: Any

    @classmethod
    def of(cls, divergence: Any, rho: Any) -> "Ball":
        if isinstance(rho, bool) or not isinstance(rho, Real) or not float(rho) >= 0:
            raise ConformalError(
                f"rho={rho!r} is not valid. Give a number from 0 up, such as 0.01."
            )
        if callable(divergence):
            f = _checked(divergence)
        else:
            f = DIVERGENCES[check_choice("divergence", divergence, DIVERGENCES)]
        return cls(f, float(rho), divergence)

    def describe(self) -> str:
        measure = self.divergence if isinstance(self.divergence, str) else "the given f"
        return f"rho {self.rho:g} in {measure}"

    def distance(self, target: Floats | float, source: Floats | float) -> Floats:
        """The divergence β f(z/β) + (1 − β) f((1 − z)/(1 − β)), for `target` z and `source` β."""
        heads = np.maximum(source, _TINY)
        tails = np.maximum(1 - source, _TINY)
        with np.errstate(over="ignore"):
            first = heads * self.f(np.maximum(target / heads, _TINY))
            return first + tails * self.f(np.maximum((1 - target) / tails, _TINY))

    def working_alpha(self, alpha: Fraction) -> Fraction | float:
        """1 − g⁻¹(1 − α): the largest chance of a miss in the source that cannot grow past α.

        The distance is the same for an event and its complement, so this is the chance below α
        that lies ρ away from it.
        """
        if self.rho == 0:
            return alpha
        chance = float(alpha)
        _, beyond = bisect(lambda source: self.distance(chance, source) <= self.rho, chance, 0.0)
        return float(beyond)

    def least_chance(self, chance: float) -> float:
        """g(β): how small a chance in the source can be in the target."""
        return float(1 - self.worst_chance(np.array([min(1 - chance, 1.0)]))[0])

    def worst_chance(self, chances: Floats) -> Floats:
        """1 − g(1 − p): how large each chance in the source can be in the target."""
        if self.rho == 0:
            return chances
        worst = np.empty(len(chances))
        for block in blocks(len(chances), 8, "Inflating p-values"):
            worst[block] = self._largest_within(chances[block])
        return worst

    def _largest_within(self, source: Floats) -> Floats:
        _, beyond = bisect(lambda target: self.distance(target, source) <= self.rho, source, 1.0)
        return beyond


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


class RobustRule(Rule):
    """The set (1): the rank rule at a level so inflated that it holds for every law in a ball."""

    def __init__(self, ball: Ball) -> None:
        self.ball = ball

    def working_alpha(self, alpha: Fraction) -> Fraction | float:
        return self.ball.working_alpha(alpha)

    def describe_level(self, alpha: Fraction) -> str:
        inflated = 100 * (1 - float(self.working_alpha(alpha)))
        return f" (inflated by rho to {inflated:.4g}%)" if self.ball.rho else ""

    def adjusted(self, pvalues: Floats) -> Floats:
        return self.ball.worst_chance(pvalues)
