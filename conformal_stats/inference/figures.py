"""What a summary says of the model itself: its coefficients, and the figures that R prints."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.base import learner_for
from conformal_stats.core.learners.penalised.fit import PenalisedFit, RandomEffects
from conformal_stats.core.request import Grouping, Request
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import held_out_chances
from conformal_stats.display.summary import Block, Table, number
from conformal_stats.errors import held_warnings, listing
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.formula.coding import GroupingCoder
from conformal_stats.inference.converted import reported_estimates
from conformal_stats.inference.diagnostics import concordance
from conformal_stats.inference.estimates import Estimates, likelihood_of
from conformal_stats.prediction.audit import describe_pvalue
from conformal_stats.prediction.predicting import residuals_of

# Beyond this dispersion, a 5% test rejects about 8% of true hypotheses.
_HARMFUL_DISPERSION = 1.25
# Even the mean has a held-out R² a little under 0.
_HARMFUL_R_SQUARED = -0.1
# A row dominates the squared error with this share of it, and this many times the others' mean.
_HIGH_SHARE = 0.25
_HIGH_RATIO = 25


def model_blocks(fitted: FittedCall, detail: bool = False) -> list[Block]:
    """The coefficients with their notes, and the figures of the fit as a whole."""
    blocks: list[Block] = []
    # A summary prints what other calls would warn of.
    with held_warnings() as cautions:
        figures = (
            textbook_figures(fitted) | _figures_of_labels(fitted) | _held_out_r_squared(fitted)
        )
        if fitted.fit.coefficients is not None:
            estimates = reported_estimates(fitted, "The summary")
            blocks += [
                Table("coefficients", f"Coefficients ({estimates.premise})", estimates.table()),
                *cautions,
                fitted.fit.explain_coefficients(fitted.design.labels),
                _dispersion(fitted, estimates),
                _aliased(fitted),
                *variance_blocks(fitted),
                *_penalties(fitted, detail),
            ]
    if figures:
        blocks.append(Table("figures", "Fit", pd.DataFrame(figures, [""])))
    # Where the cause lies elsewhere, and has been named, the terms are not blamed.
    is_harmful = figures.get("held_out_r2", 0.0) < _HARMFUL_R_SQUARED
    if is_harmful and not cautions and dominant_error(fitted) is None:
        blocks.append(_worse_than_the_mean(fitted))
    return blocks


def _worse_than_the_mean(fitted: FittedCall) -> str:
    text = (
        "On held-out rows, the fit predicts worse than the mean of the response would. The "
        "intervals cover, but are needlessly wide."
    )
    if fitted.call.cluster is not None:
        return f"{text} Whole clusters are held out, so they may be too few, or too unlike."
    if fitted.call.learner is not None or fitted.call.penalty is not None:
        return f"{text} Try fewer terms, or a simpler model."
    return f'{text} Try fewer terms, penalty="ridge", or the log of a skewed predictor.'


def textbook_figures(fitted: FittedCall) -> dict[str, float]:
    """Those that R prints under the coefficients. A fit without coefficients has none."""
    if fitted.fit.coefficients is None:
        return {}
    estimates = reported_estimates(fitted, "The summary")
    rows = fitted.fitting.rows
    y = fitted.fitting.y
    fit = fitted.fit
    residuals = residuals_of(fitted)
    deviance = fit.deviance(rows, y)
    null_deviance = _null_deviance(fitted)
    if not fit.family.is_least_squares:
        figures = {"null_deviance": null_deviance, "deviance": deviance}
    else:
        unexplained = deviance / null_deviance if null_deviance > 0 else np.nan
        null_df = residuals.count - fitted.design.has_intercept
        figures = {
            "residual_sd": np.sqrt(residuals.dispersion),
            "r2": 1 - unexplained,
            "adjusted_r2": 1 - unexplained * null_df / (residuals.df or np.nan),
        }
        slopes = estimates.columns >= fitted.design.has_intercept
        if fitted.learner.is_likelihood and slopes.any():
            test = estimates.wald_test(slopes, np.zeros_like(slopes))
            is_chi_squared = estimates.degrees == np.inf
            figures["F"] = test.statistic / test.df if is_chi_squared else test.statistic
            figures["pvalue"] = test.pvalue
    figures["df"] = residuals.df
    likelihood = likelihood_of(fitted)
    figures["aic"] = 2 * (likelihood.parameters - likelihood.log)
    if fit.family.is_censored:
        figures["concordance"] = concordance(fitted)
    return {name: value for name, value in figures.items() if not np.isnan(value)}


def _null_deviance(fitted: FittedCall) -> float:
    """That of the intercept and the offset alone, at the fit's own dispersion."""
    rows = fitted.fitting.rows
    rows = replace(rows, matrix=np.ones((len(rows), int(fitted.design.has_intercept))))
    arguments = {name: True for name in ("trials", "sampling") if fitted.learner.request.has(name)}
    request = Request(fitted.fit.family, arguments)
    with held_warnings():
        fit = learner_for(request)(request).fit(rows, fitted.fitting.y)
    return fit.deviance(rows, fitted.fitting.y)


class Chances(NamedTuple):
    """Some rows, the codes of their labels, and their probabilities of each label."""

    rows: Rows
    y: Floats
    chances: Floats
    is_held_out: bool

    @property
    def weights(self) -> Floats:
        return self.rows.roles.get("sampling", np.ones(len(self.y)))

    @property
    def codes(self) -> list[int]:
        """Those to be judged. Of two labels, the first says nothing more."""
        return [1] if self.chances.shape[1] == 2 else np.unique(self.y).astype(int).tolist()


@once_per_fit
def chances_of(fitted: FittedCall) -> Chances:
    """A plain model's fitted probabilities, as in R. Any other's would flatter it."""
    if not fitted.learner.is_likelihood:
        chances = held_out_chances(fitted.calibration)
        return Chances(fitted.scored.rows, fitted.scored_y, chances, is_held_out=True)
    # Rounding error must not part equal rows.
    chances = fitted.fit.mean(fitted.fitting.rows).round(12)
    if chances.ndim == 1:
        chances = np.column_stack([1 - chances, chances])
    return Chances(fitted.fitting.rows, fitted.fitting.y, chances, is_held_out=False)


def _figures_of_labels(fitted: FittedCall) -> dict[str, float]:
    """AUC and Brier's score. Of several labels, each one's AUC counts by its share of the rows."""
    if fitted.design.labels is None:
        return {}
    judged = chances_of(fitted)
    weights = judged.weights / judged.weights.sum()
    pairs = [(judged.chances[:, code], judged.y == code) for code in judged.codes]
    shares = [weights @ has_label for _, has_label in pairs]
    if np.ptp(judged.y) == 0:
        return {}
    areas = [_area_under_roc(chances, has_label, weights) for chances, has_label in pairs]
    prefix = "held_out_" if judged.is_held_out else ""
    return {
        f"{prefix}auc": np.average(areas, weights=shares),
        f"{prefix}brier": sum(weights @ (chances - has_label) ** 2 for chances, has_label in pairs),
    }


def _area_under_roc(chances: Floats, has_label: Mask, weights: Floats) -> float:
    """The chance that a row with the label is ranked above one without. A tie counts half."""
    ranks = np.unique(chances, return_inverse=True)[1]
    with_label = np.bincount(ranks, weights * has_label)
    without = np.bincount(ranks, weights * ~has_label)
    return float(with_label @ (without.cumsum() - without / 2) / with_label.sum() / without.sum())


def _held_out_r_squared(fitted: FittedCall) -> dict[str, float]:
    """The share of the calibration rows' squared deviations that held-out predictions explain."""
    y = fitted.scored_y
    has_means = fitted.family.has_variance and not fitted.reader.is_by_class
    if not has_means or not fitted.method.scores_held_out_rows or np.ptp(y) == 0:
        return {}
    weights = _scored_weights(fitted)
    deviations = y - np.average(y, weights=weights)
    return {"held_out_r2": 1 - float(_held_out_squares(fitted).sum() / (weights @ deviations**2))}


def dominant_error(fitted: FittedCall) -> tuple[int, float] | None:
    """The calibration row, if any, that dominates the held-out squared error, and its share."""
    if (
        not fitted.family.has_variance
        or fitted.family.has_labels
        or residuals_of(fitted).is_perfect
    ):
        return None
    squares = _held_out_squares(fitted)
    worst = int(squares.argmax())
    share = float(squares[worst] / (squares.sum() or 1.0))
    if share > _HIGH_SHARE and share * (len(squares) - 1) > _HIGH_RATIO * (1 - share):
        return worst, share
    return None


def _held_out_squares(fitted: FittedCall) -> Floats:
    """Each calibration row's squared held-out error, times its weight."""
    return _scored_weights(fitted) * (fitted.scored_y - fitted.calibration.held.fit) ** 2


def _scored_weights(fitted: FittedCall) -> Floats:
    rows = fitted.scored.rows
    return rows.weighted(rows.roles.get("sampling", np.ones(len(rows))))


def _aliased(fitted: FittedCall) -> str:
    assert fitted.fit.coefficients is not None
    columns = fitted.fit.coefficients.columns
    # Thresholds or a baseline hazard may take the place of the intercept.
    first = int(fitted.design.has_intercept)
    aliased = np.setdiff1d(np.arange(first, len(fitted.design.names)), columns)
    if len(aliased) == 0:
        return ""
    return f"Dropped as aliased with earlier columns: {listing(fitted.names(aliased), most=20)}."


def _penalties(fitted: FittedCall, detail: bool) -> list[Block]:
    if not fitted.fit.freedom_by_penalty:
        return []
    widths: dict[str, int] = {}
    for penalty in fitted.reader.penalties:
        widths |= penalty.widths
    table = pd.DataFrame({"edf": fitted.fit.freedom_by_penalty}).rename_axis("term")
    table["columns"] = pd.Series(widths)
    heading = "Effective degrees of freedom of the penalised terms"
    # The variances say all that matters of a random term.
    is_shown = detail or any(not isinstance(each, Grouping) for each in fitted.reader.penalties)
    return [Table("penalties", heading, table, most_rows=len(table) if is_shown else 0)]


def _dispersion(fitted: FittedCall, estimates: Estimates) -> str:
    """A note on counts, whose tests assume a variance that the data may not have."""
    from scipy.special import chdtrc

    family = fitted.family
    residuals = residuals_of(fitted)
    if residuals.is_perfect:
        return "The fit is exact but for rounding, so there are no tests."
    is_assumed = family.discrete and not (family.has_labels or family.learns_dispersion)
    if not is_assumed or np.isnan(residuals.dispersion):
        return ""
    text = f"The dispersion is {number(residuals.dispersion, 3)}"
    if family.has_free_scale or "scale" in (fitted.call.inference or {}):
        return f"{text}, and the tests allow for it."
    text += f", where the {family.name} family assumes 1."
    pvalue = chdtrc(residuals.df, residuals.dispersion * residuals.df)
    if estimates.is_robust:
        return f"{text} These tests do not rest on that assumption."
    if residuals.dispersion < 1 / _HARMFUL_DISPERSION and pvalue > 0.95:
        return f"{text} So these tests err on the side of caution."
    if residuals.dispersion <= _HARMFUL_DISPERSION:
        return f"{text} That does the tests little harm."
    if pvalue >= 0.05:
        return f"{text} Chance can explain that ({describe_pvalue(pvalue)})."
    if pvalue < 0.01:
        text += " So these tests are void, as their standard errors are too small"
    else:
        text += (
            f" Chance hardly explains that ({describe_pvalue(pvalue)}), so a term may be missing, "
            "or the standard errors too small"
        )
    if (quasi := f"quasi{family.name}") in FAMILIES:
        text += f': use family="{quasi}"'
    return f"{text}. The conformal sets do not rest on that assumption."


# --------------------------------------------------------------------------------------------------
# What a mixed model says of its random effects: their variances, and their predicted values.

# A correlation matrix with an eigenvalue under this is singular.
_SINGULAR = 1e-9


def _groupings(fitted: FittedCall) -> list[tuple[GroupingCoder, RandomEffects]]:
    assert isinstance(fitted.fit, PenalisedFit)
    return list(zip(fitted.design.groupings, fitted.fit.random, strict=True))


def is_mixed(fitted: FittedCall) -> bool:
    return isinstance(fitted.fit, PenalisedFit) and bool(fitted.fit.random)


def random_effects(fitted: FittedCall) -> dict[str, pd.DataFrame]:
    return {
        coder.name: pd.DataFrame(random.effects[:-1], coder.index, coder.slope_names, copy=True)
        for coder, random in _groupings(fitted)
    }


def variance_components(fitted: FittedCall) -> pd.DataFrame:
    """As lme4 prints them: each effect has its correlations with those before it in its term."""
    lines = []
    for coder, random in _groupings(fitted):
        for term in random.grouping.terms.values():
            covariance = random.covariance[term, term]
            correlations = _correlations(covariance)
            for place, name in enumerate(coder.slope_names[term]):
                line = {"group": coder.name, "term": name, "sd": np.sqrt(covariance[place, place])}
                line["correlation"] = correlations[place, 0] if place else np.nan
                line |= {f"correlation_{j + 1}": correlations[place, j] for j in range(1, place)}
                lines.append(line)
    assert isinstance(fitted.fit, PenalisedFit)
    if fitted.family.has_free_scale:
        lines.append({"group": "Residual", "term": "", "sd": np.sqrt(fitted.fit.scale)})
    return pd.DataFrame(lines)


def _correlations(covariance: Floats) -> Floats:
    deviations = np.sqrt(covariance.diagonal())
    products = np.outer(deviations, deviations)
    return (covariance / np.where(products > 0, products, np.nan)).clip(-1, 1)


def variance_blocks(fitted: FittedCall) -> list[Block]:
    """The summary's table of variances, and a sentence for each that the data leave in doubt."""
    if not is_mixed(fitted):
        return []
    groupings = _groupings(fitted)
    counts = ", ".join(f"{len(coder.cells):,} levels of {coder.name}" for coder, _ in groupings)
    table = variance_components(fitted).set_index(["group", "term"]).dropna(axis=1, how="all")
    notes = []
    for coder, random in groupings:
        notes += _singular_terms(coder, random) + _thin_levels(fitted, coder, random)
    return [Table("variance_components", f"Random effects ({counts})", table), " ".join(notes)]


def _singular_terms(coder: GroupingCoder, random: RandomEffects) -> list[str]:
    notes = []
    for name, term in random.grouping.terms.items():
        covariance = random.covariance[term, term]
        zeros = np.array(coder.slope_names[term])[covariance.diagonal() == 0].tolist()
        if zeros:
            notes.append(
                f"In {name}, the variance of {listing(zeros)} is estimated as 0: the levels differ "
                "in it by no more than chance."
            )
        elif np.linalg.eigvalsh(_correlations(covariance))[0] < _SINGULAR:
            notes.append(
                f"The effects of {name} are perfectly correlated, which lme4 calls a singular fit: "
                "the data cannot tell them all apart. Predictions are unharmed."
            )
    return notes


def _thin_levels(fitted: FittedCall, coder: GroupingCoder, random: RandomEffects) -> list[str]:
    """Name the levels whose own rows are too few, or too much alike, to give their effects."""
    rows = fitted.fitting.rows
    levels = random.grouping.levels(rows)
    sizes = np.bincount(levels, minlength=len(coder.cells))
    if sizes.max() == 1 and fitted.family.has_free_scale:
        return [
            f"Every level of {coder.name} has one row, so its variance cannot be told from the "
            "residual one."
        ]
    notes = []
    if (sizes == 1).any():
        notes.append(f"There is only one row in {_some(coder, sizes == 1)}.")
    slopes = pd.DataFrame(random.grouping.slopes(rows)).groupby(levels)
    is_flat = (slopes.max() == slopes.min()).reindex(range(len(sizes)), fill_value=False)
    for column, name in enumerate(coder.slope_names):
        is_blind = is_flat[column].to_numpy() & (sizes > 1)
        if name != "Intercept" and is_blind.any():
            notes.append(f"The value of {name} never varies in {_some(coder, is_blind)}.")
    return [*notes, "The effects there lean on the other levels."] if notes else []


def _some(coder: GroupingCoder, marks: Floats) -> str:
    """Count the marked levels and name them, so that no label reads as a count."""
    labels = coder.index[marks].tolist()
    count = "1 level" if len(labels) == 1 else f"each of {len(labels):,} levels"
    return f"{count} of {coder.name} (labelled {listing(labels, most=3)})"
