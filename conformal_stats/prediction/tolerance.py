"""`confidence`, which turns a prediction interval into a tolerance interval."""

from dataclasses import replace
from typing import Any

from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.rules.tolerance import ToleranceRule
from conformal_stats.errors import ConformalError, check_probability
from conformal_stats.fitting.source import Source


def check_confidence(source: Source, confidence: Any) -> None:
    """Refuse a fit whose calibration scores are not independent draws under one model."""
    check_probability("confidence", confidence)
    fitted = source.fitted
    given = fitted.call.given
    obstacles = {f"`{name}`": name in given for name in ("time", "cluster", "sampling")} | {
        "a shifted fit": not source.has_held_out,
        "censored times": fitted.family.is_censored and not fitted.cases.rows.roles["events"].all(),
        "`by` as the response": fitted.reader.is_by_class,
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise ConformalError(
                f"`confidence` does not combine with {obstacle}, since the share that an interval "
                "holds then has no known law."
            )
    source.require_distribution("`confidence`")
    if not (fitted.method.has_one_model or fitted.learns_nothing):
        raise ConformalError(
            f'`confidence` needs method="split", and this fit is by {fitted.method.name}. '
            'Use fit.update(method="split", seed=1).'
        )


def with_confidence(source: Source, distribution: Distribution, confidence: float) -> Distribution:
    new_levels = source.fitted.new_levels
    rows = distribution.rows
    if new_levels is not None and rows is not None and new_levels.are_new(rows).any():
        raise ConformalError("`confidence` does not combine with a new level of a random term.")
    rule = ToleranceRule(confidence, distribution.atoms.count, distribution.rule.about_fit)
    return replace(distribution, rule=rule)
