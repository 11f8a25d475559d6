"""Ranks and order statistics within the first so many values of a sequence.

All questions are answered at once, in O(n log n) time and O(n) memory. The values are replaced
by their ranks, and sorted stably by one binary digit at a time, from the highest. The values that
a question still concerns then stay side by side (a wavelet matrix).
"""

from collections.abc import Iterator

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask


def _digits(values: Floats) -> Iterator[tuple[int, Ints]]:
    """Yield each binary place, with the running count of the ranks that have a 0 there."""
    ranks = np.empty(len(values), dtype=np.intp)
    ranks[np.argsort(values)] = np.arange(len(values))
    for place in reversed(range(len(values).bit_length())):
        is_zero = (ranks >> place) & 1 == 0
        yield place, np.append(0, np.cumsum(is_zero))
        ranks = np.concatenate([ranks[is_zero], ranks[~is_zero]])


def _follow(edges: Ints, zeros: Ints, to_ones: Mask) -> Ints:
    """Where the edges of some stretches go when the zeros move in front of the ones."""
    before = zeros[edges]
    return np.where(to_ones, zeros[-1] + edges - before, before)


def count_below(values: Floats, lengths: Ints, limits: Floats) -> Ints:
    """For each length and limit, count the entries of `values[:length]` below the limit."""
    limit_ranks = np.sort(values).searchsorted(limits)
    counts = np.zeros(len(lengths), dtype=np.intp)
    start = np.zeros(len(lengths), dtype=np.intp)
    stop = lengths
    for place, zeros in _digits(values):
        is_one = (limit_ranks >> place) & 1 == 1
        counts += is_one * (zeros[stop] - zeros[start])
        start = _follow(start, zeros, is_one)
        stop = _follow(stop, zeros, is_one)
    return counts


def kth_smallest(values: Floats, lengths: Ints, k: Ints) -> Floats:
    """For each length and k, the k-th smallest of `values[:length]`, with k from 1 to length."""
    ranks = np.zeros(len(lengths), dtype=np.intp)
    start = np.zeros(len(lengths), dtype=np.intp)
    stop = lengths
    for place, zeros in _digits(values):
        smaller = zeros[stop] - zeros[start]
        is_one = k > smaller
        ranks += is_one.astype(np.intp) << place
        k = k - is_one * smaller
        start = _follow(start, zeros, is_one)
        stop = _follow(stop, zeros, is_one)
    return np.sort(values)[ranks]
