"""The Kalman filter, for many series, candidate models and scales at once."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, Picks
from conformal_stats.core.linalg.basis import ALIAS_TOLERANCE
from conformal_stats.core.maps import PerRow
from conformal_stats.forecasting.scales import Components, Innovation, Observations, Scales

# --------------------------------------------------------------------------------------------------
# The candidate models that the filter tries side by side.
#
# Each is a dynamic linear model, y = x'β + d + noise, whose variances are multiples of one unknown
# variance. The disturbance d is the first of two states. The list was chosen on the M3 competition
# and on the regressions in benchmarks/series.py.

# The prior variance of a coefficient about which nothing is known.
DIFFUSE = 1e9
# A wider design tries only the first few candidates, since each costs the square of the width.
_WIDEST_FOR_ALL = 60
_CANDIDATES_IF_WIDE = 6
# What is left of a cycle after a step.
_CYCLE_DAMPING = 0.88
# A few events cannot fix a trend, or effects of any size. So the prior of a candidate that has them
# is multiplied by the share of events, to these powers.
_COST_OF_TREND = 3.5
_COST_OF_EFFECTS = 1.5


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
        # 1 − V. What the states lose at a pace under 1 becomes noise, so V is 1 − pace × this.
        self.signal = np.array([1 - each.noise for each in disturbances])
        self.drift = np.array([model.drift for model in candidates])
        self.effects = np.array([model.effects for model in candidates])
        self.has_trend: Mask = np.array([model.has_trend for model in candidates])
        self.log_prior = np.log([model.prior for model in candidates])
        is_free = np.isinf(self.effects)
        self.cost_of_zeros = _COST_OF_TREND * self.has_trend + _COST_OF_EFFECTS * is_free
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


# --------------------------------------------------------------------------------------------------
# The coordinates in which a series' coefficients are filtered.

# Columns that are rougher than this in all have coefficients that may drift.
_LEAST_ROUGHNESS = 0.05
# A trend is smoother than that, and turns less often than a sine that makes this many cycles.
_MOST_CYCLES = 1.9


@dataclass(frozen=True, eq=False)
class Coordinates(PerRow):
    """For each series, the map z = (x − centre) @ transform, whose first column is an intercept.

    The columns of z are uncorrelated, and so are their changes from step to step. `drift` is each
    one's share in the drift of the coefficients. Seasons and predictors are `effects`.
    """

    centre: Floats
    transform: Floats
    drift: Floats
    is_trend: Mask
    is_effect: Mask

    @classmethod
    def learn(cls, designs: list[Floats], is_lag: Mask) -> "Coordinates":
        """From each series' own columns, in order of time, of which some lag the response."""
        learned = [_learn(x, is_lag) for x in designs]
        return cls.joined(learned, [1] * len(learned), np.array)

    def of(self, x: Floats) -> Floats:
        """The z of a matrix of rows for each series."""
        z = (x - self.centre[:, None]) @ self.transform
        z[..., 0] = 1.0
        return z


def _learn(x: Floats, is_lag: Mask) -> Coordinates:
    width = x.shape[1]
    plain = np.flatnonzero(~is_lag)
    lags = np.flatnonzero(is_lag)
    centre = x.mean(axis=0)
    transform = np.zeros((width, 1 + width))
    roughness = np.zeros(1 + width)
    is_trend = np.zeros(1 + width, dtype=bool)
    is_effect = np.zeros(1 + width, dtype=bool)

    if len(plain) and len(x) > 1:
        centred = x[:, plain] - centre[plain]
        whitening, rank = _whitening(centred, centre[plain])
        changes = np.diff(centred @ whitening[:, :rank], axis=0)
        irregular = changes - changes.mean(axis=0)
        values, rotation = np.linalg.eigh(irregular.T @ irregular / (2 * len(changes)))
        whitening[:, :rank] = whitening[:, :rank] @ rotation
        cycles = len(x) * np.sqrt(np.mean((changes @ rotation) ** 2, axis=0)) / (2 * np.pi)
        shown = slice(1, 1 + rank)
        transform[plain, 1 : 1 + len(plain)] = whitening
        roughness[shown] = np.maximum(values, 0.0)
        is_trend[shown] = (values < _LEAST_ROUGHNESS) & (cycles < _MOST_CYCLES)
        is_effect[shown] = ~is_trend[shown]
    else:
        transform[plain, 1 + np.arange(len(plain))] = 1.0

    # No later response may touch an earlier forecast, so a lag is scaled by its first values.
    for place, column in enumerate(lags, start=1 + len(plain)):
        centre[column] = x[0, column]
        reach = np.maximum.accumulate(np.abs(x[:, column] - x[0, column]))[width + 1 :]
        transform[column, place] = 1 / next(iter(reach[reach > 0]), 1.0)

    total = roughness.sum()
    drift = roughness / max(total, 1.0) * (total > _LEAST_ROUGHNESS)
    return Coordinates(centre, transform, drift, is_trend, is_effect)


def _whitening(centred: Floats, centre: Floats) -> tuple[Floats, int]:
    """A matrix that whitens some columns, and their rank.

    Directions in which they never vary come last. They are kept, so that the filter knows nothing
    of a new row that leaves the span of the old ones.
    """
    spread = np.sqrt(np.mean(centred**2, axis=0))
    is_constant = spread <= 1e-14 * np.abs(centre)
    spread[is_constant] = np.abs(centre[is_constant]) + (centre[is_constant] == 0)
    triangle = np.linalg.qr(centred / (spread * np.sqrt(len(centred))), mode="r")
    _, values, directions = np.linalg.svd(triangle)
    rank = int(np.count_nonzero(values > ALIAS_TOLERANCE))
    lengths = np.ones(len(spread))
    lengths[:rank] = values[:rank]
    return directions.T / lengths / spread[:, None], rank


# --------------------------------------------------------------------------------------------------
# The Kalman filter, for many series, candidates and scales at once.
#
# It is the dynamic linear model with an unknown variance that is discounted, and its variances are
# held as multiples of that one. Comments give the letters of the reference.
#
# References
# ----------
# West, M. and Harrison, J. (1997). Bayesian Forecasting and Dynamic Models, 2nd edition. Springer.

# What is left, after a step, of an error's part in the variance and in the log likelihood.
VARIANCE_DISCOUNT = 0.95
LIKELIHOOD_DISCOUNT = 0.995
# A candidate's weight is its likelihood to this power, since no candidate is the truth.
TEMPERING = 0.55
# An error counts as at most this many standard deviations, and more while those are ill known.
_LARGEST_INNOVATION = 4.0
_EXTRA_AT_FIRST = 40.0
# Wild errors in a row are a real change, so each lets the next move the states this much further.
# From the fourth on, that goes for the variance too.
_YIELDING = 4.0
# No error is wild where the expected square is under this share of its own, as after equal values.
_UNRELATED = 1e-14
# The variance of x'β, over |x|², above which the past has not shown what the row's effect is.
_DIFFUSE_VARIANCE = 300.0
# The steps after which the disturbance has the variance that it starts with.
_SETTLING = 30
# Among zeros, the variance is nearly all the luck of which times have an event. The states keep the
# recent share of events to this power, and the rest is noise. So a level remembers many events.
_SLOWING = 3
# An error counts in the variance by that share to this power. Else the first events after a run of
# zeros, each far above its mean, would set the spread for long.
_COUNTING = 1.5
# Where nearly all are zeros, an error of up to this many lumps is an ordinary event, and not wild.
_ORDINARY_LUMPS = 25.0


@dataclass(frozen=True, eq=False)
class FilterState(PerRow):
    """What is known of each series after a time. The states are the disturbance's two, and β.

    Series run along the first axis, and candidates along the last. Between them come the scales.
    """

    # m, with an axis for the states before that of the scales.
    mean: Floats
    # C, with two axes for the states. The scales share it.
    covariance: Floats
    # The discounted sum of weighted squared errors, and that of their weights. Their ratio is S.
    squares: Floats
    mass: Floats
    # Its degrees of freedom, n.
    freedom: Floats
    # The discounted log likelihood.
    log_likelihood: Floats
    # How many times the usual limit the next error may move the states.
    leeway: Floats
    # The recent mean of the observations' precision.
    precision: Floats
    # As in `Sparsity`.
    recent_share: Floats
    overall_share: Floats


class Step(NamedTuple):
    """What some series showed at their next time."""

    # F', which is (1, 0) for the disturbance and then the row's coordinates.
    regressors: Floats
    # The variance that each coefficient has gained since the last, at a drift of 1.
    drift: Floats
    diffuse_threshold: Floats
    seen: Observations

    def take(self, picks: Picks) -> "Step":
        seen = Observations(*[field[picks] for field in self.seen])
        return Step(self.regressors[picks], self.drift[picks], self.diffuse_threshold[picks], seen)


@dataclass(frozen=True, eq=False)
class Filter:
    candidates: Candidates
    scales: Scales

    def start(self, coordinates: Coordinates, values: Floats) -> FilterState:
        """The prior, about each series' first `values`."""
        candidates = self.candidates
        series, width = coordinates.drift.shape
        shape = (series, values.shape[1], len(candidates))
        mean = np.zeros((series, 2 + width, *shape[1:]))
        mean[:, 2] = values

        effects = np.maximum(coordinates.is_effect.sum(axis=1), 1)[:, None, None]
        prior = np.where(coordinates.is_effect[..., None], candidates.effects / effects, DIFFUSE)
        prior[coordinates.is_trend[..., None] & ~candidates.has_trend] = 0.0
        covariance = np.zeros((series, 2 + width, 2 + width, len(candidates)))
        covariance[:, :2, :2] = candidates.evolution(np.array([_SETTLING])).variance
        _diagonal(covariance)[:, 2:] = np.minimum(prior, DIFFUSE)
        return FilterState(
            mean=mean,
            covariance=covariance,
            squares=np.zeros(shape),
            mass=np.full((series, 1, 1), 1e-100),
            freedom=np.zeros((series, 1, 1)),
            log_likelihood=np.zeros(shape),
            leeway=np.ones(shape),
            precision=np.zeros((series, 1, 1)),
            recent_share=np.ones((series, 1, 1)),
            overall_share=np.ones((series, 1, 1)),
        )

    def update(
        self, state: FilterState, step: Step, evolution: Evolution, count: int
    ) -> FilterState:
        """Take in each series' observation number `count`."""
        seen = step.seen
        pace = state.recent_share**_SLOWING

        # The prior at this time: a = G m, and R = G C G' + W.
        mean = state.mean.copy()
        mean[:, :2] = matrix_product(evolution.transition, mean[:, :2])
        covariance = state.covariance.copy()
        covariance[:, :2] = matrix_product(evolution.transition, covariance[:, :2])
        covariance[:, 2:, :2] = covariance[:, :2, 2:].swapaxes(1, 2)
        carried = matrix_product(evolution.transition, covariance[:, :2, :2].swapaxes(1, 2))
        covariance[:, :2, :2] = carried + pace[..., None] * evolution.variance
        _diagonal(covariance)[:, 2:] += pace * step.drift * self.candidates.drift

        # The forecast f = F'a, its error e, and its variance Q = F'R F + V.
        forecasts = _combined(step.regressors, mean)[:, 0]
        with_states = _combined(step.regressors, covariance)[:, 0]
        of_states = step.regressors @ with_states
        is_new = of_states[..., :1] > step.diffuse_threshold
        innovation = self.scales.innovation(forecasts, seen, is_new, partial(self.weights, state))
        rate = max(1 / count, 1 - VARIANCE_DISCOUNT)
        precision = state.precision + rate * (innovation.precision - state.precision)
        # Among zeros all times count alike, or those that follow an event would pull the mean down.
        vagueness = (precision / innovation.precision) ** pace
        variance = of_states + (1 - pace * self.candidates.signal) * vagueness

        # The squared error that S leads one to expect.
        counts = seen.is_informative & ~is_new
        is_judged = counts & (state.freedom > 0)
        freedom = np.maximum(state.freedom, 1.0)
        unit = variance / (vagueness * innovation.precision)
        expected = np.maximum(state.squares * (unit / state.mass), innovation.least_variance)
        expected += seen.rounding
        errors = innovation.errors
        squared = squared_in_full = np.square(errors)

        # The one departure from the textbook: a wild error counts as a moderate one.
        most = expected * np.square(_LARGEST_INNOVATION + _EXTRA_AT_FIRST / np.square(freedom))
        is_wild = is_judged & (squared > most)
        leeway = np.ones(is_wild.shape)
        if np.count_nonzero(is_wild):
            ordinary = _ORDINARY_LUMPS * seen.lump * (1 - seen.recent_share)
            most = np.maximum(most, np.square(ordinary / innovation.slope))
            is_wild &= (squared > most) & (expected > _UNRELATED * squared)
            limit = np.where(is_wild, np.sqrt(most), np.inf)
            errors = np.clip(errors, -limit * state.leeway, limit * state.leeway)
            lasting = np.maximum(state.leeway / _YIELDING**2, 1.0)
            squared = np.minimum(squared, np.square(limit * lasting))
            leeway[is_wild] = _YIELDING * state.leeway[is_wild]

        # The Student likelihood of each candidate, in which a wild error counts in full.
        log_expected = np.log(expected)
        log_excess = np.log(expected + squared_in_full / freedom) - log_expected
        log_density = seen.log_slope - (log_expected + (freedom + 1) * log_excess) / 2
        log_likelihood = LIKELIHOOD_DISCOUNT * state.log_likelihood + seen.log_possible
        log_likelihood += is_judged * log_density

        # The posterior of the states: m = a + A e, and C = R − A A' Q, with A = R F / Q.
        tamed = Innovation(errors, innovation.precision, innovation.slope)
        errors = self.scales.corrected(tamed, forecasts, of_states / variance, seen, is_new)
        root = np.sqrt(variance)
        scaled_gain = with_states * (seen.is_informative / root)
        mean += scaled_gain[:, :, None] * (errors / root)[:, None]
        covariance -= np.einsum("nik,njk->nijk", scaled_gain, scaled_gain)
        discount = np.where(counts, VARIANCE_DISCOUNT, 1.0)
        mass = counts * state.recent_share**_COUNTING
        return FilterState(
            mean=mean,
            covariance=covariance,
            squares=discount * state.squares + squared * (mass / unit),
            mass=discount * state.mass + mass,
            freedom=discount * state.freedom + counts,
            log_likelihood=log_likelihood,
            leeway=leeway,
            precision=precision,
            recent_share=seen.recent_share,
            overall_share=seen.overall_share,
        )

    def weights(self, state: FilterState) -> Floats:
        """The weight of each candidate on each scale."""
        logs = TEMPERING * state.log_likelihood + self.candidates.log_prior
        logs += self.candidates.cost_of_zeros * np.log(state.overall_share)
        weights = np.exp(logs - logs.max(axis=(1, 2), keepdims=True))
        return weights / weights.sum(axis=(1, 2), keepdims=True)

    def forecast(
        self, state: FilterState, z: Floats, drift: Floats, horizons: Ints
    ) -> tuple[Components, Mask]:
        """Forecast a line of rows from each state, and mark those that it knows too little of."""
        candidates = self.candidates
        pace = state.recent_share**_SLOWING
        evolution = candidates.evolution(horizons.ravel())
        # h steps on, the disturbance is g times its states, where g is the first row of G^h.
        g = evolution.transition[:, 0].reshape(*horizons.shape, 2, -1)
        means = matrix_product(g, state.mean[:, :2]) + _combined(z, state.mean[:, 2:])

        # With F = (g, z), the states give the variance F'C F, and gain more on the way.
        with_z = _combined(z, state.covariance[:, 2:])
        of_z = (z[:, :, None] @ with_z[:, :, 2:])[:, :, 0]
        with_disturbance = matrix_product(g, state.covariance[:, :2, :2]) + 2 * with_z[:, :, :2]
        of_states = of_z + np.einsum("njik,njik->njk", g, with_disturbance)
        of_states += pace * evolution.variance[:, 0, 0].reshape(of_states.shape)
        of_states += pace * horizons[..., None] * (z**2 @ drift[..., None]) * candidates.drift

        estimate = state.squares / state.mass
        parts = Components(
            weights=self.weights(state),
            means=means,
            state_variances=(estimate / state.precision)[:, None] * of_states[:, :, None],
            noise_variances=(estimate * (1 - pace * candidates.signal))[:, None],
        )
        # One error alone says too little of the variance.
        return parts, ((of_z[..., :1] > diffuse_threshold(z)) | (state.freedom <= 1))[..., 0]


def _combined(regressors: Floats, array: Floats) -> Floats:
    """For each series, a matrix of regressors times an array's first axis of states."""
    series, states, *rest = array.shape
    return (regressors @ array.reshape(series, states, -1)).reshape(series, -1, *rest)


def _diagonal(matrices: Floats) -> Floats:
    """A view of the diagonals, which can be written to."""
    series, states, _, candidates = matrices.shape
    return matrices.reshape(series, states**2, candidates)[:, :: states + 1]


def diffuse_threshold(z: Floats) -> Floats:
    """The variance of z'β in the plain regression, past which its rows have not shown it."""
    return _DIFFUSE_VARIANCE * np.square(z).sum(axis=-1, keepdims=True)
