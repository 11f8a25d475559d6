"""Several fits in one table: ranked by their predictions, or side by side for a report."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.ranks import miscoverage
from conformal_stats.core.request import Smooth
from conformal_stats.data.frames import as_frame, positions_in
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.display.summary import Summary, Table, column, number, percent, row_name
from conformal_stats.errors import ConformalError, check_flags, held_warnings, listing, public, warn
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.gaps import with_gaps
from conformal_stats.fitting.source import Source, check_unseen, source_of
from conformal_stats.inference.converted import reported_estimates
from conformal_stats.inference.figures import is_mixed, textbook_figures, variance_components
from conformal_stats.inference.terms import Terms
from conformal_stats.prediction.evaluation import (
    Evaluation,
    GroupMeans,
    Question,
    averaged,
    evaluate,
    mean_with_error,
)
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import LabelUnits, Units

# --------------------------------------------------------------------------------------------------
# Fits ranked by their predictions.

_LONGEST_FORMULA = 30


@runtime_checkable
class HasBacktest(Protocol):
    """A fit that is judged by its forecasts of its own rows, where others hold rows out."""

    def _evaluate_backtest(self, question: Question, horizon: int) -> Evaluation: ...


@public
def compare(
    fits: Mapping[Any, Any] | Sequence[Any],
    newdata: Any = None,
    level: float = 0.95,
    *,
    back_transform: bool = False,
    unseen: str = "error",
    missing: str = "nan",
    horizon: int | None = None,
) -> PlottedTable:
    """Compare fits of one response. All should cover; the least interval score is best.

    Fits of labels are ranked by `crps`, which is then Brier's score of their distributions, or for
    ordered labels the ranked probability score. Sets of a few labels are too coarse to rank them.

    Fits of one column on different scales, such as ``price`` and ``log(price)``, are compared in
    that column's units.

    Parameters
    ----------
    fits : dict or list
        Fits or, if `newdata` is given, shifted fits. Those in a list are named by their formulas,
        with a dot for the terms that long ones share, and by the arguments in which they differ.
    newdata : DataFrame, optional
        Rows with responses. Without them, each fit is judged on its held-out calibration rows,
        where coverage is near the level by construction and the other columns tell more. Fits with
        `time` are judged on the rows that all their backtests have, after start-up.
    level : float, default 0.95
    back_transform : bool, default False
        Use the column's units even if all fits share a scale.
    unseen : {"error", "nan"}, default "error"
        As in `ConformalFit.evaluate`.
    missing : {"nan", "refit"}, default "nan"
        As in `ConformalFit.predict`.
    horizon : int, optional
        How many steps ahead those backtests forecast. By default, 1.

    Returns
    -------
    PlottedTable
        A line per fit, with the columns of `ConformalFit.evaluate`; the `rmse` of `fit`; and the
        `difference` of its score from the best, row by row, with `difference_se`. A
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
    check_flags(back_transform=back_transform)
    listed = list(fits.values()) if isinstance(fits, Mapping) else fits
    by_backtest = (
        newdata is None
        and isinstance(listed, Sequence)
        and all(isinstance(fit, HasBacktest) for fit in listed)
    )
    sources = _named_sources(fits, listed, has_rows=by_backtest or newdata is not None)
    if horizon is not None and not by_backtest:
        raise ConformalError("`horizon` is for fits with `time`, without `newdata`. Leave it out.")
    everyone = [source.fitted for source in sources.values()]
    _check_same_footing(everyone, newdata)
    all_units = _common_units(everyone, back_transform)
    questions = [Question(alpha, units, unseen=unseen) for units in all_units]
    judged = [with_gaps(source, missing, alpha) for source in sources.values()]
    if by_backtest:
        evaluations = _on_common_rows(listed, questions, 1 if horizon is None else horizon)
    else:
        evaluations = _evaluations(judged, newdata, questions)
    lines = [_line(evaluation) for evaluation in evaluations]
    score = _ranking_score(everyone)
    means = np.array([_mean_score(evaluation, score) for evaluation in evaluations])
    best = evaluations[np.argmin(np.where(np.isnan(means), np.inf, means))]
    for line, evaluation in zip(lines, evaluations, strict=True):
        line["difference"], line["difference_se"] = _difference(evaluation, best, score)
    frame = pd.DataFrame(lines, pd.Index(list(sources), name="fit", tupleize_cols=False))

    if newdata is not None and len({line["n"] for line in lines}) > 1:
        warn("The fits were judged on different rows, since some lack a predictor. See `n`.")
    measures = {_measure(each.fitted) for each in sources.values()}
    if len(measures) > 1:
        warn(
            f"The fits measure a miss in different ways: {' and '.join(sorted(measures))}. So "
            "their `interval_score` and `crps` cannot be compared. Read `coverage` and `width`."
        )
    if newdata is None and not by_backtest and not _share_rows(list(sources.values()), all_units):
        warn(
            "The fits were made on different rows, so their held-out figures differ for that "
            "reason too. Fit them on the same complete rows, or give `newdata`."
        )
    kind = "comparison of labels" if score == "crps" else "comparison"
    return PlottedTable.of(kind, frame, level)


def _ranking_score(fits: list[FittedCall]) -> str:
    """The name of the score by which fits are ranked."""
    if any(each.design.labels is None for each in fits):
        return "interval_score"
    return "crps" if all(each.rule.has_distribution for each in fits) else "squared_error"


def _row_scores(evaluation: Evaluation, score: str) -> Floats:
    outcomes = evaluation.outcomes
    return outcomes.error**2 if score == "squared_error" else getattr(outcomes, score)


def _mean_score(evaluation: Evaluation, score: str) -> float:
    scores = _row_scores(evaluation, score)
    averages = GroupMeans(len(scores), evaluation.clusters, weights=evaluation.outcomes.weights)
    return averages.of(scores).item()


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


def _evaluations(
    sources: list[Source], newdata: Any, questions: list[Question]
) -> list[Evaluation]:
    """Judge each fit. Censored times are all judged up to the shortest follow-up."""
    fits = [source.fitted for source in sources]
    censored = [each for each in fits if each.family.is_censored]
    follow_up = min((each.distribution(None).follow_up for each in censored), default=np.inf)
    evaluations = [
        evaluate(source, newdata, question._replace(follow_up=follow_up))
        for source, question in zip(sources, questions, strict=True)
    ]
    return _with_shared_weights(evaluations, fits) if censored else evaluations


def _on_common_rows(
    fits: Sequence[HasBacktest], questions: list[Question], horizon: int
) -> list[Evaluation]:
    """Judge each fit's backtest, on the rows that all of them have."""
    evaluations = [
        fit._evaluate_backtest(question, horizon)
        for fit, question in zip(fits, questions, strict=True)
    ]
    rows = [_positions_in(evaluations[0], each) for each in evaluations]
    common = reduce(np.intersect1d, rows)
    if len(common) == 0:
        raise ConformalError(
            "The backtests have no row in common. Fit them to one table, or shorten `horizon`."
        )
    return [
        replace(each, outcomes=each.outcomes[np.isin(own, common)])
        for each, own in zip(evaluations, rows, strict=True)
    ]


def _positions_in(other: Evaluation, evaluation: Evaluation) -> Ints:
    """Where the judged rows are in the `other` one's table, or −1."""
    positions = evaluation.outcomes.positions
    if evaluation.frame.index.equals(other.frame.index):
        return positions
    return positions_in(other.frame.index, evaluation.frame.index[positions])


def _with_shared_weights(evaluations: list[Evaluation], fits: list[FittedCall]) -> list[Evaluation]:
    """Those of the widest design, which tells most of the censoring, where the rows are its own."""
    widest = evaluations[int(np.argmax([len(each.design.names) for each in fits]))].outcomes
    return [
        replace(each, outcomes=replace(each.outcomes, weight=widest.weight))
        if np.array_equal(each.outcomes.positions, widest.positions)
        else each
        for each in evaluations
    ]


def _named_sources(fits: Any, listed: Any, has_rows: bool) -> dict[Any, Source]:
    is_usable = (
        isinstance(listed, Sequence)
        and len(listed) > 0
        and all(isinstance(fit, CanPredict) for fit in listed)
        and (has_rows or all(source_of(fit).has_held_out for fit in listed))
    )
    if not is_usable:
        raise ConformalError(
            '`fits` must be a list of fits, or map names to fits, as in {"linear": fit}. '
            "Shifted fits need `newdata`, and so do fits with `time` beside others."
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
    averages = GroupMeans(len(outcomes.error), evaluation.clusters, weights=outcomes.weights)
    columns = averaged(outcomes, averages) | {"rmse": np.sqrt(averages.of(outcomes.error**2))}
    return {name: values.item() for name, values in columns.items()}


def _difference(evaluation: Evaluation, best: Evaluation, score: str) -> tuple[float, float]:
    """The mean difference in a score over the rows that both have, and its error."""
    if evaluation is best:
        return 0.0, 0.0
    positions = _positions_in(best, evaluation)
    # The last place serves position −1, which stands for a row that the other table lacks.
    places = np.full(len(best.frame) + 1, -1)
    places[best.outcomes.positions] = np.arange(len(best.outcomes.positions))
    partners = places[positions]
    ours = _row_scores(evaluation, score)
    theirs = np.append(_row_scores(best, score), np.nan)[partners]
    paired = ~np.isnan(ours) & ~np.isnan(theirs)
    clusters = None if evaluation.clusters is None else evaluation.clusters[paired]
    weights = evaluation.outcomes[paired].weights
    with np.errstate(invalid="ignore"):
        return mean_with_error(ours[paired] - theirs[paired], clusters, weights)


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


# --------------------------------------------------------------------------------------------------
# Fits side by side, as a paper prints them.

# Each figure of a fit, with its printed name and any fixed format.
_FIGURES = {
    "rows": ("Rows", ",.0f"),
    "r2": ("R²", ".3f"),
    "aic": ("AIC", "z,.1f"),
    "held_out_crps": ("Held-out CRPS", ""),
}
_NO_RATIO = "none"


@public
def table(
    fits: Mapping[Any, Any] | Sequence[Any], level: float = 0.95, *, exp: bool = False
) -> Summary:
    """Set fits side by side, with their estimates, standard errors, AIC and held-out score.

    Parameters
    ----------
    fits : dict or list
        Fits of any kind. Those in a list are numbered.
    level : float, default 0.95
        Of the limits that `exp` shows.
    exp : bool, default False
        Show odds, rate, time or hazard ratios, with their limits in place of standard errors.

    Returns
    -------
    Summary
        Its `table` is the printed text. The numbers are in `estimates`, `std_errors` and `figures`,
        each with a column for each fit. The score is the CRPS of `compare`, and the least is best.

    Examples
    --------
    >>> data = cs.designs.linear.draw(200, seed=1)
    >>> cs.table({"small": cs.conformal("y ~ z", data), "big": cs.conformal("y ~ z + w", data)})
    Fits side by side
    =================
    Estimates (standard errors):
                        small       big
      Intercept       -1.0668   -0.9795
                     (0.0951)  (0.0712)
      z                 3.221     2.350
                      (0.145)   (0.128)
      w                           1.629
                                (0.129)
      Rows                200       200
      R²                0.713     0.842
      AIC               689.0     572.4
      Held-out CRPS    0.7713    0.5766
    """
    miscoverage(level)
    check_flags(exp=exp)
    named = _named_fits(fits)
    everyone = [source_of(fit).fitted for fit in named.values()]
    coefficients = {
        name: _flat_coefficients(fit, level, exp)
        for (name, fit), fitted in zip(named.items(), everyone, strict=True)
        if fitted.fit.coefficients is not None
    }
    terms = list(dict.fromkeys(term for each in coefficients.values() for term in each.index))

    def numbers(key: str) -> pd.DataFrame:
        found = {name: each[key] for name, each in coefficients.items()}
        return pd.DataFrame(found, terms, list(named), dtype=float)

    scores = _held_out_crps({name: source_of(fit) for name, fit in named.items()})
    figures = pd.DataFrame(
        {
            name: textbook_figures(fitted) | {"rows": len(fitted.y), "held_out_crps": scores[name]}
            for name, fitted in zip(named, everyone, strict=True)
        },
        list(_FIGURES),
    ).dropna(how="all")

    lines = []
    if len({fitted.response for fitted in everyone}) > 1:
        lines.append(["Response", *(fitted.response for fitted in everyone)])
    if len({fitted.family.name for fitted in everyone}) > 1:
        lines.append(["Family", *(fitted.family.name for fitted in everyone)])
    ratios = [_ratio_of(fitted) for fitted in everyone]
    if exp and len(set(ratios) - {""}) > 1:
        lines.append(["Ratio of", *ratios])
    for term in terms:
        pairs = [_estimate_and_error(coefficients.get(name), term, exp) for name in named]
        lines += [[term, *(pair[0] for pair in pairs)], ["", *(pair[1] for pair in pairs)]]
    penalised = pd.DataFrame([_penalised_figures(fitted) for fitted in everyone])
    lines += [[name, *map(number, values)] for name, values in penalised.items()]
    for key, values in figures.iterrows():
        name, form = _FIGURES[key]
        texts = ["" if np.isnan(each) else format(each, form) for each in values]
        lines.append([name, *(texts if form else column(values))])
    text = pd.DataFrame([line[1:] for line in lines], [line[0] for line in lines], list(named))
    heading = f"Ratios ({percent(level)} limits)" if exp else "Estimates (standard errors)"
    return Summary(
        "Fits side by side",
        [
            Table("table", heading, text, most_rows=len(text)),
            Table("estimates", "Estimates", numbers("estimate"), most_rows=0),
            Table("std_errors", "Standard errors", numbers("std_error"), most_rows=0),
            Table("figures", "Figures", figures, most_rows=0),
            _table_notes(dict(zip(named, everyone, strict=True)), figures, exp),
        ],
    )


def _named_fits(fits: Any) -> dict[str, Terms]:
    named = {}
    if isinstance(fits, Mapping):
        named = {row_name(name): fit for name, fit in fits.items()}
    elif isinstance(fits, Sequence):
        named = {f"({place})": fit for place, fit in enumerate(fits, 1)}
    if not named or not all(isinstance(fit, Terms) for fit in named.values()):
        raise ConformalError(
            "`fits` must be a list of fits from cs.conformal, or map names to them, as in "
            '{"linear": fit}.'
        )
    return named


def _flat_coefficients(fit: Terms, level: float, exp: bool) -> pd.DataFrame:
    """With one name for each, so that those of several labels line up with any others."""
    coefficients = fit.coefficients(level, exp=exp)
    if exp and source_of(fit).fitted.family.is_censored:
        coefficients = coefficients.rename({"Log(scale)": "Scale (not a ratio)"})
    return coefficients.set_axis([row_name(name) for name in coefficients.index])


def _ratio_of(fitted: FittedCall) -> str:
    """What the exponential of a coefficient is a ratio of."""
    family = fitted.family
    if fitted.fit.coefficients is None:
        return ""
    if family.is_censored:
        return "hazards" if family.has_baseline_hazard else "times"
    if family.fit_is_label:
        return "cumulative odds" if family.is_ordered else "odds"
    if family.link == "Identity":
        return "geometric means" if _is_logged(fitted) else _NO_RATIO
    return {"Logit": "odds", "Log": "means", "CLogLog": "hazards"}.get(family.link, _NO_RATIO)


def _is_logged(fitted: FittedCall) -> bool:
    """Whether a step of 1 in the response multiplies its column by e."""
    transform = fitted.design.back_transform
    if transform is None or fitted.design.response_is_column:
        return False
    y = fitted.y[:2]
    with np.errstate(all="ignore"):
        return np.allclose(transform.inverse(y + 1) / transform.inverse(y), np.e)


def _estimate_and_error(coefficients: pd.DataFrame | None, term: str, exp: bool) -> list[str]:
    """Both are rounded at the third digit of the standard error."""
    if coefficients is None or term not in coefficients.index:
        return ["", ""]
    line = coefficients.loc[term]
    error = line["std_error"] * (line["estimate"] if exp else 1)
    form = ".3g"
    if 1e-5 < error < 1e9:
        form = f"z,.{max(2 - math.floor(math.log10(error)), 0)}f"
    if np.isnan(error):
        return [format(line["estimate"], form), ""]
    shown = [line["lower"], line["upper"]] if exp else [error]
    return [format(line["estimate"], form), f"({', '.join(format(each, form) for each in shown)})"]


def _penalised_figures(fitted: FittedCall) -> dict[str, float]:
    """What stands for the smooths and random terms, whose coefficients are not shown."""
    smooths = [each.name for each in fitted.reader.penalties if isinstance(each, Smooth)]
    freedom = fitted.fit.freedom_by_penalty
    figures = {f"edf of {name}": freedom[name] for name in smooths if name in freedom}
    if is_mixed(fitted):
        for line in variance_components(fitted).itertuples():
            figures[f"sd of {line.group}: {line.term}".removesuffix(": ")] = line.sd
    return figures


def _shared_units(fits: list[FittedCall]) -> list[Units]:
    """Those in which `compare` would judge the fits, or none if it would refuse them."""
    try:
        _check_same_footing(fits, None)
        return _common_units(fits, back_transform=False)
    except ConformalError:
        return []


def _held_out_crps(sources: dict[str, Source]) -> dict[str, float]:
    """Fits of one column are judged in that column's units, and any others each in their own."""
    names = [name for name, each in sources.items() if each.fitted.method.scores_held_out_rows]
    fits = [sources[name].fitted for name in names]
    if shared := _shared_units(fits):
        groups = [dict(zip(names, shared, strict=True))]
    else:
        groups = [{name: Units.of(sources[name].fitted)} for name in names]
    scores = dict.fromkeys(sources, np.nan)
    # The score has no level, so nothing that is said of some level's intervals applies.
    with held_warnings():
        for group in groups:
            questions = [Question(Fraction(1, 2), units) for units in group.values()]
            evaluations = _evaluations([sources[name] for name in group], None, questions)
            for name, evaluation in zip(group, evaluations, strict=True):
                scores[name] = _mean_score(evaluation, "crps")
    return scores


def _likelihood_kind(fitted: FittedCall) -> str:
    family = fitted.family
    if family.is_censored and family.has_baseline_hazard:
        return "Cox's partial likelihood"
    return "a discrete likelihood" if family.discrete else "a continuous likelihood"


def _figure_notes(fits: dict[str, FittedCall], figures: pd.DataFrame) -> list[str]:
    """Say which of the printed figures are on different scales."""
    is_shown = figures.reindex(list(_FIGURES)).notna()
    with_aic, with_crps = (
        [fitted for name, fitted in fits.items() if is_shown.loc[key, name]]
        for key in ("aic", "held_out_crps")
    )
    notes = []
    if len(kinds := sorted(set(map(_likelihood_kind, with_aic)))) > 1:
        notes.append(f"AIC cannot be compared between {' and '.join(kinds)}.")
    if len(measures := sorted(set(map(_measure, with_crps)))) > 1:
        notes.append(
            f"CRPS cannot be compared, since the fits measure a miss {' and '.join(measures)}."
        )
    elif len(with_crps) > 1 and not _shared_units(with_crps):
        notes.append(
            "CRPS cannot be compared, since the fits differ in their units, censoring or weights."
        )
    return notes


def _ratio_notes(fits: dict[str, FittedCall], exp: bool) -> list[str]:
    ratios = {name: _ratio_of(fitted) for name, fitted in fits.items()}
    notes = [
        f"Column {name} has exponentials of coefficients, which are not ratios on its scale."
        for name, ratio in ratios.items()
        if exp and ratio == _NO_RATIO
    ]
    if {"hazards", "times"} <= set(ratios.values()):
        notes.append("Effects on hazards and on times run in opposite directions.")
    return notes


def _table_notes(fits: dict[str, FittedCall], figures: pd.DataFrame, exp: bool) -> str:
    notes = []
    for name, fitted in fits.items():
        if fitted.fit.coefficients is not None:
            estimates = reported_estimates(fitted, "`table`")
            notes += [f"Column {name} is {estimates.premise}."] if estimates.is_robust else []
    first, *others = fits.values()
    responses = np.sort(first.fitting.y)
    if any(each.response != first.response for each in others):
        notes.append("The responses differ, so AIC and R² cannot be compared.")
    elif any(not np.array_equal(np.sort(each.fitting.y), responses) for each in others):
        notes.append("The fits were made on different rows, so their figures cannot be compared.")
    return " ".join(notes + _figure_notes(fits, figures) + _ratio_notes(fits, exp))
