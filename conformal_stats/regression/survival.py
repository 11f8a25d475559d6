"""What the summary and the plots of a survival fit say in place of the usual."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import thinned
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.display.curves import draw_against_kaplan_meier
from conformal_stats.display.summary import Block, Table, number, percent
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.source import Source
from conformal_stats.inference.diagnostics import kaplan_meier
from conformal_stats.prediction.envelope import PredictedRows, plot_survival, survival_curves
from conformal_stats.prediction.evaluation import GroupCodes
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.units import Units
from conformal_stats.regression import held_out
from conformal_stats.regression.along import (
    chosen_predictor,
    describe_values,
    factor_axis,
    held_values,
    numeric_axis,
    read_with,
)

_MOST_CURVES = 6
_DRAWN_QUANTILES = (0.1, 0.5, 0.9)
# This many rows fix the mean curve of a group.
_ROWS_AVERAGED = 500


def censoring_lines(fitted: FittedCall, alpha: Fraction) -> dict[str, str]:
    """The lines with which a summary opens, as far as censoring changes them."""
    events = fitted.cases.rows.roles["events"]
    lines = {"Events": f"{int(events.sum()):,}, and {int(np.sum(events == 0)):,} censored"}
    tau = fitted.distribution(None).follow_up
    if tau == np.inf:
        return lines
    lines["Follow-up"] = (
        f"to {number(tau)}. No lower bound is later, a later upper bound is given as inf, and a "
        "later median is the model's guess."
    )
    drawn = "rows" if fitted.call.cluster is None else "clusters"
    within = "" if fitted.call.by is None else f" within each group of {fitted.call.by!r}"
    level = percent(float(1 - alpha))
    lines["Guarantee"] = (
        f"In large samples only: if new {drawn} are drawn like these, {level} bounds cover about "
        f"{level} or more on average{within}. That "
        "assumes that, given the predictors, censoring says nothing of the time, and follows a "
        "Cox model unless that of the times is right."
    )
    return lines


def _by_median(fitted: FittedCall, most_bins: int = 5) -> GroupCodes:
    """Group the calibration rows by their medians under one model, which follow no row's error."""
    calibration = fitted.calibration
    atoms = FixedAtoms(calibration.model.locate(fitted.scored.rows), calibration.pool)
    return held_out.by_size(atoms.quantile(Fraction(1, 2)), "fitted median", most_bins)


def survival_blocks(fitted: FittedCall, alpha: Fraction) -> list[Block]:
    """How the held-out lower bounds fared along the fit."""
    bounds = warned_bounds(fitted, fitted.distribution(None), fitted.scored, alpha)
    groups = _by_median(fitted)
    parts = held_out.coverage_table(fitted, bounds, groups, lower=bounds.lower)
    whole = held_out.coverage_table(fitted, bounds, None, lower=bounds.lower)
    table = pd.concat([parts, whole]) if len(parts) > 1 else whole
    table = table.drop(columns="width").rename_axis(groups.names.name)
    heading = f"Held-out coverage of lower bounds at {percent(float(1 - alpha))}, and their mean"
    text = (
        "Rows are weighted for censoring. The coverage of all rows is at or above the level by "
        "construction, and validates nothing. The other lines show whether it is even."
    )
    return [Table("coverage", heading, table), text]


def plot_curves(
    source: Source,
    x: Hashable | None,
    alphas: list[Fraction],
    at: Mapping[Hashable, Any] | None,
    ax: Any,
) -> Any:
    """Draw curves at a few values of one predictor, with the others held fixed."""
    fitted = source.fitted
    frame = fitted.frame.loc[fitted.cases.complete, fitted.reader.predictors]
    values = _drawn_values(fitted, frame, chosen_predictor(fitted, x))
    held = held_values(fitted, frame, list(values), at)
    names = [describe_values(row) or "all rows" for row in values.to_dict("records") or [{}]]
    cases = replace(read_with(fitted, held, values), index=pd.Index(names))
    caption = f"At {describe_values(held)}" if held else None
    levels = [float(1 - alpha) for alpha in alphas]
    return plot_survival(PredictedRows(source, cases, Units.of(fitted)), levels, ax, caption)


def _drawn_values(fitted: FittedCall, frame: pd.DataFrame, x: Hashable | None) -> pd.DataFrame:
    """A predictor's commonest levels, or a low, a middle and a high number."""
    if x is None:
        return pd.DataFrame(index=[0])
    if x not in fitted.reader.numeric_predictors or frame[x].nunique() <= _MOST_CURVES:
        axis = factor_axis(frame, x)
        commonest = np.argsort(-np.bincount(axis.places), kind="stable")[:_MOST_CURVES]
        return axis.values.iloc[np.sort(commonest)]
    order = np.argsort(numeric_axis(frame, x).places)
    return frame[[x]].iloc[order[(len(order) * np.array(_DRAWN_QUANTILES)).astype(int)]]


def plot_calibration(source: Source, ax: Any) -> Any:
    """In thirds of the fitted median, the mean held-out curve against that of the rows."""
    fitted = source.fitted
    groups = _by_median(fitted, 3)
    cases = fitted.cases.take(fitted.scored_positions)
    everyone = PredictedRows(source, cases, Units.of(fitted), np.arange(len(cases.rows)))
    curves = {}
    for code, name in enumerate(groups.names):
        members = np.flatnonzero(groups.codes == code)
        sample = everyone.take(members[thinned(len(members), _ROWS_AVERAGED)])
        times, chances = survival_curves(sample)
        events = cases.rows.roles["events"][members]
        observed = kaplan_meier(fitted.scored_y[members], events, times)
        curves[f"fitted median {name}"] = times, chances.mean(axis=0), observed
    return draw_against_kaplan_meier(curves, fitted.response, ax)
