"""The homeostasis diagnostic in words that a client could read, with what to do next."""

import textwrap
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.choices import why_refused
from conformal_stats.core.distribution import Bounds
from conformal_stats.core.ranks import miscoverage
from conformal_stats.display.summary import Block, Summary, Table, number, percent
from conformal_stats.errors import ConformalError, held_warnings, listing
from conformal_stats.fitting.fitted import FittedCall, update
from conformal_stats.fitting.source import source_of
from conformal_stats.formula import quote
from conformal_stats.homeostasis.checks import (
    FEWEST_ROWS,
    NO_SHIFT,
    RESPONSE_SHIFTED,
    RIGHT_MODEL,
    UNPROTECTED,
    Findings,
    Unfitted,
)
from conformal_stats.prediction.audit import describe_pvalue
from conformal_stats.shift.result import under_shift

# --------------------------------------------------------------------------------------------------
# The two paragraphs that matter most: how much coverage is lost, and what the verdict means.

# A loss is slight, and then grave, once the odds of a miss are this many times the level's.
_SLIGHT = 1.2
_GRAVE = 2.0
_NO_LOSS = "no loss to speak of"
_FEW_ROWS = 100
# The limits are not printed if more than this share of the rows lie beyond the fitted ones.
_MOST_UNFITTED = 0.1
_FAULTS = {
    "covariates": "the new rows have shifted",
    "model": "the model is wrong",
    "errors": "the errors depend on the predictors",
}


def headline(findings: Findings, expected: float, rows: int) -> str:
    """The coverage to expect, and how bad that is. It reassures only where nothing is in doubt."""
    level = findings.level
    if np.isnan(expected):
        return "The expected coverage is unknown, since no new row is complete."
    intervals = f"{percent(level)} intervals"
    if findings.verdict == RESPONSE_SHIFTED:
        observed = findings.observed.coverage
        return (
            f"The {intervals} cover {percent(observed, 3)} of the new responses: "
            f"{_loss(observed, level)}. From the predictors alone, {percent(expected, 3)} was "
            f"expected. {_unforeseen(findings.unfitted, rows)}"
        ).strip()
    unforeseen = _unforeseen(findings.unfitted, rows)
    verb = "would" if unforeseen else "will"
    text = f"the {intervals} {verb} cover {percent(expected, 3)} of these rows"
    if not findings.is_from_record:
        text = f"If the reference is right, {text}"
    else:
        text = f"Going by the held-out misses, {text}"
        if (findings.unfitted.rows or 0) <= _MOST_UNFITTED * rows:
            lower, upper = findings.limits
            text += f" ({percent(lower, 3)} to {percent(upper, 3)})"
    failed = [name for name, check in findings.checks.items() if check.failed]
    loss = _loss(expected, level)
    if loss != _NO_LOSS or not (failed or unforeseen):
        text += f": {loss}."
    elif failed:
        text += f", but {_faults(failed)}."
    else:
        text += ", but that is a guess."
    sentences = [unforeseen, text, _blind_spot(findings), _thin_record(findings)]
    return " ".join(filter(None, sentences))


def _unforeseen(unfitted: Unfitted, rows: int) -> str:
    causes = []
    if unfitted.levels:
        causes.append(f"a new level of {listing(unfitted.levels, 'or', most=3)}")
    if unfitted.ranges:
        causes.append(
            f"a value outside the fitted range of {listing(unfitted.ranges, 'or', most=3)}"
        )
    if not causes:
        return ""
    which = f"the {rows:,} new rows"
    if unfitted.rows != rows:
        which = f"{'some' if unfitted.rows is None else number(unfitted.rows)} of {which}"
    return f"Coverage cannot be foreseen for {which}, given {' or '.join(causes)}."


def _blind_spot(findings: Findings) -> str:
    """Name what moved without the reference's knowing, unless responses have settled the matter."""
    moved = {name for names in findings.moved for name in names}
    unseen = [name for name in findings.unnamed if name in moved]
    if not unseen or findings.is_from_record or findings.observed.known >= _FEW_ROWS:
        return ""
    return (
        f"The reference knows nothing of the change in {listing(unseen, most=3)}, so the real "
        "coverage may be far lower."
    )


def _thin_record(findings: Findings) -> str:
    if findings.misses is None or findings.is_from_record:
        return ""
    return f"The record of misses is too thin to go by, with {findings.misses} of them."


def _loss(coverage: float, level: float) -> str:
    odds_ratio = (1 - coverage) / max(coverage, 1e-300) * level / (1 - level)
    if odds_ratio > _GRAVE:
        return "a grave loss"
    return "a slight loss" if odds_ratio > _SLIGHT else _NO_LOSS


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
        return f"Since {_causes(findings)}, nothing guarantees coverage under this shift."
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
    # With no failed check, the cause is a discrete response under a score that ignores its law.
    failed = [name for name in ("model", "errors") if findings.failed(name)] or ["errors"]
    return _faults(failed)


def _faults(failed: list[str]) -> str:
    *others, last = (_FAULTS[name] for name in failed)
    return f"{', '.join(others)} and {last}" if others else last


# --------------------------------------------------------------------------------------------------
# What to do next, and what the calls that are advised would give.

_SEED = 1
# With more rows than this, fitted and new, the call takes too long to try for a summary.
_MOST_ROWS = 250_000


class Rescaling(NamedTuple):
    """A call that fits again with `scale="auto"`, and how its intervals would do on the new rows.

    `coverage` is that of its held-out rows, once they are weighted to match the new ones. `width`
    is its median width over that of the reweighted intervals.
    """

    call: str
    coverage: float
    width: float


class Remedy(NamedTuple):
    """A call to `under_shift`, and the share of the new rows that it leaves `unbounded`.

    That is NaN if the call was not tried.
    """

    call: str
    unbounded: float
    rescaling: Rescaling | None = None

    def state(self) -> tuple[Any, ...]:
        return self.call, self.unbounded, *(self.rescaling or ())

    @classmethod
    def from_state(cls, call: str, unbounded: float, *rescaling: Any) -> "Remedy":
        return cls(call, unbounded, Rescaling(*rescaling) if rescaling else None)


def wants_reweighting(findings: Findings) -> bool:
    return findings.failed("covariates") and findings.verdict not in (RIGHT_MODEL, RESPONSE_SHIFTED)


def try_reweighting(fitted: FittedCall, findings: Findings, new: pd.DataFrame) -> Remedy | None:
    """Reweight for all that moved, or failing that for the fit's own terms."""
    if why_refused("under_shift", fitted.choices):
        return None
    predictors = [str(name) for name in fitted.design.predictors]
    moved = [name for names in findings.moved for name in names]
    ratios: list[str | None] = [None]
    if not set(moved) <= set(predictors):
        terms = [quote(name) for name in dict.fromkeys(predictors + moved)]
        ratios.insert(0, "~ " + " + ".join(terms))
    for ratio in ratios:
        try:
            return _reweight(fitted, new, ratio, findings.level)
        except ConformalError:
            # The user would get the same refusal, as for a level that only the new rows have.
            continue
    return None


def _reweight(fitted: FittedCall, new: pd.DataFrame, ratio: str | None, level: float) -> Remedy:
    arguments = ["new"]
    if ratio is not None:
        arguments.append(f"ratio={ratio!r}")
    seed = fitted.call.seed
    if seed is None:
        seed = _SEED
        arguments.append(f"seed={seed}")
    call = f"fit.under_shift({', '.join(arguments)})"
    if len(fitted.y) + len(new) > _MOST_ROWS:
        # Without a target it costs little, and still refuses a fit that it cannot serve.
        under_shift(fitted, seed=seed)
        return Remedy(call, np.nan)
    with held_warnings():
        shifted = under_shift(fitted, new, ratio=ratio, seed=seed)
        reweighting = source_of(shifted)
        distribution = reweighting.distribution(reweighting.read(reweighting.default_frame))
        bounds = distribution.interval(miscoverage(level), None)
        rescaling = _rescale(reweighting, new, bounds, miscoverage(level), seed)
    return Remedy(call, float(bounds.unbounded.mean()), rescaling)


def _rescale(
    reweighting: Any, new: pd.DataFrame, reweighted: Bounds, alpha: Fraction, seed: int
) -> Rescaling | None:
    fitted = reweighting.fitted
    if fitted.call.scale == "auto" or fitted.call.learner is not None or fitted.family.has_labels:
        return None
    changes: dict[str, Any] = {"scale": "auto"}
    if fitted.call.method is not None and fitted.calibration.partition is None:
        changes["method"] = "cv+"
    if fitted.call.seed is None:
        changes["seed"] = seed
    rescaled = update(fitted, None, changes)
    covered = rescaled.distribution(None).interval(alpha, None).covers(rescaled.scored_y)
    widths = rescaled.distribution(rescaled.read(new).rows).interval(alpha, None).widths
    arguments = ", ".join(f"{name}={value!r}" for name, value in changes.items())
    return Rescaling(
        call=f"fit.update({arguments})".replace("'", '"'),
        coverage=float(np.average(covered, weights=reweighting.relative_ratios())),
        width=float(np.median(widths) / (np.median(reweighted.widths) + 1e-300)),
    )


def next_steps(fitted: FittedCall, findings: Findings, remedy: Remedy | None) -> str:
    """The summary's last paragraph, which is empty if nothing needs doing."""
    if findings.verdict == RESPONSE_SHIFTED:
        text = (
            'Next: Calibrate on rows like these, as with fit.update(method="split", '
            "calibration=new), or fit to them."
        )
        if why_refused("under_shift", fitted.choices):
            return text
        return (
            f"{text} If they are too few, fit.under_shift().required_rho(new) finds the radius "
            "that would have covered them."
        )
    steps = []
    if not findings.has_new:
        steps.append("Pass the new rows, as fit.homeostasis(new), to test them for a shift.")
    if findings.unnamed:
        steps.append(
            f"The scores are related to {listing(findings.unnamed, most=3)}, which neither formula "
            "has: consider a `reference` that does."
        )
    if findings.failed("model"):
        has_shifted = findings.failed("covariates")
        gain = "may restore coverage" if has_shifted else "would narrow the intervals"
        nearer = (
            f"with {listing(findings.omitted, most=3)}"
            if findings.omitted
            else "nearer the reference"
        )
        steps.append(f"A formula {nearer} {gain}.")
    if wants_reweighting(findings):
        steps += _better_fits(fitted, findings)
        steps.append(_reweighting(remedy))
        if remedy is not None and remedy.rescaling is not None:
            steps.append(_rescaling(remedy.rescaling, remedy.unbounded, findings.level))
    return " ".join(["Next:", *steps]) if steps else ""


def _better_fits(fitted: FittedCall, findings: Findings) -> list[str]:
    family = fitted.family
    steps = []
    is_uneven = family.discrete or (family.power > 0 and not fitted.score.uses_variance)
    if is_uneven and fitted.call.score not in (None, family.default_score):
        steps.append(f'score="{family.default_score}" lets each interval follow its own mean.')
    elif findings.failed("errors") and not findings.unnamed and not family.has_labels:
        steps.append("`scale` lets the width follow the spread.")
    return steps


def _reweighting(remedy: Remedy | None) -> str:
    if remedy is None:
        return "Responses from rows like these would settle it."
    if np.isnan(remedy.unbounded):
        return f"Try {remedy.call}, which reweights the scores, and warns if the overlap is poor."
    share = percent(remedy.unbounded, 2)
    if remedy.unbounded > 0.5:
        return (
            f"There is too little overlap to reweight: {remedy.call} leaves {share} of the new "
            "rows unbounded. Get responses from rows like these."
        )
    text = f"{remedy.call} reweights the scores to match the new rows in its terms"
    if remedy.unbounded == 0:
        return f"{text}."
    return f"{text}, and leaves {share} of them unbounded."


def _rescaling(rescaling: Rescaling, unbounded: float, level: float) -> str:
    text = f"{rescaling.call} would cover about {percent(rescaling.coverage, 2)} of them"
    if unbounded > 0.5:
        return f"{rescaling.call} gives bounded intervals, but only responses can check them."
    if rescaling.coverage < level - (1 - level) / 3:
        return f"{text}, so reweighting would do better."
    if rescaling.width > 1 and unbounded < 0.05:
        return f"{text}, but with wider intervals, so reweighting would do better."
    gain = "narrower" if rescaling.width <= 1 else "bounded"
    return f"{text}, with {gain} intervals, so it would do better. It can be reweighted too."


# --------------------------------------------------------------------------------------------------
# The homeostasis diagnostic, in words that a client could read.

_QUESTIONS = {
    "covariates": "new rows like the fitted ones",
    "model": "formula as good as the reference",
    "errors": "spread of errors free of x",
    "response": "new responses covered as expected",
}
_MOST_MOVED = 4
# A formula is cut to fit on its line.
_LONGEST_FORMULA = 76


def checks_table(findings: Findings) -> pd.DataFrame:
    lines = {
        name: {"statistic": check.statistic, "pvalue": check.pvalue, "passed": check.passed}
        for name, check in findings.checks.items()
    }
    return pd.DataFrame.from_dict(lines, "index")


def summarise(
    fitted: FittedCall,
    findings: Findings,
    *,
    expected: float,
    rows: int,
    sample: pd.DataFrame,
    misses: Floats | None,
    remedy: Remedy | None,
) -> Summary:
    """Report on one screen, with the worst first: the coverage to expect, why, and what to do.

    `sample` holds some or all of the table's complete `rows`. Without a mean there are no `misses`.
    """
    checks = checks_table(findings).assign(asks=pd.Series(_QUESTIONS))
    blocks: list[Block] = [
        headline(findings, expected, rows),
        _findings(findings, min(rows, len(fitted.y))),
        next_steps(fitted, findings, remedy),
        _account(fitted, findings, sample.dropna(), misses, rows),
        Table("checks", "Checks, at the 1% level", checks, most_rows=0),
        _breakdown(findings, sample, rows),
    ]
    return Summary("Homeostasis", blocks)


def _findings(findings: Findings, rows: int) -> dict[str, str]:
    checks = sorted(findings.checks.items(), key=lambda each: np.nan_to_num(each[1].pvalue))
    failed = [f"{name} ({describe_pvalue(check.pvalue)})" for name, check in checks if check.failed]
    untested = [name for name, check in checks if not check.was_run]
    passed = [name for name, check in checks if check.passed]
    outcomes = {"Failed": failed, "Not tested, and so not passed": untested, "Passed": passed}
    lines = {
        "Verdict": f"{findings.verdict}. {explain_verdict(findings, rows)}",
        "What moved": _moved(findings.moved),
        "Checks": " ".join(
            f"{word}: {', '.join(names)}." for word, names in outcomes.items() if names
        ),
    }
    return {label: text for label, text in lines.items() if text}


def _account(
    fitted: FittedCall, findings: Findings, sample: pd.DataFrame, misses: Floats | None, rows: int
) -> dict[str, str]:
    """The bias and its price, and what they were measured against."""
    lines = {}
    if misses is None:
        lines["Bias"] = "Labels have no mean, so there is no bias or shift to show."
    elif len(sample):
        lines["Bias"] = _cancellation(findings, sample, misses)
    if rows:
        lines["Mean size" if fitted.family.discrete else "Mean width"] = _cost(findings)
    reference = findings.reference
    if not findings.reference_given:
        reference = "the default, which adds curves"
        if findings.omitted:
            reference += f" and {listing(findings.omitted, most=1)}"
    return lines | {
        "Formula": textwrap.shorten(fitted.formula, _LONGEST_FORMULA, placeholder=" ..."),
        "Reference": textwrap.shorten(reference, _LONGEST_FORMULA, placeholder=" ..."),
        "Rows": _rows(findings, rows),
    }


def _rows(findings: Findings, rows: int) -> str:
    left_out = findings.left_out
    text = f"{rows:,} new" if findings.has_new else f"{rows:,} fitted"
    if any(left_out):
        counts = f"{left_out.fitted:,} fitted"
        if findings.has_new:
            counts += f", {left_out.new:,} new"
        text += f" (left out for missing values: {counts})"
    observed = findings.observed
    if observed.known:
        text += f"; coverage {percent(observed.coverage, 3)} observed in {observed.known:,} rows"
    return text


def _moved(moved: list[list[str]]) -> str:
    if not moved:
        return ""
    names = [repr(own[0]) if len(own) == 1 else f"the link of {listing(own)}" for own in moved]
    text = ", ".join(names[:_MOST_MOVED])
    if len(names) > _MOST_MOVED:
        text += f", and {len(names) - _MOST_MOVED} more"
    return text


def _breakdown(findings: Findings, sample: pd.DataFrame, rows: int) -> Table:
    statistics = sample.dropna().describe(percentiles=[0.05, 0.95])
    table = statistics.T[["mean", "std", "5%", "95%"]]
    # Rounding error is no bias.
    table = table.mask(table.abs() < 1e-7 * np.fmin(findings.noise, 1), 0.0)
    which = "these rows" if len(sample) == rows else f"{len(sample):,} evenly spaced rows"
    return Table("breakdown", f"Over {which}", table, most_rows=0)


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
        f"{number(bias, 3)} in a typical row, beside shifts of "
        f"{number(_root_mean_square(misses), 3)} and noise of {number(findings.noise, 3)}. The "
        f"shifts {outcome} it: −bias lies within their central {percent(findings.level)} for "
        f"{percent(inside, 3)} of these rows."
    )


def _cost(findings: Findings) -> str:
    text = f"{number(findings.width)}, against the reference's {number(findings.reference_width)}"
    if not np.isfinite(findings.widening):
        return f"{text}."
    return f"{text}: {findings.widening:.2f} times as wide."
