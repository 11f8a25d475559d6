"""What each radius costs, and which radius some labelled rows call for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.distribution import Distribution
from conformal_stats.core.ranks import rows_needed
from conformal_stats.core.rules.robust import Ball, bisect
from conformal_stats.display.summary import percent
from conformal_stats.display.tables import PlottedTable
from conformal_stats.errors import ConformalError, warn

RADII = (0.0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1)


def costs(
    distribution: Distribution, balls: Sequence[Ball], alpha: Fraction, kind: str
) -> PlottedTable:
    """The inflated level, the median width and the share of unbounded sets, by radius."""
    lines = {}
    for ball in balls:
        working = ball.working_alpha(alpha)
        bounds = distribution.interval_at(working, kind)
        lines[ball.rho] = {
            "inflated_level": float(1 - working),
            "width": np.median(bounds.widths),
            "unbounded": bounds.unbounded.mean(),
        }
    table = pd.DataFrame.from_dict(lines, "index").rename_axis("rho")
    return PlottedTable.of("sensitivity", table, float(1 - alpha))


def least_radius(
    distribution: Distribution, y: Floats, ball: Ball, alpha: Fraction, kind: str | None
) -> float:
    """The least radius, in the ball's divergence, whose sets cover enough of the responses."""
    needed = math.ceil((1 - alpha) * (len(y) + 1))
    if needed > len(y):
        raise ConformalError(
            f"Level {percent(float(1 - alpha))} needs {rows_needed(alpha):,} labelled rows, and "
            f"`labelled` has {len(y):,}. Add rows, or lower the level."
        )

    def covers(working: Fraction | float) -> Mask:
        return np.asarray(distribution.interval_at(working, kind).covers(y).sum() >= needed)

    rho = 0.0
    if not covers(alpha):
        working, _ = bisect(lambda trial: covers(float(trial)), 0.0, float(alpha), steps=36)
        rho = float(ball.distance(float(alpha), working * (1 - 1e-8)))
    unbounded = distribution.interval_at(
        replace(ball, rho=rho).working_alpha(alpha), kind
    ).unbounded
    if unbounded.any():
        warn(
            f"At rho={rho:.4g}, {percent(unbounded.mean(), 3)} of these sets are unbounded, so "
            "they cover by saying nothing. More calibration rows, or a refit, would help."
        )
    return rho
