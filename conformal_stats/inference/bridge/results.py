"""`fit.model`: the same model, as statsmodels fits it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import singledispatch
from typing import Any

import numpy as np
import statsmodels.formula

from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.glm.fit import LinearFit
from conformal_stats.core.learners.labels.fit import MultinomialFit, OrdinalFit
from conformal_stats.core.learners.penalised.fit import PenalisedFit
from conformal_stats.core.learners.quiet import quietly
from conformal_stats.core.learners.survival.fit import SurvivalFit
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.inference.bridge.cox import cox_result
from conformal_stats.inference.bridge.glm import glm_result
from conformal_stats.inference.bridge.labels import multinomial_result, ordinal_result
from conformal_stats.inference.bridge.mixed import mixed_result
from conformal_stats.inference.estimates import coefficients_of


def model_of(fitted: Fitted) -> Any:
    """statsmodels' result, or a copy of the estimator if one was given."""
    estimators = fitted.calibration.trained
    if fitted.fit.coefficients is None and MAIN in estimators:
        return copy.deepcopy(estimators[MAIN])
    coefficients = coefficients_of(fitted.fit, "`model`")
    if len(coefficients.values) == 0:
        raise ConformalError(
            f"{fitted.formula!r} has no coefficients, so there is no statsmodels model."
        )
    try:
        with quietly(), _under_patsy():
            return statsmodels_result(fitted.fit, fitted)
    except ConformalError:
        raise
    except (ValueError, np.linalg.LinAlgError) as error:
        raise ConformalError(
            f"statsmodels could not fit {fitted.formula!r}: {str(error).rstrip('.')}. "
            "Try the family's default link, or fewer terms."
        ) from error


@contextmanager
def _under_patsy() -> Iterator[None]:
    """The design is in patsy's form, and statsmodels 0.15 may have been set to expect another."""
    options = getattr(statsmodels.formula, "options", None)
    if options is None or options.formula_engine == "patsy":
        yield
        return
    chosen, options.formula_engine = options.formula_engine, "patsy"
    try:
        yield
    finally:
        options.formula_engine = chosen


@singledispatch
def statsmodels_result(fit: Fit, fitted: Fitted) -> Any:
    """A kind of fit that statsmodels has too registers the function that makes its result."""
    raise ConformalError("statsmodels has no such model. Use fit.params and fit.summary().")


statsmodels_result.register(LinearFit, glm_result)
statsmodels_result.register(MultinomialFit, multinomial_result)
statsmodels_result.register(OrdinalFit, ordinal_result)
statsmodels_result.register(PenalisedFit, mixed_result)
statsmodels_result.register(SurvivalFit, cox_result)
