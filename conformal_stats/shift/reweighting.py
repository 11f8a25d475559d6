"""A fit's scores, reweighted for a target: known or cross-fitted ratios, and debiasing.

References
----------
Tibshirani, Barber, Candès and Ramdas (2019), "Conformal prediction under covariate shift", Advances
in Neural Information Processing Systems 32.
Prinster, Liu and Saria (2022), "JAWS: auditing predictive uncertainty under covariate shift",
Advances in Neural Information Processing Systems 35.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import GroupedAtoms
from conformal_stats.core.atoms.pool import Weights
from conformal_stats.core.distribution import Distribution, Rule
from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.methods.cv import FoldCalibration
from conformal_stats.core.rules.debiased import DebiasedRule, Debiasing, ScoreModel
from conformal_stats.core.rules.robust import Ball, RobustRule
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError, listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.source import Source
from conformal_stats.reading.reader import Cases, Weighing
from conformal_stats.shift.odds import (
    Features,
    KnownOdds,
    KnownRows,
    LearnedOdds,
    Odds,
    is_function,
    known_ratios_from,
    truncated,
    unfitted_levels,
)
from conformal_stats.storage import Answers

FOLDS = 5
FEWEST_TARGET_ROWS = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class Shift:
    """The arguments of `under_shift`."""

    target: pd.DataFrame | None
    ratio: Any
    rho: float
    divergence: Any
    debias: bool | str
    seed: int


class _Inputs(NamedTuple):
    """Rows, with what their ratio follows from, and any model of their scores."""

    cases: Cases
    of_odds: Floats
    of_scores: Floats | None


class Reweighting(Source):
    """A fit's calibration rows, with the weights and the radius that carry them to a target.

    `drawn` holds what came of chance, or of the user's function or classifier. Entries that it
    starts with are used as they are, which is how a stored fit is loaded.
    """

    has_held_out = False
    # The calibration rows' ratios, by the key of the version of the odds that gave them.
    weights: dict[int, Weights]

    def __init__(
        self, fitted: FittedCall, shift: Shift, scope: Mapping[str, Any], drawn: dict[str, Any]
    ) -> None:
        super().__init__(fitted)
        self.shift = shift
        self.drawn = drawn
        self.default_frame = shift.target
        self.ball = Ball.of(shift.divergence, shift.rho)
        self.is_known = is_function(shift.ratio)
        self.is_estimated = not self.is_known and shift.target is not None
        self._check_target()
        self.ratio_features = self._features(shift.ratio, "ratio", scope)
        self.score_features = self._features(shift.debias, "debias", scope)
        self.odds: Odds = KnownOdds(self._known_ratios)
        if self.is_estimated:
            self.odds = LearnedOdds(self.ratio_features, shift.ratio)
        if self.is_estimated or shift.debias:
            self._divide_target()
        if shift.debias:
            self._model_scores()
        if isinstance(self.odds, LearnedOdds):
            classifiers = drawn.setdefault("classifiers", {})
            self.weights = self._estimated_weights(self.odds, slice(None), classifiers)
        else:
            self.weights = {MAIN: Weights(self._source_ratios())}

    def _check_target(self) -> None:
        shift = self.shift
        learns_ratio = not (self.is_known or shift.ratio is None)
        if shift.target is None and (shift.debias or learns_ratio):
            raise ConformalError(
                f"`{'debias' if shift.debias else 'ratio'}` has to be learned from `target`, which "
                "is missing. Give the predictors of some rows from the target population."
            )

    def _features(self, choice: Any, argument: str, scope: Mapping[str, Any]) -> Features:
        return Features(
            choice if isinstance(choice, str) else None,
            argument,
            main=self.fitted.design,
            frame=self.fitted.frame,
            cases=self.fitted.cases,
            scope=scope,
        )

    def _read_inputs(self, frame: pd.DataFrame, unseen: str = "error") -> _Inputs:
        cases = self.fitted.read(frame, unseen)
        new_levels = self.fitted.new_levels
        if new_levels is not None and new_levels.are_new(cases.rows).any():
            raise ConformalError(
                "under_shift does not combine with rows at a new level of a random term, "
                "since the fitted rows have none to weigh. Predict them with the fit itself."
            )
        cases, of_odds = self.odds.read(frame, cases, unseen)
        if not self.shift.debias:
            return _Inputs(cases, of_odds, None)
        modelled, of_scores = self.score_features.read(frame, cases, unseen)
        return _Inputs(modelled, of_odds[modelled.complete[cases.complete]], of_scores)

    @cached_property
    def _target_inputs(self) -> _Inputs:
        try:
            return self._read_inputs(self.shift.target)
        except ConformalError:
            # The reader's own advice for a new level is for `predict`.
            self._refuse_new_levels(self.shift.target)
            raise

    def _refuse_new_levels(self, target: pd.DataFrame) -> None:
        fitted = self.fitted
        labels = {*fitted.reader.fixed_labels}
        labels.update(self.ratio_features.labels, self.score_features.labels)
        for name in target.columns.intersection(list(labels)):
            if levels := unfitted_levels(fitted.frame, fitted.cases.complete, target, name):
                raise ConformalError(
                    f"`target` has {listing(levels)} in {name!r}, and no fitted row has, so no "
                    f"weights can make the two alike. Correct any misspelling, leave {name!r} out "
                    f"of the formulas, or keep the other rows: target[target[{name!r}].isin("
                    f"data[{name!r}])]."
                ) from None

    def _divide_target(self) -> None:
        """Remember the target's rows, so as to know them again, and give each a fold."""
        cases = self._target_inputs.cases
        self.own_rows = KnownRows(cases.labels, cases.rows.predictors)
        if len(self.own_rows) < FEWEST_TARGET_ROWS:
            raise ConformalError(
                f"`target` has {len(self.own_rows)} distinct complete rows, too few to learn from. "
                f"Give at least {FEWEST_TARGET_ROWS}, or a known `ratio` without `debias`."
            )
        self.target_folds = self.drawn.setdefault("folds", self._draw_folds(len(self.own_rows)))

    def _draw_folds(self, count: int) -> Ints:
        return np.random.default_rng(self.shift.seed).permutation(count) % FOLDS

    def _estimated_weights(
        self, odds: LearnedOdds, columns: Mask | slice, classifiers: dict[int, Any]
    ) -> dict[int, Weights]:
        """Learn the odds from some columns of the fitting rows, without each fold of the target.

        Where those rows also calibrate, they fall into folds too, so that no row's ratio is
        learned from that row.
        """
        calibration = self.fitted.calibration
        source = self.ratio_features.values[:, columns]
        calibrates_apart = self.fitted.method.has_one_model
        source_folds = np.full(len(calibration.fitting), FOLDS)
        if not calibrates_apart:
            source_folds = self.drawn.setdefault("source folds", self._draw_folds(len(source)))
        x = np.vstack([source[calibration.fitting], self._target_inputs.of_odds[:, columns]])
        is_target = np.arange(len(x)) >= len(source_folds)
        folds = np.append(source_folds, self.target_folds[self.own_rows.codes])
        subsets = {key: folds != key for key in range(MAIN, FOLDS)}
        odds.learn(x, is_target, subsets, self.shift.seed, classifiers)
        if not calibrates_apart:
            return {MAIN: Weights(truncated(odds.by_key(source_folds, source)))}
        scored = source[calibration.scored]
        return {key: Weights(truncated(odds.at(key, scored))) for key in subsets}

    def ratios_without(self, name: Hashable) -> Floats:
        """The calibration rows' ratios, had they not seen a variable."""
        features = self.ratio_features
        is_kept = ~features.made_from(name)
        if self.is_known:
            x = features.values[self.fitted.calibration.scored]
            return known_ratios_from(x, is_kept, self.relative_ratios())
        odds = LearnedOdds(features, self.shift.ratio)
        return self._estimated_weights(odds, is_kept, classifiers={})[MAIN].values

    def _model_scores(self) -> None:
        """Learn the law of the score given x, with which `debias` corrects each cutoff."""
        calibration = self.fitted.calibration
        if "scores" not in self.drawn:
            self.drawn["scores"] = self._cross_validated_scores()
        values = self.score_features.values
        self.score_model = ScoreModel(values[calibration.fitting], self.drawn["scores"])
        assert self._target_inputs.of_scores is not None
        self.debiasing = Debiasing(
            source=self.score_model.at(values[calibration.scored]),
            target=self.score_model.at(self._target_inputs.of_scores),
        )

    def _cross_validated_scores(self) -> Floats:
        fitting = self.fitted.fitting
        if len(fitting.y) < 2 * FOLDS:
            raise ConformalError(f"`debias` needs {2 * FOLDS} fitting rows or more. Add rows.")
        learner = self.fitted.learner.afresh()
        folds = self._draw_folds(len(fitting.y))
        return FoldCalibration(learner, self.fitted.score, fitting.rows, fitting.y, folds).scores

    def _known_ratios(self, frame: pd.DataFrame) -> Floats:
        """The user's ratios of a table's rows, or 1 if the predictors are taken not to shift."""
        if not self.is_known:
            return np.ones(len(frame))
        ratios = self.fitted.scope.evaluate(self.shift.ratio, frame, "ratio")
        wrong = (ratios < 0) | np.isinf(ratios)
        if wrong.any():
            raise ConformalError(
                f"`ratio` is negative or infinite in {name_rows(frame.index, wrong)}. "
                "Return density ratios, not their logs."
            )
        return ratios

    def _source_ratios(self) -> Floats:
        """The known ratios of the calibration rows."""
        if not self.is_known:
            return np.ones(self.calibration_rows)
        if "source" in self.drawn:
            return self.drawn["source"]
        frame = self.fitted.frame.take(self.fitted.scored_positions)
        ratios = self._known_ratios(frame)
        if np.isnan(ratios).any():
            raise ConformalError(
                f"`ratio` is missing for the calibration {name_rows(frame.index, np.isnan(ratios))}"
                ". Give each a ratio, or fit without those rows."
            )
        if not ratios.any():
            raise ConformalError("`ratio` is 0 for every calibration row: nothing overlaps.")
        self.drawn["source"] = ratios
        return ratios

    @cached_property
    def target_cases(self) -> Cases | None:
        return None if self.shift.target is None else self._with_ratios(self._target_inputs)

    @property
    def complete_target(self) -> Cases | None:
        """The target's cases, unless none of them is complete."""
        cases = self.target_cases
        return None if cases is None or len(cases.rows) == 0 else cases

    @property
    def calibration_rows(self) -> int:
        return len(self.fitted.calibration.scored)

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        if frame is self.shift.target and self.target_cases is not None:
            return self.target_cases
        return self._with_ratios(self._read_inputs(frame, unseen))

    def _with_ratios(self, inputs: _Inputs) -> Cases:
        weighing = Weighing(ratio=inputs.of_odds, score_x=inputs.of_scores)
        if self.is_estimated or self.shift.debias:
            own_codes = self.own_rows.find(inputs.cases.labels, inputs.cases.rows.predictors)
        if self.is_estimated:
            # The last entry serves the code −1, of a row that is not the target's own.
            folds = np.append(self.target_folds, MAIN)[own_codes]
            weighing = replace(weighing, ratio=self.odds.by_key(folds, inputs.of_odds))
            if len(self.weights) > 1:
                weighing = replace(weighing, fold=folds)
        if self.shift.debias:
            weighing = replace(weighing, in_target=own_codes >= 0)
        return replace(inputs.cases, weighing=weighing)

    def distribution(self, cases: Cases) -> Distribution:
        rows = cases.rows
        weighing = cases.weighing
        assert weighing is not None

        def atoms_of(calibration: Calibration) -> Atoms:
            def in_fold(key: int, picks: Ints) -> Atoms:
                weights = self.weights[key]
                return calibration.weighted_atoms(rows.take(picks), weights, weighing.ratio[picks])

            if weighing.fold is not None:
                return GroupedAtoms(weighing.fold, in_fold)
            return calibration.weighted_atoms(rows, self.weights[MAIN], weighing.ratio)

        return self.fitted.calibration.distribution(rows, self._rule(weighing), atoms_of)

    def answers(self) -> Answers:
        ratios = self.relative_ratios()
        return super().answers() | {"density ratios": np.quantile(ratios, [0, 0.25, 0.75, 1])}

    def require_distribution(self, asked: str) -> None:
        if self.shift.debias:
            raise ConformalError(DebiasedRule.intervals_only.format(asked=asked))

    def _rule(self, weighing: Weighing) -> Rule:
        if weighing.score_x is None or weighing.in_target is None:
            return RobustRule(self.ball)
        laws = self.score_model.at(weighing.score_x)
        return DebiasedRule(self.ball, self.debiasing, laws, weighing.in_target)

    @property
    def name(self) -> str:
        """The method's name in Ai and Ren (2024)."""
        name = "CP"
        if self.ball.rho > 0:
            name = "R" + name
        if self.is_known or self.is_estimated:
            name = "W" + name
        return "D-" + name if self.shift.debias else name

    @property
    def effective_size(self) -> float:
        return self.weights[MAIN].effective_size

    def relative_ratios(self, cases: Cases | None = None) -> Floats:
        """The ratios of some cases, or of the calibration rows, with mean 1 in the source."""
        if cases is None:
            values = self.weights[MAIN].values
            return values / (values.mean() or 1.0)
        # One for each fold, and last that of the key MAIN, which is −1.
        means = np.ones(FOLDS + 1)
        for key, weights in self.weights.items():
            means[key] = weights.scale * weights.values.mean() or 1.0
        weighing = cases.weighing
        assert weighing is not None
        return weighing.ratio / means[MAIN if weighing.fold is None else weighing.fold]

    @property
    def covariate_divergence(self) -> float:
        target = self.complete_target
        ratios = self.relative_ratios(target)
        logs = np.log(np.maximum(ratios, 1e-300))
        terms = logs * ratios if target is None else logs
        return max(float(terms.mean()), 0.0)
