"""A running test that arriving rows are like the fitted ones."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.atoms.pool import count_below
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.methods.split import Split
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.errors import ConformalError, held_warnings, warn
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.reading.reader import repeats

# --------------------------------------------------------------------------------------------------
# A running test of exchangeability: sequential p-values, and a martingale that bets on them.
#
# References
# ----------
# Vovk, Petej, Nouretdinov, Ahlberg, Carlsson and Gammerman (2021), "Retrain or not retrain:
# conformal
# test martingales for change-point detection", Conformal and Probabilistic Prediction and
# Applications.

JUMP_RATE = 0.01


def sequential_pvalues(reference: Floats, arrivals: Floats, draws: Floats) -> Floats:
    """The smoothed p-value of each arrival among the reference and all earlier arrivals.

    Large values get small p-values. `draws` are uniform, and break the ties.
    """
    ordered = np.sort(reference)
    earlier = np.arange(len(arrivals))
    smaller = ordered.searchsorted(arrivals) + count_below(arrivals, earlier, arrivals)
    tied = ordered.searchsorted(arrivals, side="right") - ordered.searchsorted(arrivals)
    tied += _earlier_ties(arrivals)
    others = len(reference) + earlier
    larger = others - smaller - tied
    return (larger + draws * (tied + 1)) / (others + 1)


def _earlier_ties(values: Floats) -> Floats:
    """Count, for each value, the equal ones before it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    ties = np.empty(len(values), dtype=np.intp)
    ties[order] = np.arange(len(values)) - ordered.searchsorted(ordered)
    return ties


def simple_jumper(pvalues: Floats) -> Floats:
    """The Simple Jumper's capital after each p-value, from a capital of 1.

    One account bets on small p-values, one on large ones, and one does not bet. Before each bet,
    a share `JUMP_RATE` of the capital is divided equally among them.
    """
    stay = 1 - JUMP_RATE
    jump = JUMP_RATE / 3
    on_small = on_large = 1 / 3
    growths = []
    # The accounts are held as shares of the capital, which itself may overflow.
    for excess in (pvalues - 0.5).tolist():
        on_small = stay * on_small + jump
        on_large = stay * on_large + jump
        growth = 1 + (on_large - on_small) * excess
        on_small *= (1 - excess) / growth
        on_large *= (1 + excess) / growth
        growths.append(growth)
    with np.errstate(over="ignore", under="ignore"):
        return np.exp(np.cumsum(np.log(growths)))


# --------------------------------------------------------------------------------------------------
# A running test that arriving rows are like the fitted ones.

# Sets the draws apart from the other uses of the fit's seed.
_STREAM = 0x3A7C
# Sizes that agree to this many digits of the typical one are tied.
_DIGITS = 9


def monitor(fitted: FittedCall, frame: pd.DataFrame, alpha: Fraction) -> PlottedTable:
    """The p-value, the martingale and the alarm after each complete row of `frame`."""
    if not fitted.written_out(frame).index.equals(frame.index):
        raise ConformalError(
            "`monitor` needs rows in their order of arrival, which a table of counts has lost. "
            f"Give a row for each arrival, and leave out {fitted.call.frequency!r}."
        )
    cases, y = fitted.reader.read_labelled(frame, fitted.read(frame), new_labels=True)
    if fitted.new_levels is not None and fitted.new_levels.are_new(cases.rows).any():
        raise ConformalError(
            "`monitor` does not combine with new levels of a random term, whose rows are "
            "alike and would raise false alarms. Monitor the rows of fitted levels."
        )
    if repeats(cases, y, fitted.cases, fitted.y):
        warn("These are rows that the fit has seen, so an alarm means nothing. Give new rows.")

    # Each arrival takes the next draws, so that later ones change nothing before them.
    rng = np.random.default_rng([_STREAM, fitted.call.seed or 0])
    tie_draws, step_draws = np.maximum(rng.random((len(y), 2)), 1e-16).T
    calibration = _split_calibration(fitted)
    reference = _sizes(calibration.held, calibration.scores)
    arrived = calibration.model.locate(cases.rows)
    is_new_label = fitted.family.has_labels & (y < 0)
    sizes = _sizes(arrived, arrived.score(np.where(is_new_label, 0.0, y), step_draws))
    sizes[is_new_label] = np.inf
    unit = float(np.mean(reference[np.isfinite(reference)])) or 1.0
    reference = np.round(reference / unit, _DIGITS)
    sizes = np.round(sizes / unit, _DIGITS)

    pvalues = sequential_pvalues(reference, sizes, tie_draws)
    martingale = simple_jumper(pvalues)
    alarm = np.logical_or.accumulate(martingale >= float(1 / alpha))
    columns = {"pvalue": pvalues, "martingale": martingale, "alarm": alarm}
    return PlottedTable.of("monitor", pd.DataFrame(columns, cases.labels.view()), float(1 - alpha))


@once_per_fit
def _split_calibration(fitted: FittedCall) -> Calibration:
    """One model, and scores that it did not see, so that arrivals are exchangeable with those.

    A held-out score of any other method differs a little from the same row's as an arrival. Where
    responses tie, or nearly do, that decides every rank.
    """
    if fitted.method.has_one_model:
        return fitted.calibration
    request = replace(fitted.method.request, arguments={})
    method = Split(request, fitted.learner.afresh(), fitted.score)
    rows = fitted.cases.rows
    with held_warnings():
        return method.calibrate(rows, fitted.y, method.partition(rows))


def _sizes(maps: ScoreMap, scores: Floats) -> Floats:
    sizes = maps.sizes(scores)
    return np.abs(scores) if sizes is None else sizes
