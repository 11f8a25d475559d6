"""D-WRCP: cutoffs from a doubly robust estimate of the scores' distribution in the target."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.atoms.base import Tail
from conformal_stats.core.atoms.weighted import ROUNDING, WeightedAtoms, WeightedPool
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.linear import fit_linear
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.spread import fit_spread

_BINS = 8192


class ScoreModel:
    """A score is location(x) + spread(x) · noise, with the noise's law taken from the data."""

    def __init__(self, x: Floats, scores: Floats) -> None:
        rows = Rows(x)
        self._location = fit_linear(rows, scores, FAMILIES["gaussian"])
        errors = scores - self._location.mean(rows)
        self._spread = fit_spread(rows, errors)
        # A table over bins of the real line makes the distribution function one look-up.
        counts = np.bincount(_bin(errors / self._spread.at(rows)), minlength=_BINS + 1)
        self._table = counts.cumsum() / len(scores)

    def at(self, x: Floats) -> "ScoreLaws":
        return ScoreLaws(self._location.mean(Rows(x)), self._spread.at(Rows(x)), self._table)


def _bin(noise: Floats) -> Ints:
    return ((noise / (2 + np.abs(noise)) + 1) * (_BINS / 2)).astype(np.intp)


@dataclass(frozen=True, eq=False)
class ScoreLaws:
    """The modelled law of the score R at some rows."""

    location: Floats
    spread: Floats
    table: Floats

    def take(self, rows: Ints) -> "ScoreLaws":
        return ScoreLaws(self.location[rows], self.spread[rows], self.table)

    def chance(self, t: float, side: int, symmetric: bool) -> Floats:
        """m(x; t) = P(S ≤ t), where S is |R| if symmetric and otherwise side · R."""

        def cdf(value: float) -> Floats:
            return self.table[_bin((value - self.location) / self.spread)]

        if symmetric:
            return cdf(t) - cdf(-t)
        return cdf(t) if side > 0 else 1 - cdf(-t)


@dataclass(frozen=True, eq=False)
class Debiasing:
    """The score's laws at the calibration rows and at the target rows."""

    source: ScoreLaws
    target: ScoreLaws


class DebiasedAtoms(WeightedAtoms):
    """`laws` are those of the new rows, and `in_target` marks the target's own rows.

    The model is read at the calibration scores, so p(t) steps only there.
    """

    def __init__(
        self,
        plain: tuple[Floats, Floats, WeightedPool, Floats],
        debiasing: Debiasing,
        laws: ScoreLaws,
        in_target: Mask,
    ) -> None:
        super().__init__(*plain)
        self.debiasing, self.laws, self.in_target = debiasing, laws, in_target

    def end(self, tail: Tail, side: int, symmetric: bool) -> Floats:
        assert not isinstance(tail, np.ndarray)
        if not self.total or tail == 0:
            return np.full(len(self.centre), side * np.inf)
        cutoffs = self._cutoffs(1 - float(tail) - ROUNDING, side, symmetric)
        return self.centre + side * self.unit * cutoffs

    def _cutoffs(self, level: float, side: int, symmetric: bool) -> Floats:
        """Find each row's last step with p under the level, by branch and bound.

        p is a sum of monotone parts, so their values at the ends of a range bound it there.
        """
        scores, running = self.weighted.inward(side, symmetric)
        descending = scores[1:] if symmetric else side * scores[1:]
        firsts = np.flatnonzero(np.append(True, descending[1:] != descending[:-1]))[::-1]
        steps, observed = descending[firsts], 1 - running[firsts] / self.total
        source, target = self.debiasing.source, self.debiasing.target
        others = len(target.location) - self.in_target

        @cache
        def in_source(step: int) -> float:
            return source.chance(steps[step], side, symmetric) @ self.masses / self.total

        @cache
        def in_target(step: int) -> float:
            return target.chance(steps[step], side, symmetric).sum()

        last_short = np.full(len(self.centre), -1)
        ranges = [(0, len(steps) - 1, np.arange(len(self.centre)))]
        while ranges:
            first, last, rows = ranges.pop()
            rows = rows[last_short[rows] < 0]
            if len(rows) == 0:
                continue
            own = self.laws.take(rows).chance(steps[first], side, symmetric) * self.in_target[rows]
            least = observed[first] - in_source(last) + (in_target(first) - own) / others[rows]
            rows = rows[least < level]
            if first == last:
                last_short[rows] = first
            else:
                middle = (first + last) // 2
                ranges += [(first, middle, rows), (middle + 1, last, rows)]
        return np.append(steps, np.inf)[last_short + 1]
