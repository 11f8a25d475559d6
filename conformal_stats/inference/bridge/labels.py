"""Multinomial and ordinal regression, as `smf.mnlogit` and `OrderedModel` fit them."""

from typing import Any

import numpy as np
from statsmodels.discrete.discrete_model import MNLogit
from statsmodels.miscmodels.ordinal_model import OrderedModel, OrderedResultsWrapper

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.labels.fit import MultinomialFit, OrdinalFit
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.inference.bridge.formula import formula_of, frame_of
from conformal_stats.inference.bridge.options import fit_options, with_our_covariance


def _fitted_from(model: Any, start: Floats, **options: Any) -> Any:
    """Let statsmodels go on from the optimum. With badly scaled columns it may stray from it."""
    result = model.fit(start, method="bfgs", maxiter=2, disp=False, **options)
    if result.llf >= model.loglike(start):
        return result
    return model.fit(start, method="bfgs", maxiter=0, disp=False, **options)


def _refuse_weights(fitted: Fitted) -> None:
    if fitted.call.sampling is not None:
        raise ConformalError(
            f"statsmodels has no {fitted.family.name} model with `sampling` weights. "
            "Use fit.params and fit.summary()."
        )


def multinomial_result(fit: MultinomialFit, fitted: Fitted) -> Any:
    _refuse_weights(fitted)
    model = MNLogit.from_formula(formula_of(fitted), frame_of(fitted), check_rank=False)
    options = {} if fitted.call.inference is None else fit_options(fitted)
    result = _fitted_from(model, fit.coefficients.values, **options)
    return with_our_covariance(result, fitted)


def ordinal_result(fit: OrdinalFit, fitted: Fitted) -> Any:
    _refuse_weights(fitted)
    formula = formula_of(fitted)
    frame = frame_of(fitted)
    # OrderedModel's own `from_formula` only adds the removal of an intercept.
    from_formula = super(OrderedModel, ProportionalOdds).from_formula
    model = from_formula(
        formula, frame, offset=formula.offset(frame), distr="logit", hasconst=False
    )
    # statsmodels holds the first threshold, and the logs of the steps to the others.
    slopes, thresholds = np.split(fit.coefficients.values, [len(fit.kept)])
    steps = np.diff(thresholds)
    start = np.concatenate([slopes, thresholds[:1], np.log(steps)])
    jacobian = np.eye(len(start))
    jacobian[len(slopes) + 1 :] = np.diff(jacobian[len(slopes) :], axis=0) / steps[:, None]
    result = OrdinalResults(_fitted_from(model, start, skip_hessian=True)._results)
    model.labels = [fitted.design.labels[code] for code in fit.seen]
    return with_our_covariance(result, fitted, jacobian)


class ProportionalOdds(OrderedModel):
    """statsmodels' ordered model, which can be pickled."""

    def __getstate__(self) -> dict[str, Any]:
        # patsy's design cannot be pickled. The copy in `data` is made again from the formula.
        design = self.formula[1]
        return {name: value for name, value in vars(self).items() if value is not design}


class OrdinalResults(OrderedResultsWrapper):
    """Results that read the formula's offset from new rows, and name the labels."""

    def predict(self, exog: Any = None, transform: bool = True, **options: Any) -> Any:
        """As statsmodels' `predict`. By default, `offset` is that of the formula."""
        if exog is not None and transform and options.get("offset") is None:
            options["offset"] = self.model.formula.offset(exog)
        found = self._results.predict(exog, transform=transform, **options)
        if hasattr(found, "columns") and options.get("which", "prob") == "prob":
            found.columns = self.model.labels
        return found
