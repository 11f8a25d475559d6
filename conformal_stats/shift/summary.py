"""The summary of a shifted fit, and the balance that its weights achieve."""

from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from conformal_stats.core.scores.model import MAIN
from conformal_stats.display.summary import Summary, Table, number, percent
from conformal_stats.errors import listing
from conformal_stats.formula import quote
from conformal_stats.regression.summary import describe_call
from conformal_stats.shift.balance import clear_gaps, moments
from conformal_stats.shift.reweighting import FOLDS, Reweighting
from conformal_stats.shift.variables import Variables, encode, telling_columns

if TYPE_CHECKING:
    from conformal_stats.shift.result import ShiftedFit

# Enough rows to see a clear gap.
_ROWS = 20_000
_NAMES = {
    "CP": "split conformal prediction, unchanged",
    "WCP": "weighted for a shift in the predictors",
    "RCP": "robust to a shift in the response",
    "WRCP": "weighted for the predictors, and robust for the response",
    "D-WCP": "weighted for the predictors, and debiased",
    "D-WRCP": "weighted, robust and debiased",
}


class Balance:
    """The target against the calibration rows, and what the user should be warned of."""

    def __init__(self, weights: Reweighting) -> None:
        self.table: pd.DataFrame | None = None
        self.cautions: list[str] = []
        fitted, frame, cases = weights.fitted, weights.target, weights.target_cases
        self._check_overlap(weights)
        if frame is None or cases is None or len(cases.rows) == 0:
            return
        old = fitted.scored_positions
        new, thin = np.flatnonzero(cases.complete), slice(None, None, len(old) // _ROWS + 1)
        names = telling_columns(fitted, frame, weights.ratio_features.columns)
        samples = (fitted.frame, old[thin]), (frame, new[:: len(new) // _ROWS + 1])
        variables, ratios = encode(fitted, names, *samples), weights.relative()[thin] + 1e-300
        source, target = np.split(variables.values, [len(ratios)])
        found = {
            "target": moments(target),
            "source": moments(source),
            "weighted": moments(source, ratios),
        }
        columns = {
            f"{sample}_{name}": values[moment]
            for moment, name in enumerate(("mean", "sd"))
            for sample, values in found.items()
        }
        self.table = pd.DataFrame(columns, variables.labels)
        if not self.cautions:
            self._check_gaps(weights, variables, *clear_gaps(found["weighted"], found["target"]))

    def _check_overlap(self, weights: Reweighting) -> None:
        pool, cases = weights.pools[MAIN], weights.target_cases
        rows, effective = len(pool.masses), pool.effective_size
        heavy = cases is not None and len(cases.rows) > 0
        heavy = heavy and np.median(weights.relative(cases)) > max(rows / 20, 10)
        if heavy or effective < min(rows / 10, 100):
            self.cautions.append(
                f"The source overlaps the target poorly: its {rows:,} calibration rows are worth "
                f"{effective:.1f} once weighted. Expect wide or unbounded intervals. Only "
                "responses from rows like the target's can mend that."
            )

    def _check_gaps(
        self, weights: Reweighting, variables: Variables, means: np.ndarray, spreads: np.ndarray
    ) -> None:
        spreads = spreads & variables.numeric
        names = variables.names
        moved = [names[owner] for owner in np.unique(variables.owners[means | spreads])]
        if not moved:
            return
        used = [*weights.fitted.design.predictors, *weights.ratio_features.columns]
        terms = [quote(name) for name in dict.fromkeys([*used, *moved])]
        terms += [
            f"ns({quote(names[owner])}, df=4)" if not wide else f"I({quote(names[owner])}^2)"
            for owner, wide, off in zip(variables.owners, spreads, means, strict=True)
            if wide or (off and names[owner] in weights.fitted.design.numeric_predictors)
        ]
        self.cautions.append(
            f"After weighting, the source still differs clearly from the target in "
            f"{listing(moved)}, so coverage may be off. Try ratio={'~ ' + ' + '.join(terms)!r}."
        )


def _ratio(weights: Reweighting) -> str:
    if not weights.estimated:
        return "known" if weights.known else "1, so the predictors are taken not to shift"
    learner = "logistic regression on the fit's terms"
    if isinstance(weights.ratio, str):
        learner = f"logistic regression on {weights.ratio}"
    elif weights.ratio is not None:
        learner = type(weights.ratio).__name__
    return f"estimated by {learner}, cross-fitted in {FOLDS} folds with seed {weights.seed}"


def _guarantee(weights: Reweighting, rho: float, level: str) -> str:
    law = f"has moved by at most {rho:g} at every x" if rho else "has not moved"
    condition = f"If the law of the response given x {law}"
    if weights.debias:
        return (
            f"Asymptotic. {condition}, coverage tends to at least {level} if either the ratio or "
            "the model of the scores is right."
        )
    if weights.estimated:
        return f"Approximate. {condition}, coverage is {level} or more, less the ratio's error."
    return f"Exact. {condition}, and the ratio is the true one, coverage is at least {level}."


def summarise(shifted: "ShiftedFit", alpha: Fraction) -> Summary:
    weights, rho, level = shifted._weights, shifted._ball.rho, float(1 - alpha)
    divergence = shifted._divergence if isinstance(shifted._divergence, str) else "the given f"
    rows = len(weights.pools[MAIN].masses)
    inflated = percent(shifted.inflated_level(level))
    radius = f"rho {rho:g} in {divergence}, which inflates level {percent(level)} to {inflated}"
    facts = {
        "Shift": f"{shifted._name}: {_NAMES[shifted._name]}",
        "Ratio": _ratio(weights),
        "Weights": f"effective size {shifted.effective_size:,.0f} of {rows:,}; "
        f"KL divergence of the predictors {number(shifted.covariate_divergence, 3)}",
        "Radius": radius if rho else "0, so the level is not inflated",
    }
    if (cases := weights.target_cases) is not None and len(cases.rows):
        unbounded = shifted._forecast(cases).interval(alpha, None).unbounded.mean()
        facts["Target"] = f"{len(cases.rows):,} rows, {percent(unbounded, 3)} of them unbounded"
    facts["Guarantee"] = _guarantee(weights, rho, percent(level))
    balance = shifted._balance
    table = "" if balance.table is None else Table("balance", "Balance", balance.table)
    return Summary(
        "Conformal fit under shift",
        [describe_call(weights.fitted) | facts, table, *balance.cautions],
    )
