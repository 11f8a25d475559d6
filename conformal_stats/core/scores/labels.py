"""Scores of labels: the quantile score, and one less the label's fitted probability.

References
----------
Romano, Sesia and Candès (2020), "Classification with valid and adaptive coverage", Advances in
Neural Information Processing Systems 33.
Sadinle, Lei and Wasserman (2019), "Least ambiguous set-valued classifiers with bounded error
levels", Journal of the American Statistical Association 114.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.distribution.labels import BESIDE, LabelDistribution
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.laws.labels import OrderedLaw, RankedLaw, entry
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.request import BY_CLASS, Request
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model, Score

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
