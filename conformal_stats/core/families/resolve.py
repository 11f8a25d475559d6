"""From what a user gives as `family` to a `Family`."""

from dataclasses import replace
from typing import Any

from conformal_stats.core.families.family import FAMILIES, Family
from conformal_stats.errors import ConformalError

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
