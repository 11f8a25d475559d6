"""Weighted averages of a model's means, with their gradients and the delta method's errors.

For rows x with weights w, the average is m = Σ w μ(x) and its gradient is g = Σ w ∂μ(x)/∂β.
With the rows held fixed, the variance of m is gᵀ V g, where V is the covariance of β.
"""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, quadratic_forms, row_lengths
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.labels import LabelFit, OrdinalFit
from conformal_stats.core.learners.penalised.cholesky import EffectsShape, factorise
from conformal_stats.core.learners.penalised.fit import PenalisedFit
from conformal_stats.core.learners.survival import SurvivalFit
from conformal_stats.core.request import is_nested
from conformal_stats.core.rows import Rows
from conformal_stats.errors import listing, warn
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.inference.converted import all_reported_estimates
from conformal_stats.matrices import Matrix, SparseMatrix
from conformal_stats.prediction.units import ColumnUnits, Units

# --------------------------------------------------------------------------------------------------
# Averages, their combinations, and their errors.

# A sum that is less than this share of its terms is their rounding.
_CANCELLED = 1e-10
# One standard error on the link's scale spans this many on the mean's only at the edge.
_LOPSIDED = 1000


@dataclass(frozen=True, eq=False)
class Averages:
    """A line for each average: its value, and its gradient in the parameters of a `MeanModel`."""

    values: Floats
    gradients: Floats
    # The sparse gradient in the random effects of fitted levels, if any row is at one.
    by_effect: Any = None
    # Positive for a line that draws on rows which the design cannot estimate.
    doubts: Floats | None = None

    def __add__(self, other: "Averages") -> "Averages":
        def total(first: Any, second: Any) -> Any:
            return second if first is None else first if second is None else first + second

        return Averages(
            self.values + other.values,
            self.gradients + other.gradients,
            total(self.by_effect, other.by_effect),
            total(self.doubts, other.doubts),
        )

    def combined(self, weights: Any) -> "Averages":
        """A linear combination for each line of the sparse `weights`."""
        sizes = abs(weights)

        def without_rounding(terms: Floats) -> Floats:
            # Otherwise a contrast that the formula makes 0 would be tested against rounding.
            sums = weights @ terms
            return np.where(np.abs(sums) < _CANCELLED * (sizes @ np.abs(terms)), 0.0, sums)

        gradients = without_rounding(self.gradients)
        is_fixed = ~gradients.any(axis=1)
        return Averages(
            np.where(is_fixed, without_rounding(self.values), weights @ self.values),
            gradients,
            None if self.by_effect is None else weights @ self.by_effect,
            None if self.doubts is None else sizes @ self.doubts,
        )

    def mapped(self, values: Floats, slopes: Floats) -> "Averages":
        """A function of each line, given its `values` and its derivatives."""
        by_effect = None if self.by_effect is None else self.by_effect * slopes[:, None]
        return Averages(values, self.gradients * slopes[:, None], by_effect, self.doubts)

    def blanked(self, lines: Mask | bool) -> "Averages":
        return replace(self, values=np.where(lines, np.nan, self.values))


class Errors(NamedTuple):
    """The standard errors of some averages, and the degrees of freedom of their t statistics."""

    std_errors: Floats
    df: Floats
    # The covariance that the coefficients give them is `root @ root.T`.
    root: Floats


# --------------------------------------------------------------------------------------------------
# The mean of each kind of fit, as a function of its coefficients.


class MeanModel(ABC):
    """A fit's mean μ(x). A gradient starts with an entry for each column of the design."""

    # The labels for which each row has a mean, where it has several.
    labels: list[Any] | None = None
    # Whether μ is linear in the coefficients.
    is_linear = False
    # Whether μ is the log of what users are shown.
    is_log = False

    def __init__(self, fitted: FittedCall) -> None:
        self.fitted = fitted
        self.estimates = all_reported_estimates(fitted, "A mean")
        self.coefficients = self.estimates.values.to_numpy()
        # Where a gradient holds each coefficient.
        self.places = self.estimates.columns

    @staticmethod
    def of(fitted: FittedCall) -> "MeanModel":
        if isinstance(fitted.fit, LabelFit):
            return LabelProbabilities(fitted)
        if isinstance(fitted.fit, SurvivalFit):
            return LogTimeOrHazard(fitted)
        if isinstance(fitted.fit, PenalisedFit) and fitted.fit.random:
            return MixedMean(fitted)
        return LinkedMean(fitted)

    @property
    @abstractmethod
    def name(self) -> str:
        """What μ is, for the axis of a plot."""

    @abstractmethod
    def _average(self, rows: Rows, weights: Any) -> Averages: ...

    def limits(self, values: Floats, margins: Floats) -> tuple[Floats, Floats]:
        """Those of single means. They are symmetric on the link's scale, and so stay in range."""
        return values - margins, values + margins

    @property
    def lines_per_row(self) -> int:
        return 1 if self.labels is None else len(self.labels)

    @property
    def cells_per_row(self) -> int:
        """About how many numbers are held for each row that is averaged."""
        return self.lines_per_row * (len(self.coefficients) + 1)

    def average(self, rows: Rows, weights: Any) -> Averages:
        """Average the rows' means, once for each line of the sparse `weights`."""
        averages = self._average(rows, weights)
        aliases = self.fitted.estimability.aliases
        if aliases is None:
            return averages
        doubts = abs(weights) @ aliases.broken_by(rows.matrix)[0].astype(float)
        return replace(averages, doubts=doubts.repeat(self.lines_per_row))

    def estimable(self, averages: Averages) -> Averages:
        """Blank the lines whose value would depend on how the design is coded."""
        aliases = self.fitted.estimability.aliases
        if aliases is None or averages.doubts is None:
            return averages
        is_blank = averages.doubts > 0
        columns = aliases.columns
        if self.is_linear:
            # What is unknown of two means can cancel in their difference.
            x = averages.gradients[:, : len(aliases.centre)] * is_blank[:, None]
            is_blank, columns = aliases.broken_by(x + (1 - x[:, :1]) * aliases.centre)
        if is_blank.any():
            warn(
                "Some lines are NaN, since the fitted rows never show the effect of "
                f"{listing(self.fitted.names(columns))} on its own, as with an empty cell of an "
                "interaction. Drop that term, or average over rows that avoid it, with `over`."
            )
        return replace(averages.blanked(is_blank), doubts=None)

    def without_edges(self, means: Averages) -> Averages:
        """Take the error from a mean that has run to the edge of its range.

        The delta method would treat a group without events as known to have none.
        """
        if self.is_linear:
            return means
        errors = row_lengths(means.gradients[:, self.places] @ self.estimates.root)
        lower, upper = self.limits(means.values, errors)
        at_edge = np.abs(upper - lower) > _LOPSIDED * errors + _CANCELLED * np.abs(means.values)
        if at_edge.any():
            warn(
                "Some contrasts have no limits, since a mean is at the edge of its range, as in a "
                "group without events. Merge that group with another."
            )
        return replace(means, gradients=np.where(at_edge[:, None], np.nan, means.gradients))

    def errors(self, averages: Averages) -> Errors:
        return self._errors_of(averages.gradients[:, self.places])

    def joint_root(self, averages: Averages, errors: Errors) -> Floats:
        """A root of the covariance of all lines."""
        return errors.root

    def shown_name(self, units: Units, *, is_rate: bool = True) -> str:
        name = f"{units.name}, carried back" if isinstance(units, ColumnUnits) else self.name
        exposure = self.fitted.call.exposure
        return f"{name} per unit of {exposure}" if is_rate and exposure is not None else name

    def mean_columns(
        self, means: Averages, levels: dict[str, Fraction], units: Units
    ) -> dict[str, Floats]:
        """Single means as users see them, with limits under each ending of `levels`."""
        from scipy.special import stdtrit

        errors = self.errors(means)
        carried = np.exp if self.is_log else units.measured
        std_errors = errors.std_errors * np.abs(self.carrying_slopes(means, units))
        columns = {"estimate": carried(means.values), "std_error": std_errors}
        df, places = np.unique(errors.df, return_inverse=True)
        for ending, alpha in levels.items():
            margins = -stdtrit(df, float(alpha) / 2)[places] * errors.std_errors
            ends = [carried(each) for each in self.limits(means.values, margins)]
            columns[f"lower{ending}"] = np.minimum(*ends)
            columns[f"upper{ending}"] = np.maximum(*ends)
        return columns

    def row_columns(
        self, rows: Rows, levels: dict[str, Fraction], units: Units
    ) -> dict[str, Floats]:
        """The same for each row's own mean, as arrays of rows by labels."""
        from scipy import sparse

        if len(rows) == 0:
            columns = self.row_columns(self.fitted.cases.rows.take(np.arange(1)), levels, units)
            return {name: values[:0] for name, values in columns.items()}
        parts = []
        for block in blocks(len(rows), self.cells_per_row // 8):
            part = rows.take(block)
            means = self._average(part, sparse.eye_array(len(part), format="csr"))
            parts.append(self.mean_columns(means, levels, units))
        return {
            name: np.concatenate([part[name] for part in parts]).reshape(-1, self.lines_per_row)
            for name in parts[0]
        }

    def carrying_slopes(self, means: Averages, units: Units) -> Floats:
        """The derivative of what users see in μ."""
        if self.is_log:
            return np.exp(means.values)
        if not isinstance(units, ColumnUnits):
            return np.where(np.isnan(means.values), np.nan, 1.0)
        step = 1e-6 * np.std(self.fitted.y)
        return (
            (units.measured(means.values + step) - units.measured(means.values - step)) / step / 2
        )

    def _errors_of(self, gradients: Floats) -> Errors:
        estimates = self.estimates
        root = gradients @ estimates.root
        if not callable(estimates.degrees):
            return Errors(row_lengths(root), np.full(len(root), estimates.degrees, float), root)
        contrasts = gradients @ estimates.model_root
        varies = row_lengths(contrasts) > 0
        df = np.full(len(root), np.inf)
        df[varies] = estimates.df_of(contrasts[varies])
        return Errors(row_lengths(root), df, root)


def _sums(weights: Any, x: Matrix, factors: Floats | None = None) -> Floats:
    """Σ weight · factor · x over the rows, for each line of the `weights`."""
    if factors is not None:
        weights = scaled(weights, factors)
    if isinstance(x, SparseMatrix):
        return (weights @ x.columns).toarray()
    if weights.shape[0] == 1:
        return (weights.data @ x)[None]
    # A design lies column by column, and scipy would first copy it row by row.
    return np.array([weights @ column for column in x.T]).reshape(x.shape[1], weights.shape[0]).T


def scaled(weights: Any, factors: Floats) -> Any:
    """The weights have one entry for each row, in the order of the rows."""
    weights = copy(weights)
    weights.data = weights.data * factors
    return weights


class LinkedMean(MeanModel):
    """μ is the inverse link of η, as in a GLM with or without penalties."""

    def __init__(self, fitted: FittedCall) -> None:
        super().__init__(fitted)
        self.fit: Any = fitted.fit
        self.family = fitted.fit.family
        self.is_linear = self.family.link == "Identity"

    @property
    def name(self) -> str:
        fitted = self.fitted
        if fitted.design.labels is not None:
            return f"probability that {fitted.response} is {fitted.design.labels[1]}"
        if "trials" in fitted.reader.roles:
            return "probability of a success"
        return f"mean of {fitted.response}"

    def _average(self, rows: Rows, weights: Any) -> Averages:
        eta = self.fit.eta(rows)
        means = self.short_of_the_pole(self.family.mean(eta), eta)
        return Averages(weights @ means, _sums(weights, rows.matrix, self.family.slope(eta)))

    def short_of_the_pole(self, means: Floats, least_eta: Floats) -> Floats:
        family = self.family
        has_pole = not self.is_linear and family.has_power_link and family.link_object.power < 0
        if not has_pole or (least_eta > 0).all():
            return means
        warn(
            "Some lines are NaN, since their rows reach the pole of the inverse link, which the "
            "log link does not have."
        )
        return np.where(least_eta > 0, means, np.nan)

    def limits(self, values: Floats, margins: Floats) -> tuple[Floats, Floats]:
        if self.is_linear:
            return super().limits(values, margins)
        family = self.family
        with np.errstate(all="ignore"):
            eta = family.link_object(values)
            steps = margins / family.slope(eta)
            return family.mean(eta - steps), family.mean(eta + steps)


class Tangent(NamedTuple):
    """The derivatives in one variable of some `columns` of the design, and of the offset."""

    columns: Ints
    x: Floats
    offset: Floats | float


class ChainRule:
    """The derivative of μ(η) in a variable, which is μ′ η̇, where η̇ = ẋ β.

    Its gradient in β is μ″ η̇ x + μ′ ẋ.
    """

    def __init__(self, model: MeanModel, rows: Rows, weights: Any) -> None:
        assert isinstance(model, LinkedMean)
        self._rows = rows
        self._weights = weights
        self._coefficients = np.zeros(rows.width)
        self._coefficients[model.places] = model.coefficients
        self._curvatures = None
        if not model.is_linear:
            eta = model.fit.eta(rows)
            family = model.family
            steps = 1e-5 * (np.abs(eta) if family.has_power_link else 1.0)
            above, below = family.slope(eta + steps), family.slope(eta - steps)
            self._weights = scaled(weights, model.short_of_the_pole((above + below) / 2, eta))
            self._curvatures = scaled(weights, (above - below) / (2 * steps))

    def along(self, tangent: Tangent) -> Averages:
        rates = tangent.x @ self._coefficients[tangent.columns] + tangent.offset
        gradients = np.zeros((self._weights.shape[0], self._rows.width))
        if self._curvatures is not None:
            gradients += _sums(self._curvatures, self._rows.matrix, rates)
        gradients[:, tangent.columns] += _sums(self._weights, tangent.x)
        return Averages(self._weights @ rates, gradients)


class LabelProbabilities(MeanModel):
    """μ is the probability of each label. Its gradient holds the coefficients alone."""

    def __init__(self, fitted: FittedCall) -> None:
        super().__init__(fitted)
        assert isinstance(fitted.fit, LabelFit)
        self.fit = fitted.fit
        self.labels = [fitted.design.labels[code] for code in self.fit.seen]
        self.places = np.arange(len(self.coefficients))
        if isinstance(self.fit, OrdinalFit):
            # Its likelihood has the cuts first.
            self.places = np.roll(self.places, -len(self.fit.cuts))

    @property
    def name(self) -> str:
        return f"probability of each {self.fitted.response}"

    def _average(self, rows: Rows, weights: Any) -> Averages:
        fit = self.fit
        unused = np.empty(0)
        model = fit.likelihood(rows.x[:, fit.kept], unused, len(fit.seen), unused, rows.offset)
        parameters = self.coefficients[np.argsort(self.places)]
        probabilities, slopes = model.slopes_by_label(parameters)
        by_row = (slopes * probabilities[..., None]).reshape(len(rows), -1)
        gradients = (weights @ by_row).reshape(-1, len(parameters))
        return Averages((weights @ probabilities).ravel(), gradients)

    def limits(self, values: Floats, margins: Floats) -> tuple[Floats, Floats]:
        from scipy.special import expit, logit

        values = np.clip(values, 1e-300, 1 - 1e-16)
        steps = margins / (values * (1 - values))
        return expit(logit(values) - steps), expit(logit(values) + steps)


class LogTimeOrHazard(MeanModel):
    """μ is the log of the median time or, for Cox, of the hazard against the average row's.

    A gradient ends with the log of the scale, which Cox's model lacks.
    """

    is_linear = True
    is_log = True

    def __init__(self, fitted: FittedCall) -> None:
        super().__init__(fitted)
        assert isinstance(fitted.fit, SurvivalFit)
        self.fit = fitted.fit
        self.is_cox = self.fit.family.has_baseline_hazard

    @property
    def name(self) -> str:
        return "hazard" if self.is_cox else f"median of {self.fitted.response}"

    def _average(self, rows: Rows, weights: Any) -> Averages:
        fit = self.fit
        x = rows.x - fit.centre
        values = rows.plus_offset(x @ fit.slopes)
        if self.is_cox:
            x[:, 0] = 0.0
            values -= np.mean(self.fitted.fitting.rows.plus_offset(np.zeros(1)))
            return Averages(weights @ values, weights @ x)
        # The median's error is a fixed multiple of the scale.
        shift = np.log(fit.law.time(np.zeros(1), np.zeros(1)))
        by_row = np.column_stack([rows.x, shift.repeat(len(rows))])
        return Averages(weights @ (values + shift), weights @ by_row)


# --------------------------------------------------------------------------------------------------
# Mixed models: a row at a fitted level gets its effect, and any other is averaged over the effects.

# The integral over an effect reaches this many standard deviations to each side.
_REACH = 6.5


class MixedMean(LinkedMean):
    """Outside the identity link, a gradient ends with the entries of each grouping's covariance."""

    @cached_property
    def _effects(self) -> "LevelErrors":
        return LevelErrors(self.fitted, self.estimates.columns)

    def _average(self, rows: Rows, weights: Any) -> Averages:
        eta = self.fit.eta(rows)
        # The columns of the effects that are unknown, since the row is at no fitted level.
        unknown = [
            each.grouping.slopes(rows) * (each.grouping.levels(rows) < 0)[:, None]
            for each in self.fit.random
        ]
        if self.is_linear:
            means, slopes = eta, np.ones(len(eta))
            gradients = [_sums(weights, rows.matrix)]
        else:
            covariances = [each.covariance for each in self.fit.random]
            variances = np.sum(list(map(quadratic_forms, unknown, covariances)), axis=0)
            deviations = np.sqrt(np.maximum(variances, 0.0))
            means, slopes, by_variance = _over_normal_effects(self.family, eta, deviations)
            means = self.short_of_the_pole(means, eta - _REACH * deviations)
            products = [(z[:, :, None] * z[:, None, :]).reshape(len(z), -1) for z in unknown]
            gradients = [_sums(weights, rows.matrix, slopes)]
            gradients += [_sums(weights, each, by_variance) for each in products]
        by_effect = None
        if any((each.grouping.levels(rows) >= 0).any() for each in self.fit.random):
            by_effect = scaled(weights, slopes) @ self._effects.design(rows)
        return Averages(weights @ means, np.hstack(gradients), by_effect)

    def errors(self, averages: Averages) -> Errors:
        gradients = averages.gradients[:, self.places]
        through_coefficients, apart = self._by_variances(averages)
        gradients += through_coefficients
        variances = np.zeros(len(gradients))
        if averages.by_effect is not None:
            by_effect = averages.by_effect.tocsr()
            gradients -= by_effect @ self._effects.slopes_on_coefficients
            variances = self._effects.factor.forms([by_effect])[0, 0]
        shared = self._errors_of(gradients)
        root = np.hstack([shared.root, apart])
        totals = row_lengths(root) ** 2 + variances
        if averages.by_effect is None:
            return Errors(np.sqrt(totals), shared.df, root)
        # Satterthwaite's rule for a sum, of which the levels' own part rests on the residuals.
        residual_df = len(self.fitted.fitting.y) - self.fit.freedom
        spread = (totals - variances) ** 2 / shared.df
        if self.family.has_free_scale:
            spread += variances**2 / residual_df
        with np.errstate(divide="ignore", invalid="ignore"):
            return Errors(np.sqrt(totals), totals**2 / spread, root)

    def joint_root(self, averages: Averages, errors: Errors) -> Floats:
        if averages.by_effect is None:
            return errors.root
        return np.hstack(
            [errors.root, self._effects.factor.forward(averages.by_effect.toarray().T).T]
        )

    def _by_variances(self, averages: Averages) -> tuple[Floats | float, Floats]:
        """The error that the estimated variances add, in two parts.

        The first moves with the coefficients, and is a gradient in them, so that it follows a
        robust covariance too. The second is independent of them, and is a root.
        """
        estimates = self.estimates
        if self.is_linear or not estimates.variance_roots:
            return 0.0, np.empty((len(averages.values), 0))
        roots = np.vstack([each.reshape(-1, each.shape[-1]) for each in estimates.variance_roots])
        sizes = row_lengths(estimates.model_root)
        slopes = roots @ np.linalg.pinv(estimates.model_root / sizes[:, None]) / sizes
        apart = (roots - slopes @ estimates.model_root) * np.sqrt(estimates.scale)
        gradients = averages.gradients[:, -len(roots) :]
        return gradients @ slopes, gradients @ apart


def _over_normal_effects(
    family: Family, eta: Floats, deviations: Floats
) -> tuple[Floats, Floats, Floats]:
    """E μ(η + σZ) for a standard normal Z, with its derivatives in η and in σ²."""
    if family.link == "Log":
        means = family.mean(eta + deviations**2 / 2)
        return means, means, means / 2
    # The trapezoid rule converges geometrically, once its step resolves the link's bend.
    step = 0.6 / np.clip(deviations.max(initial=0), 1, 100)
    nodes = step * np.arange(-int(_REACH / step), int(_REACH / step) + 1)
    chances = np.exp(-(nodes**2) / 2)
    means, slopes, tilts = np.zeros((3, len(eta)))
    for node, chance in zip(nodes, chances / chances.sum(), strict=True):
        moved = eta + node * deviations
        slope = chance * family.slope(moved)
        means += chance * family.mean(moved)
        slopes += slope
        tilts += node * slope
    return means, slopes, tilts / np.where(deviations > 0, 2 * deviations, np.inf)


class LevelErrors:
    """The errors of the predicted effects, from Henderson's equations at the fitted variances.

    With the effects scaled to a prior covariance of I, their covariance given the coefficients
    is A⁻¹, where A = ZᵀWZ + I. They move with the coefficients by −A⁻¹ZᵀWX.

    References
    ----------
    Henderson (1975), "Best linear unbiased estimation and prediction under a selection model",
    Biometrics 31.
    """

    def __init__(self, fitted: FittedCall, columns: Any) -> None:
        from scipy import sparse

        fit = fitted.fit
        assert isinstance(fit, PenalisedFit)
        family = fit.family
        rows, _ = family.as_glm(fitted.fitting.rows, fitted.fitting.y)
        # A chain of nested groupings comes first, since it is solved level by level.
        nested: list[Any] = []
        crossed: list[Any] = []
        for each in sorted(fit.random, key=lambda each: -each.grouping.count):
            levels = each.grouping.levels(rows)
            is_next = not nested or is_nested(nested[-1].grouping.levels(rows), levels)
            (nested if is_next else crossed).append(each)
        self._random = nested + crossed

        eta = fit.eta(rows)
        weights = rows.weighted(family.slope(eta) ** 2 / family.variance(family.mean(eta)))
        z = self.design(rows)
        weighted = sparse.csr_array(z.T * (weights / fit.scale))
        shapes = [EffectsShape(len(each.covariance), each.grouping.count) for each in nested]
        self.factor = factorise(weighted @ z + sparse.eye_array(z.shape[1], format="csr"), shapes)
        halfway = self.factor.forward(weighted @ rows.x[:, columns])
        self.slopes_on_coefficients = self.factor.backward(halfway)

    def design(self, rows: Rows) -> Any:
        """Z, which has no entries for a row at a new level."""
        from scipy import sparse

        parts = []
        for each in self._random:
            grouping = each.grouping
            values, vectors = np.linalg.eigh(each.covariance)
            slopes = grouping.slopes(rows) @ (vectors * np.sqrt(np.maximum(values, 0.0)))
            known = np.flatnonzero(grouping.levels(rows) >= 0)
            places = known, grouping.levels(rows)[known]
            shape = len(rows), grouping.count
            parts += [sparse.csr_array((column[known], places), shape) for column in slopes.T]
        return sparse.csr_array(sparse.hstack(parts))
