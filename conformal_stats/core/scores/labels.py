"""Scores of labels, and the sets of labels that they give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import members
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.crps import Convert
from conformal_stats.core.atoms.fixed import GroupedAtoms
from conformal_stats.core.distribution import Bounds, Distribution, Ranks
from conformal_stats.core.laws.labels import OrderedLaw, RankedLaw, entry
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Side, Tail
from conformal_stats.core.request import BY_CLASS, Request
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model, Score
from conformal_stats.errors import ConformalError

# --------------------------------------------------------------------------------------------------
# Sets of labels, which hold each label whose own p-value is above α.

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

    def in_parts(self, labels: Ints, parts: Mapping[int, Self]) -> Self:
        chances = np.empty_like(self.chances)
        for label, rows in members(labels):
            chances[rows] = parts[label].chances
        ranked = GroupedAtoms(labels, lambda label, _: parts[label].ranked)
        return replace(super().in_parts(labels, parts), ranked=ranked, chances=chances)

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
        mass_below = self._by_label(self.ranked, -BESIDE)
        if not self.by_class:
            total = np.reshape(self.ranked.total, (-1, 1))
            return total, total - mass_below
        mass_at_or_below = self._by_label(self.ranked, 0.5)
        return np.diff(mass_at_or_below, axis=1, prepend=0), mass_at_or_below - mass_below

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

    def interval_at(self, alpha: Tail, kind: str | None, only: Side | None = None) -> Bounds:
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

    def pvalue_less(self) -> Floats:
        self.distribution.require_order("one-sided p-values")
        return super().pvalue_less()

    def q_plus(self) -> Floats:
        self.distribution.require_order("distribution function")
        return super().q_plus()

    def q(self) -> Floats:
        self.distribution.require_order("distribution function")
        return super().q()

    def cdf(self) -> Floats:
        self.distribution.require_order("distribution function")
        return super().cdf()


# --------------------------------------------------------------------------------------------------
# Scores of labels: the quantile score, and one less the label's fitted probability.
#
# References
# ----------
# Romano, Sesia and Candès (2020), "Classification with valid and adaptive coverage", Advances in
# Neural Information Processing Systems 33.
# Sadinle, Lei and Wasserman (2019), "Least ambiguous set-valued classifiers with bounded error
# levels", Journal of the American Statistical Association 114.

# Probabilities that differ by less than this are tied.
_TIE = 1e-9


@dataclass(frozen=True, eq=False)
class Complement(ScoreMap):
    """The score 1 − p(y), for the probabilities `chances`."""

    chances: Floats
    is_discrete = True
    is_ordered = False

    @classmethod
    def of(cls, chances: Floats) -> ScoreMap:
        return cls(chances.argmax(axis=1).astype(float), chances)

    def response(self, scores: Floats | float) -> Floats:
        """The label whose score is nearest."""
        gaps = np.abs(1 - self.chances - np.expand_dims(scores, -1))
        return gaps.argmin(axis=-1).astype(float)

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return 1 - entry(self.chances, y)

    def threshold(self, y: Floats | float) -> Floats:
        return self.score(np.rint(y)) - _TIE


class ClassComplement(Complement):
    """The same score plus twice the label's code, so that one sorted pool holds every class."""

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return super().score(y) + 2 * y

    def threshold(self, y: Floats | float) -> Floats:
        is_between = np.abs(y - np.rint(y)) > BESIDE
        label = np.minimum(np.rint(y), self.chances.shape[-1] - 1)
        return np.where(is_between, 2 * y + 0.5, super().threshold(label))


def chances_of(fit: Fit, rows: Rows) -> Floats:
    """The probability of each label in each row. A binary fit gives that of the second alone."""
    means = fit.mean(rows)
    return means if means.ndim == 2 else np.column_stack([1 - means, means])


@dataclass(frozen=True, eq=False)
class LabelModel(Model):
    """A fit of the labels' probabilities, from which `map_of` makes a score's map."""

    map_of: Callable[[Floats], ScoreMap]

    def locate(self, rows: Rows) -> ScoreMap:
        return self.map_of(chances_of(self.fit, rows))


@dataclass(frozen=True, eq=False)
class MappedScore(Score):
    """A score that learns nothing beside the probabilities."""

    map_of: Callable[[Floats], ScoreMap]

    needs_draws = True

    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> Model:
        return LabelModel(fit, self.map_of)


@dataclass(frozen=True, eq=False)
class LabelScore(MappedScore):
    """The score that a call names for labels.

    Distributions always come from the quantile score of all rows. Sets come from 1 − p(y) if
    that was named, or if each class is covered on its own.
    """

    law_of: Callable[[Floats], ScoreMap]
    name: str  # type: ignore[misc]
    _rescored: WeakKeyDictionary = field(default_factory=WeakKeyDictionary, repr=False)

    arguments = (BY_CLASS,)
    default_method = "cv+"

    def _under(self, calibration: Any, map_of: Callable[[Floats], ScoreMap]) -> Any:
        """The calibration's own fits under another score."""
        if map_of == self.map_of:
            return calibration
        known = self._rescored.setdefault(calibration, {})
        if map_of not in known:
            known[map_of] = calibration.rescored(MappedScore(self.request, map_of))
        return known[map_of]

    def distribution(self, calibration: Any, build: Callable[[Any], Distribution]) -> Distribution:
        family = self.request.family
        by_class = self.request.has(BY_CLASS)
        plain = build(self._under(calibration, self.law_of))
        set_map = ClassComplement.of if by_class else self.map_of
        if set_map == OrderedLaw.of:
            return plain
        plain.rule.require_distribution("sets of labels")
        ranked = plain if set_map == RankedLaw.of else build(self._under(calibration, set_map))
        if plain.rows is None:
            chances = self._under(calibration, Complement.of).held.chances[plain.held_out]
        else:
            chances = chances_of(calibration.fit, plain.rows)
        return LabelDistribution(
            atoms=plain.atoms,
            support=plain.support,
            rows=plain.rows,
            rule=plain.rule,
            units_name=plain.units_name,
            ranked=ranked.atoms,
            chances=chances,
            is_ordered=family.is_ordered,
            by_class=by_class,
        )


def scores_labels(request: Request) -> bool:
    """Whether a call needs each label's own probability, and not just a mean."""
    return request.family.fit_is_label or request.has(BY_CLASS)


def label_score(request: Request, name: str) -> LabelScore:
    """The score for labels: their place in the law under the default name, else 1 − p(y)."""
    law_of = OrderedLaw.of if request.family.is_ordered else RankedLaw.of
    map_of = law_of if name == request.family.default_score else Complement.of
    return LabelScore(request, map_of=map_of, law_of=law_of, name=name)


def held_out_chances(calibration: Any) -> Floats:
    """Each calibration row's probability of each label, under the fit that did not see it."""
    request = calibration.score.request
    if scores_labels(request):
        return calibration.rescored(MappedScore(request, Complement.of)).held.chances
    return np.column_stack([1 - calibration.held.fit, calibration.held.fit])
