"""Estimators inside estimators: pipelines, searches and ensembles, as scikit-learn nests them."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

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
