"""What a score is: a way to map responses to comparable numbers, given a fitted learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from conformal_stats.arrays import Floats
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.leave_out.moves import LeaveOneOut
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.request import Part, Request
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.draws import draws_for
from conformal_stats.registry import Registry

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
    # Whether it is learned anew for each level, and so gives no whole distribution.
    depends_on_level: ClassVar[bool] = False
    # Whether it places a discrete response within its step at random.
    needs_draws: ClassVar[bool] = False

    @abstractmethod
    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> Model:
        """Learn all that the score needs beside `fit`, from the `sample` that `fit` saw."""

    @property
    def needs_folds(self) -> str | None:
        """The argument, if any, that makes it too costly to learn without each single row."""
        return "`scale`" if self.request.has("scale") else None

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
