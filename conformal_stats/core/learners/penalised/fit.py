"""A GLM with smooths, random effects or ridge: its fit, its covariance and its learner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np

from conformal_stats.arrays import Floats, Ints, row_products, thinned
from conformal_stats.blocks import blocks, one_blas_thread
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.fit import Coefficients, Fit, Information, RowInformation
from conformal_stats.core.learners.likelihood import Likelihood
from conformal_stats.core.learners.penalised.cholesky import by_grouping
from conformal_stats.core.learners.penalised.design import RandomDesign
from conformal_stats.core.learners.penalised.marginal import Laplace, has_one_effect
from conformal_stats.core.learners.penalised.reml import Reml, nearest_maximum
from conformal_stats.core.learners.penalised.reweighting import Optimum, maximise
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.request import Grouping, Penalty, Request, Ridge, Smooth, is_nested
from conformal_stats.core.rows import Rows

# --------------------------------------------------------------------------------------------------
# What a penalised fit knows of its plain coefficients, with the penalties taken as priors.
#
# References
# ----------
# Kuznetsova, Brockhoff and Christensen (2017), "lmerTest package: tests in linear mixed effects
# models", Journal of Statistical Software 82, section 2.

_DIFFERENCE = 1e-3
# A direction of the variances that has less information than this is left out, as at a boundary.
_LEAST_INFORMATION = 1e-4
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def covariance_root(reml: Reml) -> Floats:
    """R, where R Rᵀ is the covariance of the dense coordinates over the scale."""
    return reml.prior.deviations[:, None] * reml.solution.dense.root.T


class Satterthwaite:
    """The degrees of freedom of the chi-squared law that a contrast's estimated variance is near.

    `lines` turn the dense coordinates into the tested coefficients.
    """

    def __init__(self, reml: Reml, lines: Floats) -> None:
        self.reml = reml
        root = covariance_root(reml)
        # All tests lie in this span, so only its part of each covariance is kept.
        self.span = np.linalg.qr((lines @ root).T)[0]
        self.lines = np.linalg.solve(root.T, self.span).T

    @cached_property
    def _changes(self) -> Floats:
        """The relative change in the covariance, for one standard error of each parameter.

        The parameters are first turned so that their estimates are independent.
        """
        reml = self.reml.turned()
        information = []
        slopes = []
        for step in _DIFFERENCE * np.eye(len(reml.parameters)):
            below = reml.moved(-step)
            above = reml.moved(step)
            information.append((below.gradient - above.gradient) / (2 * _DIFFERENCE))
            slopes.append((self._covariance(above) - self._covariance(below)) / (2 * _DIFFERENCE))
        values, vectors = np.linalg.eigh(np.add(information, np.transpose(information)) / 2)
        is_known = values > _LEAST_INFORMATION
        return np.tensordot(vectors[:, is_known] / np.sqrt(values[is_known]), slopes, (0, 0))

    def _covariance(self, point: Reml) -> Floats:
        root = self.lines @ covariance_root(point)
        return root @ root.T * (point.solution.scale / self.reml.solution.scale)

    def __call__(self, contrasts: Floats) -> float:
        """For several contrasts, those of the F law that has the mean of their average t²."""
        equations = self.reml.equations
        inside = self.span.T @ contrasts
        variances = np.sum(np.einsum("ic,aic->ac", inside, self._changes @ inside) ** 2, axis=0)
        if equations.scale is None:
            variances += 2 / equations.residual_rows
        # Beyond a million, t is normal.
        degrees = 2 / np.maximum(variances, 2e-6)
        if degrees.min() <= 2:
            return float(degrees[0]) if len(degrees) == 1 else 2.0
        return float(2 + 1 / np.mean(1 / (degrees - 2)))


def by_row(reml: Reml, gradients: Floats, clusters: Ints | None) -> RowInformation:
    """Each row's part, once the random effects have taken theirs out of the dense columns.

    The prior of a level's effects counts as data too, and goes with one of the level's rows.
    """
    solution = reml.solution
    design = solution.equations.design
    random = design.random
    whitened = design.combine(solution.prior.times(solution.dense_root))
    terms = whitened * gradients[:, None]
    roots = [whitened * np.sqrt(solution.equations.weights)[:, None]]
    directions = by_grouping(solution.dense_root, random.shapes)
    estimates = by_grouping(solution.spherical, random.shapes)
    for each, lines, spherical in zip(random.effects, directions, estimates, strict=True):
        bearers = _one_row_of_each(each.codes, clusters)
        terms[bearers] -= np.sum(lines * spherical, axis=0)
        for line in lines:
            roots.append(np.zeros_like(whitened))
            roots[-1][bearers] = line
    return RowInformation(terms, np.stack(roots, axis=1))


class JointInformation:
    """The observed information of a marginal likelihood, on the coefficients and the variances.

    Its first coordinates move the coefficients alone. The others move the variances, and take the
    coefficients along. All is in the coordinates of the working model, and over the scale.
    """

    def __init__(self, point: Laplace) -> None:
        self.point = point
        self.working_root = covariance_root(point.working)
        dense, across, variances = point.observed_information(self.working_root)
        values, vectors = np.linalg.eigh(dense)
        # Under separation, rounding can leave a direction with less than no information.
        values = np.maximum(values, _LEAST_INFORMATION)
        # A symmetric root keeps the working model's axes, in which its rows' parts are given.
        self.dense = vectors / np.sqrt(values) @ vectors.T
        self.across = self.dense.T @ across
        values, vectors = np.linalg.eigh(variances - self.across.T @ self.across)
        is_known = values > _LEAST_INFORMATION * point.scale
        self.variances = vectors[:, is_known] / np.sqrt(values[is_known])

    def information(self, lines: Floats, tested: Ints, clusters: Ints | None) -> Information:
        """That of the coefficients which these `lines` make of the dense coordinates."""
        alone = lines @ self.working_root @ self.dense
        satterthwaite = Satterthwaite(self.point.working, lines)

        def degrees(contrasts: Floats) -> float:
            working = np.linalg.solve(self.dense.T, contrasts[: len(self.dense)])
            return satterthwaite(np.linalg.qr(working)[0])

        return Information(
            root=np.hstack([alone, -alone @ self.across @ self.variances]),
            by_row=lambda: self._by_row(clusters),
            tested=tested,
            degrees=degrees,
            variance_roots=self._variance_roots(),
        )

    def _by_row(self, clusters: Ints | None) -> RowInformation:
        """A level's score for the variances goes with one of its rows. All levels inform alike."""
        point = self.point
        gradients, roots = by_row(point.working, point.scale * point.row_gradients, clusters)
        gradients = gradients @ self.dense
        scores = -gradients @ self.across
        shares = np.zeros(len(scores))
        for each, own in zip(point.design.random.effects, point.level_scores(), strict=True):
            bearers = _one_row_of_each(each.codes, clusters)
            scores[bearers] += point.scale * own
            shares[bearers] += 1 / len(bearers) / len(point.design.random.effects)
        lines, width = roots.shape[1:]
        count = self.variances.shape[1]
        roots = np.pad(roots, [(0, 0), (0, count), (0, count)])
        roots[:, lines:, width:] = np.sqrt(shares)[:, None, None] * np.eye(count)
        return RowInformation(np.hstack([gradients, scores @ self.variances]), roots)

    def _variance_roots(self) -> list[Floats]:
        point = self.point
        first, second = (point.prior.root @ each for each in point.changes)
        moves = np.einsum("ak,bk,kc->abc", first, second, point.scale * self.variances)
        moves = np.pad(moves + moves.swapaxes(0, 1), [(0, 0), (0, 0), (len(self.dense), 0)])
        random = point.design.random
        found = {
            each.grouping.place: np.einsum("ia,jb,abc->ijc", *[each.transform] * 2, moves[own, own])
            for each, own in zip(random.effects, random.places, strict=True)
        }
        return [found[place] for place in sorted(found)]


def _one_row_of_each(levels: Ints, clusters: Ints | None) -> Ints:
    """Where levels cross the clusters, those rows are spread evenly over the clusters."""
    order = np.lexsort([levels] if clusters is None else [clusters, levels])
    sizes = np.bincount(levels)
    shares = _GOLDEN_RATIO * np.arange(len(sizes)) % 1
    return order[sizes.cumsum() - sizes + (shares * sizes).astype(int)]


# --------------------------------------------------------------------------------------------------
# A fitted GLM with smooths, random effects or ridge.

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
    `total_freedom` also counts the plain columns. `scale` is the dispersion that the fit used.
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
    # The pairs of groupings whose variances cannot be told apart.
    twins: Sequence[tuple[str, str]]
    scale: float = 1.0
    magnitude: float = 0.0
    # A fold's fit never keeps its design, and most others only once their covariance is asked for.
    _found: list[Optimum] = field(default_factory=list, init=False, repr=False)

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

    @property
    def likelihood_freedom(self) -> float:
        """The parameters of `log_likelihood` but for any dispersion. A smooth counts by its edf."""
        freedom = self.total_freedom
        for each in self.random:
            for name, term in each.grouping.terms.items():
                columns = term.stop - term.start
                freedom += columns * (columns + 1) / 2 - self.term_freedom[name]
        return round(freedom, 8)

    def _optimum(self, rows: Rows, y: Floats) -> Optimum:
        """Find the fit again, from the rows that it was made of."""
        if not self._found:
            with one_blas_thread():
                rows, y = self.family.as_glm(rows, y)
                self._found.append(maximise(rows, y, self.family, self.penalties))
        return self._found[0]

    def log_likelihood(self, rows: Rows, y: Floats) -> float:
        """The highest likelihood, with the random effects integrated out and the smooths held."""
        if not self.random:
            return super().log_likelihood(rows, y)
        coordinates, reml, _, _, point = self._optimum(rows, y)
        if point is None or self.family.has_free_scale:
            # Neither REML's variances nor Pearson's scale give the highest likelihood.
            problem = Likelihood(*self.family.as_glm(rows, y), self.family)
            with one_blas_thread():
                point = nearest_maximum(Laplace.at(problem, coordinates, reml, scale=None))
        return point.log_likelihood(rows, y)

    def leverages(self, rows: Rows, y: Floats) -> Floats:
        """The diagonal of the hat matrix, at the fitted variances."""
        solution = self._optimum(rows, y).reml.solution
        return solution.equations.weights * solution.fitted_variances()

    def information(self, rows: Rows, y: Floats) -> Information:
        _, reml, _, converged, point = self._optimum(rows, y)
        is_tested = np.ones(len(self.kept), dtype=bool)
        for penalty in self.penalties:
            if isinstance(penalty, Smooth):
                is_tested &= ~np.isin(self.kept, penalty.columns)
        tested = np.flatnonzero(is_tested)
        lines = reml.design.transform.copy()
        # The intercept takes up the centring of the other columns.
        lines[:1] -= self.centre @ lines
        lines = lines[self.kept]
        if point is not None:
            # The likelihood's own variances are too small for tests between few levels.
            with one_blas_thread():
                joint = JointInformation(point.restricted() if converged else point)
            return joint.information(lines, tested, rows.clusters)
        gradients = Likelihood(*self.family.as_glm(rows, y), self.family).gradients(self.eta(rows))
        return Information(
            root=lines @ covariance_root(reml),
            by_row=lambda: by_row(reml, gradients, rows.clusters),
            tested=tested,
            degrees=Satterthwaite(reml, lines) if self.random else None,
        )


def fit_penalised(
    rows: Rows, y: Floats, family: Family, penalties: Sequence[Penalty], *, is_main: bool = False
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
    fit = PenalisedFit(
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
        twins=_twins(design.random),
        magnitude=float(np.mean(np.abs(sample) @ np.abs(slopes))),
    )
    if is_main and optimum.marginal is not None:
        # A marginal likelihood's maximum is too costly to find twice.
        fit._found.append(optimum)
    return fit


def _twins(random: RandomDesign) -> list[tuple[str, str]]:
    """The groupings that divide the rows alike, and have some effect in common."""
    twins = []
    for a, b in combinations(sorted(random.effects, key=lambda each: each.grouping.place), 2):
        if a.shape.levels == b.shape.levels and is_nested(a.codes, b.codes):
            own, other, both = a.slopes, b.slopes, np.hstack([a.slopes, b.slopes])
            if find_basis(both).rank < find_basis(own).rank + find_basis(other).rank:
                twins.append((a.grouping.group, b.grouping.group))
    return twins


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


# --------------------------------------------------------------------------------------------------
# The learner behind `s(x)`, `(x | g)` and `penalty="ridge"`: a GLM with quadratic penalties.


@LEARNERS.register
class Penalised(Learner):
    """Each fit chooses its own variances, and takes nothing from a fit to more rows."""

    name = "penalised"
    arguments = ("penalty",)
    penalty = Ridge.name
    takes_penalised_terms = True

    @classmethod
    def claims(cls, request: Request) -> bool:
        if request.has("learner"):
            return False
        if request.has("penalty"):
            return request.get("penalty") == cls.penalty
        return bool(request.penalties)

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> PenalisedFit:
        with one_blas_thread():
            return fit_penalised(rows, y, self.family, self.request.penalties, is_main=key == MAIN)

    def cautions(self, fit: PenalisedFit, response: str) -> list[str]:
        cautions = [
            f"{first!r} and {second!r} divide the rows alike, so only the sum of their variances "
            "can be estimated, and its split between them means nothing. Leave out one of them."
            for first, second in fit.twins
        ]
        if not fit.converged:
            kind = "mixed" if fit.random else "penalised"
            cautions.append(
                f"The {kind} {self.family.name} fit of {response!r} did not converge, as when the "
                "terms separate the responses. The intervals hold, but may be wide, and the "
                "coefficients are unreliable: try fewer terms, or the default link."
            )
        return cautions

    def describe(self) -> str:
        groupings = self.request.groupings
        if groupings and self.family.is_least_squares:
            return "mixed model, with variances chosen by REML"
        if groupings:
            rule = "adaptive quadrature" if has_one_effect(groupings) else "Laplace's approximation"
            return f"mixed model, by maximum likelihood with {rule}"
        kind = "ridge" if self.request.has("penalty") else "penalised"
        return f"{kind} regression, with strengths chosen by REML"
