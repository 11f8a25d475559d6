"""The scores of past forecasts, which calibrate the next ones."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.core.atoms.pool import Pool, running_total
from conformal_stats.core.maps import PerRow
from conformal_stats.core.sequential.prefixes import first_past, mass_through

# Each origin's forecasts of this many following times are scored, whatever is asked.
HORIZONS_SCORED = 6
# Each origin is also scored at one far horizon: twice that many steps, or four times, and so on.
# The spread of the horizon before counts as this many independent errors there.
PRIOR_FAR_ERRORS = 8.0
# A far forecast from a short past is vaguer than later ones. It needs this much for each step.
PAST_PER_STEP = 4
# In a spread, a score counts as at most this.
_LARGEST_SCORE = 4.0
# Beside the scores stands a standard normal law of this mass, which short series lean on.
# It is held at evenly spaced points.
PRIOR_MASS = 40.0
_POINTS = np.linspace(-4.5, 4.5, 601)
_DENSITY = np.exp(-(_POINTS**2) / 2)


@dataclass(frozen=True, eq=False)
class Scored(PerRow):
    """Past forecasts: when each was made, when its outcome came, and what that scored."""

    made: Floats
    due: Floats
    horizons: Ints
    scores: Floats
    # 0 for the following times, and k for the far horizon that is 2^k times as many steps.
    doublings: Ints


def far_doublings(ages: Ints) -> Ints:
    """The far horizon of each origin, or 0. One that is twice as far is scored half as often."""
    doublings = np.log2((ages + 1) & -(ages + 1)).astype(np.int64) + 1
    return doublings * (ages >= PAST_PER_STEP * HORIZONS_SCORED * 2**doublings)


class Record:
    """The scores of one group of rows, in the order in which they came in."""

    def __init__(self, scored: Scored) -> None:
        scored = scored[np.argsort(scored.due, kind="stable")]
        # Forecasts from one time to one time often err together. And errors h steps ahead overlap.
        _, shared, counts = np.unique(
            scored.made + 1j * scored.due, return_inverse=True, return_counts=True
        )
        masses = 1 / (HORIZONS_SCORED * np.sqrt(counts[shared]))
        is_near = scored.doublings == 0
        self.scored = scored[is_near]
        self.scores = np.append(_POINTS, _winsorised(self.scored))
        near_masses = masses[is_near] / self.scored.horizons
        self.masses = np.append(PRIOR_MASS * _DENSITY / _DENSITY.sum(), near_masses)
        self._totals = running_total(self.masses)
        self._far = scored[~is_near]
        self._far_masses = masses[~is_near]

    @cached_property
    def pool(self) -> Pool:
        return Pool(np.arange(len(self.scores)), self.scores, masses=self.masses)

    @property
    def prior_share(self) -> float:
        return PRIOR_MASS / self._totals[-1]

    def _known(self, times: Floats) -> Ints:
        return len(_POINTS) + self.scored.due.searchsorted(times, side="right")

    def stretches(self, horizons: Ints, times: Floats) -> Floats:
        """How much more widely than the near ones the scores at each horizon had spread by a time.

        A model that is chosen by single steps can misjudge how fast its errors grow.
        """
        doublings = np.log2(horizons / HORIZONS_SCORED)
        logs = np.zeros(len(times))
        if not (doublings > 0).any():
            return np.exp(logs)
        known = self._known(times)
        variance = (
            running_total(self.masses * _tamed_squares(self.scores))[known] / self._totals[known]
        )
        for doubling, picks in members(self._far.doublings):
            far, masses = self._far[picks], self._far_masses[picks]
            known = far.due.searchsorted(times, side="right")
            squares = running_total(masses * _tamed_squares(far.scores))[known]
            count = running_total(masses)[known]
            further = (PRIOR_FAR_ERRORS * variance + squares) / (PRIOR_FAR_ERRORS + count)
            # Between two scored horizons, the change is spread evenly over the log of the horizon.
            logs += np.clip(doublings - (doubling - 1), 0, 1) * np.log(further / variance) / 2
            variance = further
        return np.exp(logs)

    def quantiles(self, scores: Floats, times: Floats, shares: Floats | float) -> Floats:
        """The quantile at each share, among those of `scores` that were known at each time."""
        known = self._known(times)
        return first_past(scores, self.masses, known, shares * self._totals[known])

    def places(self, scores: Floats, times: Floats, own: Floats) -> Floats:
        """The share of those of `scores` that were known at each time, up to its `own` score."""
        known = self._known(times)
        return mass_through(scores, self.masses, known, own) / self._totals[known]


def _winsorised(scored: Scored) -> Floats:
    """Cut each score to the largest known when it was made, so that one shock sets no bound."""
    largest = np.maximum.accumulate(np.append(_POINTS[-1], np.abs(scored.scores)))
    limits = largest[scored.due.searchsorted(scored.made, side="right")]
    return np.clip(scored.scores, -limits, limits)


def _tamed_squares(scores: Floats) -> Floats:
    return np.square(np.clip(scores, -_LARGEST_SCORE, _LARGEST_SCORE))
