"""The two arms of a study: their propensity, their fits, and the populations they stand for."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import members
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.pool import Weights
from conformal_stats.core.distribution import Distribution
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.rules.robust import Ball, RobustRule
from conformal_stats.data.columns import read_binary, read_column
from conformal_stats.data.frames import as_numbers, function_values, name_rows
from conformal_stats.errors import ConformalError, warn
from conformal_stats.fitting.cautions import Estimability
from conformal_stats.fitting.procedure import Procedure, settle
from conformal_stats.reading.call import Call
from conformal_stats.reading.reader import Cases, learn_reader
from conformal_stats.shift.balance import clear_gaps, encode, moments
from conformal_stats.shift.odds import (
    Features,
    KnownOdds,
    KnownRows,
    LearnedOdds,
    Odds,
    is_function,
    truncated,
)

# --------------------------------------------------------------------------------------------------
# The arms of a study, the populations that they stand for, and the weights between the two.

CONTROL = 0
TREATED = 1
ARMS = (CONTROL, TREATED)
# The arm of a unit whose outcome has not been seen.
NEITHER = -1

EVERYONE = "all"
# An arm's own population is at its code.
POPULATIONS = ("control", "treated", EVERYONE)


def belongs(treated: Ints, population: str) -> Mask:
    """Mark the units of a population, given the arm of each."""
    if population == EVERYONE:
        return np.ones(len(treated), dtype=bool)
    return treated == POPULATIONS.index(population)


def density_ratios(odds: Floats, arm: int, population: str) -> Floats:
    """The density of a population over that of one arm, up to a constant."""
    if population == POPULATIONS[arm]:
        return np.ones(len(odds))
    against = odds_against(odds, arm)
    return 1 + against if population == EVERYONE else against


def ratio_slopes(odds: Floats, arm: int, population: str) -> Floats:
    """The derivative of `density_ratios` in the log odds of treatment."""
    if population == POPULATIONS[arm]:
        return np.zeros(len(odds))
    against = odds_against(odds, arm)
    return -against if arm == TREATED else against


def odds_against(odds: Floats, arm: int) -> Floats:
    """The odds of being in the other arm, from those of treatment."""
    return 1 / np.maximum(odds, 1e-200) if arm == TREATED else odds


# --------------------------------------------------------------------------------------------------
# The propensity: each unit's chance of treatment, known or learned, held as odds.

HALVES = (0, 1)


def column_of(choice: Any) -> Hashable | None:
    """The column that `propensity` names, if it names one."""
    return choice if isinstance(choice, str) and "~" not in choice else None


def formula_of(choice: Any) -> str | None:
    """The formula that `propensity` gives, if it gives one."""
    return choice if isinstance(choice, str) and "~" in choice else None


class Propensity:
    """The odds of treatment. `choice` is the user's argument.

    Learned odds come in one version for each half of the study, from the other half's rows.
    """

    def __init__(self, choice: Any, features: Features) -> None:
        self.choice = choice
        self.features = features
        self.column = column_of(choice)
        self.is_known = self.column is not None or is_function(choice)
        self._odds: Odds
        if self.is_known:
            self._odds = KnownOdds(self._known_odds)
        else:
            self._odds = LearnedOdds(features, choice)

    @property
    def is_logistic(self) -> bool:
        """Whether it is the built-in logistic regression."""
        return self.choice is None or formula_of(self.choice) is not None

    def describe(self) -> str:
        if self.is_known:
            return "known"
        if self.choice is None:
            return "estimated by logistic regression"
        if self.is_logistic:
            return f"estimated by logistic regression on {self.choice}"
        return f"estimated by {self.choice}"

    def learn(self, treated: Mask, halves: Ints, seed: int, drawn: dict[str, Any]) -> None:
        """Learn the odds for each half, unless they are known."""
        if isinstance(self._odds, LearnedOdds):
            subsets = {half: halves != half for half in HALVES}
            classifiers = drawn.setdefault("classifiers", {})
            self._odds.learn(self.features.values, treated, subsets, seed, classifiers)

    def own_odds(
        self, data: pd.DataFrame, cases: Cases, halves: Ints, drawn: dict[str, Any]
    ) -> Floats:
        """The odds of the study's own rows."""
        if not self.is_known:
            return self._odds.by_key(halves, self.features.values)
        if "odds" not in drawn:
            drawn["odds"] = self._known_odds(data)[cases.complete]
        missing = np.isnan(drawn["odds"])
        if missing.any():
            raise ConformalError(
                f"`propensity` is missing in {name_rows(cases.labels, missing)}. "
                "Fill it in, or leave those rows out."
            )
        return drawn["odds"]

    def read(self, frame: pd.DataFrame, cases: Cases) -> tuple[Cases, Floats]:
        """The new cases that have odds, and the inputs from which those follow."""
        return self._odds.read(frame, cases)

    def odds(self, halves: Ints, inputs: Floats) -> Floats:
        return self._odds.by_key(halves, inputs)

    def _known_odds(self, frame: pd.DataFrame) -> Floats:
        if self.column is None:
            chances = function_values(self.choice(frame.copy()), frame, "propensity")
        else:
            chances = as_numbers(read_column(frame, self.column), "propensity")
        wrong = (chances <= 0) | (chances >= 1)
        if wrong.any():
            raise ConformalError(
                f"`propensity` must lie strictly between 0 and 1, but does not in "
                f"{name_rows(frame.index, wrong)}. Such rows have no counterpart: leave them out."
            )
        return chances / (1 - chances)


# --------------------------------------------------------------------------------------------------
# The two arms of a study, each fitted and calibrated on its own, and weighted for the other.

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


# --------------------------------------------------------------------------------------------------
# Whether the propensity's weights make the two arms look alike.


class ArmBalance(NamedTuple):
    """A line for each number and level, and the variables that stay clearly `unbalanced`."""

    table: pd.DataFrame
    unbalanced: list[Any]


def check_balance(arms: Arms) -> ArmBalance:
    """Compare the arms' means, in units of the pooled standard deviation."""
    features = arms.propensity.features
    names = list(dict.fromkeys([*arms.design.predictors, *features.columns]))
    variables = encode(arms.reader, names, (arms.data, np.flatnonzero(arms.cases.complete)))
    plain = {}
    weighted = {}
    for arm in (CONTROL, TREATED):
        in_arm = arms.treated == arm
        values = variables.values[in_arm]
        plain[arm] = moments(values)
        weighted[arm] = moments(values, density_ratios(arms.odds[in_arm], arm, EVERYONE))
    pooled_sd = np.sqrt((plain[CONTROL].sd ** 2 + plain[TREATED].sd ** 2) / 2)
    # Rounding must not show as a difference in a column that is constant.
    unit = pooled_sd + 1e-9 * np.abs(plain[CONTROL].mean) + 1e-300
    columns = {
        "control_mean": plain[CONTROL].mean,
        "treated_mean": plain[TREATED].mean,
        "difference": (plain[TREATED].mean - plain[CONTROL].mean) / unit,
        "weighted_difference": (weighted[TREATED].mean - weighted[CONTROL].mean) / unit,
    }
    mean_gaps, sd_gaps = clear_gaps(weighted[TREATED], weighted[CONTROL])
    is_off = mean_gaps | (sd_gaps & variables.numeric)
    is_off &= pooled_sd > unit / 2
    unbalanced = [names[owner] for owner in np.unique(variables.owners[is_off])]
    return ArmBalance(pd.DataFrame(columns, variables.labels), unbalanced)
