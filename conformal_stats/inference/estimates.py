"""Coefficients with their covariance: the one source of every table, limit and test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, quadratic_forms, row_lengths, thinned
from conformal_stats.blocks import blocks
from conformal_stats.core.learners.fit import Coefficients, Fit, Information, RowInformation
from conformal_stats.core.learners.penalised.fit import PenalisedFit
from conformal_stats.core.linalg.basis import NEAR_ONE, Groups
from conformal_stats.core.methods.base import independent_units
from conformal_stats.core.request import Grouping
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.prediction.predicting import residuals_of

# --------------------------------------------------------------------------------------------------
# Robust covariances: for clusters (CR2, with its degrees of freedom), surveys and uneven variance.
#
# All is in coordinates where the information matrix is I, and H is one cluster's part of it.
#
# References
# ----------
# Binder (1983), "On the variances of asymptotically normal estimators from complex surveys",
# International Statistical Review 51.
# MacKinnon and White (1985), "Some heteroskedasticity-consistent covariance matrix estimators with
# improved finite sample properties", Journal of Econometrics 29.
# Bell and McCaffrey (2002), "Bias reduction in standard errors for linear regression with
# multi-stage samples", Survey Methodology 28.
# Pustejovsky and Tipton (2018), "Small-sample methods for cluster-robust variance estimation and
# hypothesis testing in fixed effects models", Journal of Business and Economic Statistics 36.

# The degrees of freedom hardly depend on how many contrasts are tested, so a few stand for many.
_MOST_CONTRASTS = 12
# The forms that give them for many single contrasts have the fourth power of the columns in cells.
_WIDEST_FORM = 45


class ClusterSandwich:
    """From each row's `gradients`, and the `roots` of its information: rows by lines by columns."""

    def __init__(self, gradients: Floats, roots: Floats, clusters: Ints) -> None:
        groups = Groups(clusters, len(clusters))
        _, lines, width = roots.shape
        # Some clusters of equal size, with the eigenvalues and the eigenvectors of each one's H.
        self._batches = []
        sums = []
        for _, rows in groups.batches(np.arange(len(groups)), lines * width):
            stacked = roots[rows].reshape(len(rows), -1, width)
            _, singular_values, vectors = np.linalg.svd(stacked, full_matrices=False)
            leverages = singular_values**2
            self._batches.append((leverages, vectors))
            total = gradients[rows].sum(axis=1)[..., None]
            sums.append(total + _times(vectors, _inflation(leverages) - 1, total))
        # The covariance is `root @ root.T`.
        self.root = np.transpose(np.linalg.qr(np.concatenate(sums)[..., 0], mode="r"))

    def degrees(self, contrasts: Floats) -> float:
        """Those of the Wishart law whose variance is that of some orthonormal contrasts' estimate.

        For one contrast they are Satterthwaite's.
        """
        contrasts = contrasts[:, thinned(contrasts.shape[1], _MOST_CONTRASTS)]
        count = contrasts.shape[1]
        own = []
        shared = []
        for leverages, vectors in self._batches:
            inflation = _inflation(leverages)
            own.append(contrasts.T @ _times(vectors, leverages * inflation**2, contrasts))
            shared.append(_times(vectors, leverages * inflation, contrasts))
        # Cluster g's term of the estimate has the covariance own[g] − shared[g]ᵀ shared[g], and
        # with that of cluster h it has −shared[g]ᵀ shared[h].
        pulls = np.concatenate(shared)
        alone = pulls.swapaxes(1, 2) @ pulls
        variance = _wishart_variance(np.concatenate(own) - alone) - _wishart_variance(alone)
        for first in range(count):
            across = np.tensordot(pulls[..., first], pulls, (0, 0))
            variance += np.sum(across**2) + np.sum(across * across.swapaxes(0, 1))
        expected = np.trace(np.concatenate(own).sum(axis=0) - alone.sum(axis=0)) / count
        return float(count * (count + 1) * expected**2 / variance) if variance > 0 else np.nan

    def degrees_of_each(self, contrasts: Floats) -> Floats:
        """The same for each line c alone, in a time per line that does not grow with the clusters.

        The expected value is linear in the entries of c cᵀ, and the variance is quadratic in them.
        """
        width = contrasts.shape[1]
        if width > _WIDEST_FORM or len(contrasts) <= width**2:
            return np.array([self.degrees(each[:, None]) for each in contrasts])
        linear, quadratic = self._forms
        found = np.empty(len(contrasts))
        for block in blocks(len(contrasts), width**2):
            products = (contrasts[block, :, None] * contrasts[block, None, :]).reshape(-1, width**2)
            variances = quadratic_forms(products, quadratic)
            found[block] = (products @ linear) ** 2 / np.where(variances > 0, variances, np.nan)
        return found

    @cached_property
    def _forms(self) -> tuple[Floats, Floats]:
        width = len(self.root)
        linear = np.zeros(width**2)
        quadratic, across = np.zeros((2, width**2, width**2))
        for leverages, vectors in self._batches:
            inflation = _inflation(leverages)
            values = leverages * inflation**2, leverages * inflation, (leverages * inflation) ** 2
            own, shared, alone = (
                _times(vectors, each, np.eye(width)).reshape(-1, width**2) for each in values
            )
            linear += np.sum(own - alone, axis=0)
            quadratic += own.T @ (own - 2 * alone)
            across += shared.T @ shared
        across = across.reshape([width] * 4).swapaxes(1, 2).reshape(width**2, -1)
        return linear, quadratic + across.T @ across


def survey_root(gradients: Floats, units: Ints) -> Floats:
    """A root of the covariance for `units` that were sampled with replacement (Binder 1983)."""
    totals = np.column_stack([np.bincount(units, column) for column in gradients.T])
    totals -= totals.mean(axis=0)
    return np.transpose(np.linalg.qr(totals, mode="r")) * np.sqrt(len(totals) / (len(totals) - 1))


def heteroskedastic_root(by_row: RowInformation, cov_type: str, scale: float) -> Floats:
    """A root of Σ g gᵀ, over the rows' gradients g, as R's `vcovHC` corrects them.

    HC1 multiplies the sum by n / (n − p). HC2 divides each g by √(1 − h), and HC3 by 1 − h.
    """
    gradients, roots = by_row
    if cov_type == "HC1":
        count = np.count_nonzero(roots.any(axis=(1, 2)))
        gradients = gradients * np.sqrt(count / max(count - roots.shape[2], 1))
    elif cov_type != "HC0":
        # A row of several labels has a leverage along each of several directions.
        leverages, vectors = np.linalg.eigh(roots @ roots.swapaxes(1, 2))
        directions = vectors.swapaxes(1, 2) @ roots
        inflation = _inflation(leverages) ** (1 if cov_type == "HC2" else 2)
        growth = (inflation - 1) / np.maximum(leverages, 1e-12)
        gradients = gradients + _times(directions, growth, gradients[..., None])[..., 0]
        # A row with a coefficient to itself has no residual, so the model's variance stands in.
        gradients = np.vstack([gradients, np.sqrt(scale) * directions[inflation == 0]])
    # These coordinates are well scaled, so forming the sum loses no digits.
    values, vectors = np.linalg.eigh(gradients.T @ gradients)
    return vectors * np.sqrt(np.maximum(values, 0.0))


def _inflation(leverages: Floats) -> Floats:
    """The eigenvalues of (I − H)^(−½). It has 0 where a cluster alone holds the information."""
    return np.where(leverages < 1 - NEAR_ONE, np.maximum(1 - leverages, NEAR_ONE) ** -0.5, 0.0)


def _times(vectors: Floats, values: Floats, columns: Floats) -> Floats:
    """Multiply some columns by each matrix that has these eigenvectors and eigenvalues."""
    return vectors.swapaxes(1, 2) @ (values[..., None] * (vectors @ columns))


def _wishart_variance(covariances: Floats) -> float:
    """The total variance of the entries of Σ v vᵀ, for independent normal vectors v."""
    traces = np.trace(covariances, axis1=1, axis2=2)
    return float(np.sum(covariances**2) + traces @ traces)


# --------------------------------------------------------------------------------------------------
# Coefficients with their covariance: the one source of every table, limit and Wald test.


class Test(NamedTuple):
    """An F test of `df` coefficients or, where `df_residual` is infinite, a chi-squared."""

    df: float
    statistic: float = np.nan
    pvalue: float = np.nan
    df_residual: float = np.nan

    @classmethod
    def of(cls, chi_squared: float, df: float, df_residual: float) -> "Test":
        from scipy import stats

        if df == 0:
            return cls(0, df_residual=df_residual)
        if df_residual == np.inf:
            return cls(df, chi_squared, stats.chi2.sf(chi_squared, df), df_residual)
        return cls(df, chi_squared / df, stats.f.sf(chi_squared / df, df, df_residual), df_residual)

    @classmethod
    def table(cls, tests: dict[str, "Test"]) -> pd.DataFrame:
        return pd.DataFrame(list(tests.values()), pd.Index(list(tests), name="term"), cls._fields)


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimates:
    """Some coefficients. Their covariance is `root @ root.T`."""

    values: pd.Series
    # The column of the design that each multiplies, or −1.
    columns: Ints
    root: Floats
    # The same under the model at a dispersion of 1. It defines the coordinates of `degrees`.
    model_root: Floats
    # The dispersion that the model's own covariance holds.
    scale: float
    # The denominator's degrees of freedom, or their function of orthonormal contrasts.
    degrees: float | Callable[[Floats], float]
    # The same for each of many lines alone, where that is quicker than one at a time.
    degrees_of_each: Callable[[Floats], Floats] | None = None
    premise: str = "their tests assume the model"
    # Whether no likelihood goes with the covariance, so that only Wald tests are right.
    is_robust: bool = False
    # Whether several contrasts are referred to Hotelling's law, as CR2 asks.
    is_hotelling: bool = False
    # Why there are no limits or tests, if there are none.
    caution: str = ""
    # As in `Information`, in the coordinates of `model_root`.
    variance_roots: Sequence[Floats] = ()
    # The places of those that have tests, if the others are a smooth's.
    tested: Ints | None = None

    @cached_property
    def without_smooths(self) -> "Estimates":
        if self.tested is None:
            return self
        return replace(
            self,
            values=self.values.iloc[self.tested],
            columns=self.columns[self.tested],
            root=self.root[self.tested],
            model_root=self.model_root[self.tested],
            tested=None,
        )

    @cached_property
    def std_errors(self) -> Floats:
        return row_lengths(self.root)

    @cached_property
    def df(self) -> Floats:
        """The degrees of freedom of each coefficient's t, which are infinite for a z."""
        return self.df_of(self.model_root)

    def df_of(self, contrasts: Floats) -> Floats:
        """Those of some lines in the coordinates of `model_root`."""
        if not callable(self.degrees):
            return np.full(len(contrasts), self.degrees)
        contrasts = contrasts / row_lengths(contrasts)[:, None]
        if self.degrees_of_each is not None:
            return self.degrees_of_each(contrasts)
        return np.array([self.degrees(contrast[:, None]) for contrast in contrasts])

    def law(self, place: int) -> Any:
        """The confidence distribution of one coefficient, as a frozen scipy distribution."""
        from scipy import stats

        centre = self.values.iloc[place]
        if self.df[place] == np.inf:
            return stats.norm(centre, self.std_errors[place])
        return stats.t(self.df[place], centre, self.std_errors[place])

    def limits(self, tail: float) -> pd.DataFrame:
        from scipy import stats

        margins = stats.t.isf(tail, self.df) * self.std_errors
        return pd.DataFrame({"lower": self.values - margins, "upper": self.values + margins})

    def table(self) -> pd.DataFrame:
        """Each coefficient with its standard error, and the test that it is 0."""
        from scipy import stats

        values = self.values.to_numpy()
        # An exact fit has no errors to test against.
        statistics = values / np.where(self.std_errors > 0, self.std_errors, np.nan)
        columns = {"estimate": values, "std_error": self.std_errors}
        if callable(self.degrees):
            columns["df"] = self.df
        columns["z" if self.degrees == np.inf else "t"] = statistics
        columns["pvalue"] = 2 * stats.t.sf(np.abs(statistics), self.df)
        return pd.DataFrame(columns, self.values.index)

    def wald_test(self, tested: Mask, absent: Mask) -> Test:
        """Test that some coefficients are 0, in the model that lacks the `absent` ones.

        The contrasts are those of the tested coefficients, less what the absent ones explain.
        """
        df = int(tested.sum())
        places = np.append(np.flatnonzero(absent), np.flatnonzero(tested))
        if df == 0 or not np.isfinite(self.root).all():
            return Test(df)
        sizes = row_lengths(self.model_root[places])[:, None]
        contrasts, triangle = np.linalg.qr((self.model_root[places] / sizes).T)
        both = np.column_stack([self.values.to_numpy(), self.root])[places] / sizes
        solved = np.linalg.solve(triangle.T, both)[-df:]
        estimates = solved[:, 0]
        covariance = solved[:, 1:] @ solved[:, 1:].T
        # Few clusters cannot give the covariance of many coefficients.
        if not np.linalg.cond(covariance) < 1e12:
            return Test(df)
        chi_squared = float(estimates @ np.linalg.solve(covariance, estimates))
        return self.refer(chi_squared, df, contrasts[:, -df:])

    def refer(self, chi_squared: float, df: float, contrasts: Floats) -> Test:
        """Refer Wald's statistic of some orthonormal contrasts to its law."""
        degrees = self.degrees(contrasts) if callable(self.degrees) else self.degrees
        if self.is_hotelling:
            return Test.of(chi_squared * (degrees - df + 1) / degrees, df, degrees - df + 1)
        return Test.of(chi_squared, df, degrees)


def coefficients_of(fit: Fit, asked: str) -> Coefficients:
    """A fit's coefficients, without which what was `asked` is an error."""
    if fit.coefficients is None:
        raise ConformalError(f"{asked} needs coefficients, and {fit.lack_of_coefficients}.")
    return fit.coefficients


def params_of(fitted: FittedCall) -> pd.Series:
    """All coefficients by name. Those of several labels are named by label and term."""
    values = coefficients_of(fitted.fit, "`params`").values
    index = pd.Index(fitted.fit.coefficient_names(fitted.design.names, fitted.design.labels))
    if index.nlevels == 2:
        index = index.set_names(["label", "term"])
    return pd.Series(values, index, name="estimate")


def scale_of(fitted: FittedCall) -> float:
    """The dispersion by which the model's covariance is multiplied."""
    residuals = residuals_of(fitted)
    if residuals.is_perfect:
        return 0.0
    return residuals.dispersion if fitted.family.has_free_scale else 1.0


class MaximumLikelihood(NamedTuple):
    """The log of a fit's likelihood, and its count of parameters, in which a smooth has its edf."""

    log: float
    parameters: float


@once_per_fit
def likelihood_of(fitted: FittedCall) -> MaximumLikelihood:
    """That of a mixed fit is integrated over the random effects. It is NaN where there is none."""
    fit = fitted.fit
    is_known = fitted.learner.is_likelihood or bool(fit.freedom_by_penalty)
    if not is_known or fit.family.is_quasi or fitted.call.sampling is not None:
        return MaximumLikelihood(np.nan, np.nan)
    count = fit.likelihood_freedom if isinstance(fit, PenalisedFit) else fit.freedom
    has_scale = fit.family.has_free_scale or fitted.family.learns_dispersion
    log = fit.log_likelihood(fitted.fitting.rows, fitted.fitting.y)
    return MaximumLikelihood(log, count + has_scale)


def estimates_of(fitted: FittedCall) -> Estimates:
    """The coefficients that have tests, with their covariance."""
    return all_estimates_of(fitted).without_smooths


@once_per_fit
def all_estimates_of(fitted: FittedCall) -> Estimates:
    """All coefficients of a fit that has some, with their covariance."""
    rows = fitted.fitting.rows
    params = params_of(fitted)
    columns = coefficients_of(fitted.fit, "A test").columns
    information = fitted.fit.information(rows, fitted.fitting.y)
    premise = "their tests assume the model"
    if information is None:
        information = Information(np.full((len(params), 1), np.nan))
        premise = "the learner gives no standard errors"
    elif any(not isinstance(each, Grouping) for each in fitted.reader.penalties):
        premise += ", and take the penalty as a prior"
    residual_df = residuals_of(fitted).df if fitted.family.has_free_scale else np.inf
    estimates = Estimates(
        values=params,
        columns=columns,
        root=information.root * np.sqrt(scale_of(fitted)),
        model_root=information.root,
        scale=scale_of(fitted),
        degrees=information.degrees or residual_df,
        premise=premise,
        variance_roots=information.variance_roots,
        tested=information.tested,
    )
    if information.by_row is None or len(params) == 0:
        return estimates
    if "sampling" in rows.roles:
        units = independent_units(rows)
        root = survey_root(information.by_row().gradients, units)
        count = int(units.max()) + 1
        degrees = count - fitted.fit.freedom
        caution = (
            f"The survey has {count:,} {'rows' if rows.clusters is None else 'clusters'} for "
            f"{fitted.fit.freedom:.4g} coefficients, which leaves no residual degrees of freedom. "
            "So there are no limits or tests: those need more clusters than coefficients."
        )
        return replace(
            estimates,
            root=information.root @ root,
            degrees=degrees if degrees > 0 else np.nan,
            caution="" if degrees > 0 else caution,
            premise="with the standard errors of a survey without strata",
            is_robust=True,
        )
    if (cov_type := fitted.call.cov_type) is not None:
        root = heteroskedastic_root(information.by_row(), cov_type, estimates.scale)
        premise = f"with {cov_type} standard errors"
        return replace(estimates, root=information.root @ root, premise=premise, is_robust=True)
    if rows.clusters is None:
        return estimates
    sandwich = ClusterSandwich(*information.by_row(), rows.clusters)
    return replace(
        estimates,
        root=information.root @ sandwich.root,
        degrees=sandwich.degrees,
        degrees_of_each=sandwich.degrees_of_each,
        premise="with cluster-robust standard errors",
        is_robust=True,
        is_hotelling=True,
    )
