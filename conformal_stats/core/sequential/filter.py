"""The Kalman filter, for many series, candidates and scales at once.

It is the dynamic linear model with an unknown variance that is discounted, and its variances are
held as multiples of that one. Comments give the letters of the reference.

References
----------
West, M. and Harrison, J. (1997). Bayesian Forecasting and Dynamic Models, 2nd edition. Springer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, Picks
from conformal_stats.core.maps import PerRow
from conformal_stats.core.sequential.candidates import (
    DIFFUSE,
    Candidates,
    Evolution,
    matrix_product,
)
from conformal_stats.core.sequential.coordinates import Coordinates
from conformal_stats.core.sequential.scales import Components, Observations, Scales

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


@dataclass(frozen=True, eq=False)
class State(PerRow):
    """What is known of each series after a time. The states are the disturbance's two, and β.

    Series run along the first axis, and candidates along the last. Between them come the scales.
    """

    # m, with an axis for the states before that of the scales.
    mean: Floats
    # C, with two axes for the states. The scales share it.
    covariance: Floats
    # The discounted sum of squared errors, and its degrees of freedom n. Their ratio is S.
    squares: Floats
    freedom: Floats
    # The discounted log likelihood.
    log_likelihood: Floats
    # How many times the usual limit the next error may move the states.
    leeway: Floats
    # The recent mean of the observations' precision.
    precision: Floats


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

    def start(self, coordinates: Coordinates, values: Floats) -> State:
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
        return State(
            mean=mean,
            covariance=covariance,
            squares=np.zeros(shape),
            freedom=np.zeros((series, 1, 1)),
            log_likelihood=np.zeros(shape),
            leeway=np.ones(shape),
            precision=np.zeros((series, 1, 1)),
        )

    def update(self, state: State, step: Step, evolution: Evolution, count: int) -> State:
        """Take in each series' observation number `count`."""
        seen = step.seen

        # The prior at this time: a = G m, and R = G C G' + W.
        mean = state.mean.copy()
        mean[:, :2] = matrix_product(evolution.transition, mean[:, :2])
        covariance = state.covariance.copy()
        covariance[:, :2] = matrix_product(evolution.transition, covariance[:, :2])
        transposed = covariance.swapaxes(1, 2)
        transposed[:, :2] = matrix_product(evolution.transition, transposed[:, :2])
        covariance[:, :2, :2] += evolution.variance
        _diagonal(covariance)[:, 2:] += step.drift * self.candidates.drift

        # The forecast f = F'a, its error e, and its variance Q = F'R F + V.
        forecasts = _combined(step.regressors, mean)[:, 0]
        with_states = _combined(step.regressors, covariance)[:, 0]
        of_states = step.regressors @ with_states
        is_new = of_states[..., :1] > step.diffuse_threshold
        innovation = self.scales.innovation(forecasts, seen, is_new)
        rate = max(1 / count, 1 - VARIANCE_DISCOUNT)
        precision = state.precision + rate * (innovation.precision - state.precision)
        variance = of_states + self.candidates.noise * (precision / innovation.precision)

        # The squared error that S leads one to expect.
        counts = seen.is_informative & ~is_new
        is_judged = counts & (state.freedom > 0)
        freedom = np.maximum(state.freedom, 1.0)
        unit = variance / precision
        expected = np.maximum(state.squares * (unit / freedom), innovation.least_variance)
        expected += seen.rounding
        errors = innovation.errors
        squared = np.square(errors)

        # The one departure from the textbook: a wild error counts as a moderate one.
        most = expected * np.square(_LARGEST_INNOVATION + _EXTRA_AT_FIRST / np.square(freedom))
        is_wild = is_judged & (squared > most)
        if is_wild.any():
            is_wild &= expected > _UNRELATED * squared
            limit = np.where(is_wild, np.sqrt(most), np.inf)
            errors = np.clip(errors, -limit * state.leeway, limit * state.leeway)
            lasting = np.maximum(state.leeway / _YIELDING**2, 1.0)
            squared = np.minimum(squared, np.square(limit * lasting))

        # The Student likelihood of each candidate, in which a wild error counts in full.
        log_expected = np.log(expected)
        log_excess = np.log(expected + np.square(innovation.errors) / freedom) - log_expected
        log_density = innovation.log_slope - (log_expected + (freedom + 1) * log_excess) / 2
        log_likelihood = LIKELIHOOD_DISCOUNT * state.log_likelihood + seen.log_possible
        log_likelihood += is_judged * log_density

        # The posterior of the states: m = a + A e, and C = R − A A' Q, with A = R F / Q.
        errors = self.scales.corrected(errors, forecasts, of_states / variance, seen, is_new)
        root = np.sqrt(variance)
        scaled_gain = with_states * (seen.is_informative / root)
        mean += scaled_gain[:, :, None] * (errors / root)[:, None]
        covariance -= np.einsum("nik,njk->nijk", scaled_gain, scaled_gain)
        discount = np.where(counts, VARIANCE_DISCOUNT, 1.0)
        return State(
            mean=mean,
            covariance=covariance,
            squares=discount * state.squares + squared * (counts / unit),
            freedom=discount * state.freedom + counts,
            log_likelihood=log_likelihood,
            leeway=np.where(is_wild, _YIELDING * state.leeway, 1.0),
            precision=precision,
        )

    def weights(self, state: State) -> Floats:
        """The weight of each candidate on each scale."""
        logs = TEMPERING * state.log_likelihood + self.candidates.log_prior
        weights = np.exp(logs - logs.max(axis=(1, 2), keepdims=True))
        return weights / weights.sum(axis=(1, 2), keepdims=True)

    def forecast(
        self, state: State, z: Floats, drift: Floats, horizons: Ints
    ) -> tuple[Components, Mask]:
        """Forecast a line of rows from each state, and mark those that it knows too little of."""
        candidates = self.candidates
        evolution = candidates.evolution(horizons.ravel())
        # h steps on, the disturbance is g times its states, where g is the first row of G^h.
        g = evolution.transition[:, 0].reshape(*horizons.shape, 2, -1)
        means = matrix_product(g, state.mean[:, :2]) + _combined(z, state.mean[:, 2:])

        # With F = (g, z), the states give the variance F'C F, and gain more on the way.
        with_z = _combined(z, state.covariance[:, 2:])
        of_z = (z[:, :, None] @ with_z[:, :, 2:])[:, :, 0]
        with_disturbance = matrix_product(g, state.covariance[:, :2, :2]) + 2 * with_z[:, :, :2]
        of_states = of_z + np.einsum("njik,njik->njk", g, with_disturbance)
        of_states += evolution.variance[:, 0, 0].reshape(of_states.shape)
        of_states += horizons[..., None] * (z**2 @ drift[..., None]) * candidates.drift

        estimate = state.squares / np.maximum(state.freedom, 1.0)
        parts = Components(
            weights=self.weights(state),
            means=means,
            state_variances=(estimate / state.precision)[:, None] * of_states[:, :, None],
            noise_variances=(estimate * candidates.noise)[:, None],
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
