"""The families, in one table: support, variance, link and textbook law."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.errors import ConformalError, check_choice

# Keeps a variance positive where a mean reaches the edge of the support.
_EDGE = 1e-100
_LARGEST_LOG = 200.0


@dataclass(frozen=True)
class Family:
    """A family with its link. Its variance function is μ^power (1 + excess μ).

    The negative binomial's dispersion is its `excess`. `link` names a statsmodels link class.
    """

    name: str
    statsmodels_class: str
    link: str
    power: float
    lowest: float
    highest: float = np.inf
    discrete: bool = False
    excess: float = 0.0
    learns_excess: bool = False
    link_parameter: float | None = None

    @property
    def is_binomial(self) -> bool:
        return self.name == "binomial"

    @property
    def is_least_squares(self) -> bool:
        return self.name == "gaussian" and self.link == "Identity"

    @property
    def is_canonical(self) -> bool:
        return (self.name, self.link) in {("poisson", "Log"), ("binomial", "Logit")}

    @property
    def has_power_link(self) -> bool:
        """Whether the linear predictor carries the units of the response."""
        return hasattr(self.link_object, "power")

    @cached_property
    def link_object(self) -> Any:
        from statsmodels.genmod.families import links

        parameters = () if self.link_parameter is None else (self.link_parameter,)
        return getattr(links, self.link)(*parameters)

    def to_statsmodels(self) -> Any:
        from statsmodels.genmod import families

        extra = {
            # statsmodels divides by alpha.
            "negative_binomial": {"alpha": max(self.excess, 1e-8)},
            "tweedie": {"var_power": self.power},
        }.get(self.name, {})
        return getattr(families, self.statsmodels_class)(
            link=self.link_object, check_link=False, **extra
        )

    def held_at(self, excess: float) -> "Family":
        """The same family with its dispersion fixed."""
        return replace(self, excess=float(excess), learns_excess=False)

    def mean(self, eta: Floats) -> Floats:
        """The inverse link, finite and monotone wherever a new row may fall."""
        if self.link == "Identity":
            return eta
        if self.link == "Log":
            mean = np.clip(eta, -_LARGEST_LOG, _LARGEST_LOG)
            return np.exp(mean, out=mean)
        with np.errstate(over="ignore", divide="ignore"):
            return self.link_object.inverse(self._in_domain(eta))

    def slope(self, eta: Floats) -> Floats:
        """The derivative of the mean with respect to the linear predictor."""
        if self.link in ("Identity", "Log"):
            return self.mean(eta) if self.link == "Log" else np.ones_like(eta)
        with np.errstate(all="ignore"):
            return np.nan_to_num(self.link_object.inverse_deriv(self._in_domain(eta)))

    def _in_domain(self, eta: Floats) -> Floats:
        return np.maximum(eta, 1e-30) if self.has_power_link else eta

    def variance(self, mean: Floats, excess: Floats | float | None = None) -> Floats:
        if self.power == 0:
            return np.ones_like(mean)
        excess = self.excess if excess is None else excess
        mean = np.clip(mean, _EDGE, self.highest * (1 - 1e-16))
        base = mean if self.power == 1 else mean**self.power
        return base * (1 + excess * mean) if np.any(excess) else base

    def variance_slope(self, mean: Floats) -> Floats:
        mean = np.clip(mean, _EDGE, self.highest)
        return mean ** (self.power - 1) * (self.power + self.excess * (self.power + 1) * mean)

    def impossible(self, y: Floats) -> tuple[Mask, str]:
        """Mark the responses that the family cannot produce, and say what it needs."""
        if self.discrete:
            return (y < 0) | (y != np.floor(y)), "whole numbers that are not negative"
        if self.power >= 2:
            return y <= 0, "positive numbers"
        return y < self.lowest, "numbers that are not negative"

    def quantile(self, probability: float, mean: Floats, scale: Floats | float) -> Floats:
        """A quantile of `law`. scipy has none for huge counts or no spread, where it is normal."""
        from scipy.special import ndtri

        with np.errstate(all="ignore"):
            exact = self.law(mean, scale).ppf(probability)
            normal = mean + ndtri(probability) * np.sqrt(scale * self.variance(mean) + 1e-300)
        normal = np.round(normal) if self.discrete else normal
        return np.maximum(np.where(np.isnan(exact), normal, exact), self.lowest)

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        """The textbook distribution of a response, as a frozen scipy distribution."""
        from scipy import stats

        if self.name == "gaussian":
            return stats.norm(mean, np.sqrt(scale))
        mean = np.clip(mean, _EDGE, self.highest)
        if self.is_binomial:
            return stats.bernoulli(mean)
        if self.discrete and self.excess > 1e-8:
            return stats.nbinom(1 / self.excess, 1 / (1 + self.excess * mean))
        if self.discrete:
            return stats.poisson(mean)
        if self.name == "inverse_gaussian":
            return stats.invgauss(mean * scale, scale=1 / scale)
        # Exact for the gamma family, and matched in two moments for Tweedie.
        spread = scale * self.variance(mean) / mean
        return stats.gamma(mean / spread, scale=spread)


FAMILIES = {
    family.name: family
    for family in (
        Family("gaussian", "Gaussian", "Identity", power=0, lowest=-np.inf),
        Family("poisson", "Poisson", "Log", power=1, lowest=0, discrete=True),
        Family("binomial", "Binomial", "Logit", 1, lowest=0, highest=1, discrete=True, excess=-1),
        Family(
            "negative_binomial", "NegativeBinomial", "Log", 1, 0, discrete=True, learns_excess=True
        ),
        Family("gamma", "Gamma", "Log", power=2, lowest=0),
        Family("inverse_gaussian", "InverseGaussian", "Log", power=3, lowest=0),
        Family("tweedie", "Tweedie", "Log", power=1.5, lowest=0),
    )
}

# Subclasses come before their parents.
_LINKS = (
    *("Identity", "Sqrt", "InversePower", "InverseSquared", "Power", "Log", "LogC"),
    *("Probit", "Cauchy", "CLogLog", "LogLog", "Logit", "NegativeBinomial"),
)


def resolve_family(family: Any) -> Family:
    """Turn a name, or a statsmodels family with its link, into a `Family`."""
    if isinstance(family, Family):
        return family
    if isinstance(family, type) and hasattr(family, "safe_links"):
        family = family()
    kinds = {entry.statsmodels_class: entry for entry in FAMILIES.values()}
    if type(family).__name__ not in kinds:
        return FAMILIES[check_choice("family", family, list(FAMILIES)[:5])]

    from statsmodels.genmod.families import links

    base, link = kinds[type(family).__name__], family.link
    name = next((name for name in _LINKS if isinstance(link, getattr(links, name))), None)
    custom_cdf = name == "Logit" and isinstance(link, links.CDFLink)
    if name is None or custom_cdf or type(link).__module__ != links.__name__:
        raise ConformalError(
            f"The link {type(link).__name__} of `family` is not supported. "
            f"Use one of statsmodels' own: {', '.join(_LINKS)}."
        )
    parameter = {"Power": "power", "NegativeBinomial": "alpha"}.get(name)
    return replace(
        base,
        link=name,
        link_parameter=float(getattr(link, parameter)) if parameter else None,
        power=float(getattr(family, "var_power", base.power)),
        excess=float(getattr(family, "alpha", base.excess)),
        learns_excess=False,
    )
