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
from conformal_stats.core.atoms.weighted import WeightedAtoms, WeightedPool
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.learners.odds import OddsLearner
from conformal_stats.core.methods.split import Split
from conformal_stats.core.rules.robust import Ball, RobustForecast
from conformal_stats.core.scores.model import Plan
from conformal_stats.data.columns import read_binary, read_column
from conformal_stats.data.frames import name_rows
from conformal_stats.data.values import as_numbers, function_values
from conformal_stats.errors import ConformalError
from conformal_stats.model.call import Call
from conformal_stats.model.features import Features, KnownRows, classifier_of, is_function
from conformal_stats.model.fitted import warn_of_convergence
from conformal_stats.model.reader import Cases, Reader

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
        self.reader, cases, self.y = Reader.learn(call, data, scope, ~np.isnan(treated), reserved)
        self.treated = treated[cases.complete].astype(np.intp)
        choice = None if self.known else propensity
        self.features = Features(choice, "propensity", self.reader, (data, cases), scope, reserved)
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
        self.cases = cases.with_extras(half=self.halves, ratio=own_odds)
        self.splits = {(half, arm): self._split(half, arm) for half in (0, 1) for arm in (0, 1)}

    def _draw_halves(self, seed: int) -> Ints:
        rng, halves = np.random.default_rng(seed), np.empty(len(self.y), dtype=np.intp)
        for _, rows in members(self.treated):
            halves[rows] = rng.permutation(len(rows)) % 2
        return halves

    def _learn_odds(self, cases: Cases, seed: int) -> list[Floats]:
        """The odds of treatment at every row, as each half sees them."""
        if self.known:
            if "odds" not in self.drawn:
                self.drawn["odds"] = self._known_odds(self.data)[cases.complete]
            if (missing := np.isnan(self.drawn["odds"])).any():
                raise ConformalError(
                    f"`propensity` is missing in {name_rows(cases.labels, missing)}. "
                    "Fill it in, or leave those rows out."
                )
            return [self.drawn["odds"]] * 2
        classifier, x = classifier_of(self.propensity), self.features.values
        trained = self.drawn.setdefault("classifiers", {})
        learner = OddsLearner(x, self.treated == 1, classifier, seed, trained)
        self.models = [learner.fit(half, self.halves != half) for half in (0, 1)]
        return [model(x) for model in self.models]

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

    def _split(self, half: int, arm: int) -> Split:
        call, rows = self.reader.call, np.flatnonzero(self.treated == arm)
        learners = self.drawn.setdefault("learners", {})
        plan = Plan(call.family, call.chosen_score, call.learner, call.seed)
        plan = replace(plan, trained=learners.get((half, arm), {}))
        split = Split(plan, self.cases.rows.take(rows), self.y[rows], self.halves[rows] == half)
        learners[half, arm] = split.trained
        if isinstance(split.model.learner, LinearFit) and half == 0:
            warn_of_convergence(split.model.learner, str(self.reader.design.response_name))
        return split

    def read(self, frame: pd.DataFrame) -> Cases:
        """Read new rows, each with its `half` and, as `ratio`, its odds of treatment."""
        cases, x = self.features.read(frame, self.reader.read(frame))
        if self.known:
            odds = self._known_odds(frame)
            cases = cases.narrowed(~np.isnan(odds))
        half_of = np.zeros(len(self.own_rows) + 1, dtype=np.intp)
        half_of[self.own_rows.codes] = self.halves
        halves = half_of[self.own_rows.find(cases)]
        if self.known:
            return cases.with_extras(half=halves, ratio=odds[cases.complete])
        return cases.with_extras(half=halves, ratio=np.choose(halves, [m(x) for m in self.models]))

    def pool(self, half: int, arm: int, population: str) -> WeightedPool:
        split = self.splits[half, arm]
        odds = self.odds[half][self.treated == arm][split.scored]
        return WeightedPool(split.pool, _ratios(odds, arm, population))

    def forecast(self, cases: Cases, arm: int, population: str, ball: Ball) -> RobustForecast:
        """The distribution of the outcome under `arm`, for units drawn from `population`."""

        def make(half: int, rows: Ints) -> Atoms:
            centre, unit = self.splits[half, arm].model.locate(cases.rows.take(rows))
            own = _ratios(cases.extras["ratio"][rows], arm, population)
            return WeightedAtoms(centre, unit, self.pool(half, arm, population), own)

        ball = replace(ball, rho=0.0) if population == POPULATIONS[arm] else ball
        atoms, support = GroupedAtoms(cases.extras["half"], make), self.splits[0, arm].support
        return RobustForecast(atoms, support, self.reader.call.family.is_binomial, ball)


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
