"""Intervals for each unit's potential outcomes, and for their difference.

References
----------
Lei and Candès (2021), "Conformal inference of counterfactuals and individual treatment effects",
Journal of the Royal Statistical Society B 83.
Ai and Ren (2024), "Not all distributional shifts are equal: fine-grained robust conformal
inference", International Conference on Machine Learning.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import members
from conformal_stats.core.rules.robust import Ball, bisect
from conformal_stats.display.summary import percent
from conformal_stats.effects.arms import (
    ARMS,
    CONTROL,
    EVERYONE,
    NEITHER,
    POPULATIONS,
    TREATED,
    Arms,
)
from conformal_stats.errors import warn
from conformal_stats.reading.reader import Cases


@dataclass(frozen=True, eq=False)
class Intervals:
    """An estimate and its limits for each unit. `unbounded` marks those that had too few rows."""

    fit: Floats
    lower: Floats
    upper: Floats
    unbounded: Mask

    @classmethod
    def exactly(cls, values: Floats) -> "Intervals":
        """Intervals of no width, for values that are known."""
        unbounded = np.zeros(len(values), dtype=bool)
        return cls(values.copy(), values.copy(), values.copy(), unbounded)

    def __sub__(self, other: "Intervals") -> "Intervals":
        return Intervals(
            fit=self.fit - other.fit,
            lower=self.lower - other.upper,
            upper=self.upper - other.lower,
            unbounded=self.unbounded | other.unbounded,
        )

    def fill(self, rows: Ints, part: "Intervals") -> None:
        self.fit[rows] = part.fit
        self.lower[rows] = part.lower
        self.upper[rows] = part.upper
        self.unbounded[rows] = part.unbounded

    @property
    def excludes_zero(self) -> Mask:
        return (self.lower > 0) | (self.upper < 0)

    @property
    def columns(self) -> dict[str, Floats]:
        return {"fit": self.fit, "lower": self.lower, "upper": self.upper}

    def warn_if_unbounded(self, alpha: Fraction) -> None:
        if self.unbounded.any():
            warn(
                f"{self.unbounded.sum():,} of {len(self.fit):,} intervals at level "
                f"{percent(float(1 - alpha))} are unbounded: an arm has too few calibration rows "
                "like those units. Lower the level or `rho`, or get data like those rows."
            )


class Outcome:
    """One potential outcome of some units, who were drawn from `population`."""

    def __init__(self, arms: Arms, cases: Cases, arm: int, population: str, ball: Ball) -> None:
        self.means = arms.means(cases, arm)
        self.distributions = arms.distributions(cases, arm, population, ball)

    def intervals(self, alpha: Fraction | Floats, kind: str | None) -> Intervals:
        """Intervals that miss at most `alpha`. An array is a working α for each unit."""
        found = Intervals.exactly(self.means)
        for rows, distribution in self.distributions:
            if isinstance(alpha, Fraction):
                bounds = distribution.interval(alpha, kind)
            else:
                bounds = distribution.interval_at(alpha[rows], kind)
            part = Intervals(self.means[rows], bounds.lower, bounds.upper, bounds.unbounded)
            found.fill(rows, part)
        return found


class Contrast:
    """The effects Y(1) − Y(0) of units whose outcome `y` was seen under one arm, or NEITHER."""

    def __init__(self, arms: Arms, cases: Cases, seen: int, y: Floats, ball: Ball) -> None:
        self.y = y
        self.ball = ball
        population = EVERYONE if seen == NEITHER else POPULATIONS[seen]
        self.missing = {
            arm: Outcome(arms, cases, arm, population, ball) for arm in ARMS if arm != seen
        }

    def intervals(self, alpha: Fraction | Floats, kind: str) -> Intervals:
        """The missing outcomes share α equally."""
        share = alpha / len(self.missing)

        def under(arm: int) -> Intervals:
            if arm in self.missing:
                return self.missing[arm].intervals(share, kind)
            return Intervals.exactly(self.y)

        return under(TREATED) - under(CONTROL)

    def largest_radii(self, alpha: Fraction) -> Floats:
        """The largest radius at which each unit's interval still excludes 0."""

        def excludes_zero(working_alpha: Floats) -> Mask:
            return self.intervals(working_alpha, "symmetric").excludes_zero

        unconfounded = np.full(len(self.y), float(alpha))
        least, _ = bisect(excludes_zero, unconfounded, np.zeros(len(self.y)), steps=30)
        parts = len(self.missing)
        radii = self.ball.distance(unconfounded / parts, least / parts * (1 + 1e-9))
        return np.where(excludes_zero(unconfounded), np.maximum(radii, 0), 0.0)


@dataclass(frozen=True, eq=False)
class Individuals:
    """Some units, each with the arm under which its outcome `y` was `seen`, if any."""

    arms: Arms
    cases: Cases
    seen: Ints
    y: Floats
    ball: Ball

    def _contrasts(self) -> Iterator[tuple[Ints, Contrast]]:
        positions = np.flatnonzero(self.cases.complete)
        for arm, rows in members(self.seen):
            cases = self.cases.take(positions[rows])
            yield rows, Contrast(self.arms, cases, arm, self.y[rows], self.ball)

    def effects(self, alpha: Fraction, kind: str) -> Intervals:
        found = Intervals.exactly(np.zeros(len(self.y)))
        for rows, contrast in self._contrasts():
            found.fill(rows, contrast.intervals(alpha, kind))
        return found

    def largest_radii(self, alpha: Fraction) -> Floats:
        radii = np.empty(len(self.y))
        for rows, contrast in self._contrasts():
            radii[rows] = contrast.largest_radii(alpha)
        return radii
