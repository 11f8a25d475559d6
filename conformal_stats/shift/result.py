"""A fit that stays valid when the population shifts, with its summary."""

from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import EVERY_ROW, Floats
from conformal_stats.core.methods.base import Guarantee
from conformal_stats.core.ranks import miscoverage
from conformal_stats.core.rules.robust import Ball
from conformal_stats.data.frames import as_frame
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.display.shifts import draw_weights
from conformal_stats.display.summary import Block, Summary, Table, number, percent
from conformal_stats.errors import ConformalError, public, warn
from conformal_stats.fitting.fitted import FittedCall, restore_fitted
from conformal_stats.fitting.source import describe_call, frame_of
from conformal_stats.prediction.intervals import check_interval
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.reading.call import resolve_seed
from conformal_stats.shift.balance import SHOWN_LINES, Balance, check_balance
from conformal_stats.shift.odds import own_choice
from conformal_stats.shift.radius import RADII, Hiding, Weighted, benchmarks, costs, required_radius
from conformal_stats.shift.reweighting import FOLDS, Reweighting, Shift
from conformal_stats.storage.packing import (
    pack_constants,
    pack_frame,
    unpack_constants,
    unpack_frame,
)

# --------------------------------------------------------------------------------------------------
# The summary of a shifted fit.

_MEANINGS = {
    "CP": "the fit itself, unchanged",
    "WCP": "weighted for a shift in the predictors",
    "RCP": "robust to a shift in the response",
    "WRCP": "weighted for the predictors, and robust for the response",
    "D-WCP": "weighted for the predictors, and debiased",
    "D-WRCP": "weighted, robust and debiased",
}


def summarise(reweighting: Reweighting, balance: Balance, alpha: Fraction) -> Summary:
    """Report what is amiss, then the call, its guarantee and the worst of the balance."""
    lines = describe_call(reweighting.fitted) | {
        "Shift": f"{reweighting.name}: {_MEANINGS[reweighting.name]}",
        "Ratio": _ratio(reweighting),
        "Weights": _weights(reweighting),
        "Radius": _radius(reweighting, alpha),
    }
    cases = reweighting.complete_target
    if cases is not None:
        unbounded = reweighting.distribution(cases).interval(alpha, None).unbounded.mean()
        lines["Target"] = f"{len(cases.rows):,} rows, {percent(unbounded, 3)} of them unbounded"
    lines["Guarantee"] = _guarantee(reweighting, alpha)
    blocks: list[Block] = [balance.caution or "", lines]
    if balance.table is not None:
        blocks.append(Table("balance", "Balance, worst first", balance.table, SHOWN_LINES))
    return Summary("Conformal fit under shift", blocks)


def _ratio(reweighting: Reweighting) -> str:
    ratio = reweighting.shift.ratio
    if reweighting.is_known:
        return "known"
    if not reweighting.is_estimated:
        return "1, so the predictors are taken not to shift"
    if ratio is None:
        learner = "logistic regression on the fit's terms"
    elif isinstance(ratio, str):
        learner = f"logistic regression on {ratio}"
    else:
        learner = type(ratio).__name__
    return (
        f"estimated by {learner}, cross-fitted in {FOLDS} folds with seed {reweighting.shift.seed}"
    )


def _weights(reweighting: Reweighting) -> str:
    return (
        f"effective size {reweighting.effective_size:,.0f} of {reweighting.calibration_rows:,}; "
        f"KL divergence of the predictors {number(reweighting.covariate_divergence, 3)}"
    )


def _radius(reweighting: Reweighting, alpha: Fraction) -> str:
    if reweighting.ball.rho == 0:
        return "0, so the level is not inflated"
    level = percent(float(1 - alpha))
    inflated = percent(float(1 - reweighting.ball.working_alpha(alpha)))
    return f"{reweighting.ball.describe()}, which inflates level {level} to {inflated}"


def _guarantee(reweighting: Reweighting, alpha: Fraction) -> str:
    rho = reweighting.ball.rho
    level = percent(float(1 - alpha))
    law = f"has moved by at most {rho:g} at every x" if rho else "has not moved"
    condition = f"If the law of the response given x {law}"
    if reweighting.shift.debias:
        return (
            f"Asymptotic. {condition}, coverage tends to at least {level} if either the ratio or "
            "the model of the scores is right."
        )
    method = reweighting.fitted.method
    if not method.holds_under_weights:
        return (
            f"Approximate. {condition}, coverage is about {level}. No bound is proven for "
            f"{method.name} with weights."
        )
    working = float(reweighting.ball.working_alpha(alpha))
    guarantee = method.guarantee(working, reweighting.calibration_rows)
    assert isinstance(guarantee, Guarantee)
    least = level
    if not guarantee.is_tight:
        bound = percent(reweighting.ball.least_chance(guarantee.least), 3)
        least = f"{bound}, and about {level} in practice"
    if reweighting.is_estimated:
        return f"Approximate. {condition}, coverage is at least {least}, less the ratio's error."
    return f"Exact. {condition}, and the ratio is the true one, coverage is at least {least}."


# --------------------------------------------------------------------------------------------------
# A fit that stays valid when the population shifts.


def under_shift(
    fitted: FittedCall,
    target: Any = None,
    *,
    ratio: Any = None,
    rho: float = 0.0,
    divergence: Any = "kl",
    debias: Any = False,
    seed: Any = None,
) -> "ShiftedFit":
    """Check the arguments of `ConformalFit.under_shift`, and reweight the fit."""
    fitted.rule.require_distribution("`under_shift`")
    if debias and not fitted.method.has_one_model:
        raise ConformalError(
            '`debias` needs a split fit. Use fit.update(method="split", seed=1).under_shift(...).'
        )
    if not isinstance(debias, bool | str):
        raise ConformalError(f"debias={debias!r} is not valid. Give True, or a one-sided formula.")
    shift = Shift(
        target=None if target is None else fitted.written_out(as_frame(target, "target")).copy(),
        ratio=own_choice(ratio, "ratio"),
        rho=rho,
        divergence=divergence,
        debias=debias,
        seed=resolve_seed(fitted.call.seed if seed is None else seed),
    )
    reweighting = Reweighting(fitted, shift, fitted.scope.for_formulas(ratio, debias), drawn={})
    return ShiftedFit(reweighting, _warned(check_balance(reweighting)))


def _warned(balance: Balance) -> Balance:
    if balance.caution is not None:
        warn(balance.caution)
    return balance


class ShiftedFit(CanPredict, kind="shifted fit"):
    """A fit, recalibrated for a target population. Made by `fit.under_shift`.

    Weights answer for a shift in the predictors, and an inflated level for one in the response.

    Examples
    --------
    >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
    >>> fit.under_shift(ratio=lambda rows: np.exp(rows["z"] / 2), rho=0.01)
    <ShiftedFit y ~ z: WRCP, rho 0.01, effective size 222>
    """

    _source: Reweighting

    def __init__(self, reweighting: Reweighting, balance: Balance | None = None) -> None:
        self._source = reweighting
        self._balance = balance

    def __repr__(self) -> str:
        rho = self._source.ball.rho
        facts = f"{self._source.name}, rho {rho:g}, effective size {self.effective_size:,.0f}"
        return f"<ShiftedFit {self._fitted.formula}: {facts}>"

    @property
    def effective_size(self) -> float:
        """How many equally weighted calibration rows these are worth: (Σw)²/Σw²."""
        return self._source.effective_size

    @property
    def covariate_divergence(self) -> float:
        """The estimated KL divergence of the target's predictors from the source's.

        It is the out-of-fold mean of log w over the target, and at least 0. Without a target,
        it is the mean of w log w over the calibration rows.
        """
        return self._source.covariate_divergence

    def inflated_level(self, level: float = 0.95) -> float:
        """The level at which to build an interval, so that `level` survives a shift of `rho`.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        float

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
        >>> round(fit.under_shift(rho=0.03, divergence="tv").inflated_level(0.9), 6)
        0.93
        """
        return float(1 - self._source.ball.working_alpha(miscoverage(level)))

    @public
    def summary(self, level: float = 0.95) -> Summary:
        """Report the method, its guarantee, the weights and the balance that they achieve.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        Summary
            With the table `balance`, if there is a target. Only its worst lines are printed.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
        >>> target = pd.DataFrame({"z": np.random.default_rng(2).normal(0.3, 0.7, 300)})
        >>> fit.under_shift(target).summary().balance.round(2).T
                          z
        target_mean    0.26
        source_mean   -0.05
        weighted_mean  0.24
        target_sd      0.71
        source_sd      0.66
        weighted_sd    0.78
        """
        balance = _warned(self._balance or check_balance(self._source))
        return summarise(self._source, balance, miscoverage(level))

    def plot(self, ax: Any = None) -> Any:
        """Draw the ratios in the source and the target, and how far a few rows hold the weight.

        Parameters
        ----------
        ax : pair of Axes, optional

        Returns
        -------
        array of two Axes

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
        >>> fit.under_shift(ratio=lambda rows: np.exp(rows["z"])).plot()[0].get_title()
        'Overlap'
        """
        reweighting = self._source
        target = reweighting.complete_target
        in_target = None if target is None else reweighting.relative_ratios(target)
        return draw_weights(reweighting.relative_ratios(), in_target, self.effective_size, ax)

    @public
    def sensitivity(
        self,
        newdata: Any = None,
        rho: Sequence[float] | None = None,
        level: float = 0.95,
        interval: str | None = None,
    ) -> PlottedTable:
        """Show what each radius costs.

        Parameters
        ----------
        newdata : DataFrame, optional
            By default, the target.
        rho : sequence of float, optional
            By default, ten radii from 0 to 0.1.
        level : float, default 0.95
        interval : str, optional
            As in `predict`, but one kind serves all radii.

        Returns
        -------
        PlottedTable
            By `rho`: the `inflated_level`, the median `width`, and the share `unbounded`.

        Examples
        --------
        >>> data = cs.designs.linear.draw(500, seed=1)
        >>> shifted = cs.conformal("y ~ z", data, method="split", seed=1).under_shift()
        >>> shifted.sensitivity(data, rho=[0, 0.01, 0.2], level=0.9).round(2)
              inflated_level  width  unbounded
        rho
        0.00            0.90   5.76        0.0
        0.01            0.94   6.88        0.0
        0.20            0.99    inf        1.0
        """
        alpha = miscoverage(level)
        reweighting = self._source
        cases = reweighting.read(frame_of(reweighting, newdata))
        if len(cases.rows) == 0:
            raise ConformalError("`newdata` has no complete rows. Give at least one.")
        distribution = reweighting.distribution(cases)
        kind = check_interval(distribution, interval) or distribution.usual_kind
        radii = RADII if rho is None else np.atleast_1d(rho).tolist()
        if not radii:
            raise ConformalError("`rho` is empty. Give one or more radii, such as [0, 0.01].")
        balls = [Ball.of(reweighting.ball.divergence, radius) for radius in radii]
        return costs(distribution, balls, alpha, kind)

    @public
    def required_rho(
        self, labelled: Any, level: float = 0.95, interval: str | None = None
    ) -> float:
        """Find the least radius whose sets cover enough of some labelled target rows.

        It is the radius needed at this level, and no bound on the true divergence.

        Parameters
        ----------
        labelled : DataFrame
            N rows from the target, with responses.
        level : float, default 0.95
            The sets must cover ⌈level · (N + 1)⌉ of them.
        interval : str, optional
            As in `predict`.

        Returns
        -------
        float
            0 if the sets cover without one.

        Examples
        --------
        >>> design = cs.designs.linear
        >>> fit = cs.conformal("y ~ z + w", design.draw(2000, seed=1), method="split", seed=1)
        >>> drifted = design.draw(500, seed=2).eval("y = y + 0.7")
        >>> round(fit.under_shift().required_rho(drifted, level=0.9), 3)
        0.021
        """
        alpha = miscoverage(level)
        frame = as_frame(labelled, "labelled")
        cases, y = self._fitted.reader.read_labelled(frame, self._source.read(frame))
        distribution = self._source.distribution(cases)
        kind = check_interval(distribution, interval)
        return required_radius(distribution, y, self._source.ball, alpha, kind)

    @public
    def benchmarks(self, level: float = 0.95, interval: str | None = None) -> pd.DataFrame:
        """Find the radius that each measured variable would have needed, had it been hidden.

        The variable is left out of the fit and of the ratio, and the held-out rows, under the
        full weights, stand for the target. It is a yardstick for `rho`, and no bound.

        Parameters
        ----------
        level : float, default 0.95
        interval : str, optional
            As in `predict`.

        Returns
        -------
        DataFrame
            By variable, the largest first: `rho`, and the `coverage` that is left without it.

        Examples
        --------
        >>> data = cs.designs.linear.draw(2000, seed=1)
        >>> fit = cs.conformal("y ~ z + w", data)
        >>> fit.under_shift(ratio=lambda rows: np.exp(rows["w"])).benchmarks(0.9).round(3)
                    rho  coverage
        variable
        w         0.004     0.868
        z         0.000     0.901
        """
        alpha = miscoverage(level)
        reweighting = self._source
        if not (reweighting.is_known or reweighting.is_estimated):
            raise ConformalError(
                "`benchmarks` measures how the variables shift, and here none does. Give "
                "`under_shift` a `target` or a `ratio`."
            )
        fitted = self._fitted
        features = reweighting.ratio_features
        hiding = Hiding(fitted.reader, fitted.frame, fitted.cases.complete, fitted.method, features)
        source = Weighted(EVERY_ROW, fitted.calibration, reweighting.relative_ratios())

        def ratios_without(name: Hashable) -> list[Floats]:
            return [reweighting.ratios_without(name)]

        return benchmarks(hiding, [source], ratios_without, reweighting.ball, alpha, interval)

    def _state(self) -> dict[str, Any]:
        reweighting = self._source
        shift = reweighting.shift
        also = (*reweighting.ratio_features.columns, *reweighting.score_features.columns)
        target = shift.target
        # A function may read any column.
        if target is not None and not reweighting.is_known:
            used = {*self._fitted.reader.columns, *also}
            target = target[[name for name in target if name in used]]
        constants = reweighting.ratio_features.constants | reweighting.score_features.constants
        return {
            "fit": self._fitted.state(also),
            "target": None if target is None else pack_frame(target),
            "ratio": reweighting.ratio_features.stored(shift.ratio),
            "debias": reweighting.score_features.stored(shift.debias),
            "constants": pack_constants(constants),
            "rho": reweighting.ball.rho,
            "divergence": shift.divergence,
            "seed": shift.seed,
            "drawn": reweighting.drawn,
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "ShiftedFit":
        shift = Shift(
            target=None if state["target"] is None else unpack_frame(state["target"]),
            ratio=state["ratio"],
            rho=state["rho"],
            divergence=state["divergence"],
            debias=state["debias"],
            seed=state["seed"],
        )
        scope = unpack_constants(state["constants"])
        return cls(Reweighting(restore_fitted(state["fit"]), shift, scope, state["drawn"]))
