"""The scores that a new row is ranked among, and the searches that avoid looking at them all."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members

_REMEMBERED_RANKS = 12


def rank_among(ordered: Floats, values: Floats, inclusive: bool = False) -> Ints:
    """Count the entries of a sorted array below each value, or also those equal to it."""
    if len(ordered) < 20_000 or len(values) < 1000:
        return ordered.searchsorted(values, "right" if inclusive else "left")
    # A search in random order misses the cache at every step.
    order, ranks = np.argsort(values), np.empty(len(values), dtype=np.intp)
    ranks[order] = ordered.searchsorted(values[order], "right" if inclusive else "left")
    return ranks


def rungs(reach: Floats) -> Iterator[tuple[float, Ints]]:
    """Bucket rows by the power of 2 just above their reach, from the largest down."""
    exponents = np.frexp(np.maximum(np.fmin(reach, 1e300), 1e-300))[1]
    for negated, rows in members(-exponents):
        yield 2.0**-negated, rows


class Pool:
    """Calibration rows, by position, with their scores.

    Where atoms move with x, atom i lies within reach(x) · `slack[i]` of its score. The `fold`
    of a search is 0 for the scores themselves, and ±1 for ±|score|.
    """

    def __init__(self, positions: Ints, scores: Floats, slack: Floats | None = None) -> None:
        self.positions, self.scores = positions, scores
        self.slack = np.zeros(len(scores)) if slack is None else slack
        self._ordered: dict[int, Floats] = {}
        self._windows: dict[tuple[int, int], dict[float, tuple[Ints, int]]] = {}
        self._parts: dict[int, Pool] | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, picks: Ints) -> "Pool":
        return Pool(self.positions[picks], self.scores[picks], self.slack[picks])

    def parts(self, labels: Ints) -> dict[int, "Pool"]:
        """Divide the pool by a label of each calibration row. A pool has one such division."""
        if self._parts is None:
            self._parts = {key: self.take(rows) for key, rows in members(labels[self.positions])}
        return self._parts

    def folded(self, fold: int, picks: Ints | slice = slice(None)) -> Floats:
        return fold * np.abs(self.scores[picks]) if fold else self.scores[picks]

    def ordered(self, fold: int = 0) -> Floats:
        if fold not in self._ordered:
            self._ordered[fold] = -self.ordered(1)[::-1] if fold < 0 else np.sort(self.folded(fold))
        return self._ordered[fold]

    @cached_property
    def order(self) -> Ints:
        return np.argsort(self.scores)

    @cached_property
    def classes(self) -> list[tuple[float, Floats, Ints]]:
        """The atoms by slack: a bound on it, their sorted scores, and their places."""
        order = self.order
        slack = np.maximum(self.slack[order], np.median(self.slack) / 2)
        return [(bound, self.scores[order[rows]], order[rows]) for bound, rows in rungs(slack)]

    def limits(self, reach: float, picks: Ints, fold: int = 0) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore"):
            scores, radius = self.folded(fold, picks), reach * self.slack[picks]
        return scores - radius, scores + radius

    def window(self, k: int, fold: int, reach: float) -> tuple[Ints, int]:
        """Find the atoms that can be the k-th at this reach, and its rank among them."""
        known = self._windows.pop((k, fold), {})
        self._windows = dict([*self._windows.items(), ((k, fold), known)][-_REMEMBERED_RANKS:])
        if reach not in known:
            wider = min((other for other in known if other > reach), default=None)
            picks, rank = (np.arange(len(self)), k) if wider is None else known[wider]
            lower, upper = self.limits(reach, picks, fold)
            below = upper < np.partition(lower, rank - 1)[rank - 1]
            above = lower > np.partition(upper, rank - 1)[rank - 1]
            known[reach] = picks[~(below | above)], rank - int(np.count_nonzero(below))
        return known[reach]
