"""Any scikit-learn style estimator, as a learner of the mean."""

import inspect
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.dispersion import DispersionScore
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, warn

# An estimator may predict a mean of 0, at which a Pearson score is undefined.
_LEAST_SHARE_OF_MEAN = 1e-3


@dataclass(frozen=True, eq=False)
class EstimatorFit:
    """A fitted estimator. It learned the response with any offset taken out."""

    estimator: Any
    family: Family
    floor: float
    magnitude: float

    def mean(self, rows: Rows) -> Floats:
        if len(rows) == 0:
            return np.empty(0)
        mean = predict_mean(self.estimator, _features(rows, self.family), self.family.is_binomial)
        if rows.offset is not None and self.family.link == "Identity":
            mean = mean + rows.offset
        mean = np.clip(mean, self.floor, self.family.highest - max(self.floor, 0))
        if rows.offset is not None and self.family.link == "Log":
            mean = np.minimum(mean * self.family.mean(rows.offset), self.family.highest)
        return mean


def own_estimator(estimator: Any, argument: str) -> Any:
    """Check an estimator, and return a clone that the caller cannot change."""
    predicts = hasattr(estimator, "predict") or hasattr(estimator, "predict_proba")
    if isinstance(estimator, type) or not (hasattr(estimator, "fit") and predicts):
        raise ConformalError(
            f"`{argument}` must be a scikit-learn style estimator, such as "
            f"RandomForestRegressor(), not {reprlib.repr(estimator)}."
        )
    return _clone(estimator)


def _clone(estimator: Any) -> Any:
    from sklearn.base import clone

    return clone(estimator, safe=False)


@contextmanager
def _explained(estimator: Any, failure: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ConformalError(
            f"{type(estimator).__name__} could not {failure}: {str(error).strip().rstrip('.')}. "
            "It gets the formula's design, intercept included, as an array without column names."
        ) from error


def train(estimator: Any, x: Floats, y: Floats, weights: Floats | None, seed: int) -> Any:
    """Fit a seeded clone, so that neither the original nor global random state changes."""
    copy = _clone(estimator)
    if hasattr(copy, "get_params"):
        unseeded = [
            name
            for name, value in copy.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        copy.set_params(**dict.fromkeys(unseeded, seed % 2**32))
    keyword = _weight_keyword(copy)
    if weights is not None and keyword is None:
        warn(f"{type(copy).__name__} takes no sample_weight, so it is fitted without weights.")
    # Some estimators work in place, so each gets arrays of its own.
    options = {keyword: np.array(weights)} if keyword and weights is not None else {}
    with _explained(copy, "be fitted"):
        copy.fit(np.array(x), np.array(y), **options)
    return copy


def _weight_keyword(estimator: Any) -> str | None:
    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        keyword = _weight_keyword(last)
        return keyword and f"{name}__{keyword}"
    takes = "sample_weight" in inspect.signature(estimator.fit).parameters
    return "sample_weight" if takes else None


def predict_mean(estimator: Any, x: Floats, binary: bool) -> Floats:
    """A regressor's prediction, or a classifier's probability of the label 1."""
    with _explained(estimator, "predict"):
        if binary and hasattr(estimator, "predict_proba"):
            chances = np.asarray(estimator.predict_proba(np.array(x)), dtype=float)
            mean = chances @ np.asarray(getattr(estimator, "classes_", (0, 1)), dtype=float)
        else:
            mean = np.asarray(estimator.predict(np.array(x)), dtype=float).reshape(len(x))
    if not np.isfinite(mean).all():
        raise ConformalError(
            f"{type(estimator).__name__} predicted missing or infinite values. "
            "Use an estimator that gives a number for every row."
        )
    return mean


def _features(rows: Rows, family: Family) -> Floats:
    """Under other links an offset cannot be taken out of the response, so it is a feature."""
    if rows.offset is None or family.link in ("Identity", "Log"):
        return rows.x
    return np.column_stack([rows.x, rows.offset])


def fit_estimator(
    estimator: Any, rows: Rows, y: Floats, family: Family, seed: int, trained: Any = None
) -> EstimatorFit:
    """Fit an estimator on the design, unless it is given already `trained` on these rows."""
    x, target, weights = _features(rows, family), y, rows.weights
    if rows.offset is not None and family.link == "Identity":
        target = y - rows.offset
    elif rows.offset is not None and family.link == "Log":
        exposure = family.mean(rows.offset)
        target = y / exposure
        if _weight_keyword(estimator):
            # A rate is as precise as its variance function says.
            weights = rows.weighted(exposure ** (2 - family.power))
    floor = _LEAST_SHARE_OF_MEAN * max(target.mean(), 1e-8) if family.power else -np.inf
    if trained is None:
        if family.is_binomial and hasattr(estimator, "predict_proba"):
            x, target, weights = _as_labels(estimator, x, target, seed)
        trained = train(estimator, x, target, weights, seed)
        _check_gives_means(trained, family)
    fit = EstimatorFit(trained, family, floor, float(np.abs(y).mean()))
    if not family.learns_excess:
        return fit
    excess = DispersionScore(y, rows.weights).maximise(fit.mean(rows))
    return EstimatorFit(trained, family.held_at(excess), floor, fit.magnitude)


def _check_gives_means(trained: Any, family: Family) -> None:
    if not hasattr(trained, "classes_"):
        return
    name = type(trained).__name__
    if not family.is_binomial:
        raise ConformalError(
            f"{name} is a classifier, and the {family.name} family needs a mean. "
            'Use a regressor, or family="binomial".'
        )
    if not hasattr(trained, "predict_proba"):
        raise ConformalError(
            f"{name} gives labels but no probabilities. Wrap it in CalibratedClassifierCV."
        )


def _as_labels(
    classifier: Any, x: Floats, chances: Floats, seed: int
) -> tuple[Floats, Floats, Floats | None]:
    """Classifiers take labels, but the homeostasis diagnostic gives them probabilities."""
    if np.isin(chances, (0, 1)).all():
        return x, chances.astype(int), None
    if _weight_keyword(classifier):
        return np.vstack([x, x]), np.repeat([1, 0], len(x)), np.append(chances, 1 - chances)
    return x, np.random.default_rng(seed).binomial(1, chances), None
