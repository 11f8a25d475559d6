"""The two paragraphs that matter most: how much coverage is lost, and what the verdict means."""

import numpy as np

from conformal_stats.display.numbers import percent
from conformal_stats.errors import listing
from conformal_stats.homeostasis.checks import FEWEST_ROWS
from conformal_stats.homeostasis.findings import (
    NO_SHIFT,
    RESPONSE_SHIFTED,
    RIGHT_MODEL,
    UNPROTECTED,
    Findings,
)

# A loss is slight, and then grave, once the odds of a miss are this many times the level's.
_SLIGHT = 1.2
_GRAVE = 2.0
_FEW_ROWS = 100


def headline(findings: Findings, expected: float) -> str:
    """The coverage to expect, and how bad that is."""
    level = findings.level
    if np.isnan(expected):
        return "The expected coverage is unknown, since no new row is complete."
    text = (
        f"If the reference is right, the {percent(level)} intervals will cover "
        f"{percent(expected, 3)} of these rows: {_loss(expected, level)}."
    )
    if findings.verdict != RESPONSE_SHIFTED:
        return text + _blind_spot(findings)
    observed = findings.observed.coverage
    return (
        f"The {percent(level)} intervals cover {percent(observed, 3)} of the new responses: "
        f"{_loss(observed, level)}. From the predictors alone, {percent(expected, 3)} was expected."
    )


def _blind_spot(findings: Findings) -> str:
    """Name what moved without the reference's knowing, unless responses have settled the matter."""
    moved = {name for names in findings.moved for name in names}
    unseen = findings.constant + [name for name in findings.unnamed if name in moved]
    if not unseen or findings.observed.known >= _FEW_ROWS:
        return ""
    return (
        f" But it knows nothing of the change in {listing(unseen, most=3)}, so the real coverage "
        "may be far lower."
    )


def _loss(coverage: float, level: float) -> str:
    odds_ratio = (1 - coverage) / max(coverage, 1e-300) * level / (1 - level)
    if odds_ratio > _GRAVE:
        return "a grave loss"
    return "a slight loss" if odds_ratio > _SLIGHT else "no loss to speak of"


def explain_verdict(findings: Findings, rows: int) -> str:
    """What the verdict means for coverage. `rows` is the size of the smaller sample."""
    if findings.verdict == RESPONSE_SHIFTED:
        return (
            "More responses are missed than the predictors can explain. So the response no longer "
            "follows them as it did, or the reference is wrong at these rows, as when it lacks "
            "something that moved. Reweighting for the same predictors cannot mend that."
        )
    if findings.verdict == NO_SHIFT:
        return _no_shift(findings, rows)
    if findings.verdict == UNPROTECTED:
        return f"The new rows have shifted. Since {_causes(findings)}, nothing guarantees coverage."
    if findings.verdict == RIGHT_MODEL:
        return (
            "The new rows have shifted, but the formula does as well as the reference, and no "
            "check finds a fault. If the reference is right, coverage holds in large samples."
        )
    if findings.failed("covariates"):
        return (
            "The new rows have shifted, so coverage now rests on the model being right. No check "
            "says otherwise, but that does not show it."
        )
    if not findings.has_new:
        return "There are no new rows, so there is no shift to test for."
    if not findings.variables:
        return "No variable could be tested: the formulas name none, and no other is shared."
    return f"A shift cannot be tested with under {FEWEST_ROWS} independent rows, fitted or new."


def _no_shift(findings: Findings, rows: int) -> str:
    text = (
        "No test tells the new rows from the fitted ones. If they are drawn alike, and the "
        "response still follows the predictors as it did, coverage holds whatever the model."
    )
    if findings.checks["covariates"].pvalue <= 0.05:
        return f"{text} But the test nearly failed, so go by the expected coverage."
    if rows < _FEW_ROWS:
        return f"{text} But with {rows} rows, only a large shift would show."
    return text


def _causes(findings: Findings) -> str:
    causes = []
    if findings.failed("model"):
        causes.append("the model is wrong")
    # With no failed check, the cause is a discrete response under a score that ignores its law.
    if findings.failed("errors") or not causes:
        causes.append("the errors depend on the predictors")
    return " and ".join(causes)
