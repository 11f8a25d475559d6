"""The fit that users hold."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from conformal_stats.core.forecast import Forecast
from conformal_stats.core.learners.estimators import EstimatorFit
from conformal_stats.core.learners.inference import statsmodels_results
from conformal_stats.core.ranks import miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.display.summary import Summary
from conformal_stats.errors import ConformalError, did_you_mean, listing, public
from conformal_stats.formula import update_formula
from conformal_stats.homeostasis.result import Homeostasis, diagnose
from conformal_stats.model.call import Call
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.partition import carried_over, own_copy
from conformal_stats.model.reader import Cases
from conformal_stats.prediction.predictor import Predictor
from conformal_stats.regression.along import plot_along
from conformal_stats.regression.summary import summarise
from conformal_stats.shift.result import ShiftedFit, shift


def carry_out(
    call: Call, data: pd.DataFrame, scope: Mapping[str, Any], lost: tuple[Any, ...] = ()
) -> "ConformalFit":
    """Check a call and fit it, on data that the caller cannot change."""
    call = call.checked()
    call = replace(call, **own_copy(call.calibration, call.folds, data.index))
    return ConformalFit(Fitted(call, data, scope, lost=lost))


class ConformalFit(Predictor, kind="fit"):
    """A fitted learner with its conformity scores. Made by `conformal`, and immutable.

    The level belongs to each question, never to the fit.

    Examples
    --------
    >>> cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
    <ConformalFit y ~ z + w: gaussian, jackknife+, 200 rows>
    """

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted

    def __repr__(self) -> str:
        fitted = self._fitted
        facts = f"{fitted.family.name}, {fitted.method}, {self.nobs:,} rows"
        return f"<ConformalFit {fitted.formula}: {facts}>"

    def _subjects(self, newdata: Any) -> tuple[Cases, Forecast]:
        if newdata is None:
            return self._fitted.scored, self._fitted.forecast(None)
        return super()._subjects(newdata)

    @property
    def nobs(self) -> int:
        """The number of rows used, to fit or to calibrate."""
        return len(self._fitted.calibration.y)

    @property
    def params(self) -> pd.Series:
        """The coefficients, by term and in the user's units. Aliased columns are left out."""
        fitted = self._fitted
        learner = fitted.linear("`params`")
        values = learner.basis.to_coefficients() @ learner.coordinates
        return pd.Series(values, fitted.names(learner.basis.kept), name="estimate")

    @property
    def scores(self) -> pd.Series:
        """The conformity scores, indexed by row. For cqr, those of level 0.95."""
        fitted = self._fitted
        source = fitted.band(miscoverage(0.95)) if fitted.score == "cqr" else fitted.calibration
        return pd.Series(source.scores, fitted.scored.labels.view(), name="score", copy=True)

    @cached_property
    def model(self) -> Any:
        """The learner's statsmodels results, or a copy of the fitted estimator if one was given.

        For split, it has seen only the fitting rows. A least squares model holds the response
        less any offset.
        """
        fitted, method = self._fitted, self._fitted.calibration
        learner, rows = method.model.learner, fitted.fitting_rows
        if isinstance(learner, EstimatorFit):
            return copy.deepcopy(learner.estimator)
        index, kept = fitted.cases.labels[method.fitting], learner.basis.kept
        response = pd.Series(method.y[method.fitting], index, name=fitted.response)
        design = pd.DataFrame(rows.x[:, kept], index, fitted.names(kept))
        return statsmodels_results(fitted.inference, rows, response, design)

    @public
    def summary(self, level: float = 0.95) -> Summary:
        """Report the call, the guarantee, the coefficients, the scores and held-out coverage.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        Summary
            With the tables `coefficients`, `scores`, `widths` and `coverage`.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> fit.summary(level=0.9).coverage.loc["all", "coverage"].item()
        0.9
        """
        return summarise(self._fitted, miscoverage(level))

    @public
    def update(self, formula: str | None = None, **arguments: Any) -> "ConformalFit":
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
        ConformalFit

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(200, seed=1))
        >>> fit.update(". ~ . + w", method="split", seed=1)
        <ConformalFit y ~ z + w: gaussian, split, 200 rows>
        """
        fitted, data = self._fitted, arguments.pop("data", None)
        lost = fitted.lost if data is None else ()
        for name in (arguments.get(argument) for argument in ("exposure", "weights", "by")):
            if isinstance(name, str) and name in lost:
                raise fitted.lost_column(name)
        scope = fitted.scope_for(arguments.get("scale"), update=formula, check_lost=data is None)
        if formula is not None:
            arguments["formula"] = update_formula(fitted.design.expanded, formula)
        call = fitted.call.updated(arguments)
        if data is None:
            return carry_out(call, fitted.data, scope, lost)
        data = as_frame(data).copy()
        for name in {"calibration", "folds"} - arguments.keys():
            value = carried_over(getattr(call, name), fitted.data.index, data.index, name)
            call = replace(call, **{name: value})
        return carry_out(call, data, scope)

    def confidence_distribution(self, term: str) -> Any:
        """The confidence distribution of a coefficient. It assumes that the model is right.

        Parameters
        ----------
        term : str
            A name in `params`.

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
        self._fitted.linear("`confidence_distribution`")
        names, inference = list(self.params.index), self._fitted.inference
        if term not in names:
            hint = did_you_mean(term, names) or f" They are {listing(names, most=10)}."
            raise ConformalError(f"{term!r} is not among the estimated coefficients.{hint}")
        place = names.index(term)
        return inference.law(inference.coefficients[place], inference.errors[place])

    @public
    def plot(
        self, x: Hashable | None = None, levels: Sequence[float] = (0.5, 0.8, 0.95), ax: Any = None
    ) -> Any:
        """Draw the data with nested bands along one predictor.

        Other predictors are held at their median or their commonest level.

        Parameters
        ----------
        x : str, optional
            By default, the first numeric predictor.
        levels : sequence of float, default (0.5, 0.8, 0.95)
        ax : Axes, optional

        Returns
        -------
        Axes

        Examples
        --------
        >>> cs.conformal("y ~ z", cs.designs.linear.draw(200, seed=1)).plot().get_xlabel()
        'z'
        """
        return plot_along(self, x, levels, ax)

    @public
    def homeostasis(
        self, newdata: Any = None, reference: Any = None, level: float = 0.95
    ) -> Homeostasis:
        """Explain, through bias and shift, why the intervals will or will not cover new rows.

        Parameters
        ----------
        newdata : DataFrame, optional
            Predictors of the new rows; responses are not needed. By default, the fitted rows.
        reference : str or callable, optional
            What stands for the true mean: a formula, fitted on all rows with the fit's family,
            or a function from a DataFrame to means. ``"y ~ ."`` takes all columns, and
            ``". ~ . + x"`` adds to the fit's terms. By default, the fit's formula with natural
            splines of its numeric predictors, which cannot reveal an omitted variable.
        level : float, default 0.95

        Returns
        -------
        Homeostasis

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1))
        >>> new = cs.designs.linear.draw(300, seed=2, shifted=True)
        >>> fit.homeostasis(new, reference="y ~ z + w").verdict
        'unprotected'
        """
        frame = None if newdata is None else as_frame(newdata, "newdata")
        return diagnose(self._fitted, frame, reference, miscoverage(level))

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
        """Recalibrate a split fit for another population.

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
            those of a one-sided formula. It needs `target`.
        seed : int or Generator, optional
            For cross-fitting. By default, the fit's seed.

        Returns
        -------
        ShiftedFit

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
        >>> round(fit.under_shift(rho=0.01).inflated_level(0.9), 4)
        0.9371
        """
        return shift(self._fitted, target, ratio, rho, divergence, debias, seed)

    def _state(self) -> dict[str, Any]:
        return self._fitted.state()

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "ConformalFit":
        return cls(Fitted.from_state(state))
