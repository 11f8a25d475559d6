"""Levels as exact fractions, the kinds of interval, and the ranks that follow from them."""

import math
from enum import IntEnum
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from conformal_stats.arrays import Floats
from conformal_stats.errors import check_probability

# A tail probability. It is exact unless a shift has inflated the level, maybe row by row.
Tail = Fraction | float | Floats


class Side(IntEnum):
    """An end of an interval, or neither."""

    LOWER = -1
    MIDDLE = 0
    UPPER = 1


class Sign(IntEnum):
    """The sign that scores are given. A symmetric interval makes them all negative or positive."""

    NEGATIVE = -1
    KEPT = 0
    POSITIVE = 1


BOTH_SIDES = (Side.LOWER, Side.UPPER)


class IntervalKind(NamedTuple):
    """`tails` is how many tails share α, and `sides` are the finite ends."""

    tails: int
    sides: tuple[Side, ...]
    is_symmetric: bool = False

    def sign(self, side: Side) -> Sign:
        return Sign(side) if self.is_symmetric else Sign.KEPT


INTERVALS = {
    "equal-tailed": IntervalKind(tails=2, sides=BOTH_SIDES),
    "symmetric": IntervalKind(tails=1, sides=BOTH_SIDES, is_symmetric=True),
    "lower-bound": IntervalKind(tails=1, sides=(Side.LOWER,)),
    "upper-bound": IntervalKind(tails=1, sides=(Side.UPPER,)),
}


@lru_cache(maxsize=64, typed=True)
def as_fraction(value: Any) -> Fraction:
    """The number that the user meant: 9/10 for 0.9, and 2/3 for the float nearest to it."""
    typed = Fraction(str(value))
    simple = typed.limit_denominator(10**6)
    return simple if abs(simple - typed) < Fraction(1, 10**15) else typed


def miscoverage(level: Any) -> Fraction:
    """Check a level, and return α = 1 − level exactly."""
    check_probability("level", level)
    return 1 - as_fraction(level)


def rows_needed(tail: Fraction | float) -> float:
    """The fewest calibration rows that give a finite bound with `tail` outside it."""
    return math.ceil(1 / tail) - 1 if tail > 0 else math.inf
