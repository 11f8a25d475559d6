"""Debiased weighted robust conformal prediction, the D-WRCP of Ai and Ren (2024).

It keeps the ratio w and the level g⁻¹(1 − α) of core/rules/robust.py, and replaces the quantile of
its equation (1). Let m(x; t) be a model of P(S ≤ t | x). For row j of the target, the scores'
distribution function there is estimated by

    p(t) = Σ w(Xᵢ) (1{Sᵢ ≤ t} − m(Xᵢ; t))/Σ w(Xᵢ) + the mean of m(X; t) over the target without j,

where the sums run over the calibration rows. It is right if either w or m is. The set is

    C = {y : s(Xⱼ, y) ≤ q},  q = inf{t : p(t′) ≥ g⁻¹(1 − α) for all t′ ≥ t}.

`ScoreLaws.chance` is m, and `DebiasedRule._cutoffs` finds q.

References
----------
Ai and Ren (2024), "Not all distributional shifts are equal: fine-grained robust conformal
inference", International Conference on Machine Learning.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, Picks
from conformal_stats.core.atoms.base import SAME_MASS, Atoms, PooledAtoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import Pool, running_total
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.glm import fit_linear
from conformal_stats.core.ranks import Side, Sign, Tail
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.base import ends_at
from conformal_stats.core.rules.robust import Ball, RobustRule
from conformal_stats.core.scores.residual import fit_spread

_BINS = 8192


class ScoreModel:
    """A model of the score as location(x) + spread(x) · noise, with the noise's empirical law."""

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

    def take(self, rows: Picks) -> "ScoreLaws":
        return ScoreLaws(self.location[rows], self.spread[rows], self.table)

    def cdf(self, value: float) -> Floats:
        return self.table[_bin((value - self.location) / self.spread)]

    def chance(self, t: float, side: Side, sign: Sign) -> Floats:
        """m(x; t) = P(S ≤ t), where S is side · R if scores keep their sign, and else |R|."""
        if sign is not Sign.KEPT:
            return self.cdf(t) - self.cdf(-t)
        return self.cdf(t) if side is Side.UPPER else 1 - self.cdf(-t)


@dataclass(frozen=True, eq=False)
class Debiasing:
    """The score's laws at the calibration rows and at the target rows."""

    source: ScoreLaws
    target: ScoreLaws


class DebiasedRule(RobustRule):
    """The rule for new rows with these `laws`, of which `in_target` marks the target's own.

    The model is read at the calibration scores, so the estimate p(t) steps only there.
    """

    intervals_only = (
        "`debias` corrects one cutoff at a time, and does not combine with {asked}. "
        "Use predict(), or leave out `debias`."
    )

    def __init__(self, ball: Ball, debiasing: Debiasing, laws: ScoreLaws, in_target: Mask) -> None:
        super().__init__(ball)
        self.debiasing = debiasing
        self.laws = laws
        self.in_target = in_target

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        assert not isinstance(tail, np.ndarray)
        level = 1 - float(tail) - SAME_MASS

        def end_of(part: PooledAtoms, picks: Picks) -> Floats | float:
            assert isinstance(part, FixedAtoms)
            if part.total == 0 or tail == 0:
                return side * np.inf
            cutoffs = self._cutoffs(part.pool, picks, level, side, sign)
            return ends_at(part.map, cutoffs, side)

        return atoms.by_pool(end_of)

    def _cutoffs(self, pool: Pool, picks: Picks, level: float, side: Side, sign: Sign) -> Floats:
        """q, the step after each row's last with p under the level, by branch and bound.

        p is `observed` − `source_mean` + the mean over the other target rows. Each part is
        monotone, so their values at the ends of a range bound p there. For one step, that is p.
        """
        steps, observed = _steps(pool, side, sign)
        laws = self.laws.take(picks)
        in_target = self.in_target[picks]
        others = len(self.debiasing.target.location) - in_target

        @cache
        def source_mean(step: int) -> float:
            """Σ w(Xᵢ) m(Xᵢ; t)/Σ w(Xᵢ)."""
            return float(pool.mean(self.debiasing.source.chance(steps[step], side, sign)))

        @cache
        def target_sum(step: int) -> float:
            """Σ m(X; t) over the whole target."""
            return self.debiasing.target.chance(steps[step], side, sign).sum()

        last_short = np.full(len(in_target), -1)
        ranges = [(0, len(steps) - 1, np.arange(len(in_target)))]
        while ranges:
            first, last, rows = ranges.pop()
            rows = rows[last_short[rows] < 0]
            if len(rows) == 0:
                continue
            own = laws.take(rows).chance(steps[first], side, sign) * in_target[rows]
            least = observed[first] - source_mean(last) + (target_sum(first) - own) / others[rows]
            rows = rows[least < level]
            if first == last:
                last_short[rows] = first
            else:
                middle = (first + last) // 2
                ranges += [(first, middle, rows), (middle + 1, last, rows)]
        return np.append(steps, np.inf)[last_short + 1]


def _steps(pool: Pool, side: Side, sign: Sign) -> tuple[Floats, Floats]:
    """The distinct values t of S, in rising order, and Σ w(Xᵢ) 1{Sᵢ ≤ t}/Σ w(Xᵢ) at each."""
    assert pool.masses is not None
    from_outside = pool.order(sign)[::-side]
    descending = side * pool.signed(sign, from_outside)
    firsts = np.flatnonzero(np.append(True, descending[1:] != descending[:-1]))[::-1]
    beyond = running_total(pool.masses[from_outside])
    return descending[firsts], 1 - beyond[firsts] / beyond[-1]
