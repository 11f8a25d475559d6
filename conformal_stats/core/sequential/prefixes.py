"""Masses and quantiles within the first so many values of a sequence.

All questions are answered at once, in O(n log n) time and O(n) memory. The values are replaced
by their ranks, and sorted stably by one binary digit at a time, from the highest. The values that
a question still concerns then stay side by side (a wavelet matrix).
"""

from collections.abc import Iterator

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask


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
