"""Cutoffs that cover along a formula, after Gibbs, Cherian and Candès (2023).

The cutoff of level τ at a row with terms φ is the least φᵀβ among the β that minimise
Σ ρ_τ(sᵢ − φᵢᵀβ) − τ φᵀβ. Where nothing minimises that, it is infinite.
"""

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import blocks
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.rules.conditional.simplex import (
    Optima,
    quantile_vertex,
    slope_tolerance,
)

# Tied scores are parted by about this share of a typical one, so that every pivot makes progress.
# That only chooses among bases: cutoffs come from the scores as they were.
_JITTER = 1e-10
# A row lies outside the span of others if they miss a column by this share of its size.
_OUTSIDE_SPAN = 1e-6
_ARITHMETIC_ERROR = 1e-11


class ConditionalCutoffs:
    """The cutoffs of one level, from calibration rows with the terms `x` and these `scores`."""

    def __init__(self, x: Floats, scores: Floats, level: float) -> None:
        self.scores = scores
        self.level = level
        self.basis = find_basis(x)
        self.z = self.basis.whiten(x)
        self.loadings = self.z.T @ (x - self.basis.centre) / len(x)
        # A slightly weaker tilt picks, among the minimisers, the one with the least cutoff.
        self.reluctance = 100 * slope_tolerance(len(x))
        sizes = np.abs(scores[scores != 0])
        typical = np.median(sizes) if len(sizes) else 1.0
        noise = np.random.default_rng(0).uniform(-1, 1, len(scores))
        parted = scores + _JITTER * (typical + np.abs(scores)) * noise
        self.vertex = quantile_vertex(self.z, parted, level)

    def at(self, x: Floats) -> Floats:
        """The cutoffs of new rows."""
        distinct, copies = _distinct_rows(x)
        z = self.basis.whiten(distinct)
        inside = self._in_span(distinct, z)
        optima = self.vertex.minimise((self.level - self.reluctance) * z[inside])
        cutoffs = np.full(len(distinct), np.inf)
        cutoffs[inside] = self._heights(z[inside], optima)
        return cutoffs[copies]

    def held_out(self) -> Floats:
        """The cutoff of each calibration row, from the others."""
        everyone = np.arange(len(self.z))
        # To tilt by a row is to count it as above the plane, wherever the plane goes.
        lifts = (1 - self.vertex.side_of(everyone)) / 2 - self.reluctance
        optima = self.vertex.minimise(lifts[:, None] * self.z, removed=everyone)
        return self._heights(self.z, optima)

    def _in_span(self, x: Floats, z: Floats) -> Mask:
        """Mark the rows that keep each linear relation that holds among the calibration rows."""
        aliased = np.setdiff1d(np.arange(x.shape[1]), self.basis.kept)
        centred = x[:, aliased] - self.basis.centre[aliased]
        missed = np.abs(centred - z @ self.loadings[:, aliased])
        allowed = _OUTSIDE_SPAN * (self.basis.spread[aliased] + np.abs(centred))
        allowed += _ARITHMETIC_ERROR * np.abs(self.basis.centre[aliased])
        return (missed <= allowed).all(axis=1)

    def _heights(self, z: Floats, optima: Optima) -> Floats:
        """The height of each row's own plane at that row."""
        heights = np.empty(len(z))
        for block in blocks(len(z), z.shape[1] ** 2):
            bases = optima.bases[block]
            scores = self.scores[bases]
            shares = np.linalg.solve(self.z[bases].transpose(0, 2, 1), z[block, :, None])[..., 0]
            # A row with the terms of a basic row gets exactly its score, so that ties stay ties.
            whole = shares.round()
            shares = np.where(np.abs(shares - whole) < _ARITHMETIC_ERROR, whole, shares)
            heights[block] = np.sum(shares * scores, axis=1)
        return np.where(optima.is_bounded, heights, np.inf)


def _distinct_rows(x: Floats) -> tuple[Floats, Ints]:
    """The distinct rows of a matrix, and the position of each row among them."""
    as_bytes = np.ascontiguousarray(x).view(f"V{x.itemsize * x.shape[1]}")[:, 0]
    _, firsts, copies = np.unique(as_bytes, return_index=True, return_inverse=True)
    return x[firsts], copies
