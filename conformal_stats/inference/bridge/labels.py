"""The bridge to statsmodels for multinomial and ordinal regression.

Importing this module imports statsmodels, so import it where it is first needed.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.discrete.discrete_model import MNLogit
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.quiet import quietly
from conformal_stats.formula.design.patsy_design import PatsyFormula

# Newton's method starts at the optimum. Under separation, more steps would only wander off.
_NEWTON = {"method": "newton", "maxiter": 2, "disp": False}


def multinomial(
    formula: PatsyFormula, frame: pd.DataFrame, start: Floats, options: Mapping[str, Any]
) -> Any:
    """Fit as `smf.mnlogit` does."""
    with quietly():
        return MNLogit.from_formula(formula, frame).fit(start, **_NEWTON, **options)


def ordinal(
    formula: PatsyFormula,
    frame: pd.DataFrame,
    slopes: Floats,
    thresholds: Floats,
    options: Mapping[str, Any],
) -> Any:
    """Fit proportional odds, as `OrderedModel` does with the logistic distribution."""
    start = np.concatenate([slopes, thresholds[:1], np.log(np.diff(thresholds))])
    with quietly():
        # OrderedModel's own `from_formula` only adds the removal of an intercept.
        from_formula = super(OrderedModel, ProportionalOdds).from_formula
        model = from_formula(formula, frame, offset=formula.offset(frame), distr="logit")
        return model.fit(start, **_NEWTON, **options)


class ProportionalOdds(OrderedModel):
    """statsmodels' ordered model, with numerical derivatives whose steps suit each column."""

    def __getstate__(self) -> dict[str, Any]:
        # patsy's design cannot be pickled. The copy in `data` is made again from the formula.
        design = self.formula[1]
        return {name: value for name, value in vars(self).items() if value is not design}

    def _steps(self, size: float) -> Floats:
        column_sizes = np.sqrt(np.mean(self.exog**2, axis=0))
        return size / np.append(column_sizes, np.ones(self.k_levels - 1))

    def score_obs(self, params: Floats, **options: Any) -> Floats:
        return approx_fprime(params, self.loglikeobs, self._steps(1e-5), centered=True)

    def score(self, params: Floats) -> Floats:
        return self.score_obs(params).sum(axis=0)

    def hessian(self, params: Floats) -> Floats:
        return approx_hess(params, self.loglike, self._steps(1e-3))
