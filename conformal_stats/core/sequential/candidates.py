"""The candidate models that the filter tries side by side.

Each is a dynamic linear model, y = x'β + d + noise, whose variances are multiples of one unknown
variance. The disturbance d is the first of two states. The list was chosen on the M3 competition
and on the regressions in benchmarks/series.py.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.maps import PerRow

# The prior variance of a coefficient about which nothing is known.
DIFFUSE = 1e9
# A wider design tries only the first few candidates, since each costs the square of the width.
_WIDEST_FOR_ALL = 60
_CANDIDATES_IF_WIDE = 6
# What is left of a cycle after a step.
_CYCLE_DAMPING = 0.88


class Disturbance(NamedTuple):
    """Two states that evolve by the matrix G with the `variances` W, beside noise of variance V."""

    name: str
    transition: list[list[float]]
    variances: list[float]
    noise: float


def _walk(share: float) -> Disturbance:
    """A random walk, which has this share of the variance."""
    return Disturbance("walk" if share > 0.02 else "none", [[1, 0], [0, 0]], [share, 0], 1 - share)


def _sloped(share: float, slope: float, damping: float) -> Disturbance:
    """A random walk with a slope, which itself wanders and dies away."""
    name = "slope" if slope > 0.1 else "walk"
    return Disturbance(name, [[1, damping], [0, damping]], [share, slope], 1 - share)


def _fading(correlation: float, noise: float = 0.0) -> Disturbance:
    """An autoregression of order 1."""
    return Disturbance("fading", [[correlation, 0], [0, 0]], [1 - noise, 0], noise)


def _cycle(period: float) -> Disturbance:
    cosine = _CYCLE_DAMPING * math.cos(2 * math.pi / period)
    sine = _CYCLE_DAMPING * math.sin(2 * math.pi / period)
    return Disturbance("cycle", [[cosine, sine], [-sine, cosine]], [0.1, 1], 0.1)


class CandidateModel(NamedTuple):
    """A disturbance, and what is assumed of the coefficients.

    Seasons and predictors `drift` by this variance a step, and their effects have the prior
    variance `effects`. A trend never drifts, but a candidate may do without it.
    """

    disturbance: Disturbance
    drift: float = 0.0
    effects: float = math.inf
    has_trend: bool = True
    prior: float = 1.0


# The first is the plain regression, by which the filter tells what the rows have not yet shown.
CANDIDATES = [
    CandidateModel(_walk(0), prior=3),
    CandidateModel(_walk(0.15)),
    CandidateModel(_walk(1)),
    CandidateModel(_fading(0.5)),
    CandidateModel(_fading(0.9, noise=0.5)),
    CandidateModel(_fading(0.97), drift=0.002),
    CandidateModel(_fading(0.85), has_trend=False),
    CandidateModel(_sloped(1, 1, 0.6), drift=0.02, has_trend=False, prior=2),
    CandidateModel(_walk(0.04), drift=0.003, effects=0.3, has_trend=False),
    CandidateModel(_walk(0.01), effects=0.02, has_trend=False),
    CandidateModel(_walk(0.04), has_trend=False),
    CandidateModel(_walk(0.1), drift=0.08),
    CandidateModel(_walk(0.5), drift=0.01),
    CandidateModel(_walk(1), drift=0.02, has_trend=False),
    CandidateModel(_walk(1), drift=0.15, prior=2),
    CandidateModel(_fading(0.9, noise=0.5), has_trend=False),
    CandidateModel(_sloped(0.1, 0.01, 0.9), drift=0.05, has_trend=False),
    CandidateModel(_sloped(0.3, 0.6, 0.8)),
    CandidateModel(_sloped(0.3, 0.6, 0.8), drift=0.02, has_trend=False),
    CandidateModel(_sloped(0.5, 0.015, 0.95)),
    CandidateModel(_sloped(1, 1, 0.6), drift=0.15, prior=3),
    CandidateModel(_cycle(6), prior=0.2),
    CandidateModel(_cycle(10), prior=0.2),
    CandidateModel(_cycle(20), prior=0.2),
]


@dataclass(frozen=True, eq=False)
class Evolution(PerRow):
    """Over some steps, the disturbance is multiplied by `transition`, and gains `variance`.

    Each holds a line of 2 × 2 matrices, with the candidates along a last axis.
    """

    transition: Floats
    variance: Floats

    def followed_by(self, later: "Evolution") -> "Evolution":
        carried = matrix_product(
            later.transition, matrix_product(later.transition, self.variance).swapaxes(1, 2)
        )
        return Evolution(
            matrix_product(later.transition, self.transition), carried + later.variance
        )


def matrix_product(left: Floats, right: Floats) -> Floats:
    """The matrix product, for each entry of the first axis and each candidate along the last."""
    return np.einsum("nijk,njlk->nilk", left, right)


class Candidates:
    """Some candidates, which run along the last axis of every array."""

    def __init__(self, candidates: list[CandidateModel]) -> None:
        disturbances = [model.disturbance for model in candidates]
        self.names = np.array([each.name for each in disturbances])
        self.noise = np.array([each.noise for each in disturbances])
        self.drift = np.array([model.drift for model in candidates])
        self.effects = np.array([model.effects for model in candidates])
        self.has_trend: Mask = np.array([model.has_trend for model in candidates])
        self.log_prior = np.log([model.prior for model in candidates])
        self.one_step = Evolution(
            transition=np.dstack([each.transition for each in disturbances])[None],
            variance=np.dstack([np.diag(each.variances) for each in disturbances])[None],
        )

    def __len__(self) -> int:
        return len(self.names)

    def evolution(self, steps: Ints) -> Evolution:
        """The evolution over each number of steps."""
        distinct = np.unique(steps)
        return self._by_squaring(tuple(distinct.tolist())).rows(distinct.searchsorted(steps))

    # The same few horizons are asked for again and again. There are only ever two of these objects.
    @lru_cache(maxsize=32)  # noqa: B019
    def _by_squaring(self, distinct: tuple[int, ...]) -> Evolution:
        steps = np.array(distinct)
        variance = np.zeros((len(steps), 2, 2, len(self)))
        total = Evolution(variance + np.eye(2)[..., None], variance)
        doubled = self.one_step
        for place in range(int(steps.max()).bit_length()):
            has_digit = (steps >> place) & 1 == 1
            longer = total[has_digit].followed_by(doubled)
            total.transition[has_digit] = longer.transition
            total.variance[has_digit] = longer.variance
            doubled = doubled.followed_by(doubled)
        return total


def candidates_for(width: int) -> Candidates:
    """The candidates that are tried on a design of this width."""
    return _first_candidates(len(CANDIDATES) if width <= _WIDEST_FOR_ALL else _CANDIDATES_IF_WIDE)


@cache
def _first_candidates(count: int) -> Candidates:
    return Candidates(CANDIDATES[:count])
