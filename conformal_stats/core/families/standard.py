"""The families that come with the package. Each registers itself."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, ClassVar

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import EDGE, FAMILIES, Family, Support
from conformal_stats.core.laws.base import Law
from conformal_stats.core.laws.counts import NegativeBinomialLaw, TwoPartLaw
from conformal_stats.core.laws.labels import BernoulliLaw, BetaBinomialLaw
from conformal_stats.core.laws.times import ExtremeValue, LogTimeErrors, Normal
from conformal_stats.core.rows import Rows

# --------------------------------------------------------------------------------------------------
# The Gaussian family: any number, with a variance that is free of the mean.


class Gaussian(Family):
    statsmodels_class = "Gaussian"
    wider_family = "gamma"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        return stats.norm(mean, np.sqrt(scale))

    def log_likelihood(self, rows: Rows, y: Floats, mean: Floats, deviance: float) -> float:
        variances = deviance / len(y) / rows.weighted(np.ones(len(y)))
        return float(self.law(mean, variances).logpdf(y).sum())


FAMILIES.register(Gaussian(name="gaussian", link="Identity", lowest=-np.inf))


# --------------------------------------------------------------------------------------------------
# The binomial family: one of two labels, coded 0 and 1, or successes out of trials.


class Binomial(Family):
    """A fit gives the probability that a trial succeeds."""

    statsmodels_class = "Binomial"
    canonical_link = "Logit"
    discrete = True
    default_score = "quantile"
    cause_of_edge = "separation"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        return stats.bernoulli(np.clip(mean, EDGE, 1))


class Trials(Binomial):
    """Successes out of each row's `trials`."""

    law_type = BetaBinomialLaw
    arguments = ("trials",)

    def describe(self, fitted: Family) -> str:
        return f"{super().describe(fitted)}, successes out of trials"

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        is_wrong = (y < 0) | (y != np.floor(y)) | (y > rows.roles["trials"])
        return is_wrong, "whole numbers from 0 to the number of trials"

    def support(self, magnitude: float, rows: Rows) -> Support:
        return replace(super().support(magnitude, rows), highest=rows.roles["trials"])

    def working_law(self, mean: Floats, rows: Rows) -> Law:
        return BetaBinomialLaw(mean * rows.roles["trials"], trials=rows.roles["trials"])

    def expected(self, mean: Floats, rows: Rows) -> Floats:
        return mean * rows.roles["trials"]

    def log_likelihood(self, rows: Rows, y: Floats, mean: Floats, deviance: float) -> float:
        from scipy import stats

        return float(stats.binom.logpmf(y, rows.roles["trials"], mean).sum())

    def as_glm(self, rows: Rows, y: Floats) -> tuple[Rows, Floats]:
        trials = rows.roles.get("trials")
        if trials is not None:
            rows = replace(rows.with_roles(trials=None), weights=trials)
            y = y / np.maximum(trials, 1)
        return super().as_glm(rows, y)


class Binary(Binomial):
    """One trial a row."""

    response_kind = "binary"
    has_labels = True
    sets_about_fit = True
    law_type = BernoulliLaw

    def for_arguments(self, arguments: Mapping[str, Any]) -> Family:
        if "trials" in arguments:
            settings = {field.name: getattr(self, field.name) for field in fields(self)}
            return Trials(**settings).for_arguments(arguments)
        return super().for_arguments(arguments)

    def working_law(self, mean: Floats, rows: Rows) -> Law:
        return BernoulliLaw(mean)


_BINOMIAL = FAMILIES.register(
    Binary(name="binomial", link="Logit", power=1, dispersion=-1, highest=1)
)
FAMILIES.register(replace(_BINOMIAL, name="quasibinomial", is_quasi=True))


# --------------------------------------------------------------------------------------------------
# Families for counts.

# A dispersion under this is the Poisson's 0. statsmodels and scipy both divide by it.
_LEAST_DISPERSION = 1e-8


class Counts(Family):
    """Whole numbers from 0 up."""

    discrete = True
    is_count = True
    default_score = "quantile"
    law_type = NegativeBinomialLaw

    def working_law(self, mean: Floats, rows: Rows) -> Law:
        return NegativeBinomialLaw(mean, weights=1.0 if rows.weights is None else rows.weights)

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        return (y < 0) | (y != np.floor(y)), "whole numbers that are not negative"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        mean = np.maximum(mean, EDGE)
        if self.dispersion <= _LEAST_DISPERSION:
            return stats.poisson(mean)
        return stats.nbinom(1 / self.dispersion, 1 / (1 + self.dispersion * mean))


class PoissonCounts(Counts):
    statsmodels_class = "Poisson"
    canonical_link = "Log"
    wider_family = "negative_binomial"


class NegativeBinomial(Counts):
    statsmodels_class = "NegativeBinomial"
    fits_dispersion = True

    def statsmodels_options(self) -> dict[str, float]:
        return {"alpha": max(self.dispersion, _LEAST_DISPERSION)}

    def describe(self, fitted: Family) -> str:
        source = "estimated" if self.learns_dispersion else "fixed"
        variance = f"variance mean + {fitted.dispersion:.4g} mean^2"
        return f"{super().describe(fitted)}, {variance} ({source})"


FAMILIES.register(PoissonCounts(name="poisson", power=1))
FAMILIES.register(PoissonCounts(name="quasipoisson", power=1, is_quasi=True))
FAMILIES.register(NegativeBinomial(name="negative_binomial", power=1, learns_dispersion=True))


# --------------------------------------------------------------------------------------------------
# Families for amounts, whose variance is a power of their mean.

# A gamma quantile is found by iteration, and ties with amounts that are within this share of it.
_QUANTILE_PRECISION = 1e-9


class Amounts(Family):
    """Numbers from 0 up. Only a power under 2 allows 0 itself."""

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        if self.power >= 2 and (y <= 0).any():
            return y <= 0, "positive numbers"
        return super().impossible(y, rows)


class Gamma(Amounts):
    statsmodels_class = "Gamma"


class InverseGaussian(Amounts):
    statsmodels_class = "InverseGaussian"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        return stats.invgauss(np.maximum(mean, EDGE) * scale, scale=1 / scale)


class Tweedie(Amounts):
    """Amounts with exact zeros, where the power is between 1 and 2."""

    statsmodels_class = "Tweedie"
    default_score = "quantile"
    law_type = TwoPartLaw

    @property
    def has_working_law(self) -> bool:
        return 1 < self.power < 2

    def completed(self, rows: Rows) -> Rows:
        """An amount over an exposure t is a sum, so its rate has the weight t."""
        if "exposure" not in rows.roles or not self.has_working_law:
            return rows
        return replace(rows, weights=rows.weighted(rows.roles["exposure"] ** (self.power - 1)))

    def support(self, magnitude: float, rows: Rows) -> Support:
        return replace(super().support(magnitude, rows), precision=_QUANTILE_PRECISION)

    def log_likelihood(self, rows: Rows, y: Floats, mean: Floats, deviance: float) -> float:
        # Its density is an infinite series, which R's `glm` does not sum either.
        return np.nan

    def describe(self, fitted: Family) -> str:
        return f"{super().describe(fitted)}, variance power {self.power:g}"

    def statsmodels_options(self) -> dict[str, float]:
        return {"var_power": self.power}


FAMILIES.register(Gamma(name="gamma", power=2))
FAMILIES.register(InverseGaussian(name="inverse_gaussian", power=3))
FAMILIES.register(Tweedie(name="tweedie", power=1.5))


# --------------------------------------------------------------------------------------------------
# Families for a response with several labels, which are coded 0, 1, and so on.


class Labels(Family):
    """A fit gives the probability of each label. `highest` is the last label's code."""

    discrete = True
    has_labels = True
    fit_is_label = True
    has_variance = False
    default_score = "quantile"
    cause_of_edge = "separation"

    def for_labels(self, labels: tuple[Any, ...] | None) -> Family:
        assert labels is not None
        return replace(self, highest=len(labels) - 1)


class Multinomial(Labels):
    statsmodels_class = "MNLogit"
    response_kind = "labels"
    is_ordered = False

    def describe(self, fitted: Family) -> str:
        return f"multinomial, {self.highest + 1:.0f} labels"


class Ordinal(Labels):
    statsmodels_class = "OrderedModel"
    response_kind = "ordered"

    def describe(self, fitted: Family) -> str:
        return f"ordinal, {self.highest + 1:.0f} labels, proportional odds"


FAMILIES.register(Multinomial(name="multinomial", link="Logit"))
FAMILIES.register(Ordinal(name="ordinal", link="Logit"))


# --------------------------------------------------------------------------------------------------
# Families for the time to an event, which may be censored on the right.

# A time goes to its score and back to within this share of itself.
_PRECISION = 1e-10


class TimeSupport(Support):
    def tolerance(self, values: Floats, centre: Floats) -> Floats:
        """Nothing is added to a time, so it rounds in proportion to itself, whatever the fit."""
        return super().tolerance(values, np.zeros(1))


class Survival(Family):
    statsmodels_class = ""
    response_kind = "times"
    is_censored = True
    has_variance = False
    default_score = "quantile"
    # The law of the log time about its linear predictor, or None under proportional hazards.
    errors: ClassVar[type[LogTimeErrors] | None] = None

    @property
    def has_baseline_hazard(self) -> bool:
        """Whether it is Cox's, which has that in place of an intercept and a scale."""
        return self.errors is None

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        if not self.has_baseline_hazard:
            return y <= 0, 'positive times (family="cox" allows 0)'
        return y < 0, "times that are not negative"

    def support(self, magnitude: float, rows: Rows) -> Support:
        return TimeSupport(0.0, np.inf, discrete=False, precision=_PRECISION, floor=1e-300)

    @property
    def has_free_scale(self) -> bool:
        return False


class Weibull(Survival):
    errors = ExtremeValue

    def describe(self, fitted: Family) -> str:
        return "weibull, accelerated failure times"


class Lognormal(Survival):
    errors = Normal

    def describe(self, fitted: Family) -> str:
        return "lognormal, accelerated failure times"


class Cox(Survival):
    response_kind = "hazards"

    def describe(self, fitted: Family) -> str:
        return "cox, proportional hazards with Efron's ties"


FAMILIES.register(Weibull(name="weibull"))
FAMILIES.register(Lognormal(name="lognormal"))
FAMILIES.register(Cox(name="cox"))
