"""A Gaussian fit with one grouping, as statsmodels' `MixedLM` fits it."""

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.base.model import Model
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

from conformal_stats.core.learners.penalised.fit import PenalisedFit
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.inference.bridge.formula import formula_of, frame_of

# statsmodels must start from a covariance that it can invert.
_LEAST_VARIANCE = 1e-8


def mixed_result(fit: PenalisedFit, fitted: Fitted) -> Any:
    rows = fitted.fitting.rows
    has_one_grouping = len(fit.penalties) == len(fit.random) == 1
    if not (has_one_grouping and fit.family.is_least_squares and rows.weights is None):
        raise ConformalError(
            "statsmodels has no model with these penalties: its MixedLM is Gaussian, and has one "
            "grouping and no weights, smooths or ridge. Use fit.summary(), fit.params, "
            "fit.variance_components and fit.random_effects."
        )
    (random,) = fit.random
    (coder,) = fitted.design.groupings
    frame = frame_of(fitted)
    slopes = random.grouping.slopes(rows)
    labels = coder.index.to_flat_index()
    labels = labels.map(str) if labels.inferred_type.startswith("mixed") else labels
    # MixedLM's own `from_formula` would evaluate a formula for the slopes, which are coded already.
    model = Model.from_formula.__func__(
        MixedLM,
        formula_of(fitted),
        frame,
        groups=labels.to_numpy()[random.grouping.levels(rows)],
        exog_re=pd.DataFrame(slopes, frame.index, coder.slope_names),
        missing="none",
    )
    least = _LEAST_VARIANCE * np.diag(1 / np.mean(slopes**2, axis=0))
    start = MixedLMParams.from_components(cov_re=random.covariance / fit.scale + least)
    is_free = np.zeros_like(least)
    for term in random.grouping.terms.values():
        is_free[term, term] = 1.0
    free = MixedLMParams.from_components(np.ones(len(fit.kept)), is_free)
    return model.fit(start, free=None if is_free.all() else free)
