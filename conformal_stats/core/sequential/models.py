"""The model at each origin, which saw no later row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import progress
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import LocationScale, ScoreMap
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model, Score
from conformal_stats.core.sequential.errors import Origins
from conformal_stats.core.sequential.least_squares import least_squares_path
from conformal_stats.errors import held_warnings

# A refitted model is asked about this many horizons at once, since each call has a fixed cost.
_HORIZONS_AT_ONCE = 32


@dataclass(frozen=True)
class Schedule:
    """When to refit: at each origin up to `always_until` rows, and then after each `growth`.

    If `skips_own_time`, the model at an origin has not seen that origin's rows either. A flexible
    learner would fit them too closely to leave an error to carry over.
    """

    growth: float
    always_until: int = 0
    fewest_rows: int = 1
    skips_own_time: bool = False

    @classmethod
    def of(cls, learner: Learner, score: Score) -> "Schedule":
        if learner.request.has("learner"):
            return cls(growth=0.1, fewest_rows=20, skips_own_time=True)
        if learner.has_moves and score.needs_folds is None:
            return cls(growth=0.01, always_until=500)
        return cls(growth=0.03, fewest_rows=20)

    def rows_seen(self, origins: Origins) -> Ints:
        """How many rows the model at each origin has seen. The last origin's is always new."""
        available = origins.starts if self.skips_own_time else origins.sizes
        seen = np.empty_like(available)
        origin = 0
        while origin < len(available):
            size = available[origin]
            due = max(size * (1 + self.growth) if size >= self.always_until else 0, size + 1)
            following = int(available.searchsorted(due))
            seen[origin:following] = size
            origin = following
        seen[-1] = available[-1]
        return seen


class OriginModels(ABC):
    """The models at all origins, for rows that are in order of time."""

    # The fits that were made one by one, by the number of rows that they saw.
    fits: dict[int, Fit]

    @abstractmethod
    def locate(self, horizon: int, made_at: Ints, positions: Ints) -> ScoreMap:
        """The maps of some rows, each under the model at its origin, `horizon` steps before."""


class LeastSquaresModels(OriginModels):
    """Least squares at every origin. `model` saw all rows, and has the same unit as the others."""

    def __init__(self, model: Model, rows: Rows, y: Floats, origins: Origins) -> None:
        located = model.locate(rows)
        assert isinstance(located, LocationScale)
        self.fits = {}
        self._unit = located.unit
        self._x = rows.x
        self._offset = rows.plus_offset(np.zeros(len(y)))
        self._path = least_squares_path(rows.x, y - self._offset, rows.weights, origins.sizes)

    def locate(self, horizon: int, made_at: Ints, positions: Ints) -> ScoreMap:
        means = self._path.predict(made_at, self._x, positions) + self._offset[positions]
        return LocationScale(means, self._unit[positions])


class _Windows(NamedTuple):
    """The maps of a stretch of rows under each model. A row's entry is its position + `shifts`."""

    maps: ScoreMap
    shifts: Ints


class RefittedModels(OriginModels):
    """Any learner and score, refitted on a schedule. `last` is the model at the last origin."""

    def __init__(
        self,
        learner: Learner,
        score: Score,
        last: Model,
        rows: Rows,
        y: Floats,
        origins: Origins,
        seen: Ints,
    ) -> None:
        self._rows = rows
        self._origins = origins
        sizes, self._first_origins, self._model_at = np.unique(
            seen, return_index=True, return_inverse=True
        )
        self.fits = {}
        self._models = []
        fit = None
        # The last fit has already said all there is to say.
        with held_warnings():
            for size in progress(sizes[:-1].tolist(), len(sizes) - 1, "Refitting"):
                sample = Sample(rows.take(slice(size)), y[:size])
                fit = self.fits[size] = _fit_after(learner, fit, sample, size)
                self._models.append(score.learn(learner, fit, sample, size))
        self._models.append(last)
        self._windows = lru_cache(maxsize=2)(self._find_windows)

    def locate(self, horizon: int, made_at: Ints, positions: Ints) -> ScoreMap:
        # Without any pairs, the nearest windows give a map of the right kind.
        windows = self._windows(horizon // _HORIZONS_AT_ONCE if len(positions) else 0)
        return windows.maps[positions + windows.shifts[self._model_at[made_at]]]

    def _find_windows(self, band: int) -> _Windows:
        origins = self._origins
        nearest = band * _HORIZONS_AT_ONCE
        last_origins = np.append(self._first_origins[1:], len(origins)) - 1
        starts = origins.row_steps.searchsorted(origins.steps[self._first_origins] + nearest)
        ends = origins.steps[last_origins] + nearest + _HORIZONS_AT_ONCE
        lengths = origins.row_steps.searchsorted(ends) - starts
        used = np.flatnonzero(lengths)
        with held_warnings():
            maps = [
                self._models[number].locate(self._rows.take(slice(start, start + length)))
                for number, start, length in zip(used, starts[used], lengths[used], strict=True)
            ]
        joined = maps[0].joined(maps, lengths[used].tolist(), np.concatenate)
        return _Windows(joined, np.cumsum(lengths) - lengths - starts)


def _fit_after(learner: Learner, previous: Any, sample: Sample, key: int) -> Fit:
    """Start from the previous fit, unless that leads astray."""
    if previous is not None and learner.has_moves:
        fit: Any = learner.refit(previous, sample.rows, sample.y, key)
        if fit.converged and not fit.rows_at_edge:
            return fit
    return learner.fit(sample.rows, sample.y, key)
