"""What a fit says of its terms."""

import copy
from functools import cached_property
from typing import Any

import pandas as pd

from conformal_stats.core.ranks import miscoverage
from conformal_stats.errors import ConformalError, did_you_mean, listing, public
from conformal_stats.fitting.source import HasSource
from conformal_stats.inference.anova import drop_one
from conformal_stats.inference.coefficients import (
    estimates_of,
    find_parametric,
    parametric_of,
)
from conformal_stats.inference.importance import importance
from conformal_stats.inference.parametric import Estimates
from conformal_stats.prediction.tables import PlottedTable
from conformal_stats.prediction.units import Units


class Terms(HasSource):
    """The coefficients of a fit, their tests, and what each term is worth."""

    @property
    def params(self) -> pd.Series:
        """The coefficients, by term and in the user's units. Aliased columns are left out.

        A multinomial fit has them by label and term. An ordinal one adds its thresholds.
        """
        return parametric_of(self._fitted, "`params`").params

    @cached_property
    def model(self) -> Any:
        """The same model as statsmodels fits it, or a copy of the estimator if one was given.

        It knows the formula's terms, so `anova_lm` and `wald_test_terms` work, and its `predict`
        takes a DataFrame. For split, it has seen only the fitting rows. A least squares model
        holds the response less any offset.
        """
        fitted = self._fitted
        parametric = find_parametric(fitted)
        if parametric is None:
            return copy.deepcopy(fitted.learner.saved(fitted.fit))
        return parametric.result()

    def _estimates(self, asked: str) -> Estimates:
        """The coefficients with their covariance, without which what was `asked` is an error."""
        parametric_of(self._fitted, asked)
        return estimates_of(self._fitted)

    @public
    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """Confidence limits for the coefficients. They assume that the model is right.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        DataFrame
            `lower` and `upper` by coefficient: Student's where the family's scale is estimated,
            and otherwise Wald's.

        Examples
        --------
        >>> cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1)).conf_int().round(2)
                   lower  upper
        Intercept  -1.12  -0.84
        z           2.10   2.60
        w           1.37   1.88
        """
        tail = float(miscoverage(level)) / 2
        estimates = self._estimates("`conf_int`")
        margin = estimates.law().isf(tail) * estimates.std_errors
        return pd.DataFrame(
            {"lower": estimates.values - margin, "upper": estimates.values + margin}
        )

    def confidence_distribution(self, term: Any) -> Any:
        """The confidence distribution of a coefficient. It assumes that the model is right.

        Parameters
        ----------
        term : str
            A name in `params`. For a multinomial fit, a pair of a label and a name.

        Returns
        -------
        frozen scipy distribution
            Student's t where the family's scale is estimated, and otherwise normal.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> np.round(fit.confidence_distribution("z").interval(0.95), 2)
        array([2.1, 2.6])
        """
        estimates = self._estimates("`confidence_distribution`")
        names = list(estimates.values.index)
        if term not in names:
            hint = did_you_mean(term, names) or f" They are {listing(names, most=10)}."
            raise ConformalError(f"{term!r} is not among the estimated coefficients.{hint}")
        place = names.index(term)
        return estimates.law(estimates.values.iloc[place], estimates.std_errors[place])

    @public
    def anova(self) -> pd.DataFrame:
        """Test each term against the model without it, as R's `drop1` does.

        The tests assume that the model is right; `importance` does not. A term that is part of an
        interaction is not tested.

        Returns
        -------
        DataFrame
            `df`, `statistic` and `pvalue` by term. The statistic is F where the family's scale is
            estimated, and otherwise the likelihood ratio's chi-squared. With robust standard
            errors, as under `cluster`, it is Wald's.

        Examples
        --------
        >>> cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1)).anova().round(1)
              df  statistic  pvalue
        term
        z      1      335.8     0.0
        w      1      159.4     0.0
        """
        return drop_one(self._fitted)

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
