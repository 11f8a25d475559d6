"""The rank rule, which every other way from atoms to cutoffs refines."""

from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.ranks import Side, Sign, Tail, rows_needed
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError


class Rule:
    """Turns atoms and α into the ends of intervals. This one takes the atom of α's rank."""

    # The kinds of interval that it gives, or None for all.
    kinds: tuple[str, ...] | None = None
    # Whether its intervals are symmetric, and its discrete sets hold the value nearest the fit.
    about_fit = False
    # Whether, with too few rows for two tails, its default intervals are symmetric instead.
    may_fall_back = True
    # If it gives intervals only: a sentence that says so, with {asked} for what was asked.
    intervals_only: str | None = None
    # Why some intervals are unbounded although there are enough calibration rows in all.
    cause_of_unbounded: str = (
        "they share a level with a single fitted row, or the model has too many terms"
    )
    remedy_for_unbounded: str = "Lower the level, or get data like those rows"
    # Why some intervals dwarf the fitted responses, if held-out rows have nothing to do with it.
    cause_of_vast: str | None = None
    # Where the ends of its intervals can cross, if users should be warned when they do.
    cause_of_crossing: str | None = None

    @property
    def has_distribution(self) -> bool:
        return self.intervals_only is None

    def require_distribution(self, asked: str) -> None:
        if self.intervals_only is not None:
            raise ConformalError(self.intervals_only.format(asked=asked))

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        """One end of each row's interval. `rows` is None for the calibration rows themselves."""
        return atoms.bound(tail, side, sign)

    def working_alpha(self, alpha: Fraction) -> Tail:
        """The α at which to build an interval that must miss at most `alpha`."""
        return alpha

    def rows_needed(self, alpha: Fraction, tails: int) -> float:
        """The fewest calibration rows that bound an interval whose misses lie in so many tails."""
        tail = self.working_alpha(alpha) / tails
        return rows_needed(tail.min() if isinstance(tail, np.ndarray) else tail)

    def describe_level(self, alpha: Fraction) -> str:
        """What to say after a level that it does not take as it is."""
        return ""

    def adjusted(self, pvalues: Floats) -> Floats:
        """The p-values that go with `working_alpha`."""
        return pvalues

    def uncrossed(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Let the ends of continuous intervals meet in the middle where they cross."""
        crossed = lower > upper
        if crossed.any():
            lower[crossed] = upper[crossed] = (lower[crossed] + upper[crossed]) / 2
        return lower, upper
