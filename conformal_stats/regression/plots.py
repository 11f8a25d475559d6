"""The plots of a fit."""

from collections.abc import Hashable, Sequence
from typing import Any

from conformal_stats.errors import public
from conformal_stats.prediction.predictor import Predictor
from conformal_stats.regression.along import plot_along


class Plots(Predictor):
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
