"""Tolerance intervals: with some confidence, one holds at least a share of the population.

References
----------
Wilks (1941), "Determination of sample sizes for setting tolerance limits", Annals of Mathematical
Statistics 12.
Vovk (2012), "Conditional validity of inductive conformal predictors", Asian Conference on Machine
Learning.
"""

import bisect
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Ints
from conformal_stats.core.distribution.rank_rule import Rule
from conformal_stats.core.ranks import Tail


@dataclass(frozen=True, eq=False)
class ToleranceRule(Rule):
    """The rank rule of split, for rows that each have `counts` calibration rows.

    Leaving out r of the m + 1 gaps between the atoms gives a content that is Beta(m + 1 − r, r).
    """

    confidence: float
    counts: int | Ints
    about_fit: bool = False

    may_fall_back = False

    def _is_enough(self, count: int, gaps: int, alpha: Fraction) -> bool:
        from scipy.special import betainc

        return gaps <= count and betainc(gaps, count + 1 - gaps, float(alpha)) >= self.confidence

    def _tail(self, count: int, alpha: Fraction) -> Fraction:
        """The share of the gaps that can be left out."""
        choices = range(1, count + 1)
        # The choices that reach the confidence come first, and bisection counts them.
        gaps = bisect.bisect(choices, False, key=lambda r: not self._is_enough(count, r, alpha))
        return Fraction(gaps, count + 1)

    def working_alpha(self, alpha: Fraction) -> Tail:
        if not isinstance(self.counts, np.ndarray):
            return self._tail(self.counts, alpha)
        distinct, places = np.unique(self.counts, return_inverse=True)
        return np.array([float(self._tail(count, alpha)) for count in distinct.tolist()])[places]

    def rows_needed(self, alpha: Fraction, tails: int) -> float:
        counts = range(10**15)
        return bisect.bisect(counts, False, key=lambda count: self._is_enough(count, tails, alpha))

    def describe_level(self, alpha: Fraction) -> str:
        return f" with {100 * self.confidence:.12g}% confidence"
