"""What a fit says of its terms."""

import copy
from functools import cached_property
from typing import Any

import pandas as pd

from conformal_stats.core.learners.inference import statsmodels_results
from conformal_stats.errors import ConformalError, did_you_mean, listing
from conformal_stats.model.source import HasSource


class Terms(HasSource):
    @property
    def params(self) -> pd.Series:
        """The coefficients, by term and in the user's units. Aliased columns are left out."""
        fitted = self._fitted
        learner = fitted.linear("`params`")
        values = learner.basis.to_coefficients() @ learner.coordinates
        return pd.Series(values, fitted.names(learner.basis.kept), name="estimate")

    @cached_property
    def model(self) -> Any:
        """The learner's statsmodels results, or a copy of the fitted estimator if one was given.

        For split, it has seen only the fitting rows. A least squares model holds the response
        less any offset.
        """
        fitted, method = self._fitted, self._fitted.calibration
        learner, rows = fitted.fit, fitted.fitting.rows
        if not fitted.is_linear:
            return copy.deepcopy(fitted.learner.saved(learner))
        learner = fitted.linear("`model`")
        index, kept = fitted.cases.labels[method.fitting], learner.basis.kept
        response = pd.Series(method.y[method.fitting], index, name=fitted.response)
        design = pd.DataFrame(rows.x[:, kept], index, fitted.names(kept))
        return statsmodels_results(fitted.inference, rows, response, design)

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
