"""What a model with coefficients offers: their estimates and errors, and its statsmodels result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.core.rows import Sample
from conformal_stats.display.summary import Block
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted, restore_fitted


@dataclass(frozen=True, eq=False)
class Estimates:
    """Coefficients with their covariance. Tests use Student's t with `df`, or else the normal."""

    values: pd.Series
    covariance: Floats
    df: float | None = None

    @property
    def std_errors(self) -> Floats:
        # A fit that did not converge may have no variance.
        with np.errstate(invalid="ignore"):
            return np.sqrt(self.covariance.diagonal())

    def law(self, centre: Floats | float = 0.0, spread: Floats | float = 1.0) -> Any:
        """The law that tests and limits refer to, as a frozen scipy distribution."""
        from scipy import stats

        return stats.norm(centre, spread) if self.df is None else stats.t(self.df, centre, spread)

    def tests(self) -> pd.DataFrame:
        """Each coefficient with its standard error, and the test that it is 0."""
        values = self.values.to_numpy()
        with np.errstate(invalid="ignore", divide="ignore"):
            statistic = values / self.std_errors
        columns = {
            "estimate": values,
            "std_error": self.std_errors,
            "z" if self.df is None else "t": statistic,
            "pvalue": 2 * self.law().sf(np.abs(statistic)),
        }
        return pd.DataFrame(columns, self.values.index)


class Parametric(ABC):
    """The coefficients of a fit whose learner gave a `fit_type`."""

    fit_type: ClassVar[type]

    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted
        self.fit: Any = fitted.fit

    @property
    def sample(self) -> Sample:
        """The rows that the learner saw, with their responses."""
        return self.fitted.fitting

    @property
    @abstractmethod
    def params(self) -> pd.Series:
        """The coefficients by name, in the user's units."""

    @property
    @abstractmethod
    def columns(self) -> Ints:
        """The column of the design that each coefficient multiplies, or −1."""

    @abstractmethod
    def estimates(self) -> Estimates:
        """The coefficients that have tests, with their covariance."""

    @abstractmethod
    def result(self) -> Any:
        """The same model, fitted by statsmodels."""

    @abstractmethod
    def deviance(self, fit: Any, rows: Any, y: Floats) -> tuple[float, int]:
        """The deviance of a fit of this type, and its number of coefficients."""

    def notes(self) -> list[Block]:
        """What a summary says under the coefficients."""
        return []

    @property
    def aliased(self) -> list[str]:
        """The columns of the design that earlier ones span."""
        every_column = np.arange(len(self.fitted.design.names))
        return self.fitted.names(np.setdiff1d(every_column, self.columns))

    @property
    def has_free_scale(self) -> bool:
        """Whether the errors' scale is estimated, so that tests are t and F tests, as in R."""
        family = self.fitted.family
        return family.is_quasi or not family.discrete

    @cached_property
    def informative(self) -> Picks:
        """Which fitting rows count as observations. One without trials does not."""
        trials = self.sample.rows.roles.get("trials")
        return EVERY_ROW if trials is None else np.flatnonzero(trials)

    @cached_property
    def options(self) -> dict[str, Any]:
        """What statsmodels' `fit` is told of the covariance."""
        options = dict(self.fitted.call.inference or {})
        if self.fitted.family.is_quasi:
            options = {"scale": "X2", "use_t": True} | options
        clusters = self.sample.rows.clusters
        if clusters is not None:
            groups = np.unique(clusters[self.informative], return_inverse=True)[1]
            options.setdefault("use_t", self.has_free_scale)
            options |= {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
        return options

    @property
    def robust_kind(self) -> str | None:
        """statsmodels' name for the covariance, unless that is the model's own."""
        return self.options.get("cov_type")

    @property
    def premise(self) -> str:
        """What the standard errors rest on."""
        if self.sample.rows.clusters is not None:
            return "with cluster-robust standard errors"
        if self.robust_kind is not None:
            return f"with {self.robust_kind} standard errors"
        return "their tests assume the model"


class ByStatsmodels(Parametric):
    """Coefficients whose errors come from statsmodels' fit."""

    @abstractmethod
    def response(self) -> pd.DataFrame:
        """The response of the fitting rows, as statsmodels' model takes it."""

    @abstractmethod
    def fit_statsmodels(self, formula: Any, frame: pd.DataFrame) -> Any:
        """Let statsmodels fit `formula` to the fitting rows in `frame`."""

    def covariance_of(self, result: Any) -> Floats:
        """The covariance of `params`."""
        return np.asarray(result.cov_params())

    def formula(self) -> Any:
        """The fit's design without its aliased columns, as statsmodels' `from_formula` takes it."""
        from conformal_stats.formula.design.patsy_design import PatsyFormula

        def recipe() -> tuple[Any, ...]:
            return _formula_again, (type(self), self.fitted.state())

        kept = np.unique(self.columns[self.columns >= 0])
        response = self.response().iloc[self.informative]
        return PatsyFormula(self.fitted.design, kept, response, recipe)

    def result(self) -> Any:
        fitted = self.fitted
        if len(self.columns) == 0:
            raise ConformalError(
                f"{fitted.formula!r} has no coefficients, so there is no statsmodels model."
            )
        frame = fitted.frame[fitted.reader.columns].iloc[fitted.fitting_positions[self.informative]]
        try:
            return self.fit_statsmodels(self.formula(), frame)
        except ConformalError:
            raise
        except (ValueError, np.linalg.LinAlgError) as error:
            raise NoResultError(
                f"statsmodels could not fit {fitted.formula!r}: {str(error).rstrip('.')}. "
                "Try the family's default link, or fewer terms."
            ) from error

    def estimates(self) -> Estimates:
        params = self.params
        unknown = Estimates(params, np.full((len(params), len(params)), np.nan))
        if len(params) == 0:
            return unknown
        try:
            result = self.result()
        except NoResultError:
            return unknown
        if result.normalized_cov_params is None:
            return unknown
        df = None
        if self.options.get("use_t", self.has_free_scale):
            df = getattr(result, "df_resid_inference", result.df_resid)
        return Estimates(params, self.covariance_of(result), df)


class NoResultError(ConformalError):
    """statsmodels failed where the package's own, guarded fit did not."""


def _formula_again(kind: type[ByStatsmodels], state: dict[str, Any]) -> Any:
    return kind(restore_fitted(state)).formula()
