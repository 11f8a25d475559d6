"""Counterfactual outcomes and individual treatment effects, with hidden confounding allowed."""

from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import members
from conformal_stats.core.families.resolve import resolve_family
from conformal_stats.core.ranks import miscoverage
from conformal_stats.core.rules.robust import Ball, bisect
from conformal_stats.data.columns import read_binary
from conformal_stats.data.frames import as_frame
from conformal_stats.display.bands import draw_effects
from conformal_stats.display.summary import Summary
from conformal_stats.effects.arms import POPULATIONS, Arms, Contrast
from conformal_stats.effects.summary import summarise
from conformal_stats.errors import ConformalError, check_choice, public
from conformal_stats.formula import caller_scope
from conformal_stats.model.call import Call
from conformal_stats.model.cases import Cases
from conformal_stats.model.odds import own_choice
from conformal_stats.model.roles import check_column_name
from conformal_stats.model.saving import call_from_state, call_state
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.storage import Stored
from conformal_stats.storage.packing import pack_constants, unpack_constants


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
    """Fit both arms of a study, for intervals on each unit's own treatment effect.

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

    Examples
    --------
    >>> study = cs.designs.confounded(1000, seed=1)
    >>> effects = cs.treatment_effects("y ~ x", study, "t", rho=0.01, seed=1)
    >>> effects.predict(level=0.8).head(2).round(1)
       fit  lower  upper
    0  3.0    1.6    4.5
    1  3.8    2.3    5.3
    """
    check_column_name("treatment", treatment)
    ball, propensity = Ball.of(divergence, rho), own_choice(propensity, "propensity")
    call = Call(
        formula=formula, family=resolve_family(family), method="split", seed=seed, learner=learner
    ).checked()
    arms = Arms(call, as_frame(data).copy(), caller_scope(), treatment, propensity, {})
    return TreatmentEffects(arms, ball, divergence, formula)


class TreatmentEffects(Stored, kind="treatment effects"):
    """Intervals for potential outcomes and individual effects. Made by `treatment_effects`.

    Coverage is an average over units. It does not hold among those picked for excluding 0.

    Examples
    --------
    >>> study = cs.designs.confounded(1000, seed=1)
    >>> cs.treatment_effects("y ~ x", study, "t", seed=1)
    <TreatmentEffects of t in y ~ x: 485 treated, 515 controls, rho 0>
    """

    def __init__(self, arms: Arms, ball: Ball, divergence: Any, formula: str) -> None:
        self._arms, self._ball, self._divergence, self._formula = arms, ball, divergence, formula

    def __repr__(self) -> str:
        arms, (control, treated) = self._arms, np.bincount(self._arms.treated)
        facts = f"{treated:,} treated, {control:,} controls, rho {self._ball.rho:g}"
        return f"<TreatmentEffects of {arms.treatment} in {self._formula}: {facts}>"

    def _cases(self, newdata: Any) -> Cases:
        arms = self._arms
        return arms.cases if newdata is None else arms.read(as_frame(newdata, "newdata"))

    def _contrasts(self, newdata: Any) -> tuple[Cases, Iterator[tuple[Ints, Contrast]]]:
        """Sort the units by the arm under which their outcome was seen, if any."""
        arms, design = self._arms, self._arms.reader.design
        frame = None if newdata is None else as_frame(newdata, "newdata")
        cases, seen, y = self._cases(frame), arms.treated, arms.y
        if frame is not None:
            seen = np.full(len(cases.rows), -1)
            y = np.full(len(seen), np.nan)
            if {arms.treatment, *design.response_columns} <= set(frame.columns):
                y = design.response(frame)[cases.complete]
                treated = read_binary(frame, arms.treatment, "treatment", arms.labels)[0]
                treated = treated[cases.complete]
                seen = np.where(np.isnan(y + treated), -1, treated).astype(np.intp)
        positions = np.flatnonzero(cases.complete)
        return cases, (
            (rows, Contrast(arms, cases.take(positions[rows]), arm, y[rows], self._ball))
            for arm, rows in members(seen)
        )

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
        if outcome not in (0, 1):
            raise ConformalError(f"outcome={outcome!r} is not valid. Use 1 for treated, or 0.")
        check_choice("population", population, POPULATIONS)
        alpha, cases = miscoverage(level), self._cases(newdata)
        forecast = self._arms.forecast(cases, int(outcome), population, self._ball)
        bounds = warned_bounds(self._arms.reader, forecast, cases, alpha, interval)
        columns = {"fit": forecast.atoms.centre, "lower": bounds.lower, "upper": bounds.upper}
        return cases.table(columns)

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
        alpha, (cases, contrasts) = miscoverage(level), self._contrasts(newdata)
        values, reader = np.empty((3, len(cases.rows))), self._arms.reader
        for rows, contrast in contrasts:
            bounds = {
                arm: warned_bounds(reader, forecast, contrast.cases, contrast.share(alpha), kind)
                for arm, forecast in contrast.forecasts.items()
            }
            values[:, rows] = contrast.combine(bounds)
        return cases.table(dict(zip(("fit", "lower", "upper"), values, strict=True)))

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
        [0.596, 0.963, 0.0]
        """
        alpha, (cases, contrasts) = miscoverage(level), self._contrasts(newdata)
        radii = np.empty(len(cases.rows))
        for rows, contrast in contrasts:
            radii[rows] = self._largest_radii(contrast, contrast.share(alpha))
        return cases.series(radii, "rho")

    def _largest_radii(self, contrast: Contrast, alpha: Fraction) -> Floats:
        def excludes_zero(working: Floats) -> Mask:
            forecasts = contrast.forecasts.items()
            bounds = {arm: each.interval_at(working, "symmetric") for arm, each in forecasts}
            _, lower, upper = contrast.combine(bounds)
            return (lower > 0) | (upper < 0)

        full = np.full(len(contrast.y), float(alpha))
        least = bisect(excludes_zero, full, 0 * full, steps=30)[0]
        radii = np.maximum(self._ball.distance(full, least * (1 + 1e-9)), 0)
        return np.where(excludes_zero(full), radii, 0.0)

    @public
    def summary(self, level: float = 0.95) -> Summary:
        """Report the arms, their overlap, and the individual effects of the study's own units.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        Summary
            With the tables `arms` and `effects`.

        Examples
        --------
        >>> study = cs.designs.confounded(1000, seed=1)
        >>> cs.treatment_effects("y ~ x", study, "t", seed=1).summary(0.8).arms["n"].tolist()
        [515, 485]
        """
        effects = self.predict(level=level)[self._arms.cases.complete]
        return summarise(
            self._arms, self._formula, self._ball.rho, self._divergence, effects, level
        )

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
        response = str(self._arms.reader.design.response_name)
        return draw_effects(self.predict(level=level), response, level, ax)

    def _state(self) -> dict[str, Any]:
        arms, features = self._arms, self._arms.features
        return {
            "call": call_state(arms.reader, arms.data, (arms.treatment, *features.columns)),
            "shown": self._formula,
            "treatment": arms.treatment,
            "propensity": features.stored(arms.propensity),
            "constants": pack_constants(features.constants),
            "rho": self._ball.rho,
            "divergence": self._divergence,
            "drawn": arms.drawn,
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "TreatmentEffects":
        call, data, scope = call_from_state(state["call"])
        scope |= unpack_constants(state["constants"])
        arms = Arms(call, data, scope, state["treatment"], state["propensity"], state["drawn"])
        ball = Ball.of(state["divergence"], state["rho"])
        return cls(arms, ball, state["divergence"], state["shown"])
