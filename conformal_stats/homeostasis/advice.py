"""What to do next, and what the calls that are advised would give."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.core.distribution.numbers import Bounds
from conformal_stats.core.ranks import miscoverage
from conformal_stats.display.numbers import percent
from conformal_stats.errors import ConformalError, held_warnings, listing
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.fitting.source import source_of
from conformal_stats.fitting.updating import update
from conformal_stats.formula import quote
from conformal_stats.homeostasis.findings import RESPONSE_SHIFTED, RIGHT_MODEL, Findings
from conformal_stats.shift.result import under_shift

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


def try_reweighting(fitted: Fitted, findings: Findings, new: pd.DataFrame) -> Remedy | None:
    """Reweight for all that moved, or failing that for the fit's own terms."""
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


def _reweight(fitted: Fitted, new: pd.DataFrame, ratio: str | None, level: float) -> Remedy:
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


def next_steps(fitted: Fitted, findings: Findings, remedy: Remedy | None) -> str:
    """The summary's last paragraph, which is empty if nothing needs doing."""
    if findings.verdict == RESPONSE_SHIFTED:
        return (
            'Next: Calibrate on rows like these, as with fit.update(method="split", '
            "calibration=new), or fit to them. If they are too few, "
            "fit.under_shift().required_rho(new) finds the radius that would have covered them."
        )
    steps = []
    if not findings.has_new:
        steps.append("Pass the new rows, as fit.homeostasis(new), to test them for a shift.")
    if findings.unnamed:
        steps.append(
            f"The scores are related to {listing(findings.unnamed)}, which neither formula has: "
            "consider a `reference` that does."
        )
    if findings.failed("model"):
        has_shifted = findings.failed("covariates")
        gain = "may restore coverage" if has_shifted else "would narrow the intervals"
        steps.append(f"A formula nearer the reference {gain}.")
    if wants_reweighting(findings):
        steps += _better_fits(fitted, findings)
        steps.append(_reweighting(remedy))
        if remedy is not None and remedy.rescaling is not None:
            steps.append(_rescaling(remedy.rescaling, remedy.unbounded, findings.level))
    return " ".join(["Next:", *steps]) if steps else ""


def _better_fits(fitted: Fitted, findings: Findings) -> list[str]:
    family = fitted.family
    steps = []
    is_uneven = family.discrete or (family.power > 0 and not fitted.score.uses_variance)
    if is_uneven and fitted.call.score not in (None, family.default_score):
        steps.append(f'score="{family.default_score}" lets each interval follow its own mean.')
    elif findings.failed("errors") and not findings.unnamed and not family.has_labels:
        steps.append("`scale` lets the width follow the spread.")
    if not findings.reference_given and not findings.unnamed:
        steps.append("Name a `reference` with every variable that may matter.")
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
