"""Intervals as users get them: tables, warnings about unbounded ends, and their record."""

from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core import coverage
from conformal_stats.core.forecast import Bounds, Forecast
from conformal_stats.core.ranks import INTERVALS, rows_needed
from conformal_stats.display.summary import percent
from conformal_stats.errors import check_choice, listing, warn
from conformal_stats.model.cases import Cases
from conformal_stats.model.reader import Reader
from conformal_stats.model.roles import Groups


def check_interval(forecast: Forecast, interval: str | None) -> str | None:
    if interval is None:
        return None
    check_choice("interval", interval, INTERVALS)
    if forecast.rule.kinds is not None and interval not in forecast.rule.kinds:
        forecast.rule.require_distribution(f"interval={interval!r}")
    return interval


def warned_bounds(
    reader: Reader, forecast: Forecast, cases: Cases, alpha: Fraction, interval: str | None
) -> Bounds:
    """Build intervals, and warn where the calibration rows were too few for them."""
    bounds = forecast.interval(alpha, check_interval(forecast, interval))
    if bounds.fell_back.any() or bounds.unbounded.any():
        warn(_explain(reader, forecast, cases, bounds, alpha, interval or forecast.usual_kind))
    return bounds


def _explain(
    reader: Reader, forecast: Forecast, cases: Cases, bounds: Bounds, alpha: Fraction, kind: str
) -> str:
    working, tails = forecast.rule.working_alpha(alpha), INTERVALS[kind].tails
    counts = np.broadcast_to(forecast.atoms.independent, len(bounds.lower))
    needed, level = rows_needed(working / tails), percent(float(1 - alpha))
    if working != alpha:
        level += f" (inflated by rho to {percent(float(1 - working))})"
    affected = bounds.unbounded if bounds.unbounded.any() else bounds.fell_back
    fewest = int(counts[affected].min())
    if fewest >= needed:
        cause = "they share a level with a single fitted row, or the model has too many terms"
        if np.any(forecast.atoms.own != 1):
            cause = "the calibration rows overlap them too little, so their own weight is too large"
        return (
            f"{int(affected.sum()):,} of {len(counts):,} intervals at level {level} are "
            f"unbounded: {cause}. Lower the level, or get data like those rows."
        )
    if needed == np.inf:
        return f"No number of rows bounds an interval at level {level}. Lower `rho` or the level."
    short = (
        f"At level {level}, {kind} intervals need {needed:,} {forecast.units_name}, "
        f"and {_who_has(reader, cases, affected)} {fewest:,}"
        f"{' besides the row held out' if forecast.is_held_out else ''}."
    )
    if not bounds.unbounded.any():
        return f'{short} Symmetric intervals are given instead; interval="symmetric" asks for them.'
    highest = np.floor(1e4 * (1 - tails / (fewest + 1)) + 1e-9) / 1e4
    remedies = ["Add rows"]
    if highest > 0 and working == alpha:
        remedies.append(f"lower the level to {highest:g} or less")
    if kind == "equal-tailed" and fewest >= rows_needed(working):
        remedies.append('use interval="symmetric"')
    outcome = "The bounds are infinite"
    if reader.family.has_labels:
        outcome = "The sets rule out no label"
    return f"{short} {outcome}. {', or '.join(remedies)}."


def _who_has(reader: Reader, cases: Cases, affected: Floats) -> str:
    role = reader.roles.get("by")
    if not isinstance(role, Groups) or cases.rows.groups is None:
        return "there are"
    codes = np.unique(cases.rows.groups[affected])
    names = listing(list(role.levels[codes[codes >= 0]]))
    groups = " and ".join(filter(None, [names, "an unseen group" if codes[0] < 0 else ""]))
    return f"in by={reader.call.by!r}, {groups} {'have as few as' if len(codes) > 1 else 'has'}"


def set_columns(reader: Reader, bounds: Bounds) -> dict[str, Floats]:
    """`lower` and `upper`, with `size` and `labels` where the family has them."""
    lower, upper = bounds.lower, bounds.upper
    columns = {"lower": lower, "upper": upper}
    if bounds.discrete:
        columns["size"] = bounds.widths
    if reader.design.labels is not None:
        no, yes = reader.design.labels
        sets = np.fromiter([(no,), (no, yes), (yes,)], dtype=object)
        columns["labels"] = sets[(lower + upper).astype(np.intp)]
    return columns


def record(
    bounds: Bounds,
    y: Floats,
    alpha: Fraction,
    crps: Floats | None,
    groups: tuple[Ints, pd.Index] | None = None,
) -> pd.DataFrame:
    """Coverage, width and scores, overall or for each group of some codes."""
    codes, index = groups or (np.zeros(len(y), dtype=np.intp), pd.Index(["all"]))
    n = np.bincount(codes, minlength=len(index))
    present, lower, upper = n > 0, bounds.lower, bounds.upper

    def total(values: Any) -> Floats:
        return np.bincount(codes, values, len(index))[present]

    n, covered = n[present], total(bounds.covers(y))
    limits = coverage.exact_limits(covered, n)
    columns = {
        "n": n,
        "coverage": covered / n,
        "coverage_lower": limits[0],
        "coverage_upper": limits[1],
        "width": total(bounds.widths) / n,
        "interval_score": total(coverage.interval_scores(lower, upper, y, float(alpha))) / n,
        "crps": np.nan if crps is None else total(crps) / n,
    }
    return pd.DataFrame(columns, index[present])
