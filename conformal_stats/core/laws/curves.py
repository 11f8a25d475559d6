"""Quantiles of large counts as smooth curves in the mean, which spare most exact searches.

Before it is rounded up, a quantile follows Cornish and Fisher's expansion in the mean and the
standard deviation. There is one curve for each pair of a dispersion and a score.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.laws.base import CountLaw

# The least mean at which quantiles are smooth.
LEAST_MEAN = 20.0
# Past this mean, a step is too small to read a curve's height from.
GREATEST_FITTED_MEAN = 1e8
ROWS_WORTH_CURVES = 48
# Up to this dispersion, the expansion's own coefficients are close enough.
SLIGHT_DISPERSION = 0.003
# scipy's tails are not smooth past this score in nearly normal laws: they change method at 4.5.
_LAST_SMOOTH_SCORE = 4.4
_LARGEST_QUANTILE = 1e15


class Limits(NamedTuple):
    """Numbers whose ceilings are the least and the most that some quantiles can be."""

    lower: Floats
    upper: Floats


class Coefficients(NamedTuple):
    """What each curve multiplies the mean by, and each power of the standard deviation."""

    by_mean: Floats
    by_spread: Floats
    constant: Floats
    over_spread: Floats
    over_variance: Floats | None = None


class QuantileCurves(ABC):
    """Curves that hold for the means from `least` to `most`."""

    least: float
    most: float
    dispersions: Floats
    coefficients: Coefficients

    @abstractmethod
    def margins(self, means: Floats) -> Floats:
        """How far the curves may be off at a matrix of means."""

    def at(self, means: Floats) -> Floats:
        terms = self.coefficients
        spread = np.sqrt(means * (1 + self.dispersions * means) if self.is_dispersed else means)
        inverse_terms = terms.over_spread
        if terms.over_variance is not None:
            inverse_terms = inverse_terms + terms.over_variance / spread
        values = inverse_terms / spread
        values += terms.constant
        values += np.multiply(terms.by_spread, spread, out=spread)
        values += np.multiply(terms.by_mean, means, out=spread)
        return values

    @property
    def is_dispersed(self) -> bool:
        return bool(self.dispersions.any())

    def limits(self, means: Floats) -> Limits:
        """Bound the quantiles at a matrix of means, with a column for each curve."""
        is_inside = self.least <= means.min() and means.max() <= self.most
        inside = means if is_inside else np.clip(means, self.least, self.most)
        values = self.at(inside)
        margins = self.margins(inside)
        lower = values - margins
        upper = np.add(values, margins, out=values)
        if not is_inside:
            # Quantiles rise with the mean, so one limit still holds beyond each end.
            lower[means < inside] = -np.inf
            upper[means > inside] = np.inf
        return Limits(lower, upper)


class ExpandedCurves(QuantileCurves):
    """The expansion to second order in the skewness, for laws that are nearly Poisson."""

    least = LEAST_MEAN
    most = 1e150
    _ROUNDING = 1e-8

    def __init__(self, dispersions: Floats, scores: Floats) -> None:
        self.dispersions = dispersions
        is_smooth = np.abs(scores) <= _LAST_SMOOTH_SCORE
        scores = np.where(is_smooth, scores, 0.0)
        squares = scores**2
        self.coefficients = Coefficients(
            by_mean=1 + dispersions * (squares - 1) / 3,
            by_spread=scores * (1 + dispersions * (squares - 7) / 36),
            constant=(squares - 4) / 6,
            over_spread=-scores * (squares + 2) / 72,
        )
        # A curve is off by at most this, times the standard deviation and the skewness cubed.
        # It is twice the size of the terms that are left out.
        self.remainders = np.where(is_smooth, (4 + 2 * squares + squares**2) / 80, np.inf)

    def margins(self, means: Floats) -> Floats:
        ends = np.array([means.min(axis=1), means.max(axis=1)])
        dispersion = self.dispersions.max()
        variance = ends * (1 + dispersion * ends)
        skewness = np.sqrt(4 * dispersion + 1 / variance)
        sizes = np.max(np.sqrt(variance) * skewness**3, axis=0)
        # Every remainder is at least 1/20, so this adds at least `_ROUNDING` of the mean.
        sizes += 20 * self._ROUNDING * ends[1]
        return np.outer(sizes, self.remainders)


class FittedCurves(QuantileCurves):
    """Coefficients that are fitted to exact quantiles, around the range of some `means`."""

    _ROUNDING = 1e-7
    _NODES = 12
    # A curve is trusted to within this many times its greatest error at the nodes.
    _CAUTION = 4.0

    def __init__(
        self, kind: type[CountLaw], dispersions: Floats, scores: Floats, means: Floats
    ) -> None:
        self.least = max(means.min() / 2, LEAST_MEAN)
        self.most = max(min(means.max() * 2, GREATEST_FITTED_MEAN), 2 * self.least)
        self.dispersions = dispersions
        nodes = np.geomspace(self.least, self.most, self._NODES)
        shape = (len(scores), self._NODES)
        self._nodes = nodes
        law = kind(nodes, dispersions[:, None]).flat(shape)
        sought = np.repeat(scores, self._NODES)
        place = law.place(sought)
        self._at_nodes = place.value.reshape(shape)
        with np.errstate(invalid="ignore", divide="ignore"):
            short = (place.through - sought) / (place.through - place.below)
            exact = (place.value - short).reshape(shape)
            # Reading a step as a straight line is the more exact, the further it is from 0.
            crudeness = 0.25 / self._at_nodes.min(axis=1)
        # So far out that a step has no width or no end, there is no curve to fit.
        is_known = np.abs(exact) < _LARGEST_QUANTILE
        exact[~is_known] = 0.0
        crudeness[~is_known.all(axis=1)] = np.inf

        spread = np.sqrt(nodes * (1 + dispersions[:, None] * nodes))
        terms = np.stack(np.broadcast_arrays(nodes, spread, 1.0, 1 / spread, spread**-2), axis=-1)
        sizes = terms.max(axis=1)
        solved = np.linalg.pinv(terms / sizes[:, None], 1e-11) @ exact[..., None]
        self.coefficients = Coefficients(*np.ascontiguousarray((solved[..., 0] / sizes).T))
        errors = np.abs(self.at(np.broadcast_to(nodes, shape).T) - exact.T).max(axis=0)
        self._margins = self._CAUTION * errors + crudeness + self._ROUNDING * exact.max(axis=1)
        if self.most > 1e6:
            self._margins[scores > _LAST_SMOOTH_SCORE] = np.inf

    def margins(self, means: Floats) -> Floats:
        return self._margins

    def limits(self, means: Floats) -> Limits:
        """A crude curve, as in a far tail, is also held between its nodes' exact quantiles."""
        lower, upper = super().limits(means)
        crude = np.flatnonzero(self._margins > 1)
        if len(crude):
            steps = np.pad(self._at_nodes[crude], [(0, 0), (1, 1)], constant_values=(0, np.inf))
            nodes_passed = self._nodes.searchsorted(means[:, crude])
            curves = np.arange(len(crude))
            lower[:, crude] = np.maximum(lower[:, crude], steps[curves, nodes_passed])
            upper[:, crude] = np.minimum(upper[:, crude], steps[curves, nodes_passed + 1])
        return Limits(lower, upper)
