"""What a fit with `time` shows: its summary, and the fan plot."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, Mask
from conformal_stats.blocks import members
from conformal_stats.data.times import read_times, show_time
from conformal_stats.display.forecasts import MOST_PANELS, Fan, draw_fans, name_series
from conformal_stats.display.summary import Block, Table, percent
from conformal_stats.errors import ConformalError, listing
from conformal_stats.fitting.source import source_of
from conformal_stats.forecasting.forecaster import dynamics_of
from conformal_stats.forecasting.rules import PastIntervals
from conformal_stats.forecasting.stages import ranges
from conformal_stats.forecasting.timeline import Timeline, check_steps, past_intervals
from conformal_stats.prediction.evaluation import (
    Evaluation,
    Outcomes,
    Question,
    exact_limits,
    plainly_short,
    scores_of_bounds,
)
from conformal_stats.prediction.intervals import named_levels, set_columns
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import Units

# --------------------------------------------------------------------------------------------------
# What the summary of a fit with `time` shows in place of held-out coverage.

_HORIZONS = (1, 2, 3, 6, 12)
# Intervals in a track's start-up are over this many times as wide as its median one.
_START_UP_WIDTH = 2.0
_LEVEL = {
    "none": "the level is steady",
    "walk": "the level wanders",
    "slope": "the level and its slope wander",
    "fading": "the level strays and comes back",
    "cycle": "the level moves in cycles",
}


def backtest_blocks(timeline: Timeline, alpha: Fraction) -> list[Block]:
    """The step of time, what the series were found to do, and the backtest by horizon."""
    level = percent(float(1 - alpha))
    blocks: list[Block] = [_steps(timeline), _findings(timeline)]
    table = _coverage_by_horizon(timeline, alpha)
    if table.empty:
        return [
            blocks[0],
            "There is no backtest, since a series needs two more times than it has coefficients "
            "before its first forecast. Add rows, or drop terms.",
        ]
    times = table.pop("times")
    start_up = table.pop("start_up").max()
    return [
        *blocks,
        Table("coverage", f"Backtest at {level}, each row from its own past", table),
        _start_up_note(start_up) + _prior(timeline),
        _advice(timeline, table, times, float(1 - alpha)),
    ]


def _steps(timeline: Timeline) -> str:
    history = timeline.history
    panel = history.panel
    tracks = timeline.tracks
    last = history.times[timeline.role.last_rows_of(tracks)]
    origin = show_time(last[0]) if last.nunique() == 1 else "each one's own last time"
    text = f"A step is {history.clock.show_step()}, and horizons count from {origin}."
    if panel.units:
        units = f"{len(tracks):,} units, by {listing(panel.columns)},"
        text = f"Each of {units} has its own level and spread. {text}"
    elif panel.series:
        text = f"The formula is fitted to each of {len(tracks):,} series. {text}"
    if len(timeline.calibration.cells) < len(timeline.fitted.y):
        text += " Rows at one time share a level."
    if timeline.fitted.is_linear:
        text += (
            " The coefficients above are those of one regression on all rows, whose tests assume "
            "independent errors. Forecasts let them move."
        )
    return text


def _findings(timeline: Timeline) -> str:
    """What the candidates with the most weight say of each track."""
    calibration = timeline.calibration
    dynamics = dynamics_of(calibration.forecaster, calibration.final_states)
    effects = "the season" if timeline.history.has_seasons else "the predictors' effect"
    findings = [_LEVEL[name] for name in dynamics.disturbances]
    by_aspect = [
        np.array(findings),
        np.where(
            dynamics.has_trend,
            np.where(dynamics.keeps_trend, "the trend holds", "the trend is not to be relied on"),
            "",
        ),
        np.where(
            dynamics.has_effects,
            np.where(dynamics.drifts, f"{effects} drifts", f"{effects} is steady"),
            "",
        ),
        np.where(dynamics.on_root, "the swings grow with the level", ""),
    ]
    phrases = []
    for aspect in by_aspect:
        for phrase, share in pd.Series(aspect).value_counts(normalize=True).head(2).items():
            if phrase:
                phrases.append(phrase if len(aspect) == 1 else f"{phrase} in {percent(share, 2)}")
    *first, last = phrases
    return f"By the latest evidence, {', '.join(first)}{', and ' if first else ''}{last}."


def _prior(timeline: Timeline) -> str:
    records = timeline.calibration.records.values()
    shares = [record.prior_share for record in records if len(record.scored.scores)] or [1.0]
    extent = "up to " if len(shares) > 1 else ""
    return (
        f"Intervals rest {extent}{max(shares):.0%} on the working model's own law, and for the "
        "rest on its past errors."
    )


def _start_up_note(rows: int) -> str:
    if rows == 0:
        return ""
    return (
        f"Width and interval score leave out up to {rows:,} of the first forecasts, whose "
        "intervals were far wider than the later ones. "
    )


def _past_start_up(timeline: Timeline, past: PastIntervals) -> Mask:
    """Mark the forecasts that came after their track's start-up.

    While a model is still finding its coefficients, a few vast intervals would swamp any mean.
    Start-up is the first stretch that most exceeds a multiple of the track's median width.
    """
    widths = past.bounds.widths
    is_past = np.ones(len(widths), dtype=bool)
    for _, own in members(timeline.fitted.cases.rows.roles["tracks"][past.positions]):
        usual = _START_UP_WIDTH * np.median(widths[own])
        if 0 < usual < np.inf:
            # At most half can be wider, and none may outweigh many that are not.
            excess = np.log(np.clip(widths[own[: len(own) // 2]] / usual, 0.1, 10))
            is_past[own[: np.argmax(np.append(0, excess.cumsum()))]] = False
    return is_past


def _outcomes(timeline: Timeline, past: PastIntervals, alpha: Fraction, units: Units) -> Outcomes:
    y = timeline.fitted.y[past.positions]
    bounds = units.bounds(past.bounds)
    unknown = np.full(len(y), np.nan)
    return Outcomes(
        positions=timeline.table_rows[past.positions],
        covered=past.bounds.covers(y),
        width=bounds.widths,
        interval_score=scores_of_bounds(bounds, units.measured(y), alpha),
        crps=unknown,
        error=units.measured(y) - units.measured(past.fit),
        weight=unknown,
    )


def evaluate_backtest(timeline: Timeline, question: Question, horizon: int) -> Evaluation:
    """How each row fared when it was forecast so many steps ahead, from the end of start-up."""
    timeline.check_reach(check_steps(horizon, "horizon"))
    past = past_intervals(timeline, int(horizon), question.alpha)
    outcomes = _outcomes(timeline, past, question.alpha, question.units)
    return Evaluation(timeline.fitted.frame, outcomes[_past_start_up(timeline, past)], None)


def _coverage_by_horizon(timeline: Timeline, alpha: Fraction) -> pd.DataFrame:
    """How the backtest fared at each horizon that has one."""
    lines = {}
    fitted = timeline.fitted
    for horizon in _HORIZONS:
        if horizon > timeline.calibration.lag_structure.reach:
            break
        past = past_intervals(timeline, horizon, alpha)
        if len(past.positions) == 0:
            continue
        outcomes = _outcomes(timeline, past, alpha, Units.of(fitted))
        is_past = _past_start_up(timeline, past)
        lines[horizon] = {
            "n": len(is_past),
            "coverage": outcomes.covered.mean(),
            "width": outcomes.width[is_past].mean(),
            "interval_score": outcomes.interval_score[is_past].mean(),
            "unbounded": past.bounds.unbounded.mean(),
            "times": len(np.unique(fitted.cases.rows.roles["times"][past.positions])),
            "start_up": np.count_nonzero(~is_past),
        }
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("horizon")
    if len(table) and not table["unbounded"].any():
        del table["unbounded"]
    return table


def _advice(timeline: Timeline, table: pd.DataFrame, times: pd.Series, level: float) -> str:
    # Errors that overlap in time are worth about one independent row for each horizon's length,
    # and the rows of one time about the root of their number.
    independent = (np.sqrt(table["n"] * times) / table.index).to_numpy()
    covered = table["coverage"].to_numpy()
    is_short = plainly_short(covered * independent, independent, level)
    if is_short.any():
        return (
            f"Coverage falls short at horizon {table.index[is_short][0]}, as when errors grow with "
            'time. See fit.backtest().plot(), and try a logarithm of the response or method="aci".'
        )
    least, _ = exact_limits(covered * independent, independent, 1 - 0.02 / len(table))
    is_ample = (least > level) & (1 - covered < (1 - level) / 2)
    # Sets of whole numbers cover more than they must.
    if is_ample.any() and not timeline.fitted.family.discrete:
        return (
            f"Coverage is far above the level at horizon {table.index[is_ample][0]}, so the "
            "intervals are wider than they need be, as when a series has calmed down. See "
            'fit.backtest().plot(), and try later rows alone or method="aci".'
        )
    return ""


# --------------------------------------------------------------------------------------------------
# The fan plot: each series, with nested intervals for what follows it.

# A fan that nobody gave rows for spans this share of a series, and at most this many steps.
_SHARE_OF_SERIES = 1 / 4
_LONGEST_FAN = 24
# The past is shown for this many times the length of the fan, and for no fewer steps than these.
_PAST_PER_STEP = 3
_FEWEST_PAST_STEPS = 48

# For each level, a table of `fit`, `lower`, `upper`, `horizon` and `track`, indexed by time.
Bands = dict[float, pd.DataFrame]


def plot_fan(
    fit: CanPredict,
    newdata: pd.DataFrame | None,
    levels: Sequence[float],
    back_transform: bool,
    ax: Any,
) -> Any:
    """Draw the fan of `newdata`, or of the next steps if they need no predictors.

    If other predictors leave the future unknown, draw the fan of the last fitted steps.
    """
    fitted = source_of(fit).fitted
    timeline = Timeline.of(fitted)
    units = Units.of(fitted, back_transform)
    alphas = list(named_levels(levels).values())
    usual = _SHARE_OF_SERIES * np.median(np.diff(timeline.calibration.cells.track_edges))
    length = int(np.clip(usual, 1, min(_LONGEST_FAN, timeline.calibration.lag_structure.reach)))
    is_past = newdata is None and bool(timeline.unknown_columns(length))
    if is_past:
        bands = _past_bands(timeline, length, alphas, units)
    else:
        rows = timeline.next_rows(length) if newdata is None else newdata
        bands = _future_bands(fit, timeline, rows, alphas, back_transform)

    any_band = next(iter(bands.values()))
    tracks = np.unique(any_band["track"])
    if len(tracks) == 0:
        raise ConformalError("There is no complete row to forecast, and so no fan to draw.")
    fans = []
    for track in tracks[:MOST_PANELS]:
        own = {level: band[band["track"] == track].sort_index() for level, band in bands.items()}
        shown = any_band[any_band["track"] == track]
        observed = _recent_past(timeline, track, shown["horizon"].max(), units)
        title = name_series(timeline.labels(np.array([track])).iloc[0])
        if is_past:
            origin = observed.index[observed.index < shown.index.min()].max()
            title = f"{title}\nas forecast from {show_time(origin)}".strip()
        fans.append(Fan(observed, own, title))
    return draw_fans(fans, len(tracks), ax)


def _future_bands(
    fit: CanPredict,
    timeline: Timeline,
    rows: pd.DataFrame,
    alphas: list[Fraction],
    back_transform: bool,
) -> Bands:
    history = timeline.history
    times = history.clock.comparable(read_times(rows, history.clock.name))
    tracks = history.panel.tracks(rows)
    bands = {}
    for alpha in alphas:
        table = fit.predict(rows, float(1 - alpha), back_transform=back_transform)
        bands[float(1 - alpha)] = table.assign(track=tracks).set_index(times).dropna(subset="fit")
    return bands


def _past_bands(timeline: Timeline, length: int, alphas: list[Fraction], units: Units) -> Bands:
    """The fan of each track's last steps, as they were forecast before the first of them."""
    calibration = timeline.calibration
    cells = calibration.cells
    origins = np.maximum(cells.track_edges[1:] - 1 - length, cells.track_edges[:-1])
    stop = cells.stops.copy()
    stop[origins] = cells.edges[cells.track_edges[1:]]
    past = calibration.past(*ranges(cells.stops, stop))
    bands = {}
    for alpha in alphas:
        found = timeline.rule.intervals(past, alpha)
        columns = {"fit": units.shown(found.fit), **set_columns(found.bounds, units)}
        columns |= {"horizon": found.horizons, "track": cells.tracks[past.origins]}
        bands[float(1 - alpha)] = pd.DataFrame(columns, timeline.times_at(found.positions))
    return bands


def _recent_past(timeline: Timeline, track: int, length: float, units: Units) -> pd.Series:
    """A track's responses that lead up to a fan of this length, by time."""
    cells = timeline.calibration.cells
    rows: Ints = np.flatnonzero(cells.rows.roles["tracks"] == track)
    steps = cells.rows.roles["steps"][rows]
    is_recent = steps >= steps[-1] - max(_PAST_PER_STEP * length, _FEWEST_PAST_STEPS)
    positions = cells.order[rows[is_recent]]
    values = units.shown(timeline.fitted.y[positions])
    return pd.Series(values, timeline.times_at(positions), name=units.name)
