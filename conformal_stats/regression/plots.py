"""The plots of a fit."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from conformal_stats.core.ranks import miscoverage
from conformal_stats.display import canvas
from conformal_stats.display.checks import draw_scores
from conformal_stats.errors import ConformalError, check_flags, public
from conformal_stats.prediction.intervals import named_levels, warned_bounds
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import Units
from conformal_stats.reading.roles import check_column_name
from conformal_stats.regression import held_out
from conformal_stats.regression.along import chosen_predictor, panels_of, plot_along
from conformal_stats.regression.survival import plot_calibration, plot_curves

_BINS = 10


class Plots(CanPredict):
    """Pictures of a fit against its data."""

    @public
    def plot(
        self,
        x: Hashable | None = None,
        levels: Sequence[float] = (0.5, 0.8, 0.95),
        ax: Any = None,
        *,
        by: Hashable | None = None,
        confidence: bool = False,
        at: Mapping[Hashable, Any] | None = None,
        back_transform: bool = False,
    ) -> Any:
        """Draw the data with nested bands along one predictor.

        Other predictors are held fixed, and a caption names their values. Each calibration row is
        then moved there: it is drawn at the response that would have its held-out score. So a 95%
        band holds about 95% of the points. For labels, shading shows which are in each set. A
        survival fit gets curves at a few values of the predictor, and a line at each level.

        Parameters
        ----------
        x : str, optional
            By default, the first numeric predictor. For the grouping of a random term, such as
            "g" or "a:b", the levels are sorted by their fit.
        levels : sequence of float, default (0.5, 0.8, 0.95)
        ax : Axes, optional
            With `by`, one for each panel.
        by : str, optional
            A panel for each level of this predictor, with its own points. A mixed fit gets the
            population's curve in place of bands, with the data and the curve of each level of a
            grouping. `by` can name that grouping.
        confidence : bool, default False
            Add the model's band for the mean, at the highest of the `levels`.
        at : dict, optional
            Values for other predictors. By default, their median or their commonest level.
        back_transform : bool, default False
            Draw in the units of the response's column.

        Returns
        -------
        Axes
            An array of them, if `by` gives panels.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> fit.plot("z", at={"w": 0.5}).get_title()
        'Points are moved to w=0.5'
        """
        fitted = self._fitted
        alphas = list(named_levels(levels).values())
        check_column_name("by", by)
        check_flags(back_transform=back_transform)
        if not isinstance(confidence, bool | np.bool_):
            raise ConformalError(
                f"confidence={confidence!r} is not valid. Give True, and set its level in `levels`."
            )
        if not fitted.family.is_censored:
            if confidence:
                fitted.check_question("means")
            units = Units.of(fitted, back_transform)
            return plot_along(fitted, x, alphas, at, units, ax, by=by, confidence=confidence)
        if confidence:
            raise ConformalError(
                "confidence=True does not combine with survival curves. For the limits of times "
                "or of hazard ratios, plot the table of means()."
            )
        if by is None:
            return plot_curves(self._source, x, alphas, at, ax)
        x = chosen_predictor(fitted, x, by)
        parts = panels_of(fitted, by, x, at)
        axes = canvas.panels(ax, len(parts), sharex=True, sharey=True)
        for part, panel in zip(parts, axes, strict=True):
            plot_curves(self._source, x, alphas, part.at | dict(at or {}), panel)
        return axes

    @public
    def plot_scores(self, level: float = 0.95, ax: Any = None) -> Any:
        """Draw the held-out scores against the fit and the normal law, and coverage along the fit.

        A trend or a funnel in the first panel makes the coverage in the third uneven. The second
        shows how far a classical interval is from being right; conformal ones do not need it.
        For labels it is a calibration plot: how often each occurs, against its probability. A
        survival fit's mean curves are set against Kaplan–Meier's, in thirds of its fitted median.

        Parameters
        ----------
        level : float, default 0.95
        ax : array of Axes, optional
            Three of them.

        Returns
        -------
        array of Axes

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(200, seed=1))
        >>> [panel.get_ylabel() for panel in fit.plot_scores()]
        ['held-out score', 'held-out score', 'coverage']
        """
        fitted = self._fitted
        alpha = miscoverage(level)
        if fitted.family.is_censored:
            return plot_calibration(self._source, ax)
        bounds = warned_bounds(fitted, fitted.distribution(None), fitted.scored, alpha)
        values = held_out.fitted_values(fitted)
        groups = held_out.along_the_fit(fitted, values, _BINS)
        table = held_out.coverage_table(fitted, bounds, groups, fit=values)
        labels = fitted.design.labels if fitted.family.fit_is_label else None
        scores = fitted.rule.scores(alpha)
        calibration = held_out.calibration_of_labels(fitted, _BINS)
        return draw_scores(values, scores, table, level, fitted.response, labels, calibration, ax)
