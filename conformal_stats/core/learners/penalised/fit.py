"""A fitted GLM with smooths, random effects or ridge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Ints, row_products, thinned
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.fit import Coefficients, Fit, Information
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.learners.penalised.cholesky import by_grouping
from conformal_stats.core.learners.penalised.information import (
    Satterthwaite,
    by_row,
    covariance_root,
)
from conformal_stats.core.learners.penalised.reweighting import Optimum, maximise
from conformal_stats.core.penalties import Grouping, Penalty, Smooth
from conformal_stats.core.rows import Rows

# A standard deviation under this share of a typical level's standard error stands for 0.
_NEGLIGIBLE = 2e-3


@dataclass(frozen=True, eq=False)
class RandomEffects:
    """A grouping's `effects`, as levels by columns, and their `covariance`.

    `uncertainty` is each level's covariance given its rows and all other effects. Both arrays end
    with an entry for a new level.
    """

    grouping: Grouping
    effects: Floats
    covariance: Floats
    uncertainty: Floats

    def at(self, rows: Rows) -> Floats:
        effects = self.effects.take(self.grouping.levels(rows), axis=0)
        return row_products(self.grouping.slopes(rows), effects)

    def variance_at(self, rows: Rows) -> Floats:
        slopes = self.grouping.slopes(rows)
        uncertainty = self.uncertainty.take(self.grouping.levels(rows), axis=0)
        return np.einsum("ia,iab,ib->i", slopes, uncertainty, slopes)


@dataclass(frozen=True, eq=False)
class PenalisedFit(Fit):
    """Its linear predictor is (x − centre) @ slopes, plus the `random` effects.

    `term_freedom` holds the effective degrees of freedom of each penalised term, and
    `total_freedom` also counts the plain columns. `scale` is the dispersion that REML used.
    """

    penalties: Sequence[Penalty]
    family: Family
    centre: Floats
    slopes: Floats
    # The columns that are not aliased.
    kept: Ints
    random: Sequence[RandomEffects]
    term_freedom: Mapping[str, float]
    total_freedom: float
    converged: bool
    scale: float = 1.0
    magnitude: float = 0.0

    def eta(self, rows: Rows) -> Floats:
        values = np.empty(len(rows))
        for block in blocks(*rows.x.shape):
            np.matmul(rows.x[block] - self.centre, self.slopes, out=values[block])
        for each in self.random:
            values += each.at(rows)
        return rows.plus_offset(values)

    def mean(self, rows: Rows) -> Floats:
        return self.family.mean(self.eta(rows))

    def effect_variance(self, rows: Rows) -> Floats | None:
        if not self.random:
            return None
        variance = np.sum([each.variance_at(rows) for each in self.random], axis=0)
        if self.family.link == "Identity":
            return variance
        return variance * self.family.slope(self.eta(rows)) ** 2

    @property
    def coefficients(self) -> Coefficients:
        values = self.slopes.copy()
        values[:1] -= self.centre @ self.slopes
        return Coefficients(values[self.kept], self.kept)

    @property
    def freedom(self) -> float:
        return self.total_freedom

    @property
    def freedom_by_penalty(self) -> Mapping[str, float]:
        return self.term_freedom

    def information(self, rows: Rows, y: Floats) -> Information:
        # No fit keeps its design, since each fold has one.
        rows, y = self.family.as_glm(rows, y)
        optimum = maximise(rows, y, self.family, self.penalties)
        is_tested = np.ones(len(self.kept), dtype=bool)
        for penalty in self.penalties:
            if isinstance(penalty, Smooth):
                is_tested &= ~np.isin(self.kept, penalty.columns)
        lines = optimum.reml.equations.design.transform.copy()
        # The intercept takes up the centring of the other columns.
        lines[:1] -= self.centre @ lines
        lines = lines[self.kept[is_tested]]
        gradients = Likelihood(rows, y, self.family).gradients(self.eta(rows))
        return Information(
            root=lines @ covariance_root(optimum.reml),
            by_row=lambda: by_row(optimum, gradients, rows.clusters),
            tested=np.flatnonzero(is_tested),
            degrees=Satterthwaite(optimum.reml, lines) if self.random else None,
        )


def fit_penalised(
    rows: Rows, y: Floats, family: Family, penalties: Sequence[Penalty]
) -> PenalisedFit:
    """Fit a GLM, with everything chosen from these rows alone."""
    optimum = maximise(rows, y, family, penalties)
    solution = optimum.reml.solution
    design = solution.equations.design
    slopes = design.transform @ optimum.coordinates[design.random.size :]
    freedom = {name: solution.dense_freedom[own].sum() for name, own in design.owners.items()}
    total_freedom = solution.dense_freedom.sum()
    for each, matrix in zip(design.random.effects, solution.level_freedom, strict=True):
        total_freedom += matrix.trace()
        freedom |= {name: matrix[term, term].trace() for name, term in each.grouping.terms.items()}
    sample = rows.x[thinned(len(y), 20)] - design.centre
    return PenalisedFit(
        penalties=penalties,
        family=optimum.family,
        centre=design.centre,
        slopes=slopes,
        kept=np.flatnonzero(design.transform.any(axis=1)),
        random=sorted(_random_effects(optimum), key=lambda each: each.grouping.place),
        term_freedom={name: max(float(value), 0.0) for name, value in freedom.items()},
        total_freedom=float(total_freedom),
        scale=solution.scale,
        converged=optimum.converged,
        magnitude=float(np.mean(np.abs(sample) @ np.abs(slopes))),
    )


def _random_effects(optimum: Optimum) -> list[RandomEffects]:
    """Each grouping's effects and covariances, in the units of its own columns."""
    reml = optimum.reml
    prior = reml.prior
    random = reml.equations.design.random
    scale = reml.solution.scale
    axes, deviations = reml.principal
    roots = axes * np.where(deviations > _NEGLIGIBLE, deviations, 0.0)
    coordinates = by_grouping(optimum.coordinates, random.shapes)
    found = []
    for place, each in enumerate(random.effects):
        own = random.places[place]
        root = each.transform @ roots[own, own]
        covariance = scale * root @ root.T
        effects = np.zeros((each.grouping.count + 1, len(root)))
        effects[each.present] = (each.transform @ coordinates[place]).T * root.any(axis=1)
        to_columns = each.transform @ prior.blocks[place]
        inverses = reml.equations.by_level(prior, place).inverses
        uncertainty = covariance[None].repeat(len(effects), axis=0)
        uncertainty[each.present] = scale * to_columns @ inverses.T @ to_columns.T
        found.append(RandomEffects(each.grouping, effects, covariance, uncertainty))
    return found
