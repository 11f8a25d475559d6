"""The scores that a new row is ranked among, with their masses."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Mask, Picks
from conformal_stats.blocks import members
from conformal_stats.core.ranks import Sign

# --------------------------------------------------------------------------------------------------
# The scores that a new row is ranked among, with their masses.

_REMEMBERED_RANKS = 12


def rank_among(ordered: Floats, values: Floats, inclusive: bool = False) -> Ints:
    """Count the entries of a sorted array below each value, or also those equal to it."""
    if len(ordered) < 20_000 or len(values) < 1000 or _is_nearly_sorted(values):
        return ordered.searchsorted(values, "right" if inclusive else "left")
    # A search in random order misses the cache at every step.
    order = np.argsort(values)
    ranks = np.empty(len(values), dtype=np.intp)
    ranks[order] = ordered.searchsorted(values[order], "right" if inclusive else "left")
    return ranks


def _is_nearly_sorted(values: Floats) -> bool:
    """Whether neighbours are far closer than values are in general, judged in the middle."""
    middle = len(values) // 2
    with np.errstate(invalid="ignore"):
        spread = np.ptp(values[middle - 250 : middle + 250])
        return bool(spread < 0.05 * (values[3 * middle // 2] - values[middle // 2]))


def by_magnitude(values: Floats, powers: int = 1) -> Iterator[tuple[float, Ints]]:
    """Yield powers of 2, from the largest down, each with the positions of values just under it.

    Each class spans so many `powers`.
    """
    _, exponents = np.frexp(np.maximum(np.fmin(values, 1e300), 1e-300))
    highest = int(exponents.max(initial=-1000))
    for steps, positions in members((highest - exponents) // powers):
        yield 2.0 ** (highest - steps * powers), positions


def running_total(masses: Floats) -> Floats:
    """Entry j is the sum of the first j masses."""
    return np.append(0.0, masses.cumsum())


class Window(NamedTuple):
    """The atoms that may be the one sought, and the mass of those that surely lie below it."""

    picks: Ints
    mass_below: float


class _SlackClass(NamedTuple):
    """The atoms whose slack is just under `slack`, in the order of their scores."""

    slack: float
    scores: Floats
    picks: Ints
    cumulative: Floats | None


class Runs(NamedTuple):
    """The atoms that may lie on either side of some scores, and the mass that is surely below.

    There is a row for each score, and a run of atoms for each class of slack.
    """

    starts: Ints
    lengths: Ints
    mass_below: Floats


class Pool:
    """Calibration rows, by position, with their scores. Without `masses`, each has mass 1.

    Where atoms move with x, atom i lies within reach(x) · `slack[i]` of its score. Symmetric
    intervals rank the scores' `sizes`, which by default are their absolute values.
    """

    def __init__(
        self,
        positions: Ints,
        scores: Floats,
        slack: Floats | None = None,
        masses: Floats | None = None,
        clusters: Ints | None = None,
        sizes: Floats | None = None,
    ) -> None:
        self.positions = positions
        self.scores = scores
        self.slack = np.zeros(len(scores)) if slack is None else slack
        self.masses = masses
        self.clusters = clusters
        self.sizes = sizes
        self._ordered: dict[Sign, Floats] = {}
        self._orders: dict[Sign, Ints] = {}
        self._cumulative: dict[Sign, Floats] = {}
        self._windows: dict[tuple[int, Sign], dict[float, Window]] = {}
        self._division: tuple[Ints, dict[int, Pool]] | None = None

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def total(self) -> float:
        return len(self) if self.masses is None else float(self.masses.sum())

    @cached_property
    def independent(self) -> int:
        """The number of its clusters, or else of its rows."""
        return len(self) if self.clusters is None else len(np.unique(self.clusters))

    def take(self, picks: Ints) -> "Pool":
        return Pool(
            positions=self.positions[picks],
            scores=self.scores[picks],
            slack=self.slack[picks],
            masses=None if self.masses is None else self.masses[picks],
            clusters=None if self.clusters is None else self.clusters[picks],
            sizes=None if self.sizes is None else self.sizes[picks],
        )

    def weighted(self, weights: Floats) -> "Pool":
        """The same pool with each mass multiplied by a weight."""
        return self._variant(self.slack, weights if self.masses is None else self.masses * weights)

    def with_slack(self, slack: Floats) -> "Pool":
        return self._variant(slack, self.masses)

    def _variant(self, slack: Floats, masses: Floats | None) -> "Pool":
        pool = Pool(self.positions, self.scores, slack, masses, self.clusters, self.sizes)
        # The scores are the same, so one sort serves both pools.
        pool._ordered = self._ordered
        pool._orders = self._orders
        return pool

    def parts(self, labels: Ints) -> dict[int, "Pool"]:
        """Divide the pool by a label of each calibration row. The last division is kept."""
        division = self._division
        if division is None or division[0] is not labels:
            parts = {key: self.take(picks) for key, picks in members(labels[self.positions])}
            division = self._division = labels, parts
        return division[1]

    def signed(self, sign: Sign, picks: Picks = EVERY_ROW) -> Floats:
        if sign is Sign.KEPT:
            return self.scores[picks]
        return sign * (np.abs(self.scores[picks]) if self.sizes is None else self.sizes[picks])

    def ordered(self, sign: Sign = Sign.KEPT) -> Floats:
        """The signed scores, from the least up."""
        if sign not in self._ordered:
            if sign is Sign.NEGATIVE:
                self._ordered[sign] = -self.ordered(Sign.POSITIVE)[::-1]
            else:
                self._ordered[sign] = np.sort(self.signed(sign))
        return self._ordered[sign]

    def order(self, sign: Sign = Sign.KEPT) -> Ints:
        """The picks that sort the signed scores."""
        if sign not in self._orders:
            if sign is Sign.NEGATIVE:
                self._orders[sign] = self.order(Sign.POSITIVE)[::-1]
            else:
                self._orders[sign] = np.argsort(self.signed(sign))
        return self._orders[sign]

    def cumulative(self, sign: Sign = Sign.KEPT) -> Floats:
        """Entry j is the mass of the j least signed scores."""
        if self.masses is None:
            return np.arange(len(self) + 1.0)
        if sign not in self._cumulative:
            self._cumulative[sign] = running_total(self.masses[self.order(sign)])
        return self._cumulative[sign]

    def mass_below(self, thresholds: Floats) -> Floats:
        ranks = rank_among(self.ordered(), thresholds)
        return ranks if self.masses is None else self.cumulative()[ranks]

    def score_past(self, mass: int | Floats, sign: Sign) -> Floats:
        """The least signed score at which the cumulative mass exceeds `mass`."""
        if self.masses is None:
            return self.ordered(sign)[mass]
        ranks = self.cumulative(sign)[1:-1].searchsorted(mass, "right")
        return self.ordered(sign)[ranks]

    def mean(self, values: Floats) -> Floats:
        """Average over the pool's rows, which run along the last axis."""
        return values.mean(axis=-1) if self.masses is None else values @ self.masses / self.total

    @cached_property
    def _classes(self) -> list[_SlackClass]:
        order = self.order()
        slack = np.maximum(self.slack[order], np.median(self.slack) / 2)
        classes = []
        for bound, places in by_magnitude(slack):
            picks = order[places]
            cumulative = None if self.masses is None else running_total(self.masses[picks])
            classes.append(_SlackClass(bound, self.scores[picks], picks, cumulative))
        return classes

    @cached_property
    def _picks_by_class(self) -> Ints:
        return np.concatenate([each.picks for each in self._classes])

    def runs_in_doubt(self, low: Floats, high: Floats, reach: Floats) -> Runs:
        """Find the atoms that can score from `low` to `high`, for rows of some reach."""
        reach = np.fmin(reach, 1e300) + 1e-300
        starts = np.empty((len(self._classes), len(reach)), dtype=np.intp)
        lengths = np.empty_like(starts)
        mass_below = np.zeros(len(reach))
        passed = 0
        for number, each in enumerate(self._classes):
            with np.errstate(over="ignore", invalid="ignore"):
                radius = reach * each.slack
                start = each.scores.searchsorted(np.fmax(low - radius, -np.inf))
                lengths[number] = each.scores.searchsorted(high + radius, "right") - start
            mass_below += start if each.cumulative is None else each.cumulative[start]
            starts[number] = passed + start
            passed += len(each.picks)
        return Runs(starts.T, lengths.T, mass_below)

    def picks_in(self, starts: Ints, lengths: Ints) -> Ints:
        """List the atoms of some runs, row by row."""
        lengths = lengths.ravel()
        places = np.repeat(starts.ravel() - (lengths.cumsum() - lengths), lengths)
        places += np.arange(len(places))
        return self._picks_by_class.take(places)

    def limits(self, reach: float, picks: Ints, sign: Sign = Sign.KEPT) -> tuple[Floats, Floats]:
        """The least and the most that some atoms can score at this reach."""
        scores = self.signed(sign, picks)
        with np.errstate(over="ignore"):
            radius = reach * self.slack[picks]
        return scores - radius, scores + radius

    def whole_window(self) -> Window:
        return Window(np.arange(len(self)), 0)

    def narrowed(
        self, window: Window, least: float, most: float, sign: Sign, reach: float
    ) -> Window:
        """Keep the atoms that can be the first past some mass from `least` to `most`."""
        picks = window.picks
        lower, upper = self.limits(reach, picks, sign)
        is_below = upper < self._first_past(lower, picks, least - window.mass_below)
        is_above = lower > self._first_past(upper, picks, most - window.mass_below)
        passed = is_below.sum() if self.masses is None else self.masses[picks] @ is_below
        return Window(picks[~(is_below | is_above)], window.mass_below + passed)

    def _first_past(self, values: Floats, picks: Ints, mass: float) -> float:
        if self.masses is None:
            return np.partition(values, int(mass))[int(mass)]
        order = np.argsort(values)
        cumulative = self.masses[picks[order]].cumsum()
        return values[order[cumulative[:-1].searchsorted(mass, "right")]]

    def window(self, count: int, sign: Sign, reach: float) -> Window:
        """The atoms that can follow the `count` least at this reach, where masses are equal."""
        key = count, sign
        known = self._windows.get(key, {})
        if reach in known:
            return known[reach]
        wider = [other for other in known if other > reach]
        start = known[min(wider)] if wider else self.whole_window()
        window = self.narrowed(start, count, count, sign, reach)
        # Other threads may be reading the old tables, so they are replaced and never changed.
        others = [entry for entry in self._windows.items() if entry[0] != key]
        self._windows = dict([*others[-_REMEMBERED_RANKS:], (key, known | {reach: window})])
        return window


class Weights:
    """A weight for each calibration row. `scale` is the factor that was taken out of them."""

    def __init__(self, ratios: Floats) -> None:
        self.scale = float(ratios.max(initial=0)) or 1.0
        self.values = ratios / self.scale
        self._pools: dict[Pool, Pool] = {}

    @property
    def effective_size(self) -> float:
        return float(self.values.sum() ** 2 / (self.values @ self.values or 1.0))

    def applied_to(self, pool: Pool) -> Pool:
        if pool not in self._pools:
            self._pools[pool] = pool.weighted(self.values[pool.positions])
        return self._pools[pool]

    def own_masses(self, ratios: Floats) -> Floats:
        """The masses of new rows that have these ratios."""
        if not self.values.any():
            # Nothing overlaps, so even a row of ratio 0 outweighs the pool.
            return ratios + 1.0
        with np.errstate(over="ignore"):
            return np.minimum(ratios / self.scale, 1e300)


# --------------------------------------------------------------------------------------------------
# Masses and quantiles within the first so many values of a sequence.
#
# All questions are answered at once, in O(n log n) time and O(n) memory. The values are replaced
# by their ranks, and sorted stably by one binary digit at a time, from the highest. The values that
# a question still concerns then stay side by side (a wavelet matrix).


def _digits(values: Floats, masses: Floats) -> Iterator[tuple[int, Ints, Floats]]:
    """Yield each binary place, with the running count and mass of the ranks that have a 0 there."""
    ranks = np.empty(len(values), dtype=np.intp)
    ranks[np.argsort(values)] = np.arange(len(values))
    for place in reversed(range(len(values).bit_length())):
        is_zero = (ranks >> place) & 1 == 0
        yield place, np.append(0, np.cumsum(is_zero)), np.append(0.0, np.cumsum(masses * is_zero))
        order = np.argsort(~is_zero, kind="stable")
        ranks = ranks[order]
        masses = masses[order]


def _follow(edges: Ints, zeros: Ints, to_ones: Mask) -> Ints:
    """Where the edges of some stretches go when the zeros move in front of the ones."""
    before = zeros[edges]
    return np.where(to_ones, zeros[-1] + edges - before, before)


def mass_through(values: Floats, masses: Floats, lengths: Ints, limits: Floats) -> Floats:
    """For each length and limit, the mass of the entries of `values[:length]` up to the limit."""
    limit_ranks = np.sort(values).searchsorted(limits, side="right")
    found = np.zeros(len(lengths))
    start = np.zeros(len(lengths), dtype=np.intp)
    stop = lengths
    for place, zeros, zero_masses in _digits(values, masses):
        is_one = (limit_ranks >> place) & 1 == 1
        found += is_one * (zero_masses[stop] - zero_masses[start])
        start = _follow(start, zeros, is_one)
        stop = _follow(stop, zeros, is_one)
    return found


def count_below(values: Floats, lengths: Ints, limits: Floats) -> Floats:
    """For each length and limit, count the entries of `values[:length]` below the limit."""
    return mass_through(values, np.ones(len(values)), lengths, np.nextafter(limits, -np.inf))


def first_past(values: Floats, masses: Floats, lengths: Ints, passed: Floats) -> Floats:
    """For each length, the least of `values[:length]` whose cumulative mass exceeds `passed`.

    Where none does, the greatest.
    """
    ranks = np.zeros(len(lengths), dtype=np.intp)
    start = np.zeros(len(lengths), dtype=np.intp)
    stop = lengths
    for place, zeros, zero_masses in _digits(values, masses):
        smaller = zero_masses[stop] - zero_masses[start]
        has_ones = zeros[stop] - zeros[start] < stop - start
        is_one = (passed >= smaller) & has_ones
        ranks += is_one.astype(np.intp) << place
        passed = passed - is_one * smaller
        start = _follow(start, zeros, is_one)
        stop = _follow(stop, zeros, is_one)
    return np.sort(values)[ranks]
