"""Levels as exact fractions, and the ranks that follow from them."""

import math
from fractions import Fraction
from numbers import Real
from typing import Any

from conformal_stats.errors import ConformalError

# How many tails share α, and which ends are finite.
INTERVALS = {
    "equal-tailed": (2, (-1, 1)),
    "symmetric": (1, (-1, 1)),
    "lower-bound": (1, (-1,)),
    "upper-bound": (1, (1,)),
}


def as_fraction(value: Any) -> Fraction:
    """The number that the user meant: 9/10 for 0.9, and 2/3 for the float nearest to it."""
    typed = Fraction(str(value))
    simple = typed.limit_denominator(10**6)
    return simple if abs(simple - typed) < Fraction(1, 10**15) else typed


def miscoverage(level: Any) -> Fraction:
    """Check a level, and return α = 1 − level exactly."""
    if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) < 1:
        percent = isinstance(level, Real) and 1 < float(level) < 100
        example = f"{float(level) / 100:g}" if percent else "0.95"
        raise ConformalError(
            f"level={level!r} is not valid. Give a number between 0 and 1, such as {example}."
        )
    return 1 - as_fraction(level)


def tail_rank(tail: Fraction, atoms: int) -> int:
    """The rank k of a bound that leaves `tail` outside. At 0 the bound is infinite."""
    return math.floor(tail * (atoms + 1))


def rows_needed(tail: Fraction | float) -> float:
    """The fewest calibration rows for which `tail_rank` is not 0."""
    return math.ceil(1 / tail) - 1 if tail > 0 else math.inf
