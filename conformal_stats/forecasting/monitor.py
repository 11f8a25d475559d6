"""A running test that arriving rows are like the fitted ones."""

from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.sequential.martingale import sequential_pvalues, simple_jumper
from conformal_stats.errors import ConformalError, warn
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.prediction.tables import PlottedTable
from conformal_stats.reading.repeats import repeats

# Sets the draws apart from the other uses of the fit's seed.
_STREAM = 0x3A7C
# Sizes that agree to this many digits of the typical one are tied.
_DIGITS = 9


def monitor(fitted: Fitted, frame: pd.DataFrame, alpha: Fraction) -> PlottedTable:
    """The p-value, the martingale and the alarm after each complete row of `frame`."""
    fitted.method.check_question("`monitor`")
    calibration = fitted.calibration
    if calibration.rows.clusters is not None:
        raise ConformalError(
            "`monitor` does not combine with clusters, whose rows are alike and would raise false "
            "alarms. Fit and monitor one row from each cluster."
        )
    cases, y = fitted.reader.read_labelled(frame, fitted.read(frame))
    if fitted.new_levels is not None and fitted.new_levels.are_new(cases.rows).any():
        raise ConformalError(
            "`monitor` does not combine with new levels of a random intercept, whose rows are "
            "alike and would raise false alarms. Monitor the rows of fitted levels."
        )
    if repeats(cases, y, fitted.cases, fitted.y):
        warn("These are rows that the fit has seen, so an alarm means nothing. Give new rows.")

    # Each arrival takes the next draws, so that later ones change nothing before them.
    rng = np.random.default_rng([_STREAM, fitted.call.seed or 0])
    tie_draws, step_draws, twin_draws = np.maximum(rng.random((len(y), 3)), 1e-16).T
    reference = _sizes(calibration.held, calibration.scores)
    arrived = calibration.model.locate(cases.rows)
    sizes = _sizes(arrived, arrived.score(y, step_draws))
    unit = float(np.mean(reference[np.isfinite(reference)])) or 1.0
    reference = np.round(reference / unit, _DIGITS)
    sizes = np.round(sizes / unit, _DIGITS)
    if not (fitted.method.has_one_model or arrived.is_discrete):
        seen = calibration.model.locate(calibration.rows.take(calibration.scored))
        in_sample = np.round(_sizes(seen, seen.score(fitted.scored_y)) / unit, _DIGITS)
        sizes = _as_their_twins(sizes, in_sample, reference, twin_draws)

    pvalues = sequential_pvalues(reference, sizes, tie_draws)
    martingale = simple_jumper(pvalues)
    alarm = np.logical_or.accumulate(martingale >= float(1 / alpha))
    columns = {"pvalue": pvalues, "martingale": martingale, "alarm": alarm}
    return PlottedTable.of("monitor", pd.DataFrame(columns, cases.labels.view()), float(1 - alpha))


def _sizes(maps: ScoreMap, scores: Floats) -> Floats:
    sizes = maps.sizes(scores)
    return np.abs(scores) if sizes is None else sizes


def _as_their_twins(sizes: Floats, in_sample: Floats, held_out: Floats, draws: Floats) -> Floats:
    """Give an arrival the held-out size of a fitted row that the fit cannot tell from it.

    A held-out score is a little larger than the same row's score under the whole fit. Where rows
    repeat, as with ratings by group, an arrival would otherwise lose every tie.
    """
    order = np.lexsort((held_out, in_sample))
    ordered = in_sample[order]
    first = ordered.searchsorted(sizes)
    twins = ordered.searchsorted(sizes, side="right") - first
    chosen = np.minimum(first + (draws * twins).astype(np.intp), len(order) - 1)
    return np.where(twins > 0, held_out[order[chosen]], sizes)
