"""A split fit's scores, reweighted for a target: known or cross-fitted ratios, and debiasing."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.atoms.weighted import WeightedAtoms, WeightedPool
from conformal_stats.core.learners.odds import OddsLearner
from conformal_stats.core.methods.cv import CrossValidation
from conformal_stats.core.rules.debiased import DebiasedAtoms, Debiasing, ScoreModel
from conformal_stats.core.scores.model import MAIN
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.model.features import Features, KnownRows, classifier_of, is_function
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.reader import Cases

FOLDS, FEWEST_TARGET_ROWS = 5, 10


class Reweighting:
    """`drawn` holds what came of chance, or of the user's function or classifier.

    Entries that it starts with are used as they are, which is how a stored fit is loaded.
    """

    def __init__(
        self,
        fitted: Fitted,
        target: pd.DataFrame | None,
        ratio: Any,
        debias: bool | str,
        seed: int,
        scope: Mapping[str, Any],
        drawn: dict[str, Any],
    ) -> None:
        self.fitted, self.target, self.ratio, self.debias = fitted, target, ratio, debias
        self.seed, self.drawn, method = seed, drawn, fitted.calibration
        self.known = is_function(ratio)
        self.estimated = not self.known and target is not None
        if target is None and (debias or not (self.known or ratio is None)):
            raise ConformalError(
                f"`{'debias' if debias else 'ratio'}` has to be learned from `target`, which is "
                "missing. Give the predictors of some rows from the target population."
            )
        source = fitted.frame, fitted.cases
        self.ratio_features = Features(ratio, "ratio", fitted.reader, source, scope)
        self.score_features = Features(debias, "debias", fitted.reader, source, scope)
        if self.estimated or debias:
            self._know_target()
        if debias:
            self._model_scores()
        if self.estimated:
            ratios = self._estimate(classifier_of(ratio))
        elif self.known:
            if "source" not in drawn:
                drawn["source"] = self._source_ratios()
            ratios = {MAIN: drawn["source"]}
        else:
            ratios = {MAIN: np.ones(len(method.scored))}
        self.pools = {key: WeightedPool(method.pool, values) for key, values in ratios.items()}

    def _featured(self, frame: pd.DataFrame) -> Cases:
        cases = self.fitted.reader.read(frame)
        if self.estimated:
            cases, values = self.ratio_features.read(frame, cases)
            cases = cases.with_extras(ratio_x=values)
        if self.debias:
            cases, values = self.score_features.read(frame, cases)
            cases = cases.with_extras(score_x=values)
        return cases

    def _know_target(self) -> None:
        self._target_cases = self._featured(self.target)
        self.own_rows = KnownRows(self._target_cases)
        if len(self.own_rows) < FEWEST_TARGET_ROWS:
            raise ConformalError(
                f"`target` has {len(self.own_rows)} distinct complete rows, too few to learn from. "
                f"Give at least {FEWEST_TARGET_ROWS}, or a known `ratio` without `debias`."
            )
        shuffled = np.random.default_rng(self.seed).permutation(len(self.own_rows))
        self.folds = self.drawn.setdefault("folds", shuffled % FOLDS)

    def _estimate(self, classifier: Any) -> dict[int, Floats]:
        """Learn the odds from the fitting rows, once without each fold of the target."""
        method, source = self.fitted.calibration, self.ratio_features.values
        x = np.vstack([source[method.fitting], self._target_cases.extras["ratio_x"]])
        folds = np.append(np.full(len(method.fitting), FOLDS), self.folds[self.own_rows.codes])
        trained = self.drawn.setdefault("classifiers", {})
        learner = OddsLearner(x, folds < FOLDS, classifier, self.seed, trained)
        keys = progress(range(MAIN, FOLDS), FOLDS + 1, "Learning ratios")
        self.odds = {key: learner.fit(key, folds != key) for key in keys}
        scored = source[method.scored]
        return {key: odds(scored) for key, odds in self.odds.items()}

    def _model_scores(self) -> None:
        method, values = self.fitted.calibration, self.score_features.values
        if "scores" not in self.drawn:
            folds = np.random.default_rng(self.seed).permutation(len(method.fitting)) % FOLDS
            if len(folds) < 2 * FOLDS:
                raise ConformalError(f"`debias` needs {2 * FOLDS} fitting rows or more. Add rows.")
            plan, y = replace(method.plan, trained={}), method.y[method.fitting]
            self.drawn["scores"] = CrossValidation(plan, self.fitted.fitting_rows, y, folds).scores
        self.score_model = ScoreModel(values[method.fitting], self.drawn["scores"])
        laws = (values[method.scored], self._target_cases.extras["score_x"])
        self.debiasing = Debiasing(*map(self.score_model.at, laws))

    def _known_ratios(self, frame: pd.DataFrame) -> Floats:
        ratios = self.fitted.evaluate(self.ratio, frame, "ratio")
        if (wrong := (ratios < 0) | np.isinf(ratios)).any():
            raise ConformalError(
                f"`ratio` is negative or infinite in {name_rows(frame.index, wrong)}. "
                "Return density ratios, not their logs."
            )
        return ratios

    def _source_ratios(self) -> Floats:
        frame = self.fitted.frame.take(self.fitted.scored_positions)
        ratios = self._known_ratios(frame)
        if np.isnan(ratios).any():
            raise ConformalError(
                f"`ratio` is missing for the calibration {name_rows(frame.index, np.isnan(ratios))}"
                ". Give each a ratio, or fit without those rows."
            )
        if not ratios.any():
            raise ConformalError("`ratio` is 0 for every calibration row: nothing overlaps.")
        return ratios

    @cached_property
    def target_cases(self) -> Cases | None:
        return None if self.target is None else self.read(self.target)

    def read(self, frame: pd.DataFrame) -> Cases:
        """Read new rows, each with its `ratio` and the `fold` whose weights it is ranked by."""
        learned = self.estimated or self.debias
        cases = self._target_cases if learned and frame is self.target else self._featured(frame)
        if self.known:
            ratios = self._known_ratios(frame)
            cases = cases.narrowed(~np.isnan(ratios))
        size = len(cases.rows)
        own = self.own_rows.find(cases) if learned else np.full(size, -1)
        extras = {"ratio": ratios[cases.complete] if self.known else np.ones(size)}
        if self.estimated:
            extras["fold"] = np.append(self.folds, MAIN)[own]
            for key, rows in members(extras["fold"]):
                extras["ratio"][rows] = self.odds[key](cases.extras["ratio_x"][rows])
        if self.debias:
            extras |= {"in_target": own >= 0, "score_x": cases.extras["score_x"]}
        return replace(cases, extras=extras)

    def atoms(self, cases: Cases) -> Atoms:
        centre, unit = self.fitted.calibration.model.locate(cases.rows)
        extras = cases.extras

        def make(key: int, rows: Ints | slice) -> Atoms:
            plain = centre[rows], unit[rows], self.pools[key], extras["ratio"][rows]
            if not self.debias:
                return WeightedAtoms(*plain)
            laws = self.score_model.at(extras["score_x"][rows])
            return DebiasedAtoms(plain, self.debiasing, laws, extras["in_target"][rows])

        return GroupedAtoms(extras["fold"], make) if self.estimated else make(MAIN, slice(None))

    def relative(self, cases: Cases | None = None) -> Floats:
        """The ratios of some cases, or of the calibration rows, with mean 1 in the source."""
        if cases is None:
            masses = self.pools[MAIN].masses
            return masses / (masses.mean() or 1.0)
        means = np.ones(FOLDS + 1)
        for key, pool in self.pools.items():
            means[key] = pool.scale * pool.masses.mean() or 1.0
        return cases.extras["ratio"] / means[cases.extras.get("fold", MAIN)]
