"""What a fit says of its terms."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.core.ranks import miscoverage
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.errors import ConformalError, did_you_mean, listing, public
from conformal_stats.fitting.fitted import restore_fitted
from conformal_stats.fitting.source import HasSource, source_of
from conformal_stats.inference.anova import anova, importance, nested_anova
from conformal_stats.inference.converted import all_reported_estimates, reported_estimates
from conformal_stats.inference.diagnostics import diagnostics, variance_inflation
from conformal_stats.inference.estimates import params_of
from conformal_stats.inference.figures import random_effects, variance_components
from conformal_stats.prediction.units import Units
from conformal_stats.storage import KINDS


class Terms(HasSource):
    """The coefficients of a fit, their tests, and what each term is worth."""

    @property
    def params(self) -> pd.Series:
        """The coefficients, by term and in the user's units. Aliased columns are left out.

        A multinomial fit has them by label and term. An ordinal one adds its thresholds.
        The effects of a random term are in `random_effects`.
        """
        return params_of(self._fitted)

    @property
    def variance_components(self) -> pd.DataFrame:
        """The standard deviations of the random effects, and last that of the residuals.

        Returns
        -------
        DataFrame
            `group`, `term`, `sd`, and the `correlation` with the first effect of the same random
            term. A term of three or more adds `correlation_2` for its second, and so on.

        Examples
        --------
        >>> from statsmodels.datasets import grunfeld
        >>> firms = grunfeld.load_pandas().data
        >>> fit = cs.conformal("log(invest) ~ log(value) + (1 | firm)", firms)
        >>> fit.variance_components.round(1)
              group       term   sd  correlation
        0      firm  Intercept  0.7          NaN
        1  Residual             0.4          NaN
        """
        return variance_components(self._fitted)

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """For each grouping, the predicted effects as a frame of levels by terms.

        Examples
        --------
        >>> from statsmodels.datasets import grunfeld
        >>> fit = cs.conformal("log(invest) ~ year + (1 | firm)", grunfeld.load_pandas().data)
        >>> fit.random_effects["firm"].head(2).round(2)
                           Intercept
        firm
        American Steel         -2.08
        Atlantic Refining       0.18
        """
        return random_effects(self._fitted)

    @cached_property
    def model(self) -> Any:
        """The same model as statsmodels fits it, or a copy of the estimator if one was given.

        It knows the formula's terms, so `anova_lm` and `wald_test_terms` work, and its `predict`
        takes a DataFrame. For split, it has seen only the fitting rows. A least squares model
        holds the response less any offset. A Gaussian fit with one grouping is a `MixedLM`.
        """
        from conformal_stats.inference.bridge import model_of

        return model_of(self._fitted)

    @public
    def coefficients(self, level: float = 0.95, *, exp: bool = False) -> pd.DataFrame:
        """The coefficients with their tests and limits. They assume that the model is right.

        Parameters
        ----------
        level : float, default 0.95
        exp : bool, default False
            Give odds, rate, time or hazard ratios: the exponentials of the estimates and of their
            limits. `std_error` stays that of the logarithm, as in R's broom.

        Returns
        -------
        DataFrame
            `estimate`, `std_error`, `statistic` (t or z), `pvalue`, `lower` and `upper`. Where each
            coefficient has its own degrees of freedom, `df` gives them.

        Examples
        --------
        >>> cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1)).coefficients().round(2)
                   estimate  std_error  statistic  pvalue  lower  upper
        Intercept     -0.98       0.07     -13.75     0.0  -1.12  -0.84
        z              2.35       0.13      18.32     0.0   2.10   2.60
        w              1.63       0.13      12.63     0.0   1.37   1.88
        """
        table = reported_estimates(self._fitted, "`coefficients`").table()
        table = table.rename(columns={"t": "statistic", "z": "statistic"})
        return table.assign(**self.conf_int(level, exp=exp))

    @public
    def conf_int(self, level: float = 0.95, *, exp: bool = False) -> pd.DataFrame:
        """Confidence limits for the coefficients. They assume that the model is right.

        Parameters
        ----------
        level : float, default 0.95
        exp : bool, default False
            Give odds, rate, time or hazard ratios: the exponentials of the coefficients, in a
            column `estimate`, and of their limits.

        Returns
        -------
        DataFrame
            `lower` and `upper` by coefficient: Student's where the family's scale is estimated or
            the rows have clusters, and otherwise Wald's.

        Examples
        --------
        >>> cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1)).conf_int().round(2)
                   lower  upper
        Intercept  -1.12  -0.84
        z           2.10   2.60
        w           1.37   1.88
        """
        tail = float(miscoverage(level)) / 2
        estimates = reported_estimates(self._fitted, "`conf_int`")
        limits = estimates.limits(tail)
        if not exp:
            return limits
        with np.errstate(over="ignore"):
            return np.exp(pd.concat([estimates.values, limits], axis=1))

    @public
    def cov_params(self) -> pd.DataFrame:
        """The covariance of `params`, which follows `cluster`, `sampling` and `cov_type`.

        Returns
        -------
        DataFrame
            That of smooths and ridge takes the penalty as a prior, as in mgcv.

        Examples
        --------
        >>> cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1)).cov_params().round(4)
                   Intercept       z       w
        Intercept     0.0051  0.0001  0.0009
        z             0.0001  0.0164 -0.0089
        w             0.0009 -0.0089  0.0166
        """
        estimates = all_reported_estimates(self._fitted, "`cov_params`")
        names = estimates.values.index
        return pd.DataFrame(estimates.root @ estimates.root.T, names.view(), names.view())

    def confidence_distribution(self, term: Any) -> Any:
        """The confidence distribution of a coefficient. It assumes that the model is right.

        Parameters
        ----------
        term : str
            A name in `params`. For a multinomial fit, a pair of a label and a name.

        Returns
        -------
        frozen scipy distribution
            Student's t where the summary has t tests, and otherwise normal.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> np.round(fit.confidence_distribution("z").interval(0.95), 2)
        array([2.1, 2.6])
        """
        estimates = reported_estimates(self._fitted, "`confidence_distribution`")
        names = list(estimates.values.index)
        if term not in names:
            hint = did_you_mean(term, names) or f" They are {listing(names, most=10)}."
            raise ConformalError(f"{term!r} is not among the estimated coefficients.{hint}")
        return estimates.law(names.index(term))

    @public
    def anova(self, other: Any = None, *, type: int | None = None) -> pd.DataFrame:
        """Test each term against the model without it, or this fit against another.

        The tests assume that the model is right; `importance` does not.

        Parameters
        ----------
        other : ConformalFit, optional
            A fit to the same rows that holds this one, or is held by it. If their random terms
            differ, they are tested by their likelihoods' ratio, as in lme4, which errs toward no
            effect.
        type : {1, 2}, optional
            1 tests each term after those before it, as R's `anova` does. 2 tests it after all
            that do not hold it, as car's `Anova` does. By default, as with R's `drop1`, only the
            terms that no interaction holds are tested.

        Returns
        -------
        DataFrame
            `df`, `statistic`, `pvalue` and `df_residual` by term, and for least squares `sum_sq`.
            The statistic is F where the family's scale is estimated. Otherwise it is the likelihood
            ratio's chi-squared, and `df_residual` is infinite. With robust standard errors, as
            under `cluster`, and with penalties, it is Wald's. Each smooth is tested after all
            other terms, on a fractional `df`.

        References
        ----------
        Wood (2013), "On p-values for smooth components of an extended generalized additive model",
        Biometrika 100.

        Examples
        --------
        >>> cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1)).anova().round(1)
              df  statistic  pvalue  df_residual  sum_sq
        term
        z      1      335.8     0.0          197   335.5
        w      1      159.4     0.0          197   159.3
        """
        if other is None:
            return anova(self._fitted, type)
        if not isinstance(other, Terms) or type is not None:
            raise ConformalError(
                "anova() takes another fit, as in small.anova(big), or a `type`, as in "
                "fit.anova(type=2)."
            )
        return nested_anova(self._fitted, source_of(other).fitted)

    @public
    def diagnostics(self) -> PlottedTable:
        """Find the rows that stand out, or that sway the fit.

        Returns
        -------
        PlottedTable
            For each fitted row: `fit`; `residual`, the response less the fit; `leverage`; the
            `studentised` residual; Cook's distance, `cook`; and Bonferroni's `pvalue` for an
            outlier, which assumes the family's law. They are R's `hatvalues`, `rstudent` and
            `cooks.distance`, and car's `outlierTest`. But a GLM's Cook's distance comes from the
            exact fit without the row, which R only approximates. Smooths and random terms keep
            their fitted variances. A row with a leverage of 1 gets NaN. Its `plot()` names the
            extreme rows.

        References
        ----------
        Cook (1977), "Detection of influential observation in linear regression", Technometrics 19.

        Examples
        --------
        >>> from statsmodels.datasets import statecrime
        >>> fit = cs.conformal("murder ~ poverty + urban", statecrime.load_pandas().data)
        >>> fit.diagnostics().nlargest(1, "cook").round(2)
                                fit  residual  leverage  studentised  cook  pvalue
        state
        District of Columbia  11.11     13.09      0.16         7.92  1.75     0.0
        """
        return diagnostics(self._fitted)

    @public
    def vif(self) -> pd.DataFrame:
        """Measure how much each term's variance is inflated by its overlap with the others.

        Returns
        -------
        DataFrame
            By term, as in car: `gvif`, which for one coefficient is the usual factor; `df`; and
            `se_factor`, gvif^(1 / 2 df), by which its standard errors grow. They come from the
            model's own covariance, whatever the standard errors allow for.

        References
        ----------
        Fox and Monette (1992), "Generalized collinearity diagnostics", Journal of the American
        Statistical Association 87.

        Examples
        --------
        >>> from statsmodels.datasets import statecrime
        >>> fit = cs.conformal("murder ~ poverty + hs_grad", statecrime.load_pandas().data)
        >>> fit.vif().round(2)
                 gvif  df  se_factor
        term
        poverty  2.23   1       1.49
        hs_grad  2.23   1       1.49
        """
        return variance_inflation(self._fitted)

    @public
    def importance(self, level: float = 0.95, *, back_transform: bool = False) -> PlottedTable:
        """Measure what leaving out each term costs, with no model assumed.

        The fit is repeated on the same rows and folds, without the term and the interactions that
        hold it. Two terms that can stand in for each other both come out as unimportant.

        Parameters
        ----------
        level : float, default 0.95
            Of the limits, and of the intervals whose width is compared.
        back_transform : bool, default False
            Measure in the units of the response's column.

        Returns
        -------
        PlottedTable
            By term, the most important first: the `increase` in held-out absolute error, its
            normal limits `lower` and `upper`, and the `widening` of the mean interval, all in the
            response's units. For labels without an order, the error is 1 for a wrong label.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> fit.importance().round(2)
              increase  lower  upper  widening
        term
        z         0.48   0.34   0.62      2.41
        w         0.28   0.18   0.38      1.20
        """
        units = Units.of(self._fitted, back_transform)
        return importance(self._fitted, miscoverage(level), units)


def _stored_formula(state: dict[str, Any]) -> Any:
    """What a pickle of `fit.model` holds in place of its formula."""
    from conformal_stats.inference.bridge import formula_of

    return formula_of(restore_fitted(state["fit"]))


KINDS["statsmodels formula"] = _stored_formula
