"""The homeostasis diagnostic, in words that a client could read."""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.display.numbers import number, percent
from conformal_stats.display.summary import Block, Summary, Table
from conformal_stats.errors import listing
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.homeostasis.advice import Remedy, next_steps
from conformal_stats.homeostasis.findings import Findings
from conformal_stats.homeostasis.wording import explain_verdict, headline

_QUESTIONS = {
    "covariates": "new rows like the fitted ones",
    "model": "formula as good as the reference",
    "errors": "spread of errors free of x",
    "response": "new responses covered as expected",
}
_MOST_MOVED = 10


def checks_table(findings: Findings) -> pd.DataFrame:
    lines = {
        name: {"statistic": check.statistic, "pvalue": check.pvalue, "passed": check.passed}
        for name, check in findings.checks.items()
    }
    return pd.DataFrame.from_dict(lines, "index")


def summarise(
    fitted: Fitted,
    findings: Findings,
    *,
    chances: Floats,
    sample: pd.DataFrame,
    misses: Floats | None,
    remedy: Remedy | None,
) -> Summary:
    """Report the coverage to expect, the checks, the breakdown and the next steps.

    `sample` holds some or all lines of the table. Without a mean, there are no `misses`.
    """
    expected = float(chances.mean()) if len(chances) else np.nan
    checks = checks_table(findings).assign(asks=pd.Series(_QUESTIONS))
    blocks: list[Block] = [
        headline(findings, expected),
        _facts(fitted, findings, expected, len(chances)),
        explain_verdict(findings, min(len(chances), len(fitted.y))),
        _moved(findings.moved),
        _constant(findings.constant),
        Table("checks", "Checks, at the 1% level", checks),
        _untested(findings),
        _breakdown(findings, sample, len(chances)),
    ]
    if misses is None:
        blocks.append("Labels have no mean, so there is no bias or shift to show.")
    elif len(sample.dropna()):
        blocks.append(_cancellation(findings, sample.dropna(), misses))
    if len(chances):
        blocks.append(_cost(findings, "size" if fitted.family.discrete else "width"))
    if not findings.reference_given:
        blocks.append(
            "The default reference only lets the formula's own predictors bend. An omitted "
            "variable is seen only if a reference names it."
        )
    blocks.append(next_steps(fitted, findings, remedy))
    return Summary("Homeostasis", blocks)


def _facts(fitted: Fitted, findings: Findings, expected: float, rows: int) -> dict[str, str]:
    coverage = f"{percent(expected, 3)} expected" if rows else "unknown"
    observed = findings.observed
    if observed.known:
        coverage += f", {percent(observed.coverage, 3)} observed in {observed.known:,} rows"
    reference = findings.reference
    if not findings.reference_given:
        reference += " (the default)"
    return {
        "Formula": fitted.formula,
        "Reference": reference,
        "Rows": _rows(findings, rows),
        "Coverage": f"{coverage}, at level {percent(findings.level)}",
        "Verdict": findings.verdict,
    }


def _rows(findings: Findings, rows: int) -> str:
    left_out = findings.left_out
    text = f"{rows:,} new" if findings.has_new else f"{rows:,} fitted"
    if not any(left_out):
        return text
    counts = f"{left_out.fitted:,} fitted"
    if findings.has_new:
        counts += f", {left_out.new:,} new"
    return f"{text} (left out for missing values: {counts})"


def _moved(moved: list[list[str]]) -> str:
    if not moved:
        return ""
    names = [repr(own[0]) if len(own) == 1 else f"the link of {listing(own)}" for own in moved]
    text = ", ".join(names[:_MOST_MOVED])
    if len(names) > _MOST_MOVED:
        text += f", and {len(names) - _MOST_MOVED} more"
    return f"What moved: {text}."


def _constant(names: list[str]) -> str:
    if not names:
        return ""
    return (
        f"Constant in the fitted rows, and different in the new ones: {listing(names, most=10)}. "
        "Nothing can be learned of such a column's effect, so the expected coverage and the "
        "verdict take it to have none. Only new responses can show otherwise."
    )


def _untested(findings: Findings) -> str:
    sentences = []
    untested = [name for name, check in findings.checks.items() if not check.was_run]
    if untested:
        sentences.append(f"Not tested, and so not passed: {', '.join(untested)}.")
    if "errors" not in findings.checks:
        sentences.append("Labels have no spread apart from their chances, so none is checked.")
    return " ".join(sentences)


def _breakdown(findings: Findings, sample: pd.DataFrame, rows: int) -> Table:
    statistics = sample.dropna().describe(percentiles=[0.05, 0.95])
    table = statistics.T[["mean", "std", "5%", "95%"]]
    # Rounding error is no bias.
    table = table.mask(table.abs() < 1e-7 * np.fmin(findings.noise, 1), 0.0)
    which = "these rows" if len(sample) == rows else f"{len(sample):,} evenly spaced rows"
    return Table("breakdown", f"Over {which}", table)


def _root_mean_square(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _cancellation(findings: Findings, sample: pd.DataFrame, misses: Floats) -> str:
    bias = _root_mean_square(sample["bias"].to_numpy())
    if bias <= 1e-6 * findings.noise:
        return "The formula can follow the reference exactly, so it has no bias to offset."
    alpha = 1 - findings.level
    inside = sample["percentile"].between(alpha / 2, 1 - alpha / 2).mean()
    by_chance = max(0.02, 2 * np.sqrt(alpha / len(sample)))
    outcome = "offset" if 1 - inside <= 2 * alpha + by_chance else "do not offset"
    return (
        f"The model misses the reference's mean by {number(bias, 3)} in a typical row (the bias), "
        f"beside noise of {number(findings.noise, 3)}. The calibration rows were missed too, and "
        "their scores hand those misses back as shifts, of typical size "
        f"{number(_root_mean_square(misses), 3)}. For {percent(inside, 3)} of these rows, −bias "
        f"lies within the central {percent(findings.level)} of the shifts, so the shifts "
        f"{outcome} the bias."
    )


def _cost(findings: Findings, measure: str) -> str:
    text = (
        f"The intervals' mean {measure} is {number(findings.width)}, against "
        f"{number(findings.reference_width)} for the reference"
    )
    if not np.isfinite(findings.widening):
        return f"{text}."
    return f"{text}: {findings.widening:.2f} times as wide."
