"""The models of a study, in the forms that users give them, and how each is fitted."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.core.families.family import FAMILIES
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import carry_out
from conformal_stats.fitting.source import Source, source_of
from conformal_stats.formula import caller_scope
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.reading.call import Call
from conformal_stats.storage.packing import pack_constants, unpack_constants


class Models:
    """Calls and functions by name. A function is not shown the new rows' `response`."""

    def __init__(self, models: Mapping[Any, Any], response: Hashable) -> None:
        self.by_name = {name: _as_call_or_function(name, model) for name, model in models.items()}
        self.response = response
        # Packed, since not every backend can send a module to its workers.
        self.constants = pack_constants(self._callers_objects())

    def _callers_objects(self) -> dict[str, Any]:
        """The caller's objects that the formulas may name, since workers cannot see the caller."""
        calls = [model for model in self.by_name.values() if isinstance(model, Call)]
        text = " ".join(f"{call.formula} {call.scale} {call.by}" for call in calls)
        scope = caller_scope()
        return {name: scope[name] for name in re.findall(r"\w+", text) if name in scope}

    def fit(
        self, name: Any, data: pd.DataFrame, scenarios: dict[Any, pd.DataFrame], seed: int
    ) -> dict[Any, Source]:
        """Fit one model to a replicate's data, for each of its scenarios."""
        model = self.by_name[name]
        if not isinstance(model, Call):
            return {
                scenario: _call_function(model, data, new, [self.response], seed)
                for scenario, new in scenarios.items()
            }
        if model.seed is None:
            model = replace(model, seed=_stream(seed))
        fitted = carry_out(model, data, unpack_constants(self.constants))
        return dict.fromkeys(scenarios, Source(fitted))


def _as_call_or_function(name: Any, model: Any) -> Call | Callable[..., Any]:
    arguments = {"formula": model} if isinstance(model, str) else model
    if isinstance(arguments, Mapping) and "formula" in arguments:
        if "data" in arguments:
            raise ConformalError(f"The model {name!r} has `data`, which only the sampler gives.")
        defaults = Call(formula="", family=FAMILIES["gaussian"])
        return defaults.updated(dict(arguments))
    if callable(model):
        return model
    raise ConformalError(
        f'The model {name!r} must be a formula, a dict of arguments with "formula", or a function.'
    )


def _call_function(
    function: Callable[..., Any], data: pd.DataFrame, new: pd.DataFrame, hidden: list, seed: int
) -> Source:
    """Call a user's function, and once more if its fit's response was not the `hidden` one."""
    predictors = new.drop(columns=hidden, errors="ignore")
    fit = function(data.copy(), predictors, _stream(seed))
    if not isinstance(fit, CanPredict):
        raise ConformalError(f"The model returned a {type(fit).__name__}, and not a fit.")
    source = source_of(fit)
    responses = list(source.fitted.design.response_columns)
    if responses != hidden:
        return _call_function(function, data, new, responses, seed)
    return source


def _stream(seed: int) -> np.random.Generator:
    """Random numbers apart from the data's. All models get the same, and so share a split."""
    return np.random.default_rng([seed, 1])
