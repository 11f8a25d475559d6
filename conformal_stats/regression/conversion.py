"""From a statsmodels result to the call that fits the same model."""

import copy
import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import Family, resolve_family
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.data.frames import as_frame
from conformal_stats.errors import ConformalError, held_warnings, warn
from conformal_stats.fitting.fitted import FittedCall, fit_call
from conformal_stats.fitting.procedure import settle
from conformal_stats.formula import caller_scope, quote
from conformal_stats.reading.call import Call
from conformal_stats.reading.reader import learn_reader

# --------------------------------------------------------------------------------------------------
# The random part of a statsmodels `MixedLM` result, as a term of a formula.

_ADVICE = "Give the formula and the data themselves, as in 'y ~ x + (x | g) + (1 | g:h)'."


def with_groups(model: Any, used: pd.DataFrame) -> tuple[pd.DataFrame, Hashable]:
    """The rows, and their column of groups. Under missing="drop", statsmodels has cut that out."""
    if model.k_vc:
        raise ConformalError(f"The result's `vc_formula` cannot be read back. {_ADVICE}")
    # The intercept's name is that of the column, or "Group" if the groups were given as values.
    intercepts = np.array(model.data.exog_re_names)[(model.exog_re == 1).all(axis=0)]
    name = str(intercepts[0]) if len(intercepts) else "Group"
    formulas = " ".join([model.formula, *model.data.exog_re_names])
    for column in sorted(_dividing_alike(used, model.groups), key=lambda each: each != name):
        is_predictor = re.search(rf"(?<!\w){re.escape(str(column))}(?!\w)", formulas)
        if np.array_equal(used[column], model.groups) or not is_predictor:
            return used, column
    while name in used:
        name += "_"
    return used.assign(**{name: model.groups}), name


def random_term(result: Any, group: Hashable) -> str:
    """statsmodels keeps no `re_formula`, but the names of the columns that it made."""
    model = result.model
    is_intercept = (model.exog_re == 1).all(axis=0)
    names = np.array(model.data.exog_re_names)[~is_intercept]
    # Take away the level or the number that ends each part of a column's name.
    terms = dict.fromkeys(re.sub(r"\[[^\[\]]*\](?=:|$)", "", name) for name in names)
    bar = "|"
    if result.freepat is not None and not result.freepat.cov_re.all():
        bar = "||"
        is_diagonal = np.array_equal(result.freepat.cov_re, np.eye(model.k_re))
        # In lme4's `||`, a factor keeps an effect for each of its levels, and they are correlated.
        if not is_diagonal or list(terms) != names.tolist():
            raise ConformalError(
                "The result's `free` has no counterpart in one term, where only the effects of "
                f"numbers can be independent. Code any factor as columns of 0 and 1. {_ADVICE}"
            )
    return f"({' + '.join([str(int(is_intercept.any())), *terms])} {bar} {quote(group)})"


def check_same_model(result: Any, fitted: FittedCall) -> None:
    """Refuse a formula that has not come out as the result's model."""
    model = result.model
    rows = fitted.cases.rows
    is_same = (
        len(fitted.y) == len(model.endog)
        and np.allclose(fitted.y, model.endog)
        and _span_alike(rows.x, model.exog)
        and _span_alike(rows.roles["slopes"], model.exog_re)
    )
    if not is_same:
        raise ConformalError(
            f"Read as R would, {fitted.formula!r} is not the result's model, as when its data have "
            f"changed since. {_ADVICE}"
        )
    if result.cov_pen is not None or model.fe_pen is not None:
        warn("The result was fitted with a penalty. The new fit has none.")
    if not result.reml:
        warn("The result was fitted by maximum likelihood. The new fit uses REML.")


def _span_alike(ours: Floats, theirs: Floats) -> bool:
    ranks = {find_basis(x).rank for x in (ours, theirs, np.hstack([ours, theirs]))}
    return len(ranks) == 1


# --------------------------------------------------------------------------------------------------
# From a statsmodels result to the call that fits the same model.

# The family of each model that does not carry one.
_FAMILY_OF_MODEL = {
    "OLS": "gaussian",
    "WLS": "gaussian",
    "MixedLM": "gaussian",
    "Logit": "binomial",
    "Poisson": "poisson",
    "NegativeBinomial": "negative_binomial",
    "MNLogit": "multinomial",
}
_MODELS = (*_FAMILY_OF_MODEL, "GLM", "Probit")
# The kinds of covariance that can be kept, and the settings that a result notes for them.
_COVARIANCES = ("HC0", "HC1", "HC2", "HC3", "HAC", "FIXED SCALE", "FIXED_SCALE", "CLUSTER")
_SETTINGS = ("maxlags", "use_correction", "scale", "scaling_factor")


def is_statsmodels(candidate: Any) -> bool:
    """Whether it is a statsmodels result. An unfitted model is an error."""
    if hasattr(candidate, "endog") and hasattr(candidate, "fit"):
        raise ConformalError("This statsmodels model is not fitted yet. Give model.fit().")
    return hasattr(candidate, "model") and hasattr(candidate.model, "endog")


def from_statsmodels(result: Any, call: Call, scope: Mapping[str, Any]) -> FittedCall:
    """Carry out a call whose formula, data, family and standard errors are a result's."""
    model = result.model
    _check(model)
    data = as_frame(model.data.frame).copy()
    dropped = getattr(model.data, "missing_row_idx", [])
    used = data.iloc[np.delete(np.arange(len(data)), dropped)]
    call = _with_weights(replace(call, formula=model.formula, family=_family(model)), model, used)
    if type(model).__name__ == "MixedLM":
        used, group = with_groups(model, used)
        formula = f"{call.formula} + {random_term(result, group)}"
        fitted = fit_call(replace(call, formula=formula), used, scope)
        check_same_model(result, fitted)
        return fitted
    call = _with_offsets(call, model, used)
    call = _with_covariance(call, result, used)
    fitted = fit_call(call, data, scope)

    ours = _plain_means(fitted)
    theirs = np.asarray(result.predict())
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-3, 1e-3 * theirs.std()):
        warn(
            f"Fitted again as R would, {call.formula!r} gives other values than the statsmodels "
            "result has. The cause may be a penalty, data changed since, its event level, a use of "
            "^, or badly scaled columns. The intervals are those of the new fit."
        )
    return fitted


def _check(model: Any) -> None:
    name = type(model).__name__
    if name not in _MODELS or not isinstance(getattr(model, "formula", None), str):
        raise ConformalError(
            f"This statsmodels {name} result cannot be used. Give one from smf.ols, wls, glm, "
            "logit, probit, poisson, negativebinomial, mnlogit or mixedlm, or give the formula "
            "and the data themselves."
        )
    if model.endog is None:
        raise ConformalError(
            "This statsmodels result has lost its data to remove_data(). "
            f"Give the formula and the data themselves: cs.conformal({model.formula!r}, data)."
        )
    if getattr(model, "loglike_method", "nb2") != "nb2":
        raise ConformalError(
            f"loglike_method={model.loglike_method!r} is no GLM. Use the default, or give the "
            'formula and the data with family="quasipoisson".'
        )
    if np.any(getattr(model, "freq_weights", 1) != 1):
        raise ConformalError(
            "The result has freq_weights. Give the formula and the data themselves, with "
            "`frequency` for counts of like rows, or `sampling` for survey weights."
        )


def _family(model: Any) -> Family:
    from statsmodels.genmod import families

    name = type(model).__name__
    if name in _FAMILY_OF_MODEL:
        return resolve_family(_FAMILY_OF_MODEL[name])
    probit = families.Binomial(families.links.Probit())
    return resolve_family(model.family if name == "GLM" else probit)


def _with_weights(call: Call, model: Any, used: pd.DataFrame) -> Call:
    """Add the weights. For the binomial family, they and a response of two columns mean trials."""
    terms = call.formula.partition("~")[2]
    if np.any(getattr(model, "n_trials", 1) != 1):
        successes, failures = (re.sub(r"^I\((.*)\)$", r"\1", name) for name in model.endog_names)
        call = replace(call, formula=f"cbind({successes}, {failures}) ~{terms}")
    weights = np.asarray(getattr(model, "var_weights", getattr(model, "weights", 1)))
    if np.all(weights == 1):
        return call
    column = _need_column(used, weights, "weights")
    if not call.family.has_labels or isinstance(model.endog_names, list):
        return replace(call, weights=column)
    successes = f"round({model.endog_names} * {quote(column)})"
    return replace(call, formula=f"{successes} ~{terms}", trials=column)


def _with_offsets(call: Call, model: Any, used: pd.DataFrame) -> Call:
    offset = getattr(model, "offset", None)
    if offset is not None:
        logged = _find_column(used, np.exp(np.clip(offset, -700, 700)))
        if logged is None:
            term = quote(_need_column(used, offset, "offset"))
        else:
            term = f"log({quote(logged)})"
        call = replace(call, formula=f"{call.formula} + offset({term})")
    log_exposure = getattr(model, "exposure", None)
    if log_exposure is None:
        return call
    column = _need_column(used, np.exp(log_exposure), "exposure")
    if call.family.discrete:
        return replace(call, exposure=column)
    # For an amount, `exposure` may also weigh the rows, which statsmodels' does not.
    return replace(call, formula=f"{call.formula} + offset(log({quote(column)}))")


def _with_covariance(call: Call, result: Any, used: pd.DataFrame) -> Call:
    """Keep the result's scale and its kind of standard errors. Clustered ones become `cluster`."""
    options = _scale_option(result)
    kind = getattr(result, "cov_type", "nonrobust")
    if kind.upper() not in ("NONROBUST", *_COVARIANCES):
        raise ConformalError(
            f"The result's cov_type={kind!r} cannot be kept. Fit it with the default one, with "
            "'HC0' to 'HC3', 'HAC' or 'cluster'."
        )
    if kind.upper() == "CLUSTER":
        kind = "cluster"
        if call.cluster is None:
            call = _with_cluster(call, _cluster_column(used, result.cov_kwds["groups"]), used)
    if kind != "nonrobust" and (kind != "cluster" or call.cluster is not None):
        options |= {"cov_type": kind, "cov_kwds": _covariance_settings(result)}
    if not options:
        return call
    # A Gaussian GLM reads these options otherwise than least squares does.
    is_glm = type(result.model).__name__ == "GLM"
    return replace(call, inference=options | {"use_t": bool(result.use_t), "is_glm": is_glm})


def _covariance_settings(result: Any) -> dict[str, Any]:
    from statsmodels.stats.sandwich_covariance import kernel_dict

    noted = result.cov_kwds
    settings = {name: noted[name] for name in _SETTINGS if noted.get(name) is not None}
    if "groups" in noted:
        settings["df_correction"] = noted["adjust_df"]
    if "weights_func" in noted:
        # By name where it has one, so that no pickle names statsmodels.
        names = {function: name for name, function in kernel_dict.items()}
        settings["kernel"] = names.get(noted["weights_func"], noted["weights_func"])
    return settings


def _scale_option(result: Any) -> dict[str, Any]:
    """How a GLM's scale was chosen. Its model remembers only the last fit, so try each way."""
    if type(result.model).__name__ != "GLM":
        return {}
    model = copy.copy(result.model)
    for way in (None, "X2", "dev"):
        model.scaletype = way
        if np.isclose(result.scale, model.estimate_scale(result.mu), rtol=1e-9, atol=0):
            return {} if way is None else {"scale": way}
    return {"scale": float(result.scale)}


def _with_cluster(call: Call, column: Hashable, used: pd.DataFrame) -> Call:
    """Take a column as `cluster`, unless each cluster has a coefficient of its own."""
    with held_warnings():
        reader = learn_reader(call, used, caller_scope()).reader
    if column not in reader.fixed_labels:
        return replace(call, cluster=column)
    warn(
        f"The result's errors are clustered by {column!r}, which is also a factor of its formula. "
        "So the intervals are for more rows of the fitted clusters, and the standard errors here "
        "are the plain ones."
    )
    return call


def _cluster_column(used: pd.DataFrame, groups: Any) -> Hashable:
    """The column that divides the rows as `groups` does."""
    groups = np.squeeze(np.asarray(groups))
    if groups.ndim > 1:
        raise ConformalError("The result has two-way clusters, and `cluster` takes one column.")
    alike = _dividing_alike(used, groups)
    if not alike:
        raise _not_a_column("groups")
    return alike[0]


def _dividing_alike(used: pd.DataFrame, groups: Any) -> list[Hashable]:
    """The columns that divide the rows as `groups` does. Those that equal it come first."""
    codes = pd.factorize(groups)[0]
    alike = [name for name in used if np.array_equal(pd.factorize(used[name])[0], codes)]
    # A predictor that is constant within clusters divides the rows alike, but is not their name.
    return sorted(alike, key=lambda name: not np.array_equal(used[name].to_numpy(), groups))


def _plain_means(fitted: FittedCall) -> Floats:
    """Those of the GLM on all complete rows, whatever else the call asks for."""
    call = fitted.call
    if call.given.keys() <= {"exposure", "weights", "trials"}:
        return fitted.fit.mean(fitted.cases.rows)
    plain = Call(
        formula=call.formula,
        family=call.family,
        exposure=call.exposure,
        weights=call.weights,
        trials=call.trials,
    )
    with held_warnings():
        reader, cases, y = learn_reader(plain, fitted.data, fitted.reader.constants)
        _, procedure = settle(reader, cases.complete)
        return procedure.method.learner.fit(cases.rows, y).mean(cases.rows)


def _find_column(data: pd.DataFrame, values: Floats) -> Hashable | None:
    for name, column in data.select_dtypes("number").items():
        if np.allclose(column.to_numpy(float, na_value=np.nan), values, rtol=1e-10, atol=0):
            return name
    return None


def _need_column(data: pd.DataFrame, values: Floats, argument: str) -> Hashable:
    name = _find_column(data, values)
    if name is None:
        raise _not_a_column(argument)
    return name


def _not_a_column(argument: str) -> ConformalError:
    return ConformalError(
        f"The result's {argument} is not a column of its data, so new rows could not give it. "
        "Add it to the data as a column, and fit again."
    )
