"""The two arms of a study, each fitted and calibrated on its own, and weighted for the other."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.atoms.pool import Weights
from conformal_stats.core.forecast import Forecast
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rules.robust import Ball, RobustRule
from conformal_stats.core.scores.base import Plan
from conformal_stats.data.columns import read_binary, read_column
from conformal_stats.data.frames import name_rows
from conformal_stats.data.values import as_numbers, function_values
from conformal_stats.errors import ConformalError, warn
from conformal_stats.model.call import Call
from conformal_stats.model.cases import Cases
from conformal_stats.model.choosing import settle
from conformal_stats.model.features import Features, KnownRows
from conformal_stats.model.odds import KnownOdds, LearnedOdds, Odds, is_function
from conformal_stats.model.reader import learn_reader

POPULATIONS = ("control", "treated", "all")
_FEWEST_IN_ARM = 4


class Arms:
    """The rows fall into two halves. Half h calibrates models that the other half fitted.

    A study's own row is answered by its own half, and any other row by half 0. `drawn` holds
    what came of chance or of the user's objects, and entries that it starts with are kept.
    """

    def __init__(
        self,
        call: Call,
        data: pd.DataFrame,
        scope: Mapping[str, Any],
        treatment: Hashable,
        propensity: Any,
        drawn: dict[str, Any],
    ) -> None:
        self.data, self.treatment, self.propensity, self.drawn = data, treatment, propensity, drawn
        self.column = propensity if isinstance(propensity, str) and "~" not in propensity else None
        self.known = self.column is not None or is_function(propensity)
        treated, self.labels = read_binary(data, treatment, "treatment")
        reserved = (treatment,) if self.column is None else (treatment, self.column)
        self.reader, cases, self.y = learn_reader(call, data, scope, ~np.isnan(treated), reserved)
        call, self.procedure = settle(self.reader, cases.complete)
        self.reader = replace(self.reader, call=call)
        self.treated = treated[cases.complete].astype(np.intp)
        formula = propensity if isinstance(propensity, str) and not self.known else None
        self.features = Features(
            formula,
            "propensity",
            main=self.reader.design,
            frame=data,
            cases=cases,
            scope=scope,
            reserved=reserved,
        )
        self.propensity_odds: Odds = (
            KnownOdds(self._known_odds) if self.known else LearnedOdds(self.features, propensity)
        )
        if treatment in (*self.reader.columns, *self.features.columns):
            raise ConformalError(
                f"The treatment {treatment!r} is in a formula. Leave it out: each arm is fitted "
                "on its own."
            )
        if np.bincount(self.treated, minlength=2).min() < _FEWEST_IN_ARM:
            raise ConformalError(
                f"Each arm of {treatment!r} needs at least {_FEWEST_IN_ARM} complete rows."
            )
        self.own_rows = KnownRows(cases)
        self.halves = drawn.setdefault("halves", self._draw_halves(call.seed))
        self.odds = self._learn_odds(cases, call.seed)
        own_odds = np.where(self.halves, self.odds[1], self.odds[0])
        self.cases = cases.with_extras(half=self.halves, odds=own_odds)
        self.splits = {(half, arm): self._split(half, arm) for half in (0, 1) for arm in (0, 1)}

    def _draw_halves(self, seed: int) -> Ints:
        rng, halves = np.random.default_rng(seed), np.empty(len(self.y), dtype=np.intp)
        for _, rows in members(self.treated):
            halves[rows] = rng.permutation(len(rows)) % 2
        return halves

    def _learn_odds(self, cases: Cases, seed: int) -> list[Floats]:
        """The odds of treatment at every row, as each half sees them."""
        if not isinstance(self.propensity_odds, LearnedOdds):
            if "odds" not in self.drawn:
                self.drawn["odds"] = self._known_odds(self.data)[cases.complete]
            if (missing := np.isnan(self.drawn["odds"])).any():
                raise ConformalError(
                    f"`propensity` is missing in {name_rows(cases.labels, missing)}. "
                    "Fill it in, or leave those rows out."
                )
            return [self.drawn["odds"]] * 2
        x = self.features.values
        subsets = {half: self.halves != half for half in (0, 1)}
        trained = self.drawn.setdefault("classifiers", {})
        self.propensity_odds.learn(x, self.treated == 1, subsets, seed, trained)
        return [self.propensity_odds.at(half, x) for half in (0, 1)]

    def _known_odds(self, frame: pd.DataFrame) -> Floats:
        if self.column is None:
            chances = function_values(self.propensity(frame.copy()), frame, "propensity")
        else:
            chances = as_numbers(read_column(frame, self.column), "propensity")
        if (wrong := (chances <= 0) | (chances >= 1)).any():
            raise ConformalError(
                f"`propensity` must lie strictly between 0 and 1, but does not in "
                f"{name_rows(frame.index, wrong)}. Such rows have no counterpart: leave them out."
            )
        return chances / (1 - chances)

    def _split(self, half: int, arm: int) -> Calibration:
        rows = np.flatnonzero(self.treated == arm)
        learners = self.drawn.setdefault("learners", {})
        plan = self.procedure.plan
        learner = replace(plan.learner, trained=learners.get((half, arm), {}))
        method = self.procedure.with_plan(Plan(learner, plan.score)).method
        split = method.calibrate(
            self.cases.rows.take(rows), self.y[rows], self.halves[rows] == half
        )
        learners[half, arm] = split.trained
        if half == 0:
            for caution in learner.cautions(split.fit, str(self.reader.design.response_name)):
                warn(caution)
        return split

    def read(self, frame: pd.DataFrame) -> Cases:
        """Read new rows, each with its `half` and its `odds` of treatment."""
        cases, inputs = self.propensity_odds.read(frame, self.reader.read(frame))
        half_of = np.zeros(len(self.own_rows) + 1, dtype=np.intp)
        half_of[self.own_rows.codes] = self.halves
        halves = half_of[self.own_rows.find(cases)]
        return cases.with_extras(half=halves, odds=self.propensity_odds.by_key(halves, inputs))

    def weights(self, half: int, arm: int, population: str) -> Weights:
        odds = self.odds[half][self.treated == arm][self.splits[half, arm].scored]
        return Weights(_ratios(odds, arm, population))

    def forecast(self, cases: Cases, arm: int, population: str, ball: Ball) -> Forecast:
        """The distribution of the outcome under `arm`, for units drawn from `population`."""

        def make(half: int, rows: Ints) -> Atoms:
            ratios = _ratios(cases.extras["odds"][rows], arm, population)
            weights = self.weights(half, arm, population)
            return self.splits[half, arm].weighted_atoms(cases.rows.take(rows), weights, ratios)

        ball = replace(ball, rho=0.0) if population == POPULATIONS[arm] else ball
        atoms = GroupedAtoms(cases.extras["half"], make)
        return self.splits[0, arm].forecast(cases.rows, RobustRule(ball), lambda _: atoms)


def _ratios(odds: Floats, arm: int, population: str) -> Floats:
    """The density of a population over that of one arm, up to a constant."""
    if population == POPULATIONS[arm]:
        return np.ones(len(odds))
    against = 1 / np.maximum(odds, 1e-200) if arm else odds
    return 1 + against if population == "all" else against


class Contrast:
    """Individual effects for one kind of unit: those seen under `arm`, or under neither (−1)."""

    def __init__(self, arms: Arms, cases: Cases, arm: int, y: Floats, ball: Ball) -> None:
        self.cases, self.y = cases, y
        population = POPULATIONS[arm]
        self.forecasts = {
            other: arms.forecast(cases, other, population, ball) for other in (0, 1) if other != arm
        }

    def share(self, alpha: Fraction) -> Fraction:
        """Each missing outcome's part of α."""
        return alpha / len(self.forecasts)

    def combine(self, bounds: dict[int, Any]) -> tuple[Floats, Floats, Floats]:
        """The estimate and bounds of Y(1) − Y(0), from the bounds of the missing outcomes."""
        control, treated = (
            (self.forecasts[arm].atoms.centre, bounds[arm].lower, bounds[arm].upper)
            if arm in bounds
            else (self.y,) * 3
            for arm in (0, 1)
        )
        return treated[0] - control[0], treated[1] - control[2], treated[2] - control[1]
