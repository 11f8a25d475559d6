"""The two arms of a study, each fitted and calibrated on its own, and weighted for the other."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.pool import Weights
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.procedure import Procedure
from conformal_stats.core.rules.robust import Ball, RobustRule
from conformal_stats.data.columns import read_binary
from conformal_stats.data.frames import name_rows
from conformal_stats.effects.populations import (
    ARMS,
    NEITHER,
    POPULATIONS,
    TREATED,
    density_ratios,
)
from conformal_stats.effects.propensity import HALVES, Propensity, column_of, formula_of
from conformal_stats.errors import ConformalError, warn
from conformal_stats.fitting.choosing import settle
from conformal_stats.fitting.estimable import Estimability
from conformal_stats.reading.call import Call
from conformal_stats.reading.cases import Cases
from conformal_stats.reading.reader import learn_reader
from conformal_stats.shift.features import Features, KnownRows
from conformal_stats.shift.odds import truncated

_FEWEST_IN_ARM = 4


class Arms:
    """A study, split at random into two halves. Each half calibrates models that the other fitted.

    A study's own row is answered by its own half, and any other row by half 0. `drawn` holds
    what came of chance or of the user's objects, and entries that it starts with are kept.
    """

    def __init__(
        self,
        call: Call,
        data: pd.DataFrame,
        scope: Mapping[str, Any],
        *,
        treatment: Hashable,
        propensity: Any,
        drawn: dict[str, Any],
    ) -> None:
        self.data = data
        self.treatment = treatment
        self.drawn = drawn
        treated, self.labels = read_binary(data, treatment, "treatment")
        reserved = tuple(name for name in (treatment, column_of(propensity)) if name is not None)
        reader, cases, self.y = learn_reader(call, data, scope, ~np.isnan(treated), reserved)
        self.call, procedure = settle(reader, cases.complete)
        self.reader = replace(reader, call=self.call)
        self.design = reader.design
        self.family = reader.family
        self.response = str(self.design.response_name)
        self.treated = treated[cases.complete].astype(np.intp)
        features = Features(
            formula_of(propensity),
            "propensity",
            main=self.design,
            frame=data,
            cases=cases,
            scope=scope,
            reserved=reserved,
        )
        self._check(features)

        self.halves = drawn.setdefault("halves", self._draw_halves())
        self.propensity = Propensity(propensity, features)
        self.propensity.learn(self.treated == TREATED, self.halves, self.call.seed, drawn)
        self.odds = self.propensity.own_odds(data, cases, self.halves, drawn)
        self.cases = cases.with_extras(half=self.halves, odds=self.odds)
        self._own_rows = KnownRows(cases)
        self._splits = {
            (half, arm): self._calibrate(procedure, half, arm) for half in HALVES for arm in ARMS
        }
        names = self.design.names
        self._estimability = [Estimability(self._splits[0, arm], names) for arm in ARMS]
        self._warn_if_unmatched(cases)

    def _check(self, features: Features) -> None:
        if self.treatment in (*self.reader.columns, *features.columns):
            raise ConformalError(
                f"The treatment {self.treatment!r} is in a formula. Leave it out: each arm is "
                "fitted on its own."
            )
        for term in self.design.terms:
            if term.is_random_effect:
                raise ConformalError(
                    f"treatment_effects does not combine with the random term {term.name}, "
                    "since it takes the units as independent. Enter the groups as a factor."
                )
        if np.bincount(self.treated, minlength=2).min() < _FEWEST_IN_ARM:
            raise ConformalError(
                f"Each arm of {self.treatment!r} needs at least {_FEWEST_IN_ARM} complete rows."
            )

    def _draw_halves(self) -> Ints:
        rng = np.random.default_rng(self.call.seed)
        halves = np.empty(len(self.y), dtype=np.intp)
        for _, rows in members(self.treated):
            halves[rows] = rng.permutation(len(rows)) % 2
        return halves

    def _calibrate(self, procedure: Procedure, half: int, arm: int) -> Calibration:
        """Split conformal prediction within one arm, with one half as the calibration rows."""
        rows = np.flatnonzero(self.treated == arm)
        stored = self.drawn.setdefault("learners", {})
        method = procedure.with_trained(stored.get((half, arm), {})).method
        is_scored = self.halves[rows] == half
        split = method.calibrate(self.cases.rows.take(rows), self.y[rows], is_scored)
        stored[half, arm] = split.trained
        if half == 0:
            for caution in method.learner.cautions(split.fit, self.response):
                warn(caution)
        return split

    def _warn_if_unmatched(self, cases: Cases) -> None:
        for arm in ARMS:
            estimable = self._estimability[arm].checked(cases, unseen="nan")
            unmatched = cases.complete & ~estimable.complete
            if unmatched.any():
                warn(
                    f"The {POPULATIONS[arm]} arm has no units like those in "
                    f"{name_rows(cases.index, unmatched)}, as when a level occurs in one arm only, "
                    "so their effects are arbitrary. Leave them out, or merge levels."
                )

    def read(self, frame: pd.DataFrame) -> Cases:
        """Read new rows, each with its `half` and its `odds` of treatment."""
        cases, inputs = self.propensity.read(frame, self.reader.read(frame))
        self._warn_if_unmatched(cases)
        # The last entry is for rows that are not the study's own.
        half_by_code = np.zeros(len(self._own_rows) + 1, dtype=np.intp)
        half_by_code[self._own_rows.codes] = self.halves
        halves = half_by_code[self._own_rows.find(cases)]
        return cases.with_extras(half=halves, odds=self.propensity.odds(halves, inputs))

    def read_outcomes(self, frame: pd.DataFrame, cases: Cases) -> tuple[Ints, Floats]:
        """The arm under which each new unit's outcome was seen, or NEITHER, and that outcome."""
        if not {self.treatment, *self.design.response_columns} <= set(frame.columns):
            return np.full(len(cases.rows), NEITHER), np.full(len(cases.rows), np.nan)
        y = self.design.response(frame)[cases.complete]
        treated, _ = read_binary(frame, self.treatment, "treatment", self.labels)
        treated = treated[cases.complete]
        is_unseen = np.isnan(y) | np.isnan(treated)
        return np.where(is_unseen, NEITHER, treated).astype(np.intp), y

    def fit(self, half: int, arm: int) -> Fit:
        """The model of an arm's outcome that answers for one half."""
        return self._splits[half, arm].fit

    def means(self, cases: Cases, arm: int) -> Floats:
        """Each unit's expected outcome under `arm`."""
        means = np.empty(len(cases.rows))
        for half, rows in members(cases.extras["half"]):
            part = cases.rows.take(rows)
            means[rows] = self.family.expected(self.fit(half, arm).mean(part), part)
        return means

    def weights(self, half: int, arm: int, population: str) -> Weights:
        """What makes an arm's calibration rows stand for a population."""
        is_scored = (self.treated == arm) & (self.halves == half)
        ratios = density_ratios(self.odds[is_scored], arm, population)
        return Weights(ratios if self.propensity.is_known else truncated(ratios))

    def distributions(
        self, cases: Cases, arm: int, population: str, ball: Ball
    ) -> list[tuple[Ints, Distribution]]:
        """The distributions of the outcome under `arm`, for the units of each half."""
        if population == POPULATIONS[arm]:
            # No confounder comes between an arm and itself.
            ball = replace(ball, rho=0.0)

        def of_half(half: int, picks: Ints) -> Distribution:
            rows = cases.rows.take(picks)
            weights = self.weights(half, arm, population)
            ratios = density_ratios(cases.extras["odds"][picks], arm, population)

            def atoms_of(split: Calibration) -> Atoms:
                return split.weighted_atoms(rows, weights, ratios)

            return self._splits[half, arm].distribution(rows, RobustRule(ball), atoms_of)

        return [(picks, of_half(half, picks)) for half, picks in members(cases.extras["half"])]
