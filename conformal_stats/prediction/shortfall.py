"""Words for intervals that the calibration rows were too few for."""

from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Mask
from conformal_stats.core.forecast import Bounds, Forecast
from conformal_stats.core.ranks import INTERVALS, rows_needed
from conformal_stats.display.numbers import percent
from conformal_stats.errors import listing
from conformal_stats.model.cases import Cases
from conformal_stats.model.reader import Reader
from conformal_stats.model.roles import Groups


def explain(
    reader: Reader, forecast: Forecast, cases: Cases, bounds: Bounds, alpha: Fraction, kind: str
) -> str:
    """Say why some intervals are unbounded or of another kind, and what would mend that."""
    working_alpha = forecast.rule.working_alpha(alpha)
    needed = rows_needed(working_alpha / INTERVALS[kind].tails)
    level = percent(float(1 - alpha))
    if working_alpha != alpha:
        level += f" (inflated by rho to {percent(float(1 - working_alpha))})"
    if needed == np.inf:
        return f"No number of rows bounds an interval at level {level}. Lower `rho` or the level."

    affected = bounds.unbounded if bounds.unbounded.any() else bounds.fell_back
    fewest = int(np.broadcast_to(forecast.atoms.independent, len(affected))[affected].min())
    if fewest >= needed:
        return (
            f"{int(affected.sum()):,} of {len(affected):,} intervals at level {level} are "
            f"unbounded: {_other_cause(forecast)}. Lower the level, or get data like those rows."
        )

    unit = "row" if cases.rows.clusters is None else "cluster"
    besides = f" besides the {unit} held out" if forecast.is_held_out else ""
    shortfall = (
        f"At level {level}, {kind} intervals need {needed:,} {forecast.units_name}, "
        f"and {_who_has(reader, cases, affected)} {fewest:,}{besides}."
    )
    if not bounds.unbounded.any():
        outcome = 'Symmetric intervals are given instead; interval="symmetric" asks for them'
        return f"{shortfall} {outcome}."
    has_labels = reader.family.has_labels
    outcome = "The sets rule out no label" if has_labels else "The bounds are infinite"
    return f"{shortfall} {outcome}. {_remedies(kind, fewest, alpha, working_alpha)}."


def _other_cause(forecast: Forecast) -> str:
    if np.any(forecast.atoms.own != 1):
        return "the calibration rows overlap them too little, so their own weight is too large"
    return forecast.rule.cause_of_unbounded


def _remedies(kind: str, fewest: int, alpha: Fraction, working_alpha: Fraction | float) -> str:
    tails = INTERVALS[kind].tails
    highest_level = np.floor(1e4 * (1 - tails / (fewest + 1)) + 1e-9) / 1e4
    remedies = ["Add rows"]
    if highest_level > 0 and working_alpha == alpha:
        remedies.append(f"lower the level to {highest_level:g} or less")
    if tails == 2 and fewest >= rows_needed(working_alpha):
        remedies.append('use interval="symmetric"')
    return ", or ".join(remedies)


def _who_has(reader: Reader, cases: Cases, affected: Mask) -> str:
    role = reader.roles.get("by")
    if not isinstance(role, Groups) or cases.rows.groups is None:
        return "there are"
    codes = np.unique(cases.rows.groups[affected])
    groups = []
    if codes[-1] >= 0:
        groups.append(listing(list(role.levels[codes[codes >= 0]])))
    if codes[0] < 0:
        groups.append("an unseen group")
    verb = "have as few as" if len(codes) > 1 else "has"
    return f"in by={reader.call.by!r}, {' and '.join(groups)} {verb}"
