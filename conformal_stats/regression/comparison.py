"""Several fits in one table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.core.ranks import miscoverage
from conformal_stats.data.frames import as_frame, positions_in
from conformal_stats.display.tables import PlottedTable
from conformal_stats.errors import ConformalError, listing, public, warn
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.source import Source, check_unseen, source_of
from conformal_stats.prediction.evaluation import (
    Averages,
    Evaluation,
    Question,
    averaged,
    evaluate,
    mean_with_error,
)
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import LabelUnits, Units

_LONGEST_FORMULA = 30


@public
def compare(
    fits: Mapping[Any, Any] | Sequence[Any],
    newdata: Any = None,
    level: float = 0.95,
    *,
    back_transform: bool = False,
    unseen: str = "error",
) -> PlottedTable:
    """Compare fits of one response. All should cover; the least interval score is best.

    Fits of one column on different scales, such as ``price`` and ``log(price)``, are compared in
    that column's units.

    Parameters
    ----------
    fits : dict or list
        Fits or, if `newdata` is given, shifted fits. Those in a list are named by their formulas,
        with a dot for the terms that long ones share, and by the arguments in which they differ.
    newdata : DataFrame, optional
        Rows with responses. Without them, each fit is judged on its held-out calibration rows,
        where coverage is near the level by construction and the other columns tell more.
    level : float, default 0.95
    back_transform : bool, default False
        Use the column's units even if all fits share a scale.
    unseen : {"error", "nan"}, default "error"
        As in `ConformalFit.evaluate`.

    Returns
    -------
    PlottedTable
        A line per fit, with the columns of `ConformalFit.evaluate`; the `rmse` of `fit`; and the
        `difference` of its interval score from the best, row by row, with `difference_se`. A
        difference under two standard errors may be chance.

    Examples
    --------
    >>> data = cs.designs.linear.draw(500, seed=1)
    >>> fits = [cs.conformal("y ~ z", data), cs.conformal("y ~ z + w", data)]
    >>> cs.compare(fits)[["coverage", "width", "rmse", "difference", "difference_se"]].round(2)
               coverage  width  rmse  difference  difference_se
    fit
    y ~ z          0.95   6.88  1.74        3.21           0.37
    y ~ z + w      0.95   4.17  1.05        0.00           0.00
    """
    alpha = miscoverage(level)
    check_unseen(unseen)
    sources = _named_sources(fits, has_rows=newdata is not None)
    everyone = [source.fitted for source in sources.values()]
    _check_same_footing(everyone, newdata)
    all_units = _common_units(everyone, back_transform)
    censored = [each for each in everyone if each.family.is_censored]
    follow_up = min((each.distribution(None).follow_up for each in censored), default=np.inf)
    evaluations = [
        evaluate(source, newdata, Question(alpha, units, unseen=unseen, follow_up=follow_up))
        for source, units in zip(sources.values(), all_units, strict=True)
    ]
    if censored:
        evaluations = _with_shared_weights(evaluations, everyone)
    lines = [_line(evaluation) for evaluation in evaluations]
    scores = np.array([line["interval_score"] for line in lines])
    best = evaluations[np.argmin(np.where(np.isnan(scores), np.inf, scores))]
    for line, evaluation in zip(lines, evaluations, strict=True):
        line["difference"], line["difference_se"] = _difference(evaluation, best)
    table = pd.DataFrame(lines, pd.Index(list(sources), name="fit", tupleize_cols=False))

    if newdata is not None and len({line["n"] for line in lines}) > 1:
        warn("The fits were judged on different rows, since some lack a predictor. See `n`.")
    measures = {_measure(each.fitted) for each in sources.values()}
    if len(measures) > 1:
        warn(
            f"The fits measure a miss in different ways: {' and '.join(sorted(measures))}. So "
            "their `interval_score` and `crps` cannot be compared. Read `coverage` and `width`."
        )
    if newdata is None and not _share_rows(list(sources.values()), all_units):
        warn(
            "The fits were made on different rows, so their held-out figures differ for that "
            "reason too. Fit them on the same complete rows, or give `newdata`."
        )
    return PlottedTable.of("comparison", table, level)


def _check_same_footing(fits: list[FittedCall], newdata: Any) -> None:
    """Refuse fits whose rows would be censored or weighted in different ways."""
    statuses = {each.design.status_name for each in fits}
    if len(statuses) > 1 or len({each.family.is_censored for each in fits}) > 1:
        raise ConformalError(
            "The fits do not share one censored response, so they cannot be compared. Give each "
            "the same Surv(time, status)."
        )
    present = None if newdata is None else as_frame(newdata, "newdata").columns
    for argument in ("frequency", "sampling"):
        columns = {each.call.given.get(argument) for each in fits}
        if len(columns) > 1 and (present is None or present.isin(columns - {None}).any()):
            raise ConformalError(
                f"The fits differ in `{argument}`, so their rows would count differently. Give "
                "`newdata` without that column, in which each row counts once."
            )


def _with_shared_weights(evaluations: list[Evaluation], fits: list[FittedCall]) -> list[Evaluation]:
    """Those of the widest design, which tells most of the censoring, where the rows are its own."""
    widest = evaluations[int(np.argmax([len(each.design.names) for each in fits]))].outcomes
    return [
        replace(each, outcomes=replace(each.outcomes, weight=widest.weight))
        if np.array_equal(each.outcomes.positions, widest.positions)
        else each
        for each in evaluations
    ]


def _named_sources(fits: Any, has_rows: bool) -> dict[Any, Source]:
    listed = list(fits.values()) if isinstance(fits, Mapping) else fits
    is_usable = (
        isinstance(listed, Sequence)
        and len(listed) > 0
        and all(isinstance(fit, CanPredict) for fit in listed)
        and (has_rows or all(source_of(fit).has_held_out for fit in listed))
    )
    if not is_usable:
        raise ConformalError(
            '`fits` must be a list of fits, or map names to fits, as in {"linear": fit}. '
            "Shifted fits need `newdata`."
        )
    sources = [source_of(fit) for fit in listed]
    names = list(fits) if isinstance(fits, Mapping) else _names([each.fitted for each in sources])
    return dict(zip(names, sources, strict=True))


def _names(fits: list[FittedCall]) -> list[str]:
    """Name fits by their formulas, and by the arguments that they do not all share."""
    settings = [_settings(fitted) for fitted in fits]
    shared = set(settings[0]).intersection(*settings)
    seen = Counter[str]()
    names = []
    for formula, own in zip(_short_formulas(fits), settings, strict=True):
        name = ", ".join([formula, *(each for each in own if each not in shared)])
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _short_formulas(fits: list[FittedCall]) -> list[str]:
    """The formulas. If they are long, a dot stands for the terms that all have."""
    formulas = [fitted.formula for fitted in fits]
    terms = [[term.name for term in each.design.terms if term.variables] for each in fits]
    shared = set(terms[0]).intersection(*terms)
    if not shared or max(map(len, formulas)) <= _LONGEST_FORMULA:
        return formulas
    return [
        " + ".join([f"{fitted.response} ~ .", *(name for name in own if name not in shared)])
        for fitted, own in zip(fits, terms, strict=True)
    ]


def _settings(fitted: FittedCall) -> list[str]:
    settings = [fitted.family.name]
    for argument, value in fitted.call.given.items():
        shown = value if np.isscalar(value) or isinstance(value, tuple) else type(value).__name__
        settings.append(f"{argument}={shown!s}")
    return settings


def _common_units(fits: list[FittedCall], back_transform: bool) -> list[Units]:
    """Units for each fit, in which all measure the same thing."""
    responses = list(dict.fromkeys(fitted.response for fitted in fits))
    if len(responses) == 1:
        return [Units.of(fitted, back_transform) for fitted in fits]
    can_undo = all(each.design.response_is_column or each.design.back_transform for each in fits)
    all_units = [Units.of(fitted, back_transform=can_undo) for fitted in fits]
    if len({units.name for units in all_units}) > 1:
        raise ConformalError(
            f"The fits model {listing(responses)}, whose widths and scores cannot be compared. "
            "Give them one column, as it is or under a transform such as log()."
        )
    return all_units


def _line(evaluation: Evaluation) -> dict[str, float]:
    outcomes = evaluation.outcomes
    averages = Averages(len(outcomes.error), evaluation.clusters, weights=outcomes.weights)
    columns = averaged(outcomes, averages) | {"rmse": np.sqrt(averages.of(outcomes.error**2))}
    return {name: values.item() for name, values in columns.items()}


def _difference(evaluation: Evaluation, best: Evaluation) -> tuple[float, float]:
    """The mean difference in interval score over the rows that both have, and its error."""
    if evaluation is best:
        return 0.0, 0.0
    positions = evaluation.outcomes.positions
    if not evaluation.frame.index.equals(best.frame.index):
        positions = positions_in(best.frame.index, evaluation.frame.index[positions])
    # The last place serves position −1, which stands for a row that the other table lacks.
    places = np.full(len(best.frame) + 1, -1)
    places[best.outcomes.positions] = np.arange(len(best.outcomes.positions))
    partners = places[positions]
    paired = partners >= 0
    ours = evaluation.outcomes.interval_score[paired]
    theirs = best.outcomes.interval_score[partners[paired]]
    clusters = None if evaluation.clusters is None else evaluation.clusters[paired]
    weights = evaluation.outcomes[paired].weights
    with np.errstate(invalid="ignore"):
        return mean_with_error(ours - theirs, clusters, weights)


def _measure(fitted: FittedCall) -> str:
    """How far apart a fit takes two responses to lie."""
    if not fitted.family.is_ordered:
        return "as a wrong label"
    units = Units.of(fitted)
    if not isinstance(units, LabelUnits):
        return "in the response's units"
    is_counting = units.are_numbers and np.all(np.diff(units.labels) == 1)
    return "in the response's units" if is_counting else "in steps between labels"


def _share_rows(sources: list[Source], all_units: list[Units]) -> bool:
    """Whether the fits have the same responses, in any order."""
    responses = [units.shown(each.fitted.y) for each, units in zip(sources, all_units, strict=True)]
    if any(values.dtype == object for values in responses):
        # Labels are coded in an order that depends on the family, so compare their counts.
        responses = [pd.Series(values).value_counts().to_numpy() for values in responses]
    first, *others = map(np.sort, responses)
    rounding = 1e-9 * np.abs(first).max()
    return all(
        len(other) == len(first) and np.allclose(other, first, rtol=0, atol=rounding)
        for other in others
    )
