"""What a mixed model says of its random effects: their variances, and their predicted values."""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.penalised.fit import PenalisedFit, RandomEffects
from conformal_stats.display.summary import Block, Table
from conformal_stats.errors import listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.formula.coding import GroupingCoder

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
        notes.append(f"Levels of {coder.name} with one row: {_some(coder, sizes == 1)}.")
    slopes = pd.DataFrame(random.grouping.slopes(rows)).groupby(levels)
    is_flat = (slopes.max() == slopes.min()).reindex(range(len(sizes)), fill_value=False)
    for column, name in enumerate(coder.slope_names):
        is_blind = is_flat[column].to_numpy() & (sizes > 1)
        if name != "Intercept" and is_blind.any():
            notes.append(
                f"Levels of {coder.name} in which {name} never varies: {_some(coder, is_blind)}."
            )
    return [*notes, "Their effects lean on the other levels."] if notes else []


def _some(coder: GroupingCoder, marks: Floats) -> str:
    return listing(coder.index[marks].tolist(), most=3)
