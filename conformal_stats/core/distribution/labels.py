"""Sets of labels, which hold each label whose own p-value is above α."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.crps.general import Convert
from conformal_stats.core.distribution.numbers import Bounds, Distribution, Ranks
from conformal_stats.core.ranks import Tail
from conformal_stats.errors import ConformalError

# A label's scores start at the threshold this far under its code, and end as far over it.
BESIDE = 0.25


@dataclass(frozen=True, eq=False)
class LabelSets(Bounds):
    """Sets of labels that have no order, and so no ends.

    `members` marks each row's labels, and `order` lists the codes from the likeliest down.
    """

    members: Mask
    order: Ints

    def covers(self, y: Floats) -> Mask:
        return self.members[np.arange(len(y)), y.astype(np.intp)] & (y >= 0)

    @property
    def widths(self) -> Floats:
        return self.members.sum(axis=1, dtype=float)


@dataclass(eq=False, kw_only=True)
class LabelDistribution(Distribution):
    """Distributions over labels from `atoms`, and sets from the scores of `ranked`.

    `chances` are the fitted probabilities. If `by_class`, a label is ranked among the rows of its
    own class, whose scores lie between the thresholds half a code to either side.
    """

    ranked: Atoms
    chances: Floats
    is_ordered: bool
    by_class: bool

    @property
    def usual_kind(self) -> str:
        return "symmetric"

    @property
    def curve_kind(self) -> str:
        return self.usual_kind

    @cached_property
    def anchor(self) -> Floats:
        return self.chances.argmax(axis=1).astype(float)

    def _by_label(self, atoms: Atoms, offset: float) -> Floats:
        """The mass below each label's code plus an offset, by row and label."""
        rows = np.arange(len(self.chances))
        codes = range(self.chances.shape[1])
        return np.column_stack([atoms.below(rows, np.full(len(rows), k + offset)) for k in codes])

    @cached_property
    def _rivals(self) -> tuple[Floats, Floats]:
        """The mass that each label is ranked in, and how much of it scores at least as high."""
        under = self._by_label(self.ranked, -BESIDE)
        if not self.by_class:
            total = np.reshape(self.ranked.total, (-1, 1))
            return total, total - under
        through = self._by_label(self.ranked, 0.5)
        return np.diff(through, axis=1, prepend=0), through - under

    @property
    def class_sizes(self) -> Floats:
        """By row and label, the mass that it is ranked in."""
        return self._rivals[0]

    def _pvalue_of(self, mass: Floats | float) -> Floats:
        own = np.reshape(self.ranked.own, (-1, 1))
        with np.errstate(invalid="ignore"):
            return np.fmin((mass + own) / (self._rivals[0] + own), 1.0)

    @cached_property
    def pvalues(self) -> Floats:
        """By row and label. The likeliest label has 1, where no other would be in a set."""
        pvalues = self._pvalue_of(self._rivals[1])
        if not self.by_class:
            pvalues[np.arange(len(pvalues)), self.anchor.astype(np.intp)] = 1.0
        return pvalues

    def interval_at(self, alpha: Tail, kind: str | None) -> Bounds:
        if kind not in (None, self.usual_kind):
            raise ConformalError(
                f"interval={kind!r} does not apply to these sets, which take each label by its own "
                "p-value. Leave `interval` out."
            )
        least = np.reshape(alpha if isinstance(alpha, np.ndarray) else float(alpha), (-1, 1))
        members = self.pvalues > least
        empty = np.flatnonzero(~members.any(axis=1))
        members[empty, self.anchor[empty].astype(np.intp)] = True
        unbounded = np.broadcast_to((self._pvalue_of(0.0) > least).any(axis=1), len(members))
        fell_back = np.zeros(len(members), dtype=bool)
        if self.is_ordered:
            lower = members.argmax(axis=1).astype(float)
            upper = members.shape[1] - 1.0 - members[:, ::-1].argmax(axis=1)
            return Bounds(lower, upper, discrete=True, unbounded=unbounded, fell_back=fell_back)
        no_end = np.full(len(members), np.nan)
        return LabelSets(
            lower=no_end,
            upper=no_end,
            discrete=True,
            unbounded=unbounded,
            fell_back=fell_back,
            members=members,
            order=np.argsort(-self.chances, axis=1, kind="stable"),
        )

    def require_order(self, asked: str) -> None:
        if not self.is_ordered:
            raise ConformalError(
                f"The labels have no order, so they have no {asked}. Use pmf() or pv(), or "
                'family="ordinal" if they do have one.'
            )

    def quantile(self, probability: Fraction) -> Floats:
        self.require_order("quantiles")
        return super().quantile(probability)

    def ranks(self, rows: Ints, y: Floats) -> Ranks:
        return LabelRanks(self, rows, y)

    @cached_property
    def shares(self) -> Floats:
        """The probability of each label in each row."""
        offset = 0.5 if self.is_ordered else BESIDE
        masses = self._by_label(self.atoms, offset) - self._by_label(self.atoms, -offset)
        with np.errstate(invalid="ignore"):
            return masses / np.reshape(self.atoms.total, (-1, 1))

    def crps(self, y: Floats, convert: Convert | None = None) -> Floats:
        """Without an order, any two labels are 1 apart. That gives half the Brier score."""
        if self.is_ordered:
            return super().crps(y, convert)
        observed = y[:, None] == np.arange(self.shares.shape[1])
        # A label that no fitted row had is an outcome of its own, of probability 0.
        return (((self.shares - observed) ** 2).sum(axis=1) + ~observed.any(axis=1)) / 2

    def mean(self, convert: Convert | None = None) -> Floats:
        codes = np.arange(self.shares.shape[1], dtype=float)
        return self.shares @ (codes if convert is None else convert(codes))


class LabelRanks(Ranks):
    distribution: LabelDistribution

    def pv(self) -> Floats:
        pvalues = self.distribution.pvalues
        codes = np.clip(np.rint(self.y), 0, pvalues.shape[1] - 1).astype(np.intp)
        found = np.where(codes == self.y, pvalues[self.rows, codes], 0.0)
        return self.distribution.rule.adjusted(found)

    def q_minus(self) -> Floats:
        self.distribution.require_order("distribution function")
        return super().q_minus()

    def less(self) -> Floats:
        self.distribution.require_order("one-sided p-values")
        return super().less()

    def q_plus(self) -> Floats:
        self.distribution.require_order("distribution function")
        return super().q_plus()

    def q(self) -> Floats:
        self.distribution.require_order("distribution function")
        return super().q()

    def cdf(self) -> Floats:
        self.distribution.require_order("distribution function")
        return super().cdf()
