"""What the summary of a fit with `time` shows in place of held-out coverage."""

from fractions import Fraction

import pandas as pd

from conformal_stats.core import coverage
from conformal_stats.core.ranks import rows_needed
from conformal_stats.display.numbers import percent
from conformal_stats.display.summary import Block, Table
from conformal_stats.forecasting.backtest import has_enough_scores
from conformal_stats.forecasting.timeline import Timeline

_HORIZONS = (1, 2, 3, 6, 12)


def coverage_by_horizon(timeline: Timeline, alpha: Fraction) -> pd.DataFrame:
    """How the backtest fared at each horizon that has one."""
    lines = {}
    for horizon in _HORIZONS:
        past = timeline.rule.backtest(horizon, alpha)
        judged = has_enough_scores(past, alpha)
        if not judged.any():
            continue
        bounds = past.bounds
        y = timeline.fitted.y[past.positions]
        scores = coverage.interval_scores(bounds.lower, bounds.upper, y, float(alpha))
        lines[horizon] = {
            "n": int(judged.sum()),
            "coverage": bounds.covers(y)[judged].mean(),
            "width": bounds.widths[judged].mean(),
            "interval_score": scores[judged].mean(),
            "unbounded": bounds.unbounded[judged].mean(),
        }
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("horizon")
    if len(table) and not table["unbounded"].any():
        del table["unbounded"]
    return table


def backtest_blocks(timeline: Timeline, alpha: Fraction) -> list[Block]:
    """The step of time, and the backtest by horizon."""
    fitted = timeline.fitted
    clock = timeline.clock
    level = percent(float(1 - alpha))
    steps = f"A step is {clock.show_step()}, and horizons count from {clock.show(clock.last)}."
    if fitted.is_linear:
        steps += " The coefficients' tests assume independent errors, which a series rarely has."
    table = coverage_by_horizon(timeline, alpha)
    if table.empty:
        return [
            steps,
            f"There is no backtest at {level}, which needs more than "
            f"{rows_needed(alpha / 2):,} past forecasts: there are "
            f"{len(fitted.calibration.scored):,}. Add rows, drop terms, or lower the level.",
        ]
    return [
        steps,
        Table("coverage", f"Backtest at {level}, each row from its own past", table),
        _advice(table, float(1 - alpha)),
    ]


def _advice(table: pd.DataFrame, level: float) -> str:
    # Errors that overlap in time are worth about one independent row for each horizon's length.
    independent = (table["n"] / table.index).to_numpy()
    is_short = coverage.plainly_short(
        table["coverage"].to_numpy() * independent, independent, level
    )
    if not is_short.any():
        return ""
    return (
        f"Coverage falls short at horizon {table.index[is_short][0]}, as when errors grow with "
        'time. See fit.backtest().plot(), and try a logarithm of the response or method="aci".'
    )
