"""Several distributions in one picture: ours, and frozen ones from scipy."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from conformal_stats.core.ranks import miscoverage
from conformal_stats.display.curves import Curve, MarkedSet, draw_overlay, draw_sets
from conformal_stats.errors import ConformalError, public
from conformal_stats.prediction.distribution import PredictiveDistribution, predicted_rows_of


@public
def plot_curves(distributions: Mapping[Any, Any], ax: Any = None) -> Any:
    """Overlay predictive curves, or confidence curves.

    Parameters
    ----------
    distributions : dict
        Maps each name to a `PredictiveDistribution` of one row, or to a frozen scipy
        distribution, such as an oracle or a confidence distribution.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> design = cs.designs.linear
    >>> fit, new = cs.conformal("y ~ z", design.draw(200, seed=1)), design.draw(1, seed=2)
    >>> ax = cs.plot_curves({"y ~ z": fit.distribution(new), "oracle": design.oracle(new)})
    >>> len(ax.lines)
    2
    """
    return draw_overlay(_curves(distributions, None), ax)


@public
def plot_intervals(distributions: Mapping[Any, Any], level: float = 0.95, ax: Any = None) -> Any:
    """Stack the equal-tailed sets of several distributions.

    Parameters
    ----------
    distributions : dict
        As in `plot_curves`.
    level : float, default 0.95
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> design = cs.designs.linear
    >>> fit, new = cs.conformal("y ~ z", design.draw(200, seed=1)), design.draw(1, seed=2)
    >>> ax = cs.plot_intervals({"y ~ z": fit.distribution(new), "oracle": design.oracle(new)})
    >>> ax.get_title()
    '95% sets, with their medians'
    """
    return draw_sets(_curves(distributions, miscoverage(level)), level, ax)


def _curves(distributions: Mapping[Any, Any], alpha: Fraction | None) -> dict[Any, Curve]:
    if not isinstance(distributions, Mapping) or not distributions:
        raise ConformalError('`distributions` must be a dict of names, such as {"mine": dist[0]}.')
    curves = {}
    for name, each in distributions.items():
        if isinstance(each, PredictiveDistribution) and len(each) == 1:
            curves[name] = predicted_rows_of(each).curve(alpha)
        elif hasattr(each, "ppf") and np.size(each.ppf(0.5)) == 1:
            curves[name] = _scipy_curve(each, alpha)
        else:
            raise ConformalError(
                f"{name!r} must be one distribution: a single row, such as dist[0], or a frozen "
                "scipy distribution."
            )
    return curves


def _scipy_curve(law: Any, alpha: Fraction | None) -> Curve:
    def quantile(probability: Fraction | float) -> float:
        return float(np.ravel(law.ppf(float(probability)))[0])

    discrete = hasattr(law, "pmf")
    low = quantile(0.0005)
    high = quantile(0.9995)
    median = quantile(0.5)
    if discrete:
        y = np.arange(low, high + 1, np.ceil((high - low + 1) / 800))
        at_or_above = law.sf(y - 1)
    else:
        y = np.sort(np.append(np.linspace(low, high, 600), median))
        at_or_above = law.sf(y)
    pv = np.minimum(1, 2 * np.minimum(law.cdf(y), at_or_above))
    marked = None
    if alpha is not None:
        lower = quantile(alpha / 2)
        upper = quantile(1 - alpha / 2)
        marked = MarkedSet(lower, upper, holds=(lower <= y) & (y <= upper))
    return Curve(y=y, pv=pv, discrete=discrete, centre=median, marked=marked)
