"""The summary of a shifted fit."""

from fractions import Fraction

import numpy as np

from conformal_stats.core.methods.base import Guarantee
from conformal_stats.display.numbers import number, percent
from conformal_stats.display.summary import Block, Summary, Table
from conformal_stats.fitting.reports import describe_call
from conformal_stats.shift.balance import Balance
from conformal_stats.shift.reweighting import FOLDS, Reweighting

_MEANINGS = {
    "CP": "the fit itself, unchanged",
    "WCP": "weighted for a shift in the predictors",
    "RCP": "robust to a shift in the response",
    "WRCP": "weighted for the predictors, and robust for the response",
    "D-WCP": "weighted for the predictors, and debiased",
    "D-WRCP": "weighted, robust and debiased",
}


def summarise(reweighting: Reweighting, balance: Balance, alpha: Fraction) -> Summary:
    """Report the call, the weights, the radius, the guarantee and the balance."""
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
    blocks: list[Block] = [lines]
    if balance.table is not None:
        blocks.append(Table("balance", "Balance", balance.table))
    if balance.caution is not None:
        blocks.append(balance.caution)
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
        miss = reweighting.ball.worst_chance(np.array([min(1 - guarantee.least, 1.0)]))[0]
        least = f"{percent(1 - miss, 3)}, and about {level} in practice"
    if reweighting.is_estimated:
        return f"Approximate. {condition}, coverage is at least {least}, less the ratio's error."
    return f"Exact. {condition}, and the ratio is the true one, coverage is at least {least}."
