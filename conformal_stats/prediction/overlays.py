"""Several distributions in one picture: ours, and frozen ones from scipy."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from conformal_stats.core.ranks import miscoverage
from conformal_stats.display.curves import Curve, draw_overlay, draw_sets
from conformal_stats.errors import ConformalError, public
from conformal_stats.prediction.distribution import PredictiveDistribution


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
        ours = isinstance(each, PredictiveDistribution)
        if not (len(each) == 1 if ours else hasattr(each, "ppf") and np.size(each.ppf(0.5)) == 1):
            raise ConformalError(
                f"{name!r} must be one distribution: a single row, such as dist[0], or a frozen "
                "scipy distribution."
            )
        curves[name] = each._drawn(alpha) if ours else _of_scipy(each, alpha)
    return curves


def _of_scipy(law: Any, alpha: Fraction | None) -> Curve:
    def quantile(p: float) -> float:
        return float(np.ravel(law.ppf(p))[0])

    discrete, low, high = hasattr(law, "pmf"), quantile(0.0005), quantile(0.9995)
    if discrete:
        y = np.arange(low, high + 1, np.ceil((high - low + 1) / 800))
    else:
        y = np.sort(np.append(np.linspace(low, high, 600), quantile(0.5)))
    pv = np.minimum(1, 2 * np.minimum(law.cdf(y), law.sf(y - discrete)))
    curve = Curve(y, pv, discrete, np.nan, np.nan, quantile(0.5))
    if alpha is None:
        return curve
    return replace(curve, lower=quantile(float(alpha / 2)), upper=quantile(float(1 - alpha / 2)))
