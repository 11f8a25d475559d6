"""The summary of a shifted fit."""

from fractions import Fraction

import numpy as np

from conformal_stats.core.methods.base import Guarantee
from conformal_stats.display.summary import Block, Summary, Table, number, percent
from conformal_stats.model.reports import describe_call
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


def summarise(source: Reweighting, balance: Balance, alpha: Fraction) -> Summary:
    rows = len(source.fitted.calibration.scored)
    lines = describe_call(source.fitted) | {
        "Shift": f"{source.name}: {_MEANINGS[source.name]}",
        "Ratio": _ratio(source),
        "Weights": f"effective size {source.effective_size:,.0f} of {rows:,}; "
        f"KL divergence of the predictors {number(source.covariate_divergence, 3)}",
        "Radius": _radius(source, alpha),
    }
    cases = source.target_cases
    if cases is not None and len(cases.rows):
        unbounded = source.forecast(cases).interval(alpha, None).unbounded.mean()
        lines["Target"] = f"{len(cases.rows):,} rows, {percent(unbounded, 3)} of them unbounded"
    lines["Guarantee"] = _guarantee(source, alpha)
    blocks: list[Block] = [lines]
    if balance.table is not None:
        blocks.append(Table("balance", "Balance", balance.table))
    if balance.caution is not None:
        blocks.append(balance.caution)
    return Summary("Conformal fit under shift", blocks)


def _ratio(source: Reweighting) -> str:
    ratio = source.shift.ratio
    if source.is_known:
        return "known"
    if not source.is_estimated:
        return "1, so the predictors are taken not to shift"
    if ratio is None:
        learner = "logistic regression on the fit's terms"
    elif isinstance(ratio, str):
        learner = f"logistic regression on {ratio}"
    else:
        learner = type(ratio).__name__
    return f"estimated by {learner}, cross-fitted in {FOLDS} folds with seed {source.shift.seed}"


def _radius(source: Reweighting, alpha: Fraction) -> str:
    if source.ball.rho == 0:
        return "0, so the level is not inflated"
    divergence = source.shift.divergence
    measure = divergence if isinstance(divergence, str) else "the given f"
    level = percent(float(1 - alpha))
    inflated = percent(float(1 - source.ball.working_alpha(alpha)))
    return f"rho {source.ball.rho:g} in {measure}, which inflates level {level} to {inflated}"


def _guarantee(source: Reweighting, alpha: Fraction) -> str:
    rho = source.ball.rho
    level = percent(float(1 - alpha))
    law = f"has moved by at most {rho:g} at every x" if rho else "has not moved"
    condition = f"If the law of the response given x {law}"
    if source.shift.debias:
        return (
            f"Asymptotic. {condition}, coverage tends to at least {level} if either the ratio or "
            "the model of the scores is right."
        )
    method = source.fitted.method
    if not method.holds_under_weights:
        return (
            f"Approximate. {condition}, coverage is about {level}. No bound is proven for "
            f"{method.name} with weights."
        )
    working = float(source.ball.working_alpha(alpha))
    guarantee = method.guarantee(working, len(source.fitted.calibration.scored))
    assert isinstance(guarantee, Guarantee)
    least = level
    if not guarantee.is_tight:
        miss = source.ball.worst_chance(np.array([min(1 - guarantee.least, 1.0)]))[0]
        least = f"{percent(1 - miss, 3)}, and about {level} in practice"
    if source.is_estimated:
        return f"Approximate. {condition}, coverage is at least {least}, less the ratio's error."
    return f"Exact. {condition}, and the ratio is the true one, coverage is at least {least}."
