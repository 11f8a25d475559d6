"""The sum of the responses of many new rows, with limits from resampling held-out errors."""

from collections.abc import Hashable, Sequence
from fractions import Fraction
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.blocks import members, progress
from conformal_stats.core.learners.fit import Information
from conformal_stats.core.learners.glm import LinearFit
from conformal_stats.core.learners.penalised.fit import PenalisedFit, RandomEffects
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import miscoverage
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import held_out_chances
from conformal_stats.data.columns import read_labels
from conformal_stats.data.frames import as_frame, name_rows
from conformal_stats.errors import ConformalError, listing, public, warn
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.fitting.source import HasSource
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.units import Units
from conformal_stats.reading.call import resolve_seed
from conformal_stats.reading.reader import Cases
from conformal_stats.reading.roles import check_column_name

# --------------------------------------------------------------------------------------------------
# The error of a predicted total, by resampling the held-out errors of the fitted rows.
#
# It has two parts: the new rows' own errors, and the error of the fit, which they all share. The
# second is drawn by the Bayesian bootstrap. It is right in large samples, whatever the model.
#
# References
# ----------
# Rubin (1981), "The Bayesian bootstrap", Annals of Statistics 9.

DRAWS = 10_000
# So many of the largest terms of a sum are drawn one by one. The rest are drawn as one.
_SINGLE_TERMS = 40
# A stratum spans at least this ratio of units, and has at least so many rows.
_STRATUM_RATIO = 1.5
_STRATUM_ROWS = 12
# No stratum's spread is under this share of the typical one.
_LEAST_SPREAD = 0.1


class Chance:
    """The random numbers of one call. All its totals use the same, which saves drawing them."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._uniforms: dict[str, Floats] = {}

    def uniforms(self, purpose: str) -> Floats:
        if purpose not in self._uniforms:
            self._uniforms[purpose] = self._rng.random((_SINGLE_TERMS, DRAWS))
        return self._uniforms[purpose]

    @cached_property
    def exponentials(self) -> Floats:
        """Less their mean of 1."""
        return self._rng.standard_exponential((_SINGLE_TERMS, DRAWS)) - 1

    def skewed(self, variance: float, third_cumulant: float) -> Floats:
        """Draws with a mean of 0 and these cumulants, from a shifted gamma law."""
        if not variance > 0:
            return np.zeros(DRAWS)
        skewness = third_cumulant / variance**1.5
        shape = 4 / max(skewness**2, 1e-6)
        standard = (self._rng.standard_gamma(shape, DRAWS) - shape) / np.sqrt(shape)
        return np.copysign(np.sqrt(variance), skewness) * standard

    def student_factors(self, freedom: float) -> Floats:
        return np.sqrt(freedom / self._rng.chisquare(freedom, DRAWS))


def _largest_apart(values: Floats) -> tuple[Floats, Floats]:
    if len(values) <= _SINGLE_TERMS:
        return values, values[:0]
    order = np.argpartition(-np.abs(values), _SINGLE_TERMS)
    return values[order[:_SINGLE_TERMS]], values[order[_SINGLE_TERMS:]]


def _resampled_sum(units: Floats, scores: Floats, chance: Chance, purpose: str) -> Floats:
    """Draws of Σ unit · score, with each score drawn from some whose mean is 0."""
    single, rest = _largest_apart(units)
    picks = (chance.uniforms(purpose)[: len(single)] * len(scores)).astype(np.intp)
    variance = float(rest @ rest) * np.mean(scores**2)
    third_cumulant = (rest**2 @ rest) * np.mean(scores**2 * scores)
    return single @ scores[picks] + chance.skewed(variance, third_cumulant)


def _bootstrapped_sum(influences: Floats, chance: Chance) -> Floats:
    """Draws of Σ (w − 1) · influence, for exponential weights w."""
    single, rest = _largest_apart(influences)
    others = chance.skewed(float(rest @ rest), float(2 * rest**2 @ rest))
    return single @ chance.exponentials[: len(single)] + others


def _with_spread(values: Floats, variance: float) -> Floats:
    centred = values - values.mean()
    return centred * np.sqrt(variance / (np.mean(centred**2) or 1.0))


def _edges_of_strata(units: Floats) -> Floats:
    """The least unit of each stratum but the lowest, cut from the largest down."""
    ordered = np.sort(units)
    edges: list[float] = []
    stop = len(ordered)
    while True:
        least = min(ordered[stop - 1] / _STRATUM_RATIO, ordered[max(stop - _STRATUM_ROWS, 0)])
        stop = int(ordered.searchsorted(least))
        if stop < _STRATUM_ROWS:
            return np.array(edges[::-1])
        edges.append(least)


class Summands(NamedTuple):
    """Some rows' predictions, the units of their errors, and any clusters numbered from 0."""

    predictions: Floats
    units: Floats
    clusters: Ints | None = None


class Floor(NamedTuple):
    """The least `spread` of some errors, and `scores` that stand in if they show under half of it.

    Rows that happen to have no event show no error at all.
    """

    spread: float
    scores: Floats


class HeldOutErrors:
    """The errors of some fitted rows, as scores.

    A wrong model can be far too high where its units are large, and right elsewhere. So rows of
    like units form a stratum, with a bias and a spread of its own.
    """

    def __init__(self, held: Summands, y: Floats, floor: Floor | None = None) -> None:
        self.clusters = held.clusters
        self._edges = _edges_of_strata(held.units)
        self._strata = strata = self._edges.searchsorted(held.units, "right")
        errors = y - held.predictions
        self._sizes = np.bincount(strata, held.units)
        self._biases = np.bincount(strata, errors) / self._sizes
        self.errors = errors - self._biases[strata] * held.units
        variances = np.bincount(strata, self.errors**2) / np.bincount(strata, held.units**2)
        least = _LEAST_SPREAD * np.sqrt(variances.mean()) + 1e-50
        self._spreads = np.maximum(np.sqrt(variances), max(least, floor.spread if floor else 0))
        self.units = held.units * self._spreads[strata]
        # The variance of each row's error that its stratum happened not to show.
        self.unseen = np.maximum(self._spreads**2 - variances, 0)[strata] * held.units**2
        self.scores = _with_spread(self.errors / self.units, 1.0)
        if floor is not None and self.unseen.sum() > self.errors @ self.errors:
            self.scores = floor.scores
        self.count = len(y) if self.clusters is None else int(self.clusters.max()) + 1

    def corrected(self, new: Summands) -> tuple[Summands, Floats]:
        """New rows with the bias and the spread of their strata.

        Beside them, for each fitted row: how many times over its error enters their total.
        """
        strata = self._edges.searchsorted(new.units, "right")
        ratios = np.bincount(strata, new.units, len(self._sizes)) / self._sizes
        predictions = new.predictions + self._biases[strata] * new.units
        units = new.units * self._spreads[strata]
        return Summands(predictions, units, new.clusters), ratios[self._strata]

    def draws(self, new: Summands, influences: Floats, chance: Chance) -> Floats:
        """Errors of the total of some corrected rows.

        `influences` are those of each fitted row or cluster on it.
        """
        if self.clusters is None or new.clusters is None:
            own = _resampled_sum(new.units, self.scores, chance, "rows")
        else:
            effects, within = self._by_cluster
            own = _resampled_sum(np.bincount(new.clusters, new.units), effects, chance, "clusters")
            own += _resampled_sum(new.units, within, chance, "rows")
        whole = own + _bootstrapped_sum(influences, chance)
        return whole * chance.student_factors(self.count - 1)

    @cached_property
    def _by_cluster(self) -> tuple[Floats, Floats]:
        """The clusters' effects, and the rows' scores about them, with their moments' variances."""
        assert self.clusters is not None
        units = self.units
        sizes = np.bincount(self.clusters, units)
        sums = np.bincount(self.clusters, self.errors)
        pairs = sizes @ sizes - units @ units
        products = sums @ sums - self.errors @ self.errors
        whole = np.mean(self.scores**2)
        between = np.clip(products / pairs, 0, whole) if pairs > 1e-9 * (sizes @ sizes) else whole
        means = sums / sizes
        within = self.scores - means[self.clusters]
        return _with_spread(means, between), _with_spread(within, whole - between)


# --------------------------------------------------------------------------------------------------
# Totals of new rows that are drawn like the fitted ones.

# A group with fewer fitted rows than this is taken as one more group like the others.
_FEWEST_OWN_ROWS = 5
# No row's unit is under this share of the mean one, so that no score is huge by its unit alone.
_LEAST_UNIT = 0.05
_STEP = 1e-5
# The chance of a warning that rows are unlike the fitted ones, when they are drawn alike.
_FALSE_ALARMS = 0.001
_ROWS_COMPARED = 2000
# A wild prediction is this many times any response and the mean prediction, and this share of all.
_WILD_RATIO = 3
_WILD_SHARE = 0.1


class Totals:
    """A fit's held-out errors in the answer's `units`, and the predictions of some `new` rows."""

    def __init__(self, fitted: FittedCall, new: Rows, units: Units) -> None:
        self.fitted = fitted
        self.units = units
        calibration = fitted.calibration
        self.rows = fitted.scored.rows
        self.new_rows = new
        # All is worked in units of a typical response, so that no cube of an error overflows.
        self._size = float(np.abs(units.measured(fitted.scored_y)).mean()) or 1.0
        self.y = self._measured(fitted.scored_y)
        new_maps = calibration.model.locate(new)
        has_labels = fitted.family.has_labels
        self._new_means = fitted.fit.mean(new) if has_labels else new_maps.fit
        means = held_out_chances(calibration)[:, 1] if has_labels else calibration.held.fit
        # A wild held-out prediction says nothing of new rows that have none so wild. Cutting it
        # back gives the error of a predictor that is the same at all of them.
        seen = np.append(fitted.scored_y, self._new_means)
        means = np.clip(means, seen.min(), seen.max())
        predictions, spreads = self._predicted(self.rows, calibration.held, means)
        # A count's units are its standard deviations. Only the ratios of any others matter.
        self._unit = 1.0 if fitted.family.discrete else float(spreads.mean()) or 1.0
        self._least_unit = _LEAST_UNIT * spreads.mean() or 1.0
        self.held = Summands(predictions, np.maximum(spreads, self._least_unit) / self._unit)
        predictions, spreads = self._predicted(new, new_maps, self._new_means)
        self.new = Summands(predictions, np.maximum(spreads, self._least_unit) / self._unit)

    def _measured(self, values: Floats) -> Floats:
        measured = self.units.measured(values)
        if not np.isfinite(measured).all():
            raise ConformalError(
                f"Some predictions of {self.units.name!r} are infinite, as 1 / y makes those that "
                "reach 0, so they have no total. Use log(y)."
            )
        return measured / self._size

    def _rates(self, means: Floats) -> Floats:
        """How fast the answer's units grow with the model's."""
        step = _STEP * (self.fitted.response_range or 1.0)
        return (self._measured(means + step) - self._measured(means)) / step

    def _predicted(self, rows: Rows, maps: ScoreMap, means: Floats) -> tuple[Floats, Floats]:
        """Predictions, and numbers in proportion to the spread of their errors."""
        family = self.fitted.fit.family
        if maps.pieces and self.fitted.call.scale is not None:
            spreads = sum(piece.unit for piece in maps.pieces)
        else:
            trials = np.maximum(rows.roles.get("trials", 1.0), 1)
            precisions = 1.0 if rows.weights is None else rows.weights
            spreads = np.sqrt(trials * family.variance(means / trials) / precisions)
        return self._measured(means), spreads * np.abs(self._rates(means))

    def of_groups(
        self, frame: pd.DataFrame, groups: Ints, by: Hashable, alpha: Fraction, seed: int
    ) -> Floats:
        """A line for each group of the new rows: the total, and its lower and upper limit."""
        fitted = self.fitted
        rows = self.new_rows
        clusters = _new_clusters(fitted, frame, rows)
        fitted_groups = _fitted_groups(fitted, frame, by)
        own_rows = {} if fitted_groups is None else dict(members(fitted_groups))
        pulls = self._pulls(rows)
        chance = Chance(seed)
        lines = []
        unlike: set[str] = set()
        for group, picks in progress(members(groups), groups.max() + 1, "Totals"):
            new_clusters = None if clusters is None else clusters[picks]
            old = own_rows.get(group, np.arange(0))
            old_clusters = self.rows.clusters
            if fitted_groups is None or len(old) < _FEWEST_OWN_ROWS:
                old = np.arange(len(self.y))
                if fitted_groups is not None:
                    old_clusters = fitted_groups
                    new_clusters = np.zeros(len(picks), dtype=np.intp)
            new = Summands(
                self.new.predictions[picks], self.new.units[picks], _numbered(new_clusters)
            )
            pull = None if pulls is None else self._gradient(rows.take(picks), pulls[picks])
            if pull is None:
                unlike |= self._unlike_terms(picks, new.clusters, old, groups.max() + 1)
            lines.append(self._line(new, pull, old, old_clusters, alpha, chance))
        if unlike:
            warn(
                f"These rows differ from the fitted ones in {listing(sorted(unlike))}, and "
                "a total cannot allow for a `learner`'s error there, so its limits may be far too "
                "narrow. Fit rows like these, or use fit.update(learner=None)."
            )
        self._warn_of_wild_rows(frame.index, groups)
        return self._size * np.array(lines)

    def _unlike_terms(self, new: Ints, clusters: Ints | None, old: Ints, tests: int) -> set[str]:
        """The terms whose mean or spread is clearly another in the `new` rows than the `old`."""
        new_count = len(new) if clusters is None else clusters.max() + 1
        old_count = len(old if self.rows.clusters is None else np.unique(self.rows.clusters[old]))
        sides = [
            rows.take(picks[thinned(len(picks), _ROWS_COMPARED)]).x
            for rows, picks in ((self.rows, old), (self.new_rows, new))
        ]
        centre = sides[0].mean(axis=0)
        size = np.abs(np.vstack(sides) - centre).max(axis=0) + 1e-300
        before, after = (np.stack([z, z**2]) for z in ((x - centre) / size for x in sides))
        # The larger variance keeps a rare level from raising an alarm, by its presence or absence.
        variances = np.maximum(before.var(axis=1), after.var(axis=1))
        variances *= 1 / min(old_count, _ROWS_COMPARED) + 1 / min(new_count, _ROWS_COMPARED)
        limit = NormalDist().inv_cdf(_FALSE_ALARMS / (2 * variances.size * tests or 1)) ** 2
        gaps = after.mean(axis=1) - before.mean(axis=1)
        is_unlike = (gaps**2 > limit * variances + 1e-12).any(axis=0)
        return {term.name for term in self.fitted.design.terms if is_unlike[term.columns].any()}

    def _warn_of_wild_rows(self, index: pd.Index, groups: Ints) -> None:
        """Name the rows whose predictions dwarf every response, and are much of their total."""
        sizes = np.abs(self.new.predictions)
        is_wild = sizes > _WILD_RATIO * np.abs(self.y).max()
        is_wild &= sizes > _WILD_RATIO * (np.bincount(groups, sizes) / np.bincount(groups))[groups]
        is_wild &= sizes > _WILD_SHARE * np.bincount(groups, sizes)[groups]
        if is_wild.any():
            warn(
                f"Much of a total rests on {name_rows(index, is_wild)}, predicted at up to "
                f"{self._size * sizes[is_wild].max():.4g}, far beyond any fitted response. Check "
                "the predictors there, or take the log of a skewed one."
            )

    def _line(
        self,
        new: Summands,
        pull: list[Floats] | None,
        old: Ints,
        clusters: Ints | None,
        alpha: Fraction,
        chance: Chance,
    ) -> list[float]:
        """The total of some `new` rows from the errors of the `old` ones."""
        own_clusters = None if clusters is None else _numbered(clusters[old])
        held = Summands(self.held.predictions[old], self.held.units[old], own_clusters)
        errors = HeldOutErrors(held, self.y[old], self._floor(self.y[old]))
        new, ratios = errors.corrected(new)
        total = float(new.predictions.sum())
        if errors.count < 2:
            return [total, -np.inf, np.inf]
        calibration = self.fitted.calibration
        influences: Floats = np.zeros(len(calibration.y))
        influences[calibration.scored[old]] = ratios * errors.errors
        shared_variance = ratios**2 @ errors.unseen
        if pull is not None:
            assert self._own_pulls is not None
            offset = self._gradient(self.rows.take(old), ratios * self._own_pulls[old])
            gradient, *by_level = map(np.subtract, pull, offset)
            if self.fitted.is_linear:
                influences[calibration.fitting] += self._influences @ gradient
            else:
                # This covariance also holds the bias that a penalty may have caused.
                coordinates = gradient @ _information(self.fitted).root
                shared_variance += self.fitted.fit.scale * (coordinates @ coordinates)
            for sums, each in zip(by_level, self._random_effects, strict=True):
                shared_variance += np.einsum("la,lab,lb->", sums, each.uncertainty, sums)
        if calibration.rows.clusters is not None:
            influences = np.bincount(calibration.rows.clusters, influences)
        elif clusters is not None:
            influences = np.bincount(clusters, influences[calibration.scored])
        draws = errors.draws(new, influences, chance) + chance.skewed(shared_variance, 0.0)
        tail = float(alpha) / 2
        lower, upper = total + np.quantile(draws, [tail, 1 - tail])
        return [total, lower, upper]

    @cached_property
    def _everyones(self) -> Floor:
        errors = HeldOutErrors(self.held, self.y)
        spread = np.linalg.norm(errors.errors) / np.linalg.norm(self.held.units)
        return Floor(float(spread), errors.scores)

    def _floor(self, y: Floats) -> Floor | None:
        """Counts vary at least as their family says, and mostly tied amounts as all rows do."""
        if self.fitted.family.discrete:
            return self._everyones._replace(spread=min(self._everyones.spread, 1.0))
        is_mostly_tied = len(y) < len(self.y) and np.mean(y == np.median(y)) > 0.5
        return self._everyones if is_mostly_tied else None

    def _pulls(self, rows: Rows) -> Floats | None:
        """The slope of each prediction in its linear predictor, if the fit has one."""
        fit = self.fitted.fit
        if not isinstance(fit, LinearFit | PenalisedFit):
            return None
        eta = fit.eta(rows)
        family = fit.family
        return family.expected(family.slope(eta), rows) * self._rates(family.mean(eta))

    @property
    def _random_effects(self) -> Sequence[RandomEffects]:
        return self.fitted.fit.random if isinstance(self.fitted.fit, PenalisedFit) else ()

    def _gradient(self, rows: Rows, pulls: Floats) -> list[Floats]:
        """That of a total: in the coefficients, and in each grouping's effects by level."""
        gradients = [pulls @ rows.matrix]
        for each in self._random_effects:
            sums = np.zeros(each.effects.shape)
            np.add.at(sums, each.grouping.levels(rows), each.grouping.slopes(rows) * pulls[:, None])
            gradients.append(sums)
        return gradients

    @cached_property
    def _own_pulls(self) -> Floats | None:
        return self._pulls(self.rows)

    @cached_property
    def _influences(self) -> Floats:
        """How far each fitting row moves the coefficient of each column."""
        information = _information(self.fitted)
        assert information.by_row is not None
        return information.by_row().gradients @ information.root.T


@once_per_fit
def _information(fitted: FittedCall) -> Information:
    """The fit's, with a line of the root for each column of the design."""
    fit = fitted.fit
    information = fit.information(fitted.fitting.rows, fitted.fitting.y)
    assert information is not None
    assert fit.coefficients is not None
    root = np.zeros((fitted.fitting.rows.width, information.root.shape[1]))
    root[fit.coefficients.columns] = information.root
    return Information(root, information.by_row)


def _numbered(codes: Ints | None) -> Ints | None:
    return None if codes is None else pd.factorize(codes)[0]


def _new_clusters(fitted: FittedCall, frame: pd.DataFrame, rows: Rows) -> Ints | None:
    if fitted.new_levels is not None and fitted.new_levels.are_new(rows).any():
        raise ConformalError(
            "`total` does not combine with a new level of a random term, whose rows err together. "
            "Fit with that grouping as `cluster`."
        )
    column = fitted.call.cluster
    if column is None:
        return None
    codes = read_labels(frame, column).codes if column in frame.columns else None
    if codes is None or (codes < 0).any():
        raise ConformalError(
            f"The rows of a cluster err together, so `total` needs {column!r} in every new row."
        )
    return codes


def _fitted_groups(fitted: FittedCall, frame: pd.DataFrame, by: Hashable) -> Ints | None:
    """Each calibration row's group. The groups of the new rows come first, in their own order.

    It is None where the fitted rows say nothing of the groups, or where those are new clusters.
    """
    fitted.scope.check_columns([by])
    if by is None or by not in fitted.frame.columns or by == fitted.call.cluster:
        return None
    wanted = read_labels(frame, by).categories
    labels = read_labels(fitted.frame, by)
    codes = wanted.append(labels.categories.difference(wanted, sort=False)).get_indexer(
        labels.categories
    )
    return np.append(codes, len(codes) + len(wanted))[labels.codes[fitted.scored_positions]]


# --------------------------------------------------------------------------------------------------
# The users' call.


class CanTotal(HasSource):
    _why_totals_are_unbounded = (
        "too few fitted rows or groups are like theirs to show their error. Add rows, or leave "
        "out `by`"
    )

    @public
    def total(
        self,
        newdata: Any,
        by: Hashable | None = None,
        level: float = 0.95,
        *,
        back_transform: bool = False,
        seed: Any = 0,
    ) -> pd.DataFrame:
        """Predict the sum of the new rows' responses, with an interval.

        It allows for the fit's own error and bias, which all rows share. It has no finite-sample
        guarantee: it is right in large samples, whatever the model, if the new rows are drawn like
        the fitted ones. For other rows it needs a right model with coefficients, and warns under a
        `learner`. With `time`, it rests on the past errors of the same total.

        Parameters
        ----------
        newdata : DataFrame
            Complete rows. Under `cluster` they need that column, and are from new clusters.
        by : str, optional
            A column of the rows, for a total of each group. If the fitted data have it too, each
            group's total rests on its own fitted rows.
        level : float, default 0.95
        back_transform : bool, default False
            Add up in the units of the response's column.
        seed : int or Generator, default 0
            For the simulation that gives the limits.

        Returns
        -------
        DataFrame
            `n`, `fit`, `lower` and `upper`. A single row gets its conformal interval.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(500, seed=1))
        >>> fit.total(cs.designs.linear.draw(100, seed=2), level=0.9).round()
               n    fit  lower  upper
        all  100 -105.0 -124.0  -86.0
        """
        fitted = self._fitted
        alpha = miscoverage(level)
        units = Units.of(fitted, back_transform)
        frame = fitted.written_out(as_frame(newdata, "newdata"))
        groups, names = _groups(frame, by)
        cases = self._source.read(frame)
        is_lacking = ~cases.complete | (groups < 0)
        if is_lacking.any():
            raise ConformalError(
                f"Values are missing in {name_rows(frame.index, is_lacking)}, which the total "
                "would lack. Fill them in, or leave those rows out."
            )
        seed = resolve_seed(seed)
        lines = self._total_lines(frame, cases, groups, by, alpha, units, seed)
        lines = _possible(lines, fitted, cases.rows, groups, units)

        sizes = np.bincount(groups)
        is_alone = sizes[groups] == 1
        if is_alone.any():
            alone = cases.keeping(is_alone)
            bounds = warned_bounds(fitted, self._source.distribution(alone), alone, alpha)
            lines[groups[is_alone], 1:] = np.transpose(units.ends(bounds.lower, bounds.upper))
        table = pd.DataFrame(lines, names, ["fit", "lower", "upper"])
        table.insert(0, "n", sizes)
        if unbounded := int(np.sum(np.isinf(table["upper"]) & (sizes > 1))):
            reason = self._why_totals_are_unbounded
            warn(f"{unbounded:,} of {len(table):,} totals are unbounded, since {reason}.")
        return table

    def _total_lines(
        self,
        frame: pd.DataFrame,
        cases: Cases,
        groups: Ints,
        by: Hashable | None,
        alpha: Fraction,
        units: Units,
        seed: int,
    ) -> Floats:
        """A line for each group: its total, and the two limits."""
        return Totals(self._fitted, cases.rows, units).of_groups(frame, groups, by, alpha, seed)


def _groups(frame: pd.DataFrame, by: Hashable | None) -> tuple[Ints, pd.Index]:
    check_column_name("by", by)
    if len(frame) == 0:
        raise ConformalError("`newdata` has no rows to add up.")
    if by is None:
        return np.zeros(len(frame), dtype=np.intp), pd.Index(["all"])
    labels = read_labels(frame, by)
    return labels.codes.astype(np.intp), labels.categories.rename(by)


def _possible(lines: Floats, fitted: FittedCall, rows: Rows, groups: Ints, units: Units) -> Floats:
    """Keep each total within what its rows can add up to, and a count's limits whole."""
    support = fitted.calibration.support(rows)
    ends = units.ends(
        *(np.broadcast_to(end, len(rows)) for end in (support.lowest, support.highest))
    )
    lowest, highest = (np.bincount(groups, end)[:, None] for end in ends)
    if support.discrete:
        lines[:, 1:] = np.round(lines[:, 1:]) + 0.0
    return np.clip(lines, lowest, highest)
