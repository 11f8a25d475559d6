"""Counterfactual outcomes and individual treatment effects, with hidden confounding allowed for."""

from collections.abc import Hashable
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import thinned
from conformal_stats.core.families.family import resolve_family
from conformal_stats.core.ranks import INTERVALS, miscoverage
from conformal_stats.core.rules.robust import Ball
from conformal_stats.data.frames import as_frame
from conformal_stats.display.shifts import draw_effects
from conformal_stats.display.summary import Block, Summary, Table, percent
from conformal_stats.effects.arms import (
    ARMS,
    CONTROL,
    HALVES,
    POPULATIONS,
    TREATED,
    Arms,
    belongs,
    check_balance,
)
from conformal_stats.effects.average import average_effects
from conformal_stats.effects.individual import Individuals, Intervals, Outcome
from conformal_stats.errors import ConformalError, check_choice, listing, public
from conformal_stats.fitting.fitted import call_from_state, call_state
from conformal_stats.formula import caller_scope, has_censored_response
from conformal_stats.reading.call import Call
from conformal_stats.reading.roles import check_column_name
from conformal_stats.shift.odds import own_choice
from conformal_stats.storage import ANSWERED_ROWS, Answers, Stored
from conformal_stats.storage.packing import pack_constants, unpack_constants

# --------------------------------------------------------------------------------------------------
# The summary of a study's treatment effects.


def summarise(arms: Arms, effects: Intervals, formula: str, ball: Ball, alpha: Fraction) -> Summary:
    """Report the mean effects, the individual `effects` of the study's units, and the overlap."""
    level = percent(float(1 - alpha))
    facts = {
        "Formula": formula,
        "Family": _family(arms),
        "Treatment": str(arms.treatment),
        "Propensity": arms.propensity.describe(),
        "Rows": _rows(arms),
        "Radius": ball.describe(),
        "Guarantee": _guarantee(arms, ball.rho, level),
    }
    average = f"Mean effects, with {level} confidence limits, if no confounder is hidden"
    individual = f"Individual effects at {level} (the last three are shares of units)"
    blocks: list[Block] = [
        facts,
        Table("average", average, average_effects(arms, alpha)),
        Table("effects", individual, _individual(arms, effects)),
        Table("arms", "Arms", _overlap(arms)),
        *_balance(arms),
    ]
    return Summary("Treatment effects", blocks)


def _family(arms: Arms) -> str:
    call = arms.call
    if call.learner is None:
        return call.family.name
    return f"{call.family.name}, with {call.learner!r}"


def _rows(arms: Arms) -> str:
    text = f"{len(arms.y):,}, cross-fitted in halves with seed {arms.call.seed}"
    dropped = len(arms.data) - len(arms.y)
    if dropped:
        text += f" ({dropped:,} dropped for missing values)"
    return text


def _guarantee(arms: Arms, rho: float, level: str) -> str:
    premise = f"hidden confounding stays within {rho:g}" if rho else "no confounder is hidden"
    text = f"If {premise}, a unit's interval holds its effect with probability {level} or more."
    if not arms.propensity.is_known:
        text += " That is approximate, since the propensity is estimated."
    return f"{text} It is an average over units, not over those picked for excluding 0."


def _individual(arms: Arms, effects: Intervals) -> pd.DataFrame:
    widths = effects.upper - effects.lower
    lines = {}
    for population in POPULATIONS:
        units = belongs(arms.treated, population)
        lines[population] = {
            "mean_effect": effects.fit[units].mean(),
            "median_width": np.median(widths[units]),
            "above_0": np.mean(effects.lower[units] > 0),
            "below_0": np.mean(effects.upper[units] < 0),
            "unbounded": np.isinf(widths[units]).mean(),
        }
    return pd.DataFrame.from_dict(lines, "index")


def _overlap(arms: Arms) -> pd.DataFrame:
    lines = {}
    for arm in ARMS:
        odds = arms.odds[arms.treated == arm]
        chances = odds / (1 + odds)
        other_arm = POPULATIONS[1 - arm]
        sizes = [arms.weights(half, arm, other_arm).effective_size for half in HALVES]
        lines[f"{POPULATIONS[arm]} ({arms.labels[arm]})"] = {
            "n": len(odds),
            "effective_size": sum(sizes),
            "least_propensity": chances.min(),
            "most_propensity": chances.max(),
        }
    return pd.DataFrame.from_dict(lines, "index")


def _balance(arms: Arms) -> list[Block]:
    balance = check_balance(arms)
    if balance.table.empty:
        return []
    heading = "Balance (differences are in standard deviations, and 0 is ideal)"
    blocks: list[Block] = [Table("balance", heading, balance.table)]
    if balance.unbalanced:
        blocks.append(
            f"After weighting, the arms still differ clearly in {listing(balance.unbalanced)}, so "
            "the propensity is wrong or the arms barely overlap. Try a `propensity` formula with "
            "curves or interactions, or leave out the units that have no counterpart."
        )
    return blocks


# --------------------------------------------------------------------------------------------------
# Counterfactual outcomes and individual treatment effects, with hidden confounding allowed.


@public
def treatment_effects(
    formula: str,
    data: Any,
    treatment: Hashable,
    family: Any = "gaussian",
    *,
    propensity: Any = None,
    rho: float = 0.0,
    divergence: Any = "kl",
    learner: Any = None,
    seed: int | np.random.Generator | None = None,
) -> "TreatmentEffects":
    """Fit both arms of a study, for the mean effect of a treatment and for each unit's own.

    Parameters
    ----------
    formula : str
        The outcome against the covariates, without the treatment.
    data : DataFrame
    treatment : str
        A column of 0 and 1, of booleans, or of two labels of which the later is the treatment.
    family : str or statsmodels family, default "gaussian"
    propensity : str, callable or classifier, optional
        The chance of treatment. If known, a column or a function of a DataFrame; else a
        one-sided formula or a scikit-learn style classifier to learn it with. By default, a
        lightly penalised logistic regression on the formula's terms.
    rho : float, default 0
        The allowance for hidden confounding: how far apart the two arms' laws of a potential
        outcome may be, given x. Odds of treatment distorted by at most Γ need a KL radius of at
        most (Γ − 1)/(Γ + 1) · log Γ.
    divergence : {"kl", "tv", "chi2"} or callable, default "kl"
    learner : estimator, optional
        A scikit-learn style estimator for the outcomes.
    seed : int or Generator, optional

    Returns
    -------
    TreatmentEffects

    References
    ----------
    Lei and Candès (2021), "Conformal inference of counterfactuals and individual treatment
    effects", Journal of the Royal Statistical Society B 83.

    Ai and Ren (2024), "Not all distributional shifts are equal: fine-grained robust conformal
    inference", International Conference on Machine Learning.

    Examples
    --------
    >>> study = cs.designs.confounded(1000, seed=1)
    >>> effects = cs.treatment_effects("y ~ x", study, "t", rho=0.01, seed=1)
    >>> effects.predict(level=0.8).head(2).round(1)
       fit  lower  upper
    0  3.0    1.5    4.5
    1  3.8    2.3    5.3
    """
    check_column_name("treatment", treatment)
    ball = Ball.of(divergence, rho)
    call = Call(
        formula=formula, family=resolve_family(family), method="split", seed=seed, learner=learner
    )
    if call.family.fit_is_label:
        raise ConformalError(
            f"treatment_effects does not combine with the {call.family.name} family, since labels "
            'have no difference. Make one label the event, with family="binomial".'
        )
    if call.family.is_censored or has_censored_response(formula):
        raise ConformalError(
            "treatment_effects does not combine with censored times. Use a response such as "
            "survival to a time that every row was followed to, or a Cox fit's hazard ratio."
        )
    arms = Arms(
        call.checked(),
        as_frame(data).copy(),
        caller_scope(),
        treatment=treatment,
        propensity=own_choice(propensity, "propensity"),
        drawn={},
    )
    return TreatmentEffects(arms, ball, formula)


class TreatmentEffects(Stored, kind="treatment effects"):
    """Intervals for potential outcomes and individual effects. Made by `treatment_effects`.

    Coverage is an average over units. It does not hold among those picked for excluding 0.

    Examples
    --------
    >>> study = cs.designs.confounded(1000, seed=1)
    >>> cs.treatment_effects("y ~ x", study, "t", seed=1)
    <TreatmentEffects of t in y ~ x: 485 treated, 515 controls, rho 0>
    """

    def __init__(self, arms: Arms, ball: Ball, formula: str) -> None:
        self._arms = arms
        self._ball = ball
        self._formula = formula

    def __repr__(self) -> str:
        control, treated = np.bincount(self._arms.treated)
        facts = f"{treated:,} treated, {control:,} controls, rho {self._ball.rho:g}"
        return f"<TreatmentEffects of {self._arms.treatment} in {self._formula}: {facts}>"

    def _units(self, newdata: Any = None) -> Individuals:
        arms = self._arms
        if newdata is None:
            return Individuals(arms, arms.cases, arms.treated, arms.y, self._ball)
        frame = as_frame(newdata, "newdata")
        cases = arms.read(frame)
        seen, y = arms.read_outcomes(frame, cases)
        return Individuals(arms, cases, seen, y, self._ball)

    @public
    def average(self, level: float = 0.95) -> pd.DataFrame:
        """Estimate the mean effect among all units, the treated and the controls.

        The estimates are doubly robust: they hold in large samples if either the model of the
        outcome or the propensity is right. They assume no hidden confounding, whatever `rho`.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        DataFrame
            `estimate`, `std_error`, and the confidence limits `lower` and `upper`.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> cs.treatment_effects("y ~ x", study, "t", seed=1).average().round(2)
                 estimate  std_error  lower  upper
        all          1.90       0.09   1.72   2.09
        treated      2.53       0.13   2.29   2.78
        control      1.32       0.10   1.13   1.50
        """
        return average_effects(self._arms, miscoverage(level))

    @public
    def counterfactual(
        self,
        newdata: Any,
        outcome: int,
        population: str,
        level: float = 0.95,
        interval: str = "symmetric",
    ) -> pd.DataFrame:
        """Predict a potential outcome.

        Parameters
        ----------
        newdata : DataFrame or None
            Covariates; None for the study's own rows.
        outcome : {0, 1}
            The outcome without treatment, or with it.
        population : {"treated", "control", "all"}
            Where the rows were drawn from.
        level : float, default 0.95
        interval : str, default "symmetric"
            As in `ConformalFit.predict`.

        Returns
        -------
        DataFrame
            `fit`, `lower` and `upper`.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> effects = cs.treatment_effects("y ~ x", study, "t", seed=1)
        >>> effects.counterfactual({"x": [0]}, 1, "control", level=0.8).round(1)
           fit  lower  upper
        0  1.9    0.5    3.2
        """
        if np.ndim(outcome) > 0 or outcome not in ARMS:
            raise ConformalError(f"outcome={outcome!r} is not valid. Use 1 for treated, or 0.")
        check_choice("population", population, POPULATIONS)
        if interval is not None:
            check_choice("interval", interval, INTERVALS)
        alpha = miscoverage(level)
        arms = self._arms
        cases = arms.cases if newdata is None else arms.read(as_frame(newdata, "newdata"))
        potential = Outcome(arms, cases, int(outcome), population, self._ball)
        intervals = potential.intervals(alpha, interval)
        intervals.warn_if_unbounded(alpha)
        return cases.table(intervals.columns)

    @public
    def predict(
        self, newdata: Any = None, level: float = 0.95, interval: str = "symmetric"
    ) -> pd.DataFrame:
        """Give each unit an interval for its own effect, Y(1) − Y(0).

        Parameters
        ----------
        newdata : DataFrame, optional
            By default the study's own rows, cross-fitted. A row with its treatment and outcome
            needs only the other outcome predicted, and gets a far narrower interval.
        level : float, default 0.95
        interval : {"symmetric", "equal-tailed"}, default "symmetric"

        Returns
        -------
        DataFrame
            `fit`, `lower` and `upper`.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> effects = cs.treatment_effects("y ~ x", study, "t", seed=1)
        >>> effects.predict({"x": [0]}, level=0.8).round(1)
           fit  lower  upper
        0  1.8   -1.6    5.2
        """
        kind = check_choice("interval", interval, ("symmetric", "equal-tailed"))
        alpha = miscoverage(level)
        units = self._units(newdata)
        effects = units.effects(alpha, kind)
        effects.warn_if_unbounded(alpha)
        return units.cases.table(effects.columns)

    @public
    def sensitivity(self, newdata: Any = None, level: float = 0.95) -> pd.Series:
        """Find how much hidden confounding each unit's conclusion can bear.

        Parameters
        ----------
        newdata : DataFrame, optional
            As in `predict`.
        level : float, default 0.95

        Returns
        -------
        Series
            The largest `rho` at which the unit's interval still excludes 0. It is 0 if the
            interval holds 0 even without confounding.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> effects = cs.treatment_effects("y ~ x", study, "t", seed=1)
        >>> effects.sensitivity(level=0.8).head(3).round(3).tolist()
        [0.582, 0.992, 0.0]
        """
        alpha = miscoverage(level)
        units = self._units(newdata)
        return units.cases.series(units.largest_radii(alpha), "rho")

    @public
    def summary(self, level: float = 0.95) -> Summary:
        """Report the mean and the individual effects, and how well the arms can be compared.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        Summary
            With the tables `average`, `effects`, `arms` and `balance`.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> cs.treatment_effects("y ~ x", study, "t", seed=1).summary(0.8).arms["n"].tolist()
        [515, 485]
        """
        alpha = miscoverage(level)
        effects = self._units().effects(alpha, "symmetric")
        effects.warn_if_unbounded(alpha)
        return summarise(self._arms, effects, self._formula, self._ball, alpha)

    @public
    def plot(self, level: float = 0.95, ax: Any = None) -> Any:
        """Draw the study's individual effects in order, with their intervals.

        Parameters
        ----------
        level : float, default 0.95
        ax : Axes, optional

        Returns
        -------
        Axes

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> cs.treatment_effects("y ~ x", study, "t", seed=1).plot(level=0.8).get_ylabel()
        'effect on y'
        """
        return draw_effects(self.predict(level=level), self._arms.response, level, ax)

    def _state(self) -> dict[str, Any]:
        arms = self._arms
        features = arms.propensity.features
        return {
            "call": call_state(arms.reader, arms.data, (arms.treatment, *features.columns)),
            "shown": self._formula,
            "treatment": arms.treatment,
            "propensity": features.stored(arms.propensity.choice),
            "constants": pack_constants(features.constants),
            "rho": self._ball.rho,
            "divergence": self._ball.divergence,
            "drawn": arms.drawn,
        }

    def _answers(self) -> Answers:
        arms = self._arms
        sample = thinned(len(arms.y), ANSWERED_ROWS)
        means = [arms.means(arms.cases, arm)[sample] for arm in (CONTROL, TREATED)]
        return {"predictions": np.array(means), "propensities": 1 - 1 / (1 + arms.odds[sample])}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "TreatmentEffects":
        call, data, scope = call_from_state(state["call"])
        scope |= unpack_constants(state["constants"])
        arms = Arms(
            call,
            data,
            scope,
            treatment=state["treatment"],
            propensity=state["propensity"],
            drawn=state["drawn"],
        )
        ball = Ball.of(state["divergence"], state["rho"])
        return cls(arms, ball, state["shown"])
