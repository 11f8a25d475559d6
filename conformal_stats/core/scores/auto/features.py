"""The functions of a row from which `scale="auto"` learns: its fitted mean and its columns."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.penalties import Recoding

# Of a wider design, only the columns that say most about the errors are used.
MOST_COLUMNS = 40
# Standardised values are cut here, so that no far-out row sets a slope or rides one.
_COLUMN_LIMIT = 2.5
_MEAN_LIMIT = 4.0
# The normal scores at which the fitted means' distribution is tabulated.
_NORMAL_SCORES = np.linspace(-2.5, 2.5, 21)
_BUMP_PLACES = np.linspace(-2.0, 2.0, 6)
_BUMP_WIDTH = 0.9
# What varies by less than this share of its size varies by rounding alone.
_CONSTANT_WITHIN = 1e-12


class Kind(IntEnum):
    """The kinds of feature, in the order in which they are stacked."""

    CONSTANT = 0
    MEAN = 1  # The standardised mean, and its square.
    COLUMN = 2
    BUMP = 3  # Bell curves along the normal score of the mean's rank.
    SQUARE = 4  # Of each column that takes more than two values.
    PRODUCT = 5  # Of each column with the mean.


@dataclass(frozen=True, eq=False)
class Standardiser:
    """The map of each row of a matrix to mean 0 and variance 1. A constant row maps to 0."""

    centre: Floats
    factor: Floats

    @classmethod
    def of(cls, values: Floats) -> "Standardiser":
        centre = values.mean(axis=-1, keepdims=True)
        deviation = values.std(axis=-1, keepdims=True)
        varies = deviation > _CONSTANT_WITHIN * np.abs(centre)
        return cls(centre, 1 / np.where(varies, deviation, np.inf))

    def apply(self, values: Floats, limit: float, out: Floats | None = None) -> Floats:
        standard = np.subtract(values, self.centre, out=out)
        standard *= self.factor
        return standard.clip(-limit, limit, out=standard)


@dataclass(frozen=True, eq=False)
class ShapeFeatures:
    """A map from rows to bounded features.

    `columns` are positions in the design, after any `recoding`, and `curved` positions among
    those. `knots` holds standardised means, and `normal_scores` the normal scores of their ranks.
    """

    recoding: Recoding | None
    columns: Ints
    curved: Ints
    column_scale: Standardiser
    mean_scale: Standardiser
    knots: Floats
    normal_scores: Floats

    @cached_property
    def kinds(self) -> Ints:
        """The `Kind` of each feature."""
        counts = {
            Kind.CONSTANT: 1,
            Kind.MEAN: 2,
            Kind.COLUMN: len(self.columns),
            Kind.BUMP: len(_BUMP_PLACES),
            Kind.SQUARE: len(self.curved),
            Kind.PRODUCT: len(self.columns),
        }
        return np.repeat(list(counts), list(counts.values()))

    def at(self, x: Floats, mean: Floats) -> Floats:
        """A matrix of features by rows."""
        values = np.empty((len(self.kinds), len(mean)))
        ends = np.searchsorted(self.kinds, list(Kind)[1:])
        constant, means, columns, bumps, squares, products = np.split(values, ends)
        standard_mean = self.mean_scale.apply(mean, _MEAN_LIMIT)
        constant[:] = 1.0
        means[0] = standard_mean
        means[1] = standard_mean**2 * 0.5**0.5
        self.column_scale.apply(_recoded(x, self.recoding).T[self.columns], _COLUMN_LIMIT, columns)
        if self.recoding is not None:
            columns *= np.sqrt(self.recoding.shares[self.columns, None])
        np.square(columns[self.curved], out=squares)
        np.multiply(columns, standard_mean, out=products)

        normal_score = np.interp(standard_mean, self.knots, self.normal_scores)
        np.subtract(normal_score / _BUMP_WIDTH, _BUMP_PLACES[:, None] / _BUMP_WIDTH, out=bumps)
        bumps *= -bumps
        np.exp(bumps, out=bumps)
        return values


def _recoded(x: Floats, recoding: Recoding | None) -> Floats:
    return x if recoding is None else x @ recoding.matrix


def learn_features(
    x: Floats, mean: Floats, sizes: Floats, recoding: Recoding | None
) -> ShapeFeatures:
    """Scale the features to some rows, whose errors have the absolute values `sizes`."""
    from scipy.special import ndtr

    x = _recoded(x, recoding)
    columns = _telling_columns(x, sizes)
    values = x.T[columns]
    rounding = 1e-9 * np.ptp(values, axis=1, keepdims=True)
    above_least = values > values.min(axis=1, keepdims=True) + rounding
    below_most = values < values.max(axis=1, keepdims=True) - rounding

    mean_scale = Standardiser.of(mean)
    ordered = np.sort(mean_scale.apply(mean, _MEAN_LIMIT))
    probabilities = (np.arange(len(mean)) + 0.5) / len(mean)
    quantiles = np.interp(ndtr(_NORMAL_SCORES), probabilities, ordered)
    # Means that are tied but for rounding must share a rank.
    knots, ties = np.unique(quantiles.round(6), return_inverse=True)
    return ShapeFeatures(
        recoding=recoding,
        columns=columns,
        curved=np.flatnonzero((above_least & below_most).any(axis=1)),
        column_scale=Standardiser.of(values),
        mean_scale=mean_scale,
        knots=knots,
        normal_scores=np.bincount(ties, _NORMAL_SCORES) / np.bincount(ties),
    )


def _telling_columns(x: Floats, sizes: Floats) -> Ints:
    """The columns that vary or, if they are many, those most correlated with `sizes`."""
    varying = np.flatnonzero((x != x[0]).any(axis=0))
    if len(varying) <= MOST_COLUMNS:
        return varying
    covariance = (sizes - sizes.mean()) @ x
    correlation = np.abs(covariance * Standardiser.of(x.T).factor[:, 0])[varying]
    return np.sort(varying[np.argsort(-correlation, kind="stable")[:MOST_COLUMNS]])
