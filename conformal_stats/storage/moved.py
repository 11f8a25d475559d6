"""The modules that pickles of `fit.model` named in format 2, which have since moved."""

import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "regression.bridge": "inference.bridge.glm",
    "regression.bridge_labels": "inference.bridge.labels",
    "regression.rescaled": "inference.bridge.rescaled",
    "core.learners.basis": "core.linalg.basis",
    # These held the function that made a formula again, and its argument, which is not needed.
    "regression.parametric": "storage.moved",
    "regression.parametric_glm": "storage.moved",
    "regression.parametric_labels": "storage.moved",
}
GlmCoefficients = MultinomialCoefficients = OrdinalCoefficients = None


def _formula_again(kind: None, state: dict[str, Any]) -> Any:
    restore = importlib.import_module("conformal_stats.storage").restore
    return restore(2, "statsmodels formula", {"fit": state})


class _Forwarding(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        place = _MOVED[self.__name__.removeprefix("conformal_stats.")]
        return getattr(importlib.import_module(f"conformal_stats.{place}"), name)


for _old in _MOVED:
    sys.modules[f"conformal_stats.{_old}"] = _Forwarding(f"conformal_stats.{_old}")
