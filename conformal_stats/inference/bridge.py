"""`fit.model`: the same model, as statsmodels fits it. Import this late: statsmodels is slow to
load.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial, singledispatch
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.formula
from scipy.linalg import block_diag
from statsmodels.base.model import Model
from statsmodels.discrete.discrete_model import MNLogit
from statsmodels.duration.hazard_regression import PHReg, PHRegResults
from statsmodels.genmod.generalized_linear_model import GLM, GLMResults, GLMResultsWrapper
from statsmodels.miscmodels.ordinal_model import OrderedModel, OrderedResultsWrapper
from statsmodels.regression import linear_model as lm
from statsmodels.regression.linear_model import OLS, WLS
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

from conformal_stats.arrays import EVERY_ROW, Floats, Picks
from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.glm import LinearFit, quietly
from conformal_stats.core.learners.labels import MultinomialFit, OrdinalFit
from conformal_stats.core.learners.penalised.fit import PenalisedFit
from conformal_stats.core.learners.survival import SurvivalFit
from conformal_stats.core.linalg.basis import Basis, find_basis
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.formula.other_codings import PatsyFormula
from conformal_stats.inference.estimates import coefficients_of, estimates_of
from conformal_stats.prediction.predicting import residuals_of
from conformal_stats.storage import FORMAT, restore

# --------------------------------------------------------------------------------------------------
# statsmodels' models for columns that are too badly scaled for its own linear algebra.
#
# Given a time in nanoseconds, or the cube of a year, statsmodels finds too low a rank, and gives
# wrong coefficients without a word. These models let it fit an orthonormal basis of the same
# columns, and state its answer in the user's units.

# Up to this condition number, statsmodels finds the rank and at least eight digits.
_WORST_CONDITION = 1e8
_NOTES = ("method", "converged", "fit_history", "cov_type", "cov_kwds", "df_resid_inference")


def is_badly_scaled(basis: Basis) -> bool:
    """Whether the columns that a basis spans need the models of this module."""
    return bool(np.linalg.cond(basis.to_coefficients()) > _WORST_CONDITION)


def _described_as(results: Any, whitened: Any) -> Any:
    """Carry over what statsmodels noted of its fit, none of which depends on the units."""
    for name in _NOTES:
        if hasattr(whitened, name):
            setattr(results, name, getattr(whitened, name))
    results.get_prediction = partial(_prediction, results.model, whitened)
    return results


def _prediction(
    model: Any,
    whitened: Any,
    exog: Any = None,
    *others: Any,
    transform: bool = True,
    **options: Any,
) -> Any:
    """Predict in the basis, since a variance would lose its digits in the user's units."""
    if exog is not None:
        if transform:
            exog = model.formula.columns(exog)
            options.setdefault("row_labels", exog.index)
        exog = model.basis.whiten(np.atleast_2d(exog))
    return whitened.get_prediction(exog, *others, transform=False, **options)


class _Rescaled:
    """What the models share. Their columns have full rank."""

    exog: Floats

    @cached_property
    def basis(self) -> Basis:
        return find_basis(self.exog, self.prior_weights)

    @property
    def prior_weights(self) -> Floats:
        raise NotImplementedError

    def in_users_units(self, whitened: Any) -> tuple[Floats, Floats]:
        """The coefficients and their unscaled covariance, from the fit in the basis."""
        change = self.basis.to_coefficients()
        covariance = change @ whitened.cov_params() @ change.T / whitened.scale
        return change @ whitened.params, covariance


class _RescaledLeastSquares(_Rescaled):
    results_class: type

    @property
    def prior_weights(self: Any) -> Floats:
        return self.weights

    def fit(self: Any, **options: Any) -> Any:
        z = self.basis.whiten(self.exog)
        whitened = lm.WLS(self.endog, z, self.weights).fit(**options)
        # As the parent's `fit` does, leave what influence and robust errors are computed from.
        self.rank = self.basis.rank
        self.wexog_singular_values = np.linalg.svd(self.wexog, compute_uv=False)
        self.pinv_wexog = self.basis.to_coefficients() @ whitened.model.pinv_wexog
        self.normalized_cov_params = self.pinv_wexog @ self.pinv_wexog.T
        results = self.results_class(self, *self.in_users_units(whitened), use_t=whitened.use_t)
        return lm.RegressionResultsWrapper(_described_as(results, whitened))


class RescaledOLS(_RescaledLeastSquares, lm.OLS):
    results_class = lm.OLSResults


class RescaledWLS(_RescaledLeastSquares, lm.WLS):
    results_class = lm.RegressionResults


class RescaledGLM(_Rescaled, GLM):
    @property
    def prior_weights(self) -> Floats:
        return self.var_weights

    def initialize(self) -> None:
        super().initialize()
        self.df_model = self.exog.shape[1] - 1
        self.df_resid = self.wnobs - self.exog.shape[1]

    def fit(self, start_params: Floats | None = None, **options: Any) -> Any:
        z = self.basis.whiten(self.exog)
        if start_params is not None:
            start_params = np.linalg.lstsq(z, self.exog @ start_params, rcond=None)[0]
        # Two columns hold successes and failures, of which `endog` keeps only the share.
        response = np.squeeze(np.asarray(self.data.orig_endog))
        offset = getattr(self, "offset", None)
        log_exposure = getattr(self, "exposure", None)
        exposure = None if log_exposure is None else np.exp(log_exposure)
        model = GLM(response, z, self.family, offset, exposure, var_weights=self.var_weights)
        whitened = model.fit(start_params, **options)

        self.mu = model.mu
        self.weights = model.weights
        self.scale = model.scale
        coefficients, covariance = self.in_users_units(whitened)
        results = GLMResults(self, coefficients, covariance, whitened.scale, use_t=whitened.use_t)
        return GLMResultsWrapper(_described_as(results, whitened))


RESCALED = {lm.OLS: RescaledOLS, lm.WLS: RescaledWLS, GLM: RescaledGLM}


# --------------------------------------------------------------------------------------------------
# What statsmodels is told of the covariance, so that its tests agree with the fit's own.


def fit_options(fitted: FittedCall) -> dict[str, Any]:
    """The options of `fit`. Those of a converted result come first."""
    options = dict(fitted.call.inference or {})
    options.pop("is_glm", None)
    if fitted.family.is_quasi:
        options = {"scale": "X2", "use_t": True} | options
    if str(options.get("scale")).upper() == "X2":
        # statsmodels' own estimate of the dispersion ignores the trials.
        options["scale"] = float(residuals_of(fitted).dispersion)
    if fitted.call.cov_type is not None:
        # This names the covariance in statsmodels' summary. Its values are then set to the fit's.
        options |= {"cov_type": fitted.call.cov_type, "use_t": fitted.family.has_free_scale}
    clusters = fitted.fitting.rows.clusters
    if clusters is not None:
        groups = np.unique(clusters[informative(fitted)], return_inverse=True)[1]
        settings = options.get("cov_kwds", {}) if options.get("cov_type") == "cluster" else {}
        options.setdefault("use_t", True)
        options |= {"cov_type": "cluster", "cov_kwds": settings | {"groups": groups}}
    return options


def with_our_covariance(result: Any, fitted: FittedCall, jacobian: Any = None) -> Any:
    """Give a result the exact covariance, or CR2, for which statsmodels has no option.

    The `jacobian` turns the fit's coefficients into the result's, if they differ.
    """
    if fitted.call.inference is not None and fitted.call.cov_type is None:
        return result
    root = estimates_of(fitted).root
    root = root if jacobian is None else jacobian @ root
    return _with_covariance(result, root @ root.T)


def _with_covariance(result: Any, covariance: Floats) -> Any:
    # statsmodels has no public way to the results inside its own wrapper.
    result._results.cov_params_default = covariance
    result._results.normalized_cov_params = covariance / result.scale
    return result


# --------------------------------------------------------------------------------------------------
# Least squares and GLMs, as `smf.ols`, `smf.wls` and `smf.glm` fit them.


def glm_result(fit: LinearFit, fitted: FittedCall) -> Any:
    result = _least_squares(fit, fitted) if is_least_squares(fitted) else _glm(fit, fitted)
    call = fitted.call
    is_robust = any(each is not None for each in (call.cluster, call.sampling, call.cov_type))
    return with_our_covariance(result, fitted) if is_robust else result


def _least_squares(fit: LinearFit, fitted: FittedCall) -> Any:
    weights = _weights(fitted)
    kind, settings = (OLS, {}) if weights is None else (WLS, {"weights": weights})
    model = _suited(kind, fit).from_formula(formula_of(fitted), frame_of(fitted), **settings)
    return model.fit(**fit_options(fitted))


def _glm(fit: LinearFit, fitted: FittedCall) -> Any:
    formula = formula_of(fitted)
    frame = frame_of(fitted)
    exposure = fitted.reader.roles.get("exposure")
    model = _suited(GLM, fit).from_formula(
        formula,
        frame,
        family=fit.family.to_statsmodels(),
        offset=formula.offset(frame),
        exposure=None if exposure is None else exposure.read(frame).values,
        var_weights=_weights(fitted),
    )
    # Where the likelihood has no maximum, more steps would only wander off.
    steps = 100 if fit.converged else 1
    result = model.fit(fit.coefficients.values, maxiter=steps, rtol=1e-10, **fit_options(fitted))
    wrapper = NegativeBinomialResults if fitted.family.learns_dispersion else FormulaGLMResults
    return wrapper(result._results)


def _weights(fitted: FittedCall) -> Floats | None:
    rows = fitted.fitting.rows
    if "sampling" not in rows.roles:
        return rows.weights
    return rows.weighted(rows.roles["sampling"])[informative(fitted)]


def _suited(kind: Any, fit: LinearFit) -> Any:
    return RESCALED[kind] if is_badly_scaled(fit.basis) else kind


class FormulaGLMResults(GLMResultsWrapper):
    """statsmodels' GLM results, which read the formula's `offset` terms from new rows."""

    def _with_offset(self, exog: Any, transform: bool, options: dict[str, Any]) -> dict[str, Any]:
        if exog is None or not transform or options.get("offset") is not None:
            return options
        if isinstance(exog, pd.Series):
            exog = exog.to_frame() if exog.name in self.model.data.frame else exog.to_frame().T
        return options | {"offset": self.model.formula.offset(exog)}

    def predict(self, exog: Any = None, transform: bool = True, **options: Any) -> Any:
        """As statsmodels' `predict`. By default, `offset` is that of the formula."""
        options = self._with_offset(exog, transform, options)
        return self._results.predict(exog, transform=transform, **options)

    def get_prediction(self, exog: Any = None, transform: bool = True, **options: Any) -> Any:
        """As statsmodels' `get_prediction`. By default, `offset` is that of the formula."""
        options = self._with_offset(exog, transform, options)
        return self._results.get_prediction(exog, transform=transform, **options)


class NegativeBinomialResults(FormulaGLMResults):
    """Results whose information criteria count the estimated dispersion, as R's `glm.nb` does."""

    @property
    def aic(self) -> float:
        return self.info_criteria("aic", dk_params=1)

    @property
    def bic_llf(self) -> float:
        return self.info_criteria("bic", dk_params=1)


# --------------------------------------------------------------------------------------------------
# Multinomial and ordinal regression, as `smf.mnlogit` and `OrderedModel` fit them.


def _fitted_from(model: Any, start: Floats, **options: Any) -> Any:
    """Let statsmodels go on from the optimum. With badly scaled columns it may stray from it."""
    result = model.fit(start, method="bfgs", maxiter=2, disp=False, **options)
    if result.llf >= model.loglike(start):
        return result
    return model.fit(start, method="bfgs", maxiter=0, disp=False, **options)


def _refuse_weights(fitted: FittedCall) -> None:
    if fitted.call.sampling is not None:
        raise ConformalError(
            f"statsmodels has no {fitted.family.name} model with `sampling` weights. "
            "Use fit.params and fit.summary()."
        )


def multinomial_result(fit: MultinomialFit, fitted: FittedCall) -> Any:
    _refuse_weights(fitted)
    model = MNLogit.from_formula(formula_of(fitted), frame_of(fitted), check_rank=False)
    options = {} if fitted.call.inference is None else fit_options(fitted)
    result = _fitted_from(model, fit.coefficients.values, **options)
    return with_our_covariance(result, fitted)


def ordinal_result(fit: OrdinalFit, fitted: FittedCall) -> Any:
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


# --------------------------------------------------------------------------------------------------
# A Gaussian fit with one grouping, as statsmodels' `MixedLM` fits it.

# statsmodels must start from a covariance that it can invert.
_LEAST_VARIANCE = 1e-8


def mixed_result(fit: PenalisedFit, fitted: FittedCall) -> Any:
    rows = fitted.fitting.rows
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
    result = model.fit(start, free=None if is_free.all() else free)
    # statsmodels inverts one Hessian of the coefficients and the variances, and knows no clusters.
    root = estimates_of(fitted).root
    variances = np.asarray(result.cov_params())[len(root) :, len(root) :]
    return _with_covariance(result, block_diag(root @ root.T, variances))


# --------------------------------------------------------------------------------------------------
# Cox's regression, as statsmodels' `PHReg` fits it.


def cox_result(fit: SurvivalFit, fitted: FittedCall) -> Any:
    formula = formula_of(fitted)
    frame = frame_of(fitted)
    # PHReg's own `from_formula` only adds the removal of an intercept.
    model = super(PHReg, PHReg).from_formula(
        formula,
        frame,
        status=fitted.fitting.rows.roles["events"],
        offset=formula.offset(frame),
        ties="efron",
    )
    # Its own steps and covariance would lose their digits with badly scaled columns.
    root = estimates_of(fitted).root
    return PHRegResults(model, fit.coefficients.values, root @ root.T)


# --------------------------------------------------------------------------------------------------
# `fit.model`: the same model, as statsmodels fits it.


def model_of(fitted: FittedCall) -> Any:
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
def statsmodels_result(fit: Fit, fitted: FittedCall) -> Any:
    """A kind of fit that statsmodels has too registers the function that makes its result."""
    raise ConformalError("statsmodels has no such model. Use fit.params and fit.summary().")


statsmodels_result.register(LinearFit, glm_result)
statsmodels_result.register(MultinomialFit, multinomial_result)
statsmodels_result.register(OrdinalFit, ordinal_result)
statsmodels_result.register(PenalisedFit, mixed_result)
statsmodels_result.register(SurvivalFit, cox_result)


# --------------------------------------------------------------------------------------------------
# A fit's formula and fitting rows, as statsmodels' `from_formula` takes them.


def informative(fitted: FittedCall) -> Picks:
    """Which fitting rows count as observations. One without trials does not."""
    trials = fitted.fitting.rows.roles.get("trials")
    return EVERY_ROW if trials is None else np.flatnonzero(trials)


def is_least_squares(fitted: FittedCall) -> bool:
    """Whether statsmodels fits it so. A converted Gaussian GLM stays a GLM."""
    return fitted.family.is_least_squares and not (fitted.call.inference or {}).get("is_glm")


def frame_of(fitted: FittedCall) -> pd.DataFrame:
    return fitted.frame[fitted.reader.columns].iloc[fitted.fitting_positions[informative(fitted)]]


def formula_of(fitted: FittedCall) -> PatsyFormula:
    """The fit's design, without its aliased columns."""
    assert fitted.fit.coefficients is not None
    columns = fitted.fit.coefficients.columns

    def recipe() -> tuple[Any, ...]:
        return restore, (FORMAT, "statsmodels formula", {"fit": fitted.state()})

    response = _response(fitted).iloc[informative(fitted)]
    return PatsyFormula(fitted.design, np.unique(columns[columns >= 0]), response, recipe)


def _response(fitted: FittedCall) -> pd.DataFrame:
    rows = fitted.fitting.rows
    y = fitted.fitting.y
    name = fitted.response
    if fitted.family.fit_is_label:
        return pd.DataFrame({name: np.unique(y, return_inverse=True)[1]})
    if "trials" in rows.roles:
        return pd.DataFrame({"successes": y, "failures": rows.roles["trials"] - y})
    if is_least_squares(fitted) and rows.offset is not None:
        return pd.DataFrame({f"{name} - offset": y - rows.offset})
    return pd.DataFrame({name: y})
