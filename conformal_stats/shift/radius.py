"""Choosing a radius: what each costs, and which one labelled rows or a measured variable need."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask, Picks
from conformal_stats.blocks import progress
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.distribution import Distribution, Rule
from conformal_stats.core.methods.base import Calibration, Method
from conformal_stats.core.ranks import rows_needed
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.robust import Ball, bisect
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.display.summary import percent
from conformal_stats.errors import ConformalError, held_warnings, warn
from conformal_stats.fitting.gaps import formula_without
from conformal_stats.fitting.procedure import settle
from conformal_stats.formula.scope import ACCEPTED_KEY
from conformal_stats.prediction.intervals import check_interval
from conformal_stats.reading.reader import Reader, learn_reader
from conformal_stats.shift.odds import Features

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


def _least_radius(
    is_enough: Callable[[Fraction | float], bool], ball: Ball, alpha: Fraction
) -> float:
    """The least radius whose working α `is_enough`."""
    if is_enough(alpha):
        return 0.0
    working, _ = bisect(lambda trial: np.asarray(is_enough(float(trial))), 0.0, float(alpha), 36)
    return float(ball.distance(float(alpha), working * (1 - 1e-8)))


def required_radius(
    distribution: Distribution, y: Floats, ball: Ball, alpha: Fraction, kind: str | None
) -> float:
    """The least radius, in the ball's divergence, whose sets cover enough of the responses."""
    needed = math.ceil((1 - alpha) * (len(y) + 1))
    if needed > len(y):
        raise ConformalError(
            f"Level {percent(float(1 - alpha))} needs {rows_needed(alpha):,} labelled rows, and "
            f"`labelled` has {len(y):,}. Add rows, or lower the level."
        )

    def covers(working: Fraction | float) -> bool:
        return distribution.interval_at(working, kind).covers(y).sum() >= needed

    rho = _least_radius(covers, ball, alpha)
    unbounded = distribution.interval_at(
        replace(ball, rho=rho).working_alpha(alpha), kind
    ).unbounded
    if unbounded.any():
        warn(
            f"At rho={rho:.4g}, {percent(unbounded.mean(), 3)} of these sets are unbounded, so "
            "they cover by saying nothing. More calibration rows, or a refit, would help."
        )
    return rho


# --------------------------------------------------------------------------------------------------
# A scale for the radius, on which each measured variable stands for a hidden one.
#
# Left out of the fit and of the ratio, a variable leaves held-out scores and weights w₀. The same
# scores under the full weights w₁ stand for the target. The benchmark is the least radius at which
# intervals from w₀ cover the level under w₁.


class Weighted(NamedTuple):
    """A calibration on some `rows` of the complete ones, and the `ratios` w₁ of its scores."""

    rows: Picks
    calibration: Calibration
    ratios: Floats


class Hiding(NamedTuple):
    """What it takes to fit again without a variable, on the `complete` rows of a frame."""

    reader: Reader
    frame: pd.DataFrame
    complete: Mask
    method: Method
    # What the ratios follow from.
    features: Features

    @property
    def variables(self) -> list[Hashable]:
        terms = [term for design in self.reader.designs for term in design.terms]
        in_terms = [name for term in terms for name in term.predictors]
        return list(dict.fromkeys([*in_terms, *self.features.columns]))

    def without(self, name: Hashable) -> tuple[Method, Rows]:
        """The same method on the same rows, without the terms that read a variable."""
        reader = self.reader
        sides = {argument: formula_without(side, {name}) for argument, side in reader.sides.items()}
        call = replace(
            reader.call,
            formula=formula_without(reader.design, {name}),
            method=self.method.name,
            seed=self.method.request.seed,
            **sides,  # type: ignore[arg-type]
        )
        scope = reader.constants | {ACCEPTED_KEY: True}
        learned = learn_reader(call, self.frame, scope, self.complete)
        _, procedure = settle(learned.reader, self.complete, optional=call.given)
        return procedure.method, learned.cases.rows


class _Benchmark(NamedTuple):
    rho: float
    coverage: float


def benchmarks(
    hiding: Hiding,
    samples: Sequence[Weighted],
    ratios_without: Callable[[Hashable], Sequence[Floats]],
    ball: Ball,
    alpha: Fraction,
    interval: str | None,
) -> pd.DataFrame:
    """Each variable's radius, and the coverage without one, in the sample that needs most.

    `ratios_without` gives each sample's w₀.
    """
    lines = {}
    variables = hiding.variables
    with held_warnings():
        for name in progress(variables, len(variables), "Hiding variables"):
            method, rows = hiding.without(name)
            found = []
            for (picks, full, ratios), blind_ratios in zip(
                samples, ratios_without(name), strict=True
            ):
                blind = method.calibrate(rows.take(picks), full.y, full.partition)
                found.append(_benchmark(blind, blind_ratios, ratios, ball, alpha, interval))
            lines[name] = min(found, key=lambda each: (-each.rho, each.coverage))
    table = pd.DataFrame(list(lines.values()), list(lines), list(_Benchmark._fields), dtype=float)
    return table.rename_axis("variable").sort_values(["rho", "coverage"], ascending=[False, True])


def _benchmark(
    calibration: Calibration,
    blind_ratios: Floats,
    ratios: Floats,
    ball: Ball,
    alpha: Fraction,
    interval: str | None,
) -> _Benchmark:
    def held_out_atoms(scored: Calibration) -> Atoms:
        # Each row is in the pool, so its own mass is counted there.
        return FixedAtoms(scored.held, scored.pool.weighted(blind_ratios), own=0.0)

    distribution = calibration.distribution(None, Rule(), held_out_atoms)
    kind = check_interval(distribution, interval) or distribution.usual_kind
    y = calibration.y[calibration.scored]

    def coverage(working: Fraction | float) -> float:
        return float(np.average(distribution.interval_at(working, kind).covers(y), weights=ratios))

    rho = _least_radius(lambda working: coverage(working) >= 1 - alpha, ball, alpha)
    return _Benchmark(rho, coverage(alpha))
