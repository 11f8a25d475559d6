"""The two arms of a study, and what each says of the outcomes that were not seen.

An arm is an ordinary fit, under a shift whose ratio follows from the propensity.

References
----------
Lei and Candès (2021), "Conformal inference of counterfactuals and individual treatment effects",
Journal of the Royal Statistical Society B 83.
Ai and Ren (2024), "Not all distributional shifts are equal: fine-grained robust conformal
inference", International Conference on Machine Learning.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, row_products
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.pool import Weights
from conformal_stats.core.distribution import Distribution
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.estimators import predict_mean, train
from conformal_stats.core.learners.glm import LinearFit, fit_linear
from conformal_stats.core.linalg.basis import NEAR_ONE
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.ranks import Side
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.robust import Ball, RobustRule, bisect
from conformal_stats.data.columns import read_binary, read_column, read_labels
from conformal_stats.data.frames import as_numbers, function_values, name_rows
from conformal_stats.display.summary import percent
from conformal_stats.errors import ConformalError, did_you_mean, listing, warn
from conformal_stats.fitting.cautions import Estimability
from conformal_stats.fitting.procedure import Procedure, settle
from conformal_stats.matrices import weighted_gram
from conformal_stats.reading.call import Call
from conformal_stats.reading.reader import Cases, learn_reader
from conformal_stats.shift.odds import (
    Features,
    KnownRows,
    is_function,
    known_ratios_from,
    odds_from,
    truncated,
)

# --------------------------------------------------------------------------------------------------
# Which arm is which, and the populations that each can stand for.

CONTROL = 0
TREATED = 1
ARMS = (CONTROL, TREATED)
# The arm of a unit whose outcome has not been seen.
NEITHER = -1

EVERYONE = "all"
# An arm's own population is at its code.
POPULATIONS = ("control", "treated", EVERYONE)

_NO_AND_YES = [("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true")]
_WORD_FOR_A_CONTROL = re.compile(
    r"(controls?|ctrl|ctl|cont|placebo|sham|vehicle|untreated|unexposed|none|comparison|waitlist"
    r"|wait list|no treatment|not treated|usual care|standard care)( group| arm)?"
)


def arm_labels(data: pd.DataFrame, treatment: Hashable, treated: Any) -> tuple[Any, Any]:
    """The controls' label, and that of the treated. `treated` is None if the user named none."""
    labels = read_labels(data, treatment).categories.tolist()
    if len(labels) != 2:
        raise ConformalError(
            f"The treatment {treatment!r} must be binary, but has {listing(labels) or 'no values'}."
            " Keep the rows of two arms, or make a column that is True for the treated."
        )
    if treated is None:
        treated = _evidently_treated(labels, treatment)
    if np.ndim(treated) > 0 or pd.isna(treated) or treated not in labels:
        raise ConformalError(
            f"treated={treated!r} is not a value of {treatment!r}. Use {listing(labels, 'or')}."
            + did_you_mean(treated, labels)
        )
    place = labels.index(treated)
    return labels[1 - place], labels[place]


def _evidently_treated(labels: list[Any], treatment: Hashable) -> Any:
    if set(labels) == {0, 1}:
        return 1
    words = [re.sub(r"[\s_-]+", " ", str(label)).strip().casefold() for label in labels]
    is_control = [bool(_WORD_FOR_A_CONTROL.fullmatch(word)) for word in words]
    for no, yes in _NO_AND_YES:
        if {no, yes} == set(words):
            return labels[words.index(yes)]
    if sum(is_control) == 1:
        return labels[is_control.index(False)]
    raise ConformalError(
        f"It is not evident which arm of {treatment!r} was treated, and that sets the sign of "
        f"every effect. Give treated={labels[0]!r} or treated={labels[1]!r}."
    )


def arm_named(outcome: Any, labels: tuple[Any, Any]) -> int:
    """The arm that a code, a role or a label stands for. They must not disagree."""
    names = [{str(arm), POPULATIONS[arm], _spelled(labels[arm])} for arm in ARMS]
    meant = [arm for arm in ARMS if _spelled(outcome) in names[arm]]
    if len(meant) == 1:
        return meant[0]
    if not meant:
        raise ConformalError(
            f"outcome={outcome!r} is not valid. Use 'treated' or 'control', 1 or 0 for those, or "
            f"an arm's label: {listing(labels, 'or')}."
        )
    labelled = [_spelled(label) for label in labels].index(_spelled(outcome))
    control, treated = ARMS if _spelled(outcome) in POPULATIONS else POPULATIONS[:2]
    raise ConformalError(
        f"outcome={outcome!r} is ambiguous: it stands for the {POPULATIONS[1 - labelled]} arm, but "
        f"is also the label of the {POPULATIONS[labelled]} arm. Use outcome={treated!r} for the "
        f"arm labelled {labels[TREATED]!r}, or outcome={control!r} for {labels[CONTROL]!r}."
    )


def _spelled(value: Any) -> str:
    """1, 1.0, True and "1" are all spelled alike."""
    return (
        repr(float(value)).removesuffix(".0") if isinstance(value, Real | np.bool_) else str(value)
    )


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


def odds_against(odds: Floats, arm: int) -> Floats:
    """The odds of being in the other arm, from those of treatment."""
    return 1 / np.maximum(odds, 1e-200) if arm == TREATED else odds


# --------------------------------------------------------------------------------------------------
# The propensity: each unit's chance of treatment, held as odds.

# An estimator is cross-fitted several times over, so that no one division of the rows matters.
FOLDS = 5
DIVISIONS = 4
# A classifier's chances are drawn this far toward the share of the treated, so that none is 0 or 1.
_SHRINKAGE = 0.05
# A combination of coefficients with less than this share of the most information is not estimated.
_NO_INFORMATION = 1e-8


def column_of(choice: Any) -> Hashable | None:
    """The column that `propensity` names, if it names one."""
    return choice if isinstance(choice, str) and "~" not in choice else None


def formula_of(choice: Any) -> str | None:
    """The formula that `propensity` gives, if it gives one."""
    return choice if isinstance(choice, str) and "~" in choice else None


class StudyUnits(NamedTuple):
    """Some rows, and the odds of treatment of those that are complete."""

    cases: Cases
    odds: Floats

    def take(self, picks: Ints) -> "StudyUnits":
        """Pick among the complete rows."""
        return StudyUnits(
            self.cases.take(np.flatnonzero(self.cases.complete)[picks]), self.odds[picks]
        )


class Linearised:
    """A GLM near its fit. `z` is its design, and each row has an `information` on its own η."""

    def __init__(self, z: Floats, information: Floats) -> None:
        self.z = z
        self.information = information
        matrix = weighted_gram(z, information)
        self.inverse = np.linalg.pinv(matrix, _NO_INFORMATION, hermitian=True)
        # How far each row's η moves with its own score.
        self.own_moves = row_products(z @ self.inverse, z)
        self.leverages = information * self.own_moves

    def moves(self, gradient: Floats) -> Floats:
        """How far each row's score moves an estimate that has this gradient in all the η."""
        return self.z @ (self.inverse @ (gradient @ self.z))


class KnownPropensity:
    """One that a column or a function gives.

    As in the other kinds, the study's rows have `odds`, and `held_out_odds` that did not see them.
    """

    def __init__(
        self, choice: Any, data: pd.DataFrame, cases: Cases, drawn: dict[str, Any]
    ) -> None:
        self.choice = choice
        if "odds" not in drawn:
            drawn["odds"] = self.odds_in(data)[cases.complete]
        self.odds = self.held_out_odds = drawn["odds"]
        if np.isnan(self.odds).any():
            raise ConformalError(
                f"`propensity` is missing in {name_rows(cases.labels, np.isnan(self.odds))}. "
                "Fill it in, or leave those rows out."
            )

    def odds_in(self, frame: pd.DataFrame) -> Floats:
        if is_function(self.choice):
            chances = function_values(self.choice(frame.copy()), frame, "propensity")
        else:
            chances = as_numbers(read_column(frame, self.choice), "propensity")
        wrong = (chances <= 0) | (chances >= 1)
        if wrong.any():
            raise ConformalError(
                f"`propensity` must lie strictly between 0 and 1, but does not in "
                f"{name_rows(frame.index, wrong)}. Such rows have no counterpart: leave them out."
            )
        return chances / (1 - chances)


class LogisticPropensity:
    """The textbook's logistic regression. Its fit without a row is one Newton step away."""

    def __init__(self, x: Floats, treated: Ints) -> None:
        rows = _with_intercept(x)
        self.fit = _logistic_fit(rows, treated)
        eta = self.fit.eta(rows)
        self.odds = odds_from(eta)
        chances = self.odds / (1 + self.odds)
        self.scores = treated - chances
        self.linearised = Linearised(self.fit.basis.whiten(rows.x), chances / (1 + self.odds))
        others = np.maximum(1 - self.linearised.leverages, NEAR_ONE)
        self.held_out_odds = odds_from(eta - self.linearised.own_moves * self.scores / others)

    def odds_at(self, x: Floats) -> Floats:
        return odds_from(self.fit.eta(_with_intercept(x)))


def _logistic_fit(rows: Rows, treated: Ints) -> LinearFit:
    start = np.full(len(treated), np.log(treated.mean() / (1 - treated.mean())))
    return fit_linear(rows, treated.astype(float), FAMILIES["binomial"], near=start)


def _with_intercept(x: Floats) -> Rows:
    return Rows(np.column_stack([np.ones(len(x)), x]))


class ClassifiedPropensity:
    """A classifier's chances, cross-fitted, and then calibrated by a logistic regression.

    A forest gives some treated units a chance near 0, and such a unit would outweigh its arm.
    """

    def __init__(
        self, x: Floats, treated: Ints, classifier: Any, seed: int, drawn: dict[str, Any]
    ) -> None:
        self.share = treated.mean()
        if "chances" not in drawn:
            drawn["chances"] = _cross_fitted_chances(classifier, x, treated, seed)
            drawn["classifier"] = train(classifier, x, treated, None, seed)
        self.classifier = drawn["classifier"]
        rows = self._log_odds(drawn["chances"])
        self.fit = _logistic_fit(rows, treated)
        self.odds = self.held_out_odds = odds_from(self.fit.eta(rows))

    def _log_odds(self, chances: Floats) -> Rows:
        shrunk = (1 - _SHRINKAGE) * chances + _SHRINKAGE * self.share
        return _with_intercept(np.log(shrunk / (1 - shrunk)))

    def odds_at(self, x: Floats) -> Floats:
        chances = predict_mean(self.classifier, x, binary=True) if len(x) else np.empty(0)
        return odds_from(self.fit.eta(self._log_odds(chances)))


def _cross_fitted_chances(classifier: Any, x: Floats, treated: Ints, seed: int) -> Floats:
    rng = np.random.default_rng(seed)
    chances = np.empty((DIVISIONS, len(x)))
    for line in progress(chances, DIVISIONS, "Learning the propensity"):
        folds = np.empty(len(x), dtype=np.intp)
        for _, rows in members(treated):
            folds[rows] = rng.permutation(len(rows)) % FOLDS
        for fold, inside in members(folds):
            others = folds != fold
            trained = train(classifier, x[others], treated[others], None, int(rng.integers(2**31)))
            line[inside] = predict_mean(trained, x[inside], binary=True)
    return chances.mean(axis=0)


# --------------------------------------------------------------------------------------------------
# The two arms of a study, each fitted and calibrated on its own.

_FEWEST_IN_ARM = 4


class Arms:
    """A study, with a calibration for each arm. `units` are its own rows.

    `drawn` holds what came of chance or of the user's objects. Entries that it starts with are
    used as they are, which is how a stored study is loaded.
    """

    def __init__(
        self,
        call: Call,
        data: pd.DataFrame,
        scope: Mapping[str, Any],
        *,
        treatment: Hashable,
        treated: Any,
        propensity: Any,
        drawn: dict[str, Any],
    ) -> None:
        self.data = data
        self.treatment = treatment
        self.choice_of_propensity = propensity
        self.drawn = drawn
        self.labels = arm_labels(data, treatment, treated)
        codes, _ = read_binary(data, treatment, "treatment", self.labels)
        reserved = tuple(name for name in (treatment, column_of(propensity)) if name is not None)
        self.reader, cases, self.y = learn_reader(call, data, scope, ~np.isnan(codes), reserved)
        self.design = self.reader.design
        self.family = self.reader.family
        self.response = str(self.design.response_name)
        self.treated = codes[cases.complete].astype(np.intp)
        self.rows_of = [np.flatnonzero(self.treated == arm) for arm in ARMS]
        self.features = Features(
            formula_of(propensity),
            "propensity",
            main=self.design,
            frame=data,
            cases=cases,
            scope=scope,
            reserved=reserved,
        )
        self._check()
        self.propensity: KnownPropensity | LogisticPropensity | ClassifiedPropensity
        if is_function(propensity) or column_of(propensity) is not None:
            self.propensity = KnownPropensity(propensity, data, cases, drawn)
        else:
            self.propensity = self._learn_propensity(self.features.values, drawn)
        self.units = StudyUnits(cases, self.propensity.held_out_odds)

        # Only a learner follows the seed. A count's draws, and any folds, are always the same.
        steady = call if call.learner is not None else replace(call, seed=0)
        _, procedure = settle(replace(self.reader, call=steady), cases.complete)
        self.method = procedure.method
        self.calibrations = [self._calibrate(procedure, arm) for arm in ARMS]
        self._estimability = [Estimability(each, self.design.names) for each in self.calibrations]
        self._warn_if_unmatched(cases)

    def _check(self) -> None:
        if self.treatment in (*self.reader.columns, *self.features.columns):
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
        if min(map(len, self.rows_of)) < _FEWEST_IN_ARM:
            raise ConformalError(
                f"Each arm of {self.treatment!r} needs at least {_FEWEST_IN_ARM} complete rows."
            )

    def _learn_propensity(
        self, x: Floats, drawn: dict[str, Any]
    ) -> LogisticPropensity | ClassifiedPropensity:
        choice = self.choice_of_propensity
        if choice is None or isinstance(choice, str):
            return LogisticPropensity(x, self.treated)
        return ClassifiedPropensity(x, self.treated, choice, self.reader.call.seed, drawn)

    def _calibrate(self, procedure: Procedure, arm: int) -> Calibration:
        rows = self.units.cases.rows.take(self.rows_of[arm])
        stored = self.drawn.setdefault("learners", {})
        partition = self.drawn.setdefault("folds", {}).setdefault(arm, self.method.partition(rows))
        method = procedure.with_trained(stored.get(arm, {})).method
        calibration = method.calibrate(rows, self.y[self.rows_of[arm]], partition)
        stored[arm] = calibration.trained
        for caution in calibration.cautions(self.response):
            warn(f"In the {POPULATIONS[arm]} arm: {caution}")
        if isinstance(calibration.fit, LinearFit) and calibration.fit.basis.rank >= len(rows):
            warn(
                f"The formula fits the {len(rows):,} rows of the {POPULATIONS[arm]} arm exactly, "
                "so their noise is unknown. Use fewer terms."
            )
        return calibration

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

    def describe_contrast(self, sign: str = "-") -> str:
        """Which arm is taken from which, as in "arm: drug - placebo"."""
        return f"{self.treatment}: {self.labels[TREATED]} {sign} {self.labels[CONTROL]}"

    @cached_property
    def _own_rows(self) -> KnownRows:
        return KnownRows(self.units.cases.labels, self.features.values)

    def read(self, frame: pd.DataFrame) -> StudyUnits:
        """Read new rows. The study's own are known again, so that a slice agrees with the whole."""
        cases = self.reader.read(frame)
        if isinstance(self.propensity, KnownPropensity):
            odds = self.propensity.odds_in(frame)
            cases = cases.narrowed(~np.isnan(odds))
            odds = odds[cases.complete]
        else:
            cases, x = self.features.read(frame, cases)
            odds_by_code = np.empty(len(self._own_rows))
            odds_by_code[self._own_rows.codes] = self.units.odds
            codes = self._own_rows.find(cases.labels, x)
            odds = np.where(codes >= 0, odds_by_code[codes], self.propensity.odds_at(x))
        self._warn_if_unmatched(cases)
        return StudyUnits(cases, odds)

    def read_outcomes(self, frame: pd.DataFrame, cases: Cases) -> tuple[Ints, Floats]:
        """The arm under which each new unit's outcome was seen, or NEITHER, and that outcome."""
        if not {self.treatment, *self.design.response_columns} <= set(frame.columns):
            return np.full(len(cases.rows), NEITHER), np.full(len(cases.rows), np.nan)
        y = self.design.response(frame)[cases.complete]
        treated, _ = read_binary(frame, self.treatment, "treatment", self.labels)
        treated = treated[cases.complete]
        is_unseen = np.isnan(y) | np.isnan(treated)
        return np.where(is_unseen, NEITHER, treated).astype(np.intp), y

    def means(self, rows: Rows, arm: int) -> Floats:
        """Each unit's expected outcome under `arm`."""
        return self.family.expected(self.calibrations[arm].fit.mean(rows), rows)

    def weights(self, arm: int, population: str) -> Weights:
        """What makes an arm's calibration rows stand for a population."""
        ratios = density_ratios(self.units.odds[self.rows_of[arm]], arm, population)
        is_known = isinstance(self.propensity, KnownPropensity)
        return Weights(ratios if is_known else truncated(ratios))

    def ratios_without(self, name: Hashable) -> list[Floats]:
        """Each arm's weights for the other, had the propensity not seen a variable."""
        x = self.features.values
        is_kept = ~self.features.made_from(name)
        if isinstance(self.propensity, KnownPropensity):
            return [
                known_ratios_from(x[rows], is_kept, odds_against(self.units.odds[rows], arm))
                for arm, rows in enumerate(self.rows_of)
            ]
        odds = self._learn_propensity(x[:, is_kept], drawn={}).held_out_odds
        return [truncated(odds_against(odds[rows], arm)) for arm, rows in enumerate(self.rows_of)]

    def distribution(
        self, units: StudyUnits, arm: int, population: str, ball: Ball
    ) -> Distribution:
        """That of the outcome under `arm`, for units that were drawn from `population`."""
        rows = units.cases.rows
        if population == POPULATIONS[arm]:
            # Neither a shift nor a confounder comes between an arm and itself.
            return self.calibrations[arm].distribution(rows, RobustRule(replace(ball, rho=0.0)))
        weights = self.weights(arm, population)
        ratios = density_ratios(units.odds, arm, population)

        def atoms_of(calibration: Calibration) -> Atoms:
            return calibration.weighted_atoms(rows, weights, ratios)

        return self.calibrations[arm].distribution(rows, RobustRule(ball), atoms_of)


# --------------------------------------------------------------------------------------------------
# Intervals for each unit's potential outcomes, and for their difference.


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

    def __init__(
        self, arms: Arms, units: StudyUnits, arm: int, population: str, ball: Ball
    ) -> None:
        self.means = arms.means(units.cases.rows, arm)
        self.distribution = arms.distribution(units, arm, population, ball)

    def intervals(self, alpha: Fraction, kind: str | None) -> Intervals:
        """Intervals that miss at most `alpha`."""
        bounds = self.distribution.interval(alpha, kind)
        return Intervals(self.means, bounds.lower, bounds.upper, bounds.unbounded)

    def end(self, working_alpha: Floats, side: Side) -> Floats:
        """One end of each unit's symmetric interval."""
        bounds = self.distribution.interval_at(working_alpha, "symmetric", only=side)
        return bounds.lower if side is Side.LOWER else bounds.upper


class Contrast:
    """The effects Y(1) − Y(0) of units whose outcome `y` was seen under one arm, or NEITHER."""

    def __init__(self, arms: Arms, units: StudyUnits, seen: int, y: Floats, ball: Ball) -> None:
        self.y = y
        self.ball = ball
        population = EVERYONE if seen == NEITHER else POPULATIONS[seen]
        self.missing = {
            arm: Outcome(arms, units, arm, population, ball) for arm in ARMS if arm != seen
        }

    def intervals(self, alpha: Fraction, kind: str) -> Intervals:
        """The missing outcomes share α equally."""
        share = alpha / len(self.missing)

        def under(arm: int) -> Intervals:
            if arm in self.missing:
                return self.missing[arm].intervals(share, kind)
            return Intervals.exactly(self.y)

        return under(TREATED) - under(CONTROL)

    def largest_radii(self, alpha: Fraction, side: Side) -> Floats:
        """For units whose end on `side` keeps 0 out, the largest radius at which it still does."""
        parts = len(self.missing)

        def end(arm: int, alpha: Floats, side: Side) -> Floats:
            return self.missing[arm].end(alpha / parts, side) if arm in self.missing else self.y

        def excludes_zero(working_alpha: Floats) -> Mask:
            ends = end(TREATED, working_alpha, side) - end(CONTROL, working_alpha, Side(-side))
            return side * ends < 0

        unconfounded = np.full(len(self.y), float(alpha))
        least, _ = bisect(excludes_zero, unconfounded, np.zeros(len(self.y)), steps=24)
        radii = self.ball.distance(unconfounded / parts, least / parts * (1 + 1e-9))
        return np.maximum(radii, 0)


@dataclass(frozen=True, eq=False)
class Individuals:
    """Some units, each with the arm under which its outcome `y` was `seen`, if any."""

    arms: Arms
    units: StudyUnits
    seen: Ints
    y: Floats
    ball: Ball

    def _contrasts(self) -> Iterator[tuple[Ints, Contrast]]:
        for arm, rows in members(self.seen):
            yield rows, Contrast(self.arms, self.units.take(rows), arm, self.y[rows], self.ball)

    def effects(self, alpha: Fraction, kind: str) -> Intervals:
        found = Intervals.exactly(np.zeros(len(self.y)))
        for rows, contrast in self._contrasts():
            found.fill(rows, contrast.intervals(alpha, kind))
        return found

    def largest_radii(self, alpha: Fraction) -> Floats:
        """0 for a unit whose interval holds 0 even without confounding."""
        unconfounded = replace(self, ball=replace(self.ball, rho=0.0))
        effects = unconfounded.effects(alpha, "symmetric")
        radii = np.zeros(len(self.y))
        for side, ends in ((Side.LOWER, effects.lower), (Side.UPPER, effects.upper)):
            picks = np.flatnonzero(side * ends < 0)
            picked = replace(
                self, units=self.units.take(picks), seen=self.seen[picks], y=self.y[picks]
            )
            for rows, contrast in picked._contrasts():
                radii[picks[rows]] = contrast.largest_radii(alpha, side)
        return radii
