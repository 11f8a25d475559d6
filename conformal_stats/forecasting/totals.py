"""The total of some coming responses, calibrated on the past errors of the same total.

Past totals overlap, so that a series holds few independent ones. Their errors therefore give only
a spread, with which the total has a Student law.
"""

from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.ranks import Side
from conformal_stats.core.rows import Rows
from conformal_stats.fitting.source import Source
from conformal_stats.forecasting.rules import RollingRule
from conformal_stats.forecasting.scales import ADDED_FREEDOM, SETTLED, Forecasts, bend_of_square
from conformal_stats.forecasting.stages import ranges
from conformal_stats.forecasting.timeline import Timeline
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import Cases

# Past totals start at no more origins than this, and rest on no more forecasts than this in all.
_MOST_ORIGINS = 300
_MOST_FORECASTS = 2 * 10**6
# The working model's own spread counts as this many independent totals.
_PRIOR_TOTALS = 2.0
# A past total's error counts as at most this many times its rows' spreads, which can be near 0.
_LARGEST_ERROR = 4.0
# About the correlation of a random walk's errors at different horizons, beyond the first step's.
_CORRELATION = 0.85

WHY_FORECASTS_ARE_UNBOUNDED = (
    f"{RollingRule.cause_of_unbounded}. {RollingRule.remedy_for_unbounded}"
)


def forecast_totals(
    source: Source, cases: Cases, groups: Ints, alpha: Fraction, units: Units, seed: int
) -> tuple[Floats, Floats, Floats]:
    """The total of each group of the rows that a source has read, and its two limits."""
    from scipy.special import exprel, stdtrit

    timeline = Timeline.of(source.fitted)
    calibration = timeline.calibration
    rows = cases.rows
    forecasts = calibration.forecasts_of(rows)
    new = _lines(
        timeline, rows, forecasts, calibration.horizons(rows), rows.roles["tracks"], units
    ).assign(group=groups)
    past = _past_lines(timeline, new, units, seed)
    sums = new.groupby("group")[["fit", "spread", "curvature"]].sum()
    fit = sums["fit"].to_numpy()
    spread, freedom = _spreads(new, past)
    # Under a logarithm this is spread / (2 fit), with which the law below starts at 0.
    curvature = sums["curvature"].to_numpy()
    bend = spread * curvature / (np.maximum(sums["spread"].to_numpy(), spread) ** 2 + curvature**2)
    is_known = np.bincount(groups, ~forecasts.is_known) == 0

    def limit(side: Side) -> Floats:
        # A lognormal law about its mean, which is Student's own where there is no bend.
        t = side * stdtrit(freedom, 1 - float(alpha) / 2) - bend
        return np.where(is_known, fit + spread * t * exprel(2 * bend * t), side * np.inf)

    return fit, limit(Side.LOWER), limit(Side.UPPER)


def _lines(
    timeline: Timeline,
    rows: Rows,
    forecasts: Forecasts,
    horizons: Ints,
    origins: Ints,
    units: Units,
) -> pd.DataFrame:
    """Each forecast in the answer's units, from a point on each side of it.

    At t of its own spreads, it is about `fit` + `spread` t + `curvature` t².
    """

    def at(distances: Floats | float) -> Floats:
        return units.measured(timeline.fitted.family.expected(forecasts.centre + distances, rows))

    spreads = np.nan_to_num(forecasts.spread)
    # Under a logarithm, the doubt about a far horizon would inflate its mean.
    near = pd.Series(spreads).groupby(origins).transform("min").to_numpy()
    skew = np.nan_to_num(forecasts.skewed * bend_of_square(forecasts.centre, forecasts.spread))
    skew *= spreads
    columns = {
        "track": rows.roles["tracks"],
        "horizon": horizons,
        "fit": (at(-near) + at(near)) / 2,
        "spread": np.abs(at(spreads) - at(-spreads)) / 2,
        "curvature": (at(skew - spreads) + at(skew + spreads)) / 2 - at(0.0),
    }
    return pd.DataFrame(columns)


def _past_lines(timeline: Timeline, new: pd.DataFrame, units: Units, seed: int) -> pd.DataFrame:
    """The forecasts from origins some steps `back` from their track's end, with their errors."""
    calibration = timeline.calibration
    cells = calibration.cells
    farthest = int(new["horizon"].max())
    back = cells.steps[cells.track_edges[1:] - 1][cells.track_numbers] - cells.steps
    is_origin = np.isin(cells.tracks, new["track"]) & (back > 0)
    stop = cells.rows_before(cells.tracks, cells.steps + farthest + 1)
    stride = max(
        len(np.unique(back[is_origin])) // _MOST_ORIGINS,
        int((stop - cells.stops)[is_origin].sum()) // _MOST_FORECASTS,
    )
    is_origin &= (back - 1) % (stride + 1) == 0
    past = calibration.past(*ranges(cells.stops, np.where(is_origin, stop, cells.stops)))
    past = past[past.forecasts.freedom >= SETTLED]
    rows = calibration.without_design(past.positions)
    lines = _lines(timeline, rows, past.forecasts, past.horizons, past.origins, units)
    lines["error"] = units.measured(calibration.ordered_y[past.positions]) - lines.pop("fit")
    lines["back"] = back[past.origins]
    # Where rows share a time, as many of them as are asked for are drawn at random.
    return lines.sample(frac=1, random_state=np.random.default_rng(seed))


def _spreads(new: pd.DataFrame, past: pd.DataFrame) -> tuple[Floats, Floats]:
    """The standard deviation of each group's total, and its degrees of freedom."""
    by_group = new.groupby("group")
    farthest = by_group["horizon"].max()
    # An error is measured against the sum of its spreads, which follows the series' swings.
    summed = by_group["spread"].sum()
    new = new.assign(place=new.groupby(["group", "track", "horizon"]).cumcount())
    past = past.assign(place=past.groupby(["back", "track", "horizon"]).cumcount())
    alike = new[["group", "track", "horizon", "place"]].merge(past)
    alike = alike[alike["back"] >= farthest[alike["group"]].to_numpy()]
    totals = alike.groupby(["group", "back"])[["error", "spread"]].sum().reset_index()
    ratios = (totals["error"] / totals["spread"]).clip(-_LARGEST_ERROR, _LARGEST_ERROR)
    # A total that was forecast with under half the doubt of this one says little about it.
    weights = np.minimum(2 * totals["spread"] / summed[totals["group"]].to_numpy(), 1.0) ** 2
    totals = totals.assign(square=weights * ratios**2, weight=weights).groupby("group")
    span = totals["back"].max() - totals["back"].min() + 1
    count = np.minimum(totals.size(), span / farthest) * totals["weight"].mean()
    count = count.reindex(summed.index).fillna(0.0)
    mean_squares = totals["square"].sum() / totals["weight"].sum()
    observed = mean_squares.reindex(summed.index).fillna(0.0) * summed**2

    modelled = _modelled_variances(new, past)
    shrunk = (count * observed + _PRIOR_TOTALS * modelled) / (count + _PRIOR_TOTALS)
    # The model takes tracks to be independent, so it may widen a total but never narrow one.
    spread = np.sqrt(np.maximum(shrunk, observed).to_numpy()) + 1e-100
    return spread, count.to_numpy() + _PRIOR_TOTALS + ADDED_FREEDOM


def _modelled_variances(new: pd.DataFrame, past: pd.DataFrame) -> pd.Series:
    """The variance of each total, if what a track's spread gains after one step is shared."""
    by_track = new.assign(square=new["spread"] ** 2).groupby(["group", "track"])
    squares = by_track["square"].sum()
    latest = past.sort_values(["back", "horizon"]).groupby("track")["spread"].first() ** 2
    first_step = latest.reindex(squares.index.get_level_values("track")).fillna(0.0).to_numpy()
    shared = np.fmax(1 - first_step / by_track["square"].mean(), 0.0)
    crossed = by_track["spread"].sum() ** 2 - squares
    return (squares + _CORRELATION * shared * crossed).groupby("group").sum()
