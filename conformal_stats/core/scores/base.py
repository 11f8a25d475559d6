"""What a score is: a way to map responses to comparable numbers, given a fitted mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.choices import Registry
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.distribution import Distribution
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.leave_out import LeaveOneOut
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.request import Part, Request
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.matrices import Matrix, each_column

# --------------------------------------------------------------------------------------------------
# The uniform draws that place each discrete response within its step.

# Sets the draws apart from the other uses of the fit's seed, such as its folds.
_STREAM = 0x51DE
_DECIMALS = 9
_TIE_BREAKERS = ("groups", "by_x", "spread_x", "spread_offset", "clusters", "levels", "slopes")


def draws_for(rows: Rows, y: Floats, seed: int) -> Floats:
    """Independent uniforms inside (0, 1), handed out in an order that the rows' values decide.

    With times, that is the order of time, so that no later row changes an earlier draw.
    """
    if "times" not in rows.roles:
        order = _order_by_value(rows, y)
    else:
        order = np.lexsort((*rows.x.T, y, rows.roles.get("tracks", y), rows.roles["times"]))
    draws = np.empty(len(y))
    draws[order] = np.random.default_rng([_STREAM, seed]).random(len(y))
    return np.maximum(draws, np.finfo(float).epsneg)


def _order_by_value(rows: Rows, y: Floats) -> Ints:
    """An order that survives rounding, a change of units, and another coding of the same model.

    The design enters by the least squares fit to the response. Its columns only break ties.
    """
    x = rows.matrix
    basis = find_basis(x)
    fitted = basis.combine(x, basis.project(x, y)) / (np.abs(y).max() or 1.0)
    # An irrational shift keeps simple fractions away from the points where rounding turns.
    coarse = np.round(fitted + np.pi, _DECIMALS)
    key = coarse + _mixture(len(y), [y, rows.offset, rows.weights, rows.roles.get("trials")])
    order = np.argsort(key)
    if (np.diff(key[order]) > 0).all():
        return order
    others = [rows.roles.get(name) for name in _TIE_BREAKERS]
    return np.lexsort((_mixture(len(y), others), _mixture(len(y), [x]), key))


def _mixture(count: int, blocks: Iterable[Matrix | None]) -> Floats:
    """A fixed random mixture of columns, each on its own range.

    Later columns weigh more, so that a factor's dummies give the order of its codes.
    """
    shares = np.random.default_rng(_STREAM)
    total = np.zeros(count)
    share = 0.0
    for block in blocks:
        if block is None:
            continue
        for column in each_column(block):
            share += 0.5 + shares.random()
            least = column.min()
            span = column.max() - least
            if span > 0:
                total += (column - least) * (share / span)
    return total


# --------------------------------------------------------------------------------------------------
# What a score is: a way to map responses to comparable numbers, given a fitted learner.

# Each entry is called with the request, and returns the score that serves it.
SCORES: Registry[Callable[[Request], "Score"]] = Registry(
    "score", ("quantile", "pearson", "residual")
)
# The words that `scale` can be in place of a formula. Each is called with the score to improve.
SCALES: Registry[Callable[["Score"], "Score"]] = Registry("scale")


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A fitted learner, together with whatever its score learned from the same rows."""

    fit: Fit

    @abstractmethod
    def locate(self, rows: Rows) -> ScoreMap:
        """The map between scores and responses at these rows."""

    @property
    def has_fixed_unit(self) -> bool:
        """Whether fits to other rows would differ from it by a shift alone."""
        return False


class MovedScores(ABC):
    """A score under each leave-out fit, where those are small moves away from the full one.

    `held` is each row's map under the fit without it.
    """

    held: ScoreMap

    @abstractmethod
    def search_pool(self, pool: Pool) -> Pool:
        """The pool as `atoms` searches it, with the slack of each atom."""

    @abstractmethod
    def atoms(self, new: Rows, scored: Pool, pool: Pool, own: float | Floats) -> Atoms:
        """The atoms at new rows, of a `pool` that is part of the search pool of `scored`."""


@dataclass(frozen=True, eq=False)
class Score(Part, ABC):
    """A conformity score. A subclass needs only `learn`."""

    request: Request

    # Whether its unit follows the family's variance.
    uses_variance: ClassVar[bool] = True
    # Whether it is the response's place in the family's own law.
    uses_working_law: ClassVar[bool] = False
    # Whether it places a discrete response within its step at random.
    needs_draws: ClassVar[bool] = False

    @abstractmethod
    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> Model:
        """Learn all that the score needs beside `fit`, from the `sample` that `fit` saw."""

    @property
    def follows_moves(self) -> bool:
        """Whether it has `follow`, so that jackknife+ needs no refits."""
        return False

    def follow(self, model: Any, moves: LeaveOneOut, rows: Rows, y: Floats) -> MovedScores:
        raise NotImplementedError

    def details(self) -> list[str]:
        """What a summary says of it beside its name."""
        return []

    def draws(self, rows: Rows, y: Floats) -> Floats | None:
        """A uniform draw for each row, if the score of a discrete response needs one."""
        return draws_for(rows, y, self.request.seed) if self.needs_draws else None

    def pool(self, calibration: Any) -> Pool:
        """The scores that a new row is ranked among."""
        return calibration.pool_of(calibration.scores, calibration.held.sizes(calibration.scores))

    def distribution(self, calibration: Any, build: Callable[[Any], Distribution]) -> Distribution:
        """What `build` makes of a calibration, unless the score's sets are no intervals."""
        return build(calibration)
