"""A family of responses with its link, and the table of families."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.support import Support
from conformal_stats.core.rows import Rows
from conformal_stats.registry import Registry

# Keeps a variance positive where a mean reaches the edge of the support.
EDGE = 1e-100
_LARGEST_LOG = 200.0
# How far apart two values can be by rounding alone, as a share of their size. A link magnifies
# rounding, and an iterated fit adds its own.
_ARITHMETIC_PRECISION = 32 * float(np.finfo(float).eps)
_ITERATED_PRECISION = 1e-12
# Covers the nudge that keeps discrete fits finite.
_BETWEEN_COUNTS = 1e-9

FAMILIES: Registry["Family"] = Registry("family", ("gaussian", "poisson", "binomial"))


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family with its link. Its variance function is μ^power (1 + excess μ).

    `link` names a statsmodels link class. The response lies from `lowest` to `highest`.
    """

    name: str
    link: str = "Log"
    link_parameter: float | None = None
    power: float = 0.0
    excess: float = 0.0
    learns_excess: bool = False
    lowest: float = 0.0
    highest: float = np.inf

    statsmodels_class: ClassVar[str]
    # The link under which the observed and the expected information are the same.
    canonical_link: ClassVar[str | None] = None
    # How the formula's response is coded as numbers.
    response_kind: ClassVar[str] = "numeric"
    discrete: ClassVar[bool] = False
    has_labels: ClassVar[bool] = False
    is_binomial: ClassVar[bool] = False
    # If so, its default sets are symmetric and hold the value nearest the fit. Otherwise they
    # are equal-tailed and hold the median.
    sets_about_fit: ClassVar[bool] = False
    default_score: ClassVar[str] = "pearson"
    # The arguments of a call that it uses.
    arguments: ClassVar[tuple[str, ...]] = ()
    # What sends a fitted mean to the edge of the support.
    cause_of_edge: ClassVar[str] = "a group with only zeros"
    # A family to suggest where this one covers unevenly.
    wider_family: ClassVar[str | None] = None

    def for_arguments(self, arguments: Mapping[str, Any]) -> "Family":
        """The family that serves a call with these arguments. Raise if they do not suit it."""
        return self

    def for_labels(self, labels: tuple[Any, ...] | None) -> "Family":
        """The family once the response's labels are known."""
        return self

    def describe(self, fitted: "Family") -> str:
        """A line for summaries. `fitted` holds what was learned of the family."""
        return f"{self.name}, {self.link.lower()} link"

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        """Mark the responses that the family cannot produce, and say what it needs."""
        return y < self.lowest, "numbers that are not negative"

    def support(self, magnitude: float, rows: Rows) -> Support:
        """Where these rows' responses lie. `magnitude` is the size of a mean's summands."""
        precision = _ARITHMETIC_PRECISION if self.is_least_squares else _ITERATED_PRECISION
        floor = _BETWEEN_COUNTS if self.discrete else 1e-300
        if self.link == "Identity":
            floor += precision * magnitude
        return Support(self.lowest, self.highest, self.discrete, precision, floor)

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        """The textbook distribution of a response, as a frozen scipy distribution.

        By default it is the gamma distribution with the family's mean and variance.
        """
        from scipy import stats

        mean = np.maximum(mean, EDGE)
        spread = scale * self.variance(mean) / mean
        return stats.gamma(mean / spread, scale=spread)

    def quantile(self, probability: float, mean: Floats, scale: Floats | float) -> Floats:
        """A quantile of `law`. scipy has none for huge counts or no spread, where it is normal."""
        from scipy.special import ndtri

        with np.errstate(all="ignore"):
            exact = self.law(mean, scale).ppf(probability)
            normal = mean + ndtri(probability) * np.sqrt(scale * self.variance(mean) + 1e-300)
        if self.discrete:
            normal = np.round(normal)
        return np.maximum(np.where(np.isnan(exact), normal, exact), self.lowest)

    def held_at(self, excess: float) -> Self:
        """The same family with its dispersion fixed."""
        return replace(self, excess=float(excess), learns_excess=False)

    @property
    def is_least_squares(self) -> bool:
        return self.power == 0 and self.link == "Identity"

    @property
    def is_canonical(self) -> bool:
        return self.link == self.canonical_link

    @property
    def has_power_link(self) -> bool:
        """Whether the linear predictor carries the units of the response."""
        return hasattr(self.link_object, "power")

    @cached_property
    def link_object(self) -> Any:
        from statsmodels.genmod.families import links

        link_class = getattr(links, self.link)
        return link_class() if self.link_parameter is None else link_class(self.link_parameter)

    def statsmodels_options(self) -> dict[str, float]:
        """What its statsmodels class takes beside the link."""
        return {}

    def to_statsmodels(self) -> Any:
        from statsmodels.genmod import families

        family_class = getattr(families, self.statsmodels_class)
        return family_class(link=self.link_object, check_link=False, **self.statsmodels_options())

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
        if self.link == "Identity":
            return np.ones_like(eta)
        if self.link == "Log":
            return self.mean(eta)
        with np.errstate(all="ignore"):
            return np.nan_to_num(self.link_object.inverse_deriv(self._in_domain(eta)))

    def _in_domain(self, eta: Floats) -> Floats:
        return np.maximum(eta, 1e-30) if self.has_power_link else eta

    def variance(self, mean: Floats, excess: Floats | float | None = None) -> Floats:
        if self.power == 0:
            return np.ones_like(mean)
        if excess is None:
            excess = self.excess
        mean = np.clip(mean, EDGE, self.highest * (1 - 1e-16))
        base = mean if self.power == 1 else mean**self.power
        return base * (1 + excess * mean) if np.any(excess) else base

    def variance_slope(self, mean: Floats) -> Floats:
        mean = np.clip(mean, EDGE, self.highest)
        return mean ** (self.power - 1) * (self.power + self.excess * (self.power + 1) * mean)
