"""Counterfactual outcomes and individual treatment effects, with hidden confounding allowed for."""

from collections.abc import Hashable
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import thinned
from conformal_stats.core.families.family import resolve_family
from conformal_stats.core.methods.base import Guarantee
from conformal_stats.core.ranks import INTERVALS, miscoverage
from conformal_stats.core.rules.robust import Ball
from conformal_stats.data.frames import as_frame
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.display.shifts import draw_effects
from conformal_stats.display.summary import Block, Summary, Table, percent
from conformal_stats.effects.arms import (
    ARMS,
    CONTROL,
    EVERYONE,
    POPULATIONS,
    TREATED,
    Arms,
    Individuals,
    Intervals,
    KnownPropensity,
    Outcome,
    arm_named,
    belongs,
    density_ratios,
    odds_against,
)
from conformal_stats.effects.average import average_effects, average_table
from conformal_stats.errors import ConformalError, check_choice, listing, public, warn
from conformal_stats.fitting.fitted import call_from_state, call_state
from conformal_stats.formula import caller_scope, has_censored_response
from conformal_stats.reading.call import Call, resolve_seed
from conformal_stats.reading.roles import check_column_name
from conformal_stats.shift.balance import SHOWN_LINES, clear_gaps, encode, moments
from conformal_stats.shift.odds import own_choice
from conformal_stats.shift.radius import Hiding, Weighted, benchmarks
from conformal_stats.storage import ANSWERED_ROWS, Answers, Stored
from conformal_stats.storage.packing import pack_constants, unpack_constants

# --------------------------------------------------------------------------------------------------
# Whether the arms can be compared, and the summary of their effects.

# A unit has no counterpart if units like it are this many times as common in its own arm as in the
# other, and it would also weigh as much as this share of that whole arm.
_COMMONER = 10
_HEAVY = 1 / 20
# A summary says so from this share of an arm on, and `average` warns from the next.
_SOME = 0.1
_MOST = 0.5
# Arms that stay this many standard deviations apart are not balanced: Stuart (2010), "Matching
# methods for causal inference", Statistical Science 25.
_UNBALANCED = 0.25


def _lack_of_overlap(arms: Arms, least_share: float) -> str:
    """Say which units the other arm has none like, and what can be answered all the same."""
    shares = {}
    for arm in ARMS:
        own = arms.rows_of[arm]
        others = len(arms.rows_of[1 - arm])
        ratios = odds_against(arms.propensity.odds[own], 1 - arm) * others / len(own)
        share = np.mean(ratios > max(_COMMONER, _HEAVY * others))
        if share > least_share:
            shares[arm] = f"{percent(share, 2)} of the {POPULATIONS[arm]} units"
    if not shares:
        return ""
    text = f"The arms do not overlap: {' and '.join(shares.values())} have hardly any counterpart."
    if len(shares) == 1:
        (arm,) = shares
        return (
            f"{text} The effects in {EVERYONE!r} and {POPULATIONS[arm]!r} rest on extrapolation. "
            f"Read the effect in {POPULATIONS[1 - arm]!r}."
        )
    text += " Every mean effect rests on extrapolation."
    is_shared = (arms.propensity.odds >= 1 / 9) & (arms.propensity.odds <= 9)
    if min(is_shared[rows].sum() for rows in arms.rows_of) < 10:
        return f"{text} Too few units could have been in either arm for any to be answered."
    return (
        f"{text} The {is_shared.sum():,} units that could have been in either arm can be "
        "answered: fit again to data[effects.propensities.between(0.1, 0.9)]."
    )


def summarise(arms: Arms, effects: Intervals, formula: str, ball: Ball, alpha: Fraction) -> Summary:
    """Report the overlap, the mean effects, and the individual `effects` of the study's units."""
    level = percent(float(1 - alpha))
    facts = {
        "Formula": formula,
        "Family": _family(arms),
        "Effect": arms.describe_contrast(),
        "Propensity": _propensity(arms),
        "Rows": _rows(arms),
        "Radius": ball.describe(),
        "Guarantee": _guarantee(arms, ball, alpha),
    }
    average = f"Mean effects, with {level} confidence limits, if no confounder is hidden"
    individual = f"Individual effects at {level} (the last three are shares of units)"
    balance, imbalance = _balance(arms)
    heading = "Balance, worst first (differences are in standard deviations)"
    blocks: list[Block] = [
        _lack_of_overlap(arms, _SOME),
        imbalance,
        facts,
        Table("average", average, average_effects(arms, alpha)),
        Table("effects", individual, _individual(arms, effects)),
        Table("arms", "Arms", _sizes(arms)),
        Table("balance", heading, balance, SHOWN_LINES),
    ]
    return Summary("Treatment effects", blocks)


def _family(arms: Arms) -> str:
    call = arms.reader.call
    if call.learner is None:
        return call.family.name
    return f"{call.family.name}, with {call.learner!r}"


def _propensity(arms: Arms) -> str:
    choice = arms.choice_of_propensity
    if isinstance(arms.propensity, KnownPropensity):
        return "known"
    if choice is None:
        return "logistic regression"
    if isinstance(choice, str):
        return f"logistic regression on {choice}"
    return f"{type(choice).__name__}, cross-fitted and calibrated"


def _rows(arms: Arms) -> str:
    text = f"{len(arms.y):,}, by {arms.method.name} in each arm"
    if arms.reader.call.seed is not None:
        text += f", with seed {arms.reader.call.seed}"
    dropped = len(arms.data) - len(arms.y)
    if dropped:
        text += f" ({dropped:,} dropped for missing values)"
    return text


def _guarantee(arms: Arms, ball: Ball, alpha: Fraction) -> str:
    level = percent(float(1 - alpha))
    rho = ball.rho
    premise = f"hidden confounding stays within {rho:g}" if rho else "no confounder is hidden"
    text = f"If {premise}, a unit's interval holds its effect with probability about {level}"
    guarantee = arms.method.guarantee(float(ball.working_alpha(alpha)), len(arms.y))
    if isinstance(arms.propensity, KnownPropensity) and arms.method.holds_under_weights:
        assert isinstance(guarantee, Guarantee)
        text += f", and at least {percent(ball.least_chance(guarantee.least), 3)}"
    return f"{text}. That is an average over units, not over those picked for excluding 0."


def _individual(arms: Arms, effects: Intervals) -> pd.DataFrame:
    widths = effects.upper - effects.lower
    lines = {}
    for population in POPULATIONS:
        units = belongs(arms.treated, population)
        lines[population] = {
            "median_width": np.median(widths[units]),
            "above_0": np.mean(effects.lower[units] > 0),
            "below_0": np.mean(effects.upper[units] < 0),
            "unbounded": np.isinf(widths[units]).mean(),
        }
    return pd.DataFrame.from_dict(lines, "index")


def _sizes(arms: Arms) -> pd.DataFrame:
    lines = {}
    for arm in ARMS:
        odds = arms.propensity.odds[arms.rows_of[arm]]
        chances = odds / (1 + odds)
        lines[f"{POPULATIONS[arm]} ({arms.labels[arm]})"] = {
            "n": len(odds),
            "effective_size": arms.weights(arm, POPULATIONS[1 - arm]).effective_size,
            "least_propensity": chances.min(),
            "most_propensity": chances.max(),
        }
    return pd.DataFrame.from_dict(lines, "index")


def _balance(arms: Arms) -> tuple[pd.DataFrame, str]:
    """Compare the arms in each number and level, and name those that stay apart."""
    names = list(dict.fromkeys([*arms.design.predictors, *arms.features.columns]))
    variables = encode(arms.reader, names, (arms.data, np.flatnonzero(arms.units.cases.complete)))
    plain = []
    weighted = []
    for arm, rows in enumerate(arms.rows_of):
        values = variables.values[rows]
        plain.append(moments(values))
        weighted.append(moments(values, density_ratios(arms.propensity.odds[rows], arm, EVERYONE)))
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
    gaps = np.abs(columns["weighted_difference"])
    is_off = mean_gaps | (sd_gaps & variables.numeric)
    # Under a known propensity a gap may be chance. Learned weights are there to close it.
    if not isinstance(arms.propensity, KnownPropensity):
        is_off |= gaps > _UNBALANCED
    is_off &= pooled_sd > unit / 2
    order = np.lexsort((-gaps, ~is_off))
    table = pd.DataFrame(columns, variables.labels).take(order)
    if not is_off.any():
        return table, ""
    unbalanced = [names[owner] for owner in np.unique(variables.owners[is_off])]
    return table, (
        f"After weighting, the arms still differ in {listing(unbalanced)}, so the mean effects "
        "lean on the model of the outcome. The propensity may be wrong, or a few units may weigh "
        "too much. Try a `propensity` formula with curves or interactions, or leave out the units "
        "that have no counterpart."
    )


# --------------------------------------------------------------------------------------------------
# Counterfactual outcomes and individual treatment effects, with hidden confounding allowed.

# The kinds of interval that an effect can have.
_KINDS = ("symmetric", "equal-tailed")


@public
def treatment_effects(
    formula: str,
    data: Any,
    treatment: Hashable,
    family: Any = "gaussian",
    *,
    treated: Any = None,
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
        A column with two values.
    family : str or statsmodels family, default "gaussian"
    treated : optional
        The value that marks the treated arm. It is not needed for 0 and 1, booleans, or no and
        yes, or if the other is a usual word for a control, such as "placebo" or "untreated".
    propensity : str, callable or classifier, optional
        The chance of treatment. If known, a column or a function of a DataFrame; else a
        one-sided formula or a scikit-learn style classifier to learn it with. By default, a
        logistic regression on the formula's terms.
    rho : float, default 0
        The allowance for hidden confounding: how far apart the two arms' laws of a potential
        outcome may be, given x. Odds of treatment distorted by at most Γ need a KL radius of at
        most (Γ − 1)/(Γ + 1) · log Γ.
    divergence : {"kl", "tv", "chi2"} or callable, default "kl"
    learner : estimator, optional
        A scikit-learn style estimator for the outcomes.
    seed : int or Generator, optional
        For a `learner` or a classifier. Without either, no answer depends on it.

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
    >>> effects = cs.treatment_effects("y ~ x", study, "t", rho=0.01)
    >>> effects.predict(level=0.8).head(2).round(1)
    t: 1 - 0  fit  lower  upper
    0         3.0    1.5    4.5
    1         3.8    2.3    5.2
    """
    check_column_name("treatment", treatment)
    ball = Ball.of(divergence, rho)
    seed = resolve_seed(seed)
    is_random = learner is not None or hasattr(propensity, "fit")
    call = Call(
        formula=formula,
        family=resolve_family(family),
        seed=seed if is_random else None,
        learner=learner,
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
        treated=treated,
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
    >>> cs.treatment_effects("y ~ x", study, "t")
    <TreatmentEffects (t: 1 - 0) in y ~ x: 485 treated, 515 controls, rho 0>
    """

    def __init__(self, arms: Arms, ball: Ball, formula: str) -> None:
        self._arms = arms
        self._ball = ball
        self._formula = formula

    def __repr__(self) -> str:
        control, treated = map(len, self._arms.rows_of)
        facts = f"{treated:,} treated, {control:,} controls, rho {self._ball.rho:g}"
        return f"<TreatmentEffects ({self._arms.describe_contrast()}) in {self._formula}: {facts}>"

    def _individuals(self, newdata: Any = None) -> Individuals:
        arms = self._arms
        if newdata is None:
            return Individuals(arms, arms.units, arms.treated, arms.y, self._ball)
        frame = as_frame(newdata, "newdata")
        units = arms.read(frame)
        seen, y = arms.read_outcomes(frame, units.cases)
        return Individuals(arms, units, seen, y, self._ball)

    @property
    def propensities(self) -> pd.Series:
        """Each of the study's units' chance of treatment. A row that was dropped has NaN."""
        odds = self._arms.propensity.odds
        return self._arms.units.cases.series(odds / (1 + odds), "propensity")

    @public
    def average(self, level: float = 0.95, *, ratio: bool = False) -> PlottedTable:
        """Estimate the mean effect among all units, the treated and the controls.

        The estimates are doubly robust: they hold in large samples if either the model of the
        outcome or the propensity is right. They assume no hidden confounding, whatever `rho`.

        Parameters
        ----------
        level : float, default 0.95
        ratio : bool, default False
            Give ratios of means, and not differences: risk ratios, for a binary outcome. For
            ``log(y)`` they are ratios of geometric means of y. Other curves of y are refused.

        Returns
        -------
        PlottedTable
            `estimate`, `std_error`, and the confidence limits `lower` and `upper`. For rare
            events these are score limits, and `std_error` is what their width implies.

        References
        ----------
        Robins, Rotnitzky and Zhao (1994), "Estimation of regression coefficients when some
        regressors are not always observed", Journal of the American Statistical Association 89.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> cs.treatment_effects("y ~ x", study, "t").average().round(2)
        t: 1 - 0  estimate  std_error  lower  upper
        all           1.96       0.09   1.79   2.14
        treated       2.63       0.11   2.40   2.85
        control       1.34       0.10   1.14   1.53
        """
        if not isinstance(ratio, bool | np.bool_):
            raise ConformalError(f"ratio={ratio!r} is not valid. Give True or False.")
        table = average_table(self._arms, miscoverage(level), ratio=bool(ratio))
        if caution := _lack_of_overlap(self._arms, _MOST):
            warn(caution)
        return table

    @public
    def counterfactual(
        self,
        newdata: Any,
        outcome: Hashable,
        population: str,
        level: float = 0.95,
        interval: str = "symmetric",
    ) -> pd.DataFrame:
        """Predict a potential outcome.

        Parameters
        ----------
        newdata : DataFrame or None
            Covariates; None for the study's own rows.
        outcome : {"treated", "control", 1, 0} or an arm's label
            The outcome with treatment, or without. A 1 or 0 that labels the other arm is refused.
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
        >>> effects = cs.treatment_effects("y ~ x", study, "t")
        >>> effects.counterfactual({"x": [0]}, 1, "control", level=0.8).round(1)
        t: 1  fit  lower  upper
        0     1.9    0.7    3.2
        """
        arms = self._arms
        arm = arm_named(outcome, arms.labels)
        check_choice("population", population, POPULATIONS)
        if interval is not None:
            check_choice("interval", interval, INTERVALS)
        alpha = miscoverage(level)
        units = arms.units if newdata is None else arms.read(as_frame(newdata, "newdata"))
        intervals = Outcome(arms, units, arm, population, self._ball).intervals(alpha, interval)
        intervals.warn_if_unbounded(alpha)
        table = units.cases.table(intervals.columns)
        table.columns.name = f"{arms.treatment}: {arms.labels[arm]}"
        return table

    @public
    def predict(
        self, newdata: Any = None, level: float = 0.95, interval: str = "symmetric"
    ) -> pd.DataFrame:
        """Give each unit an interval for its own effect, Y(1) − Y(0).

        Parameters
        ----------
        newdata : DataFrame, optional
            By default the study's own rows. A row with its treatment and outcome needs
            only the other outcome predicted, and gets a far narrower interval.
        level : float, default 0.95
        interval : {"symmetric", "equal-tailed"}, default "symmetric"

        Returns
        -------
        DataFrame
            `fit`, `lower` and `upper`.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> effects = cs.treatment_effects("y ~ x", study, "t")
        >>> effects.predict({"x": [0]}, level=0.8).round(1)
        t: 1 - 0  fit  lower  upper
        0         2.0   -1.4    5.4
        """
        kind = check_choice("interval", interval, _KINDS)
        alpha = miscoverage(level)
        individuals = self._individuals(newdata)
        effects = individuals.effects(alpha, kind)
        effects.warn_if_unbounded(alpha)
        table = individuals.units.cases.table(effects.columns)
        table.columns.name = self._arms.describe_contrast()
        return table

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
        >>> effects = cs.treatment_effects("y ~ x", study, "t")
        >>> effects.sensitivity(level=0.8).head(3).round(3).tolist()
        [0.692, 1.119, 0.0]
        """
        alpha = miscoverage(level)
        individuals = self._individuals(newdata)
        return individuals.units.cases.series(individuals.largest_radii(alpha), "rho")

    @public
    def benchmarks(self, level: float = 0.95, interval: str = "symmetric") -> pd.DataFrame:
        """Find the radius that each covariate would have needed, had it been hidden.

        The covariate is left out of both models, and each arm's held-out rows, under the full
        weights, stand for the other arm. It is a yardstick for `rho`, and no bound.

        Parameters
        ----------
        level : float, default 0.95
        interval : {"symmetric", "equal-tailed"}, default "symmetric"

        Returns
        -------
        DataFrame
            By variable, the largest first: `rho`, and the `coverage` that is left without it.
            Both are of the arm that needs the larger radius.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> cs.treatment_effects("y ~ x", study, "t").benchmarks(level=0.8).round(2)
                   rho  coverage
        variable
        x         0.17       0.5
        """
        kind = check_choice("interval", interval, _KINDS)
        arms = self._arms
        complete = arms.units.cases.complete
        hiding = Hiding(arms.reader, arms.data, complete, arms.method, arms.features)
        samples = [
            Weighted(rows, arms.calibrations[arm], arms.weights(arm, POPULATIONS[1 - arm]).values)
            for arm, rows in enumerate(arms.rows_of)
        ]
        return benchmarks(
            hiding, samples, arms.ratios_without, self._ball, miscoverage(level), kind
        )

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
        >>> cs.treatment_effects("y ~ x", study, "t").summary(0.8).arms["n"].tolist()
        [515, 485]
        """
        alpha = miscoverage(level)
        effects = self._individuals().effects(alpha, "symmetric")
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
        >>> cs.treatment_effects("y ~ x", study, "t").plot(level=0.8).get_ylabel()
        'effect on y (t: 1 - 0)'
        """
        name = f"{self._arms.response} ({self._arms.describe_contrast()})"
        return draw_effects(self.predict(level=level), name, level, ax)

    def _state(self) -> dict[str, Any]:
        arms = self._arms
        features = arms.features
        return {
            "call": call_state(arms.reader, arms.data, (arms.treatment, *features.columns)),
            "shown": self._formula,
            "treatment": arms.treatment,
            "treated": arms.labels[TREATED],
            "propensity": features.stored(arms.choice_of_propensity),
            "constants": pack_constants(features.constants),
            "rho": self._ball.rho,
            "divergence": self._ball.divergence,
            "drawn": arms.drawn,
        }

    def _answers(self) -> Answers:
        arms = self._arms
        sample = thinned(len(arms.y), ANSWERED_ROWS)
        rows = arms.units.cases.rows.take(sample)
        return {
            "predictions": np.array([arms.means(rows, arm) for arm in ARMS]),
            "propensities": 1 - 1 / (1 + arms.propensity.odds[sample]),
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "TreatmentEffects":
        call, data, scope = call_from_state(state["call"])
        scope |= unpack_constants(state["constants"])
        arms = Arms(
            call,
            data,
            scope,
            treatment=state["treatment"],
            treated=state["treated"],
            propensity=state["propensity"],
            drawn=state["drawn"],
        )
        ball = Ball.of(state["divergence"], state["rho"])
        return cls(arms, ball, state["shown"])
