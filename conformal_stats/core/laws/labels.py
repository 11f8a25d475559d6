"""The working laws of labels, which are coded 0, 1, and so on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.laws.base import Jump, just_above, within
from conformal_stats.core.maps import ScoreMap

# Every label keeps a step of its own, also one that the fitting rows lack.
_LEAST_PROBABILITY = 1e-12


def cuts_of(probabilities: Floats) -> Floats:
    """The normal scores of the cumulative probabilities of each row, from −∞ to ∞."""
    from scipy.special import ndtri

    steps = np.maximum(probabilities, _LEAST_PROBABILITY)
    steps /= steps.sum(axis=1, keepdims=True)
    below = steps[:, :-1].cumsum(axis=1)
    above = steps[:, :0:-1].cumsum(axis=1)[:, ::-1]
    inner = np.copysign(ndtri(np.minimum(below, above)), below - above)
    edge = np.full((len(steps), 1), np.inf)
    return np.hstack([-edge, inner, edge])


def entry(table: Floats, places: Ints) -> Floats:
    """Pick one entry along a table's last axis, by places that broadcast against the rest."""
    shape = np.broadcast_shapes(table.shape[:-1], np.shape(places))
    table = np.broadcast_to(table, (*shape, table.shape[-1]))
    places = np.broadcast_to(places, shape).astype(np.intp)
    return np.take_along_axis(table, places[..., None], axis=-1)[..., 0]


@dataclass(frozen=True, eq=False)
class OrderedLaw(ScoreMap):
    """Labels in their own order. Label k has the scores from `cuts[k]` to `cuts[k + 1]`.

    `fit` is the likeliest label.
    """

    cuts: Floats
    is_discrete = True

    @classmethod
    def of(cls, probabilities: Floats) -> Self:
        return cls(probabilities.argmax(axis=1).astype(float), cuts_of(probabilities))

    def response(self, scores: Floats | float) -> Floats:
        passed = np.expand_dims(scores, -1) > self.cuts[..., 1:-1]
        return passed.sum(axis=-1, dtype=float)

    def threshold(self, y: Floats | float) -> Floats:
        return just_above(entry(self.cuts, np.clip(np.ceil(y), 0, self.cuts.shape[-1] - 1)))

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return within(Jump(entry(self.cuts, y), entry(self.cuts, y + 1)), draws)


@dataclass(frozen=True, eq=False)
class RankedLaw(OrderedLaw):
    """Labels in falling order of probability, where label k comes at `ranks[k]`.

    That order differs by row, so thresholds do not rise with y. Just under a label's code the
    threshold is where its scores start, and just over it, where they end.
    """

    ranks: Ints
    is_ordered = False

    @classmethod
    def of(cls, probabilities: Floats) -> Self:
        order = np.argsort(-probabilities, axis=1, kind="stable")
        cuts = cuts_of(np.take_along_axis(probabilities, order, axis=1))
        return cls(order[:, 0].astype(float), cuts, order.argsort(axis=1))

    def response(self, scores: Floats | float) -> Floats:
        has_rank = self.ranks == super().response(scores)[..., None]
        return has_rank.argmax(axis=-1).astype(float)

    def threshold(self, y: Floats | float) -> Floats:
        label = np.clip(np.rint(y), 0, self.ranks.shape[-1] - 1)
        return super().threshold(entry(self.ranks, label) + (y > label))

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return super().score(entry(self.ranks, y), draws)
