"""A family of responses: its support, link and variance, and how users name it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.choices import Registry
from conformal_stats.core.laws.base import Law
from conformal_stats.core.maps import PerRow
from conformal_stats.core.ranks import Side
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError

# --------------------------------------------------------------------------------------------------
# Where a response can lie, and when two values count as tied.

# Counting takes in slightly more than a bound does, so that a bound lies in its own set.
COUNTING_MARGIN = 1.25


def read_bounds(bounds: Any) -> tuple[float, float]:
    """The two numbers of `bounds`, where None stands for no limit."""
    if isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2:
        lowest = -np.inf if bounds[0] is None else bounds[0]
        highest = np.inf if bounds[1] is None else bounds[1]
        if isinstance(lowest, Real) and isinstance(highest, Real) and lowest < highest:
            return float(lowest), float(highest)
    raise ConformalError(
        f"bounds={bounds!r} is not valid. Give the least and then the greatest possible response, "
        "with None for no limit, as in bounds=(0, None)."
    )


@dataclass(frozen=True, eq=False)
class Support(PerRow):
    """The support of some rows' responses. Its upper end may differ by row.

    Values tie within `floor` + `precision` · (their size).
    """

    lowest: float
    highest: float | Floats
    discrete: bool
    precision: float
    floor: float

    def tolerance(self, values: Floats, centre: Floats) -> Floats:
        sizes = np.abs(values)
        sizes += np.abs(centre)
        # A finite tolerance keeps ∞ − tolerance defined.
        np.minimum(sizes, 1e300, out=sizes)
        sizes *= self.precision
        sizes += self.floor
        return sizes

    def clip(self, values: Floats) -> Floats:
        if self.lowest == -np.inf and np.all(self.highest == np.inf):
            return values
        return np.clip(values, self.lowest, self.highest)

    def nearest(self, values: Floats, centre: Floats) -> Floats:
        """The nearest point of the support. Halves round up."""
        if self.discrete:
            values = np.floor(values + 0.5 + self.tolerance(values, centre))
        return self.clip(values)

    def just_past(self, values: Floats, centre: Floats) -> Floats:
        """A limit under which lie the atoms whose nearest possible response is at most a value."""
        if not self.discrete:
            return values + COUNTING_MARGIN * self.tolerance(values, centre)
        edges = np.floor(values) + 0.5
        return edges - COUNTING_MARGIN * self.tolerance(edges, centre)

    def outward(self, bound: Floats, side: Side, centre: Floats) -> Floats:
        """Move a bound outward to take in its ties, and then inward to a whole number."""
        bound = bound + side * self.tolerance(bound, centre)
        if not self.discrete:
            return bound
        whole = np.ceil(bound) if side is Side.LOWER else np.floor(bound)
        # Adding 0 turns −0 into 0.
        return whole + 0.0


# --------------------------------------------------------------------------------------------------
# A family of responses with its link, and the table of families.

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
    """A family with its link. Its variance function is μ^power (1 + dispersion · μ).

    `link` names a statsmodels link class. The response lies from `lowest` to `highest`.
    """

    name: str
    link: str = "Log"
    link_parameter: float | None = None
    power: float = 0.0
    dispersion: float = 0.0
    learns_dispersion: bool = False
    lowest: float = 0.0
    highest: float = np.inf
    # Whether its tests are scaled by Pearson's dispersion, as in R's quasi families.
    is_quasi: bool = False
    # The user's own limits on a continuous response.
    bounds: tuple[float, float] = (-np.inf, np.inf)

    statsmodels_class: ClassVar[str]
    # The link under which the observed and the expected information are the same.
    canonical_link: ClassVar[str | None] = None
    # How the formula's response is coded as numbers.
    response_kind: ClassVar[str] = "numeric"
    discrete: ClassVar[bool] = False
    has_labels: ClassVar[bool] = False
    # Whether a prediction is the code of the likeliest label, and not a mean.
    fit_is_label: ClassVar[bool] = False
    is_ordered: ClassVar[bool] = True
    # Whether a fit gives a mean, of which the variance is a function.
    has_variance: ClassVar[bool] = True
    # Whether it is a time that may be censored, so that rows have the role "events".
    is_censored: ClassVar[bool] = False
    # Whether it is a count that has no ceiling.
    is_count: ClassVar[bool] = False
    # If so, its default sets are symmetric and hold the value nearest the fit. Otherwise they
    # are equal-tailed and hold the median.
    sets_about_fit: ClassVar[bool] = False
    default_score: ClassVar[str] = "pearson"
    # The kind of law in which the quantile score places a response.
    law_type: ClassVar[type[Law] | None] = None
    # Whether that law's dispersion is the family's own `dispersion`, and not learned beside it.
    fits_dispersion: ClassVar[bool] = False
    # The arguments of a call that it uses.
    arguments: ClassVar[tuple[str, ...]] = ("bounds",)
    # What sends a fitted mean to the edge of the support.
    cause_of_edge: ClassVar[str] = "a group with only zeros"
    # A family to suggest where this one covers unevenly.
    wider_family: ClassVar[str | None] = None

    @property
    def has_baseline_hazard(self) -> bool:
        """Whether it is a time whose hazard has a free form, as in Cox's model."""
        return False

    def for_arguments(self, arguments: Mapping[str, Any]) -> "Family":
        """The family that serves a call with these arguments."""
        if "bounds" not in arguments or self.discrete:
            return self
        return replace(self, bounds=read_bounds(arguments["bounds"]))

    def for_labels(self, labels: tuple[Any, ...] | None) -> "Family":
        """The family once the response's labels are known."""
        return self

    def describe(self, fitted: "Family") -> str:
        """A line for summaries. `fitted` holds what was learned of the family."""
        return f"{self.name}, {self.link.lower()} link"

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        """Mark the responses that the family cannot produce, and say what it needs."""
        is_outside = (y < self.bounds[0]) | (y > self.bounds[1])
        if is_outside.any():
            return (
                is_outside,
                f"numbers within the `bounds` {self.bounds[0]:g} and {self.bounds[1]:g}",
            )
        return y < self.lowest, "numbers that are not negative"

    def support(self, magnitude: float, rows: Rows) -> Support:
        """Where these rows' responses lie. `magnitude` is the size of a mean's summands."""
        precision = _ARITHMETIC_PRECISION if self.is_least_squares else _ITERATED_PRECISION
        floor = _BETWEEN_COUNTS if self.discrete else 1e-300
        if self.link == "Identity":
            floor += precision * magnitude
        lowest = max(self.lowest, self.bounds[0])
        highest = min(self.highest, self.bounds[1])
        return Support(lowest, highest, self.discrete, precision, floor)

    def completed(self, rows: Rows) -> Rows:
        """Rows as they were read, with whatever the family derives from their roles."""
        return rows

    def as_glm(self, rows: Rows, y: Floats) -> tuple[Rows, Floats]:
        """Rows and responses as a learner takes them, such as proportions for successes."""
        sampling = rows.roles.get("sampling")
        if sampling is None:
            return rows, y
        return replace(rows.with_roles(sampling=None), weights=rows.weighted(sampling)), y

    def expected(self, mean: Floats, rows: Rows) -> Floats:
        """The expected response of rows to which a learner gives these means."""
        return mean

    def working_law(self, mean: Floats, rows: Rows) -> Law:
        """The law of the quantile score around fitted means, as yet with no dispersion or floor."""
        raise NotImplementedError

    @property
    def has_working_law(self) -> bool:
        return self.law_type is not None

    @property
    def has_dispersion(self) -> bool:
        """Whether its working law has a dispersion."""
        return self.law_type is not None and self.law_type.has_dispersion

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

    def log_likelihood(self, rows: Rows, y: Floats, mean: Floats, deviance: float) -> float:
        """As R's `logLik` has it, with any scale estimated by the mean deviance."""
        weights = rows.weighted(np.ones(len(y)))
        law = self.law(mean, deviance / weights.sum())
        return float(weights @ (law.logpmf(y) if self.discrete else law.logpdf(y)))

    def held_at(self, dispersion: float) -> Self:
        """The same family with its dispersion fixed."""
        return replace(self, dispersion=float(dispersion), learns_dispersion=False)

    @property
    def is_least_squares(self) -> bool:
        return self.power == 0 and self.link == "Identity"

    @property
    def has_free_scale(self) -> bool:
        """Whether the errors' scale is estimated, so that tests are t and F tests, as in R."""
        return self.is_quasi or not self.discrete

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

    def variance(self, mean: Floats, dispersion: Floats | float | None = None) -> Floats:
        if self.power == 0:
            return np.ones_like(mean)
        if dispersion is None:
            dispersion = self.dispersion
        mean = np.clip(mean, EDGE, self.highest * (1 - 1e-16))
        base = mean if self.power == 1 else mean**self.power
        if not np.any(dispersion):
            return base
        variance = dispersion * mean
        variance += 1
        variance *= base
        return variance

    def variance_slope(self, mean: Floats) -> Floats:
        mean = np.clip(mean, EDGE, self.highest)
        return mean ** (self.power - 1) * (self.power + self.dispersion * (self.power + 1) * mean)


# --------------------------------------------------------------------------------------------------
# From what a user gives as `family` to a `Family`.

# statsmodels' link classes, with subclasses before their parents.
_LINKS = (
    "Identity",
    "Sqrt",
    "InversePower",
    "InverseSquared",
    "Power",
    "Log",
    "LogC",
    "Probit",
    "Cauchy",
    "CLogLog",
    "LogLog",
    "Logit",
    "NegativeBinomial",
)
_LINK_PARAMETERS = {"Power": "power", "NegativeBinomial": "alpha"}


def resolve_family(family: Any) -> Family:
    """Turn a name, or a statsmodels family with its link, into a `Family`."""
    if isinstance(family, Family):
        return family
    if isinstance(family, type) and hasattr(family, "safe_links"):
        family = family()
    for known in FAMILIES.values():
        if known.statsmodels_class == type(family).__name__:
            return _with_settings_of(known, family)
    return FAMILIES.named(family)


def _with_settings_of(known: Family, given: Any) -> Family:
    link = _name_of_link(given.link)
    parameter = _LINK_PARAMETERS.get(link)
    return replace(
        known,
        link=link,
        link_parameter=float(getattr(given.link, parameter)) if parameter else None,
        power=float(getattr(given, "var_power", known.power)),
        dispersion=float(getattr(given, "alpha", known.dispersion)),
        learns_dispersion=False,
    )


def _name_of_link(link: Any) -> str:
    from statsmodels.genmod.families import links

    name = next((name for name in _LINKS if isinstance(link, getattr(links, name))), None)
    has_own_cdf = name == "Logit" and isinstance(link, links.CDFLink)
    if name is None or has_own_cdf or type(link).__module__ != links.__name__:
        raise ConformalError(
            f"The link {type(link).__name__} of `family` is not supported. "
            f"Use one of statsmodels' own: {', '.join(_LINKS)}."
        )
    return name
