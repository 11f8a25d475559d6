"""What every summary says of a fit's call and its guarantee."""

from fractions import Fraction

import numpy as np

from conformal_stats.core.methods.base import Guarantee
from conformal_stats.display.numbers import percent
from conformal_stats.fitting.fitted import Fitted

_TRAINED_ELSEWHERE = "It assumes that the offset was not learned from these rows."
_SHOWN_ARGUMENTS = (
    "exposure",
    "weights",
    "frequency",
    "sampling",
    "trials",
    "bounds",
    "scale",
    "by",
    "cluster",
    "time",
    "series",
)


def describe_call(fitted: Fitted) -> dict[str, str]:
    """The labelled lines with which a summary opens."""
    lines = {"Formula": fitted.formula, "Family": fitted.family.describe(fitted.fit.family)}
    if learner := fitted.learner.describe():
        lines["Learner"] = learner
    given = fitted.call.given
    lines |= {name.capitalize(): str(given[name]) for name in _SHOWN_ARGUMENTS if name in given}

    method = [fitted.method.name, fitted.method.describe_score()]
    method += fitted.score.details()
    method += fitted.method.details(fitted.calibration)
    if fitted.procedure.is_random:
        method.append(f"seed {fitted.call.seed}")
    lines["Method"] = ", ".join(method)
    lines["Rows"] = fitted.method.describe_rows(fitted.calibration)
    if fitted.cases.rows.clusters is not None:
        lines["Rows"] += f", in {len(np.unique(fitted.cases.rows.clusters)):,} clusters"
    if dropped := len(fitted.frame) - len(fitted.y):
        lines["Rows"] += f" ({dropped:,} dropped for missing values)"
    return lines


def describe_guarantee(fitted: Fitted, alpha: Fraction) -> str:
    """What the fit's intervals promise, in words."""
    calibration = fitted.calibration
    pools = [calibration.pool]
    if calibration.groups is not None:
        pools = list(calibration.pool.parts(calibration.groups).values())
    guarantee = fitted.method.guarantee(float(alpha), min(pool.independent for pool in pools))
    if isinstance(guarantee, str):
        return guarantee
    if fitted.learns_nothing:
        guarantee = Guarantee(float(1 - alpha), premise=_TRAINED_ELSEWHERE)
    level = percent(float(1 - alpha))
    drawn = "rows" if fitted.call.cluster is None else "clusters"
    text = (
        f"If new {drawn} are drawn like these, {level} intervals cover with probability at least "
        f"{percent(np.maximum(guarantee.least, 0), 6)}"
    )
    if not guarantee.is_tight:
        text += f", and about {level} in practice"
    text += f", whether or not the model is right. That is an average {_average_over(fitted)}."
    if fitted.call.sampling is not None:
        text += _of_a_survey(fitted)
    elif fitted.call.cluster is not None:
        text += " Each cluster counts alike, whatever its size, and every new row is taken to be"
        text += " from a new one."
    if fitted.new_levels is not None:
        text += (
            " A row at a fitted level of a random term is calibrated by rows. One at a new "
            "level gets the effect 0, and is calibrated by leaving out whole levels."
        )
    return f"{text} {guarantee.premise}".strip()


def _of_a_survey(fitted: Fitted) -> str:
    text = " It is for the population that the weights stand for."
    if fitted.call.cluster is not None or not fitted.method.holds_under_weights:
        text += " Under weights it is proven only for split and jackknife+, without clusters."
    return text


def _average_over(fitted: Fitted) -> str:
    by = fitted.call.by
    if by is None and fitted.call.sampling is not None:
        return "over rows"
    if by is None:
        return "over rows" if fitted.call.cluster is None else "over the rows of a new cluster"
    if "by" in fitted.reader.sides:
        return f"under any weighting of the rows that is linear in {by!r} and never negative"
    return f"within each group of {by!r}"
