"""The fit that users hold."""

from typing import Any, ClassVar

import pandas as pd

from conformal_stats.choices import QUESTIONS, NotOffered, why_refused
from conformal_stats.core.ranks import miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.display.summary import Summary
from conformal_stats.errors import ConformalError, public
from conformal_stats.fitting.fitted import FittedCall, restore_fitted, update
from conformal_stats.fitting.notices import WatchedSource
from conformal_stats.fitting.source import Source
from conformal_stats.inference.means import Means
from conformal_stats.inference.terms import Terms
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.totals import CanTotal
from conformal_stats.regression.held_out import Checks
from conformal_stats.regression.plots import Plots
from conformal_stats.regression.summary import summarise
from conformal_stats.shift.monitor import monitor
from conformal_stats.shift.result import ShiftedFit, under_shift


class BaseFit(Terms, CanPredict, CanTotal, kind="fit"):
    """What every fit has. It offers only the members that the table of what combines allows it."""

    _source_type: ClassVar[type[Source]]

    def __init__(self, fitted: FittedCall) -> None:
        self._source = self._source_type(fitted)

    @classmethod
    def _serves(cls, fitted: FittedCall) -> bool:
        """Whether this is the kind of fit for a call."""
        raise NotImplementedError

    def __repr__(self) -> str:
        fitted = self._fitted
        facts = f"{fitted.family.name}, {fitted.method.name}, {self.nobs:,} rows"
        return f"<{type(self).__name__} {fitted.formula}: {facts}>"

    def __dir__(self) -> list[str]:
        choices = self._fitted.choices
        return [name for name in super().__dir__() if not why_refused(name, choices)]

    def __getattribute__(self, name: str) -> Any:
        if name in QUESTIONS and (reason := why_refused(name, self._fitted.choices)):
            raise NotOffered(reason)
        try:
            return super().__getattribute__(name)
        except ConformalError as error:
            # A property has failed on these data.
            raise NotOffered(str(error)) from error

    @property
    def nobs(self) -> int:
        """The number of rows used, to fit or to calibrate."""
        return len(self._fitted.y)

    @property
    def scores(self) -> pd.Series:
        """The conformity scores, indexed by row. For cqr, those of level 0.95."""
        fitted = self._fitted
        scores = fitted.rule.scores(miscoverage(0.95))
        return pd.Series(scores, fitted.scored.labels.view(), name="score", copy=True)

    @public
    def update(self, formula: str | None = None, **arguments: Any) -> Any:
        """Fit again with some arguments changed, as R's `update` does.

        Parameters
        ----------
        formula : str, optional
            A new formula, in which a dot stands for that side of the old one.
        **arguments
            Any arguments of `conformal`, `data` included. Inherited `calibration`, `folds` and
            `n_jobs` are dropped if the new method has no use for them. An inherited mask or
            fold labels follow their rows into new `data`, by index.

        Returns
        -------
        ConformalFit or ForecastFit

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(200, seed=1))
        >>> fit.update(". ~ . + w", method="split", seed=1)
        <ConformalFit y ~ z + w: gaussian, split, 200 rows>
        """
        return fit_of(update(self._fitted, formula, arguments))

    def _state(self) -> dict[str, Any]:
        return self._fitted.state()

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "BaseFit":
        return fit_of(restore_fitted(state))


def fit_of(fitted: FittedCall) -> BaseFit:
    """Wrap a fitted call in the kind of fit that serves it."""
    return next(kind for kind in BaseFit.__subclasses__() if kind._serves(fitted))(fitted)


class ConformalFit(BaseFit, Means, Plots, Checks):
    """A fitted learner with its conformity scores. Made by `conformal`, and immutable.

    The level belongs to each question, never to the fit. ``dir(fit)``, and so the tab key, lists
    the members that work on it:

    - A plain fit has all but `random_effects` and `variance_components`.
    - A mixed fit, with a term such as ``(1 | g)``, has those too.
    - A survival fit has no `audit`, `homeostasis`, `under_shift`, `monitor`, `total` or
      `diagnostics`, and only Cox's has a `model`.
    - A fit with a `learner` has nothing that needs coefficients.
    - A fit with `time` is a `ForecastFit`.

    Examples
    --------
    >>> cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
    <ConformalFit y ~ z + w: gaussian, jackknife+, 200 rows>
    """

    _source_type = WatchedSource

    @classmethod
    def _serves(cls, fitted: FittedCall) -> bool:
        return fitted.method.scores_held_out_rows

    def _changes_since(self, version: int) -> list[str]:
        fitted = self._fitted
        if version >= 4 or fitted.family.has_labels or not hasattr(self, "total"):
            return []
        held = fitted.calibration.held.fit
        if fitted.scored_y.min() <= held.min() and held.max() <= fitted.scored_y.max():
            return []
        return ["Its totals may move, as held-out predictions beyond all responses are cut back."]

    @public
    def summary(self, level: float = 0.95, *, detail: bool = False) -> Summary:
        """Report the call, the guarantee, the coefficients, and a line for each check.

        Parameters
        ----------
        level : float, default 0.95
        detail : bool, default False
            Also print the tables behind the checks that pass.

        Returns
        -------
        Summary
            With the tables `coefficients`, `figures`, `scores`, `widths` and `coverage`, printed or
            not. A `learner` has no `coefficients`. A penalised fit adds `penalties`, labels add
            `calibration`, and Cox's model adds `proportional_hazards`.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> fit.summary(level=0.9).coverage.loc["all", "coverage"].item()
        0.9
        """
        return summarise(self._fitted, miscoverage(level), detail)

    @public
    def under_shift(
        self,
        target: Any = None,
        *,
        ratio: Any = None,
        rho: float = 0.0,
        divergence: Any = "kl",
        debias: bool | str = False,
        seed: Any = None,
    ) -> ShiftedFit:
        """Recalibrate the fit for another population.

        Parameters
        ----------
        target : DataFrame, optional
            Predictors from the target population.
        ratio : callable, str or classifier, optional
            The density ratio w(x) of target to source: a function from a DataFrame to ratios if
            it is known, else a one-sided formula or a scikit-learn style classifier to estimate
            it with. Given only `target`, a lightly penalised logistic regression on the fit's
            terms. Given neither, w = 1.
        rho : float, default 0
            How far the law of the response given x may have moved, at any x.
        divergence : {"kl", "tv", "chi2"} or callable, default "kl"
            The measure of `rho`: a name, or a convex f with f(1) = 0.
        debias : bool or str, default False
            Correct the cutoff with a model of the scores (D-WRCP), on the fit's terms or on
            those of a one-sided formula. It needs `target`, and a split fit.
        seed : int or Generator, optional
            For cross-fitting. By default, the fit's seed.

        Returns
        -------
        ShiftedFit

        References
        ----------
        Tibshirani, Barber, Candès and Ramdas (2019), "Conformal prediction under covariate shift",
        Advances in Neural Information Processing Systems 32.

        Ai and Ren (2024), "Not all distributional shifts are equal: fine-grained robust conformal
        inference", International Conference on Machine Learning.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
        >>> round(fit.under_shift(rho=0.01).inflated_level(0.9), 4)
        0.9371
        """
        return under_shift(
            self._fitted,
            target,
            ratio=ratio,
            rho=rho,
            divergence=divergence,
            debias=debias,
            seed=seed,
        )

    @public
    def monitor(self, labelled: Any, level: float = 0.99) -> PlottedTable:
        """Test, as each row arrives, whether the errors are still like the fit's.

        If they are, the chance that the alarm ever rings is at most 1 − `level`, however long
        the watch. For that, a fit by any method but split is repeated on a random half of its rows.

        Parameters
        ----------
        labelled : DataFrame
            All rows since the fit, with their responses, in their order of arrival. Incomplete
            ones are left out.
        level : float, default 0.99

        Returns
        -------
        PlottedTable
            Each row's `pvalue`, which is small for a large error; the `martingale`, which is the
            evidence so far; and `alarm`, which is true from the row at which that first reaches
            1/(1 − `level`). It has a `plot()`.

        References
        ----------
        Vovk, Petej, Nouretdinov, Ahlberg, Carlsson and Gammerman (2021), "Retrain or not retrain:
        conformal test martingales for change-point detection", Conformal and Probabilistic
        Prediction and Applications.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> new = cs.designs.linear.draw(300, seed=2)
        >>> bool(fit.monitor(new)["alarm"].any())
        False
        >>> bool(fit.monitor(new.assign(y=new["y"] + 2))["alarm"].any())
        True
        """
        return monitor(self._fitted, as_frame(labelled, "labelled"), miscoverage(level))
