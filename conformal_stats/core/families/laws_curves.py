"""Quantiles of large counts as smooth curves in the mean, which spare most exact searches."""

from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.laws import CountLaw

# The means between which quantiles are smooth, and can be told apart in floating point.
LEAST_MEAN = 20.0
GREATEST_MEAN = 1e8
ROWS_WORTH_CURVES = 48
_ROUNDING = 1e-7
_NODES = 12
# A curve is trusted to within this many times its greatest error at the nodes.
_CAUTION = 4.0


class Limits(NamedTuple):
    """Numbers whose ceilings are the least and the most that some quantiles can be."""

    lower: Floats
    upper: Floats


class QuantileCurves:
    """One curve for each pair of a dispersion and a score, around the range of some `means`.

    Before it is rounded up, a quantile follows Cornish and Fisher's expansion in the mean and the
    standard deviation. Its coefficients are fitted here to exact quantiles.
    """

    def __init__(
        self, kind: type[CountLaw], dispersions: Floats, scores: Floats, means: Floats
    ) -> None:
        self.least = max(means.min() / 2, LEAST_MEAN)
        self.most = max(min(means.max() * 2, GREATEST_MEAN), 2 * self.least)
        self.dispersions = dispersions
        nodes = np.geomspace(self.least, self.most, _NODES)
        shape = (len(scores), _NODES)
        law = kind(nodes, dispersions[:, None]).flat(shape)
        sought = np.repeat(scores, _NODES)
        place = law.place(sought)
        with np.errstate(invalid="ignore", divide="ignore"):
            short = (place.through - sought) / (place.through - place.below)
            exact = np.nan_to_num(place.value - short).reshape(shape)
            # Reading a step as a straight line is the more exact, the further it is from 0.
            crudeness = 0.25 / place.value.reshape(shape).min(axis=1)

        spread = np.sqrt(nodes * (1 + dispersions[:, None] * nodes))
        terms = np.stack(np.broadcast_arrays(nodes, spread, 1.0, 1 / spread, spread**-2), axis=-1)
        sizes = terms.max(axis=1)
        solved = np.linalg.pinv(terms / sizes[:, None], 1e-11) @ exact[..., None]
        self.coefficients = (solved[..., 0] / sizes).T
        errors = np.abs(self._at(nodes[:, None]) - exact.T).max(axis=0)
        self.margins = _CAUTION * errors + crudeness + _ROUNDING * exact.max(axis=1)
        if self.most > 1e6:
            # scipy's Poisson tail is not smooth there: it changes method at 4.5 deviations.
            self.margins[scores > 4.4] = np.inf

    def _at(self, means: Floats) -> Floats:
        by_mean, by_spread, constant, first, second = self.coefficients
        spread = np.sqrt(means * (1 + self.dispersions * means))
        return by_mean * means + by_spread * spread + constant + (first + second / spread) / spread

    def limits(self, means: Floats) -> Limits:
        """Bound the quantiles at a matrix of means, with a column for each curve."""
        if self.least <= means.min() and means.max() <= self.most:
            values = self._at(means)
            return Limits(values - self.margins, values + self.margins)
        inside = np.clip(means, self.least, self.most)
        values = self._at(inside)
        lower = values - self.margins
        upper = values + self.margins
        # Quantiles rise with the mean, so one limit still holds beyond each end.
        lower[means < inside] = -np.inf
        upper[means > inside] = np.inf
        return Limits(lower, upper)
