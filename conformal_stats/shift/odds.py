"""The odds of one kind of row against another: known, or learned by a classifier."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.blocks import blocks, members, progress
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.estimators import own_estimator, predict_mean, train
from conformal_stats.core.learners.likelihood import Likelihood, best_coordinates
from conformal_stats.core.request import Grouping, with_dummies
from conformal_stats.core.rows import Rows, take
from conformal_stats.data.columns import read_labels
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.formula import FormulaDesign
from conformal_stats.reading.reader import Cases, groupings_of, hash_rows, learn_side, within

# --------------------------------------------------------------------------------------------------
# What `ratio`, `propensity` and `debias` learn from: a formula's design, or the fit's own.


class Features:
    """The design of a one-sided formula, or else the fit's own terms.

    `values` are those of the fitted `cases`, which were read from `frame` by the `main` design.
    """

    design: FormulaDesign | None = None

    def __init__(
        self,
        formula: str | None,
        argument: str,
        *,
        main: FormulaDesign,
        frame: pd.DataFrame,
        cases: Cases,
        scope: Mapping[str, Any],
        reserved: tuple[Hashable, ...] = (),
    ) -> None:
        self.main = main
        self.groupings = groupings_of(main)
        if formula is None:
            self._cases = cases
            return
        design, coded = learn_side(formula, frame, scope, main, reserved, cases.complete, argument)
        missing = cases.complete & ~coded.complete
        if missing.any():
            raise ConformalError(
                f"`{argument}` lacks a value in {name_rows(frame.index, missing)} of the "
                "fitted data. Fill them in, or fit without those rows."
            )
        self.design = design
        self.values = coded.x

    @cached_property
    def values(self) -> Floats:
        """The fit's own terms wait until they are needed, since its levels may be many."""
        return _own_terms(self._cases, self.groupings)

    @property
    def columns(self) -> tuple[Any, ...]:
        return () if self.design is None else self.design.predictors

    @property
    def labels(self) -> set[Any]:
        """The columns that its own formula reads as labels."""
        return set() if self.design is None else {*self.columns} - {*self.design.numeric_predictors}

    def made_from(self, name: Hashable) -> Mask:
        """Mark the columns of `values` whose terms read a variable."""
        design = self.design or self.main
        terms = {term.name: term for term in design.terms}
        marks = np.zeros(self.values.shape[1], dtype=bool)
        for term in terms.values():
            marks[term.columns] = name in term.predictors
        start = len(design.names)
        for grouping in groupings_of(design):
            for term_name, width in grouping.widths.items():
                marks[start : start + width] = name in terms[term_name].predictors
                start += width
        return marks

    @property
    def constants(self) -> dict[str, Any]:
        return {} if self.design is None else self.design.constants

    def stored(self, choice: Any) -> Any:
        """The user's choice, as it must be given again to data with fewer columns."""
        return choice if self.design is None else self.design.expanded

    def read(
        self, frame: pd.DataFrame, cases: Cases, unseen: str = "error"
    ) -> tuple[Cases, Floats]:
        """The new cases that have these features, and their values."""
        if self.design is None:
            return cases, _own_terms(cases, self.groupings)
        coded = self.design.code(frame, unseen)
        cases = cases.narrowed(coded.complete)
        return cases, within(coded, cases.complete).x


def _own_terms(cases: Cases, groupings: list[Grouping]) -> Floats:
    rows = with_dummies(cases.rows, groupings)
    return rows.x if rows.offset is None else np.column_stack([rows.x, rows.offset])


def unfitted_levels(
    frame: pd.DataFrame, complete: Mask, new: pd.DataFrame, name: Hashable
) -> list[Any]:
    """The labels that a column has in new rows, and in none of the `complete` fitted ones."""
    fitted = read_labels(frame, name)[complete].remove_unused_categories().categories
    levels = read_labels(new, name).categories
    return levels[~levels.isin(fitted)].tolist()


class KnownRows:
    """Recognises rows by index label and values, so that a slice agrees with the whole."""

    def __init__(self, labels: pd.Index, x: Floats) -> None:
        self.codes, keys = pd.factorize(_keys(labels, x))
        self._keys = pd.Index(keys)

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, labels: pd.Index, x: Floats) -> Ints:
        """Each row's code among the known rows, or −1."""
        return self._keys.get_indexer(_keys(labels, x))


def _keys(labels: pd.Index, x: Floats) -> Ints:
    return hash_rows(x, pd.util.hash_pandas_object(labels).to_numpy(copy=True))


# --------------------------------------------------------------------------------------------------
# The odds of one set of rows against another, by logistic regression on bounded features.

# A standard normal prior on each standardised slope. It keeps a small sample from separating.
_PENALTY = 1.0
_LARGEST_LOG_ODDS = 300.0
_CUT = 0.02
_KNOTS = 100
# More rows than these add nothing to the ranks, or of one kind to the regression.
_ROWS_RANKED = 20_000
_ROWS_FITTED = 50_000


def _logistic_odds(
    features: "BoundedFeatures", x: Floats, labels: Mask, picks: Ints
) -> Callable[[Floats], Floats]:
    """Learn from some rows of `x`, and return the odds as a function of a design."""
    share = labels[picks].mean()
    # Each kind of row is thinned alone, so that a rare kind keeps all of its rows.
    kinds = [picks[labels[picks]], picks[~labels[picks]]]
    kept = [kind[thinned(len(kind), _ROWS_FITTED)] for kind in kinds]
    z = features.at(take(x, np.concatenate(kept)))
    y = np.repeat([1.0, 0.0], [len(each) for each in kept])
    slopes = _logistic_slopes(Rows(z), y)
    slopes[0] += np.log(share / (1 - share)) - np.log(y.mean() / (1 - y.mean()))

    def odds(new: Floats) -> Floats:
        log_odds = np.empty(len(new))
        for block in blocks(len(new), len(slopes)):
            log_odds[block] = features.at(new[block]) @ slopes
        return odds_from(log_odds)

    return odds


def _classifier_odds(classifier: Any, new: Floats) -> Floats:
    if len(new) == 0:
        return np.empty(0)
    chance = predict_mean(classifier, new, binary=True)
    return chance / np.maximum(1 - chance, 1e-100)


def odds_from(log_odds: Floats) -> Floats:
    return np.exp(np.clip(log_odds, -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS))


def _logistic_slopes(rows: Rows, y: Floats) -> Floats:
    """With a free intercept, and a ridge penalty on the rest."""
    share = np.average(y, weights=rows.weights)
    ridge = np.append(0.0, np.full(rows.width - 1, _PENALTY))
    start = np.append(np.log(share / (1 - share)), np.zeros(rows.width - 1))
    problem = Likelihood(rows, y, FAMILIES["binomial"], ridge)
    return best_coordinates(problem, start, tolerance=1e-5)[0]


def known_ratios_from(x: Floats, columns: Mask, ratios: Floats) -> Floats:
    """Known ratios, less what only the other columns of x explain of them."""
    return ratios * _explained(x[:, columns], ratios) / _explained(x, ratios)


def _explained(x: Floats, ratios: Floats) -> Floats:
    """The ratios that would be learned from x alone, for a target of these rows, reweighted."""
    sample = thinned(len(x), _ROWS_FITTED)
    z = BoundedFeatures.of(x).at(x)
    # Each row stands once for the source, and `copies` times for the target.
    copies = ratios[sample] / ratios.mean()
    slopes = _logistic_slopes(Rows(z[sample], weights=1 + copies), copies / (1 + copies))
    return odds_from(z @ slopes)


@dataclass(frozen=True, eq=False)
class BoundedFeatures:
    """Standardised functions of each column, none of which a far row can make large.

    A column with over two values gives its rank share u, (u − ½)², and its normal score and its own
    value, both cut where u reaches `_CUT` or 1 − `_CUT`. Any other column stays as it is.
    """

    # By column, some of its values and their rank shares.
    knots: list[tuple[Floats, Floats]]
    centre: Floats | float = 0.0
    spread: Floats | float = 1.0

    @classmethod
    def of(cls, x: Floats) -> "BoundedFeatures":
        sample = x[thinned(len(x), _ROWS_RANKED)]
        knots = []
        for column in sample.T:
            values, counts = np.unique(column, return_counts=True)
            shares = (counts.cumsum() - counts / 2) / len(column)
            kept = np.unique(np.linspace(0, len(values) - 1, _KNOTS).round().astype(int))
            knots.append((values[kept], shares[kept]))
        raw = cls(knots).at(sample)
        spread = raw.std(axis=0)
        spread[spread <= 1e-12 * np.abs(raw).max(axis=0)] = np.inf
        centre = raw.mean(axis=0)
        # The first column is the intercept.
        centre[0] = 0.0
        spread[0] = 1.0
        return cls(knots, centre, spread)

    def at(self, x: Floats) -> Floats:
        from scipy.special import ndtri

        features = [np.ones(len(x))]
        for column, (values, shares) in zip(x.T, self.knots, strict=True):
            if len(values) <= 2:
                features.append(column.clip(values[0], values[-1]))
                continue
            u = np.interp(column, values, shares)
            cut = column.clip(*np.interp([_CUT, 1 - _CUT], shares, values))
            features += [u, (u - 0.5) ** 2, ndtri(u.clip(_CUT, 1 - _CUT)), cut]
        return (np.array(features).T - self.centre) / self.spread


# --------------------------------------------------------------------------------------------------
# The odds of a target against its source, known or learned: their density ratio.


def own_choice(choice: Any, argument: str) -> Any:
    """Check what odds come from: None, text, a function, or a classifier, which is cloned."""
    if choice is None or isinstance(choice, str) or is_function(choice):
        return choice
    if not hasattr(choice, "fit"):
        raise ConformalError(
            f"`{argument}` cannot be of type {type(choice).__name__}, since new rows need values "
            'too. If they are known, give a function of the rows, such as lambda rows: rows["w"]. '
            "To estimate them, give a one-sided formula or a classifier."
        )
    if not hasattr(choice, "predict_proba"):
        raise ConformalError(f"A classifier given as `{argument}` needs a predict_proba method.")
    return own_estimator(choice, argument)


def is_function(choice: Any) -> bool:
    return callable(choice) and not hasattr(choice, "fit")


class Odds(ABC):
    """Odds at any rows, in two steps: `read` their inputs, and turn those into odds with `at`.

    Learned odds come in several versions, each known by a key, so that they can be cross-fitted.
    """

    @abstractmethod
    def read(
        self, frame: pd.DataFrame, cases: Cases, unseen: str = "error"
    ) -> tuple[Cases, Floats]:
        """The cases that have odds, and the inputs from which those follow."""

    @abstractmethod
    def at(self, key: int, inputs: Floats) -> Floats:
        """The odds in one version."""

    def by_key(self, keys: Ints, inputs: Floats) -> Floats:
        """The odds of each row in the version of its own key."""
        odds = np.empty(len(keys))
        for key, rows in members(keys):
            odds[rows] = self.at(key, inputs[rows])
        return odds


class KnownOdds(Odds):
    """Odds that a function gives for each row of a table, with NaN where they are missing."""

    def __init__(self, of_frame: Callable[[pd.DataFrame], Floats]) -> None:
        self.of_frame = of_frame

    def read(
        self, frame: pd.DataFrame, cases: Cases, unseen: str = "error"
    ) -> tuple[Cases, Floats]:
        odds = self.of_frame(frame)
        cases = cases.narrowed(~np.isnan(odds))
        return cases, odds[cases.complete]

    def at(self, key: int, inputs: Floats) -> Floats:
        return inputs

    def by_key(self, keys: Ints, inputs: Floats) -> Floats:
        return inputs


class LearnedOdds(Odds):
    """The odds of a classifier on some features. `choice` is the classifier, if it is one."""

    def __init__(self, features: Features, choice: Any) -> None:
        self.features = features
        self.classifier = choice if hasattr(choice, "fit") else None
        self._versions: dict[int, Callable[[Floats], Floats]] = {}

    def learn(
        self, x: Floats, labels: Mask, subsets: Mapping[int, Mask], seed: int, trained: dict
    ) -> None:
        """Learn a version from each subset of the rows.

        `trained` keeps the classifiers by key, and any that it starts with are not trained again.
        """
        bounded = BoundedFeatures.of(x) if self.classifier is None else None
        for key in progress(subsets, len(subsets), "Learning odds"):
            picks = np.flatnonzero(subsets[key])
            if bounded is not None:
                self._versions[key] = _logistic_odds(bounded, x, labels, picks)
                continue
            if key not in trained:
                y = labels[picks].astype(int)
                trained[key] = train(self.classifier, take(x, picks), y, None, seed)
            self._versions[key] = partial(_classifier_odds, trained[key])

    def read(
        self, frame: pd.DataFrame, cases: Cases, unseen: str = "error"
    ) -> tuple[Cases, Floats]:
        return self.features.read(frame, cases, unseen)

    def at(self, key: int, inputs: Floats) -> Floats:
        return self._versions[key](inputs)


def truncated(ratios: Floats) -> Floats:
    """Estimated ratios of calibration rows, cut so that none holds over 1/√n of their mass.

    A new row's own ratio is never cut, so one that the source does not overlap stays unbounded.

    References
    ----------
    Ionides (2008), "Truncated importance sampling", Journal of Computational and Graphical
    Statistics 17.
    """
    share = 1 / np.sqrt(max(len(ratios), 1))
    if ratios.max(initial=0) <= share * ratios.sum():
        return ratios
    # With the k largest cut, the ceiling is that share of them and of the sum of the others.
    ordered = np.sort(ratios)[::-1]
    cut = np.arange(int(np.ceil(1 / share)))
    ceilings = share * ordered[::-1].cumsum()[::-1][cut] / (1 - share * cut)
    return np.minimum(ratios, ceilings[np.argmax(ordered[cut] <= ceilings * (1 + 1e-9))])
