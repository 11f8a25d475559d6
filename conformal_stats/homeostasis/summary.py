"""The homeostasis diagnostic, in words that a student can follow."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.display.summary import Summary, Table, number, percent
from conformal_stats.errors import listing
from conformal_stats.homeostasis.checks import FEWEST_ROWS, SIZE
from conformal_stats.model.fitted import Fitted

_QUESTIONS = {
    "covariates": "new rows like the fitted ones",
    "model": "formula as good as the reference",
    "errors": "spread of errors free of x",
}


def summarise(
    fitted: Fitted, facts: dict[str, Any], table: pd.DataFrame, checks: pd.DataFrame, ratio: float
) -> Summary:
    failed = {name for name in checks.index if checks.loc[name, "pvalue"] <= SIZE}
    coverage = f"{percent(table['coverage'].mean(), 3) if len(table) else 'none'} expected"
    if facts["observed"][1]:
        covered, known = facts["observed"]
        coverage += f", {percent(covered / known, 3)} observed in {known:,} rows"
    rows = f"{len(table):,} {'new' if facts['has_new'] else 'fitted'}"
    if any(facts["left_out"]):
        old, new = facts["left_out"]
        rows += f" (left out for missing values: {old:,} fitted"
        rows += f", {new:,} new)" if facts["has_new"] else ")"
    head = {
        "Formula": fitted.formula,
        "Reference": facts["reference"] + ("" if facts["reference_given"] else " (the default)"),
        "Rows": rows,
        "Coverage": f"{coverage}, at level {percent(facts['level'])}",
        "Verdict": facts["verdict"],
    }
    breakdown = table.describe(percentiles=[0.05, 0.95]).T[["mean", "std", "5%", "95%"]]
    # Rounding error is no bias.
    breakdown = breakdown.mask(breakdown.abs() < 1e-7 * min(facts["noise"], 1), 0.0)
    untested = list(checks.index[checks["pvalue"].isna()])
    return Summary(
        "Homeostasis",
        [
            head,
            Table("breakdown", "Over these rows", breakdown),
            *(_cancellation(fitted, facts, table, ratio) if len(table) else []),
            Table("checks", "Checks, at the 1% level", checks.assign(asks=pd.Series(_QUESTIONS))),
            f"Not tested, and so not passed: {', '.join(untested)}." if untested else "",
            _moved(facts["moved"]),
            _reading(fitted, facts, failed, len(table)),
            "" if facts["reference_given"] else _DEFAULT_REFERENCE,
            _next_steps(fitted, facts, failed),
        ],
    )


_DEFAULT_REFERENCE = (
    "The default reference only lets the formula's own predictors bend. An omitted variable is "
    "seen only if a reference names it."
)


def _cancellation(
    fitted: Fitted, facts: dict[str, Any], table: pd.DataFrame, ratio: float
) -> list[str]:
    size, noise = float(np.sqrt((table["bias"] ** 2).mean())), facts["noise"]
    cost = (
        f"The intervals' mean {'size' if fitted.family.discrete else 'width'} is "
        f"{number(facts['width'])}, against {number(facts['reference_width'])} for the reference"
        + (f": {ratio:.2f} times as wide." if np.isfinite(ratio) else ".")
    )
    if size <= 1e-6 * noise:
        return ["The formula can follow the reference exactly, so it has no bias to offset.", cost]
    tail = (1 - facts["level"]) / 2
    outside = ((table["percentile"] < tail) | (table["percentile"] > 1 - tail)).mean()
    chance = max(0.02, 2 * np.sqrt(2 * tail / len(table)))
    offset = "offset the bias" if outside <= 4 * tail + chance else "do not offset the bias"
    return [
        f"The model misses the reference's mean by {number(size, 3)} in a typical row (the bias), "
        f"beside noise of {number(noise, 3)}. The calibration rows were missed too, and their "
        f"scores hand those misses back as shifts, of typical size "
        f"{number(np.sqrt(np.mean(facts['shifts'] ** 2)), 3)}. For {percent(1 - outside, 3)} of "
        f"these rows, −bias lies within the central {percent(facts['level'])} of the shifts, so "
        f"the shifts {offset}.",
        cost,
    ]


def _moved(moved: list[list[str]]) -> str:
    names = [repr(own[0]) if len(own) == 1 else f"the link of {listing(own)}" for own in moved[:10]]
    more = f", and {len(moved) - 10} more" if len(moved) > 10 else ""
    return f"What moved: {', '.join(names)}{more}." if names else ""


def _reading(fitted: Fitted, facts: dict[str, Any], failed: set[str], rows: int) -> str:
    table = "In Table 1 of Xie and Zheng (2022), this is"
    if facts["verdict"] == "no shift detected":
        return (
            "No test tells the new rows from the fitted ones. If they are drawn alike, and y "
            f"still follows x as it did, coverage holds whatever the model. {table} the iid row."
            + _doubt(facts["checks"]["covariates"][1], min(rows, len(fitted.calibration.y)))
        )
    if "covariates" not in failed:
        if not facts["has_new"]:
            return "There are no new rows, so there is no shift to test for."
        if not facts["variables"]:
            return "No variable could be tested: the formulas name none, and no other is shared."
        return f"A shift cannot be tested with fewer than {FEWEST_ROWS} rows, fitted or new."
    model = "wrong model" if "model" in failed else "true model"
    varying = "errors" in failed or fitted.family.discrete
    cell = f"{table} the non-iid row with errors that {'depend on' if varying else 'are free of'} x"
    if facts["verdict"] == "undetermined":
        return (
            "The new rows have shifted, so coverage now rests on the model being right. No check "
            f"says otherwise, but that does not show it. {cell}, and the column is unknown."
        )
    if facts["verdict"] == "right model":
        return (
            "The new rows have shifted, but the formula does as well as the reference and its "
            "errors look alike at every x. If the reference is right, coverage holds in large "
            f"samples. {cell}, true model."
        )
    causes = ["the model is wrong"] * ("model" in failed) + ["the errors depend on x"] * varying
    return (
        f"The new rows have shifted, and {' and '.join(causes)}, so nothing guarantees coverage. "
        f"{cell}, {model}."
    )


def _doubt(pvalue: float, rows: int) -> str:
    if pvalue <= 0.05:
        return " But the test nearly failed, so go by the expected coverage."
    return f" But with {rows} rows, only a large shift would show." if rows < 100 else ""


def _next_steps(fitted: Fitted, facts: dict[str, Any], failed: set[str]) -> str:
    steps = []
    if not facts["has_new"]:
        steps.append("Pass the new rows, as fit.homeostasis(new), to test them for a shift.")
    if facts["unnamed"]:
        steps.append(
            f"The scores are related to {listing(facts['unnamed'])}, which neither formula has: "
            "consider a `reference` that does."
        )
    if "model" in failed:
        gain = "may restore coverage" if "covariates" in failed else "would narrow the intervals"
        steps.append(f"A formula nearer the reference {gain}.")
    if "covariates" in failed and facts["verdict"] != "right model":
        if fitted.family.power and not fitted.score.uses_variance and not fitted.family.has_labels:
            steps.append('score="pearson" lets the width follow the mean.')
        elif "errors" in failed and not facts["unnamed"]:
            steps.append("`scale` lets the width follow the spread.")
        if not facts["reference_given"] and not facts["unnamed"]:
            steps.append("Name a `reference` with every variable that may matter.")
        steps.append(_reweighting(fitted, facts["beyond_overlap"]))
    return " ".join(["Next:", *steps]) if steps else ""


def _reweighting(fitted: Fitted, beyond: float) -> str:
    if beyond > 0.5:
        return (
            "There is too little overlap for under_shift: reweighting would leave about "
            f"{percent(beyond, 2)} of the new rows unbounded. Get responses from rows like these."
        )
    changes = ['method="split"'] * (not fitted.method.has_one_model)
    changes += ["by=None"] * (fitted.call.by is not None)
    call = f"fit.update({', '.join(changes)})" if changes else "fit"
    return f"{call}.under_shift(new) reweights the scores to match the new rows" + (
        f", though about {percent(beyond, 2)} of them would be unbounded." if beyond > 0.01 else "."
    )
