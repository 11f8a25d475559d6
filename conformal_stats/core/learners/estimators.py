"""Estimators in scikit-learn's style, as learners of the mean."""

import inspect
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.blocks import members
from conformal_stats.choices import Choice
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.likelihood import DispersionScore
from conformal_stats.core.request import Grouping, with_dummies
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, held_warnings, warn

# --------------------------------------------------------------------------------------------------
# Estimators inside estimators: pipelines, searches and ensembles, as scikit-learn nests them.

WEIGHTS = "sample_weight"


class Inner(NamedTuple):
    """An estimator within another. The outer one's `set_params` reaches it by `prefix`."""

    prefix: str
    estimator: Any


def parameters_of(estimator: Any) -> dict[str, Any]:
    """An estimator's own parameters. Anything else has none."""
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        return {}
    return estimator.get_params(deep=False)


def parts_of(value: Any) -> Iterator[Any]:
    """Yield a value and all that is nested in its parameters, but nothing inside a frozen part."""
    yield value
    if isinstance(value, dict):
        children = list(value.values())
    elif isinstance(value, list | tuple):
        children = list(value)
    elif is_frozen(value):
        children = []
    else:
        children = list(parameters_of(value).values())
    for child in children:
        yield from parts_of(child)


def is_frozen(value: Any) -> bool:
    """Whether it is an estimator that is its own clone, and so keeps what it has learned."""
    if isinstance(value, type) or not hasattr(value, "__sklearn_clone__"):
        return False
    from sklearn.base import BaseEstimator

    if type(value).__sklearn_clone__ is BaseEstimator.__sklearn_clone__:
        return False
    return value.__sklearn_clone__() is value


def inner_predictor(estimator: Any) -> Inner | None:
    """The one estimator to which a pipeline, a search or another wrapper leaves the predicting."""
    parameters = parameters_of(estimator)
    if "steps" in parameters:
        name, last = parameters["steps"][-1]
        return Inner(f"{name}__", last)
    for name in ("estimator", "regressor"):
        if parameters.get(name) is not None:
            return Inner(f"{name}__", parameters[name])
    return None


def final_predictor(estimator: Any) -> Inner:
    """The innermost of the predictors, which may be the estimator itself."""
    prefix = ""
    while (inner := inner_predictor(estimator)) is not None:
        prefix += inner.prefix
        estimator = inner.estimator
    return Inner(prefix, estimator)


def weight_keyword(estimator: Any) -> str | None:
    """The keyword of `fit` by which weights reach the predictor without routing, if any does."""
    parameters = parameters_of(estimator)
    inner = inner_predictor(estimator)
    if "steps" in parameters and inner is not None:
        keyword = weight_keyword(inner.estimator)
        return keyword and inner.prefix + keyword
    if "estimators" in parameters:
        # An ensemble hands the one keyword to all its members.
        members = [member for _, member in parameters["estimators"]]
        members.append(parameters.get("final_estimator"))
        keywords = {weight_keyword(member) for member in members if hasattr(member, "fit")}
        return WEIGHTS if keywords == {WEIGHTS} else None
    arguments = inspect.signature(estimator.fit).parameters
    if WEIGHTS in arguments:
        return WEIGHTS
    if not any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        return None
    if inner is not None:
        return weight_keyword(inner.estimator)
    # Without a regressor, TransformedTargetRegressor uses least squares.
    return WEIGHTS if "regressor" in parameters else None


def requests_weights(estimator: Any) -> bool:
    """Whether some part has asked for weights by metadata routing, with `set_fit_request`."""
    from sklearn.utils.metadata_routing import get_routing_for_object

    # Only a part on which a request was set holds one, and reading the others is slow.
    asking = (part for part in parts_of(estimator) if hasattr(part, "_metadata_request"))
    return any(get_routing_for_object(part).consumes("fit", [WEIGHTS]) for part in asking)


def seed_parts(estimator: Any, seed: int) -> None:
    """Seed, in place, each nested estimator and splitter whose `random_state` is None."""
    for part in parts_of(estimator):
        unseeded = {
            name: seed
            for name, value in parameters_of(part).items()
            if name.endswith("random_state") and value is None
        }
        if unseeded:
            part.set_params(**unseeded)
        elif hasattr(part, "get_n_splits") and getattr(part, "random_state", seed) is None:
            part.random_state = seed


def has_seen_responses(frozen: Any) -> bool:
    """Whether a frozen part was trained on responses, as a predictor or a selector is."""
    if hasattr(frozen, "predict") and not hasattr(frozen, "transform"):
        return True
    return hasattr(frozen, "__sklearn_tags__") and frozen.__sklearn_tags__().target_tags.required


def validates_itself(estimator: Any) -> bool:
    """Whether some part holds out rows of its own: a search, a calibrator, or an early stop."""
    settings = map(parameters_of, parts_of(estimator))
    return any("cv" in each or each.get("early_stopping") is True for each in settings)


def complete_stacks(estimator: Any) -> None:
    """Give each stack its default final estimator, in place. Without one it shows no `predict`."""
    for part in parts_of(estimator):
        settings = parameters_of(part)
        if "final_estimator" in settings and settings["final_estimator"] is None:
            from sklearn.base import is_classifier
            from sklearn.linear_model import LogisticRegression, RidgeCV

            part.final_estimator = LogisticRegression() if is_classifier(part) else RidgeCV()


# --------------------------------------------------------------------------------------------------
# Any scikit-learn style estimator, as a learner of the mean.

# An estimator may predict a mean of 0, at which a Pearson score is undefined.
_LEAST_SHARE_OF_MEAN = 1e-3
_MOST_SINGLE_TRIALS = 10**6


@dataclass(frozen=True, eq=False)
class EstimatorFit(Fit):
    """A fitted estimator. It learned the response with any offset taken out.

    Its predictions are raised to `floor`, and kept as far below the top of the support.
    """

    estimator: Any
    family: Family
    floor: float
    # It was given a dummy for each of their levels.
    groupings: Sequence[Grouping]

    def mean(self, rows: Rows) -> Floats:
        if len(rows) == 0:
            return np.empty(0)
        family = self.family
        features = _features(with_dummies(rows, self.groupings), family)
        mean = predict_mean(self.estimator, features, binary=_is_binary(family))
        if rows.offset is not None and family.link == "Identity":
            mean = mean + rows.offset
        mean = np.clip(mean, self.floor, family.highest - max(self.floor, 0))
        if rows.offset is not None and family.link == "Log":
            mean = np.minimum(mean * family.mean(rows.offset), family.highest)
        return mean


class _Examples(NamedTuple):
    """What an estimator is trained on."""

    x: Floats
    y: Floats
    weights: Floats | None


def own_estimator(estimator: Any, argument: str) -> Any:
    """Check an estimator, and return a clone that the caller cannot change."""
    if not isinstance(estimator, type) and hasattr(estimator, "fit"):
        try:
            from sklearn.base import clone
        except ImportError as error:
            raise ConformalError(
                f"An estimator as `{argument}` needs scikit-learn. Run: pip install scikit-learn"
            ) from error
        copy = clone(estimator, safe=False)
        complete_stacks(copy)
        if hasattr(copy, "predict") or hasattr(copy, "predict_proba"):
            return copy
    raise ConformalError(
        f"`{argument}` must be a scikit-learn style estimator, such as "
        f"RandomForestRegressor(), not {reprlib.repr(estimator)}."
    )


def check_not_frozen(estimator: Any) -> None:
    """Refuse a predictor that cannot be refitted: the rows that score it may have trained it."""
    for part in parts_of(estimator):
        if is_frozen(part) and has_seen_responses(part):
            raise ConformalError(
                f"`learner` holds a {type(part).__name__}, which cannot be fitted again without "
                "the rows that score it, so the intervals could be far too narrow. For a model "
                "that is already trained, take other rows than it saw, put its predictions in a "
                'column, and use the formula "y ~ 0 + offset(predicted)".'
            )


def is_classifier(estimator: Any) -> bool:
    """Ask scikit-learn. It knows nothing of an object that merely has `fit` and `predict`."""
    from sklearn import base

    try:
        return bool(base.is_classifier(estimator))
    except AttributeError:
        return False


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
    from sklearn import clone, config_context

    copy = clone(estimator, safe=False)
    seed_parts(copy, seed % 2**32)
    options = {}
    # None leaves the user's setting as it is.
    routing = None
    if weights is not None:
        routing = requests_weights(copy)
        keyword = WEIGHTS if routing else weight_keyword(copy)
        if keyword is not None:
            options[keyword] = np.array(weights)
        elif np.ptp(weights) > 0:
            warn(
                f"{type(copy).__name__} takes no sample_weight, or cannot pass it on, so it is "
                "fitted as if all rows had the same weight and exposure. The intervals hold, "
                "but an estimator that takes weights may give narrower ones."
            )
    with _explained(copy, "be fitted"), config_context(enable_metadata_routing=routing):
        # Some estimators work in place, so each gets arrays of its own.
        copy.fit(np.array(x), np.array(y), **options)
    return copy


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


def fit_estimator(
    estimator: Any,
    rows: Rows,
    y: Floats,
    family: Family,
    seed: int,
    trained: Any = None,
    groupings: Sequence[Grouping] = (),
) -> EstimatorFit:
    """Fit an estimator on the design, unless it is given already `trained` on these rows."""
    examples = _without_offset(with_dummies(rows, groupings), y, family)
    floor = -np.inf
    if family.power:
        floor = _LEAST_SHARE_OF_MEAN * max(examples.y.mean(), 1e-8)
    if trained is None:
        check_not_frozen(estimator)
        _check_gives_means(estimator, family)
        if _is_binary(family) and hasattr(estimator, "predict_proba"):
            examples = _as_labels(estimator, examples, seed)
        trained = train(estimator, examples.x, examples.y, examples.weights, seed)
    if family.power and not family.discrete:
        predicted = predict_mean(trained, examples.x, binary=False)
        # Under the identity link, the floor applies after the offset is put back.
        shift = y - examples.y if family.link == "Identity" else 0.0
        floor = max(floor, _least_mean(predicted + shift, examples.y + shift))
    fit = EstimatorFit(trained, family, floor, groupings)
    if not family.learns_dispersion:
        return fit
    dispersion = DispersionScore(y, rows.weights).maximise(fit.mean(rows))
    return replace(fit, family=family.held_at(dispersion))


def _is_binary(family: Family) -> bool:
    """Whether the mean is the probability of a 1, which a classifier can give."""
    return family.discrete and family.highest == 1


def _least_mean(predicted: Floats, y: Floats) -> float:
    """The least mean that a positive response may be given: at least its least value.

    A linear estimator may predict less than that, even less than 0. The lowest predictions are
    then pooled until the mean of their responses is no higher than the next prediction.
    """
    if predicted.min() >= y.min():
        return float(y.min())
    order = np.argsort(predicted)
    pooled = np.cumsum(y[order]) / np.arange(1, len(y) + 1)
    following = np.append(predicted[order[1:]], np.inf)
    ends_a_tie = following > predicted[order]
    return float(pooled[np.argmax(ends_a_tie & (pooled <= following))])


def _features(rows: Rows, family: Family) -> Floats:
    """The design. An offset that cannot be taken out of the response is one more column."""
    if rows.offset is None or family.link in ("Identity", "Log"):
        return rows.x
    return np.column_stack([rows.x, rows.offset])


def _without_offset(rows: Rows, y: Floats, family: Family) -> _Examples:
    if rows.offset is not None and family.link == "Identity":
        return _Examples(rows.x, y - rows.offset, rows.weights)
    if rows.offset is not None and family.link == "Log":
        exposure = family.mean(rows.offset)
        # A rate is as precise as its variance function says.
        return _Examples(rows.x, y / exposure, rows.weighted(exposure ** (2 - family.power)))
    return _Examples(_features(rows, family), y, rows.weights)


def _check_gives_means(estimator: Any, family: Family) -> None:
    name = type(estimator).__name__
    has_probabilities = hasattr(estimator, "predict_proba")
    if not (has_probabilities or is_classifier(estimator)):
        return
    if not _is_binary(family):
        raise ConformalError(
            f"{name} is a classifier, and the {family.name} family needs a mean. "
            'Use a regressor, or family="binomial".'
        )
    if not has_probabilities:
        raise ConformalError(
            f"{name} gives labels but no probabilities. Wrap it in CalibratedClassifierCV."
        )


def _as_labels(classifier: Any, examples: _Examples, seed: int) -> _Examples:
    """Turn proportions into the labels that a classifier takes: both, weighted, or else a draw."""
    x, chances, weights = examples
    if np.isin(chances, (0, 1)).all():
        return _Examples(x, chances.astype(int), weights)
    if weights is not None and validates_itself(classifier):
        return _as_single_trials(classifier, examples)
    if weight_keyword(classifier) is None or validates_itself(classifier):
        return _Examples(x, np.random.default_rng(seed).binomial(1, chances), weights)
    shares = np.append(chances, 1 - chances)
    if weights is not None:
        shares *= np.tile(weights, 2)
    return _Examples(np.vstack([x, x]), np.repeat([1, 0], len(x)), shares)


def _as_single_trials(classifier: Any, examples: _Examples) -> _Examples:
    """A row for each trial. Weights would not reach all of a classifier's own validation."""
    x, chances, trials = examples
    assert trials is not None
    if trials.sum() > _MOST_SINGLE_TRIALS:
        raise ConformalError(
            f"{type(classifier).__name__} validates itself, so it needs a row for each trial, and "
            f"the limit is {_MOST_SINGLE_TRIALS:,}. Tune the classifier first, and give it alone."
        )
    successes = np.rint(chances * trials)
    counts = np.column_stack([successes, np.rint(trials) - successes]).astype(np.intp).ravel()
    labels = np.tile([1, 0], len(x)).repeat(counts)
    return _Examples(x.repeat(2, axis=0).repeat(counts, axis=0), labels, None)


# --------------------------------------------------------------------------------------------------
# The learner behind `learner=`: a scikit-learn style estimator in place of the GLM.


@LEARNERS.register
class EstimatorLearner(Learner):
    name = "estimator"
    arguments = ("learner",)
    chosen_by: ClassVar[tuple[Choice, ...]] = (Choice.LEARNER,)
    is_random = True
    # It gets their columns, and its own regularisation takes the place of their penalties.
    takes_penalised_terms = True

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> EstimatorFit:
        return fit_estimator(
            self.request.get("learner"),
            rows,
            y,
            self.family,
            seed=self.request.seed,
            trained=self.trained.get(key),
            groupings=self.request.groupings,
        )

    def saved(self, fit: EstimatorFit) -> Any:
        return fit.estimator

    def describe(self) -> str:
        return " ".join(repr(self.request.get("learner")).split())


# --------------------------------------------------------------------------------------------------
# An estimator that also predicts each of its rows from the others, for `scale="auto"`.
#
# A flexible estimator's errors on its own rows are too small to learn a spread from.

_INNER_FOLDS = 3


@dataclass(frozen=True, eq=False)
class CrossFit(EstimatorFit):
    """A fitted estimator, with each fitting row's mean under a fit that did not see it."""

    held_out_means: Floats


@LEARNERS.register
class CrossFitted(EstimatorLearner):
    name = "cross-fitted estimator"
    chosen_by = (Choice.LEARNER, Choice.AUTO_SCALE)
    precedence = 1

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> CrossFit:
        stored = self.trained.get(key)
        if stored is not None:
            fit = EstimatorLearner(self.request, {key: stored["estimator"]}).fit(rows, y, key)
            return CrossFit(**vars(fit), held_out_means=stored["held_out_means"])
        fit = EstimatorLearner(self.request).fit(rows, y)
        return CrossFit(**vars(fit), held_out_means=self._held_out_means(fit, rows, y))

    def _held_out_means(self, fit: EstimatorFit, rows: Rows, y: Floats) -> Floats:
        labels = np.arange(len(y)) if rows.clusters is None else rows.clusters
        distinct, units = np.unique(labels, return_inverse=True)
        if len(distinct) == 1:
            return fit.mean(rows)
        order = np.random.default_rng(self.request.seed).permutation(len(distinct))
        folds = order[units] % _INNER_FOLDS
        means = np.empty(len(y))
        with held_warnings():
            for fold, inside in members(folds):
                others = np.flatnonzero(folds != fold)
                inner = EstimatorLearner(self.request).fit(rows.take(others), y[others])
                means[inside] = inner.mean(rows.take(inside))
        return means

    def saved(self, fit: Any) -> dict[str, Any]:
        return {"estimator": fit.estimator, "held_out_means": fit.held_out_means}
